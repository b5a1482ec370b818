#include "cli/batch/line_reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/utf8.h"

namespace caravan {

absl::StatusOr<LineReader> LineReader::Open(const std::filesystem::path& path,
                                            size_t max_line_bytes) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDONLY));
  return LineReader(std::move(file), max_line_bytes);
}

LineReader::LineReader(File file, size_t max_line_bytes)
    : file_(std::move(file)), max_line_bytes_(max_line_bytes), buffer_(1 << 16) {}

absl::StatusOr<std::optional<FileLine>> LineReader::ReadNonBlankLine() {
  while (!is_at_end_) {
    ASSIGN_OR_RETURN(FileLine line, ReadLine());
    // In concatenated files, any line can start with a byte-order mark.
    if (line.text.starts_with(std::string(kUtf8ByteOrderMark))) {
      line.text.erase(0, kUtf8ByteOrderMark.size());
    }
    absl::StripTrailingAsciiWhitespace(&line.text);
    if (!line.text.empty() || line.is_truncated) return line;
  }
  return std::nullopt;
}

absl::StatusOr<absl::string_view> LineReader::PeekBytes() {
  if (!unread_bytes_.empty() || is_at_end_) return unread_bytes_;
  const ssize_t num_bytes =
      TEMP_FAILURE_RETRY(read(file_.descriptor(), buffer_.data(), buffer_.size()));
  if (num_bytes < 0) return absl::ErrnoToStatus(errno, "cannot read " + path().string());
  is_at_end_ = num_bytes == 0;
  num_read_bytes_ += num_bytes;
  unread_bytes_ = absl::string_view(buffer_.data(), num_bytes);
  return unread_bytes_;
}

absl::StatusOr<FileLine> LineReader::ReadLine() {
  ASSIGN_OR_RETURN(absl::string_view bytes, PeekBytes());
  if (is_after_carriage_return_ && !bytes.empty() && bytes.front() == '\n') {
    unread_bytes_.remove_prefix(1);
  }
  FileLine line{.line_number = ++num_read_lines_,
                .start_offset = num_read_bytes_ - std::ssize(unread_bytes_)};
  while (!line.has_line_ending && !is_at_end_) {
    ASSIGN_OR_RETURN(bytes, PeekBytes());
    const size_t length =
        std::ranges::find_if(bytes, [](char byte) { return byte == '\n' || byte == '\r'; }) -
        bytes.begin();
    const size_t num_stored_bytes = std::min(length, max_line_bytes_ - line.text.size());
    line.text.append(bytes.data(), num_stored_bytes);
    line.is_truncated |= num_stored_bytes < length;
    line.has_line_ending = length < bytes.size();
    is_after_carriage_return_ = line.has_line_ending && bytes[length] == '\r';
    unread_bytes_.remove_prefix(std::min(length + 1, bytes.size()));
  }
  return line;
}

}  // namespace caravan
