add_subdirectory(adapters)
add_subdirectory(checkpoint)
add_subdirectory(hub)
add_subdirectory(tokenizer)

add_library(decoder_tests OBJECT adapted_decoder_test.cc decoder_test.cc quantized_decoder_test.cc)
target_compile_options(decoder_tests PRIVATE -O0)
target_link_libraries(decoder_tests PUBLIC device_harness caravan_model caravan_test_models)

caravan_test(cpu_decoder_test LIBRARIES decoder_tests cpu_devices)
