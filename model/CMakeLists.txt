add_subdirectory(adapters)
add_subdirectory(checkpoint)
add_subdirectory(hub)
add_subdirectory(tokenizer)

add_library(caravan_model
  adapters/adapter_partition.cc
  decoder.cc
  matrix_loader.cc
  parallel/shard_threads.cc
  parallel/sharded_model.cc
  partition.cc
  weight_plan.cc
  weights.cc)
target_link_libraries(caravan_model PUBLIC caravan_adapters caravan_checkpoint caravan_kernels caravan_tokenizer
  PRIVATE spdlog::spdlog)
