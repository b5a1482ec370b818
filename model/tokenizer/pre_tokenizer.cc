#include "model/tokenizer/pre_tokenizer.h"

#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "base/status.h"
#include "model/tokenizer/byte_level.h"
#include "model/tokenizer/components.h"
#include "model/tokenizer/split.h"

namespace caravan::tokenizer {
namespace {

using Step = PreTokenizer::Step;

// Bounds the recursion depth of RunSteps.
constexpr int kMaxSteps = 64;

// ASCII punctuation and the category P of Unicode 8, which Hugging Face's tables implement. The
// lookahead excludes later additions to the category.
constexpr absl::string_view kPunctuationPattern =
    "(?![\u061D\u09FD\u0A76\u0C77\u0C84\u1B4E-\u1B4F\u1B7D-\u1B7F\u2E43-\u2E4F\u2E52-\u2E5D"
    "\U00010D6E\U00010EAD\U00010F55-\U00010F59\U00010F86-\U00010F89\U000113D4-\U000113D8"
    "\U0001144B-\U0001145D\U00011660-\U0001166C\U000116B9\U0001183B\U00011944-\U00011FFF"
    "\U00012FF1-\U00012FF2\U00016D6D-\U00016FE2\U0001E5FF\U0001E95E-\U0001E95F])"
    "[\\p{P}$+<=>^`|~\u166D\U000111C9]";

Step MakeSplitStep(const Regex& regex, SplitBehavior behavior, bool invert) {
  // Both matches and gaps become segments, so `invert` has no effect.
  if (behavior == SplitBehavior::kIsolated) {
    return [regex](absl::string_view segment, bool, SegmentCallback on_segment) {
      return regex.SplitText(segment, on_segment);
    };
  }
  return [=](absl::string_view segment, bool, SegmentCallback on_segment) {
    return SplitAtDelimiters(regex, behavior, invert, segment, on_segment);
  };
}

absl::StatusOr<std::string> ParseSplitPattern(const JsonNode& pattern) {
  const bool is_literal = !pattern["String"].is_null();
  const absl::string_view key = is_literal ? "String" : "Regex";
  RETURN_IF_ERROR(pattern.CheckKeys({key}));
  ASSIGN_OR_RETURN(const absl::string_view text, pattern[key].GetString());
  return is_literal ? Regex::EscapeLiteral(text) : std::string(text);
}

absl::StatusOr<Step> ParseSplit(const JsonNode& component) {
  RETURN_IF_ERROR(component.CheckKeys({"type", "pattern", "behavior", "invert"}));
  ASSIGN_OR_RETURN(SplitBehavior behavior, ParseSplitBehavior(component["behavior"]));
  ASSIGN_OR_RETURN(const bool invert, component["invert"].GetBool());
  ASSIGN_OR_RETURN(const std::string pattern, ParseSplitPattern(component["pattern"]));
  const absl::StatusOr<Regex> regex = Regex::Compile(pattern);
  if (!regex.ok()) return component["pattern"].MakeError("%s", regex.status().message());

  // These patterns leave no gap to remove, and only kIsolated uses their ASCII matchers.
  if (behavior == SplitBehavior::kRemoved && invert &&
      (pattern == kGpt2Pattern || pattern == kLlama3Pattern || pattern == kQwenPattern)) {
    behavior = SplitBehavior::kIsolated;
  }
  return MakeSplitStep(*regex, behavior, invert);
}

absl::StatusOr<Step> ParsePunctuation(const JsonNode& component) {
  RETURN_IF_ERROR(component.CheckKeys({"type", "behavior"}));
  SplitBehavior behavior = SplitBehavior::kIsolated;
  if (!component["behavior"].is_null()) {
    ASSIGN_OR_RETURN(behavior, ParseSplitBehavior(component["behavior"]));
  }
  ASSIGN_OR_RETURN(const Regex regex, Regex::Compile(kPunctuationPattern));
  return MakeSplitStep(regex, behavior, /*invert=*/false);
}

absl::StatusOr<Step> ParseDigits(const JsonNode& component) {
  RETURN_IF_ERROR(component.CheckKeys({"type", "individual_digits"}));
  ASSIGN_OR_RETURN(const bool individual_digits, component["individual_digits"].GetBool());
  ASSIGN_OR_RETURN(const Regex regex,
                   Regex::Compile(absl::StrCat(kDigitPattern, individual_digits ? "" : "+")));
  return MakeSplitStep(regex, SplitBehavior::kIsolated, /*invert=*/false);
}

absl::StatusOr<Step> ParseByteLevel(const JsonNode& component, bool maps_bytes) {
  RETURN_IF_ERROR(CheckByteLevelKeys(component));
  ASSIGN_OR_RETURN(const bool add_prefix_space, component["add_prefix_space"].GetBool());
  ASSIGN_OR_RETURN(const bool use_regex, component["use_regex"].GetBool(true));
  ASSIGN_OR_RETURN(const Regex regex, Regex::Compile(kGpt2Pattern));
  return [=](absl::string_view segment, bool, SegmentCallback on_segment) {
    std::string prefixed_segment;
    if (add_prefix_space && segment.front() != ' ') {
      prefixed_segment = absl::StrCat(" ", segment);
      segment = prefixed_segment;
    }
    const auto emit_mapped_word = [&](absl::string_view word) {
      return on_segment(BytesToUnicode(word));
    };
    const SegmentCallback on_word = maps_bytes ? emit_mapped_word : on_segment;
    return use_regex ? regex.SplitText(segment, on_word) : on_word(segment);
  };
}

absl::StatusOr<Step> ParseMetaspace(const JsonNode& component) {
  ASSIGN_OR_RETURN(const Metaspace metaspace, Metaspace::Parse(component));
  return [metaspace](absl::string_view segment, bool is_text_start, SegmentCallback on_segment) {
    std::string marked_text = absl::StrReplaceAll(segment, {{" ", metaspace.marker}});
    const bool prepends_marker =
        metaspace.prepend_scheme == Metaspace::PrependScheme::kAlways ||
        (metaspace.prepend_scheme == Metaspace::PrependScheme::kFirst && is_text_start);
    if (prepends_marker && !absl::StartsWith(marked_text, metaspace.marker)) {
      marked_text.insert(0, metaspace.marker);
    }
    if (!metaspace.split_at_marker) return on_segment(marked_text);
    for (absl::string_view remaining = marked_text; !remaining.empty();) {
      const absl::string_view word = remaining.substr(0, remaining.find(metaspace.marker, 1));
      RETURN_IF_ERROR(on_segment(word));
      remaining.remove_prefix(word.size());
    }
    return absl::OkStatus();
  };
}

absl::StatusOr<Step> ParsePreTokenizerStep(const JsonNode& component, bool is_last) {
  const absl::string_view type = GetComponentType(component);
  if (type == "Split") return ParseSplit(component);
  if (type == "Punctuation") return ParsePunctuation(component);
  if (type == "Digits") return ParseDigits(component);
  if (type == "ByteLevel") return ParseByteLevel(component, !is_last);
  if (type == "Metaspace") return ParseMetaspace(component);
  return component["type"].MakeUnsupportedError();
}

}  // namespace

absl::StatusOr<PreTokenizer> PreTokenizer::Parse(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> components,
                   FlattenComponents(node, "pretokenizers"));
  if (components.size() > kMaxSteps) {
    return node.MakeError("the sequence has %d steps, but the limit is %d", components.size(),
                          kMaxSteps);
  }
  PreTokenizer pre_tokenizer;
  bool may_remove_text = false;
  for (const JsonNode& component : components) {
    // RunSteps assumes that the first segment of a step starts at the start of its input.
    if (may_remove_text && component["prepend_scheme"].json() == "first") {
      return component.MakeError(R"(prepend_scheme "first" after "Removed" is not supported)");
    }
    may_remove_text |= component["behavior"].json() == "Removed";
    ASSIGN_OR_RETURN(pre_tokenizer.steps_.emplace_back(),
                     ParsePreTokenizerStep(component, &component == &components.back()));
    pre_tokenizer.ends_with_byte_level_ = GetComponentType(component) == "ByteLevel";
  }
  return pre_tokenizer;
}

std::string PreTokenizer::MapToVocabularyAlphabet(absl::string_view word) const {
  return ends_with_byte_level_ ? BytesToUnicode(word) : std::string(word);
}

absl::Status PreTokenizer::RunSteps(int step_index, absl::string_view segment, bool is_text_start,
                                    SegmentCallback on_segment) const {
  if (step_index == steps_.size()) return on_segment(segment);
  if (step_index + 1 == steps_.size()) {
    return steps_[step_index](segment, is_text_start, on_segment);
  }
  return steps_[step_index](segment, is_text_start, [&](absl::string_view subsegment) {
    return RunSteps(step_index + 1, subsegment, std::exchange(is_text_start, false), on_segment);
  });
}

}  // namespace caravan::tokenizer
