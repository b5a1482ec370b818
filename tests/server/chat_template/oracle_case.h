#pragma once

#include "base/ordered_json.h"
#include "server/chat/chat_template.h"

namespace caravan {

// `oracle_case` has the arguments of apply_chat_template, and must outlive the result.
inline ChatTemplateInput MakeTemplateInput(const OrderedJson& oracle_case) {
  const auto find_member = [&](const char* key) {
    return oracle_case.contains(key) ? &oracle_case.at(key) : nullptr;
  };
  return {.messages = find_member("messages"),
          .tools = find_member("tools"),
          .chat_template_kwargs = find_member("kwargs"),
          .add_generation_prompt = oracle_case.value("add_generation_prompt", false),
          .continue_final_message = oracle_case.value("continue_final_message", false)};
}

}  // namespace caravan
