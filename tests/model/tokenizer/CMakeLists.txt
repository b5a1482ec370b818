caravan_test(tokenizer_test SOURCES tokenizer_config_test.cc tokenizer_test.cc
  LIBRARIES caravan_tokenizer)

# These two targets are built only on request.
add_executable(tokenizer_driver EXCLUDE_FROM_ALL driver.cc)
target_link_libraries(tokenizer_driver PRIVATE caravan_tokenizer spdlog::spdlog)

add_executable(tokenizer_bench EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tests/bench/tokenizer_bench.cc)
target_link_libraries(tokenizer_bench PRIVATE caravan_tokenizer benchmark::benchmark)
