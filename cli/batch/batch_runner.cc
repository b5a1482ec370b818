#include "cli/batch/batch_runner.h"

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "base/clock.h"
#include "base/logging.h"
#include "base/progress_bar.h"
#include "base/status.h"
#include "base/timed_wait.h"
#include "cli/flags/flag_names.h"
#include "server/api/openai/error.h"
#include "server/api/openai/json_text.h"
#include "server/api/openai/service.h"
#include "server/engine/engine.h"

namespace caravan {
namespace {

// No line is read while the running requests exceed kMaxRunningRequestBytes, or while the results
// that wait for an earlier line exceed kMaxUnwrittenResultBytes.
constexpr int64_t kMaxRunningRequestBytes = int64_t{1} << 30;
constexpr int64_t kMaxUnwrittenResultBytes = int64_t{128} << 20;

// A repeated custom_id is detected only among this many distinct ids, to bound the memory.
constexpr size_t kMaxTrackedCustomIds = 1 << 19;

constexpr int64_t kUnlimitedBytes = std::numeric_limits<int64_t>::max() / 2;

// A line that has been read, and whose result has not been written.
struct PendingLine {
  int64_t line_number = 0;
  std::string result_id;
  std::string custom_id_json;
  std::string request_id;
  std::unique_ptr<Responder<std::string>> responder;  // Null unless the request is running.
  std::string result_line;                            // Empty until the request ends.
  bool is_error = false;
};

// Formats a line of OpenAI's batch output. `error_json` is "null" for a successful request.
std::string FormatResultLine(const PendingLine& line, int http_status_code, absl::string_view body,
                             absl::string_view error_json) {
  return absl::StrCat(kBatchResultLinePrefix, line.result_id, R"(","custom_id":)",
                      line.custom_id_json, R"(,"line":)", line.line_number,
                      R"(,"response":{"status_code":)", http_status_code, R"(,"request_id":)",
                      QuoteJsonText(line.request_id), R"(,"body":)", body, R"(},"error":)",
                      error_json, "}\n");
}

class BatchRunner {
 public:
  BatchRunner(const LoadedModel& model, const PlainPromptDefaults& defaults, BatchInputFile& input,
              BatchOutputFile& output)
      : defaults_(defaults),
        input_(input),
        output_(output),
        max_running_requests_(2 * model.scheduler_options.max_batch_size),
        engine_(model.scheduler_options, *model.runner, model.tokenizer.get(),
                {.on_output = [this](const RequestOutput& output) { AddUsage(output); }}),
        service_(model, engine_) {}

  absl::Status RunRequests() {
    ProgressBar progress_bar(input_.path().filename(), input_.line_count().value_or(0), "lines");
    while (!is_input_at_end_ || !pending_lines_.empty()) {
      const bool can_start = CanStartRequest();
      if (can_start) RETURN_IF_ERROR(StartNextRequest());
      for (const int64_t index : TakeReadyLineIndices(/*wait=*/!can_start)) {
        RETURN_IF_ERROR(PollRequest(index));
      }
      RETURN_IF_ERROR(WriteFinishedResults());
      progress_bar.Update(output_.result_count());
    }
    return absl::OkStatus();
  }

  void LogThroughput() {
    const double elapsed_seconds = absl::ToDoubleSeconds(GetMonotonicTime() - start_time_);
    const std::scoped_lock lock(mutex_);
    LogWithFields(LogLevel::kInfo,
                  absl::StrFormat("%d prompt tokens (%d cached) and %d output tokens in %.2f s: "
                                  "%.1f output tokens/s",
                                  num_prompt_tokens_, num_cached_tokens_, num_output_tokens_,
                                  elapsed_seconds, num_output_tokens_ / elapsed_seconds),
                  {});
  }

 private:
  bool CanStartRequest() const {
    if (is_input_at_end_) return false;
    return pending_lines_.empty() || (num_running_requests_ < max_running_requests_ &&
                                      memory_budget_.GetUsedBytes() < kMaxRunningRequestBytes &&
                                      num_unwritten_bytes_ < kMaxUnwrittenResultBytes);
  }

  absl::Status StartNextRequest() {
    ASSIGN_OR_RETURN(const std::optional<BatchLine> input_line, input_.ReadLine());
    is_input_at_end_ = !input_line;
    if (is_input_at_end_) return absl::OkStatus();

    BatchRequest request = ParseBatchRequest(*input_line, defaults_);
    const int64_t index = output_.result_count() + std::ssize(pending_lines_);
    PendingLine& line = pending_lines_.emplace_back(
        PendingLine{.line_number = input_line->line_number,
                    .result_id = input_line->result_id,
                    .custom_id_json = std::move(request.custom_id_json),
                    .request_id = input_line->result_id.substr(input_.result_id_prefix().size())});
    WarnOnDuplicateCustomId(line);
    if (!request.body.ok()) return FinishLine(line, request.body);

    CallContext call{.working_memory = memory_budget_.CreateCharge(""),
                     .wake = [this, index] { MarkLineReady(index); },
                     .abort = [this, index](const absl::Status&) { MarkLineReady(index); },
                     .request_id = line.request_id};
    absl::StatusOr<OpenAiResponse> response =
        service_.SubmitGeneration(request.endpoint, *request.body, call);
    line.request_id = call.request_id;
    if (!response.ok()) return FinishLine(line, response.status());
    line.responder = std::move(response->responder);
    ++num_running_requests_;
    return PollRequest(index);
  }

