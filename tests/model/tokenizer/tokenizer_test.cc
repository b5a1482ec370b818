#include "model/tokenizer/tokenizer.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/json.h"
#include "base/numbers.h"
#include "model/tokenizer/regex.h"
#include "model/tokenizer/stream_decoder.h"
#include "tests/model/tokenizer/fixtures.h"
#include "tests/model/tokenizer/oracle_case.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using TextDeltas = std::vector<std::string>;
using Tokens = std::vector<TokenId>;

// In the llama2 fixture the byte tokens follow <unk>, <s> and </s>.
constexpr TokenId kBosToken = 1;
constexpr TokenId kEosToken = 2;
constexpr TokenId GetByteToken(uint8_t byte) { return 3 + byte; }

absl::StatusOr<std::unique_ptr<Tokenizer>> LoadFromString(const std::string& contents) {
  return Tokenizer::Create({{"tokenizer.json", contents}});
}

std::string RepeatText(const std::string& text, int repeat_count) {
  std::string repeated_text;
  for (int i = 0; i < repeat_count; ++i) repeated_text += text;
  return repeated_text;
}

// Returns the text that each token appends, followed by the text that Flush appends.
TextDeltas DecodeIncrementally(const Tokenizer& tokenizer, const Tokens& prompt,
                               const Tokens& tokens) {
  StreamDecoder decoder(tokenizer, prompt);
  TextDeltas deltas;
  for (const TokenId token : tokens) decoder.Append(token, deltas.emplace_back());
  decoder.Flush(deltas.emplace_back());
  return deltas;
}

std::string JoinDeltas(const TextDeltas& deltas) { return absl::StrJoin(deltas, ""); }

// The C++ counterpart of Directory.write_files in directories.py.
std::unique_ptr<Tokenizer> LoadRecordedDirectory(const Json& record) {
  Json file = ReadFixture(record["base"], record["changes"]);
  Json& vocab = file["model"]["vocab"];
  for (int i = 0; i < record["num_filler_tokens"].get<int>(); ++i) {
    vocab.emplace(absl::StrCat("<filler_", i, ">"), vocab.size());
  }
  auto files = record["files"].get<TokenizerFiles>();
  files["tokenizer.json"] = file.dump();
  return Tokenizer::Create(std::move(files)).value();
}

// Calls `check(tokenizer, input, expected)` for each case that oracle.py recorded.
template <typename Check>
void ForEachRecordedCase(Check check) {
  const std::string lines = ReadFile(GetTestDataPath("tokenizers/cases.jsonl")).value();
  std::unique_ptr<Tokenizer> tokenizer;
  std::string directory_name;
  int case_count = 0;
  for (const absl::string_view line : absl::StrSplit(lines, '\n', absl::SkipEmpty())) {
    const Json record = ParseJson(line).value();
    if (record.contains("directory")) {
      directory_name = record["directory"];
      tokenizer = LoadRecordedDirectory(record);
      EXPECT_EQ(GetOracleProperties(*tokenizer).dump(), record["properties"].dump())
          << directory_name;
    } else {
      SCOPED_TRACE(directory_name + ": " + record["input"].dump());
      check(*tokenizer, record["input"], record["expected"]);
      ++case_count;
    }
  }
  EXPECT_GT(case_count, 800);
}

TEST(TokenizerTest, MatchesTransformers) {
  ForEachRecordedCase([](const Tokenizer& tokenizer, const Json& input, const Json& expected) {
    EXPECT_EQ(RunOracleCase(tokenizer, input).value().dump(), expected.dump());
  });
}

TEST(TokenizerTest, DecodeTokenBytesKeepsSpacesAndPartialCharacters) {
  const auto tokenizer = LoadFixture("llama2").value();
  const TokenId space_token = ReadFixture("llama2")["model"]["vocab"]["▁"];
  EXPECT_EQ(tokenizer->DecodeTokenBytes(space_token, true), " ");
  EXPECT_EQ(tokenizer->DecodeTokenBytes(GetByteToken(0xe6), true), "\xe6");
  EXPECT_EQ(tokenizer->DecodeTokenBytes(kEosToken, true), "");
  EXPECT_EQ(tokenizer->DecodeTokenBytes(kEosToken, false), "</s>");
  EXPECT_EQ(tokenizer->DecodeTokenBytes(tokenizer->vocab_size(), false), "");
}

