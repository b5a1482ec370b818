#pragma once

// Version 1 of the disk tier's file format, which docs/disk-cache.md specifies. A file is a header
// followed by one block's bytes. Every error is DATA_LOSS.

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kvcache/tiers/block_identity.h"

namespace caravan {

inline constexpr int kBlockFileVersion = 1;

// The properties that all files of one server have in common.
struct BlockFileFormat {
  // The limits on a salt and on the names of a tenant and an adapter total less than 4,096 bytes.
  int64_t max_header_bytes() const { return 4096 + tokens_per_block * sizeof(TokenId); }
  int64_t max_file_bytes() const { return max_header_bytes() + block_bytes; }

  KvFingerprint fingerprint;
  int tokens_per_block;
  int64_t block_bytes;
};

struct BlockFileHeader {
  BlockIdentity identity;  // Its digest is computed from the other fields.
  int64_t header_bytes;
  uint64_t block_checksum;
};

std::string EncodeBlockFileHeader(const BlockFileFormat& format, const BlockIdentity& identity,
                                  absl::string_view block);

// `contents` is the file, or at least its first format.max_header_bytes().
absl::StatusOr<BlockFileHeader> DecodeBlockFileHeader(const BlockFileFormat& format,
                                                      absl::string_view contents);

// Verifies that `contents` are the whole file of the block `digest`, and returns the block's bytes.
absl::StatusOr<absl::string_view> DecodeBlockFile(const BlockFileFormat& format,
                                                  const BlockDigest& digest,
                                                  absl::string_view contents);

}  // namespace caravan
