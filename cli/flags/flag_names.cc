#include "cli/flags/flag_names.h"

#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace caravan {
namespace {

constexpr auto kOptionFlags = std::to_array<OptionFlag>({
    {"model", "--model"},
    {"revision", "--revision"},
    {"served_model_name", "--served-model-name"},
    {"chat_template", "--chat-template"},
    {"device", "--device"},
    {"weight_dtype", "--weight-dtype"},
    {"num_threads", "--threads"},
    {"tensor_parallel_size", "--tensor-parallel-size"},
    {"deterministic", "--deterministic"},
    {"disable_cuda_graphs", "--no-cuda-graphs"},
    {"scheduler_policy", "--scheduler-policy"},
    {"max_batch_size", "--max-batch-size"},
    {"max_num_tokens", "--max-num-tokens"},
    {"max_prompt_chunk", "--max-prompt-chunk"},
    {"max_attention_window", "--max-attention-window"},
    {"max_seq_len", "--max-seq-len"},
    {"enable_speculation", "--speculation"},
    {"draft_model", "--draft-model"},
    {"draft_revision", "--draft-revision"},
    {"draft_weight_dtype", "--draft-weight-dtype"},
    {"tokens_per_block", "--tokens-per-block"},
    {"num_kv_cache_blocks", "--kv-cache-blocks"},
    {"kv_cache_bytes", "--kv-cache-size"},
    {"kv_cache_memory_fraction", "--kv-cache-memory-fraction"},
    {"kv_cache_dtype", "--kv-cache-dtype"},
    {"host_cache_bytes", "--host-cache-size"},
    {"disk_cache_directory", "--disk-cache-dir"},
    {"disk_cache_bytes", "--disk-cache-size"},
    {"kv_load_timeout_seconds", "--kv-load-timeout"},
    {"kv_transfer_address", "--kv-transfer-address"},
    {"kv_peers", "--kv-peer"},
    {"kv_peer_key_file", "--kv-peer-key-file"},
    {"kv_peer_ca_file", "--kv-peer-ca"},
    {"disable_block_reuse", "--no-block-reuse"},
    {"event_buffer_size", "--event-buffer-size"},
    {"adapters", "--lora"},
    {"adapter_memory_bytes", "--lora-memory"},
    {"listen.client", "--listen"},
    {"listen.http", "--http-listen"},
    {"listen.control", "--control-listen"},
    {"listen.metrics", "--metrics-listen"},
    {"listen.kv_events", "--kv-events-zmq"},
    {"listen.kv_events_replay", "--kv-events-replay"},
    {"listen.kv_events_snapshot", "--kv-events-snapshot"},
    {"kv_events_topic", "--kv-events-topic"},
    {"kv_events_use_sha256_cbor", "--kv-events-hash"},
    {"kv_events_include_salts", "--kv-events-include-salts"},
    {"api_keys_file", "--api-keys-file"},
    {"control_keys_file", "--control-keys-file"},
    {"tls_cert_file", "--tls-cert"},
    {"tls_key_file", "--tls-key"},
    {"client_ca_file", "--client-ca"},
    {"control_client_ca_file", "--control-client-ca"},
    {"http_allowed_origins", "--http-allow-origin"},
    {"http_allowed_hosts", "--http-allow-host"},
    {"trusted_network", "--trusted-network"},
    {"max_open_requests", "--max-open-requests"},
    {"max_open_bytes", "--max-open-size"},
    {"max_total_open_bytes", "--max-total-open-size"},
    {"stall_timeout_seconds", "--stall-timeout"},
    {"step_timeout_seconds", "--step-timeout"},
    {"shutdown_grace_seconds", "--shutdown-grace"},
    {"parent_pid", "--parent-pid"},
    {"log.level", "--log-level"},
    {"log.format", "--log-format"},
});

}  // namespace

std::span<const OptionFlag> GetOptionFlags() { return kOptionFlags; }

std::string ReplaceOptionNames(absl::string_view message) {
  std::string result(message);
  if (!absl::StrContains(message, '`')) return result;
  for (const auto& [option_name, flag] : kOptionFlags) {
    absl::StrReplaceAll({{absl::StrCat("`", option_name, "`"), flag}}, &result);
  }
  return result;
}

}  // namespace caravan
