add_library(caravan_cuda_loader runtime/module_loader.cc)
target_link_libraries(caravan_cuda_loader PUBLIC caravan_base ${CMAKE_DL_LIBS})

# add_caravan_cuda_backend(<name> <directory> <extra sources>...): defines the static library
# <name>_backend, and the loadable module <name>_module in <directory>. The tests' emulation builds
# the same sources a second time.
function(add_caravan_cuda_backend name directory)
  set(sources
    adapters/adapter_runner.cc
    adapters/kernels.cu
    attention/attention.cu
    attention/planner.cc
    attention/rope_and_cache.cu
    communicator.cc
    cuda_device.cc
    executor.cc
    gemm/autotuner.cc
    gemm/conversions.cu
    gemm/cublaslt_gemm.cc
    gemm/dispatcher.cc
    gemm/skinny_gemm.cu
    gemm/weight_loader.cc
    kv_pool.cc
    ops.cc
    row_kernels.cu
    runtime/graph_cache.cc
    runtime/resources.cc
    runtime/shard_group.cc
    runtime/step_queue.cc
    runtime/uploader.cc
    sampling/sampling.cu
    ${ARGN})
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  add_library(${name}_backend STATIC ${sources})
  target_link_libraries(${name}_backend PUBLIC caravan_adapter_rows caravan_base caravan_system)
  set_target_properties(${name}_backend PROPERTIES POSITION_INDEPENDENT_CODE ON)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

  add_library(${name}_module MODULE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/runtime/module.cc)
  target_link_libraries(${name}_module PRIVATE ${name}_backend)
  target_link_options(${name}_module PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  set_target_properties(${name}_module PROPERTIES
    OUTPUT_NAME caravan_cuda LIBRARY_OUTPUT_DIRECTORY ${directory})
endfunction()

if(NOT CARAVAN_HAS_CUDA)
  return()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} DOC "The directory of nccl.h")
if(NCCL_INCLUDE_DIR)
  add_caravan_cuda_backend(caravan_cuda ${PROJECT_BINARY_DIR}
    runtime/nccl_group.cc runtime/nccl_library.cc)
  target_include_directories(caravan_cuda_backend SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
else()
  message(WARNING "nccl.h was not found, so this build cannot split a model across GPUs. Install "
    "NCCL's headers, or set NCCL_INCLUDE_DIR.")
  add_caravan_cuda_backend(caravan_cuda ${PROJECT_BINARY_DIR} runtime/nccl_unavailable.cc)
endif()
target_link_libraries(caravan_cuda_backend PRIVATE CUDA::cublasLt CUDA::cudart ${CMAKE_DL_LIBS})
# clang-tidy reads these sources once, as the emulation compiles them.
set_target_properties(caravan_cuda_backend caravan_cuda_module PROPERTIES
  EXPORT_COMPILE_COMMANDS OFF)
set_target_properties(caravan_cuda_module PROPERTIES
  INSTALL_RPATH "$ORIGIN;${CUDAToolkit_LIBRARY_DIR}")
install(TARGETS caravan_cuda_module DESTINATION lib/caravan)
