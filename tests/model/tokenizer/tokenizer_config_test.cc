// Tests the tokenizer files other than tokenizer.json. MatchesTransformers, in tokenizer_test.cc,
// compares many more directories with transformers.

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/json.h"
#include "model/tokenizer/stream_decoder.h"
#include "model/tokenizer/tokenizer.h"
#include "tests/model/tokenizer/fixtures.h"
#include "tests/model/tokenizer/oracle_case.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::Key;

absl::StatusOr<std::unique_ptr<Tokenizer>> LoadWithConfig(const std::string& fixture_name,
                                                          const std::string& tokenizer_config,
                                                          const Json& changes = Json::object()) {
  return LoadFixture(fixture_name, changes, {{"tokenizer_config.json", tokenizer_config}});
}

TEST(TokenizerConfigTest, EosTokenIdIsReadFromEosToken) {
  EXPECT_EQ(LoadWithConfig("llama2", R"({"eos_token": "</s>"})").value()->eos_token_id(), 2);
  EXPECT_EQ(LoadFixture("llama2").value()->eos_token_id(), std::nullopt);
}

TEST(TokenizerConfigTest, TokenOnlyInAddedTokensDecoderIsOneIdAndDecodes) {
  const auto tokenizer = LoadWithConfig("llama3", R"({"added_tokens_decoder":
      {"803": {"content": "<think>", "special": false, "normalized": false}}})")
                             .value();
  EXPECT_THAT(tokenizer->Encode("<think>", false).value(), ElementsAre(803));
  std::string text;
  StreamDecoder(*tokenizer, {}).Append(803, text);
  EXPECT_EQ(text, "<think>");
}

TEST(TokenizerConfigTest, OnlyLegacyModeInsertsSpaceAfterSpecialToken) {
  const auto round_trip_text = [](bool is_legacy) {
    const Json config = {{"tokenizer_class", "LlamaTokenizer"}, {"legacy", is_legacy}};
    const auto tokenizer = LoadWithConfig("llama2", config.dump()).value();
    return tokenizer->Decode(tokenizer->Encode("Hi</s>user", false).value(), false);
  };
  EXPECT_EQ(round_trip_text(false), "Hi</s>user");
  EXPECT_EQ(round_trip_text(true), "Hi</s> user");
}

TEST(TokenizerConfigTest, OnlyPostProcessorAddsBosToken) {
  const auto tokenizer =
      LoadWithConfig("llama2", R"({"tokenizer_class": "LlamaTokenizer", "add_bos_token": true})",
                     {{"/post_processor", nullptr}})
          .value();
  EXPECT_EQ(tokenizer->Encode("water", true).value(), tokenizer->Encode("water", false).value());
  EXPECT_THAT(
      LoadWithConfig("llama2", R"({"add_bos_token": false})").value()->Encode("", true).value(),
      ElementsAre(1));
}

TEST(TokenizerConfigTest, IgnoresClassWithDifferentAlphabet) {
  const Json input = {
      {"text", "the camel's water\n"}, {"add_special_tokens", true}, {"ids", {300}}};
  for (const auto& [fixture_name, class_name] :
       {std::pair("llama3", "LlamaTokenizerFast"), std::pair("llama2", "Qwen2Tokenizer")}) {
    const Json config = {{"tokenizer_class", class_name}};
    EXPECT_EQ(RunOracleCase(*LoadWithConfig(fixture_name, config.dump()).value(), input).value(),
              RunOracleCase(*LoadFixture(fixture_name).value(), input).value());
  }
}

TEST(TokenizerConfigTest, RejectsSecondInfillingMarker) {
  const auto tokenizer =
      LoadWithConfig("llama2", R"({"tokenizer_class": "CodeLlamaTokenizer"})").value();
  EXPECT_OK(tokenizer->Encode("a<FILL_ME>b", true));
  EXPECT_ERROR(tokenizer->Encode("a<FILL_ME>b<FILL_ME>", true), kInvalidArgument,
               "<FILL_ME> more than once");
}

