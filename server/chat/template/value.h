#pragma once

#include <compare>
#include <cstdint>
#include <span>

#include "absl/strings/string_view.h"
#include "server/chat/template/sandbox.h"
#include "server/chat/template/text.h"

namespace caravan::jinja {

struct Builtin;
struct Closure;
class Dict;
struct Loop;
class Value;

// Python's integers are unbounded. This type covers JSON's signed and unsigned 64-bit integers.
using Integer = __int128;
using ValueSpan = std::span<const Value>;

enum class Type : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kDictView,   // The result of keys(), values() or items(): has a length, but no indices.
  kGenerator,  // The result of a filter such as select: has no length, and is iterable once.
  kDict,
  kNamespace,
  kLoop,
  kMacro,
  kBuiltin,
};

// A Python object. Trivially copyable; strings and collections are in a sandbox's arena.
class Value {
 public:
  Value() : text_() {}

  // `name` is the variable or attribute that does not exist, for error messages.
  static Value MakeUndefined(Text name);
  static Value MakeNone() { return Value(Type::kNone); }
  static Value FromBool(bool value);
  static Value FromInt(Integer value);
  static Value FromFloat(double value);
  // With `is_markup`, the result is a markupsafe.Markup: `+` escapes the other operand as HTML.
  static Value FromText(Text text, bool is_markup = false);
  // `type` is kList, kTuple, kRange or kDictView. `elements` must outlive the result.
  static Value FromElements(ValueSpan elements, Type type = Type::kList);
  static Value MakeGenerator(Sandbox& sandbox, ValueSpan elements);
  // `type` is kDict or kNamespace.
  static Value FromDict(Dict* dict, Type type = Type::kDict);
  static Value FromLoop(Loop* loop);
  static Value FromClosure(const Closure* closure);
  // `self` is the object of a method, and null for a global function.
  static Value FromBuiltin(const Builtin* builtin, const Value* self = nullptr);

  Type type() const { return type_; }
  bool is_undefined() const { return type_ == Type::kUndefined; }
  bool is_none() const { return type_ == Type::kNone; }
  bool is_integral() const { return type_ == Type::kBool || type_ == Type::kInt; }
  bool is_number() const { return is_integral() || type_ == Type::kFloat; }
  bool is_string() const { return type_ == Type::kString; }
  bool is_markup() const { return is_markup_; }
  bool is_indexable() const { return type_ >= Type::kList && type_ <= Type::kRange; }
  bool has_elements() const { return type_ >= Type::kList && type_ <= Type::kDictView; }

  // Each accessor requires the corresponding type.
  Integer integer() const { return integer_; }
  double number() const { return is_integral() ? static_cast<double>(integer_) : float_; }
  Text text() const { return text_; }
  ValueSpan elements() const { return {elements_.data, elements_.size}; }
  ValueSpan& generator_elements() const { return *generator_elements_; }
  Dict& dict() const { return *dict_; }
  Loop& loop() const { return *loop_; }
  const Closure& closure() const { return *closure_; }
  const Builtin& builtin() const { return *method_.builtin; }
  const Value* self() const { return method_.self; }

  // Python's `is`.
  bool IsSameObject(const Value& other) const;

 private:
  struct Elements {
    const Value* data;
    size_t size;
  };
  struct Method {
    const Builtin* builtin;
    const Value* self;
  };

  explicit Value(Type type) : text_(), type_(type) {}

  union {
    Integer integer_;
    double float_;
    Text text_;
    Elements elements_;
    ValueSpan* generator_elements_;  // The elements that have not been consumed.
    Dict* dict_;
    Loop* loop_;
    const Closure* closure_;
    Method method_;
  };
  Type type_ = Type::kUndefined;
  bool is_markup_ = false;
};

struct DictEntry {
  Value key;
  Value value;
};

// A dictionary in insertion order. Lookups are linear, which is fastest for the few keys of a
// message or a schema, and are charged to the step budget.
class Dict {
 public:
  static Dict* Create(Sandbox& sandbox, size_t capacity = 0) {
    return sandbox.CreateObject(Dict(sandbox, capacity));
  }

  // Returns null if `key` is absent.
  const Value* FindValue(Sandbox& sandbox, const Value& key) const;
  void SetValue(Sandbox& sandbox, const Value& key, const Value& value);

  // `key` must be absent.
  void AppendEntry(const Value& key, const Value& value) { entries_.Append({key, value}); }

  std::span<const DictEntry> entries() const { return entries_.span(); }

 private:
  Dict(Sandbox& sandbox, size_t capacity) : entries_(sandbox, capacity) {}

  DictEntry* FindEntry(Sandbox& sandbox, const Value& key) const;

  ArenaVector<DictEntry> entries_;
};

// Returns Python's name of the type, such as "str".
absl::string_view GetTypeName(const Value& value);

// Throws "NAME is undefined" if `value` is undefined.
void CheckIsDefined(const Value& value);

// Throws "`subject` must be `expected`, not TYPE", or the error of CheckIsDefined.
[[noreturn]] void ThrowTypeError(absl::string_view subject, absl::string_view expected,
                                 const Value& value);

bool IsTruthy(const Value& value);
bool IsIterable(const Value& value);
bool AreEqual(Sandbox& sandbox, const Value& left, const Value& right);
std::partial_ordering CompareValues(Sandbox& sandbox, const Value& left, const Value& right);
size_t GetLength(Sandbox& sandbox, const Value& value);

// Returns the values that iteration yields. Consumes a generator.
ValueSpan IterateValue(Sandbox& sandbox, const Value& value);

// Returns the (key, value) tuples of `dict`.
ValueSpan ListItems(Sandbox& sandbox, const Dict& dict);

// Sorts stably by `key`.
void SortEntries(Sandbox& sandbox, std::span<DictEntry> entries, bool is_descending = false);

}  // namespace caravan::jinja
