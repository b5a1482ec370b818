# Assigns each library its optimization level and its precompiled headers.

# add_precompiled_headers(<name> <compile options>...)
#
# GCC accepts precompiled headers only with the code generation options that they were built with.
function(add_precompiled_headers name)
  set(source ${PROJECT_BINARY_DIR}/precompiled_headers.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT "// CMake requires a source file in every target.\n")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE absl::statusor nlohmann_json::nlohmann_json)
  target_precompile_headers(${name} PRIVATE
    <algorithm> <array> <atomic> <chrono> <cmath> <condition_variable> <deque> <filesystem>
    <functional> <map> <memory> <mutex> <optional> <ranges> <span> <string> <thread> <variant>
    <vector> <absl/container/flat_hash_map.h> <absl/status/statusor.h> <absl/strings/str_cat.h>
    <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/strings/str_split.h>
    <absl/time/time.h> <nlohmann/json.hpp>)
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF)
endfunction()

function(reuse_precompiled_headers target headers_target)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM ${headers_target})
  endif()
endfunction()

# For a target without a hot path, such as a test.
function(disable_optimization target)
  target_compile_options(${target} PRIVATE -O0)
  reuse_precompiled_headers(${target} caravan_unoptimized_headers)
endfunction()

add_precompiled_headers(caravan_optimized_headers)
add_precompiled_headers(caravan_unoptimized_headers -O0)

# CLI11 is slow to compile with optimization.
disable_optimization(caravan_commands)

set(optimized_libraries
  caravan_access caravan_adapters caravan_batch caravan_batch_files caravan_chat
  caravan_chat_parsers caravan_chat_template caravan_checkpoint caravan_cli_parsing caravan_client
  caravan_disk_tier caravan_engine caravan_grammar_source caravan_http caravan_hub caravan_jinja
  caravan_kv_events caravan_kvcache caravan_model caravan_openai caravan_recorder caravan_requests
  caravan_scheduler caravan_server caravan_tokenizer caravan_transport
  caravan_validator caravan_vllm_events)
foreach(library IN LISTS optimized_libraries)
  reuse_precompiled_headers(${library} caravan_optimized_headers)
endforeach()

# These have their own code generation options, or include few of the precompiled headers.
list(APPEND optimized_libraries
  caravan_adapter_rows caravan_base caravan_client_channel caravan_cuda_loader caravan_kernels
  caravan_messages caravan_proto caravan_quantization caravan_system xgrammar)

# The linker keeps the first definition of an inline function, such as std::string::append. Objects
# precede archives, so this keeps optimized code from calling the copy in an unoptimized library.
foreach(library IN LISTS optimized_libraries)
  target_sources(caravan PRIVATE $<TARGET_OBJECTS:${library}>)
endforeach()
