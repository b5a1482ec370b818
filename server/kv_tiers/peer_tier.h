#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "grpcpp/channel.h"
#include "kvcache/tiers/external_tier.h"
#include "server/access/client_credentials.h"
#include "server/kv_tiers/failure_log.h"
#include "server/transport/tenant_task_pool.h"

namespace caravan {

// Loads blocks from the control port of one peer, for the requests that name it.
class PeerTier final : public ExternalTier {
 public:
  PeerTier(std::string address, const ClientCredentials& credentials,
           const KvFingerprint& fingerprint, int64_t block_bytes);

  // Applies to later loads.
  void ReplaceCredentials(const ClientCredentials& credentials);

  Kind kind() const override { return Kind::kPeer; }
  int MatchPrefix(std::span<const BlockDigest> digests, absl::string_view kv_peer) override;
  void StartLoad(std::shared_ptr<BlockLoad> load) override;

 private:
  absl::Status RunLoad(BlockLoad& load);

  const std::string address_;
  const KvFingerprint fingerprint_;
  const int64_t block_bytes_;
  FailureLog failure_log_;
  std::mutex mutex_;  // Guards channel_.
  std::shared_ptr<grpc::Channel> channel_;
  TenantTaskPool loaders_;  // A peer that hangs therefore delays no other peer's loads.
};

}  // namespace caravan
