#include "server/chat/template/text.h"

#include <algorithm>
#include <cstring>

#include "base/utf8.h"

namespace caravan::jinja {
namespace {

bool IsLeadByte(char byte) { return (byte & 0xc0) != 0x80; }

}  // namespace

constinit const Text::Buffer Text::kEmptyBuffer{};

Text Text::FromView(Sandbox& sandbox, absl::string_view bytes, Origin origin) {
  if (bytes.empty()) return {};
  return {sandbox.CreateObject(Buffer{.bytes = bytes.data(), .uniform_origin = origin}), 0,
          bytes.size()};
}

Text Text::FromCopy(Sandbox& sandbox, absl::string_view bytes, Origin origin) {
  char* const copy = sandbox.AllocateArray<char>(bytes.size());
  std::ranges::copy(bytes, copy);
  return FromView(sandbox, {copy, bytes.size()}, origin);
}

size_t Text::FindOrigin(Origin origin, size_t start) const {
  if (buffer_->origins == nullptr) return buffer_->uniform_origin == origin ? start : size_;
  const Origin* const origins = buffer_->origins + offset_;
  const void* const match = std::memchr(origins + start, static_cast<int>(origin), size_ - start);
  return match == nullptr ? size_ : static_cast<const Origin*>(match) - origins;
}

TextBuilder::Destination TextBuilder::ExtendText(size_t num_bytes) {
  const size_t old_size = text_.size();
  const size_t new_size = old_size + num_bytes;
  if (new_size > sandbox_.limits().max_text_bytes) {
    ThrowError("the text length limit of %d bytes is exceeded", sandbox_.limits().max_text_bytes);
  }
  sandbox_.ChargeBytes(num_bytes);
  const bool can_extend_in_place = text_.offset_ + old_size == text_.buffer_->size &&
                                   text_.offset_ + new_size <= text_.buffer_->capacity;
  if (!can_extend_in_place) {
    const uint32_t capacity = new_size + new_size / 2 + 32;
    const Text::Buffer* const buffer =
        sandbox_.CreateObject(Text::Buffer{.bytes = sandbox_.AllocateArray<char>(capacity),
                                           .origins = sandbox_.AllocateArray<Origin>(capacity),
                                           .capacity = capacity});
    Append(std::exchange(text_, Text(buffer, 0, 0)));
  }
  // A buffer with a capacity was allocated above, so it is writable.
  auto& buffer = const_cast<Text::Buffer&>(*text_.buffer_);
  const size_t offset = buffer.size;
  buffer.size += num_bytes;
  text_.size_ = new_size;
  return {const_cast<char*>(buffer.bytes) + offset, const_cast<Origin*>(buffer.origins) + offset};
}

void TextBuilder::Append(Text text) {
  if (text.empty()) return;
  if (text.buffer_->origins == nullptr) return Append(text.view(), text.buffer_->uniform_origin);
  const auto [bytes, origins] = ExtendText(text.size());
  std::memcpy(bytes, text.view().data(), text.size());
  std::memcpy(origins, text.buffer_->origins + text.offset_, text.size());
}

void TextBuilder::Append(absl::string_view bytes, Origin origin) {
  if (bytes.empty()) return;
  const Destination destination = ExtendText(bytes.size());
  std::memcpy(destination.bytes, bytes.data(), bytes.size());
  std::memset(destination.origins, static_cast<int>(origin), bytes.size());
}

void TextBuilder::AppendRepeated(Text text, int64_t count) {
  for (int64_t i = 0; i < count && !text.empty(); ++i) Append(text);
}

Text TextBuilder::Concatenate(Sandbox& sandbox, Text left, Text right) {
  if (left.empty()) return right;
  TextBuilder builder(sandbox);
  builder.text_ = left;
  builder.Append(right);
  return builder.Build();
}

Text Characters::Iterator::operator*() const {
  return text.GetSubstring(offset, offset + GetUtf8CharacterLength(text.view()[offset]));
}

size_t CountCharacters(Sandbox& sandbox, absl::string_view text) {
  sandbox.ChargeBytes(text.size());
  return std::ranges::count_if(text, IsLeadByte);
}

size_t GetCharacterOffset(Sandbox& sandbox, absl::string_view text, size_t index) {
  size_t offset = 0;
  for (; offset < text.size(); ++offset) {
    if (IsLeadByte(text[offset]) && index-- == 0) break;
  }
  sandbox.ChargeBytes(offset);
  return offset;
}

size_t FindSubstring(Sandbox& sandbox, absl::string_view text, absl::string_view pattern,
                     size_t start) {
  if (pattern.size() > text.size() - start) return absl::string_view::npos;
  const auto* const match = static_cast<const char*>(
      memmem(text.data() + start, text.size() - start, pattern.data(), pattern.size()));
  const size_t end = match == nullptr ? text.size() : match - text.data() + pattern.size();
  // The worst case of memmem is several times slower than a copy.
  sandbox.ChargeBytes(2 * (end - start));
  return match == nullptr ? absl::string_view::npos : match - text.data();
}

size_t FindLastSubstring(Sandbox& sandbox, absl::string_view text, absl::string_view pattern) {
  if (pattern.empty()) return text.size();
  for (size_t end = text.size(); end >= pattern.size(); --end) {
    if (end % 16 == 0) sandbox.ChargeSteps(1);
    if (text[end - 1] != pattern.back()) continue;
    sandbox.ChargeBytes(pattern.size());
    if (text.substr(end - pattern.size(), pattern.size()) == pattern) return end - pattern.size();
  }
  return absl::string_view::npos;
}

}  // namespace caravan::jinja
