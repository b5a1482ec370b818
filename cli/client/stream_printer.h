#pragma once

#include <map>
#include <string>

#include "absl/strings/string_view.h"
#include "caravan/v1/inference.pb.h"
#include "cli/support/time_util.h"

namespace caravan {

// Prints a request's outputs in index order, although their deltas arrive interleaved. The
// unfinished output with the lowest index streams to standard output; later ones are buffered.
// Reasoning goes to standard error, and each tool call is a JSON line after its output's text.
class OutputTextPrinter {
 public:
  // With `escape_text`, standard output gets no control characters except newlines and tabs.
  OutputTextPrinter(int num_outputs, bool escape_text)
      : num_outputs_(num_outputs), escape_text_(escape_text) {}

  void PrintResponse(const v1::GenerateResponse& response);

  // Writes a newline unless the text printed so far ends with one.
  void TerminateLine();

 private:
  struct BufferedOutput {
    std::string reasoning;
    std::string text;
    bool is_finished = false;
  };

  void WriteReasoning(absl::string_view reasoning);
  void EndReasoning();
  void WriteText(absl::string_view text);

  const int num_outputs_;
  const bool escape_text_;
  std::map<int, BufferedOutput> buffered_outputs_;  // By output index.
  int current_index_ = 0;
  bool current_output_started_ = false;
  bool at_line_start_ = true;
  bool is_in_reasoning_ = false;
  std::map<int, std::string> tool_call_lines_;  // By output index.
};

// Accumulates the request id, usage and finish reasons of a stream. Elapsed time starts at
// construction.
class StreamSummary {
 public:
  void AddResponse(const v1::GenerateResponse& response);

  // Returns one line, including its newline.
  std::string FormatLine() const;

 private:
  const SteadyClock::time_point start_time_ = SteadyClock::now();
  std::string request_id_;
  v1::Usage usage_;
  std::map<std::string, int> finish_reason_counts_;
};

}  // namespace caravan
