#include <memory>
#include <string>

#include "absl/strings/escaping.h"
#include "kvcache/tiers/block_assembler.h"
#include "kvcache/tiers/block_file.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

// A file of format version 1, which every later release must read. It was computed independently,
// from the specification in docs/disk-cache.md.
constexpr char kVersion1FileHex[] =
    "4341524156414e4b0100000002000000090000000000000000000000000000000000000000000000"
    "00000000000000000000000000000000000000000000000000000000000000000000000000000000"
    "080000000000000074508dc4f5e4060205000000000000001100080003000200070000002c010000"
    "636c69656e742061ff73fd73716cfd6162636c69656e74206173716c6162f032dec6660803cc6b65"
    "797376616c73";
constexpr char kVersion1DigestHex[] =
    "0bf88354cd8081a7be5e7073dd6c14f3f5fc23ef004d82f4f08b1db5d4282807";
constexpr BlockFileFormat kVersion1Format = {
    .fingerprint = {9}, .tokens_per_block = 2, .block_bytes = 8};

TEST(BlockFileTest, Version1FileIsReadAndWrittenUnchanged) {
  const std::string file = absl::HexStringToBytes(kVersion1FileHex);
  const BlockIdentity identity = DecodeBlockFileHeader(kVersion1Format, file).value().identity;
  EXPECT_EQ(FormatDigest(identity.digest), kVersion1DigestHex);
  EXPECT_TRUE(identity.is_root());
  EXPECT_THAT(identity.tokens, testing::ElementsAre(7, 300));
  EXPECT_EQ(identity.tenant, "client a");
  EXPECT_EQ(identity.adapter->name, "sql");
  EXPECT_EQ(identity.adapter->id, 5);
  EXPECT_EQ(DecodeBlockFile(kVersion1Format, identity.digest, file).value(), "keysvals");
  EXPECT_EQ(EncodeBlockFileHeader(kVersion1Format, identity, "keysvals") + "keysvals", file);
}

TEST(BlockFileTest, EveryBitFlipTruncationAndMismatchIsDataLoss) {
  const std::string file = absl::HexStringToBytes(kVersion1FileHex);
  const BlockDigest digest = DecodeBlockFileHeader(kVersion1Format, file).value().identity.digest;
  const auto is_rejected = [&](absl::string_view contents) {
    return absl::IsDataLoss(DecodeBlockFile(kVersion1Format, digest, contents).status());
  };
  for (size_t bit_index = 0; bit_index < 8 * file.size(); ++bit_index) {
    std::string damaged_file = file;
    damaged_file[bit_index / 8] ^= 1 << bit_index % 8;
    EXPECT_TRUE(is_rejected(damaged_file)) << bit_index;
    EXPECT_TRUE(is_rejected(file.substr(0, bit_index / 8))) << bit_index;
  }
  EXPECT_TRUE(is_rejected(file + "x"));
  EXPECT_FALSE(DecodeBlockFile(kVersion1Format, BlockDigest{1}, file).ok());
  BlockFileFormat other_format = kVersion1Format;
  other_format.fingerprint = {8};
  EXPECT_FALSE(DecodeBlockFile(other_format, digest, file).ok());
}

class BlockAssemblerTest : public testing::Test {
 protected:
  std::string written_bytes_;
  BlockLoad load_{
      std::make_shared<BlockDirectory>(BlockMemory{.block_bytes = 4,
                                                   .write_block =
                                                       [this](BlockId, const char* bytes) {
                                                         written_bytes_.append(bytes, 4);
                                                         return absl::OkStatus();
                                                       }}),
      "",
      {{1}, {2}},
      {0, 1}};
  BlockAssembler assembler_{load_, 4};
};

TEST_F(BlockAssemblerTest, JoinsChunksAndRejectsAnExtraOne) {
  EXPECT_OK(assembler_.AppendChunk("a", 0));
  EXPECT_OK(assembler_.AppendChunk("bcd", ComputeBlockChecksum({1}, "abcd")));
  EXPECT_TRUE(absl::IsDataLoss(assembler_.CheckComplete()));
  EXPECT_OK(assembler_.AppendChunk("efgh", ComputeBlockChecksum({2}, "efgh")));
  EXPECT_OK(assembler_.CheckComplete());
  EXPECT_TRUE(absl::IsDataLoss(assembler_.AppendChunk("i", 0)));
  EXPECT_EQ(written_bytes_, "abcdefgh");
}

TEST_F(BlockAssemblerTest, WritesNeitherAnOversizedBlockNorTheBytesOfAnotherBlock) {
  EXPECT_TRUE(
      absl::IsDataLoss(assembler_.AppendChunk("abcde", ComputeBlockChecksum({1}, "abcde"))));
  EXPECT_TRUE(absl::IsDataLoss(assembler_.AppendChunk("efgh", ComputeBlockChecksum({2}, "efgh"))));
  EXPECT_EQ(written_bytes_, "");
}

}  // namespace
}  // namespace caravan
