#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "model/hub/hub.h"
#include "scheduler/options.h"

namespace caravan {

enum class DeviceType { kAuto, kCpu, kCuda };

struct AdapterOption {
  std::string name;
  std::string source;  // A directory, or a hub repository with an optional "@REVISION".
};

// How to load and run a model. An unset option gets a default for the model and the device.
//
// A message names an option by its field in backticks, as in `tokens_per_block`. cli/ replaces that
// with the flag.
struct EngineOptions {
  std::string model = std::string(kDefaultModel);
  std::string revision;           // A branch, tag or commit of a hub model; main if empty.
  std::string served_model_name;  // The name that clients see; `model` if empty.
  std::string chat_template;      // A Jinja file that replaces the model's template.
  DeviceType device = DeviceType::kAuto;
  std::optional<int> num_threads;
  int tensor_parallel_size = 1;
  bool deterministic = false;
  bool disable_cuda_graphs = false;
  std::optional<DType> weight_dtype;  // The checkpoint's if unset.

  SchedulerPolicy scheduler_policy = SchedulerPolicy::kMaxUtilization;
  std::optional<int> max_batch_size;
  std::optional<int> max_num_tokens;
  std::optional<int> max_prompt_chunk;
  std::optional<int> max_seq_len;
  std::optional<int> max_attention_window;

  bool enable_speculation = true;
  std::string draft_model;  // None if empty.
  std::string draft_revision;
  std::optional<DType> draft_weight_dtype;

  int tokens_per_block = 32;
  std::optional<int> num_kv_cache_blocks;
  std::optional<int64_t> kv_cache_bytes;
  std::optional<double> kv_cache_memory_fraction;
  DType kv_cache_dtype = DType::kBf16;
  int64_t host_cache_bytes = 0;
  bool disable_block_reuse = false;
  int event_buffer_size = 65536;  // In blocks.

  std::string disk_cache_directory;  // No disk tier if empty.
  std::optional<int64_t> disk_cache_bytes;
  // Both are HOST:PORT of control ports: those to load blocks from, and the one that peers use to
  // reach this server.
  std::vector<std::string> kv_peers;
  std::string kv_transfer_address;
  double kv_load_timeout_seconds = 0.25;

  std::vector<AdapterOption> adapters;
  std::optional<int64_t> adapter_memory_bytes;  // Twice the size of `adapters` if unset.
};

}  // namespace caravan
