# Every build compiles the targets, so that an incompatible API change fails the build.
# `./run fuzz` links them.
add_library(fuzz_targets OBJECT adapter_target.cc api_keys_target.cc batch_target.cc block_targets.cc chat_output_target.cc chat_template_target.cc command_line_target.cc constraint_target.cc fuzz.cc hub_target.cc kv_events_target.cc model_targets.cc http_target.cc openai_target.cc quantization_target.cc request_checks.cc request_target.cc)
disable_optimization(fuzz_targets)
target_compile_definitions(fuzz_targets PRIVATE
  CARAVAN_QUANTIZED_MODELS="${PROJECT_SOURCE_DIR}/tests/data/quantized"
  CARAVAN_TOKENIZERS="${PROJECT_SOURCE_DIR}/tests/data/tokenizers")
target_link_libraries(fuzz_targets PUBLIC
  caravan_access caravan_batch_files caravan_checkpoint caravan_hub caravan_cli_parsing caravan_http caravan_jinja caravan_kvcache caravan_openai caravan_requests caravan_test_adapters caravan_tokenizer caravan_vllm_events grammar_testing spdlog::spdlog)

if(CARAVAN_SANITIZE MATCHES fuzzer-no-link)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
