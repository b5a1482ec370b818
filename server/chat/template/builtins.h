#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "absl/strings/string_view.h"
#include "server/chat/template/value.h"

namespace caravan::jinja {

struct Arguments {
  ValueSpan positional;
  std::span<const DictEntry> keywords;
};

class Call;

// A filter, a test, a method or a global function.
struct Builtin {
  static constexpr int kMaxParameters = 4;
  // As `num_required`: the function reads Call::arguments(), which are not bound to `parameters`.
  static constexpr int kVariadic = -1;

  absl::string_view name;
  Value (*function)(const Call& call);
  std::array<absl::string_view, kMaxParameters> parameters = {};  // Excludes Call::self().
  int num_required = 0;
};

// The arguments of one call of a builtin, bound to its parameters by index.
class Call {
 public:
  // `self` is the value that is filtered or tested, or the object of a method.
  Call(Sandbox& sandbox, const Builtin& builtin, const Value& self, const Arguments& arguments);

  Sandbox& sandbox() const { return sandbox_; }
  const Value& self() const { return self_; }
  const Arguments& arguments() const { return arguments_; }

  // Returns `self` converted with Python's str().
  Text GetSelfText() const;

  // False if the argument is absent or None.
  bool HasArgument(int index) const {
    return bound_arguments_[index] && !bound_arguments_[index]->is_none();
  }

  Value GetArgument(int index, const Value& default_value = {}) const {
    return bound_arguments_[index] ? *bound_arguments_[index] : default_value;
  }

  // Returns false if the argument is absent.
  bool GetBool(int index) const { return IsTruthy(GetArgument(index)); }

  // Returns `default_value` unless HasArgument(index).
  int64_t GetInt(int index, int64_t default_value = 0) const;

  Text GetText(int index) const;

 private:
  [[noreturn]] void ThrowArgumentError(int index, absl::string_view expected) const;

  Sandbox& sandbox_;
  const Builtin& builtin_;
  const Value& self_;
  const Arguments& arguments_;
  std::array<const Value*, Builtin::kMaxParameters> bound_arguments_{};
};

Value CallBuiltin(Sandbox& sandbox, const Builtin& builtin, const Value& self,
                  const Arguments& arguments);

// Saturates to the range of 62 bits, so that the sum of two results cannot overflow.
int64_t ClampToIndex(Integer value);

// Each of these functions returns null if there is no builtin named `name`.
const Builtin* FindBuiltin(std::span<const Builtin> builtins, absl::string_view name);
const Builtin* FindScalarFilter(absl::string_view name);
const Builtin* FindCollectionFilter(absl::string_view name);
const Builtin* FindFilter(absl::string_view name);
const Builtin* FindTest(absl::string_view name);
const Builtin* FindGlobalFunction(absl::string_view name);
const Builtin* FindStringMethod(absl::string_view name);
const Builtin* FindCollectionMethod(Type type, absl::string_view name);

// True if `name` is a method of `type` that modifies its object, which the sandbox forbids.
bool IsMutatingMethod(Type type, absl::string_view name);

// True if Jinja2 or Python has the builtin `name`, but this interpreter does not.
bool IsUnsupportedFilter(absl::string_view name);
bool IsUnsupportedMethod(absl::string_view name);
bool IsUnsupportedGlobalFunction(absl::string_view name);

}  // namespace caravan::jinja