TEST(TokenizerTest, VocabSizeIncludesAddedTokens) {
  EXPECT_EQ(LoadFixture("llama2").value()->vocab_size(), 800);
  EXPECT_EQ(LoadFixture("llama3").value()->vocab_size(), 803);
}

TEST(TokenizerTest, DecodeSkipsIdsOutsideVocabulary) {
  EXPECT_EQ(LoadFixture("llama2").value()->Decode(Tokens{-1, GetByteToken('a'), 1 << 30}, false),
            "a");
}

TEST(TokenizerTest, RejectsInvalidUtf8) {
  const auto tokenizer = LoadFixture("llama3").value();
  for (const std::string invalid_bytes :
       {"\x80", "\xc0\x80", "\xe0\x9f\xbf", "\xed\xa0\x80", "\xe6\xb2", "\xe6\xb2z",
        "\xf0\x8f\xbf\xbf", "\xf4\x90\x80\x80", "\xff"}) {
    EXPECT_ERROR(tokenizer->Encode("aé" + invalid_bytes, false), kInvalidArgument,
                 "not valid UTF-8 at byte 3");
  }
}

TEST(TokenizerTest, CharacterClassesMatchHuggingFace) {
  // add_prefix_space prepends a space to each word, so the decoded text shows the word boundaries.
  const auto tokenizer =
      LoadFixture("llama3", {{"/pre_tokenizer/pretokenizers/1/add_prefix_space", true}}).value();
  const auto split_words = [&](const std::string& text) {
    return tokenizer->Decode(tokenizer->Encode(text, false).value(), false);
  };
  EXPECT_EQ(split_words("a\U00031350"), " a\U00031350") << "a letter of Unicode 15";
  EXPECT_EQ(split_words("1\U00010D40"), " 1\U00010D40") << "a digit of Unicode 16";
  EXPECT_EQ(split_words("!\u180E"), " !\u180E") << "not whitespace";
  EXPECT_EQ(split_words("!\u2003"), " ! \u2003") << "whitespace";
}

