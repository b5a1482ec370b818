#include "model/checkpoint/synthetic_tokenizer.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "model/tokenizer/byte_level.h"

namespace caravan {
namespace {

std::vector<std::string> BuildByteTokens() {
  std::vector<std::string> tokens(256);
  for (int byte = 0; byte < 256; ++byte) {
    tokens[byte] = tokenizer::BytesToUnicode(std::string(1, byte));
  }
  return tokens;
}

// The space and lowercase letters come first, so that a small vocabulary can merge English text.
std::vector<int> ListPrintableBytes() {
  std::vector<int> bytes('~' - ' ' + 1);
  std::iota(bytes.begin(), bytes.end(), ' ');
  std::ranges::stable_partition(bytes, [](int c) { return c == ' ' || absl::ascii_islower(c); });
  return bytes;
}

}  // namespace

std::string BuildSyntheticTokenizerJson(int vocab_size) {
  const int eos_token_id = vocab_size - 1;
  const std::vector<int> printable_bytes = ListPrintableBytes();
  std::vector<std::string> tokens = BuildByteTokens();
  std::vector<std::string> merges;
  // A queue of tokens, each of which is merged with every printable byte.
  std::vector<int> prefix_ids = printable_bytes;
  for (size_t i = 0; tokens.size() < eos_token_id; ++i) {
    const std::string left = tokens[prefix_ids[i / printable_bytes.size()]];
    const std::string right = tokens[printable_bytes[i % printable_bytes.size()]];
    prefix_ids.push_back(static_cast<int>(tokens.size()));
    tokens.push_back(left + right);
    merges.push_back(absl::StrCat(left, " ", right));
  }
  tokens.emplace_back(kSyntheticEosToken);

  Json vocab;
  for (int id = 0; id < vocab_size; ++id) vocab[tokens[id]] = id;
  const Json byte_level = {{"type", "ByteLevel"},
                           {"add_prefix_space", false},
                           {"trim_offsets", true},
                           {"use_regex", true}};
  const Json added_token = {{"id", eos_token_id}, {"content", kSyntheticEosToken},
                            {"special", true},    {"single_word", false},
                            {"lstrip", false},    {"rstrip", false},
                            {"normalized", false}};
  const Json tokenizer = {
      {"version", "1.0"},
      {"added_tokens", Json::array({added_token})},
      {"normalizer", nullptr},
      {"pre_tokenizer", byte_level},
      {"post_processor", nullptr},
      {"decoder", byte_level},
      {"model", {{"type", "BPE"}, {"vocab", std::move(vocab)}, {"merges", merges}}}};
  return tokenizer.dump();
}

}  // namespace caravan
