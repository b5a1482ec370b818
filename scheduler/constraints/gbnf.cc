#include "scheduler/constraints/gbnf.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/utf8.h"
#include "scheduler/constraints/pattern_scanner.h"

namespace caravan {
namespace {

// Skips white space and comments.
void SkipGbnfSpace(PatternScanner& scanner) {
  while (!scanner.is_at_end()) {
    const absl::string_view text = scanner.remaining_text();
    if (text.front() == '#') {
      scanner.SkipBytes(std::min(text.find_first_of("\r\n"), text.size()));
    } else if (absl::ascii_isspace(text.front())) {
      scanner.SkipBytes(1);
    } else {
      return;
    }
  }
}

// Returns an empty string if no name is next.
absl::string_view ScanRuleName(PatternScanner& scanner) {
  const absl::string_view text = scanner.remaining_text();
  const auto* const end = std::ranges::find_if_not(
      text, [](char byte) { return absl::ascii_isalnum(byte) || byte == '_' || byte == '-'; });
  scanner.SkipBytes(end - text.begin());
  SkipGbnfSpace(scanner);
  return text.substr(0, end - text.begin());
}

class GbnfParser {
 public:
  GbnfParser(absl::string_view text, GrammarBuilder& builder) : scanner_(text), builder_(builder) {}

  absl::StatusOr<ExpressionId> ParseRules() {
    for (SkipGbnfSpace(scanner_); !scanner_.is_at_end();) {
      const absl::string_view name = ScanRuleName(scanner_);
      if (name.empty() || !scanner_.ConsumePrefix("::=")) {
        return scanner_.CreateError("expected a rule's name and \"::=\"");
      }
      const ExpressionId rule = GetRule(name);
      if (std::exchange(rules_[name].is_defined, true)) {
        return scanner_.CreateError(absl::StrFormat("the rule %.64s is defined twice", name));
      }
      ASSIGN_OR_RETURN(const ExpressionId body, ParseAlternatives(/*depth=*/0));
      builder_.DefineRule(rule, body);
    }
    const ExpressionId root = GetRule("root");
    for (const auto& [name, rule] : rules_) {
      if (!rule.is_defined) return InvalidArgument("the rule %.64s is not defined", name);
    }
    return root;
  }

 private:
  struct Rule {
    ExpressionId id = 0;
    bool is_defined = false;
  };

  ExpressionId GetRule(absl::string_view name) {
    const auto [entry, is_new] = rules_.try_emplace(name);
    if (is_new) entry->second.id = builder_.DeclareRule();
    return entry->second.id;
  }

  bool IsAtEndOfSequence() const {
    if (scanner_.is_at_end() || scanner_.StartsWith("|") || scanner_.StartsWith(")")) return true;
    PatternScanner lookahead = scanner_;
    return !ScanRuleName(lookahead).empty() && lookahead.StartsWith("::=");
  }

  absl::StatusOr<ExpressionId> ParseAlternatives(int depth) {
    std::vector<ExpressionId> alternatives;
    do {
      std::vector<ExpressionId> elements;
      for (SkipGbnfSpace(scanner_); !IsAtEndOfSequence(); SkipGbnfSpace(scanner_)) {
        ASSIGN_OR_RETURN(elements.emplace_back(), ParseElement(depth));
        SkipGbnfSpace(scanner_);
        ASSIGN_OR_RETURN(const std::optional<RepeatCounts> counts, scanner_.ScanQuantifier());
        if (counts) {
          elements.back() =
              builder_.AddRepeat(elements.back(), counts->min_count, counts->max_count);
        }
        RETURN_IF_ERROR(builder_.CheckSize());
      }
      alternatives.push_back(builder_.AddSequence(std::move(elements)));
    } while (scanner_.ConsumePrefix("|"));
    return builder_.AddChoice(std::move(alternatives));
  }

  absl::StatusOr<ExpressionId> ParseElement(int depth) {
    if (scanner_.ConsumePrefix("\"")) return ParseLiteral();
    if (scanner_.ConsumePrefix(".")) return builder_.AddCharacter({{0, kMaxCodePoint}});
    if (scanner_.ConsumePrefix("[")) {
      ASSIGN_OR_RETURN(const CharacterSet characters, scanner_.ScanCharacterClass());
      return builder_.AddCharacter(characters);
    }
    if (scanner_.ConsumePrefix("(")) {
      if (depth == kMaxGroupDepth) {
        return scanner_.CreateError(absl::StrCat("groups are nested deeper than ", kMaxGroupDepth));
      }
      ASSIGN_OR_RETURN(const ExpressionId group, ParseAlternatives(depth + 1));
      if (!scanner_.ConsumePrefix(")")) return scanner_.CreateError("expected \")\"");
      return group;
    }
    if (const absl::string_view name = ScanRuleName(scanner_); !name.empty()) return GetRule(name);
    return scanner_.CreateError(
        absl::StrCat("expected a literal, a class, a group or a rule's name, but found \"",
                     GetFirstCharacter(scanner_.remaining_text()), "\""));
  }

  absl::StatusOr<ExpressionId> ParseLiteral() {
    std::string literal;
    while (!scanner_.ConsumePrefix("\"")) {
      if (scanner_.is_at_end() || scanner_.StartsWith("\n") || scanner_.StartsWith("\r")) {
        return scanner_.CreateError("a literal has no closing quote");
      }
      ASSIGN_OR_RETURN(const char32_t code_point, scanner_.ScanCodePoint());
      if (code_point >= 0xD800 && code_point <= 0xDFFF) {
        return scanner_.CreateError("a literal has an unpaired surrogate");
      }
      literal += EncodeCodePoint(code_point);
    }
    return builder_.AddLiteral(literal);
  }

  PatternScanner scanner_;
  GrammarBuilder& builder_;
  absl::btree_map<absl::string_view, Rule> rules_;
};

}  // namespace

absl::StatusOr<ExpressionId> AddGbnfGrammar(absl::string_view text, GrammarBuilder& builder) {
  return GbnfParser(text, builder).ParseRules();
}

}  // namespace caravan
