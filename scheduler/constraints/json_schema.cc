#include "scheduler/constraints/json_schema.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "scheduler/constraints/number_grammar.h"
#include "scheduler/constraints/schema_document.h"
#include "scheduler/constraints/schema_values.h"

namespace caravan {
namespace {

// The tightest of a conjunction's bounds on a length or a count, and the keywords that set them.
struct CountBounds {
  int min_count = 0;
  int max_count = kUnboundedCount;
  const OrderedJson* min_keyword = nullptr;
  const OrderedJson* max_keyword = nullptr;
};

// A maximum that no output can reach counts as unbounded.
CountBounds FindCountBounds(const Conjunction& conjunction, absl::string_view min_keyword,
                            absl::string_view max_keyword) {
  constexpr double kUnreachableCount = 1 << 30;
  CountBounds bounds;
  for (const OrderedJson* value : conjunction.FindKeyword(min_keyword)) {
    if (value->get<double>() <= bounds.min_count) continue;
    bounds.min_count = std::min(value->get<double>(), kUnreachableCount);
    bounds.min_keyword = value;
  }
  for (const OrderedJson* value : conjunction.FindKeyword(max_keyword)) {
    if (value->get<double>() >= std::min<double>(bounds.max_count, kUnreachableCount)) continue;
    bounds.max_count = value->get<int>();
    bounds.max_keyword = value;
  }
  return bounds;
}

// An array schema, in the form of draft 2020-12 or of draft 7.
struct ItemSchemas {
  explicit ItemSchemas(const OrderedJson& schema) {
    const auto find_member = [&](const char* key) {
      return schema.contains(key) ? &schema.at(key) : nullptr;
    };
    prefix = find_member("prefixItems");
    additional_items = find_member("items");
    if (additional_items == nullptr || !additional_items->is_array()) return;
    has_two_prefixes = prefix != nullptr;
    prefix = std::exchange(additional_items, find_member("additionalItems"));
  }

  const OrderedJson* prefix;
  const OrderedJson* additional_items;
  bool has_two_prefixes = false;
};

// Gives each distinct conjunction a rule. Rules are defined from a queue, so neither a recursive
// schema nor a long chain of references causes recursion.
class SchemaTranslator {
 public:
  SchemaTranslator(OrderedJson root, JsonGrammar& json)
      : document_(std::move(root)), json_(json), builder_(json.builder()) {}

  absl::StatusOr<ExpressionId> TranslateRoot() {
    ASSIGN_OR_RETURN(const ExpressionId root, GetRule({{&document_.root()}}));
    // NOLINTNEXTLINE(modernize-loop-convert): AddValues appends to rule_queue_.
    for (size_t i = 0; i < rule_queue_.size(); ++i) {
      const auto& [conjunction, rule] = *rule_queue_[i];
      ASSIGN_OR_RETURN(const ExpressionId body, AddValues(conjunction));
      builder_.DefineRule(rule, body);
    }
    RETURN_IF_ERROR(builder_.AnalyzeExpressions());
    if (builder_.CanMatch(root)) return root;
    // The queue is in breadth-first order, so the last rule that cannot match is a cause.
    const auto cause = std::ranges::find_last_if(
        rule_queue_, [&](const auto* entry) { return !builder_.CanMatch(entry->second); });
    return document_.CreateError(*cause.front()->first.schemas.front(),
                                 "allows no value that can be generated");
  }

 private:
  absl::StatusOr<ExpressionId> GetRule(Conjunction schemas) {
    RETURN_IF_ERROR(builder_.CheckSize());
    ASSIGN_OR_RETURN(Conjunction conjunction, document_.FlattenSchemas(std::move(schemas)));
    const auto [entry, is_new] = rules_.try_emplace(std::move(conjunction));
    if (is_new) {
      entry->second = builder_.DeclareRule();
      rule_queue_.push_back(&*entry);
    }
    return entry->second;
  }