TEST(TokenizerConfigTest, ErrorsIdentifyFileAndKey) {
  const std::string config_name = "tokenizer_config.json";
  const struct {
    std::string file_name;
    std::string contents;
    std::string expected_message;
  } cases[] = {
      {config_name, "", ": not valid JSON"},
      {config_name, "[]", ": expected an object"},
      {config_name, std::string("\xff\xfe{\0}\0", 6), " is not UTF-8"},
      {config_name, R"({"tokenizer_class": "T5Tokenizer"})",
       R"(: tokenizer_class: "T5Tokenizer" is not supported; set it to)"},
      {"config.json", R"({"tokenizer_class": "T5Tokenizer"})", ": tokenizer_class: "},
      {config_name,
       R"({"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["a.B", null]}})",
       ": auto_map names a tokenizer in Python code"},
      {config_name, R"({"fast_tokenizer_files": ["tokenizer.4.0.json"]})",
       R"(: fast_tokenizer_files[0]: "tokenizer.4.0.json" is not supported; copy)"},
      {config_name,
       R"({"clean_up_tokenization_spaces": true,
           "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": true})",
       ": clean_up_tokenization_spaces_for_bpe"},
      {config_name, R"({"tokenizer_class": "LlamaTokenizer", "legacy": "false"})",
       ": legacy must be true or false"},
      {config_name, R"({"eos_token": 2})", ": eos_token must be a string or an object, not 2"},
      {config_name, R"({"added_tokens_decoder": {"x": {}}})",
       R"(: added_tokens_decoder: the key "x" is not a token id)"},
      {config_name, R"({"added_tokens_decoder": {"7": {}}})",
       ": added_tokens_decoder.7.content is missing"},
      {"special_tokens_map.json", R"({"legacy": true})", R"(: the key "legacy" is not supported)"},
      {"added_tokens.json", R"({"<think>": "800"})", ": <think> must be an integer"},
  };
  for (const auto& [file_name, contents, expected_message] : cases) {
    EXPECT_ERROR(LoadFixture("llama2", Json::object(), {{file_name, contents}}), kInvalidArgument,
                 file_name + expected_message);
  }
}

TEST(TokenizerConfigTest, AcceptsByteOrderMarkAndCrlf) {
  const std::string config = "\uFEFF{\r\n  \"eos_token\": \"</s>\" \r\n}\r\n";
  EXPECT_EQ(LoadWithConfig("llama2", config).value()->eos_token_id(), 2);
}

class TokenizerDirectoryTest : public testing::Test {
 protected:
  void WriteModelFile(const std::string& name, const std::string& contents) {
    ASSERT_OK(WriteFile(directory_.path() / name, contents));
  }

  absl::StatusOr<std::unique_ptr<Tokenizer>> LoadTokenizer() {
    return Tokenizer::Load(directory_.path());
  }

  const TempDirectory directory_;
};

TEST_F(TokenizerDirectoryTest, KeepsFileContentsFromLoadTime) {
  const TokenizerFiles files = {{"tokenizer.json", ReadFixture("llama2").dump(2)},
                                {"tokenizer_config.json", R"({"eos_token": "</s>"})"},
                                {"special_tokens_map.json", "{}"},
                                {"added_tokens.json", "{}"},
                                {"config.json", "{}"},
                                {"generation_config.json", "{}"},
                                {"chat_template.jinja", "{{ messages }}"}};
  for (const auto& [name, contents] : files) WriteModelFile(name, contents);
  WriteModelFile("README.md", "unrelated");
  const auto tokenizer = LoadTokenizer().value();
  for (const auto& [name, contents] : files) WriteModelFile(name, "modified");
  EXPECT_TRUE(tokenizer->files() == files);
  EXPECT_EQ(tokenizer->eos_token_id(), 2);
}

TEST_F(TokenizerDirectoryTest, MissingFileErrorNamesOtherFormat) {
  EXPECT_ERROR(LoadTokenizer(), kNotFound, directory_.path().string() + " has no tokenizer.json");
  for (const std::string name : {"vocab.json", "tokenizer.model", "tekken.json"}) {
    WriteModelFile(name, "contents");
    EXPECT_ERROR(LoadTokenizer(), kNotFound, "its " + name + " (");
    EXPECT_ERROR(LoadTokenizer(), kNotFound, "save_pretrained");
  }
  WriteModelFile("tokenizer.json", ReadFixture("llama2").dump());
  EXPECT_THAT(LoadTokenizer().value()->files(), ElementsAre(Key("tokenizer.json")));
}

TEST_F(TokenizerDirectoryTest, RejectsGitLfsPointer) {
  WriteModelFile("tokenizer.json", "version https://git-lfs.github.com/spec/v1\noid sha256:" +
                                       std::string(64, 'a') + "\nsize 17209920\n");
  EXPECT_ERROR(LoadTokenizer(), kInvalidArgument, "tokenizer.json");
  EXPECT_ERROR(LoadTokenizer(), kInvalidArgument, "git lfs pull");
}

TEST_F(TokenizerDirectoryTest, RejectsDanglingSymlinkAsOptionalFile) {
  WriteModelFile("tokenizer.json", ReadFixture("llama2").dump());
  std::filesystem::create_symlink("deleted_blob", directory_.path() / "tokenizer_config.json");
  EXPECT_ERROR(LoadTokenizer(), kNotFound, "tokenizer_config.json");
}

TEST_F(TokenizerDirectoryTest, ParseErrorIncludesPath) {
  WriteModelFile("tokenizer.json", "{}");
  EXPECT_ERROR(LoadTokenizer(), kInvalidArgument,
               (directory_.path() / "tokenizer.json").string() + ": model is missing");
}

}  // namespace
}  // namespace caravan
