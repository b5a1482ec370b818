#include "scheduler/constraints/regex.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "scheduler/constraints/pattern_scanner.h"

namespace caravan {
namespace {

Regex CreateParentRegex(Regex::Kind kind, std::vector<Regex> children) {
  if (children.size() == 1) return std::move(children.front());
  return {.kind = kind, .children = std::move(children)};
}

Regex CreateRepeatRegex(Regex element, RepeatCounts counts) {
  Regex repeat = {
      .kind = Regex::Kind::kRepeat, .min_count = counts.min_count, .max_count = counts.max_count};
  repeat.children.push_back(std::move(element));
  return repeat;
}

class RegexParser {
 public:
  explicit RegexParser(absl::string_view pattern) : scanner_(pattern) {}

  absl::StatusOr<Regex> ParsePattern() {
    ASSIGN_OR_RETURN(Regex regex, ParseAlternatives(/*depth=*/0));
    if (!scanner_.is_at_end()) return scanner_.CreateError("\")\" has no matching \"(\"");
    return regex;
  }

 private:
  absl::StatusOr<Regex> ParseAlternatives(int depth) {
    std::vector<Regex> alternatives;
    do {
      std::vector<Regex> elements;
      while (!scanner_.is_at_end() && !scanner_.StartsWith("|") && !scanner_.StartsWith(")")) {
        ASSIGN_OR_RETURN(elements.emplace_back(), ParseAtom(depth));
        ASSIGN_OR_RETURN(const std::optional<RepeatCounts> counts, scanner_.ScanQuantifier());
        if (!counts) continue;
        scanner_.ConsumePrefix("?");  // A lazy quantifier matches the same texts.
        elements.back() = CreateRepeatRegex(std::move(elements.back()), *counts);
      }
      alternatives.push_back(CreateParentRegex(Regex::Kind::kSequence, std::move(elements)));
    } while (scanner_.ConsumePrefix("|"));
    return CreateParentRegex(Regex::Kind::kChoice, std::move(alternatives));
  }

  absl::StatusOr<Regex> ParseAtom(int depth) {
    ASSIGN_OR_RETURN(const std::optional<RepeatCounts> counts, scanner_.ScanQuantifier());
    if (counts) return scanner_.CreateError("a quantifier has nothing to repeat");
    if (scanner_.ConsumePrefix("(")) return ParseGroup(depth + 1);
    if (scanner_.ConsumePrefix("^")) return Regex{Regex::Kind::kStartAnchor};
    if (scanner_.ConsumePrefix("$")) return Regex{Regex::Kind::kEndAnchor};
    if (scanner_.ConsumePrefix(".")) {
      const CharacterSet line_terminators = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
      return Regex{Regex::Kind::kCharacter, line_terminators.ComputeComplement()};
    }
    ASSIGN_OR_RETURN(CharacterSet characters, scanner_.ConsumePrefix("[")
                                                  ? scanner_.ScanCharacterClass()
                                                  : scanner_.ScanCharacters());
    return Regex{Regex::Kind::kCharacter, std::move(characters)};
  }

  absl::StatusOr<Regex> ParseGroup(int depth) {
    if (depth > kMaxGroupDepth) {
      return scanner_.CreateError(absl::StrCat("groups are nested deeper than ", kMaxGroupDepth));
    }
    for (const absl::string_view prefix : {"?=", "?!", "?<=", "?<!"}) {
      if (!scanner_.StartsWith(prefix)) continue;
      return scanner_.CreateError(absl::StrCat("the lookaround (", prefix, " is not supported"));
    }
    if (scanner_.ConsumePrefix("?<") || scanner_.ConsumePrefix("?P<")) {
      const size_t name_length = scanner_.remaining_text().find('>');
      if (name_length == absl::string_view::npos) return scanner_.CreateError("expected \">\"");
      scanner_.SkipBytes(name_length + 1);
    } else if (!scanner_.ConsumePrefix("?:") && scanner_.StartsWith("?")) {
      return scanner_.CreateError("inline flags and other (? extensions are not supported");
    }
    ASSIGN_OR_RETURN(Regex group, ParseAlternatives(depth));
    if (!scanner_.ConsumePrefix(")")) return scanner_.CreateError("expected \")\"");
    return group;
  }

