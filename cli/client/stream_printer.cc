#include "cli/client/stream_printer.h"

#include <iostream>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "cli/support/output.h"

namespace caravan {

void OutputTextPrinter::PrintResponse(const v1::GenerateResponse& response) {
  for (const v1::Output& output : response.outputs()) {
    BufferedOutput& buffered_output = buffered_outputs_[output.index()];
    buffered_output.reasoning += output.reasoning();
    buffered_output.text += output.text();
    for (const v1::ToolCall& call : output.tool_calls()) {
      tool_call_lines_[output.index()] += FormatJsonLine(call).value_or("");
    }
    buffered_output.is_finished = output.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
  }
  while (buffered_outputs_.contains(current_index_)) {
    const BufferedOutput output = buffered_outputs_.extract(current_index_).mapped();
    if (!current_output_started_ && num_outputs_ > 1) {
      WriteText(absl::StrFormat("--- output %d of %d ---\n", current_index_ + 1, num_outputs_));
    }
    WriteReasoning(output.reasoning);
    WriteText(output.text);
    current_output_started_ = !output.is_finished;
    if (!output.is_finished) break;
    TerminateLine();
    WriteText(tool_call_lines_[current_index_]);
    ++current_index_;
  }
  std::cout.flush();
}

void OutputTextPrinter::TerminateLine() {
  EndReasoning();
  if (!at_line_start_) WriteText("\n");
  std::cout.flush();
}

void OutputTextPrinter::WriteReasoning(absl::string_view reasoning) {
  if (reasoning.empty()) return;
  if (!is_in_reasoning_) {
    std::cout.flush();  // Both streams may be the same terminal.
    WriteSecondaryText("[Reasoning]\n");
    is_in_reasoning_ = true;
  }
  WriteSecondaryText(EscapeTerminalText(reasoning));
}

void OutputTextPrinter::EndReasoning() {
  if (std::exchange(is_in_reasoning_, false)) WriteSecondaryText("\n[End of reasoning]\n");
}

void OutputTextPrinter::WriteText(absl::string_view text) {
  if (text.empty()) return;
  EndReasoning();
  std::cout << (escape_text_ ? EscapeTerminalText(text) : std::string(text));
  at_line_start_ = text.back() == '\n';
}

void StreamSummary::AddResponse(const v1::GenerateResponse& response) {
  request_id_ = response.request_id();
  usage_ = response.usage();
  for (const v1::Output& output : response.outputs()) {
    if (output.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) continue;
    ++finish_reason_counts_[absl::AsciiStrToLower(
        absl::StripPrefix(v1::FinishReason_Name(output.finish_reason()), "FINISH_REASON_"))];
  }
}

std::string StreamSummary::FormatLine() const {
  const double elapsed_seconds = ToSeconds(SteadyClock::now() - start_time_);
  std::vector<std::string> reasons;
  reasons.reserve(finish_reason_counts_.size());
  for (const auto& [reason, count] : finish_reason_counts_) {
    reasons.push_back(finish_reason_counts_.size() > 1 ? absl::StrCat(count, " ", reason) : reason);
  }
  return absl::StrFormat(
      "%d prompt tokens (%d cached), %d output tokens in %.2f s (%.1f tokens/s), finish: %s, "
      "request_id: %s\n",
      usage_.prompt_tokens(), usage_.cached_tokens(), usage_.output_tokens(), elapsed_seconds,
      usage_.output_tokens() / elapsed_seconds, absl::StrJoin(reasons, ", "),
      EscapeControlCharacters(request_id_));
}

}  // namespace caravan
