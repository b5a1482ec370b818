#pragma once

#include <cstdint>

#include "server/chat/template/value.h"

namespace caravan::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

absl::string_view GetOperatorSymbol(Operator op);

Value ApplyOperator(Sandbox& sandbox, Operator op, const Value& left, const Value& right);

// Unary minus.
Value NegateNumber(Sandbox& sandbox, const Value& value);

// `object.name`: a method, or else an item.
Value GetAttribute(Sandbox& sandbox, const Value& object, Text name);

// `object[key]`: an item, or else a method.
Value GetItem(Sandbox& sandbox, const Value& object, const Value& key);

// `object[start:stop:step]`. An omitted bound is None.
Value GetSlice(Sandbox& sandbox, const Value& object, const Value& start, const Value& stop,
               const Value& step);

}  // namespace caravan::jinja
