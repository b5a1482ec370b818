add_library(caravan_test_models test_models.cc)
target_link_libraries(caravan_test_models PUBLIC caravan_checkpoint caravan_hub caravan_testing)

caravan_test(checkpoint_test
  SOURCES ../adapters/adapter_checkpoint_test.cc checkpoint_test.cc config_test.cc model_directory_test.cc
          quantization_config_test.cc quantized_module_test.cc random_model_test.cc
  LIBRARIES caravan_test_adapters caravan_test_models spdlog::spdlog)
