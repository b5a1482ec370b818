#include "server/engine/request_log.h"

#include <array>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "base/clock.h"
#include "base/logging.h"

namespace caravan {
namespace {

std::string GetOutcomeName(absl::StatusCode code) {
  return absl::AsciiStrToLower(absl::StatusCodeToString(code));
}

absl::string_view GetWaitReasonLabel(std::optional<WaitReason> reason) {
  constexpr std::array<absl::string_view, kNumWaitReasons> kLabels = {
      "batch_full",    "token_budget",     "blocks_reserved",
      "blocks_in_use", "prefix_computing", "blocks_loading"};
  return reason ? kLabels[std::to_underlying(*reason)] : "none";
}

// Counts one rejection line of `tenant`, and returns whether the line is within the rate limit.
bool AdmitRejectionLine(const std::string& tenant) {
  static std::mutex mutex;
  static absl::Time window_end = absl::InfinitePast();
  static auto& line_counts = *new absl::flat_hash_map<std::string, int>();
  const std::scoped_lock lock(mutex);
  if (const absl::Time now = GetMonotonicTime(); now >= window_end) {
    line_counts.clear();
    window_end = now + absl::Seconds(1);
  }
  return ++line_counts[tenant] <= RequestLogEntry::kMaxRejectionsPerTenantPerSecond;
}

void AppendOutputFields(const RequestOutput& output, std::vector<LogField>& fields) {
  const RequestTiming& timing = output.timing;
  const auto get_elapsed_seconds = [&](absl::Time time) {
    return absl::ToDoubleSeconds(time - timing.arrival_time);
  };
  fields.push_back({"prompt_tokens", int64_t{output.usage.num_prompt_tokens}});
  fields.push_back({"cached_tokens", int64_t{output.usage.num_cached_tokens}});
  fields.push_back({"output_tokens", int64_t{output.usage.num_output_tokens}});
  fields.push_back({"queue_seconds",
                    get_elapsed_seconds(timing.first_scheduled_time.value_or(output.end_time))});
  fields.push_back({"wait_reason", std::string(GetWaitReasonLabel(output.wait_reason))});
  if (timing.first_token_time) {
    fields.push_back({"first_token_seconds", get_elapsed_seconds(*timing.first_token_time)});
  }
  fields.push_back({"total_seconds", get_elapsed_seconds(output.end_time)});
  fields.push_back({"pauses", int64_t{output.num_pauses}});
}

}  // namespace

RequestLogEntry::~RequestLogEntry() {
  if (!IsLogLevelEnabled(LogLevel::kInfo)) return;
  if (!final_output_ && !AdmitRejectionLine(tenant_.id)) return;
  std::vector<LogField> fields = {
      {"request_id", request_id_},
      {"tenant", tenant_.name},
      {"method", method_},
      {"outcome", call_outcome_.empty() ? engine_outcome_ : call_outcome_}};
  if (final_output_) AppendOutputFields(*final_output_, fields);
  LogWithFields(LogLevel::kInfo, final_output_ ? "Request finished" : "Request rejected", fields);
}

void RequestLogEntry::SetRequestId(std::string request_id) {
  const std::scoped_lock lock(mutex_);
  request_id_ = std::move(request_id);
}

void RequestLogEntry::RecordFinalOutput(const RequestOutput& output) {
  const std::scoped_lock lock(mutex_);
  if (!final_output_) final_output_ = {.timing = output.timing, .wait_reason = output.wait_reason};
  Usage& usage = final_output_->usage;
  usage.num_prompt_tokens += output.usage.num_prompt_tokens;
  usage.num_cached_tokens += output.usage.num_cached_tokens;
  usage.num_output_tokens += output.usage.num_output_tokens;
  final_output_->num_pauses += output.num_pauses;
  final_output_->end_time = output.end_time;
  if (output.final_status->ok()) {
    const bool is_length =
        output.tokens.empty() || output.tokens.back().finish_reason == FinishReason::kLength;
    engine_outcome_ = is_length ? "length" : "stop";
  } else {
    engine_outcome_ = GetOutcomeName(output.final_status->code());
  }
}

void RequestLogEntry::RecordFailure(absl::StatusCode code) { SetCallOutcome(GetOutcomeName(code)); }

void RequestLogEntry::RecordStall() { SetCallOutcome("stalled"); }

void RequestLogEntry::SetCallOutcome(std::string outcome) {
  const std::scoped_lock lock(mutex_);
  if (call_outcome_.empty()) call_outcome_ = std::move(outcome);
}

}  // namespace caravan
