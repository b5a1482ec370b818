add_library(test_server test_server.cc)
disable_optimization(test_server)
target_link_libraries(test_server PUBLIC caravan_server caravan_test_models)
target_compile_definitions(test_server PUBLIC
  CARAVAN_EMULATED_MODULE="$<TARGET_FILE:cuda_emulated_module>")
add_dependencies(test_server cuda_emulated_module)

caravan_test(integration_test
  SOURCES adapters_test.cc api_test.cc architectures_test.cc
          batch_invariance_test.cc capacity_test.cc chat_test.cc control_client.cc control_test.cc
          disk_tier_test.cc draft_model_test.cc kv_events_test.cc shards_test.cc trtllm_test.cc
          bad_words_api_test.cc
  LIBRARIES caravan_client caravan_test_adapters scheduler_testing test_server)

# The other tests take too many steps for the emulation. `./run gpu-check` runs them all on a GPU.
caravan_emulated_tests(integration_test --label=emulated --exclude-label=default-model)

add_test(NAME TwoShards.EndToEnd COMMAND integration_test
  --exclude-label=single-shard --exclude-label=default-model)
add_test(NAME Emulated.TwoShards.EndToEnd COMMAND integration_test
  --label=emulated-two-shards --exclude-label=default-model)
set_tests_properties(TwoShards.EndToEnd PROPERTIES
  TIMEOUT ${test_timeout_seconds} ENVIRONMENT CARAVAN_TEST_SHARDS=2)
set_tests_properties(Emulated.TwoShards.EndToEnd PROPERTIES
  TIMEOUT ${test_timeout_seconds} LABELS cuda-emulated
  ENVIRONMENT "CARAVAN_TEST_SHARDS=2;CARAVAN_TEST_DEVICE=emulated")
