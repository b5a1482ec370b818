#include "scheduler/constraints/json_grammar.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/ordered_json.h"
#include "base/utf8.h"
#include "scheduler/constraints/pattern_scanner.h"

namespace caravan {
namespace {

// The characters that a JSON string must escape.
const CharacterSet& GetEscapedCharacters() {
  static const CharacterSet characters = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  return characters;
}

std::string QuoteJsonString(absl::string_view text) {
  return OrderedJson(std::string(text)).dump();
}

ExpressionId AddConstantPattern(absl::string_view pattern, GrammarBuilder& builder) {
  return AddRegex(
      ParseRegex(pattern, RegexMode::kFullMatch).value(),
      [&](const CharacterSet& characters) { return builder.AddCharacter(characters); }, builder);
}

}  // namespace

JsonGrammar::JsonGrammar(GrammarBuilder& builder)
    : builder_(builder),
      quote_(builder.AddLiteral("\"")),
      comma_(builder.AddLiteral(", ")),
      string_suffix_(builder.DeclareRule()),
      any_string_(builder.AddSequence({quote_, string_suffix_})),
      any_integer_(builder.AddRule(AddConstantPattern(R"(0|-?[1-9]\d{0,18})", builder))),
      any_number_(builder.AddRule(
          AddConstantPattern(R"(-?(0|[1-9]\d{0,19})(\.\d{1,20})?([eE][+-]?\d{1,2})?)", builder))),
      any_object_(builder.DeclareRule()),
      any_value_(builder.DeclareRule()) {
  // Surrogates have no escape here, because an unpaired one is not valid text.
  const ExpressionId escape = builder.AddRule(AddConstantPattern(
      R"(["\\/bfnrt]|u[0-9a-cefA-CEF][0-9a-fA-F]{3}|u[dD][0-7][0-9a-fA-F]{2})", builder));
  // xgrammar has a fast path for a rule that recurses after one character.
  builder.DefineRule(
      string_suffix_,
      builder.AddChoice(
          {quote_,
           builder.AddSequence(
               {builder.AddCharacter(GetEscapedCharacters().ComputeComplement()), string_suffix_}),
           builder.AddSequence({builder.AddLiteral("\\"), escape, string_suffix_})}));
  builder.DefineRule(any_object_, AddObject({}, AdditionalProperties{any_string_, any_value_}));
  builder.DefineRule(any_value_,
                     builder.AddChoice({any_object_, AddArray({}, any_value_, 0, kUnboundedCount),
                                        any_string_, any_number_, builder.AddLiteral("true"),
                                        builder.AddLiteral("false"), builder.AddLiteral("null")}));
}

// A large set gets no escapes: xgrammar's fast paths need a plain character class.
ExpressionId JsonGrammar::AddStringCharacter(const CharacterSet& characters) {
  constexpr int kMaxSmallSetSize = 24;
  const CharacterSet plain_characters = characters.ComputeDifference(GetEscapedCharacters());
  std::vector<ExpressionId> alternatives = {builder_.AddCharacter(plain_characters)};
  if (plain_characters.CountCodePoints() > kMaxSmallSetSize) return alternatives.front();
  const CharacterSet escaped_characters = characters.ComputeDifference(plain_characters);
  for (const auto [first, last] : escaped_characters.ranges()) {
    for (char32_t code_point = first; code_point <= last; ++code_point) {
      const std::string quoted = QuoteJsonString(EncodeCodePoint(code_point));
      alternatives.push_back(builder_.AddLiteral(quoted.substr(1, quoted.size() - 2)));
    }
  }
  return builder_.AddChoice(std::move(alternatives));
}

ExpressionId JsonGrammar::AddString(const Regex& regex) {
  const auto add_character = [&](const CharacterSet& characters) {
    // The caller reports the size.
    return builder_.CheckSize().ok() ? AddStringCharacter(characters) : quote_;
  };
  return builder_.AddSequence({quote_, AddRegex(regex, add_character, builder_), quote_});
}

ExpressionId JsonGrammar::AddOtherName(std::span<const absl::string_view> names) {
  if (names.empty()) return any_string_;
  return builder_.AddSequence({quote_, AddOtherNameSuffix(names, /*depth=*/1)});
}

// Each node of the names' trie costs xgrammar a scan of the vocabulary, so the trie is truncated: a
// name must differ from the declared ones within its first kMaxDepth characters.
ExpressionId JsonGrammar::AddOtherNameSuffix(std::span<const absl::string_view> suffixes,
                                             int depth) {
  constexpr int kMaxDepth = 2;
  std::map<char32_t, std::vector<absl::string_view>> suffixes_by_character;
  for (const absl::string_view suffix : suffixes) {
    if (suffix.empty()) continue;
    const absl::string_view character = GetFirstCharacter(suffix);
    suffixes_by_character[DecodeCodePoint(character)].push_back(suffix.substr(character.size()));
  }
  std::vector<ExpressionId> alternatives;
  if (!std::ranges::contains(suffixes, "")) alternatives.push_back(quote_);
  std::vector<CharacterSet::Range> excluded_ranges(std::from_range,
                                                   GetEscapedCharacters().ranges());
  for (const auto& [code_point, next_suffixes] : suffixes_by_character) {
    excluded_ranges.push_back({code_point, code_point});
    if (depth == kMaxDepth || GetEscapedCharacters().Contains(code_point)) continue;
    alternatives.push_back(builder_.AddSequence({builder_.AddLiteral(EncodeCodePoint(code_point)),
                                                 AddOtherNameSuffix(next_suffixes, depth + 1)}));
  }
  const CharacterSet other_characters = CharacterSet(excluded_ranges).ComputeComplement();
  alternatives.push_back(
      builder_.AddSequence({builder_.AddCharacter(other_characters), string_suffix_}));
  return builder_.AddChoice(std::move(alternatives));
}

ExpressionId JsonGrammar::AddListSuffix(ExpressionId element, int min_count, int max_count) {
  return builder_.AddRepeat(builder_.AddSequence({comma_, element}), min_count, max_count);
}

ExpressionId JsonGrammar::AddList(ExpressionId element, int min_count, int max_count) {
  if (max_count == 0 || min_count > max_count) {
    return builder_.AddRepeat(element, min_count, max_count);
  }
  const ExpressionId list = builder_.AddSequence(
      {element, AddListSuffix(element, std::max(min_count - 1, 0),
                              max_count == kUnboundedCount ? max_count : max_count - 1)});
  return min_count == 0 ? builder_.AddOptional(list) : list;
}

ExpressionId JsonGrammar::AddArray(std::span<const ExpressionId> prefix, ExpressionId item,
                                   int min_count, int max_count) {
  std::vector<ExpressionId> elements = {builder_.AddLiteral("[")};
  for (const ExpressionId prefix_item : prefix) {
    if (elements.size() > 1) elements.push_back(comma_);
    elements.push_back(prefix_item);
  }
  elements.push_back(prefix.empty() ? AddList(item, min_count, max_count)
                                    : AddListSuffix(item, min_count, max_count));
  elements.push_back(builder_.AddLiteral("]"));
  return builder_.AddSequence(std::move(elements));
}

ExpressionId JsonGrammar::AddObject(
    std::span<const Property> properties,
    const std::optional<AdditionalProperties>& additional_properties) {
  // The members from some property onward: `members` if none precedes them, otherwise `suffix`.
  ExpressionId members = builder_.AddLiteral("");
  std::vector<ExpressionId> suffix;
  if (additional_properties) {
    const auto [name, value, min_count, max_count] = *additional_properties;
    const ExpressionId member =
        builder_.AddRule(builder_.AddSequence({name, builder_.AddLiteral(": "), value}));
    members = AddList(member, min_count, max_count);
    suffix = {AddListSuffix(member, min_count, max_count)};
  }
  const int first_required_index =
      std::ranges::find(properties, true, &Property::is_required) - properties.begin();
  for (int i = std::ssize(properties) - 1; i >= 0; --i) {
    const auto& [name, value, is_required] = properties[i];
    const ExpressionId member =
        builder_.AddSequence({builder_.AddLiteral(QuoteJsonString(name) + ": "), value});
    if (i <= first_required_index) {
      ExpressionId later_members = builder_.AddSequence(suffix);
      if (i > 0) later_members = builder_.AddRule(later_members);
      suffix = {later_members};
      const ExpressionId with_member = builder_.AddSequence({member, later_members});
      members =
          is_required ? with_member : builder_.AddRule(builder_.AddChoice({with_member, members}));
    }
    const ExpressionId next_member = builder_.AddSequence({comma_, member});
    suffix.insert(suffix.begin(), is_required ? next_member : builder_.AddOptional(next_member));
  }
  return builder_.AddSequence({builder_.AddLiteral("{"), members, builder_.AddLiteral("}")});
}

// Each pattern is a subset of its format. The only February 29 is that of a year that is a multiple
// of 4 but not of 100, or of the year 2000.
std::optional<std::string> FindFormatPattern(absl::string_view format) {
  constexpr absl::string_view kDate =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
      R"((0[13578]|1[02])-31)|([1-9]\d(0[48]|[2468][048]|[13579][26])|2000)-02-29))";
  constexpr absl::string_view kTime =
      R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  constexpr absl::string_view kHost =
      R"([a-z0-9]{1,20}(-[a-z0-9]{1,20})?(\.[a-z0-9]{1,20}(-[a-z0-9]{1,20})?){0,2}\.[a-z]{2,12})";
  constexpr absl::string_view kOctet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  if (format == "date") return std::string(kDate);
  if (format == "time") return std::string(kTime);
  if (format == "date-time") return absl::StrCat(kDate, "T", kTime);
  if (format == "duration") {
    return R"(P(\d{1,4}[YMWD]|(\d{1,4}D)?T(\d{1,4}H(\d{1,2}M(\d{1,2}S)?)?|)"
           R"(\d{1,4}M(\d{1,2}S)?|\d{1,6}S)))";
  }
  if (format == "email") return absl::StrCat(R"([\w+-]+(\.[\w+-]+)?@)", kHost);
  if (format == "hostname") return std::string(kHost);
  if (format == "uri" || format == "uri-reference") {
    return absl::StrCat("https?://", kHost, R"((:[1-9]\d{0,3})?(/[\w./~:@&=+?,-]*)?)");
  }
  if (format == "ipv4") return absl::StrCat(kOctet, R"((\.)", kOctet, "){3}");
  if (format == "ipv6") {
    return "([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(([0-9a-f]{1,4}:){1,4}|:):"
           "([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,2})?";
  }
  if (format == "uuid") return "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
  return std::nullopt;
}

}  // namespace caravan
