add_subdirectory(cuda_emulation)

add_library(caravan_testing labels.cc testing.cc)
target_link_libraries(caravan_testing PUBLIC caravan_base GTest::gmock)
target_compile_definitions(caravan_testing PRIVATE
  CARAVAN_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")

add_library(caravan_test_main test_main.cc)
target_link_libraries(caravan_test_main PUBLIC caravan_testing)

caravan_test(labels_test SOURCES labels_test.cc)
add_test(NAME TestMain.RunsOnlyLabeledTests COMMAND labels_test --label=smoke)
set_tests_properties(TestMain.RunsOnlyLabeledTests PROPERTIES
  PASS_REGULAR_EXPRESSION "PASSED  . 1 test\\.")
add_test(NAME TestMain.FailsIfNoTestIsSelected
  COMMAND labels_test --label=smoke --exclude-label=smoke)
set_tests_properties(TestMain.FailsIfNoTestIsSelected PROPERTIES WILL_FAIL ON)
