#pragma once

#include "server/chat/template/builtins.h"
#include "server/chat/template/value.h"

namespace caravan::jinja {

// Python's `format % operand`, with the conversions s, r, d, i, x, o, e, f and g.
Text FormatPrintfStyle(Sandbox& sandbox, Text format, const Value& operand);

// Python's str.format, with fields of the form
// {name!r:[[fill]align][+][0][width][.precision][type]}.
Text FormatBraceStyle(Sandbox& sandbox, Text format, const Arguments& arguments);

}  // namespace caravan::jinja
