#include "server/kv_tiers/peer_tier.h"

#include <algorithm>
#include <stop_token>
#include <utility>

#include "absl/strings/str_cat.h"
#include "caravan/v1/control.grpc.pb.h"
#include "kvcache/tiers/block_assembler.h"
#include "server/grpc/client_channel.h"

namespace caravan {
namespace {

// Keeps the request below the control port's limit on a message.
constexpr int kMaxPeerLoadBlocks = 1 << 16;

}  // namespace

PeerTier::PeerTier(std::string address, const ClientCredentials& credentials,
                   const KvFingerprint& fingerprint, int64_t block_bytes)
    : address_(std::move(address)),
      fingerprint_(fingerprint),
      block_bytes_(block_bytes),
      failure_log_(absl::StrCat("Computing blocks that cannot be loaded from ", address_)),
      channel_(CreateClientChannel(address_, credentials)) {}

void PeerTier::ReplaceCredentials(const ClientCredentials& credentials) {
  const std::scoped_lock lock(mutex_);
  channel_ = CreateClientChannel(address_, credentials);
}

int PeerTier::MatchPrefix(std::span<const BlockDigest> digests, absl::string_view kv_peer) {
  return kv_peer == address_ ? std::min<int>(digests.size(), kMaxPeerLoadBlocks) : 0;
}

void PeerTier::StartLoad(std::shared_ptr<BlockLoad> load) {
  loaders_.EnqueueTask(load->tenant(), [this, load] {
    if (load->stop_token().stop_requested()) return;
    const absl::Status status = RunLoad(*load);
    if (!status.ok() && !load->stop_token().stop_requested()) failure_log_.LogFailure(status);
    load->Finish(status);
  });
}

// The call needs no deadline, because the scheduler cancels a slow load.
absl::Status PeerTier::RunLoad(BlockLoad& load) {
  v1::ReadKvBlocksRequest request;
  request.set_kv_fingerprint(fingerprint_.data(), fingerprint_.size());
  request.set_tenant(load.tenant());
  for (const BlockDigest& digest : load.digests()) {
    request.add_block_digests(digest.data(), digest.size());
  }
  std::unique_lock lock(mutex_);
  v1::Control::Stub stub(channel_);
  lock.unlock();

  grpc::ClientContext context;
  const std::stop_callback cancel_call(load.stop_token(), [&] { context.TryCancel(); });
  const auto reader = stub.ReadKvBlocks(&context, request);
  BlockAssembler assembler(load, block_bytes_);
  absl::Status status;
  for (v1::KvBlockChunk chunk; status.ok() && reader->Read(&chunk);) {
    status = assembler.AppendChunk(chunk.data(), chunk.checksum());
  }
  if (!status.ok()) context.TryCancel();
  const grpc::Status call_status = reader->Finish();
  status.Update(absl::Status(static_cast<absl::StatusCode>(call_status.error_code()),
                             call_status.error_message()));
  return status.ok() ? assembler.CheckComplete() : status;
}

}  // namespace caravan
