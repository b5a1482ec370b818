add_subdirectory(template)

add_library(caravan_chat_template
  chat_template.cc
  chat_template_files.cc
  chat_template_rendering.cc
  turn_markers.cc)
target_link_libraries(caravan_chat_template
  PUBLIC caravan_tokenizer PRIVATE caravan_chat_parsers caravan_jinja)

# The parsers of a chat's output, which the output thread runs.
add_library(caravan_chat_parsers
  chat_format.cc
  parsers/chat_output_parser.cc
  parsers/python_to_json.cc
  parsers/reasoning_parser.cc
  parsers/tool_call_parser.cc
  parsers/tool_call_payload.cc)
target_link_libraries(caravan_chat_parsers PUBLIC caravan_base)

# From a conversation to a prompt and a constraint.
add_library(caravan_chat chat_constraint.cc chat_renderer.cc conversation.cc template_traits.cc)
target_link_libraries(caravan_chat
  PUBLIC caravan_chat_parsers caravan_chat_template PRIVATE absl::flat_hash_set)
