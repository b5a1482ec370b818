// The disk tier's files, and the stream of blocks from a peer.

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "caravan/v1/control.pb.h"
#include "kvcache/tiers/block_assembler.h"
#include "kvcache/tiers/block_file.h"
#include "kvcache/tiers/disk_index.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

constexpr BlockFileFormat kFuzzedFormat = {
    .fingerprint = {1}, .tokens_per_block = 2, .block_bytes = 8};

void CheckBlockFile(absl::string_view contents) {
  const absl::StatusOr<BlockFileHeader> header = DecodeBlockFileHeader(kFuzzedFormat, contents);
  if (!header.ok()) return CheckOrAbort(absl::IsDataLoss(header.status()));
  const BlockIdentity& identity = header->identity;
  CheckOrAbort(header->header_bytes <= contents.size());
  DiskIndex index(1, kFuzzedFormat.tokens_per_block);
  index.InsertBlock(identity);
  CheckOrAbort(index.Contains(identity.digest) == identity.is_root());

  const absl::StatusOr<absl::string_view> block =
      DecodeBlockFile(kFuzzedFormat, identity.digest, contents);
  if (!block.ok()) return;
  const std::string file =
      EncodeBlockFileHeader(kFuzzedFormat, identity, *block) + std::string(*block);
  CheckOrAbort(DecodeBlockFile(kFuzzedFormat, identity.digest, file) == block);
}

// A mutation cannot find a checksum, so the input is also tried with that of its header repaired.
void FuzzBlockFile(absl::string_view input) {
  CheckBlockFile(input);
  const size_t num_trailing_bytes = sizeof(uint64_t) + kFuzzedFormat.block_bytes;
  if (input.size() < num_trailing_bytes) return;
  std::string repaired_file(input);
  const size_t checksum_offset = input.size() - num_trailing_bytes;
  const uint64_t checksum = ComputeBlockChecksum({}, input.substr(0, checksum_offset));
  std::memcpy(&repaired_file[checksum_offset], &checksum, sizeof(checksum));
  CheckBlockFile(repaired_file);
}

std::vector<std::string> MakeBlockFileSeeds() {
  std::vector<std::string> seeds;
  for (BlockIdentity identity :
       {BlockIdentity{.salt = "salt", .tokens = {1, 2}, .tenant = "client a"},
        BlockIdentity{.parent_digest = {3},
                      .tokens = {4, 5},
                      .adapter = std::make_shared<AdapterIdentity>("sql", "ab", 6)}}) {
    identity.digest = ComputeBlockDigest(identity.parent_digest, identity.salt, identity.tokens);
    seeds.push_back(EncodeBlockFileHeader(kFuzzedFormat, identity, "keysvals") + "keysvals");
  }
  return seeds;
}

// The input is a list of KvBlockChunk messages, each after a byte with its length.
void FuzzBlockTransfer(absl::string_view input) {
  const std::vector<BlockDigest> digests = {{1}, {2}};
  v1::KvBlockChunk chunk;
  int num_written_blocks = 0;
  const auto write_block = [&](BlockId block, const char* bytes) {
    CheckOrAbort(block == num_written_blocks++);
    CheckOrAbort(ComputeBlockChecksum(digests[block], {bytes, kFuzzedFormat.block_bytes}) ==
                 chunk.checksum());
    return absl::OkStatus();
  };
  BlockLoad load(std::make_shared<BlockDirectory>(BlockMemory{
                     .block_bytes = kFuzzedFormat.block_bytes, .write_block = write_block}),
                 "", digests, {0, 1});
  BlockAssembler assembler(load, kFuzzedFormat.block_bytes);
  while (!input.empty()) {
    const absl::string_view message = input.substr(1, static_cast<uint8_t>(input.front()));
    input.remove_prefix(1 + message.size());
    if (!chunk.ParseFromArray(message.data(), message.size()) ||
        !assembler.AppendChunk(chunk.data(), chunk.checksum()).ok()) {
      break;
    }
  }
  CheckOrAbort(load.GetProgress().num_loaded_blocks == num_written_blocks);
  CheckOrAbort(assembler.CheckComplete().ok() == (num_written_blocks == digests.size()));
}

std::vector<std::string> MakeBlockTransferSeeds() {
  std::string seed;
  for (const auto& [data, checksum] : {std::pair{"keys", uint64_t{0}},
                                       {"vals", ComputeBlockChecksum({1}, "keysvals")},
                                       {"01234567", ComputeBlockChecksum({2}, "01234567")}}) {
    v1::KvBlockChunk chunk;
    chunk.set_data(data);
    chunk.set_checksum(checksum);
    seed += static_cast<char>(chunk.ByteSizeLong()) + chunk.SerializeAsString();
  }
  return {seed};
}

}  // namespace

FuzzTarget MakeBlockFileTarget() { return {FuzzBlockFile, MakeBlockFileSeeds}; }
FuzzTarget MakeBlockTransferTarget() { return {FuzzBlockTransfer, MakeBlockTransferSeeds}; }

}  // namespace caravan
