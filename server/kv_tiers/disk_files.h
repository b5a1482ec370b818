#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "kvcache/tiers/block_file.h"

namespace caravan {

// The files of the disk tier: one subdirectory for each fingerprint, with one file for each block.
// A file is never modified, and is verified whenever it is read, so neither a crash nor another
// server needs a lock or a journal. The const methods are thread-safe.
class DiskFiles {
 public:
  struct StoredFile {
    BlockIdentity identity;
    absl::Time last_use_time;
  };

  // Creates the subdirectory of `format`, which must be private to the user.
  static absl::StatusOr<DiskFiles> Open(const std::filesystem::path& cache_directory,
                                        const BlockFileFormat& format);

  const BlockFileFormat& format() const { return format_; }
  const std::filesystem::path& directory() const { return directory_; }

  // Reads the header of each file of this fingerprint, and deletes the files that are damaged.
  absl::StatusOr<std::vector<StoredFile>> ScanFiles() const;

  // Returns the block's bytes within `buffer`, which has format().max_file_bytes(). A damaged file
  // is DATA_LOSS.
  absl::StatusOr<absl::string_view> ReadBlock(const BlockDigest& digest,
                                              std::span<char> buffer) const;
  // Succeeds if another server has created the file. A full disk is RESOURCE_EXHAUSTED.
  absl::Status WriteBlock(const BlockIdentity& identity, absl::string_view block) const;
  void RecordUse(const BlockDigest& digest) const;
  void DeleteBlock(const BlockDigest& digest) const;

  // The files that other fingerprints had at Open, such as those of a previous model.
  int64_t foreign_bytes() const { return foreign_bytes_; }
  // Deletes such files until at most `max_bytes` remain, from the least recently used fingerprint.
  void TrimForeignFiles(int64_t max_bytes);

 private:
  struct ForeignFile {
    std::filesystem::path path;
    int64_t num_bytes;
    absl::Time directory_time;
    absl::Time modification_time;
  };

  DiskFiles(std::filesystem::path directory, const BlockFileFormat& format)
      : directory_(std::move(directory)), format_(format) {}

  std::filesystem::path GetBlockPath(const BlockDigest& digest) const;
  absl::StatusOr<StoredFile> ReadStoredFile(const std::filesystem::path& path,
                                            std::span<char> buffer) const;
  absl::Status FindForeignFiles();

  std::filesystem::path directory_;
  BlockFileFormat format_;
  std::vector<ForeignFile> foreign_files_;  // The last is deleted first.
  int64_t foreign_bytes_ = 0;
};

}  // namespace caravan
