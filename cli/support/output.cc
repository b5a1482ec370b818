#include "cli/support/output.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "base/status.h"
#include "base/text.h"
#include "google/protobuf/util/json_util.h"

namespace caravan {

absl::Status PrintText(absl::string_view text) {
  if (std::cout << text << std::flush) return absl::OkStatus();
  return absl::AbortedError("cannot write to standard output");
}

std::string EscapeTerminalText(absl::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const size_t length = std::min(text.find_first_of("\n\t"), text.size());
    absl::StrAppend(&escaped, EscapeControlCharacters(text.substr(0, length)),
                    text.substr(length, 1));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return escaped;
}

void WriteSecondaryText(absl::string_view text) {
  const bool is_dimmed = isatty(STDERR_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr;
  std::cerr << (is_dimmed ? absl::StrCat("\033[2m", text, "\033[0m") : std::string(text));
}

absl::StatusOr<std::string> FormatJsonLine(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = true;
  std::string line;
  const auto status = google::protobuf::util::MessageToJsonString(message, &line, options);
  if (!status.ok()) return absl::InternalError(status.ToString());
  return line + '\n';
}

absl::Status PrintJsonLine(const google::protobuf::Message& message) {
  ASSIGN_OR_RETURN(const std::string line, FormatJsonLine(message));
  return PrintText(line);
}

}  // namespace caravan
