#pragma once

#include <cstdint>

#include "server/chat/template/value.h"

// The methods of Python's str that filters also use.

namespace caravan::jinja {

enum class StripSide { kLeft, kRight, kBoth };

// Strips whitespace if `characters` is None.
Text StripText(Sandbox& sandbox, Text text, const Value& characters, StripSide side);

// A negative `max_count` replaces every occurrence.
Text ReplaceText(Sandbox& sandbox, Text text, Text pattern, Text replacement, int64_t max_count);

ValueSpan SplitLines(Sandbox& sandbox, Text text, bool keeps_line_breaks);

// Converts each element with Python's str().
Text JoinValues(Sandbox& sandbox, Text separator, ValueSpan elements);

}  // namespace caravan::jinja
