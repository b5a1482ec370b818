# Registers each *_test.py under tests/system/ and tests/python/ as one test, so no test case is
# selected by name. system/tls_test.py becomes Binary.tls, system/fleet/routing_test.py becomes
# Fleet.routing, and python/llm_test.py becomes Python.llm.

# `./run test` creates this virtual environment. The tests are skipped only if it is missing.
set(CARAVAN_TEST_PYTHON ${PROJECT_BINARY_DIR}/fleet-venv/bin/python CACHE FILEPATH
  "A Python interpreter with gRPC and the router installed")

block()
  set(skip_exit_code 77)
  set(environment
    CARAVAN_BINARY=$<TARGET_FILE:caravan> PROTOC=$<TARGET_FILE:protobuf::protoc> no_proxy=127.0.0.1
    PYTHONPATH=${PROJECT_BINARY_DIR}/python)
  set(tests_dir ${PROJECT_SOURCE_DIR}/tests)
  file(GLOB_RECURSE module_paths CONFIGURE_DEPENDS RELATIVE ${tests_dir}
    ${tests_dir}/system/*_test.py ${tests_dir}/python/*_test.py)
  foreach(module_path IN LISTS module_paths)
    string(REPLACE "_test.py" "" test_name ${module_path})
    string(REPLACE "system/fleet/" "Fleet." test_name ${test_name})
    string(REPLACE "system/" "Binary." test_name ${test_name})
    string(REPLACE "python/" "Python." test_name ${test_name})
    add_test(NAME ${test_name}
      COMMAND sh -c "test -x \"$0\" || exit ${skip_exit_code}; exec \"$0\" \"$@\""
        ${CARAVAN_TEST_PYTHON} -m unittest -v tests/${module_path}
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${test_name} PROPERTIES
      ENVIRONMENT "${environment}" LABELS python TIMEOUT ${test_timeout_seconds}
      SKIP_RETURN_CODE ${skip_exit_code}
      # unittest exits with 0 for an empty module and for skipped test cases.
      FAIL_REGULAR_EXPRESSION "Ran 0 tests;OK \\(skipped=")
  endforeach()
endblock()
