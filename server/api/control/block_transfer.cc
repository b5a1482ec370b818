// The method of ControlService that sends blocks to a peer.

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "kvcache/tiers/block_directory.h"
#include "server/api/control/service.h"

namespace caravan {
namespace {

constexpr int64_t kMaxChunkBytes = 1 << 20;

// Buffers one block at a time. It reads from the BlockDirectory, so it never waits for a step.
class BlockResponder final : public Responder<v1::KvBlockChunk> {
 public:
  BlockResponder(BlockDirectory& directory, std::string tenant, std::vector<BlockDigest> digests,
                 MemoryCharge memory_charge)
      : directory_(directory),
        tenant_(std::move(tenant)),
        digests_(std::move(digests)),
        memory_charge_(std::move(memory_charge)),
        block_(directory.memory().block_bytes, '\0') {}

  PollResult Poll() override {
    if (offset_ == 0) {
      if (absl::Status status = ReadNextBlock(); !status.ok()) return {.final_status = status};
    }
    v1::KvBlockChunk chunk;
    chunk.set_data(block_.substr(offset_, kMaxChunkBytes));
    offset_ += chunk.data().size();
    if (offset_ < block_.size()) return {std::move(chunk)};
    offset_ = 0;
    chunk.set_checksum(ComputeBlockChecksum(digests_[block_index_], block_));
    if (++block_index_ < digests_.size()) return {std::move(chunk)};
    return {std::move(chunk), absl::OkStatus()};
  }

 private:
  // Another tenant's block is indistinguishable from a missing one.
  absl::Status ReadNextBlock() {
    const BlockDigest& digest = digests_[block_index_];
    const std::shared_ptr<const BlockIdentity> identity = directory_.FindBlock(digest);
    if (identity != nullptr && identity->tenant == tenant_) {
      return directory_.ReadBlock(digest, block_.data());
    }
    return absl::NotFoundError(
        absl::StrFormat("block %d of %d is not in memory", block_index_, digests_.size()));
  }

  BlockDirectory& directory_;
  const std::string tenant_;
  const std::vector<BlockDigest> digests_;
  const MemoryCharge memory_charge_;
  size_t block_index_ = 0;
  std::string block_;
  size_t offset_ = 0;  // Of the next chunk in block_.
};

absl::StatusOr<std::vector<BlockDigest>> ParseBlockDigests(const v1::ReadKvBlocksRequest& request) {
  if (request.block_digests().empty()) return InvalidArgument("block_digests is empty");
  std::vector<BlockDigest> digests;
  for (const std::string& bytes : request.block_digests()) {
    if (bytes.size() != sizeof(BlockDigest)) {
      return InvalidArgument("block_digests[%d] has %d bytes, but must have %d", digests.size(),
                             bytes.size(), sizeof(BlockDigest));
    }
    std::memcpy(digests.emplace_back().data(), bytes.data(), bytes.size());
  }
  return digests;
}

}  // namespace

StatusOrResponder<v1::KvBlockChunk> ControlService::HandleReadKvBlocks(
    const v1::ReadKvBlocksRequest& request, CallContext& call) {
  const LoadedModel& model = context_.model;
  if (model.kv_transfer_address.empty()) {
    return absl::FailedPreconditionError("the server has no `kv_transfer_address`");
  }
  if (request.kv_fingerprint() != ViewObjectBytes(model.kv_fingerprint)) {
    return absl::FailedPreconditionError(
        "the KV fingerprints differ, so the two servers do not compute the same bytes; compare the "
        "fingerprint lines of their logs");
  }
  ASSIGN_OR_RETURN(std::vector<BlockDigest> digests, ParseBlockDigests(request));
  BlockDirectory& directory = *model.scheduler_options.external_tiers.directory;
  MemoryCharge memory_charge = call.working_memory.CreateSibling();
  RETURN_IF_ERROR(memory_charge.Resize(directory.memory().block_bytes + request.tenant().size() +
                                           digests.capacity() * sizeof(BlockDigest),
                                       ChargePriority::kNewRequest));
  return std::make_unique<BlockResponder>(directory, request.tenant(), std::move(digests),
                                          std::move(memory_charge));
}

}  // namespace caravan
