#include "base/text.h"

#include <string>

#include "base/utf8.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

TEST(Utf8Test, AcceptsBoundaryCodePointsOfEachLength) {
  const struct {
    absl::string_view character;
    uint32_t code_point;
  } cases[] = {{"\x7f", 0x7f},          {"\u0080", 0x80},        {"\u07FF", 0x7ff},
               {"\u0800", 0x800},       {"\uD7FF", 0xd7ff},      {"\uE000", 0xe000},
               {"\U00010000", 0x10000}, {"\U0010FFFF", 0x10ffff}};
  for (const auto& [character, code_point] : cases) {
    const std::string text = std::string(character) + "ascii text" + std::string(character);
    EXPECT_TRUE(IsValidUtf8(text)) << code_point;
    EXPECT_EQ(GetFirstCharacter(text), character);
    EXPECT_EQ(GetLastCharacter(text), character);
    EXPECT_EQ(uint32_t{DecodeCodePoint(character)}, code_point);
  }
}

TEST(Utf8Test, FindsInvalidSequenceAtEveryOffset) {
  for (const std::string invalid_bytes :
       {"\x80", "\xc1\xbf", "\xe0\x9f\xbf", "\xed\xa0\x80", "\xe6\xb2", "\xf0\x8f\xbf\xbf",
        "\xf4\x90\x80\x80", "\xff"}) {
    for (int offset = 0; offset <= 16; ++offset) {
      const std::string text = std::string(offset, 'a') + invalid_bytes;
      EXPECT_EQ(CountValidUtf8Bytes(text), offset);
      EXPECT_EQ(CountValidUtf8Bytes(text + "ascii text"), offset);
    }
  }
}

TEST(Utf8Test, CheckUtf8ReportsFirstInvalidByte) {
  EXPECT_OK(CheckUtf8("the prompt", "café"));
  EXPECT_ERROR(CheckUtf8("the prompt", "caf\xE9"), kInvalidArgument,
               "the prompt is not UTF-8 (byte 4 is 0xE9)");
}

TEST(Utf8Test, SanitizerReplacesMaximalSubpartsForAnyChunking) {
  const absl::string_view bytes = "x\xf1\x80\x80\xe1\x80\xc2y\x80\xbf\u6C99\xe6";
  for (size_t split_offset = 0; split_offset <= bytes.size(); ++split_offset) {
    Utf8Sanitizer sanitizer;
    std::string output;
    sanitizer.Append(bytes.substr(0, split_offset), output);
    sanitizer.Append(bytes.substr(split_offset), output);
    sanitizer.Flush(output);
    EXPECT_EQ(output, "x\uFFFD\uFFFD\uFFFDy\uFFFD\uFFFD\u6C99\uFFFD") << split_offset;
  }
}

TEST(TextTest, SplitNonBlankLinesAcceptsEveryLineEnding) {
  for (const absl::string_view text :
       {"a\n \n b \n", "a\r\n\r\n b\r\n", "a\r\r b", "\uFEFFa\n\n\uFEFF b"}) {
    EXPECT_THAT(SplitNonBlankLines(text), ElementsAre(FieldsAre(1, "a"), FieldsAre(3, " b")));
  }
}

TEST(TextTest, EscapeControlCharactersPreservesPrintableText) {
  const std::string text = "café \u00A0沙漠 🐪 \"\\~";
  EXPECT_EQ(EscapeControlCharacters(text), text);
}

TEST(TextTest, EscapeControlCharactersEscapesControlsSeparatorsAndInvalidBytes) {
  EXPECT_EQ(EscapeControlCharacters("\n\033[0m\x7f"), R"(\n\x1b[0m\x7f)");
  EXPECT_EQ(EscapeControlCharacters("\u009B\u2028\u2029"), R"(\xc2\x9b\xe2\x80\xa8\xe2\x80\xa9)");
  EXPECT_EQ(EscapeControlCharacters("\xe6z\xff\xe6\xb2"), R"(\xe6z\xff\xe6\xb2)");
}

}  // namespace
}  // namespace caravan
