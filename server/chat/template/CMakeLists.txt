# The Jinja interpreter. It knows nothing of chats or tokens.
add_library(caravan_jinja
  builtins.cc
  collection_filters.cc
  collection_methods.cc
  evaluator.cc
  expression_parser.cc
  global_functions.cc
  interpreter.cc
  json_conversion.cc
  lexer.cc
  operators.cc
  parser.cc
  predicates.cc
  sandbox.cc
  scalar_filters.cc
  serialization.cc
  string_formatting.cc
  string_methods.cc
  template.cc
  text.cc
  token_stream.cc
  unicode.cc
  value.cc)
target_link_libraries(caravan_jinja PUBLIC caravan_base absl::function_ref PRIVATE PkgConfig::utf8proc)
