# These tests run on every back end that GetDeviceVariants() lists.
add_library(device_tests OBJECT adapter_test.cc attention_test.cc linear_test.cc quantized_linear_test.cc
  sampling_test.cc)
target_compile_options(device_tests PRIVATE -O1)
target_link_libraries(device_tests PUBLIC device_harness)

add_library(device_harness device_harness.cc)
target_link_libraries(device_harness PUBLIC caravan_quantization caravan_testing)

add_library(cpu_devices OBJECT cpu_devices.cc)
target_link_libraries(cpu_devices PUBLIC device_harness caravan_kernels)

caravan_test(cpu_kernels_test SOURCES cpu_runtime_test.cc quantizer_test.cc
  LIBRARIES device_tests cpu_devices)

add_subdirectory(cuda)
