add_library(caravan_base
  dtype.cc
  files.cc
  json.cc
  json_node.cc
  ordered_json.cc
  log_writer.cc
  logging.cc
  mapped_file.cc
  progress_bar.cc
  sha256.cc
  text.cc
  utf8.cc)
target_link_libraries(caravan_base PUBLIC
  absl::status absl::statusor absl::strings absl::str_format absl::time
  nlohmann_json::nlohmann_json
  PRIVATE absl::flat_hash_map OpenSSL::Crypto spdlog::spdlog)
# Every weight of a model passes through these conversions, which -O3 vectorizes.
set_source_files_properties(dtype.cc PROPERTIES COMPILE_OPTIONS -O3)
# caravan_base is also linked into the CUDA module, which is a shared library.
set_target_properties(caravan_base PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_library(caravan_system system_limits.cc thread_pool.cc)
target_link_libraries(caravan_system PUBLIC caravan_base Threads::Threads PRIVATE hwy::hwy)
set_target_properties(caravan_system PROPERTIES POSITION_INDEPENDENT_CODE ON)
