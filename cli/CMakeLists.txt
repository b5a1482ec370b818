add_library(caravan_cli_parsing parsing/closest_name.cc parsing/config_line.cc parsing/numbers.cc)
target_link_libraries(caravan_cli_parsing PUBLIC caravan_base)

# The files of `caravan batch`. The fuzzer links it without the server.
add_library(caravan_batch_files
  batch/input_file.cc batch/line_reader.cc batch/output_file.cc batch/request_line.cc)
target_link_libraries(caravan_batch_files PUBLIC caravan_base)

add_library(caravan_batch batch/batch_runner.cc flags/flag_names.cc)
target_link_libraries(caravan_batch PUBLIC caravan_batch_files caravan_server)

pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)

# The client side of the commands. It depends on neither CLI11 nor the server.
add_library(caravan_client
  bench/benchmark.cc
  bench/curl_event_loop.cc
  bench/grpc_transport.cc
  bench/load_generator.cc
  bench/metrics.cc
  bench/openai_transport.cc
  bench/prompts_file.cc
  bench/report.cc
  bench/roofline.cc
  bench/sse_parser.cc
  bench/text_workload.cc
  bench/workload.cc
  chat/chat_session.cc
  chat/message_reader.cc
  client/connection.cc
  client/demo_client.cc
  client/stream_printer.cc
  monitor/bottleneck.cc
  monitor/event_monitor.cc
  monitor/stats_monitor.cc
  monitor/stats_screen.cc
  monitor/stats_window.cc
  support/output.cc)
target_link_libraries(caravan_client
  PUBLIC caravan_access caravan_checkpoint caravan_cli_parsing caravan_client_channel caravan_kernels
  caravan_proto
  PRIVATE caravan_hub CURL::libcurl PkgConfig::libedit)

add_library(caravan_commands
  batch.cc
  bench.cc
  chat.cc
  command_line.cc
  demo.cc
  events.cc
  generate.cc
  program.cc
  random_model.cc
  serve.cc
  stats.cc
  flags/client_flags.cc
  flags/config_flag.cc
  flags/flag_hints.cc
  flags/foreign_flags.cc
  flags/request_flags.cc
  flags/server_flags.cc
  flags/text_flags.cc
  flags/value_flags.cc
  support/model_loading.cc
  support/process_logging.cc
  support/serve_signals.cc)
target_link_libraries(caravan_commands PUBLIC caravan_batch caravan_client caravan_server CLI11::CLI11
  PRIVATE absl::raw_logging_internal)

add_executable(caravan main.cc)
target_link_libraries(caravan PRIVATE caravan_commands)

# Without BUILD_WITH_INSTALL_RPATH, CMake pads the RPATH with empty entries, which make the dynamic
# loader search the working directory.
set_target_properties(caravan PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS caravan)

add_custom_target(caravan_with_modules)
add_dependencies(caravan_with_modules caravan)
if(CARAVAN_HAS_CUDA)
  add_dependencies(caravan_with_modules caravan_cuda_module)
endif()
