#pragma once

#include <cstdint>

namespace caravan {

enum class OpenAiEndpoint : uint8_t { kChatCompletions, kCompletions };

}  // namespace caravan
