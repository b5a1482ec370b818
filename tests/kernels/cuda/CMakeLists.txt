# These sources need no CUDA header, so the emulated and GPU tests share their object files.
add_library(cuda_tests OBJECT cuda_devices.cc quantized_gemm_test.cc self_test_test.cc steps_test.cc)
disable_optimization(cuda_tests)
target_link_libraries(cuda_tests PUBLIC device_harness caravan_test_models scheduler_testing)
set(shared_tests device_tests cuda_tests decoder_tests)
add_library(attention_bench OBJECT attention_bench.cc)
target_link_libraries(attention_bench PUBLIC device_harness)

# add_subdirectory(gpu) must precede the lines below, which compile the .cu files as C++.
if(CARAVAN_HAS_CUDA)
  add_subdirectory(gpu)
endif()

add_caravan_cuda_backend(cuda_emulated ${CMAKE_CURRENT_BINARY_DIR} runtime/nccl_group.cc)
target_link_libraries(cuda_emulated_backend PUBLIC cuda_emulation)
target_compile_options(cuda_emulated_backend PUBLIC
  -ffp-contract=off -fno-strict-aliasing -Wno-unknown-pragmas
  -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
get_target_property(kernel_sources cuda_emulated_backend SOURCES)
list(FILTER kernel_sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${kernel_sources} primitive_kernels.cu PROPERTIES LANGUAGE CXX)
set_source_files_properties(primitive_kernels.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(NOT CARAVAN_SANITIZE)
  # Makes each load of a kernel call the emulation's LoadCounter.
  set_property(SOURCE ${kernel_sources} PROPERTY COMPILE_OPTIONS -fsanitize=kernel-address
    --param=asan-instrumentation-with-call-threshold=0 --param=asan-instrument-writes=0)
endif()

add_executable(cuda_emulated_test
  attention_planner_test.cc emulation_test.cc memory_traffic_test.cc nccl_test.cc
  primitive_kernels.cu primitives_test.cc start_up_test.cc)
target_compile_options(cuda_emulated_test PRIVATE -O0)
target_link_libraries(cuda_emulated_test PRIVATE
  ${shared_tests} cuda_emulated_backend caravan_test_main)
# The real model takes a minute for each forward pass.
caravan_emulated_tests(cuda_emulated_test --exclude-label=default-model)

add_executable(cuda_emulated_attention_bench)
target_link_libraries(cuda_emulated_attention_bench PRIVATE attention_bench cuda_emulated_backend)
