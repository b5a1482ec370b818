#include <filesystem>
#include <fstream>

#include "absl/strings/str_format.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/random_model.h"
#include "nlohmann/json.hpp"
#include "tests/integration/test_server.h"

namespace caravan {
namespace {

// A random model with a tokenizer in Llama 2's format.
class BadWordsApiTest : public testing::Test {
 protected:
  BadWordsApiTest() : server_(WriteModel(directory_.path())) {}

  static EngineOptions WriteModel(const std::filesystem::path& directory) {
    nlohmann::json config = nlohmann::json::parse(GetShapeConfigJson("tiny").value());
    config["vocab_size"] = 800;
    EXPECT_OK(WriteRandomModel({.config_json = config.dump()}, directory));
    std::filesystem::copy(GetTestDataPath("tokenizers/llama2") / kTokenizerFile, directory,
                          std::filesystem::copy_options::overwrite_existing);
    EngineOptions options = MakeTinyOptions();
    options.model = directory;
    options.enable_speculation = true;
    return options;
  }

  // Returns true if the model generates `token` after `prompt` when `token` has the highest bias.
  bool CanGenerate(const std::vector<std::string>& prompt, const std::string& token,
                   const std::string& bad_words) {
    v1::GenerateRequest request = ParseTextRequest("max_tokens: 1 bad_words: " + bad_words);
    for (const std::string& prompt_token : prompt) {
      request.add_prompt_token_ids(token_ids_.at(prompt_token));
    }
    const TokenId token_id = token_ids_.at(token);
    (*request.mutable_sampling()->mutable_logit_bias())[token_id] = 100;
    return server_.Generate(request).value().outputs(0).token_ids(0) == token_id;
  }

  const TempDirectory directory_;
  TestServer server_;
  const nlohmann::json token_ids_ =
      nlohmann::json::parse(std::ifstream(directory_.path() / kTokenizerFile))["model"]["vocab"];
};

LABELED_TEST_F(BadWordsApiTest, EveryTokenizationOfAWordIsBanned, kEmulatedLabel,
               kEmulatedTwoShardsLabel) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> prompts_and_tokens = {
      {{"▁the"}, "▁water"},
      {{"▁the"}, "water"},
      {{"▁the"}, "<0x0A>"},
      {{"▁the", "wat", "e"}, "r"},
      {{"▁the", "<0x77>", "<0x61>", "<0x74>", "<0x65>"}, "<0x72>"}};
  for (const auto& [prompt, token] : prompts_and_tokens) {
    EXPECT_TRUE(CanGenerate(prompt, token, "'camel'")) << token;
    EXPECT_FALSE(CanGenerate(prompt, token, R"(['water', '\n'])")) << token;
  }
  EXPECT_TRUE(CanGenerate({"▁the"}, "▁there", "['the', 'here']"));
  EXPECT_TRUE(CanGenerate({"▁the"}, "</s>", "'s'"));
  EXPECT_FALSE(CanGenerate({"▁the"}, "</s>", "'</s>'"));
}

// The prompt makes the n-gram proposer draft the bad word.
TEST_F(BadWordsApiTest, DraftTokensCannotCompleteAWord) {
  const TokenId token_id = token_ids_.at("water");
  v1::GenerateRequest request = ParseTextRequest(absl::StrFormat(
      "max_tokens: 60 ignore_eos: true bad_words: 'waterwaterwaterwaterwater' "
      "sampling { logit_bias { key: %d value: 100 } logit_bias { key: %d value: 50 } }",
      token_id, token_ids_.at("camel").get<TokenId>()));
  for (int i = 0; i < 20; ++i) request.add_prompt_token_ids(token_id);
  std::string expected;
  for (int i = 0; i < 12; ++i) expected += "camelwaterwaterwaterwater";
  EXPECT_EQ(server_.Generate(request).value().outputs(0).text(), expected);
  EXPECT_GT(server_.GetLatestStats().totals.num_accepted_tokens, 0);
}

}  // namespace
}  // namespace caravan
