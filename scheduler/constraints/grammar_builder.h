#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "scheduler/constraints/character_set.h"

namespace caravan {

using ExpressionId = int;

inline constexpr int kUnboundedCount = std::numeric_limits<int>::max();

// The limit on nested groups in a regular expression or a grammar.
inline constexpr int kMaxGroupDepth = 64;

// Builds a context-free grammar, and prints it in xgrammar's EBNF. Every front end uses this class,
// so xgrammar receives only well-formed grammars of bounded size in which every expression can
// match.
class GrammarBuilder {
 public:
  // The limit on the shortest match of any expression, and on a repetition's counts.
  static constexpr int kMaxMatchLength = 1 << 18;

  explicit GrammarBuilder(int64_t max_bytes) : max_bytes_(max_bytes) {}

  ExpressionId AddLiteral(absl::string_view text);  // Valid UTF-8.
  ExpressionId AddCharacter(const CharacterSet& characters);
  ExpressionId AddToken(TokenId token);
  ExpressionId AddTextWithout(absl::string_view excluded_text);  // Valid UTF-8, and not empty.
  ExpressionId AddSequence(std::vector<ExpressionId> elements);
  ExpressionId AddChoice(std::vector<ExpressionId> alternatives);  // If empty, nothing matches.
  ExpressionId AddRepeat(ExpressionId element, int min_count, int max_count);
  ExpressionId AddOptional(ExpressionId element) { return AddRepeat(element, 0, 1); }

  // A rule is printed once, however many expressions use it, and may be recursive.
  ExpressionId DeclareRule();
  void DefineRule(ExpressionId rule, ExpressionId body);
  ExpressionId AddRule(ExpressionId body);

  // Front ends call this periodically, because the Add methods do not fail.
  absl::Status CheckSize() const;

  // Analyzes the expressions added since the previous call. Every declared rule must be defined.
  absl::Status AnalyzeExpressions();

  // False if no finite text matches. `id` must have been analyzed.
  bool CanMatch(ExpressionId id) const { return expressions_[id].min_length != kNoMatch; }

  // Omits the expressions that cannot match. Requires CanMatch(root).
  absl::StatusOr<std::string> PrintGrammar(ExpressionId root) const;

 private:
  static constexpr int64_t kNoMatch = -1;

  enum class Kind : uint8_t {
    kLiteral,
    kCharacter,
    kToken,
    kTextWithout,
    kSequence,
    kChoice,
    kRepeat,
    kRule,
  };

  struct Expression {
    Kind kind;
    std::string text;
    CharacterSet characters;
    std::vector<ExpressionId> children;
    TokenId token = 0;
    int min_count = 1;
    int max_count = 1;
    int64_t min_length = kNoMatch;
  };

  class Printer;

  ExpressionId AddExpression(Expression expression);
  // Returns kNoMatch unless the known min_length of the children determines a match.
  int64_t ComputeMinLength(const Expression& expression) const;

  const int64_t max_bytes_;
  int64_t num_bytes_ = 0;
  std::deque<Expression> expressions_;
  int num_analyzed_expressions_ = 0;
};

}  // namespace caravan
