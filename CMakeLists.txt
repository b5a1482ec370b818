cmake_minimum_required(VERSION 4.4)
project(Caravan VERSION 0.1.0 LANGUAGES C CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Caravan needs GCC 16 or newer, but ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer GCC, and delete ${PROJECT_BINARY_DIR}.")
endif()

option(CARAVAN_BUILD_TESTS "Build the tests and micro-benchmarks" ON)
set(CARAVAN_SANITIZE "" CACHE STRING "The value of -fsanitize, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(CARAVAN_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -DNDEBUG -D_GLIBCXX_ASSERTIONS -fno-omit-frame-pointer")
  add_compile_options(-fsanitize=${CARAVAN_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${CARAVAN_SANITIZE})
endif()

# Header parsing dominates compile time, so each target is compiled as one unit. Private names must
# therefore be unique within a target.
option(CMAKE_UNITY_BUILD "Compile each target as one translation unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)

find_program(CCACHE ccache)
if(CCACHE)
  # Relative paths let two checkouts share compiled objects. Precompiled headers require these two
  # sloppiness settings.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
    CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

# Containers are indexed with int, as in Google's style, and designated initializers omit defaults.
# Debian's Abseil includes <ciso646>, which has a #warning. In a unity build, GCC treats every
# source file as a header, and warns about its private types.
set(warnings -Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers -Wno-cpp
  $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
# -pthread defines _REENTRANT, on which a target and its precompiled headers must agree.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-pthread>)
include_directories(${PROJECT_SOURCE_DIR})

# The directory of the bundled libraries. RPATH, unlike RUNPATH, applies to their dependencies too.
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib/caravan)
add_link_options(LINKER:--disable-new-dtags)

find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)
find_path(CPPZMQ_INCLUDE_DIR zmq.hpp REQUIRED)
find_package(CURL REQUIRED)
find_package(hwy 1.0.3 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(prometheus-cpp REQUIRED)
find_package(Protobuf REQUIRED)
find_package(gRPC REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(libzmq REQUIRED IMPORTED_TARGET libzmq)
pkg_check_modules(numa REQUIRED IMPORTED_TARGET numa)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
include(kernels/cuda/toolkit.cmake)

add_subdirectory(third_party/xgrammar)
add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(model)
add_subdirectory(kvcache)
add_subdirectory(scheduler)
add_subdirectory(server)
add_subdirectory(cli)
add_subdirectory(python)
include(optimization.cmake)

if(CARAVAN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
