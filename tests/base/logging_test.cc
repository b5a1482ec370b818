#include "base/logging.h"

#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "spdlog/spdlog.h"
#include "tests/support/log_capture.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

constexpr absl::string_view kInjectionText = "a\" b=1\\\n\x1b[2J\x7f\u2028{}%s é\xff";

void LogEachFieldType() {
  const std::vector<LogField> fields = {{"word", "chatcmpl-1.a"},
                                        {"text", std::string(kInjectionText)},
                                        {"empty", ""},
                                        {"count", int64_t{-100}},
                                        {"seconds", 0.25},
                                        {"whole", 100.0},
                                        {"undefined", NAN},
                                        {"streamed", true}};
  LogWithFields(LogLevel::kInfo, "Request finished", fields);
}

TEST(LoggingTest, TextFormatQuotesEmptyStringsAndStringsWithSpecialCharacters) {
  const std::string line = CaptureLogOutput({}, LogEachFieldType);
  EXPECT_THAT(line, testing::ContainsRegex("^[0-9-]{10} [0-9:]{8}\\.[0-9]{3} info Request"));
  EXPECT_THAT(line,
              testing::EndsWith(
                  " Request finished word=chatcmpl-1.a "
                  "text=\"a\\\" b=1\\\\\\u000a\\u001b[2J\\u007f\\u2028{}%s é\uFFFD\" "
                  "empty=\"\" count=-100 seconds=0.25 whole=100 undefined=null streamed=true\n"));
}

TEST(LoggingTest, JsonFormatHasOneTypedMemberPerField) {
  const std::string line = CaptureLogOutput({.format = LogFormat::kJson}, LogEachFieldType);
  EXPECT_EQ(line.find_first_of("\n\x1b\x7f"), line.size() - 1);
  Json record = Json::parse(line);
  EXPECT_THAT(record["time"].get<std::string>(),
              testing::MatchesRegex("[0-9-]{10}T[0-9:]{8}\\.[0-9]{3}Z"));
  record.erase("time");
  const Json expected = {{"level", "info"},
                         {"message", "Request finished"},
                         {"word", "chatcmpl-1.a"},
                         {"text", absl::StrReplaceAll(kInjectionText, {{"\xff", "\uFFFD"}})},
                         {"empty", ""},
                         {"count", -100},
                         {"seconds", 0.25},
                         {"whole", 100},
                         {"undefined", nullptr},
                         {"streamed", true}};
  EXPECT_EQ(record, expected);
}

TEST(LoggingTest, PlainMessageCannotAddJsonMembers) {
  const std::string message = R"("message":"a","tenant":"b")";
  const Json record = Json::parse(
      CaptureLogOutput({.format = LogFormat::kJson}, [&] { spdlog::warn("{}", message); }));
  EXPECT_EQ(record.size(), 3);
  EXPECT_EQ(record.at("level"), "warning");
  EXPECT_EQ(record.at("message"), message);
}

TEST(LoggingTest, RewritesPlainMessagesButNotFields) {
  const auto rewrite_message = [](absl::string_view message) {
    return absl::StrReplaceAll(message, {{"old", "new"}});
  };
  const std::string text = CaptureLogOutput({.rewrite_message = rewrite_message}, [] {
    spdlog::info("old\nline");
    const LogField fields[] = {{"request_id", "old"}};
    LogWithFields(LogLevel::kInfo, "Finished", fields);
  });
  EXPECT_THAT(text, testing::HasSubstr(" info new\\nline\n"));
  EXPECT_THAT(text, testing::EndsWith(" info Finished request_id=old\n"));
}

TEST(LoggingTest, DiscardsRecordsBelowTheLevelButNotTheExitError) {
  const std::string text = CaptureLogOutput({.level = LogLevel::kError}, [] {
    EXPECT_FALSE(IsLogLevelEnabled(LogLevel::kWarning));
    spdlog::warn("discarded");
    LogWithFields(LogLevel::kWarning, "discarded", {});
    LogExitError("a\nb");
  });
  EXPECT_EQ(text, "caravan: a\\nb\n");
}

}  // namespace
}  // namespace caravan
