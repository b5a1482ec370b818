#include "scheduler/constraints/grammar_builder.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/utf8.h"

namespace caravan {

ExpressionId GrammarBuilder::AddExpression(Expression expression) {
  constexpr int kAllocationBytes = 32;
  num_bytes_ += sizeof(Expression) + kAllocationBytes + expression.text.size() +
                expression.characters.ranges().size_bytes() +
                expression.children.capacity() * sizeof(ExpressionId);
  expressions_.push_back(std::move(expression));
  return std::ssize(expressions_) - 1;
}

ExpressionId GrammarBuilder::AddLiteral(absl::string_view text) {
  return AddExpression({Kind::kLiteral, std::string(text)});
}

ExpressionId GrammarBuilder::AddCharacter(const CharacterSet& characters) {
  const CharacterSet surrogates = {{0xD800, 0xDFFF}};
  return AddExpression(
      {.kind = Kind::kCharacter, .characters = characters.ComputeDifference(surrogates)});
}

ExpressionId GrammarBuilder::AddToken(TokenId token) {
  return AddExpression({.kind = Kind::kToken, .token = token});
}

ExpressionId GrammarBuilder::AddTextWithout(absl::string_view excluded_text) {
  return AddRule(AddExpression({Kind::kTextWithout, std::string(excluded_text)}));
}

ExpressionId GrammarBuilder::AddSequence(std::vector<ExpressionId> elements) {
  if (elements.empty()) return AddLiteral("");
  if (elements.size() == 1) return elements.front();
  return AddExpression({.kind = Kind::kSequence, .children = std::move(elements)});
}

ExpressionId GrammarBuilder::AddChoice(std::vector<ExpressionId> alternatives) {
  if (alternatives.size() == 1) return alternatives.front();
  return AddExpression({.kind = Kind::kChoice, .children = std::move(alternatives)});
}

ExpressionId GrammarBuilder::AddRepeat(ExpressionId element, int min_count, int max_count) {
  if (min_count > max_count) return AddChoice({});
  if (max_count == 0) return AddLiteral("");
  if (min_count == 1 && max_count == 1) return element;
  return AddExpression({.kind = Kind::kRepeat,
                        .children = {element},
                        .min_count = min_count,
                        .max_count = max_count});
}

ExpressionId GrammarBuilder::DeclareRule() { return AddExpression({Kind::kRule}); }

void GrammarBuilder::DefineRule(ExpressionId rule, ExpressionId body) {
  expressions_[rule].children = {body};
}

ExpressionId GrammarBuilder::AddRule(ExpressionId body) {
  return AddExpression({.kind = Kind::kRule, .children = {body}});
}

absl::Status GrammarBuilder::CheckSize() const {
  if (num_bytes_ <= max_bytes_) return absl::OkStatus();
  return InvalidArgument("the grammar exceeds the limit of %d bytes", max_bytes_);
}

int64_t GrammarBuilder::ComputeMinLength(const Expression& expression) const {
  switch (expression.kind) {
    case Kind::kLiteral:
      return std::ssize(expression.text);
    case Kind::kCharacter:
      return expression.characters.ranges().empty() ? kNoMatch : 1;
    case Kind::kToken:
      return 1;
    case Kind::kTextWithout:
      return 0;
    case Kind::kChoice: {
      int64_t min_length = kNoMatch;
      for (const ExpressionId child : expression.children) {
        const int64_t length = expressions_[child].min_length;
        if (CanMatch(child) && (min_length == kNoMatch || length < min_length)) min_length = length;
      }
      return min_length;
    }
    default: {
      if (expression.min_count == 0) return 0;
      int64_t total_length = 0;
      for (const ExpressionId child : expression.children) {
        if (!CanMatch(child)) return kNoMatch;
        total_length += expressions_[child].min_length;
      }
      return total_length * expression.min_count;
    }
  }
}

// Knuth's generalization of Dijkstra's algorithm to grammars.
absl::Status GrammarBuilder::AnalyzeExpressions() {
  RETURN_IF_ERROR(CheckSize());
  const ExpressionId first_id = std::exchange(num_analyzed_expressions_, expressions_.size());
  std::vector<std::vector<ExpressionId>> parents(expressions_.size() - first_id);
  std::vector<int> num_unknown_children(parents.size());
  using Candidate = std::pair<int64_t, ExpressionId>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto add_candidate = [&](ExpressionId id) {
    const int64_t length = ComputeMinLength(expressions_[id]);
    if (length != kNoMatch) candidates.emplace(length, id);
  };
  for (ExpressionId id = first_id; id < expressions_.size(); ++id) {
    for (const ExpressionId child : expressions_[id].children) {
      if (child < first_id) continue;
      parents[child - first_id].push_back(id);
      ++num_unknown_children[id - first_id];
    }
    add_candidate(id);
  }
  while (!candidates.empty()) {
    const auto [length, id] = candidates.top();
    candidates.pop();
    if (CanMatch(id)) continue;
    if (length > kMaxMatchLength) {
      return InvalidArgument("the grammar requires a text of %d characters, but the limit is %d",
                             length, kMaxMatchLength);
    }
    expressions_[id].min_length = length;
    for (const ExpressionId parent : parents[id - first_id]) {
      if (expressions_[parent].kind == Kind::kChoice) {
        candidates.emplace(length, parent);
      } else if (--num_unknown_children[parent - first_id] == 0) {
        add_candidate(parent);
      }
    }
  }
  return absl::OkStatus();
}

class GrammarBuilder::Printer {
 public:
  explicit Printer(const GrammarBuilder& builder)
      : builder_(builder), is_referenced_(builder.expressions_.size()) {}

