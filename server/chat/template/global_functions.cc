#include <array>
#include <ctime>
#include <string>

#include "absl/time/time.h"
#include "base/utf8.h"
#include "server/chat/template/builtins.h"
#include "server/chat/template/serialization.h"

namespace caravan::jinja {
namespace {

template <Type kType>
Value CreateMapping(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  const auto [positional, keywords] = call.arguments();
  if (positional.size() > 1) {
    ThrowError("dict and namespace take 1 positional argument, not %d", positional.size());
  }
  Dict* const dict = Dict::Create(sandbox, keywords.size());
  for (const Value& source : positional) {
    CheckIsDefined(source);
    for (const Value& item : source.type() == Type::kDict ? ListItems(sandbox, source.dict())
                                                          : IterateValue(sandbox, source)) {
      const ValueSpan pair = IterateValue(sandbox, item);
      if (pair.size() != 2) ThrowError("a dict item must have 2 elements, not %d", pair.size());
      dict->SetValue(sandbox, pair[0], pair[1]);
    }
  }
  for (const auto& [key, value] : keywords) dict->SetValue(sandbox, key, value);
  return Value::FromDict(dict, kType);
}

Value CreateRange(const Call& call) {
  constexpr int kMaxRangeLength = 100'000;  // As in Jinja2's sandbox.
  for (const Value& bound : call.arguments().positional) {
    if (!bound.is_integral()) ThrowTypeError("an argument of range", "int", bound);
  }
  const int64_t start = call.HasArgument(1) ? call.GetInt(0) : 0;
  const int64_t stop = call.GetInt(1, call.GetInt(0));
  const int64_t step = call.GetInt(2, 1);
  if (step == 0) ThrowError("the step of range is zero");
  const int64_t length = std::max<int64_t>(0, (stop - start + step - (step > 0 ? 1 : -1)) / step);
  if (length > kMaxRangeLength) {
    ThrowError("a range of %d elements exceeds the limit of %d", length, kMaxRangeLength);
  }
  ArenaVector<Value> elements(call.sandbox(), length);
  for (int64_t i = 0; i < length; ++i) elements.Append(Value::FromInt(start + i * step));
  return Value::FromElements(elements.span(), Type::kRange);
}

Value RaiseException(const Call& call) {
  ThrowError("%s", ConvertToText(call.sandbox(), call.GetArgument(0)).view());
}

Value FormatCurrentTime(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  const Text format = call.GetText(0);
  std::array<char, 1024> buffer;
  sandbox.ChargeSteps(buffer.size() + format.size());
  const std::time_t seconds = absl::ToTimeT(sandbox.wall_time());
  std::tm local_time{};
  localtime_r(&seconds, &local_time);
  // The leading space distinguishes an empty result from an overflow, for which strftime returns 0.
  const std::string padded_format = " " + std::string(format.view());
  const absl::string_view padded_result(
      buffer.data(),
      std::strftime(buffer.data(), buffer.size(), padded_format.c_str(), &local_time));
  if (padded_result.empty() || !IsValidUtf8(padded_result)) {
    ThrowError("the result of strftime_now is not UTF-8 of less than %d bytes", buffer.size());
  }
  const bool is_trusted = format.FindOrigin(Origin::kCaller) == format.size();
  return Value::FromText(Text::FromCopy(sandbox, padded_result.substr(1),
                                        is_trusted ? Origin::kTemplate : Origin::kCaller));
}

constexpr Builtin kGlobalFunctions[] = {
    {"dict", CreateMapping<Type::kDict>, {}, Builtin::kVariadic},
    {"namespace", CreateMapping<Type::kNamespace>, {}, Builtin::kVariadic},
    {"raise_exception", RaiseException, {"message"}, 1},
    {"range", CreateRange, {"start", "stop", "step"}, 1},
    {"strftime_now", FormatCurrentTime, {"format"}, 1},
};

}  // namespace

const Builtin* FindGlobalFunction(absl::string_view name) {
  return FindBuiltin(kGlobalFunctions, name);
}

}  // namespace caravan::jinja
