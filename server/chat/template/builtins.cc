#include "server/chat/template/builtins.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/chat/template/serialization.h"

namespace caravan::jinja {

Call::Call(Sandbox& sandbox, const Builtin& builtin, const Value& self, const Arguments& arguments)
    : sandbox_(sandbox), builtin_(builtin), self_(self), arguments_(arguments) {
  if (builtin.num_required == Builtin::kVariadic) return;
  const auto& parameters = builtin.parameters;
  for (size_t index = 0; const Value& value : arguments.positional) {
    if (index == parameters.size() || parameters[index].empty()) {
      ThrowError("%s takes at most %d arguments, not %d", builtin.name, index,
                 arguments.positional.size());
    }
    bound_arguments_[index++] = &value;
  }
  for (const auto& [key, value] : arguments.keywords) {
    const absl::string_view name = key.text().view();
    const size_t index = std::ranges::find(parameters, name) - parameters.begin();
    if (index == parameters.size() || name.empty()) {
      ThrowError("%s has no parameter '%s'", builtin.name, name);
    }
    if (bound_arguments_[index]) ThrowError("%s has two values for '%s'", builtin.name, name);
    bound_arguments_[index] = &value;
  }
  for (int index = 0; index < builtin.num_required; ++index) {
    if (!bound_arguments_[index]) ThrowError("%s requires '%s'", builtin.name, parameters[index]);
  }
}

Text Call::GetSelfText() const { return ConvertToText(sandbox_, self_); }

int64_t Call::GetInt(int index, int64_t default_value) const {
  if (!HasArgument(index)) return default_value;
  if (!bound_arguments_[index]->is_integral()) ThrowArgumentError(index, "int");
  return ClampToIndex(bound_arguments_[index]->integer());
}

Text Call::GetText(int index) const {
  if (!GetArgument(index).is_string()) ThrowArgumentError(index, "str");
  return bound_arguments_[index]->text();
}

void Call::ThrowArgumentError(int index, absl::string_view expected) const {
  ThrowTypeError(absl::StrCat("the argument '", builtin_.parameters[index], "' of ", builtin_.name),
                 expected, GetArgument(index));
}

Value CallBuiltin(Sandbox& sandbox, const Builtin& builtin, const Value& self,
                  const Arguments& arguments) {
  const Sandbox::DepthGuard guard(sandbox);
  return builtin.function(Call(sandbox, builtin, self, arguments));
}

int64_t ClampToIndex(Integer value) {
  constexpr Integer kMaxIndex = Integer{1} << 61;
  return std::clamp(value, -kMaxIndex, kMaxIndex);
}

const Builtin* FindBuiltin(std::span<const Builtin> builtins, absl::string_view name) {
  const auto builtin = std::ranges::find(builtins, name, &Builtin::name);
  return builtin == builtins.end() ? nullptr : &*builtin;
}

const Builtin* FindFilter(absl::string_view name) {
  const Builtin* const filter = FindScalarFilter(name);
  return filter != nullptr ? filter : FindCollectionFilter(name);
}

bool IsMutatingMethod(Type type, absl::string_view name) {
  static constexpr auto kDictMethods =
      std::to_array<absl::string_view>({"clear", "pop", "popitem", "setdefault", "update"});
  static constexpr auto kListMethods = std::to_array<absl::string_view>(
      {"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"});
  return (type == Type::kDict && std::ranges::contains(kDictMethods, name)) ||
         (type == Type::kList && std::ranges::contains(kListMethods, name));
}

bool IsUnsupportedFilter(absl::string_view name) {
  static constexpr auto kNames = std::to_array<absl::string_view>(
      {"attr", "batch", "center", "filesizeformat", "forceescape", "groupby", "pprint", "random",
       "slice", "striptags", "truncate", "urlencode", "urlize", "wordcount", "wordwrap",
       "xmlattr"});
  return std::ranges::contains(kNames, name);
}

bool IsUnsupportedMethod(absl::string_view name) {
  static constexpr auto kNames = std::to_array<absl::string_view>({"as_integer_ratio",
                                                                   "bit_count",
                                                                   "bit_length",
                                                                   "casefold",
                                                                   "center",
                                                                   "changed",
                                                                   "conjugate",
                                                                   "encode",
                                                                   "expandtabs",
                                                                   "format_map",
                                                                   "fromkeys",
                                                                   "hex",
                                                                   "is_integer",
                                                                   "isascii",
                                                                   "isidentifier",
                                                                   "isnumeric",
                                                                   "isprintable",
                                                                   "istitle",
                                                                   "ljust",
                                                                   "maketrans",
                                                                   "rjust",
                                                                   "swapcase",
                                                                   "to_bytes",
                                                                   "translate",
                                                                   "zfill"});
  return std::ranges::contains(kNames, name);
}

bool IsUnsupportedGlobalFunction(absl::string_view name) {
  return name == "cycler" || name == "joiner" || name == "lipsum";
}

}  // namespace caravan::jinja
