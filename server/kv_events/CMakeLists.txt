# The KV events in vLLM's format. It needs no socket, so the fuzzer links no libzmq.
add_library(caravan_vllm_events event_translator.cc replay_buffer.cc vllm_event.cc)
target_link_libraries(caravan_vllm_events
  PUBLIC caravan_kvcache absl::node_hash_map
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)

add_library(caravan_kv_events zmq_publisher.cc zmq_socket.cc)
target_include_directories(caravan_kv_events SYSTEM PRIVATE ${CPPZMQ_INCLUDE_DIR})
target_link_libraries(caravan_kv_events
  PUBLIC caravan_transport caravan_vllm_events
  PRIVATE absl::random_random PkgConfig::libzmq spdlog::spdlog)