TEST(TokenizerTest, NfcReordersAndComposesLongCombiningSequences) {
  const auto tokenizer = LoadFixture("llama3", {{"/normalizer", {{"type", "NFC"}}}}).value();
  const auto normalize_nfc = [&](const std::string& text) {
    return tokenizer->Decode(tokenizer->Encode(text, false).value(), false);
  };
  EXPECT_EQ(normalize_nfc("cafe\u0301 \u212B \u00E9\u0323"), "caf\u00E9 \u00C5 \u1EB9\u0301");
  EXPECT_EQ(normalize_nfc("\u1100\u1161\u11A8 \uAC00\u11A7"), "\uAC01 \uAC00\u11A7");
  EXPECT_EQ(normalize_nfc("\u0958"), "\u0915\u093C") << "excluded from composition";
  EXPECT_TRUE(normalize_nfc("q" + RepeatText("\u0301\u0323", 250'000)) ==
              "q" + RepeatText("\u0323", 250'000) + RepeatText("\u0301", 250'000));
}

// A quadratic algorithm would exceed the test's timeout.
TEST(TokenizerTest, EncodesMegabyteWord) {
  for (const std::string name : {"llama2", "llama3"}) {
    const auto tokenizer = LoadFixture(name).value();
    for (const std::string repeated_unit : {"a", " ", " \n", "7", "沙漠", "."}) {
      const std::string text = RepeatText(repeated_unit, 1'000'000 / repeated_unit.size());
      EXPECT_TRUE(tokenizer->Decode(tokenizer->Encode(text, true).value(), true) == text)
          << name << ": " << repeated_unit;
    }
  }
}

TEST(TokenizerTest, ReportsRegexStackExhaustion) {
  const auto tokenizer =
      LoadFixture("llama3", {{"/pre_tokenizer/pretokenizers/0/pattern/Regex", "(a|bc)*d?"}})
          .value();
  EXPECT_ERROR(tokenizer->Encode(RepeatText("abc", 1'000'000), false), kInvalidArgument,
               "cannot split this text");
}

TEST(AsciiMatcherTest, MatchesPcre2OnAllShortTexts) {
  const std::vector<std::string> characters = {"s",  "L",  "l",  "7", "'", "\x1c",  " ",
                                               "\v", "\n", "\r", "ſ", "٣", "\u00a0"};
  std::vector<std::string> texts = {""};
  for (size_t i = 0; i < 1 + 13 + 13 * 13 + 13 * 13 * 13; ++i) {
    for (const std::string& character : characters) texts.push_back(texts[i] + character);
  }
  for (int byte = 0; byte < 0x80; ++byte) {
    texts.push_back(absl::StrReplaceAll("a_1_._ _ '_ '_e '_l", {{"_", std::string(1, byte)}}));
  }
  const auto split_text = [](const tokenizer::Regex& regex, absl::string_view text) {
    std::vector<absl::string_view> segments;
    EXPECT_OK(regex.SplitText(text, [&](absl::string_view segment) {
      segments.push_back(segment);
      return absl::OkStatus();
    }));
    return segments;
  };
  for (const absl::string_view pattern : {tokenizer::kGpt2Pattern, tokenizer::kLlama3Pattern,
                                          tokenizer::kQwenPattern, tokenizer::kDigitPattern}) {
    ASSERT_NE(tokenizer::FindAsciiMatcher(pattern), nullptr);
    const auto specialized_regex = tokenizer::Regex::Compile(pattern).value();
    // The group hides the pattern from FindAsciiMatcher.
    const auto pcre2_regex = tokenizer::Regex::Compile(absl::StrCat("(?:", pattern, ")")).value();
    for (const std::string& text : texts) {
      ASSERT_EQ(split_text(specialized_regex, text), split_text(pcre2_regex, text));
    }
  }
}

TEST(TokenizerFileTest, IgnoresTruncationAndPadding) {
  const Json changes = {{"/truncation/max_length", 2}, {"/padding/strategy/Fixed", 64}};
  EXPECT_EQ(LoadFixture("llama3", changes).value()->Encode("one two three", true).value(),
            LoadFixture("llama3").value()->Encode("one two three", true).value());
}

TEST(TokenizerFileTest, ErrorsIdentifyInvalidField) {
  const std::string split_pointer = "/pre_tokenizer/pretokenizers/0";
  const struct {
    std::string base;
    std::string pointer;
    Json value;
    std::string expected_message;
  } cases[] = {
      {"llama2", "/model/type", "Unigram", R"(tokenizer.json: model.type: "Unigram" is not)"},
      {"llama2", "/model/dropout", 0.5, "model.dropout: 0.5 is not supported"},
      {"llama2", "/model/end_of_word_suffix", "</w>", R"(end_of_word_suffix: "</w>" is not)"},
      {"llama2", "/model/unknown_key", true, R"(model: the option "unknown_key" is not supported)"},
      {"llama2", "/model/unk_token", "<?>", R"("<?>" is not in the vocabulary)"},
      {"llama2", "/model/vocab/zzz", 5, "both have id 5"},
      {"llama2", "/model/vocab/zzz", 2'000'000'000, R"(the id of "zzz": expected an integer)"},
      {"llama2", "/model/merges/3", "a b c", "merge 3 is not a pair"},
      {"llama2", "/model/merges/3", "q q", R"(merge 3 requires "qq")"},
      {"llama2", "/normalizer/normalizers/1/type", "NFKC", R"(normalizers[1].type: "NFKC")"},
      {"llama2", "/normalizer/normalizers/1/pattern/Regex", " +", R"("Regex" is not supported)"},
      {"llama2", "/decoder", nullptr, "decoder: a tokenizer without a decoder"},
      {"llama2", "/decoder/decoders/0/type", "WordPiece", R"("WordPiece" is not supported)"},
      {"llama2", "/decoder/decoders/0", {{"type", "Fuse"}}, "ByteFallback after Fuse"},
      {"llama2", "/decoder/decoders/3/stop", 1, "decoders[3].stop"},
      {"llama2", "/post_processor/type", "BertProcessing", R"("BertProcessing" is not)"},
      {"llama2", "/post_processor/special_tokens/<s>/ids/0", 800, "from 0 to 799, not 800"},
      {"llama2", "/added_tokens/1/id", 7, "has id 7, but its index implies id 1"},
      {"llama2", "/added_tokens/1/content", "<unk>", "listed twice"},
      {"llama3", split_pointer + "/type", "Whitespace", R"("Whitespace" is not supported)"},
      {"llama3", split_pointer + "/behavior", "Dropped", R"(behavior: "Dropped" is not supported)"},
      {"llama3", "/pre_tokenizer/pretokenizers", Json::parse(R"([
           {"type": "Punctuation", "behavior": "Removed"},
           {"type": "Metaspace", "replacement": "_", "prepend_scheme": "first"}])"),
       R"("first" after "Removed" is not supported)"},
      {"llama3", split_pointer + "/pattern/Regex", "(a", "missing closing parenthesis"},
      {"llama3", split_pointer + "/pattern/Regex", R"(a\h)", R"(the syntax at "\h")"},
      {"llama3", split_pointer + "/pattern/Regex", "a{1,3}+", R"(the syntax at "3}+")"},
  };
  for (const auto& [base, pointer, value, expected_message] : cases) {
    EXPECT_ERROR(LoadFixture(base, {{pointer, value}}), kInvalidArgument, expected_message);
  }
}

TEST(TokenizerFileTest, RejectsMalformedFile) {
  EXPECT_ERROR(LoadFromString(ReadFixture("llama2").dump().substr(0, 5000)), kInvalidArgument,
               "not valid JSON");
  EXPECT_ERROR(LoadFromString("{}"), kInvalidArgument, "model is missing");
  EXPECT_ERROR(LoadFromString(RepeatText("[", 100'000) + RepeatText("]", 100'000)),
               kInvalidArgument, "nested more than");

  Json nested_decoder = ReadFixture("llama2")["decoder"];
  for (int i = 0; i < 20; ++i) {
    nested_decoder = {{"type", "Sequence"}, {"decoders", Json::array({nested_decoder})}};
  }
  EXPECT_ERROR(LoadFixture("llama2", {{"/decoder", nested_decoder}}), kInvalidArgument,
               "nested too deeply");
}

TEST(TokenizerFileTest, HandlesEveryValueTypeInEveryField) {
  for (const std::string name : {"llama2", "llama3"}) {
    // A minimal vocabulary keeps the number of mutations small.
    Json file = ReadFixture(name);
    file["model"]["vocab"] = {{"<unk>", 0}, {"<s>", 1}, {"a", 2}, {"aa", 3}};
    file["model"]["merges"] = Json::array({Json::array({"a", "a"})});
    file["added_tokens"] = Json::array({file["added_tokens"][0]});
    file["added_tokens"][0].update({{"id", 4}, {"content", "<x>"}});
    Json& processor =
        name == "llama2" ? file["post_processor"] : file["post_processor"]["processors"][1];
    processor["special_tokens"].front()["ids"][0] = 1;
    ASSERT_OK(LoadFromString(file.dump()));

    const Json leaves = file.flatten();
    for (const auto& leaf : leaves.items()) {
      const Json::json_pointer pointer(leaf.key());
      for (const Json::json_pointer& mutated_pointer : {pointer, pointer.parent_pointer()}) {
        for (const Json& value : Json::parse(R"([null, true, -1, 1e99, "", "é", [], [[]], {}])")) {
          Json mutated_file = file;
          mutated_file[mutated_pointer] = value;
          const auto tokenizer = LoadFromString(mutated_file.dump());
          if (tokenizer.ok()) {
            EXPECT_OK(RunOracleCase(
                **tokenizer,
                {{"text", "aaa é<x>"}, {"add_special_tokens", true}, {"ids", {0, 4}}}));
          } else {
            EXPECT_ERROR(tokenizer, kInvalidArgument, "tokenizer.json: ");
          }
        }
      }
    }
  }
}

TEST(StreamDecoderTest, DeltasConcatenateToDecodedText) {
  ForEachRecordedCase([](const Tokenizer& tokenizer, const Json&, const Json& expected) {
    EXPECT_EQ(JoinDeltas(DecodeIncrementally(tokenizer, {}, expected["tokens"])),
              expected["texts"][1].get<std::string>());
  });
}

TEST(StreamDecoderTest, OutputIsIndependentOfPromptBoundary) {
  ForEachRecordedCase([](const Tokenizer& tokenizer, const Json&, const Json& expected) {
    const Tokens tokens = expected["tokens"];
    const TextDeltas all_deltas = DecodeIncrementally(tokenizer, {}, tokens);
    for (int prompt_length = 0; prompt_length <= tokens.size(); ++prompt_length) {
      EXPECT_EQ(DecodeIncrementally(tokenizer, {tokens.begin(), tokens.begin() + prompt_length},
                                    {tokens.begin() + prompt_length, tokens.end()}),
                TextDeltas(all_deltas.begin() + prompt_length, all_deltas.end()));
    }
  });
}

TEST(StreamDecoderTest, EmitsMultiTokenCharacterAtItsLastByte) {
  for (const std::string name : {"llama2", "llama3"}) {
    const auto tokenizer = LoadFixture(name, {{"/normalizer", nullptr}}).value();
    const Tokens tokens = tokenizer->Encode("\U00020BB7", false).value();
    EXPECT_THAT(DecodeIncrementally(*tokenizer, {}, tokens),
                ElementsAre("", "", "", "\U00020BB7", ""))
        << name;
  }
}

TEST(StreamDecoderTest, ReplacesLoneContinuationByteImmediately) {
  for (const std::string name : {"llama2", "llama3"}) {
    const auto tokenizer = LoadFixture(name).value();
    const TokenId continuation = tokenizer->Encode("\U00020BB7", false).value().back();
    EXPECT_THAT(DecodeIncrementally(*tokenizer, {}, {continuation}), ElementsAre("\uFFFD", ""))
        << name;
    EXPECT_EQ(tokenizer->Decode(Tokens{continuation}, true), "\uFFFD") << name;
  }
}

TEST(StreamDecoderTest, DoesNotBufferNewline) {
  EXPECT_THAT(DecodeIncrementally(*LoadFixture("llama2").value(), {},
                                  {GetByteToken('\n'), GetByteToken('\n')}),
              ElementsAre("\n", "\n", ""));
}

TEST(StreamDecoderTest, ReplacesIncompleteCharacterOnce) {
  const Tokens tokens = {GetByteToken(0xe6), GetByteToken(0xb2), GetByteToken('a'),
                         GetByteToken(0xf0)};
  EXPECT_THAT(DecodeIncrementally(*LoadFixture("llama2").value(), {}, tokens),
              ElementsAre("", "", "\uFFFDa", "", "\uFFFD"));
}

TEST(StreamDecoderTest, StripsLeadingSpaceOnlyAtTextStart) {
  const auto tokenizer = LoadFixture("llama2").value();
  const Tokens word_tokens = tokenizer->Encode("water", false).value();
  EXPECT_EQ(JoinDeltas(DecodeIncrementally(*tokenizer, {kBosToken}, word_tokens)), "water");
  EXPECT_EQ(
      JoinDeltas(DecodeIncrementally(
          *tokenizer, {GetByteToken('a'), kEosToken, kEosToken, kEosToken, kEosToken, kBosToken},
          word_tokens)),
      " water");
}

TEST(StreamDecoderTest, EveryDeltaOfRandomTokensIsValidUtf8) {
  for (const std::string name : {"llama2", "llama3"}) {
    const auto tokenizer = LoadFixture(name).value();
    Tokens tokens(20'000);
    for (int i = 0; i < tokens.size(); ++i) tokens[i] = Mix64(i) % 300;
    for (const std::string& delta : DecodeIncrementally(*tokenizer, {}, tokens)) {
      ASSERT_NO_THROW(Json(delta).dump());  // An independent UTF-8 validator.
    }
  }
}

TEST(StreamDecoderTest, MovePreservesIncompleteCharacter) {
  const auto tokenizer = LoadFixture("llama2").value();
  std::string text;
  StreamDecoder source(*tokenizer, {});
  source.Append(GetByteToken(0xc3), text);
  StreamDecoder destination(*tokenizer, {});
  destination = std::move(source);
  destination.Append(GetByteToken(0xa9), text);
  EXPECT_EQ(text, "é");
}

}  // namespace
}  // namespace caravan
