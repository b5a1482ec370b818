#pragma once

#include "absl/strings/string_view.h"
#include "server/chat/chat_format.h"

namespace caravan {

// The form in which a format's templates write a list of calls:
//
//   LIST = list_marker list_prefix CALL (call_separator CALL)* list_suffix
//   CALL = call_marker name_prefix NAME name_suffix arguments_marker ARGUMENTS call_suffix
//          call_end_marker
//
// A marker may be a special token.
struct ToolCallSyntax {
  absl::string_view list_marker;
  absl::string_view list_prefix;
  absl::string_view call_marker;
  absl::string_view name_prefix;
  absl::string_view name_suffix;
  absl::string_view arguments_marker;
  absl::string_view call_suffix;
  absl::string_view call_end_marker;
  absl::string_view call_separator;
  absl::string_view list_suffix;
};

// Requires a format other than kNone.
inline ToolCallSyntax GetToolCallSyntax(ToolCallFormat format) {
  switch (format) {
    case ToolCallFormat::kLlama3:
      return {.name_prefix = R"({"name": ")",
              .name_suffix = R"(", "parameters": )",
              .call_suffix = "}",
              .call_separator = "; "};
    case ToolCallFormat::kMistralArgs:
    case ToolCallFormat::kMistralCallId:
      return {.call_marker = kMistralCallMarker, .arguments_marker = kMistralArgumentsMarker};
    case ToolCallFormat::kMistralArray:
    case ToolCallFormat::kGranite:
      return {.list_marker = GetToolCallMarkers(format).start_markers.front(),
              .list_prefix = "[",
              .name_prefix = R"({"name": ")",
              .name_suffix = R"(", "arguments": )",
              .call_suffix = "}",
              .call_separator = ", ",
              .list_suffix = "]"};
    default:
      return {.call_marker = kHermesCallMarker,
              .name_prefix = "\n{\"name\": \"",
              .name_suffix = R"(", "arguments": )",
              .call_suffix = "}\n",
              .call_end_marker = kHermesCallEndMarker,
              .call_separator = "\n"};
  }
}

}  // namespace caravan
