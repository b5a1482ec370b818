#pragma once

// How a model writes its reasoning and its tool calls. docs/chat.md has an example of each format.

#include <cstdint>
#include <span>

#include "absl/strings/string_view.h"

namespace caravan {

enum class ToolCallFormat : uint8_t {
  kNone,
  kHermes,
  kLlama3,
  kMistralArray,   // [TOOL_CALLS] and a JSON array.
  kMistralArgs,    // [TOOL_CALLS]NAME[ARGS]{...} for each call.
  kMistralCallId,  // Like kMistralArgs, with [CALL_ID]ID before [ARGS].
  kGranite,
};

inline constexpr absl::string_view kHermesCallMarker = "<tool_call>";
inline constexpr absl::string_view kHermesCallEndMarker = "</tool_call>";
inline constexpr absl::string_view kLlamaPythonMarker = "<|python_tag|>";
inline constexpr absl::string_view kLlamaFunctionMarker = "<function=";
inline constexpr absl::string_view kLlamaFunctionEndMarker = "</function>";
inline constexpr absl::string_view kMistralCallMarker = "[TOOL_CALLS]";
inline constexpr absl::string_view kMistralIdMarker = "[CALL_ID]";
inline constexpr absl::string_view kMistralArgumentsMarker = "[ARGS]";
inline constexpr absl::string_view kGraniteCallMarker = "<|tool_call|>";

// Mistral's templates reject an id unless it has this many letters and digits.
inline constexpr int kMistralCallIdLength = 9;
inline constexpr int kMaxToolNameLength = 128;

struct ToolCallMarkers {
  std::span<const absl::string_view> start_markers;
  absl::string_view end_marker;  // May be empty.
};

struct ReasoningFormat {
  absl::string_view start_marker;
  absl::string_view end_marker;
  absl::string_view separator;  // The line feeds between the end marker and the content.
};

ToolCallFormat DetectToolCallFormat(absl::string_view template_source);

// Returns null for the template of a model that does not reason.
const ReasoningFormat* DetectReasoningFormat(absl::string_view template_source);

ToolCallMarkers GetToolCallMarkers(ToolCallFormat format);

bool IsMistralFormat(ToolCallFormat format);
bool IsMistralCallId(absl::string_view id);

// A valid name needs no escaping in any format.
bool IsToolNameCharacter(char character);
bool IsValidToolName(absl::string_view name);

}  // namespace caravan
