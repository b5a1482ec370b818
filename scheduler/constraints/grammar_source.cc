#include "scheduler/constraints/grammar_source.h"

#include <algorithm>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/strip.h"
#include "base/sha256.h"
#include "base/status.h"
#include "base/utf8.h"
#include "scheduler/bad_words/vocabulary_index.h"
#include "scheduler/constraints/gbnf.h"
#include "scheduler/constraints/json_schema.h"

namespace caravan {
namespace {

constexpr int kMaxWhitespaceLength = 4;

// A choice or a child counts as at least one byte.
int64_t CountConstraintBytes(const Constraint& constraint) {
  int64_t num_bytes =
      constraint.text.size() + constraint.choices.size() + constraint.children.size();
  for (const std::string& choice : constraint.choices) num_bytes += std::ssize(choice);
  for (const Constraint& child : constraint.children) num_bytes += CountConstraintBytes(child);
  return num_bytes;
}

int64_t GetMaxBuilderBytes(int64_t num_constraint_bytes) {
  return std::min<int64_t>((3 << 20) + 512 * num_constraint_bytes, 32 << 20);
}

// Returns the first field that `constraint` or a descendant has.
absl::string_view FindField(const Constraint& constraint) {
  absl::string_view field = constraint.field;
  for (const Constraint& child : constraint.children) {
    if (field.empty()) field = FindField(child);
  }
  return field;
}

class ConstraintTranslator {
 public:
  ConstraintTranslator(int64_t max_builder_bytes, GrammarSource& source)
      : builder_(max_builder_bytes), source_(source) {}

  absl::Status TranslateRoot(const Constraint& constraint) {
    ASSIGN_OR_RETURN(const ExpressionId root, AddConstraint(constraint, source_.field));
    return WithContext(source_.field, PrintRoot(root));
  }

 private:
  absl::Status PrintRoot(ExpressionId root) {
    RETURN_IF_ERROR(builder_.AnalyzeExpressions());
    if (!builder_.CanMatch(root)) return InvalidArgument("no finite text matches the grammar");
    ASSIGN_OR_RETURN(source_.ebnf, builder_.PrintGrammar(root));
    return absl::OkStatus();
  }

  absl::StatusOr<ExpressionId> AddConstraint(const Constraint& constraint,
                                             absl::string_view field) {
    if (!constraint.field.empty()) field = constraint.field;
    RETURN_IF_ERROR(CheckUtf8(field, constraint.text));
    std::vector<ExpressionId> children;
    for (const Constraint& child : constraint.children) {
      ASSIGN_OR_RETURN(children.emplace_back(), AddConstraint(child, field));
    }
    absl::StatusOr<ExpressionId> expression = AddExpression(constraint, std::move(children));
    RETURN_IF_ERROR(WithContext(field, expression.status()));
    RETURN_IF_ERROR(WithContext(field, builder_.CheckSize()));
    return expression;
  }

  absl::StatusOr<ExpressionId> AddExpression(const Constraint& constraint,
                                             std::vector<ExpressionId> children) {
    using enum Constraint::Kind;
    const absl::string_view document = absl::StripPrefix(constraint.text, kUtf8ByteOrderMark);
    switch (constraint.kind) {
      case kJsonSchema:
        return AddJsonSchema(document, GetJsonGrammar());
      case kJsonObject:
        return GetJsonGrammar().any_object();
      case kRegex:
        return AddFullMatch(document);
      case kGrammar:
        return AddGbnfGrammar(document, builder_);
      case kChoices:
        return AddChoices(constraint.choices);
      case kLiteral:
        return builder_.AddLiteral(constraint.text);
      case kMarker:
        return AddMarker(constraint.text);
      case kUntilMarker:
        return builder_.AddSequence({GetTextWithout(constraint.text), AddMarker(constraint.text)});
      case kTextWithoutMarker:
        return GetTextWithout(constraint.text);
      case kWhitespace:
        return builder_.AddRepeat(builder_.AddCharacter({{'\n', '\n'}, {' ', ' '}}), 0,
                                  kMaxWhitespaceLength);
      case kSequence:
        return builder_.AddSequence(std::move(children));
      case kAlternatives:
        return builder_.AddChoice(std::move(children));
      case kOptional:
        return builder_.AddOptional(builder_.AddSequence(std::move(children)));
      case kZeroOrMore:
        return builder_.AddRepeat(builder_.AddSequence(std::move(children)), 0, kUnboundedCount);
    }
    std::unreachable();
  }

