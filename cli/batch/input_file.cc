#include "cli/batch/input_file.h"

#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "base/sha256.h"
#include "base/status.h"
#include "server/limits.h"

namespace caravan {
namespace {

constexpr int kSettingsDigestLength = 12;
constexpr int kLineDigestLength = 24;

// Rejects a file in which every line would fail for the same reason.
absl::Status CheckFileFormat(const std::string& path, const std::string& first_line) {
  if (first_line.starts_with("\xFF\xFE") || first_line.starts_with("\xFE\xFF") ||
      absl::StrContains(first_line.substr(0, 2), '\0')) {
    return InvalidArgument("%s is UTF-16 or UTF-32; save it as UTF-8", path);
  }
  if (first_line.starts_with("\x1F\x8B")) {
    return InvalidArgument("%s is compressed with gzip; use --input <(zcat FILE)", path);
  }
  if (first_line == "[" || first_line == "{") {
    return InvalidArgument(
        "%s is indented JSON, but each request must be on one line; convert it with `jq -c '%s'`",
        path, first_line == "[" ? ".[]" : ".");
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> CountNonBlankLines(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(LineReader reader, LineReader::Open(path, kMaxMessageBytes));
  for (int64_t line_count = 0;; ++line_count) {
    ASSIGN_OR_RETURN(const std::optional<FileLine> line, reader.ReadNonBlankLine());
    if (!line) return line_count;
  }
}

}  // namespace

absl::StatusOr<BatchInputFile> BatchInputFile::Open(const std::filesystem::path& path,
                                                    absl::string_view settings) {
  ASSIGN_OR_RETURN(LineReader reader, LineReader::Open(path, kMaxMessageBytes));
  ASSIGN_OR_RETURN(std::optional<FileLine> first_line, reader.ReadNonBlankLine());
  if (!first_line) return InvalidArgument("%s has no requests", path.string());
  RETURN_IF_ERROR(CheckFileFormat(path.string(), first_line->text));
  std::optional<int64_t> line_count;
  if (std::error_code error; std::filesystem::is_regular_file(path, error)) {
    ASSIGN_OR_RETURN(line_count, CountNonBlankLines(path));
  }
  return BatchInputFile(std::move(reader), *std::move(first_line), line_count, settings);
}

BatchInputFile::BatchInputFile(LineReader reader, FileLine first_line,
                               std::optional<int64_t> line_count, absl::string_view settings)
    : reader_(std::move(reader)),
      first_line_(std::move(first_line)),
      line_count_(line_count),
      result_id_prefix_(absl::StrCat(
          kBatchResultIdPrefix, ComputeSha256Hex(settings).substr(0, kSettingsDigestLength), "_")) {
}

absl::StatusOr<std::optional<BatchLine>> BatchInputFile::ReadLine() {
  std::optional<FileLine> line = std::exchange(first_line_, std::nullopt);
  if (!line) {
    ASSIGN_OR_RETURN(line, reader_.ReadNonBlankLine());
  }
  if (!line) return std::nullopt;
  const std::string digest = ComputeSha256Hex(absl::StrCat(next_line_index_++, " ", line->text));
  return BatchLine{*std::move(line), result_id_prefix_ + digest.substr(0, kLineDigestLength)};
}

}  // namespace caravan
