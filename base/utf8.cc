#include "base/utf8.h"

#include <cstring>

#include "base/status.h"

namespace caravan {
namespace {

bool IsContinuationByte(uint8_t byte) { return (byte & 0xc0) == 0x80; }

bool IsLeadByte(uint8_t byte) { return byte < 0x80 || (byte >= 0xc2 && byte <= 0xf4); }

// `prefix` is an incomplete character. The restricted ranges of the second byte exclude overlong
// encodings, surrogates and code points above U+10FFFF.
bool IsValidContinuation(absl::string_view prefix, uint8_t byte) {
  if (!IsContinuationByte(byte)) return false;
  if (prefix == "\xe0") return byte >= 0xa0;
  if (prefix == "\xed") return byte < 0xa0;
  if (prefix == "\xf0") return byte >= 0x90;
  if (prefix == "\xf4") return byte < 0x90;
  return true;
}

}  // namespace

size_t CountValidUtf8Bytes(absl::string_view bytes) {
  constexpr uint64_t kNonAsciiMask = 0x8080808080808080;
  size_t offset = 0;
  while (offset < bytes.size() && IsLeadByte(bytes[offset])) {
    if (uint64_t chunk; offset + sizeof(chunk) <= bytes.size()) {
      std::memcpy(&chunk, &bytes[offset], sizeof(chunk));
      if ((chunk & kNonAsciiMask) == 0) {
        offset += sizeof(chunk);
        continue;
      }
    }
    const size_t end = offset + GetUtf8CharacterLength(bytes[offset]);
    if (end > bytes.size()) break;
    for (size_t i = offset + 1; i < end; ++i) {
      if (!IsValidContinuation(bytes.substr(offset, i - offset), bytes[i])) return offset;
    }
    offset = end;
  }
  return offset;
}

absl::Status CheckUtf8(absl::string_view name, absl::string_view text) {
  const size_t offset = CountValidUtf8Bytes(text);
  if (offset == text.size()) return absl::OkStatus();
  return InvalidArgument("%s is not UTF-8 (byte %d is 0x%02X); convert it to UTF-8", name,
                         offset + 1, static_cast<uint8_t>(text[offset]));
}

absl::string_view GetLastCharacter(absl::string_view text) {
  size_t start = text.size() - 1;
  while (IsContinuationByte(text[start])) --start;
  return text.substr(start);
}

void Utf8Sanitizer::Append(absl::string_view bytes, std::string& output) {
  for (const char byte : bytes) {
    if (!IsValidContinuation(pending_bytes_, byte)) Flush(output);
    pending_bytes_ += byte;
    if (!IsLeadByte(pending_bytes_.front())) {
      Flush(output);
    } else if (pending_bytes_.size() == GetUtf8CharacterLength(pending_bytes_.front())) {
      output += pending_bytes_;
      pending_bytes_.clear();
    }
  }
}

void Utf8Sanitizer::Flush(std::string& output) {
  if (!pending_bytes_.empty()) {
    output.append(kReplacementCharacter.data(), kReplacementCharacter.size());
  }
  pending_bytes_.clear();
}

}  // namespace caravan
