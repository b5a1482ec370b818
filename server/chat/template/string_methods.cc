#include "server/chat/template/string_methods.h"

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/match.h"
#include "base/utf8.h"
#include "server/chat/template/builtins.h"
#include "server/chat/template/operators.h"
#include "server/chat/template/serialization.h"
#include "server/chat/template/string_formatting.h"
#include "server/chat/template/unicode.h"

namespace caravan::jinja {
namespace {

constexpr size_t kNotFound = absl::string_view::npos;

// Returns the length in bytes of the longest prefix, or suffix, whose characters all match.
template <typename Predicate>
size_t CountMatchingBytes(Sandbox& sandbox, absl::string_view text, bool is_suffix,
                          Predicate is_match) {
  const size_t size = text.size();
  while (!text.empty()) {
    const absl::string_view character =
        is_suffix ? GetLastCharacter(text) : GetFirstCharacter(text);
    if (!is_match(character)) break;
    text = text.substr(is_suffix ? 0 : character.size(), text.size() - character.size());
  }
  sandbox.ChargeSteps((size - text.size()) / 2);
  return size - text.size();
}

// Removes `num_bytes` from the start or the end of `text`, and returns the removed part.
Text RemoveBytes(Text& text, size_t num_bytes, bool is_suffix) {
  const size_t boundary = is_suffix ? text.size() - num_bytes : num_bytes;
  const Text head = text.GetSubstring(0, boundary);
  const Text tail = text.GetSubstring(boundary, text.size());
  text = is_suffix ? head : tail;
  return is_suffix ? tail : head;
}

size_t SearchText(Sandbox& sandbox, Text text, Text pattern, bool is_reverse) {
  return is_reverse ? FindLastSubstring(sandbox, text.view(), pattern.view())
                    : FindSubstring(sandbox, text.view(), pattern.view());
}

Text GetSeparator(const Call& call) {
  const Text separator = call.GetText(0);
  if (separator.empty()) ThrowError("the separator 'sep' is empty");
  return separator;
}

template <StripSide kSide>
Value StripString(const Call& call) {
  return Value::FromText(
      StripText(call.sandbox(), call.self().text(), call.GetArgument(0, Value::MakeNone()), kSide),
      call.self().is_markup());
}

template <bool kIsReverse>
Value SplitString(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  Text remainder = call.self().text();
  int64_t num_remaining_splits = call.GetInt(1, -1);
  ArenaVector<Value> parts(sandbox);
  if (call.HasArgument(0)) {
    const Text separator = GetSeparator(call);
    for (; num_remaining_splits != 0; --num_remaining_splits) {
      const size_t offset = SearchText(sandbox, remainder, separator, kIsReverse);
      if (offset == kNotFound) break;
      const size_t part_bytes = kIsReverse ? remainder.size() - offset - separator.size() : offset;
      parts.Append(Value::FromText(RemoveBytes(remainder, part_bytes, kIsReverse)));
      RemoveBytes(remainder, separator.size(), kIsReverse);
    }
    parts.Append(Value::FromText(remainder));
  } else {
    const auto remove_run = [&](auto is_match) {
      const size_t num_bytes = CountMatchingBytes(sandbox, remainder.view(), kIsReverse, is_match);
      return RemoveBytes(remainder, num_bytes, kIsReverse);
    };
    for (remove_run(IsWhitespace); !remainder.empty(); remove_run(IsWhitespace)) {
      parts.Append(Value::FromText(num_remaining_splits-- == 0
                                       ? std::exchange(remainder, {})
                                       : remove_run(std::not_fn(IsWhitespace))));
    }
  }
  if (kIsReverse) std::ranges::reverse(parts.span());
  return Value::FromElements(parts.span());
}

template <bool kIsReverse>
Value PartitionString(const Call& call) {
  const Text text = call.self().text();
  const Text separator = GetSeparator(call);
  size_t start = SearchText(call.sandbox(), text, separator, kIsReverse);
  size_t end = start + separator.size();
  if (start == kNotFound) start = end = kIsReverse ? 0 : text.size();
  const std::array parts = {Value::FromText(text.GetSubstring(0, start)),
                            Value::FromText(text.GetSubstring(start, end)),
                            Value::FromText(text.GetSubstring(end, text.size()))};
  return Value::FromElements(*call.sandbox().CreateObject(parts), Type::kTuple);
}

// Returns the part of the string that the arguments `start` and `end` select.
Text GetSearchRange(const Call& call) {
  if (!call.HasArgument(1) && !call.HasArgument(2)) return call.self().text();
  const Value none = Value::MakeNone();
  return GetSlice(call.sandbox(), call.self(), call.GetArgument(1, none), call.GetArgument(2, none),
                  none)
      .text();
}

bool HasAffix(Sandbox& sandbox, Text text, const Value& affix, bool is_suffix) {
  if (!affix.is_string()) ThrowTypeError("a prefix or suffix", "str", affix);
  sandbox.ChargeBytes(affix.text().size());
  return is_suffix ? absl::EndsWith(text.view(), affix.text().view())
                   : absl::StartsWith(text.view(), affix.text().view());
}

template <bool kIsSuffix>
Value MatchAffix(const Call& call) {
  const Text text = GetSearchRange(call);
  const Value argument = call.GetArgument(0);
  const ValueSpan affixes =
      argument.type() == Type::kTuple ? argument.elements() : ValueSpan(&argument, 1);
  return Value::FromBool(std::ranges::any_of(affixes, [&](const Value& affix) {
    return HasAffix(call.sandbox(), text, affix, kIsSuffix);
  }));
}

template <bool kIsSuffix>
Value RemoveAffix(const Call& call) {
  Text text = call.self().text();
  if (HasAffix(call.sandbox(), text, call.GetArgument(0), kIsSuffix)) {
    RemoveBytes(text, call.GetText(0).size(), kIsSuffix);
  }
  return Value::FromText(text);
}

template <bool kIsReverse, bool kIsRequired>
Value FindInString(const Call& call) {
  const Text range = GetSearchRange(call);
  const size_t offset = SearchText(call.sandbox(), range, call.GetText(0), kIsReverse);
  if (offset == kNotFound) {
    if (kIsRequired) ThrowError("the substring '%s' is not found", call.GetText(0).view());
    return Value::FromInt(-1);
  }
  const absl::string_view text = call.self().text().view();
  const size_t range_offset = range.view().data() - text.data();
  return Value::FromInt(CountCharacters(call.sandbox(), text.substr(0, range_offset + offset)));
}

Value CountSubstrings(const Call& call) {
  const absl::string_view text = GetSearchRange(call).view();
  const absl::string_view pattern = call.GetText(0).view();
  if (pattern.empty()) return Value::FromInt(CountCharacters(call.sandbox(), text) + 1);
  int64_t count = 0;
  for (size_t offset = 0;
       (offset = FindSubstring(call.sandbox(), text, pattern, offset)) != kNotFound;
       offset += pattern.size()) {
    ++count;
  }
  return Value::FromInt(count);
}

Value JoinStrings(const Call& call) {
  const ValueSpan elements = IterateValue(call.sandbox(), call.GetArgument(0));
  for (const Value& element : elements) {
    if (!element.is_string()) ThrowTypeError("an element of join", "str", element);
  }
  return Value::FromText(JoinValues(call.sandbox(), call.self().text(), elements));
}

template <CaseConversion kConversion>
Value ConvertStringCase(const Call& call) {
  return Value::FromText(ConvertCase(call.sandbox(), call.self().text(), kConversion),
                         call.self().is_markup());
}

template <bool (*kPredicate)(absl::string_view)>
Value MatchAllCharacters(const Call& call) {
  const absl::string_view text = call.self().text().view();
  const size_t num_bytes = CountMatchingBytes(call.sandbox(), text, false, kPredicate);
  return Value::FromBool(!text.empty() && num_bytes == text.size());
}

constexpr Builtin kStringMethods[] = {
    {"capitalize", ConvertStringCase<CaseConversion::kCapitalize>},
    {"count", CountSubstrings, {"sub", "start", "end"}, 1},
    {"endswith", MatchAffix<true>, {"suffix", "start", "end"}, 1},
    {"find", FindInString<false, false>, {"sub", "start", "end"}, 1},
    {"format",
     [](const Call& call) {
       return Value::FromText(
           FormatBraceStyle(call.sandbox(), call.self().text(), call.arguments()));
     },
     {},
     Builtin::kVariadic},
    {"index", FindInString<false, true>, {"sub", "start", "end"}, 1},
    {"isalnum", MatchAllCharacters<IsLetterOrNumber>},
    {"isalpha", MatchAllCharacters<IsLetter>},
    {"isdecimal", MatchAllCharacters<IsDecimalDigit>},
    {"isdigit", MatchAllCharacters<IsDecimalDigit>},
    {"islower", [](const Call& call) { return FindTest("lower")->function(call); }},
    {"isspace", MatchAllCharacters<IsWhitespace>},
    {"isupper", [](const Call& call) { return FindTest("upper")->function(call); }},
    {"join", JoinStrings, {"iterable"}, 1},
    {"lower", ConvertStringCase<CaseConversion::kLower>},
    {"lstrip", StripString<StripSide::kLeft>, {"chars"}},
    {"partition", PartitionString<false>, {"sep"}, 1},
    {"removeprefix", RemoveAffix<false>, {"prefix"}, 1},
    {"removesuffix", RemoveAffix<true>, {"suffix"}, 1},
    {"replace",
     [](const Call& call) {
       return Value::FromText(ReplaceText(call.sandbox(), call.self().text(), call.GetText(0),
                                          call.GetText(1), call.GetInt(2, -1)));
     },
     {"old", "new", "count"},
     2},
    {"rfind", FindInString<true, false>, {"sub", "start", "end"}, 1},
    {"rindex", FindInString<true, true>, {"sub", "start", "end"}, 1},
    {"rpartition", PartitionString<true>, {"sep"}, 1},
    {"rsplit", SplitString<true>, {"sep", "maxsplit"}},
    {"rstrip", StripString<StripSide::kRight>, {"chars"}},
    {"split", SplitString<false>, {"sep", "maxsplit"}},
    {"splitlines",
     [](const Call& call) {
       return Value::FromElements(SplitLines(call.sandbox(), call.self().text(), call.GetBool(0)));
     },
     {"keepends"}},
    {"startswith", MatchAffix<false>, {"prefix", "start", "end"}, 1},
    {"strip", StripString<StripSide::kBoth>, {"chars"}},
    {"title", ConvertStringCase<CaseConversion::kTitle>},
    {"upper", ConvertStringCase<CaseConversion::kUpper>},
};

}  // namespace

Text StripText(Sandbox& sandbox, Text text, const Value& characters, StripSide side) {
  if (!characters.is_none() && !characters.is_string()) {
    ThrowTypeError("the argument 'chars'", "str or None", characters);
  }
  const auto is_stripped = [&](absl::string_view character) {
    if (characters.is_none()) return IsWhitespace(character);
    return FindSubstring(sandbox, characters.text().view(), character) != kNotFound;
  };
  for (const bool is_suffix : {false, true}) {
    if (side == (is_suffix ? StripSide::kLeft : StripSide::kRight)) continue;
    RemoveBytes(text, CountMatchingBytes(sandbox, text.view(), is_suffix, is_stripped), is_suffix);
  }
  return text;
}

Text ReplaceText(Sandbox& sandbox, Text text, Text pattern, Text replacement, int64_t max_count) {
  TextBuilder builder(sandbox);
  size_t copied_end = 0;
  int64_t count = 0;
  for (size_t search_start = 0; count != max_count && search_start <= text.size(); ++count) {
    const size_t offset = FindSubstring(sandbox, text.view(), pattern.view(), search_start);
    if (offset == kNotFound) break;
    builder.Append(text.GetSubstring(copied_end, offset));
    builder.Append(replacement);
    search_start = copied_end = offset + pattern.size();
    // An empty pattern matches at every character boundary.
    if (pattern.empty()) {
      search_start += offset < text.size() ? GetUtf8CharacterLength(text.view()[offset]) : 1;
    }
  }
  if (count == 0) return text;
  builder.Append(text.GetSubstring(copied_end, text.size()));
  return builder.Build();
}

ValueSpan SplitLines(Sandbox& sandbox, Text text, bool keeps_line_breaks) {
  ArenaVector<Value> lines(sandbox);
  while (!text.empty()) {
    const size_t line_bytes =
        CountMatchingBytes(sandbox, text.view(), /*is_suffix=*/false, std::not_fn(IsLineBreak));
    const absl::string_view remainder = text.view().substr(line_bytes);
    const size_t break_bytes =
        absl::StartsWith(remainder, "\r\n") ? 2 : GetCharacterOffset(sandbox, remainder, 1);
    const Text line = RemoveBytes(text, line_bytes + break_bytes, /*is_suffix=*/false);
    lines.Append(Value::FromText(keeps_line_breaks ? line : line.GetSubstring(0, line_bytes)));
  }
  return lines.span();
}

Text JoinValues(Sandbox& sandbox, Text separator, ValueSpan elements) {
  sandbox.ChargeSteps(elements.size());
  TextBuilder builder(sandbox);
  for (const Value& element : elements) {
    if (&element != elements.data()) builder.Append(separator);
    builder.Append(ConvertToText(sandbox, element));
  }
  return builder.Build();
}

const Builtin* FindStringMethod(absl::string_view name) {
  return FindBuiltin(kStringMethods, name);
}

}  // namespace caravan::jinja
