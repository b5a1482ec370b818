#include "cli/support/process_logging.h"

#include <csignal>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <thread>

#include "absl/base/internal/raw_logging.h"
#include "caravan/v1/inference.pb.h"
#include "cli/support/log_rate_limiter.h"
#include "grpc/support/log.h"
#include "spdlog/spdlog.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(LogRateLimiterTest, AdmitsOneMessagePerIntervalAndLocationAndCountsSuppressedMessages) {
  LogRateLimiter limiter(absl::Seconds(60));
  const auto admit_message = [&](const char* file, int line, int time_seconds) {
    return limiter.AdmitMessage(file, line, absl::FromUnixSeconds(time_seconds));
  };
  EXPECT_EQ(admit_message("a.cc", 1, 0), 0);
  EXPECT_EQ(admit_message("a.cc", 1, 0), std::nullopt);
  EXPECT_EQ(admit_message("a.cc", 1, 59), std::nullopt);
  EXPECT_EQ(admit_message("a.cc", 2, 59), 0);
  EXPECT_EQ(admit_message("b.cc", 1, 59), 0);
  EXPECT_EQ(admit_message("a.cc", 1, 60), 2);
  EXPECT_EQ(admit_message("a.cc", 1, 120), 0);
}

// Initializes logging in a child process, calls `function`, and expects SIGABRT and a log that
// matches `expected_pattern`.
// NOLINTNEXTLINE(readability-function-size): the check counts the nesting inside EXPECT_EXIT.
void ExpectAbortWithLog(void (*function)(), const char* expected_pattern) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A forked child would lack the log's thread.
  EXPECT_EXIT((InitializeProcessLogging(), function()), testing::KilledBySignal(SIGABRT),
              expected_pattern);
}

TEST(ProcessLoggingTest, FlushesAGrpcAssertionBeforeTheAbort) {
  ExpectAbortWithLog(
      [] {
        gpr_log_verbosity_init();
        GPR_ASSERT(std::getenv("") != nullptr);
      },
      "error gRPC: assertion failed");
}

TEST(ProcessLoggingTest, LogsARepeatedProtobufErrorOnce) {
  ExpectAbortWithLog(
      [] {
        for (int i = 0; i < 100; ++i) v1::GenerateRequest().ParseFromString("\x0a\x01\xff");
        std::abort();
      },
      "^[^\n]* warning Protobuf: [^\n]*invalid UTF-8[^\n]*\n$");
}

TEST(ProcessLoggingTest, LogsAnUncaughtException) {
  ExpectAbortWithLog([] { std::thread([] { throw std::runtime_error("injected"); }).join(); },
                     "error uncaught exception: injected");
}

TEST(ProcessLoggingTest, LimitsRepeatedAbseilRecordsAndLogsAFatalRecord) {
  ExpectAbortWithLog(
      [] {
        spdlog::info("`num_threads` is 3");
        for (int i = 0; i < 100; ++i) ABSL_RAW_LOG(WARNING, "repeated");
        static_cast<void>(*absl::StatusOr<int>(absl::InternalError("injected")));
      },
      "info --threads is 3\n[^\n]* warning Abseil: WARNING at [^\n]*\n"
      "[^\n]* error Abseil: [^\n]*injected");
}

}  // namespace
}  // namespace caravan