  absl::StatusOr<std::string> PrintRules(ExpressionId root) && {
    text_ = "root ::= ";
    PrintAlternatives(root);
    while (!pending_rules_.empty()) {
      const ExpressionId rule = pending_rules_.back();
      pending_rules_.pop_back();
      absl::StrAppend(&text_, "\nr", rule, " ::= ");
      PrintAlternatives(builder_.expressions_[rule].children.front());
    }
    if (ExceedsMaxBytes())
      return InvalidArgument("the EBNF exceeds the limit of %d bytes", GetMaxBytes());
    text_.shrink_to_fit();
    return std::move(text_);
  }

 private:
  int64_t GetMaxBytes() const { return builder_.max_bytes_ / 8; }
  bool ExceedsMaxBytes() const { return std::ssize(text_) > GetMaxBytes(); }

  void PrintAlternatives(ExpressionId id) {
    const Expression& expression = builder_.expressions_[id];
    if (expression.kind != Kind::kChoice) return PrintExpression(id);
    absl::string_view separator;
    for (const ExpressionId child : expression.children) {
      if (!builder_.CanMatch(child)) continue;
      absl::StrAppend(&text_, std::exchange(separator, "| "));
      PrintAlternatives(child);
    }
  }

  void PrintExpression(ExpressionId id) {
    if (ExceedsMaxBytes()) return;
    const Expression& expression = builder_.expressions_[id];
    switch (expression.kind) {
      case Kind::kLiteral:
        PrintLiteral(expression.text);
        break;
      case Kind::kCharacter:
        PrintCharacterClass(expression.characters, expression.characters.Contains(kMaxCodePoint));
        break;
      case Kind::kToken:
        absl::StrAppend(&text_, "Token(", expression.token, ")");
        break;
      case Kind::kTextWithout:
        text_ += "TagDispatch(loop_after_dispatch=false, excludes=(";
        PrintLiteral(expression.text);
        text_ += ",))";
        break;
      case Kind::kSequence:
        for (const ExpressionId child : expression.children) PrintExpression(child);
        return;
      case Kind::kChoice:
        PrintGroup(id);
        break;
      case Kind::kRepeat:
        PrintRepeat(expression);
        break;
      case Kind::kRule:
        if (!is_referenced_[id]) pending_rules_.push_back(id);
        is_referenced_[id] = true;
        absl::StrAppend(&text_, "r", id);
        break;
    }
    text_ += ' ';
  }

  void PrintGroup(ExpressionId id) {
    text_ += '(';
    PrintAlternatives(id);
    text_ += ')';
  }

  void PrintRepeat(const Expression& repeat) {
    const ExpressionId child_id = repeat.children.front();
    const Expression& child = builder_.expressions_[child_id];
    const bool is_unbounded = repeat.max_count == kUnboundedCount;
    if (!builder_.CanMatch(child_id)) return PrintLiteral("");
    if (child.kind != Kind::kCharacter) {
      PrintGroup(child_id);
    } else if (is_unbounded && repeat.min_count == 1) {
      // xgrammar matches a starred class without a rule of its own.
      PrintExpression(child_id);
      PrintExpression(child_id);
      text_ += '*';
      return;
    } else {
      // xgrammar counts the repetitions of a negated class, but unrolls those of other classes.
      constexpr int kMaxUnrolledCount = 20;
      const int count = is_unbounded ? repeat.min_count : repeat.max_count;
      PrintCharacterClass(child.characters,
                          count > kMaxUnrolledCount || child.characters.Contains(kMaxCodePoint));
    }
    if (!is_unbounded) {
      absl::StrAppend(&text_, repeat.max_count == 1
                                  ? "?"
                                  : absl::StrFormat("{%d,%d}", repeat.min_count, repeat.max_count));
    } else {
      absl::StrAppend(&text_,
                      repeat.min_count == 0 ? "*" : absl::StrCat("{", repeat.min_count, ",}"));
    }
  }

  void PrintLiteral(absl::string_view literal) {
    text_ += '"';
    while (!literal.empty()) {
      const absl::string_view character = GetFirstCharacter(literal);
      literal.remove_prefix(character.size());
      if (absl::ascii_iscntrl(character.front()) || character == "\"" || character == "\\") {
        PrintCodePoint(character.front());
      } else {
        absl::StrAppend(&text_, character);
      }
    }
    text_ += '"';
  }

  void PrintCharacterClass(const CharacterSet& characters, bool is_negated) {
    text_ += is_negated ? "[^" : "[";
    const CharacterSet listed_characters = is_negated ? characters.ComputeComplement() : characters;
    for (const auto [first, last] : listed_characters.ranges()) {
      PrintCodePoint(first);
      if (first == last) continue;
      text_ += '-';
      PrintCodePoint(last);
    }
    text_ += ']';
  }

  void PrintCodePoint(uint32_t code_point) {
    if (code_point < 0x80 && absl::ascii_isalnum(code_point)) {
      text_ += static_cast<char>(code_point);
    } else if (code_point <= 0xFFFF) {
      absl::StrAppendFormat(&text_, "\\u%04x", code_point);
    } else {
      absl::StrAppendFormat(&text_, "\\U%08x", code_point);
    }
  }

  const GrammarBuilder& builder_;
  std::vector<bool> is_referenced_;  // [expressions]
  std::vector<ExpressionId> pending_rules_;
  std::string text_;
};

absl::StatusOr<std::string> GrammarBuilder::PrintGrammar(ExpressionId root) const {
  return Printer(*this).PrintRules(root);
}

}  // namespace caravan
