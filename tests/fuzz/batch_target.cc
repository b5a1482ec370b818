// The input and output files of `caravan batch`.

#include <sys/mman.h>

#include <string>
#include <vector>

#include "base/json.h"
#include "base/status.h"
#include "cli/batch/output_file.h"
#include "cli/batch/request_line.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

constexpr char kFixedBatchInput[] = "\"a\"\n\"b\"\n";

void FuzzBatchInput(absl::string_view contents) {
  absl::StatusOr<BatchInputFile> input = BatchInputFile::Open(WriteMemoryFile(contents), "");
  if (!input.ok()) return;
  int64_t line_count = 0;
  while (const std::optional<BatchLine> line = input->ReadLine().value()) {
    ++line_count;
    const BatchRequest request = ParseBatchRequest(*line, {.max_tokens = 1});
    CheckOrAbort(ParseJson(request.custom_id_json).ok());
    CheckOrAbort(!request.body.ok() || ParseJson(*request.body).value().is_object());
  }
  CheckOrAbort(input->line_count() == line_count);
}

BatchInputFile OpenFixedBatchInput() {
  static const std::string path = absl::StrCat("/proc/self/fd/", memfd_create("batch", 0));
  CheckOrAbort(WriteFile(path, kFixedBatchInput).ok());
  return BatchInputFile::Open(path, "").value();
}

// A rejected output is unchanged. An accepted one keeps a prefix of its bytes, and is accepted
// again with the same result count.
void FuzzBatchOutput(absl::string_view contents) {
  const std::filesystem::path path = WriteMemoryFile(contents);
  const auto count_results = [&] -> absl::StatusOr<int64_t> {
    BatchInputFile input = OpenFixedBatchInput();
    ASSIGN_OR_RETURN(const BatchOutputFile output, BatchOutputFile::OpenAndResume(path, input));
    return output.result_count();
  };
  const absl::StatusOr<int64_t> result_count = count_results();
  if (!result_count.ok()) {
    CheckOrAbort(std::filesystem::file_size(path) == contents.size());
    return;
  }
  CheckOrAbort(absl::StrCat(contents, "\n").starts_with(ReadFile(path).value()));
  CheckOrAbort(count_results() == result_count);
}

void FuzzBatchFiles(absl::string_view contents) {
  FuzzBatchInput(contents);
  FuzzBatchOutput(contents);
}

std::vector<std::string> MakeBatchSeeds() {
  const std::string result_id = OpenFixedBatchInput().ReadLine().value()->result_id;
  return {kFixedBatchInput,
          R"({"custom_id":"a","method":"POST","url":"/v1/completions","body":{"stream":false}})",
          "\uFEFF{\"messages\":[],\"seed\":1}\r\n\r\n{\"prompt_token_ids\":[1],\"custom_id\":2}",
          absl::StrCat(kBatchResultLinePrefix, result_id, "\",\"line\":1,\"error\":null}\n{\"id")};
}

}  // namespace

FuzzTarget MakeBatchTarget() { return {FuzzBatchFiles, MakeBatchSeeds}; }

}  // namespace caravan
