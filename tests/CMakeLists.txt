find_package(benchmark REQUIRED)
find_package(GTest REQUIRED)
include(GoogleTest)

set(test_timeout_seconds 300)
if(CARAVAN_SANITIZE)
  set(test_timeout_seconds 3600)
endif()
if(CARAVAN_SANITIZE MATCHES address)
  # These checks keep a GEMM tile's accumulators out of registers, which makes a step 25 times
  # slower.
  target_compile_options(caravan_kernels PRIVATE -O2 -fno-sanitize-address-use-after-scope
    -fno-sanitize=alignment,null,object-size,pointer-overflow)
endif()

# caravan_test(<name> SOURCES <files> LIBRARIES <targets> [SELECT <label flags>])
#
# Label flags are --label=NAME and --exclude-label=NAME; see support/labels.h.
function(caravan_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;SELECT")
  add_executable(${name} ${arg_SOURCES})
  # Optimizing test bodies increases compile time without reducing test time.
  disable_optimization(${name})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} caravan_test_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    DISCOVERY_EXTRA_ARGS ${arg_SELECT}
    PROPERTIES TIMEOUT ${test_timeout_seconds})
endfunction()

# caravan_emulated_tests(<name> <label flags>)
#
# Runs the selected tests of a program on the emulated GPU.
function(caravan_emulated_tests name)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    DISCOVERY_EXTRA_ARGS ${ARGN} TEST_PREFIX Emulated.
    PROPERTIES TIMEOUT ${test_timeout_seconds} LABELS cuda-emulated
               ENVIRONMENT CARAVAN_TEST_DEVICE=emulated)
endfunction()

add_subdirectory(support)
add_subdirectory(base)
add_subdirectory(kernels)
add_subdirectory(model)
add_subdirectory(kvcache)
add_subdirectory(scheduler)
add_subdirectory(server)
add_subdirectory(cli)
add_subdirectory(integration)
add_subdirectory(system)
add_subdirectory(fuzz)
add_subdirectory(bench)

# The files that `./run package --checks` adds to the archive.
if(CARAVAN_HAS_CUDA)
  set(programs
    cuda_emulated_attention_bench cuda_emulated_module cuda_emulated_test integration_test
    gpu_attention_bench gpu_test system_test)
  set(checks COMPONENT checks EXCLUDE_FROM_ALL)
  add_custom_target(checks DEPENDS ${programs})
  install(TARGETS ${programs} DESTINATION gpu-check ${checks})
  install(DIRECTORY data/quantized data/reference DESTINATION gpu-check/data ${checks})
  install(DIRECTORY gpu_check/ DESTINATION gpu-check ${checks}
    FILES_MATCHING PATTERN *.py)
  install(FILES ${PROJECT_SOURCE_DIR}/deploy/fleet/launcher.py DESTINATION gpu-check ${checks})
endif()
