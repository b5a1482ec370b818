#pragma once

// Small chat templates, one for each tool-call format. <|turn|> and <|end|> delimit a message.

#include <string>

#include "absl/strings/str_cat.h"

namespace caravan {

inline constexpr char kPlainTemplate[] =
    "{% for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}";

// `call_list` renders `message.tool_calls`. `generation_suffix` ends the generation prompt.
inline std::string MakeToolTemplate(absl::string_view call_list,
                                    absl::string_view generation_suffix = "") {
  return absl::StrCat(
      "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
      "{% for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}"
      "{% if message.tool_calls %}",
      call_list, "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:",
      generation_suffix, "{% endif %}");
}

inline constexpr char kHermesCallList[] =
    R"({% for call in message.tool_calls %}{{ '' if loop.first else '\n' }})"
    R"({{ '<tool_call>\n' }}{{ call.function | tojson }}{{ '\n</tool_call>' }}{% endfor %})";

inline constexpr char kLlamaCallList[] =
    R"({% if message.tool_calls | length > 1 %}{{ raise_exception('too many calls') }}{% endif %})"
    R"({% set function = message.tool_calls[0].function %})"
    R"({"name": "{{ function.name }}", "parameters": {{ function.arguments | tojson }}})";

inline constexpr char kMistralArrayCallList[] =
    R"([TOOL_CALLS]{{ message.tool_calls | map(attribute='function') | list | tojson }})";

inline constexpr char kMistralArgsCallList[] =
    R"({% for call in message.tool_calls %}[TOOL_CALLS]{{ call.function.name }})"
    R"([ARGS]{{ call.function.arguments | tojson }}{% endfor %})";

inline constexpr char kMistralCallIdCallList[] =
    R"({% for call in message.tool_calls %})"
    R"({% if call.id | length != 9 %}{{ raise_exception('invalid id') }}{% endif %})"
    R"([TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }})"
    R"([ARGS]{{ call.function.arguments | tojson }}{% endfor %})";

// The prompt opens the block if `open_block` is true, and closes it if `enable_thinking` is false.
inline constexpr char kReasoningSuffix[] =
    R"({% if open_block %}{{ '<think>\n' }})"
    R"({% elif enable_thinking is false %}{{ '<think></think>\n\n' }}{% endif %})";

}  // namespace caravan
