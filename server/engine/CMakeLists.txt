# The engine thread and output processing. It needs neither gRPC nor a back end.
add_library(caravan_engine
  adapter_registry.cc
  engine.cc
  grammar_cache.cc
  output_processor.cc
  output_thread.cc
  stats_history.cc
  stop_string_filter.cc
  vocabulary.cc)
target_link_libraries(caravan_engine PUBLIC caravan_chat_parsers caravan_scheduler caravan_system caravan_tokenizer Threads::Threads)
