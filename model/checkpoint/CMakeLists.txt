add_library(caravan_checkpoint
  architecture.cc
  checkpoint.cc
  config.cc
  layer_attention.cc
  model_directory.cc
  quantization/code_unpacking.cc
  quantization/compressed_tensors_config.cc
  quantization/config_parser.cc
  quantization/gptq_config.cc
  quantization/matrix_decoder.cc
  quantization/module_pattern.cc
  quantization/quantized_module.cc
  random_model.cc
  random_weights.cc
  rope.cc
  safetensors.cc
  synthetic_tokenizer.cc)
target_link_libraries(caravan_checkpoint
  PUBLIC caravan_base caravan_quantization absl::flat_hash_map
  PRIVATE caravan_tokenizer PkgConfig::pcre2 spdlog::spdlog)