  absl::StatusOr<ExpressionId> AddValues(const Conjunction& conjunction) {
    RETURN_IF_ERROR(builder_.CheckSize());
    if (const OrderedJson* branches = conjunction.FindUnresolvedUnion()) {
      return AddUnion(conjunction, *branches);
    }
    std::vector<ExpressionId> alternatives;
    ASSIGN_OR_RETURN(const auto values, ListAllowedValues(conjunction, document_));
    if (values) {
      for (const OrderedJson* value : *values) {
        alternatives.push_back(builder_.AddLiteral(value->dump()));
      }
      return builder_.AddChoice(std::move(alternatives));
    }
    const int types = conjunction.GetGeneratedTypes();
    if (types == kAllJsonTypes && conjunction.GetImpliedTypes() == 0) return json_.any_value();
    if (types & kJsonNull) alternatives.push_back(builder_.AddLiteral("null"));
    if (types & kJsonBoolean) {
      alternatives.append_range(
          std::array{builder_.AddLiteral("true"), builder_.AddLiteral("false")});
    }
    if (types & kJsonNumber) {
      ASSIGN_OR_RETURN(alternatives.emplace_back(),
                       AddNumber(conjunction, !(types & kJsonFraction)));
    }
    if (types & kJsonString) {
      ASSIGN_OR_RETURN(alternatives.emplace_back(), AddString(conjunction));
    }
    if (types & kJsonArray) {
      ASSIGN_OR_RETURN(alternatives.emplace_back(), AddArray(conjunction));
    }
    if (types & kJsonObject) {
      ASSIGN_OR_RETURN(alternatives.emplace_back(), AddObject(conjunction));
    }
    return builder_.AddChoice(std::move(alternatives));
  }

  absl::StatusOr<ExpressionId> AddUnion(const Conjunction& conjunction,
                                        const OrderedJson& branch_schemas) {
    std::vector<ExpressionId> alternatives;
    std::vector<Conjunction> branches;
    for (const OrderedJson& branch_schema : branch_schemas) {
      Conjunction branch = conjunction;
      branch.schemas.push_back(&branch_schema);
      branch.resolved_unions.push_back(&branch_schemas);
      ASSIGN_OR_RETURN(branches.emplace_back(), document_.FlattenSchemas(std::move(branch)));
      ASSIGN_OR_RETURN(alternatives.emplace_back(), GetRule(branches.back()));
    }
    if (std::ranges::contains(conjunction.FindKeyword("oneOf"), &branch_schemas)) {
      RETURN_IF_ERROR(CheckBranchesAreExclusive(branch_schemas, branches, document_));
    }
    return builder_.AddChoice(std::move(alternatives));
  }

  absl::StatusOr<ExpressionId> AddNumber(const Conjunction& conjunction, bool is_integer) {
    constexpr int64_t kMaxDivisor = 1'000'000'000;
    const std::vector<const OrderedJson*> divisors = conjunction.FindKeyword("multipleOf");
    int64_t divisor = 1;
    for (const OrderedJson* value : divisors) {
      const double number = value->get<double>();
      if (GetJsonType(*value) != kJsonInteger || number < 1 || number * divisor > kMaxDivisor) {
        return document_.CreateError(
            *value, absl::StrFormat("is %g, but only an integer from 1 to %d can be enforced",
                                    number, kMaxDivisor));
      }
      divisor = std::lcm(divisor, value->get<int64_t>());
    }
    is_integer |= !divisors.empty();
    NumberRange range(is_integer);
    bool has_bounds = false;
    const auto apply_bounds = [&](absl::string_view keyword, auto method, bool is_exclusive) {
      for (const OrderedJson* bound : conjunction.FindKeyword(keyword)) {
        (range.*method)(*bound, is_exclusive);
        has_bounds = true;
      }
    };
    apply_bounds("minimum", &NumberRange::ApplyMinimum, /*is_exclusive=*/false);
    apply_bounds("maximum", &NumberRange::ApplyMaximum, /*is_exclusive=*/false);
    apply_bounds("exclusiveMinimum", &NumberRange::ApplyMinimum, /*is_exclusive=*/true);
    apply_bounds("exclusiveMaximum", &NumberRange::ApplyMaximum, /*is_exclusive=*/true);
    for (const OrderedJson* format : conjunction.FindKeyword("format")) {
      if (*format != "int32" && *format != "int64") continue;
      const int64_t max_value = *format == "int32" ? INT32_MAX : INT64_MAX;
      range.ApplyMinimum(-max_value - 1, /*is_exclusive=*/false);
      range.ApplyMaximum(max_value, /*is_exclusive=*/false);
      has_bounds = true;
    }
    if (!has_bounds && divisor == 1) return is_integer ? json_.any_integer() : json_.any_number();
    absl::StatusOr<ExpressionId> numbers = range.AddNumbers(divisor, builder_);
    if (numbers.ok()) return numbers;
    return document_.CreateError(*divisors.back(), numbers.status().message());
  }

