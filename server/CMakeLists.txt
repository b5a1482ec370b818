add_subdirectory(chat)
add_subdirectory(engine)
add_subdirectory(kv_events)

# Credentials, tenants and quotas. The client commands also read their credential files with it.
add_library(caravan_access
  access/address.cc
  access/admission_controller.cc
  access/api_key_table.cc
  access/api_keys.cc
  access/authentication.cc
  access/browser_policy.cc
  access/client_certificates.cc
  access/memory_budget.cc
  access/pem.cc
  access/security.cc
  access/tenant_identity.cc
  access/tls_files.cc)
target_link_libraries(caravan_access
  PUBLIC caravan_base absl::flat_hash_map absl::synchronization
  PRIVATE OpenSSL::SSL spdlog::spdlog)

# The sockets and threads that gRPC and HTTP ports have in common.
add_library(caravan_transport
  transport/acceptor.cc
  transport/connection_limiter.cc
  transport/socket_info.cc
  transport/tenant_task_pool.cc)
target_link_libraries(caravan_transport PUBLIC caravan_access Threads::Threads)

find_package(Boost 1.81 CONFIG REQUIRED)
add_library(caravan_http
  http/event_loop.cc
  http/http_connection.cc
  http/http_exchange.cc
  http/http_listener.cc
  http/http_message.cc
  http/stream_socket.cc)
target_link_libraries(caravan_http PUBLIC caravan_transport PRIVATE Boost::headers OpenSSL::SSL)

# The counters and histograms. Only their serialization needs Prometheus.
add_library(caravan_recorder metrics/recorder.cc metrics/tenant_counters.cc)
target_link_libraries(caravan_recorder PUBLIC caravan_access)

# Like caravan_access, it links neither gRPC nor Protobuf.
add_library(caravan_validator engine/prompt_validator.cc engine/request_id.cc engine/request_validator.cc)
target_link_libraries(caravan_validator PUBLIC caravan_chat caravan_engine absl::random_random)

# Each API's request translation. It needs neither gRPC nor a back end, so the fuzzer builds neither.
add_library(caravan_requests api/inference/chat.cc api/inference/request.cc api/trtllm/request.cc api/wire_format.cc)
target_link_libraries(caravan_requests PUBLIC caravan_messages caravan_validator)

# The OpenAI API's JSON, in both directions. It needs neither a transport nor a back end.
add_library(caravan_openai
  api/openai/chat_fields.cc
  api/openai/constraint_fields.cc
  api/openai/error.cc
  api/openai/field_reader.cc
  api/openai/json_text.cc
  api/openai/kv_transfer_params.cc
  api/openai/logprobs_writer.cc
  api/openai/output_buffer.cc
  api/openai/request.cc
  api/openai/response_writer.cc)
target_link_libraries(caravan_openai PUBLIC caravan_access caravan_validator absl::cord)
# GCC reports a mismatch when it inlines only one of std::generator's allocation functions.
target_compile_options(caravan_openai PUBLIC $<$<CXX_COMPILER_ID:GNU>:-Wno-mismatched-new-delete>)

# It needs neither gRPC nor a back end, so the engine's tests run it under the sanitizers.
add_library(caravan_disk_tier kv_tiers/disk_files.cc kv_tiers/disk_tier.cc)
target_link_libraries(caravan_disk_tier PUBLIC caravan_kvcache caravan_transport spdlog::spdlog)

# The client commands connect with it too.
add_library(caravan_client_channel grpc/client_channel.cc)
target_link_libraries(caravan_client_channel PUBLIC caravan_access gRPC::grpc++)

add_library(caravan_server
  api/control/adapter_methods.cc
  api/control/block_transfer.cc
  api/control/messages.cc
  api/control/service.cc
  api/generation_account.cc
  api/inference/response.cc
  api/inference/service.cc
  api/openai/responder.cc
  api/openai/service.cc
  api/trtllm/events.cc
  api/trtllm/response.cc
  api/trtllm/service.cc
  api/trtllm/tokenizer_zip.cc
  engine/adapter_loading.cc
  engine/device_selection.cc
  engine/draft_checkpoint.cc
  engine/external_tiers.cc
  engine/kv_fingerprint.cc
  engine/loaded_model.cc
  engine/memory_plan.cc
  engine/request_log.cc
  engine/watchdog.cc
  grpc/call_metadata.cc
  grpc/call_notifier.cc
  grpc/grpc_port.cc
  grpc/rpc_call.cc
  grpc/rpc_loop.cc
  grpc/rpc_service.cc
  grpc/tls_credentials.cc
  grpc/upload_meter.cc
  heap_trimmer.cc
  http/openai_call.cc
  http/openai_port.cc
  http/openai_routes.cc
  kv_tiers/peer_tier.cc
  metrics/families.cc
  metrics/memory_usage.cc
  metrics/metrics_port.cc
  open_memory_limit.cc
  server.cc
  transport/call_policy.cc)
target_compile_definitions(caravan_server PUBLIC CARAVAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(caravan_server PUBLIC
  caravan_access caravan_client_channel caravan_cuda_loader caravan_disk_tier caravan_engine
  caravan_hub caravan_model caravan_proto
  caravan_http caravan_kv_events caravan_openai caravan_recorder caravan_requests
  gRPC::grpc++_reflection prometheus-cpp::core PkgConfig::libzip PkgConfig::xxhash spdlog::spdlog)

# Its <linux/tcp.h> conflicts with <netinet/tcp.h>, whose tcp_info lacks the byte counts.
set_source_files_properties(transport/socket_info.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
