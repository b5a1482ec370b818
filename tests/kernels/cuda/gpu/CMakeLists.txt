add_executable(gpu_test ../nccl_test.cc ../primitive_kernels.cu ../primitives_test.cc)
target_compile_options(gpu_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
target_link_libraries(gpu_test PRIVATE
  ${shared_tests} caravan_cuda_backend CUDA::cudart caravan_test_main)
set_target_properties(gpu_test PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME Gpu.KernelsAndModels COMMAND gpu_test)
set_tests_properties(Gpu.KernelsAndModels PROPERTIES LABELS gpu SKIP_RETURN_CODE 77)

add_executable(gpu_attention_bench)
target_link_libraries(gpu_attention_bench PRIVATE attention_bench caravan_cuda_backend)
set_property(TARGET gpu_test gpu_attention_bench
  APPEND PROPERTY INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})

# A test and not a build error, so that another version of nvcc still builds a working server.
target_compile_options(caravan_cuda_backend PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--verbose>)
set_property(TARGET caravan_cuda_backend PROPERTY CUDA_COMPILER_LAUNCHER
  ${CMAKE_CURRENT_SOURCE_DIR}/save_ptxas_log.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
add_test(NAME Nvcc.KernelsSpillNoRegisters
  COMMAND ${CMAKE_COMMAND}
          "-DOBJECT_FILES=$<FILTER:$<TARGET_OBJECTS:caravan_cuda_backend>,INCLUDE,[.]cu[.]o$>"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/check_spills.cmake)