  absl::StatusOr<ExpressionId> AddFullMatch(absl::string_view pattern) {
    if (pattern.empty()) return InvalidArgument("the regular expression is empty");
    ASSIGN_OR_RETURN(const Regex regex, ParseRegex(pattern, RegexMode::kFullMatch));
    return AddRegex(
        regex, [&](const CharacterSet& characters) { return builder_.AddCharacter(characters); },
        builder_);
  }

  absl::StatusOr<ExpressionId> AddChoices(std::span<const std::string> choices) {
    if (choices.empty()) return InvalidArgument("the list of choices is empty");
    std::vector<ExpressionId> alternatives;
    for (const std::string& choice : choices) {
      RETURN_IF_ERROR(CheckUtf8(absl::StrCat("choice ", alternatives.size()), choice));
      alternatives.push_back(builder_.AddLiteral(choice));
    }
    return builder_.AddChoice(std::move(alternatives));
  }

  ExpressionId AddMarker(absl::string_view text) {
    const VocabularyIndex& vocabulary = *source_.vocabulary;
    for (const TokenId token : vocabulary.special_tokens()) {
      if (vocabulary.GetTokenBytes(token) != text) continue;
      if (!std::ranges::contains(source_.marker_tokens, token))
        source_.marker_tokens.push_back(token);
      return builder_.AddToken(token);
    }
    return builder_.AddLiteral(text);
  }

  // xgrammar scans the vocabulary for each such rule, so equal ones are shared.
  ExpressionId GetTextWithout(const std::string& marker) {
    const auto [entry, is_new] = text_rules_.try_emplace(marker);
    if (is_new) entry->second = builder_.AddTextWithout(marker);
    return entry->second;
  }

  JsonGrammar& GetJsonGrammar() { return json_ ? *json_ : json_.emplace(builder_); }

  GrammarBuilder builder_;
  GrammarSource& source_;
  std::optional<JsonGrammar> json_;
  absl::flat_hash_map<std::string, ExpressionId> text_rules_;  // By marker.
};

}  // namespace

int64_t EstimateTranslationBytes(const Constraint& constraint) {
  // The factor covers a schema's tree and conjunctions, a pattern's tree, and the analysis.
  constexpr int kBuilderFactor = 3;
  return kBuilderFactor * GetMaxBuilderBytes(CountConstraintBytes(constraint));
}

absl::StatusOr<std::shared_ptr<const GrammarSource>> TranslateConstraint(
    const Constraint& constraint, const VocabularyIndex& vocabulary,
    std::span<const TokenId> eos_tokens) {
  auto source = std::make_shared<GrammarSource>();
  source->field = std::string(FindField(constraint).empty() ? "constraint" : FindField(constraint));
  source->vocabulary = &vocabulary;
  source->eos_tokens.assign_range(eos_tokens);
  const int64_t num_bytes = CountConstraintBytes(constraint);
  if (num_bytes > kMaxConstraintBytes) {
    return InvalidArgument("%s has %d bytes, but the limit is %d", source->field, num_bytes,
                           kMaxConstraintBytes);
  }
  if (eos_tokens.empty()) {
    return InvalidArgument("%s requires an EOS token, but the model has none", source->field);
  }
  RETURN_IF_ERROR(
      ConstraintTranslator(GetMaxBuilderBytes(num_bytes), *source).TranslateRoot(constraint));
  source->digest = ComputeSha256Hex(source->ebnf);
  return source;
}

}  // namespace caravan
