#include "server/engine/external_tiers.h"

#include <functional>
#include <memory>
#include <string>

#include "base/spdlog.h"
#include "base/status.h"
#include "kvcache/tiers/block_directory.h"
#include "server/access/address.h"
#include "server/engine/kv_fingerprint.h"
#include "server/kv_tiers/disk_tier.h"

namespace caravan {
namespace {

// Peers compare addresses as text, so only the canonical form is accepted.
absl::Status ValidatePeerAddress(absl::string_view option_name, const std::string& address) {
  const absl::StatusOr<HostPort> host_port = ParseHostPort(address);
  if (host_port.ok() && host_port->port != 0 && FormatHostPort(*host_port) == address) {
    return absl::OkStatus();
  }
  return InvalidArgument("`%s` is \"%s\", but must be HOST:PORT with a port from 1 to 65535",
                         option_name, address);
}

absl::Status OpenDiskTier(const EngineOptions& options, LoadedModel& model) {
  ExternalTierOptions& external_tiers = model.scheduler_options.external_tiers;
  const BlockFileFormat format = {model.kv_fingerprint, options.tokens_per_block,
                                  external_tiers.directory->memory().block_bytes};
  ASSIGN_OR_RETURN(const std::shared_ptr<DiskTier> tier,
                   DiskTier::Open(options.disk_cache_directory, options.disk_cache_bytes, format,
                                  external_tiers.directory));
  const StorageStats stats = tier->GetStorageStats();
  spdlog::info("Disk cache: {} of {} blocks ({} MiB) in {}", stats.num_cached_blocks,
               stats.num_blocks, stats.num_blocks * format.max_file_bytes() >> 20,
               options.disk_cache_directory);
  external_tiers.tiers.push_back(tier);
  return absl::OkStatus();
}

}  // namespace

bool UsesExternalTiers(const EngineOptions& options) {
  return !options.disk_cache_directory.empty() || !options.kv_peers.empty() ||
         !options.kv_transfer_address.empty();
}

absl::Status ValidateExternalTierOptions(const EngineOptions& options) {
  for (const std::string& address : options.kv_peers) {
    RETURN_IF_ERROR(ValidatePeerAddress("kv_peers", address));
  }
  if (options.kv_transfer_address.empty()) return absl::OkStatus();
  return ValidatePeerAddress("kv_transfer_address", options.kv_transfer_address);
}

absl::Status OpenExternalTiers(const EngineOptions& options, const ModelOptions& model_options,
                               absl::string_view weights_digest, LoadedModel& model) {
  ASSIGN_OR_RETURN(const KvProbeResult probe, ProbeKvCache(model, model_options, weights_digest));
  model.kv_fingerprint = ComputeSha256(probe.description);
  spdlog::info("KV fingerprint {}: {}", FormatDigest(model.kv_fingerprint), probe.description);
  model.kv_peers = options.kv_peers;
  model.kv_transfer_address = options.kv_transfer_address;

  const std::shared_ptr<ShardedModel>& sharded_model = model.sharded_model;
  model.scheduler_options.external_tiers = {
      .directory = std::make_shared<BlockDirectory>(
          BlockMemory{sharded_model->GetKvBlockBytes(model_options),
                      std::bind_front(&ShardedModel::ReadBlock, sharded_model),
                      std::bind_front(&ShardedModel::WriteBlock, sharded_model),
                      std::bind_front(&ShardedModel::CopyBlocks, sharded_model)}),
      .load_timeout = absl::Seconds(options.kv_load_timeout_seconds),
      .initial_token_latency = probe.token_latency};
  if (options.disk_cache_directory.empty()) return absl::OkStatus();
  return WithContext("`disk_cache_directory`", OpenDiskTier(options, model));
}

}  // namespace caravan
