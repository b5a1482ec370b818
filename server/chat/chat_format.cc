#include "server/chat/chat_format.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace caravan {

ToolCallFormat DetectToolCallFormat(absl::string_view template_source) {
  const auto contains = [&](absl::string_view text) {
    return absl::StrContains(template_source, text);
  };
  if (contains(kMistralCallMarker)) {
    if (contains(kMistralIdMarker)) return ToolCallFormat::kMistralCallId;
    return contains(kMistralArgumentsMarker) ? ToolCallFormat::kMistralArgs
                                             : ToolCallFormat::kMistralArray;
  }
  if (contains(kGraniteCallMarker)) return ToolCallFormat::kGranite;
  if (contains(kHermesCallMarker)) {
    // Some models put XML instead of JSON between the same markers.
    const bool has_xml_arguments =
        contains("<parameter") || contains("<arg_key>") || contains("<invoke");
    return has_xml_arguments ? ToolCallFormat::kNone : ToolCallFormat::kHermes;
  }
  if (contains(kLlamaPythonMarker) || contains("ipython")) return ToolCallFormat::kLlama3;
  return ToolCallFormat::kNone;
}

const ReasoningFormat* DetectReasoningFormat(absl::string_view template_source) {
  static constexpr ReasoningFormat kFormats[] = {{"<think>", "</think>", "\n\n"},
                                                 {"[THINK]", "[/THINK]", ""}};
  for (const ReasoningFormat& format : kFormats) {
    if (absl::StrContains(template_source, format.start_marker) ||
        absl::StrContains(template_source, format.end_marker)) {
      return &format;
    }
  }
  return nullptr;
}

ToolCallMarkers GetToolCallMarkers(ToolCallFormat format) {
  static constexpr absl::string_view kHermesMarkers[] = {kHermesCallMarker};
  static constexpr absl::string_view kLlamaMarkers[] = {kLlamaPythonMarker, kLlamaFunctionMarker};
  static constexpr absl::string_view kMistralMarkers[] = {kMistralCallMarker};
  static constexpr absl::string_view kGraniteMarkers[] = {kGraniteCallMarker, kHermesCallMarker};
  if (IsMistralFormat(format)) return {kMistralMarkers};
  switch (format) {
    case ToolCallFormat::kHermes:
      return {kHermesMarkers, kHermesCallEndMarker};
    case ToolCallFormat::kLlama3:
      return {kLlamaMarkers, kLlamaFunctionEndMarker};
    case ToolCallFormat::kGranite:
      return {kGraniteMarkers, kHermesCallEndMarker};
    default:
      return {};
  }
}

bool IsMistralFormat(ToolCallFormat format) {
  return format == ToolCallFormat::kMistralArray || format == ToolCallFormat::kMistralArgs ||
         format == ToolCallFormat::kMistralCallId;
}

bool IsMistralCallId(absl::string_view id) {
  return id.size() == kMistralCallIdLength && std::ranges::all_of(id, absl::ascii_isalnum);
}

bool IsToolNameCharacter(char character) {
  return absl::ascii_isalnum(character) || absl::StrContains("_-.:/", character);
}

bool IsValidToolName(absl::string_view name) {
  return !name.empty() && name.size() <= kMaxToolNameLength &&
         std::ranges::all_of(name, IsToolNameCharacter);
}

}  // namespace caravan
