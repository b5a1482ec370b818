#include "server/engine/kv_fingerprint.h"

#include <xxhash.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/numbers.h"
#include "base/sha256.h"
#include "base/status.h"
#include "base/thread_pool.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/safetensors.h"

namespace caravan {
namespace {

// Must be incremented by a change to the keys and values that the probe cannot detect: one that
// affects only positions after the probe's, adapters, or a GPU that is not deterministic.
constexpr int kKvRevision = 1;

// The minimum of tokens_per_block.
constexpr int kNumProbeTokens = 16;

absl::StatusOr<std::string> ComputeConfigDigest(const std::filesystem::path& model_directory) {
  ASSIGN_OR_RETURN(std::string contents, ReadFile(model_directory / kConfigFile));
  for (const QuantizationFile& file : kQuantizationFiles) {
    if (!PathExists(model_directory / file.name)) continue;
    ASSIGN_OR_RETURN(const std::string file_contents, ReadFile(model_directory / file.name));
    absl::StrAppend(&contents, file.name, file_contents);
  }
  return ComputeSha256Hex(contents);
}

absl::Status RunProbeSteps(const LoadedModel& model, const BatchLimits& limits) {
  const int num_tokens = std::min(kNumProbeTokens, limits.max_seq_len);
  for (int start = 0; start < num_tokens; start += limits.max_num_tokens) {
    const int end = std::min(start + limits.max_num_tokens, num_tokens);
    Batch batch = {.sequences = {{.first_token_index = 0,
                                  .num_tokens = end - start,
                                  .first_position = start,
                                  .block_table_offset = 0}},
                   .block_tables = {0}};
    for (int position = start; position < end; ++position) {
      batch.tokens.push_back(Mix64(position) % model.config.vocab_size);
      batch.positions.push_back(position);
      batch.slot_mapping.push_back(position);
    }
    RETURN_IF_ERROR(model.sharded_model->SubmitForward(batch));
    RETURN_IF_ERROR(model.sharded_model->SubmitSampling(batch));
    RETURN_IF_ERROR(model.sharded_model->WaitForResults().status());
  }
  return absl::OkStatus();
}

}  // namespace

std::string ComputeWeightsDigest(const Checkpoint& checkpoint, int num_threads) {
  std::vector<std::string> lines = checkpoint.ListTensorNames();
  ThreadPool(num_threads).ParallelFor(std::ssize(lines), [&](int index, int /*worker_index*/) {
    const StoredTensor& tensor = *checkpoint.FindTensor(lines[index]);
    const XXH128_hash_t hash = XXH3_128bits(tensor.bytes.data(), tensor.bytes.size());
    absl::StrAppend(&lines[index], " ", tensor.dtype_name, " ", absl::StrJoin(tensor.shape, "x"),
                    " ", hash.high64, " ", hash.low64);
    checkpoint.ReleasePages();
  });
  return ComputeSha256Hex(absl::StrJoin(lines, "\n"));
}

absl::StatusOr<KvProbeResult> ProbeKvCache(const LoadedModel& model, const ModelOptions& options,
                                           absl::string_view weights_digest) {
  ShardedModel& sharded_model = *model.sharded_model;
  std::string block(sharded_model.GetKvBlockBytes(options), '\0');
  RETURN_IF_ERROR(sharded_model.WriteBlock(0, block.data()));
  const absl::Time start_time = GetMonotonicTime();
  RETURN_IF_ERROR(RunProbeSteps(model, options.limits));
  const absl::Duration latency = GetMonotonicTime() - start_time;
  RETURN_IF_ERROR(sharded_model.ReadBlock(0, block.data()));

  // Otherwise the bytes depend on the GEMM algorithms that each start-up selects.
  const DeviceProperties& device = sharded_model.device_properties();
  const bool is_deterministic = device.max_invariant_tokens == std::numeric_limits<int>::max();
  const int window_size = std::min(options.kv.window_size, model.config.GetMaxWindowSize());
  ASSIGN_OR_RETURN(const std::string config_digest, ComputeConfigDigest(model.directory));
  return KvProbeResult{
      absl::StrFormat("revision=%d weights=%s config=%s weight_dtype=%s%s kv_dtype=%s "
                      "tokens_per_block=%d window=%d shards=%d kernels=\"%s\" probe=%s",
                      kKvRevision, weights_digest, config_digest,
                      GetDTypeName(model.weight_plan.dtype),
                      model.weight_plan.keeps_quantized_modules ? "(checkpoint)" : "",
                      GetDTypeName(options.kv.dtype), options.kv.tokens_per_block, window_size,
                      sharded_model.num_shards(), device.kernel_set_name,
                      is_deterministic ? ComputeSha256Hex(block) : "none"),
      latency / kNumProbeTokens};
}

}  // namespace caravan