  absl::StatusOr<ExpressionId> AddString(const Conjunction& conjunction) {
    const CountBounds length = FindCountBounds(conjunction, "minLength", "maxLength");
    if (length.min_count > length.max_count) return builder_.AddChoice({});
    const OrderedJson* source = nullptr;
    std::string pattern = "[^]*";
    RegexMode mode = RegexMode::kFullMatch;
    for (const absl::string_view keyword : {"pattern", "format"}) {
      for (const OrderedJson* value : conjunction.FindKeyword(keyword)) {
        if (source != nullptr && *source == *value) continue;
        if (source != nullptr) {
          return document_.CreateError(*value, "cannot be enforced together with another pattern");
        }
        source = value;
        pattern = value->get<std::string>();
        if (keyword == "pattern") {
          mode = RegexMode::kSearch;
        } else if (const std::optional<std::string> format_pattern = FindFormatPattern(pattern)) {
          pattern = *format_pattern;
        } else {
          return document_.CreateError(
              *value, absl::StrFormat("cannot be enforced: the format %.64s is unknown", pattern));
        }
      }
    }
    const OrderedJson* const bound = length.max_keyword ? length.max_keyword : length.min_keyword;
    if (source == nullptr && bound == nullptr) return json_.any_string();

    // RestrictRegexLength visits each node once for each of its ancestors.
    RETURN_IF_ERROR(document_.ChargeSteps(4 * kMaxGroupDepth * std::ssize(pattern)));
    absl::StatusOr<Regex> regex = ParseRegex(pattern, mode);
    if (!regex.ok()) {
      return document_.CreateError(*source,
                                   absl::StrCat("cannot be enforced: ", regex.status().message()));
    }
    if (!RestrictRegexLength(length.min_count, length.max_count, *regex)) {
      return document_.CreateError(*bound,
                                   "cannot be enforced together with this pattern or format");
    }
    return json_.AddString(*regex);
  }

  absl::StatusOr<ExpressionId> AddArray(const Conjunction& conjunction) {
    const CountBounds count = FindCountBounds(conjunction, "minItems", "maxItems");
    for (const OrderedJson* value : conjunction.FindKeyword("uniqueItems")) {
      if (*value == true && count.max_count > 1) {
        return document_.CreateError(*value, "cannot be enforced: a grammar cannot compare items");
      }
    }
    std::vector<ItemSchemas> item_schemas;
    int prefix_length = 0;
    for (const OrderedJson* schema : conjunction.schemas) {
      const ItemSchemas& items = item_schemas.emplace_back(*schema);
      if (items.has_two_prefixes) {
        return document_.CreateError(*items.prefix, "must be a schema if prefixItems is present");
      }
      if (items.prefix != nullptr)
        prefix_length = std::max<int>(prefix_length, items.prefix->size());
    }
    const auto get_item_schemas = [&](size_t index) {
      Conjunction item;
      for (const auto& [prefix, additional_items, has_two_prefixes] : item_schemas) {
        const OrderedJson* schema =
            prefix && index < prefix->size() ? &prefix->at(index) : additional_items;
        if (schema != nullptr) item.schemas.push_back(schema);
      }
      return item;
    };
    std::vector<ExpressionId> prefix(std::min(prefix_length, count.max_count));
    for (size_t i = 0; i < prefix.size(); ++i) {
      ASSIGN_OR_RETURN(prefix[i], GetRule(get_item_schemas(i)));
    }
    const Conjunction additional_items = get_item_schemas(prefix_length);
    const int num_prefix_items = std::ssize(prefix);
    const int min_count = std::max(0, count.min_count - num_prefix_items);
    int max_count = count.max_keyword ? count.max_count - num_prefix_items : kUnboundedCount;
    if (prefix_length > 0 && additional_items.schemas.empty())
      max_count = std::min(max_count, min_count);
    ASSIGN_OR_RETURN(const ExpressionId item, GetRule(additional_items));
    return json_.AddArray(prefix, item, min_count, max_count);
  }

