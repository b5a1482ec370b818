pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)

caravan_test(cli_test
  SOURCES batch_files_test.cc bench_command_test.cc bench_test.cc chat_command_test.cc
          command_line_test.cc demo_test.cc generate_command_test.cc monitor_test.cc
          parsing_test.cc process_logging_test.cc server_flags_test.cc
  LIBRARIES caravan_commands PkgConfig::httplib)