  PatternScanner scanner_;
};

bool ContainsAnchor(const Regex& regex, Regex::Kind anchor) {
  return regex.kind == anchor || std::ranges::any_of(regex.children, [&](const Regex& child) {
           return ContainsAnchor(child, anchor);
         });
}

// Removes each `anchor` that is at its own end of `regex`. In kSearch mode, an alternative that has
// no anchor gets any text at that end.
void ResolveAnchor(Regex::Kind anchor, RegexMode mode, Regex& regex) {
  const bool is_start = anchor == Regex::Kind::kStartAnchor;
  if (regex.kind == anchor) {
    regex = {};
  } else if (!ContainsAnchor(regex, anchor)) {
    if (mode == RegexMode::kFullMatch) return;
    Regex sequence;
    sequence.children.push_back(std::move(regex));
    sequence.children.insert(
        is_start ? sequence.children.begin() : sequence.children.end(),
        CreateRepeatRegex({Regex::Kind::kCharacter, {{0, kMaxCodePoint}}}, {0, kUnboundedCount}));
    regex = std::move(sequence);
  } else if (regex.kind == Regex::Kind::kChoice) {
    for (Regex& child : regex.children) ResolveAnchor(anchor, mode, child);
  } else if (regex.kind == Regex::Kind::kSequence) {
    ResolveAnchor(anchor, mode, is_start ? regex.children.front() : regex.children.back());
  }
}

// Both lengths saturate at kUnboundedCount.
struct LengthRange {
  int64_t min_length = 0;
  int64_t max_length = 0;
};

LengthRange ComputeLengthRange(const Regex& regex) {
  if (regex.kind == Regex::Kind::kCharacter) return {1, 1};
  const bool is_choice = regex.kind == Regex::Kind::kChoice;
  LengthRange range = {is_choice ? kUnboundedCount : 0, 0};
  for (const Regex& child : regex.children) {
    const auto [min_length, max_length] = ComputeLengthRange(child);
    range = is_choice ? LengthRange{std::min(range.min_length, min_length),
                                    std::max(range.max_length, max_length)}
                      : LengthRange{range.min_length + min_length, range.max_length + max_length};
  }
  return {std::min<int64_t>(range.min_length * regex.min_count, kUnboundedCount),
          std::min<int64_t>(range.max_length * regex.max_count, kUnboundedCount)};
}

bool RestrictRepeatLength(int min_length, int max_length, Regex& repeat) {
  const LengthRange element = ComputeLengthRange(repeat.children.front());
  if (element.min_length == element.max_length) {
    if (element.min_length == 0) return false;
    const int min_count = (min_length + element.min_length - 1) / element.min_length;
    repeat.min_count = std::max(repeat.min_count, min_count);
    if (max_length != kUnboundedCount) {
      repeat.max_count = std::min<int>(repeat.max_count, max_length / element.min_length);
    }
    return repeat.min_count <= repeat.max_count;
  }
  if (repeat.min_count * element.min_length < min_length) return false;
  return repeat.max_count != kUnboundedCount &&
         RestrictRegexLength(0, max_length / repeat.max_count, repeat.children.front());
}

// The characters that max_length allows beyond the shortest match are divided evenly among the
// elements of variable length. The longest element supplies the characters that min_length lacks.
bool RestrictSequenceLength(int min_length, int max_length, Regex& sequence) {
  // A smaller extra_length would exclude most of the texts that the schema intends.
  constexpr int kMinExtraLength = 16;
  std::vector<std::pair<int64_t, Regex*>> variable_elements;  // By the size of the length range.
  for (Regex& child : sequence.children) {
    const LengthRange range = ComputeLengthRange(child);
    if (range.max_length == range.min_length) continue;
    variable_elements.emplace_back(range.max_length - range.min_length, &child);
  }
  std::ranges::stable_sort(variable_elements, {}, &std::pair<int64_t, Regex*>::first);
  const int64_t shortest_length = ComputeLengthRange(sequence).min_length;
  int64_t remaining_length = max_length - shortest_length;
  for (int i = 0; i < variable_elements.size(); ++i) {
    const auto [range_size, element] = variable_elements[i];
    const int num_remaining_elements = std::ssize(variable_elements) - i;
    const int64_t extra_length = remaining_length / num_remaining_elements;
    if (num_remaining_elements > 1 &&
        extra_length < std::min<int64_t>(range_size, kMinExtraLength)) {
      return false;
    }
    const int64_t length = ComputeLengthRange(*element).min_length;
    const int64_t missing_length = num_remaining_elements == 1 ? min_length - shortest_length : 0;
    if (!RestrictRegexLength(length + std::max<int64_t>(missing_length, 0),
                             max_length == kUnboundedCount ? max_length : length + extra_length,
                             *element)) {
      return false;
    }
    if (max_length != kUnboundedCount) remaining_length -= std::min(extra_length, range_size);
  }
  return true;
}

}  // namespace

absl::StatusOr<Regex> ParseRegex(absl::string_view pattern, RegexMode mode) {
  if (pattern.size() > kMaxRegexBytes) {
    return InvalidArgument("the regular expression has %d bytes, but the limit is %d",
                           pattern.size(), kMaxRegexBytes);
  }
  ASSIGN_OR_RETURN(Regex regex, RegexParser(pattern).ParsePattern());
  for (const Regex::Kind anchor : {Regex::Kind::kStartAnchor, Regex::Kind::kEndAnchor}) {
    ResolveAnchor(anchor, mode, regex);
    if (!ContainsAnchor(regex, anchor)) continue;
    return InvalidArgument("%s is supported only at the %s of the regular expression",
                           anchor == Regex::Kind::kStartAnchor ? "^" : "$",
                           anchor == Regex::Kind::kStartAnchor ? "start" : "end");
  }
  return regex;
}

bool RestrictRegexLength(int min_length, int max_length, Regex& regex) {
  const LengthRange range = ComputeLengthRange(regex);
  if (range.min_length >= min_length && range.max_length <= max_length) return true;
  if (range.min_length > max_length || range.max_length < min_length) return false;
  if (regex.kind == Regex::Kind::kRepeat)
    return RestrictRepeatLength(min_length, max_length, regex);
  if (regex.kind == Regex::Kind::kSequence) {
    return RestrictSequenceLength(min_length, max_length, regex);
  }
  std::erase_if(regex.children, [&](const Regex& child) {
    const LengthRange child_range = ComputeLengthRange(child);
    return child_range.min_length > max_length || child_range.max_length < min_length;
  });
  return !regex.children.empty() && std::ranges::all_of(regex.children, [&](Regex& child) {
    return RestrictRegexLength(min_length, max_length, child);
  });
}

ExpressionId AddRegex(const Regex& regex,
                      absl::FunctionRef<ExpressionId(const CharacterSet&)> add_character,
                      GrammarBuilder& builder) {
  if (regex.kind == Regex::Kind::kCharacter) return add_character(regex.characters);
  std::vector<ExpressionId> children;
  children.reserve(regex.children.size());
  for (const Regex& child : regex.children) {
    children.push_back(AddRegex(child, add_character, builder));
  }
  if (regex.kind == Regex::Kind::kChoice) return builder.AddChoice(std::move(children));
  return builder.AddRepeat(builder.AddSequence(std::move(children)), regex.min_count,
                           regex.max_count);
}

}  // namespace caravan
