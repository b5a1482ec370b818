// The input and output files of `caravan batch`, without a model.

#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "base/status.h"
#include "cli/batch/output_file.h"
#include "cli/batch/request_line.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

class BatchFilesTest : public testing::Test {
 protected:
  std::vector<FileLine> WriteAndReadLines(const std::string& contents, size_t max_line_bytes) {
    EXPECT_OK(WriteFile(input_path_, contents));
    LineReader reader = LineReader::Open(input_path_, max_line_bytes).value();
    std::vector<FileLine> lines;
    while (const std::optional<FileLine> line = reader.ReadNonBlankLine().value()) {
      lines.push_back(*line);
    }
    return lines;
  }

  // Appends a result for each remaining line. The result of the line "bad" is an error. Returns the
  // error count.
  absl::StatusOr<int64_t> RunBatch(const std::string& input_text,
                                   const std::string& settings = "settings") {
    RETURN_IF_ERROR(WriteFile(input_path_, input_text));
    ASSIGN_OR_RETURN(BatchInputFile input, BatchInputFile::Open(input_path_, settings));
    ASSIGN_OR_RETURN(BatchOutputFile output, BatchOutputFile::OpenAndResume(output_path_, input));
    while (const std::optional<BatchLine> line = input.ReadLine().value()) {
      const bool is_error = line->text == "bad";
      RETURN_IF_ERROR(output.AppendResult(
          absl::StrCat(kBatchResultLinePrefix, line->result_id, R"(","line":1,"text":"é)",
                       line->text, R"(","error":)", is_error ? "{}" : "null", "}\n"),
          is_error));
    }
    EXPECT_EQ(output.result_count(), input.line_count());
    return output.error_count();
  }

  std::string ReadOutput() const { return ReadFile(output_path_).value(); }

  const TempDirectory directory_;
  const std::filesystem::path input_path_ = directory_.path() / "input";
  const std::filesystem::path output_path_ = directory_.path() / "output";
};

TEST_F(BatchFilesTest, ReaderCountsLinesWithEveryLineEnding) {
  EXPECT_THAT(
      WriteAndReadLines("\uFEFFa \r\n\r\nb\rc\n \n123456789\nd", 8),
      ElementsAre(FieldsAre(1, 0, "a", true, false), FieldsAre(3, 9, "b", true, false),
                  FieldsAre(4, 11, "c", true, false), FieldsAre(6, 15, "12345678", true, true),
                  FieldsAre(7, 25, "d", false, false)));
}

TEST_F(BatchFilesTest, ReaderHandlesCrlfAtAnyOffsetFromItsBufferBoundary) {
  for (int length = (1 << 16) - 3; length <= (1 << 16) + 1; ++length) {
    const std::string text(length, 'a');
    EXPECT_THAT(WriteAndReadLines(text + "\r\nb", 1 << 20),
                ElementsAre(FieldsAre(1, 0, text, true, false),
                            FieldsAre(2, length + 2, "b", false, false)));
  }
}

TEST_F(BatchFilesTest, RejectsAFileThatIsNotJsonLinesBeforeCreatingTheOutput) {
  using std::string_literals::operator""s;
  EXPECT_ERROR(RunBatch(" \n"), kInvalidArgument, "has no requests");
  EXPECT_ERROR(RunBatch("\xFF\xFE{\0"s), kInvalidArgument, "is UTF-16");
  EXPECT_ERROR(RunBatch("{\0\"\0"s), kInvalidArgument, "is UTF-16");
  EXPECT_ERROR(RunBatch("\x1F\x8B\x08"), kInvalidArgument, "gzip");
  EXPECT_ERROR(RunBatch("[\n  \"a\"\n]"), kInvalidArgument, "jq -c '.[]'");
  EXPECT_FALSE(PathExists(output_path_));
}

TEST_F(BatchFilesTest, ResumesAfterAnInterruptionAtEveryByte) {
  const std::string input = "a\nbad\na\n";
  ASSERT_OK(RunBatch(input));
  const std::string expected_output = ReadOutput();
  for (size_t length = 0; length <= expected_output.size(); ++length) {
    for (const int num_zero_bytes : {0, 300}) {
      if (length == 0 && num_zero_bytes > 0) continue;
      ASSERT_OK(WriteFile(output_path_,
                          expected_output.substr(0, length) + std::string(num_zero_bytes, '\0')));
      EXPECT_EQ(RunBatch(input), absl::StatusOr<int64_t>(1)) << length;
      ASSERT_EQ(ReadOutput(), expected_output) << length;
    }
  }
}

TEST_F(BatchFilesTest, ResumesWithAppendedLinesAndOtherLineEndings) {
  ASSERT_OK(RunBatch("a\nb\nc\n"));
  const std::string expected_output = ReadOutput();
  std::filesystem::remove(output_path_);
  ASSERT_OK(RunBatch("a\nb"));
  ASSERT_OK(RunBatch("\uFEFFa\r\n\r\nb\r\nc"));
  EXPECT_EQ(ReadOutput(), expected_output);
}

