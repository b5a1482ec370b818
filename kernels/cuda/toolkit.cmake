# Enables the CUDA language, and sets CARAVAN_HAS_CUDA, if there is a toolkit that can build the
# module.

option(CARAVAN_CUDA "Build the CUDA module if nvcc is found" ON)
set(CARAVAN_HAS_CUDA OFF)
if(CARAVAN_CUDA)
  find_package(CUDAToolkit 13 QUIET)
endif()
if(NOT CARAVAN_CUDA OR NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "Not building the CUDA module: it needs CARAVAN_CUDA and nvcc 13 or newer")
  return()
endif()

# nvcc rejects a GCC version above its maximum, so the .cu files may need an older host compiler.
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  find_file(host_config crt/host_config.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED NO_CACHE)
  file(STRINGS ${host_config} version_check REGEX "^#if __GNUC__ > [0-9]+" LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+" max_gcc_version "${version_check}")
  set(compilers)
  foreach(version RANGE 12 ${max_gcc_version})
    list(PREPEND compilers g++-${version})
  endforeach()
  if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS_EQUAL ${max_gcc_version}.99)
    list(PREPEND compilers ${CMAKE_CXX_COMPILER})
  endif()
  find_program(CMAKE_CUDA_HOST_COMPILER NAMES ${compilers})
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    message(FATAL_ERROR "nvcc ${CUDAToolkit_VERSION} supports GCC ${max_gcc_version} at most. Install g++-12, "
      "name such a compiler in CUDAHOSTCXX, or configure with -DCARAVAN_CUDA=OFF.")
  endif()
endif()

set(CARAVAN_HAS_CUDA ON)
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "The CUDA compiler")
# Code for 8.0 also runs on 8.6 and 8.9. Newer GPUs compile the PTX of 9.0 when they load it.
set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The target GPU architectures")
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20) # nvcc's maximum; it also applies to headers that .cu files include.

# Only fmaf fuses a multiply and an add, so two paths through one formula are bitwise identical.
set(CARAVAN_NVCC_FLAGS --fmad=false --expt-relaxed-constexpr)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${CARAVAN_NVCC_FLAGS}>")
