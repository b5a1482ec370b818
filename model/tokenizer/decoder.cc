#include "model/tokenizer/decoder.h"

#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "base/utf8.h"
#include "model/tokenizer/byte_level.h"

namespace caravan::tokenizer {
namespace {

// Matches a byte-fallback token such as "<0x0A>".
bool IsByteToken(absl::string_view token) {
  return token.size() == 6 && absl::StartsWith(token, "<0x") && token[5] == '>' &&
         absl::ascii_isxdigit(token[3]) && absl::ascii_isxdigit(token[4]);
}

// If consecutive byte-fallback tokens are not valid UTF-8, Hugging Face replaces each with U+FFFD.
std::string DecodeFallbackBytes(std::string bytes) {
  if (IsValidUtf8(bytes)) return bytes;
  std::string replaced;
  for (size_t i = 0; i < bytes.size(); ++i) absl::StrAppend(&replaced, kReplacementCharacter);
  return replaced;
}

}  // namespace

absl::StatusOr<Decoder> Decoder::Parse(const JsonNode& node) {
  if (node.is_null()) return node.MakeError("a tokenizer without a decoder is not supported");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> components, FlattenComponents(node, "decoders"));
  Decoder decoder;
  Stage previous_stage = Stage::kReplace;
  for (int i = 0; i < components.size(); ++i) {
    ASSIGN_OR_RETURN(const Stage stage, decoder.AddComponent(components[i]));
    if (previous_stage != Stage::kReplace && stage <= previous_stage) {
      return components[i].MakeError("%s after %s is not supported",
                                     GetComponentType(components[i]),
                                     GetComponentType(components[i - 1]));
    }
    previous_stage = stage;
  }
  return decoder;
}

absl::StatusOr<Decoder::Stage> Decoder::AddComponent(const JsonNode& component) {
  const absl::string_view type = GetComponentType(component);
  if (type == "Replace") {
    ASSIGN_OR_RETURN(const Replace replace, Replace::Parse(component));
    first_token_replacements_.push_back(replace);
    replacements_.push_back(replace);
    return Stage::kReplace;
  }
  if (type == "Metaspace") {
    ASSIGN_OR_RETURN(const Metaspace metaspace, Metaspace::Parse(component));
    const bool prepends_marker = metaspace.prepend_scheme != Metaspace::PrependScheme::kNever;
    first_token_replacements_.push_back({metaspace.marker, prepends_marker ? "" : " "});
    replacements_.push_back({metaspace.marker, " "});
    return Stage::kReplace;
  }
  if (type == "ByteFallback") {
    RETURN_IF_ERROR(component.CheckKeys({"type"}));
    has_byte_fallback_ = true;
    return Stage::kByteDecode;
  }
  if (type == "ByteLevel") {
    // ByteLevel's options do not affect decoding.
    RETURN_IF_ERROR(CheckByteLevelKeys(component));
    is_byte_level_ = is_fused_ = true;
    return Stage::kByteDecode;
  }
  if (type == "Fuse") {
    RETURN_IF_ERROR(component.CheckKeys({"type"}));
    is_fused_ = true;
    return Stage::kFuse;
  }
  if (type == "Strip") {
    RETURN_IF_ERROR(AddStrip(component));
    return Stage::kStrip;
  }
  return component["type"].MakeUnsupportedError();
}

absl::Status Decoder::AddStrip(const JsonNode& component) {
  RETURN_IF_ERROR(component.CheckKeys({"type", "content", "start", "stop"}));
  if (!is_fused_) return component.MakeError("Strip without Fuse before it is not supported");
  ASSIGN_OR_RETURN(const absl::string_view character, ReadSingleCharacter(component["content"]));
  ASSIGN_OR_RETURN(const int strip_count, component["start"].GetInt(0, 1));
  if (strip_count == 1) stripped_prefix_ = std::string(character);
  // "stop" strips trailing characters, which a stream may already have sent.
  return component["stop"].GetInt(0, 0).status();
}

std::string Decoder::DecodeTokens(std::span<const absl::string_view> tokens) const {
  std::string text;
  std::string fallback_bytes;
  Utf8Sanitizer sanitizer;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const DecodedToken decoded = DecodeToken(tokens[i], i == 0);
    if (decoded.is_fallback_byte) {
      fallback_bytes += decoded.bytes;
    } else {
      text += DecodeFallbackBytes(std::exchange(fallback_bytes, {}));
      sanitizer.Append(decoded.bytes, text);
    }
  }
  text += DecodeFallbackBytes(std::move(fallback_bytes));
  sanitizer.Flush(text);
  if (absl::StartsWith(text, stripped_prefix_)) text.erase(0, stripped_prefix_.size());
  return text;
}

Decoder::DecodedToken Decoder::DecodeToken(absl::string_view token, bool is_first_token) const {
  std::string text(token);
  for (const Replace& replace : is_first_token ? first_token_replacements_ : replacements_) {
    text = replace(text);
  }
  if (has_byte_fallback_ && IsByteToken(text)) {
    return {.bytes = absl::HexStringToBytes(text.substr(3, 2)), .is_fallback_byte = true};
  }
  // An added token may have characters outside the byte-level alphabet; it then decodes to itself.
  if (is_byte_level_) return {.bytes = UnicodeToBytes(text).value_or(text)};
  return {.bytes = std::move(text)};
}

}  // namespace caravan::tokenizer