  absl::Status PollRequest(int64_t index) {
    if (index < output_.result_count()) return absl::OkStatus();
    PendingLine& line = pending_lines_[index - output_.result_count()];
    if (line.responder == nullptr) return absl::OkStatus();
    Responder<std::string>::PollResult result = line.responder->Poll();
    if (!result.message && !result.final_status) return absl::OkStatus();
    // A response that has started is complete, so no further poll has to wait.
    std::string body = std::move(result.message).value_or("");
    while (!result.final_status) {
      result = line.responder->Poll();
      if (result.message) body += *result.message;
    }
    line.responder.reset();
    --num_running_requests_;
    if (!result.final_status->ok()) return FinishLine(line, *result.final_status);
    return FinishLine(line, std::move(body));
  }

  absl::Status FinishLine(PendingLine& line, const absl::StatusOr<std::string>& body) {
    line.is_error = !body.ok();
    if (body.ok()) {
      line.result_line = FormatResultLine(line, /*http_status_code=*/200, *body, "null");
    } else {
      // After a device failure the request may be valid, so the next run must repeat the request.
      RETURN_IF_ERROR(engine_.GetStatus());
      const std::string message = ReplaceOptionNames(body.status().message());
      LogLineWarning(line, message);
      const std::string code =
          absl::AsciiStrToLower(absl::StatusCodeToString(body.status().code()));
      line.result_line = FormatResultLine(
          line, GetHttpStatusCode(body.status()), FormatOpenAiError(body.status(), message),
          absl::StrFormat(R"({"code":"%s","message":%s})", code, QuoteJsonText(message)));
    }
    num_unwritten_bytes_ += CountPendingBytes(line);
    return absl::OkStatus();
  }

  static int64_t CountPendingBytes(const PendingLine& line) {
    return sizeof(line) + line.result_line.capacity() + line.result_id.capacity() +
           line.custom_id_json.capacity() + line.request_id.capacity();
  }

  absl::Status WriteFinishedResults() {
    for (; !pending_lines_.empty() && !pending_lines_.front().result_line.empty();
         pending_lines_.pop_front()) {
      const PendingLine& line = pending_lines_.front();
      RETURN_IF_ERROR(output_.AppendResult(line.result_line, line.is_error));
      num_unwritten_bytes_ -= CountPendingBytes(line);
    }
    return absl::OkStatus();
  }

  void WarnOnDuplicateCustomId(const PendingLine& line) {
    const size_t hash = absl::Hash<std::string>()(line.custom_id_json);
    if (const auto entry = line_number_by_id_hash_.find(hash);
        entry != line_number_by_id_hash_.end()) {
      LogLineWarning(line, absl::StrFormat("custom_id %s is also on line %d; both lines are run",
                                           line.custom_id_json, entry->second));
    } else if (line_number_by_id_hash_.size() < kMaxTrackedCustomIds) {
      line_number_by_id_hash_.emplace(hash, line.line_number);
    }
  }

  void LogLineWarning(const PendingLine& line, absl::string_view message) const {
    if (IsLogInteractive()) WriteTerminalText("\r\033[K");  // Erases the progress bar.
    LogWithFields(
        LogLevel::kWarning,
        absl::StrFormat("%s, line %d: %s", input_.path().string(), line.line_number, message), {});
  }

  void AddUsage(const RequestOutput& output) {
    if (!output.final_status) return;
    const std::scoped_lock lock(mutex_);
    num_prompt_tokens_ += output.usage.num_prompt_tokens;
    num_cached_tokens_ += output.usage.num_cached_tokens;
    num_output_tokens_ += output.usage.num_output_tokens;
  }

  void MarkLineReady(int64_t index) {
    const std::scoped_lock lock(mutex_);
    ready_line_indices_.push_back(index);
    line_ready_.notify_one();
  }

  // The wait has a timeout, so that the progress bar's elapsed time advances.
  std::vector<int64_t> TakeReadyLineIndices(bool wait) {
    std::unique_lock lock(mutex_);
    if (wait) {
      WaitUntilDeadline(line_ready_, lock, GetMonotonicTime() + absl::Seconds(1),
                        [this] { return !ready_line_indices_.empty(); });
    }
    return std::exchange(ready_line_indices_, {});
  }

  const PlainPromptDefaults defaults_;
  BatchInputFile& input_;
  BatchOutputFile& output_;
  // Twice the batch size, so that the engine's queue is not empty when a sequence finishes.
  const int max_running_requests_;
  const absl::Time start_time_ = GetMonotonicTime();

  std::mutex mutex_;  // Guards the members through num_output_tokens_.
  std::condition_variable line_ready_;
  std::vector<int64_t> ready_line_indices_;  // Indices into the non-blank lines of the input.
  int64_t num_prompt_tokens_ = 0;
  int64_t num_cached_tokens_ = 0;
  int64_t num_output_tokens_ = 0;

  // memory_budget_ only measures usage. A limit would make a line's result depend on the other
  // lines.
  MemoryBudget memory_budget_{kUnlimitedBytes, kUnlimitedBytes};
  Engine engine_;
  const OpenAiService service_;

  std::deque<PendingLine> pending_lines_;  // The first has the index output_.result_count().
  int num_running_requests_ = 0;
  int64_t num_unwritten_bytes_ = 0;
  bool is_input_at_end_ = false;
  absl::flat_hash_map<size_t, int64_t> line_number_by_id_hash_;
};

}  // namespace

absl::Status RunBatchRequests(const LoadedModel& model, const PlainPromptDefaults& defaults,
                              BatchInputFile& input, BatchOutputFile& output) {
  BatchRunner runner(model, defaults, input, output);
  RETURN_IF_ERROR(runner.RunRequests());
  runner.LogThroughput();
  return absl::OkStatus();
}

}  // namespace caravan
