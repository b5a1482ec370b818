#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"

namespace caravan {

// Writes `text` to standard output and flushes it. Also fails if an earlier write failed.
absl::Status PrintText(absl::string_view text);

// Like EscapeControlCharacters, but preserves newlines and tabs.
std::string EscapeTerminalText(absl::string_view text);

// Writes `text` to standard error, dimmed if that is a terminal and NO_COLOR is not set.
void WriteSecondaryText(absl::string_view text);

// Returns `message` as one line of JSON, with the field names of the .proto file.
absl::StatusOr<std::string> FormatJsonLine(const google::protobuf::Message& message);

// Prints `message` with FormatJsonLine.
absl::Status PrintJsonLine(const google::protobuf::Message& message);

}  // namespace caravan