  // Returns the properties of `properties` in their order, then the remaining names of `required`.
  absl::StatusOr<std::vector<JsonGrammar::Property>> ListProperties(
      const Conjunction& conjunction) {
    std::vector<JsonGrammar::Property> properties;
    absl::flat_hash_map<absl::string_view, int> index_by_name;
    const auto add_property = [&](absl::string_view name) -> JsonGrammar::Property& {
      const auto [entry, is_new] = index_by_name.try_emplace(name, properties.size());
      if (is_new) properties.push_back({name});
      return properties[entry->second];
    };
    for (const OrderedJson* schemas : conjunction.FindKeyword("properties")) {
      RETURN_IF_ERROR(document_.ChargeSteps(20 * schemas->size()));
      for (auto item = schemas->begin(); item != schemas->end(); ++item) add_property(item.key());
    }
    for (const OrderedJson* names : conjunction.FindKeyword("required")) {
      RETURN_IF_ERROR(document_.ChargeSteps(20 * names->size()));
      for (const OrderedJson& name : *names) {
        add_property(name.get_ref<const std::string&>()).is_required = true;
      }
    }
    int64_t num_keys = 0;
    for (const OrderedJson* schema : conjunction.schemas)
      num_keys += properties.size() + schema->size();
    RETURN_IF_ERROR(document_.ChargeSteps(2 * num_keys * std::ssize(properties)));
    for (JsonGrammar::Property& property : properties) {
      ASSIGN_OR_RETURN(property.value,
                       GetRule(conjunction.GetPropertySchemas(std::string(property.name))));
    }
    return properties;
  }

  absl::StatusOr<ExpressionId> AddAdditionalName(
      const Conjunction& conjunction, std::span<const JsonGrammar::Property> properties) {
    static const OrderedJson string_schema = {{"type", "string"}};
    Conjunction name = {conjunction.FindKeyword("propertyNames")};
    std::erase_if(name.schemas, [](const OrderedJson* schema) { return *schema == string_schema; });
    if (name.schemas.empty()) {
      std::vector<absl::string_view> names;
      for (const JsonGrammar::Property& property : properties) names.push_back(property.name);
      return json_.AddOtherName(names);
    }
    if (!properties.empty()) {
      return document_.CreateError(*name.schemas.front(),
                                   "cannot be enforced together with properties or required");
    }
    name.schemas.push_back(&string_schema);
    return GetRule(std::move(name));
  }

  absl::StatusOr<ExpressionId> AddObject(const Conjunction& conjunction) {
    ASSIGN_OR_RETURN(const std::vector<JsonGrammar::Property> properties,
                     ListProperties(conjunction));
    ASSIGN_OR_RETURN(const ExpressionId name, AddAdditionalName(conjunction, properties));
    const CountBounds count = FindCountBounds(conjunction, "minProperties", "maxProperties");
    const int num_properties = std::ssize(properties);
    if (count.max_count < num_properties) {
      return document_.CreateError(
          *count.max_keyword,
          absl::StrFormat("cannot be enforced below the number of properties, %d", num_properties));
    }
    std::optional<JsonGrammar::AdditionalProperties> additional;
    if (std::optional<Conjunction> schemas = FindAdditionalPropertySchemas(conjunction)) {
      ASSIGN_OR_RETURN(const ExpressionId value, GetRule(*std::move(schemas)));
      // Names may repeat, so only one additional property is certain to count.
      additional = {name, value, properties.empty() && count.min_count > 0 ? 1 : 0,
                    count.max_keyword ? count.max_count - num_properties : kUnboundedCount};
    }
    const int min_num_properties =
        std::ranges::count(properties, true, &JsonGrammar::Property::is_required) +
        (additional ? additional->min_count : 0);
    if (count.min_count > min_num_properties) {
      return document_.CreateError(
          *count.min_keyword,
          absl::StrFormat("cannot be enforced above %d; list the properties in required",
                          min_num_properties));
    }
    return json_.AddObject(properties, additional);
  }

  SchemaDocument document_;
  JsonGrammar& json_;
  GrammarBuilder& builder_;
  std::map<Conjunction, ExpressionId> rules_;
  std::vector<const std::pair<const Conjunction, ExpressionId>*> rule_queue_;
};

}  // namespace

absl::StatusOr<ExpressionId> AddJsonSchema(absl::string_view schema_text,
                                           JsonGrammar& json_grammar) {
  ASSIGN_OR_RETURN(OrderedJson root, ParseOrderedJson(schema_text));
  return SchemaTranslator(std::move(root), json_grammar).TranslateRoot();
}

}  // namespace caravan
