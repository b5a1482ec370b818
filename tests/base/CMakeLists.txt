caravan_test(base_test
  SOURCES dtype_test.cc files_test.cc mapped_file_test.cc json_test.cc numbers_test.cc progress_bar_test.cc
          log_writer_test.cc logging_test.cc ordered_json_test.cc
          status_test.cc system_limits_test.cc text_test.cc thread_pool_test.cc
  LIBRARIES caravan_base caravan_system spdlog::spdlog)
