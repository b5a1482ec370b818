#include "cli/batch/output_file.h"

#include <fcntl.h>

#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "base/json.h"
#include "base/status.h"

namespace caravan {
namespace {

constexpr size_t kMaxResultLineBytes = 1 << 30;

// True if an interrupted write of a result may have left `text`. After a power failure, the
// unwritten end of a file can consist of zero bytes.
bool IsResultLinePrefix(absl::string_view text, const BatchInputFile& input) {
  text = text.substr(0, text.find('\0'));
  const std::string expected_prefix = kBatchResultLinePrefix + input.result_id_prefix();
  return absl::StartsWith(text, expected_prefix) || absl::StartsWith(expected_prefix, text);
}

// Checks that `result` belongs to the next line of `input`, and consumes that line.
absl::Status CheckResultId(const Json& result, BatchInputFile& input) {
  const auto* id = GetMemberOrNull(result, "id").get_ptr<const std::string*>();
  if (id == nullptr || !id->starts_with(kBatchResultIdPrefix) || !result.contains("line")) {
    return absl::FailedPreconditionError("is not a result of `caravan batch`");
  }
  if (!id->starts_with(input.result_id_prefix())) {
    return absl::FailedPreconditionError(
        "was generated with another value of --model, --revision, --lora, --weight-dtype, "
        "--kv-cache-dtype, --max-attention-window, --chat-template, --max-tokens or --temperature");
  }
  ASSIGN_OR_RETURN(const std::optional<BatchLine> input_line, input.ReadLine());
  if (!input_line) {
    return absl::FailedPreconditionError(
        absl::StrCat("is the result of a different input: ", input.path().string(), " is shorter"));
  }
  if (*id == input_line->result_id) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("is the result of a different input than line %d of %s",
                      input_line->line_number, input.path().string()));
}

}  // namespace

absl::StatusOr<BatchOutputFile> BatchOutputFile::OpenAndResume(const std::filesystem::path& path,
                                                               BatchInputFile& input) {
  if (std::error_code error; std::filesystem::equivalent(path, input.path(), error)) {
    return InvalidArgument("--input and --output are the same file, %s", path.string());
  }
  ASSIGN_OR_RETURN(File file, File::Open(path, O_WRONLY | O_CREAT | O_APPEND));
  BatchOutputFile output(std::move(file));
  if (absl::IsInvalidArgument(output.file_.GetSizeBytes().status())) return output;
  ASSIGN_OR_RETURN(const bool is_locked, output.file_.TryLock());
  if (!is_locked) {
    return absl::FailedPreconditionError(
        absl::StrCat("another process is writing to ", path.string()));
  }
  RETURN_IF_ERROR(output.ResumeResults(input));
  ASSIGN_OR_RETURN(output.size_bytes_, output.file_.GetSizeBytes());
  return output;
}

BatchOutputFile::BatchOutputFile(File file) : file_(std::move(file)) {}

absl::Status BatchOutputFile::ResumeResults(BatchInputFile& input) {
  ASSIGN_OR_RETURN(LineReader reader, LineReader::Open(path(), kMaxResultLineBytes));
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<FileLine> line, reader.ReadNonBlankLine());
    if (!line) return absl::OkStatus();
    // The parser would stop at a zero byte, and ignore the rest of the line.
    const Json result =
        absl::StrContains(line->text, '\0') ? Json() : ParseJson(line->text).value_or(Json());
    // A file without any complete result may belong to another program.
    if (!line->has_line_ending && result.is_null() &&
        (result_count_ > 0 || (line->text[0] == '{' && IsResultLinePrefix(line->text, input)))) {
      return file_.Truncate(line->start_offset);
    }
    const absl::Status status = CheckResultId(result, input);
    if (absl::IsFailedPrecondition(status)) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "cannot resume: line %d of %s %s. The file is unchanged. Choose another --output, or "
          "delete %s",
          line->line_number, path().string(), status.message(),
          result_count_ == 0 ? "the file" : "that line and every later line"));
    }
    RETURN_IF_ERROR(status);
    ++result_count_;
    error_count_ += GetMemberOrNull(result, "error").is_null() ? 0 : 1;
    if (!line->has_line_ending) return file_.Write("\n");
  }
}

absl::Status BatchOutputFile::AppendResult(absl::string_view line, bool is_error) {
  if (absl::Status status = file_.Write(line); !status.ok()) {
    // If Truncate fails too, the next run removes the incomplete line.
    if (size_bytes_) file_.Truncate(*size_bytes_).IgnoreError();
    return status;
  }
  if (size_bytes_) *size_bytes_ += std::ssize(line);
  ++result_count_;
  error_count_ += is_error ? 1 : 0;
  return absl::OkStatus();
}

absl::Status BatchOutputFile::Sync() { return size_bytes_ ? file_.Sync() : absl::OkStatus(); }

}  // namespace caravan
