caravan_test(system_test SELECT --exclude-label=emulated-only
  SOURCES command_test.cc emulated_gpu_test.cc process.cc
  LIBRARIES test_server)
target_compile_definitions(system_test PRIVATE CARAVAN_BINARY="$<TARGET_FILE:caravan>")
add_dependencies(system_test caravan)
caravan_emulated_tests(system_test --label=emulated-only)

include(python_tests.cmake)
