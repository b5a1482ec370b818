#pragma once

#include "nlohmann/json_fwd.hpp"
#include "server/chat/template/value.h"

namespace caravan::jinja {

// Every string of the result, including each key, has Origin::kCaller and is a view into `json`.
// Throws if a string is not valid UTF-8, or if `json` is nested more than 100 levels deep.
Value ConvertFromJson(Sandbox& sandbox, const nlohmann::ordered_json& json);

}  // namespace caravan::jinja