TEST_F(BatchFilesTest, LeavesTheResultsOfAnotherInputUnchanged) {
  ASSERT_OK(RunBatch("a\nb\n"));
  const std::string results = ReadOutput();
  for (const std::string& output :
       {results, results + R"({"id)", results.substr(0, results.size() - 1)}) {
    ASSERT_OK(WriteFile(output_path_, output));
    EXPECT_ERROR(RunBatch("a\n\nc\n"), kFailedPrecondition, "different input than line 3");
    EXPECT_ERROR(RunBatch("b\na\n"), kFailedPrecondition, "different input than line 1");
    EXPECT_ERROR(RunBatch("a\n"), kFailedPrecondition, "is shorter");
    EXPECT_ERROR(RunBatch("a\nb\n", "other"), kFailedPrecondition, "another value of --model");
    EXPECT_EQ(ReadOutput(), output);
  }
}

TEST_F(BatchFilesTest, LeavesAnyOtherFileUnchanged) {
  for (const std::string& output : std::vector<std::string>{
           "notes", "notes\n", "{}", R"({"id":"batch_req_1"})", R"({"a": )", {'\0', 'a'}}) {
    ASSERT_OK(WriteFile(output_path_, output));
    EXPECT_ERROR(RunBatch("a\n"), kFailedPrecondition, "is not a result of `caravan batch`");
    EXPECT_EQ(ReadOutput(), output);
  }
}

TEST_F(BatchFilesTest, RejectsALockedOutputAndTheInputAsOutput) {
  ASSERT_OK(RunBatch("a\n"));
  BatchInputFile input = BatchInputFile::Open(input_path_, "settings").value();
  EXPECT_ERROR(BatchOutputFile::OpenAndResume(input_path_, input), kInvalidArgument, "same file");
  const auto output = BatchOutputFile::OpenAndResume(output_path_, input);
  ASSERT_OK(output);
  EXPECT_ERROR(RunBatch("a\nb\n"), kFailedPrecondition, "another process is writing");
}

BatchRequest ParseRequestText(const std::string& text, std::optional<double> temperature = {}) {
  return ParseBatchRequest({.line_number = 7, .text = text},
                           {.max_tokens = 5, .temperature = temperature});
}

auto IsBatchRequest(const std::string& custom_id_json, OpenAiEndpoint endpoint,
                    const std::string& body) {
  return FieldsAre(custom_id_json, endpoint, absl::StatusOr<std::string>(body));
}

TEST(BatchRequestTest, PassesAnOpenAiBodyWithItsKeyOrderAndWithoutDefaults) {
  EXPECT_THAT(ParseRequestText(R"({"custom_id": "é", "method": "POST", )"
                               R"("url": "/v1/chat/completions", "body": {"z": 1, "a": 2}})"),
              IsBatchRequest(R"("é")", OpenAiEndpoint::kChatCompletions, R"({"z":1,"a":2})"));
}

TEST(BatchRequestTest, AppliesDefaultsToPlainPrompts) {
  using enum OpenAiEndpoint;
  EXPECT_THAT(ParseRequestText(R"("a")"),
              IsBatchRequest(R"("line-7")", kCompletions,
                             R"({"prompt":"a","max_tokens":5,"temperature":0.0})"));
  EXPECT_THAT(
      ParseRequestText(R"({"custom_id": 3, "prompt": null, "prompt_token_ids": [1], "seed": 2})"),
      IsBatchRequest("3", kCompletions,
                     R"({"prompt":[1],"seed":2,"max_tokens":5,"temperature":1.0})"));
  EXPECT_THAT(ParseRequestText(R"({"messages": [], "max_completion_tokens": 9})", 0.5),
              IsBatchRequest(R"("line-7")", kChatCompletions,
                             R"({"messages":[],"max_completion_tokens":9,"temperature":0.5})"));
}

TEST(BatchRequestTest, ErrorsNameTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"prompt": )", "not valid JSON: parse error at column"},
      {"\"caf\xE9\"", "not UTF-8"},
      {std::string("\"a\"\0b", 5), "byte 4 is 0x00"},
      {"[1]", "expected a string or an object"},
      {std::string(1000, '[') + std::string(1000, ']'), "levels deep"},
      {R"({"text": "a"})", "expected exactly one of"},
      {R"({"prompt": "a", "messages": []})", "expected exactly one of"},
      {R"({"prompt": "a", "custom_id": [1]})", "custom_id must be a string or an integer"},
      {R"({"prompt": "a", "stream": true})", "stream must be false"},
      {R"({"url": "/v1/embeddings", "body": {}})", R"(not "/v1/embeddings")"},
      {R"({"url": "/v1/completions", "method": "GET", "body": {}})", R"(not "GET")"},
      {R"({"url": "/v1/completions"})", "body must be an object, not null"},
      {R"({"url": "/v1/completions", "body": {}, "seed": 1})", R"(unknown key "seed")"},
  };
  for (const auto& [text, expected_error] : cases) {
    EXPECT_ERROR(ParseRequestText(text).body, kInvalidArgument, expected_error) << text;
  }
  EXPECT_EQ(ParseRequestText(R"({"custom_id": "a"})").custom_id_json, R"("a")");
  EXPECT_ERROR(ParseBatchRequest({.text = "{}", .is_truncated = true}, {}).body, kInvalidArgument,
               "exceeds the limit of 4194304 bytes");
}

}  // namespace
}  // namespace caravan
