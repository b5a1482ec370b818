#include "kvcache/tiers/block_file.h"

#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/bytes.h"
#include "base/status.h"

namespace caravan {
namespace {

constexpr std::array<char, 8> kBlockFileMagic = {'C', 'A', 'R', 'A', 'V', 'A', 'N', 'K'};

// It is followed by the tokens, the strings, and the checksum of all of the preceding bytes.
struct FixedHeader {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t num_tokens;
  KvFingerprint fingerprint;
  BlockDigest parent_digest;
  uint64_t block_bytes;
  uint64_t block_checksum;
  int64_t adapter_id;  // 0 for the base model.
  // Of the salt, the tenant, the adapter's name and the adapter's digest.
  std::array<uint16_t, 4> string_sizes;
};
static_assert(sizeof(FixedHeader) == 112);

uint64_t ComputeHeaderChecksum(absl::string_view bytes) {
  return ComputeBlockChecksum(/*digest=*/{}, bytes);
}

absl::Status CheckFixedHeader(const BlockFileFormat& format, const FixedHeader& header) {
  if (header.magic != kBlockFileMagic) return absl::DataLossError("it is not a KV block file");
  if (header.version != kBlockFileVersion) {
    return absl::DataLossError(absl::StrFormat("its format version is %d, expected %d",
                                               header.version, kBlockFileVersion));
  }
  if (header.fingerprint != format.fingerprint || header.num_tokens != format.tokens_per_block ||
      header.block_bytes != format.block_bytes) {
    return absl::DataLossError("its fingerprint or its block size is not this server's");
  }
  return absl::OkStatus();
}

}  // namespace

std::string EncodeBlockFileHeader(const BlockFileFormat& format, const BlockIdentity& identity,
                                  absl::string_view block) {
  const AdapterIdentity adapter = identity.adapter ? *identity.adapter : AdapterIdentity();
  FixedHeader header = {.magic = kBlockFileMagic,
                        .version = kBlockFileVersion,
                        .num_tokens = static_cast<uint32_t>(identity.tokens.size()),
                        .fingerprint = format.fingerprint,
                        .parent_digest = identity.parent_digest,
                        .block_bytes = block.size(),
                        .block_checksum = ComputeBlockChecksum(identity.digest, block),
                        .adapter_id = adapter.id};
  std::string strings;
  int string_index = 0;
  for (const std::string* text :
       {&identity.salt, &identity.tenant, &adapter.name, &adapter.digest}) {
    header.string_sizes[string_index++] = text->size();
    strings += *text;
  }
  const std::string bytes =
      absl::StrCat(ViewObjectBytes(header), ViewArrayBytes(identity.tokens), strings);
  return absl::StrCat(bytes, ViewObjectBytes(ComputeHeaderChecksum(bytes)));
}

absl::StatusOr<BlockFileHeader> DecodeBlockFileHeader(const BlockFileFormat& format,
                                                      absl::string_view contents) {
  FixedHeader header;
  if (contents.size() < sizeof(header)) return absl::DataLossError("its header is truncated");
  std::memcpy(&header, contents.data(), sizeof(header));
  RETURN_IF_ERROR(CheckFixedHeader(format, header));

  size_t offset = sizeof(header);
  const auto consume_bytes = [&](size_t num_bytes) {
    return absl::ClippedSubstr(contents, std::exchange(offset, offset + num_bytes), num_bytes);
  };
  const absl::string_view token_bytes = consume_bytes(header.num_tokens * sizeof(TokenId));
  BlockIdentity identity = {.parent_digest = header.parent_digest};
  AdapterIdentity adapter = {.id = header.adapter_id};
  int string_index = 0;
  for (std::string* text : {&identity.salt, &identity.tenant, &adapter.name, &adapter.digest}) {
    *text = std::string(consume_bytes(header.string_sizes[string_index++]));
  }
  const uint64_t expected_checksum = ComputeHeaderChecksum(contents.substr(0, offset));
  if (consume_bytes(sizeof(expected_checksum)) != ViewObjectBytes(expected_checksum)) {
    return absl::DataLossError("its header is truncated or has a wrong checksum");
  }
  if (!identity.is_root() && !identity.salt.empty()) {
    return absl::DataLossError("it has both a parent and a salt");
  }

  identity.tokens.resize(header.num_tokens);
  std::memcpy(identity.tokens.data(), token_bytes.data(), token_bytes.size());
  identity.digest = ComputeBlockDigest(identity.parent_digest, identity.salt, identity.tokens);
  if (adapter.id != 0) identity.adapter = std::make_shared<AdapterIdentity>(std::move(adapter));
  return BlockFileHeader{std::move(identity), static_cast<int64_t>(offset), header.block_checksum};
}

absl::StatusOr<absl::string_view> DecodeBlockFile(const BlockFileFormat& format,
                                                  const BlockDigest& digest,
                                                  absl::string_view contents) {
  ASSIGN_OR_RETURN(const BlockFileHeader header, DecodeBlockFileHeader(format, contents));
  if (header.identity.digest != digest) return absl::DataLossError("it contains another block");
  const absl::string_view block = contents.substr(header.header_bytes);
  if (block.size() != format.block_bytes) {
    return absl::DataLossError(
        absl::StrFormat("its block has %d bytes, expected %d", block.size(), format.block_bytes));
  }
  if (ComputeBlockChecksum(digest, block) != header.block_checksum) {
    return absl::DataLossError("its block has a wrong checksum");
  }
  return block;
}

}  // namespace caravan
