add_library(caravan_tokenizer
  added_token_matcher.cc
  added_vocabulary.cc
  ascii_matchers.cc
  bpe.cc
  byte_level.cc
  components.cc
  control_token_guard.cc
  decoder.cc
  json_file.cc
  merges.cc
  nfc.cc
  normalizer.cc
  pipeline.cc
  pipeline_builder.cc
  post_processor.cc
  pre_tokenizer.cc
  regex.cc
  split.cc
  stream_decoder.cc
  token_declarations.cc
  token_spec.cc
  tokenizer.cc
  tokenizer_class.cc
  tokenizer_config.cc
  tokenizer_files.cc
  vocabulary.cc
  word_encoder.cc)
target_link_libraries(caravan_tokenizer
  PUBLIC caravan_base
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::function_ref PkgConfig::pcre2
          PkgConfig::utf8proc spdlog::spdlog)
