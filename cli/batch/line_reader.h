#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/files.h"

namespace caravan {

struct FileLine {
  int64_t line_number = 0;   // 1-based; blank lines are counted.
  int64_t start_offset = 0;  // In bytes.
  std::string text;          // Without a leading byte-order mark or trailing whitespace.
  bool has_line_ending = false;
  bool is_truncated = false;  // The line exceeds max_line_bytes, and `text` is its prefix.
};

// The streaming counterpart of SplitNonBlankLines: reads a file or a pipe with LF, CRLF or CR line
// endings, and stores at most `max_line_bytes` of one line.
class LineReader {
 public:
  static absl::StatusOr<LineReader> Open(const std::filesystem::path& path, size_t max_line_bytes);

  // Returns nullopt at end of file.
  absl::StatusOr<std::optional<FileLine>> ReadNonBlankLine();

  const std::filesystem::path& path() const { return file_.path(); }

 private:
  LineReader(File file, size_t max_line_bytes);

  // Refills an empty buffer. The result is empty only at end of file.
  absl::StatusOr<absl::string_view> PeekBytes();
  absl::StatusOr<FileLine> ReadLine();

  File file_;
  const size_t max_line_bytes_;
  std::vector<char> buffer_;
  absl::string_view unread_bytes_;  // A suffix of the bytes in `buffer_`.
  int64_t num_read_bytes_ = 0;
  int64_t num_read_lines_ = 0;
  bool is_after_carriage_return_ = false;
  bool is_at_end_ = false;
};

}  // namespace caravan
