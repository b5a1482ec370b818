#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/strings/string_view.h"
#include "server/chat/template/sandbox.h"

namespace caravan::jinja {

// The source of a byte. Every string operation propagates the origin, so that the tokenizer can
// distinguish the template's special tokens from the same characters in a request.
enum class Origin : uint8_t { kTemplate, kCaller };

// An immutable, valid UTF-8 string with an Origin for each byte. Copies and substrings are views.
class Text {
 public:
  Text() = default;

  // Does not copy `bytes`, which must outlive the result.
  static Text FromView(Sandbox& sandbox, absl::string_view bytes,
                       Origin origin = Origin::kTemplate);
  static Text FromCopy(Sandbox& sandbox, absl::string_view bytes,
                       Origin origin = Origin::kTemplate);

  absl::string_view view() const { return {buffer_->bytes + offset_, size_}; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  Origin GetOrigin(size_t index) const {
    return buffer_->origins ? buffer_->origins[offset_ + index] : buffer_->uniform_origin;
  }

  // Returns the index of the first byte from `start` on that has `origin`, or size().
  size_t FindOrigin(Origin origin, size_t start = 0) const;

  // `start` and `end` are byte offsets of character boundaries.
  Text GetSubstring(size_t start, size_t end) const {
    return {buffer_, offset_ + start, end - start};
  }

 private:
  friend class TextBuilder;

  struct Buffer {
    const char* bytes = "";
    const Origin* origins = nullptr;  // If null, every byte has `uniform_origin`.
    Origin uniform_origin = Origin::kTemplate;
    // Only TextBuilder's buffers have a capacity. Bytes below `size` never change.
    uint32_t size = 0;
    uint32_t capacity = 0;
  };
  static const Buffer kEmptyBuffer;

  Text(const Buffer* buffer, size_t offset, size_t size)
      : buffer_(buffer), offset_(offset), size_(size) {}

  const Buffer* buffer_ = &kEmptyBuffer;
  uint32_t offset_ = 0;
  uint32_t size_ = 0;
};

class TextBuilder {
 public:
  explicit TextBuilder(Sandbox& sandbox) : sandbox_(sandbox) {}

  void Append(Text text);
  void Append(absl::string_view bytes, Origin origin = Origin::kTemplate);
  void AppendRepeated(Text text, int64_t count);

  // The builder must not be used afterwards.
  Text Build() const { return text_; }

  // Writes `right` into the unused capacity after `left` if possible, so that a template that
  // accumulates a string in a loop takes linear time and memory.
  static Text Concatenate(Sandbox& sandbox, Text left, Text right);

  Sandbox& sandbox() const { return sandbox_; }

 private:
  struct Destination {
    char* bytes;
    Origin* origins;
  };

  // Adds `num_bytes` uninitialized bytes to `text_`.
  Destination ExtendText(size_t num_bytes);

  Sandbox& sandbox_;
  Text text_;
};

// The characters of a string, for a range-based for loop.
class Characters {
 public:
  struct Iterator {
    Text operator*() const;
    void operator++() { offset += (**this).size(); }
    bool operator!=(const Iterator& other) const { return offset != other.offset; }

    Text text;
    size_t offset;
  };

  // Charges a step for every two bytes.
  Characters(Sandbox& sandbox, Text text) : text_(text) { sandbox.ChargeSteps(text.size() / 2); }

  Iterator begin() const { return {text_, 0}; }
  Iterator end() const { return {text_, text_.size()}; }

 private:
  Text text_;
};

size_t CountCharacters(Sandbox& sandbox, absl::string_view text);

// Returns the byte offset of the character at `index`, or text.size() if there is none.
size_t GetCharacterOffset(Sandbox& sandbox, absl::string_view text, size_t index);

// Like text.find(pattern, start), in linear time.
size_t FindSubstring(Sandbox& sandbox, absl::string_view text, absl::string_view pattern,
                     size_t start = 0);
size_t FindLastSubstring(Sandbox& sandbox, absl::string_view text, absl::string_view pattern);

}  // namespace caravan::jinja
