#include "cli/support/process_logging.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <exception>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/internal/raw_logging.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/spdlog.h"
#include "cli/flags/flag_names.h"
#include "cli/support/log_rate_limiter.h"
#include "google/protobuf/stubs/logging.h"
#include "grpc/support/log.h"

namespace caravan {
namespace {

// Libraries log about malformed input, which callers without credentials can send repeatedly.
constexpr absl::Duration kLibraryLogInterval = absl::Minutes(1);
constexpr size_t kMaxLibraryMessageBytes = 1000;

struct LibraryLog {
  std::shared_ptr<spdlog::logger> logger;
  LogRateLimiter rate_limiter{kLibraryLogInterval};
};

// Never destroyed, because gRPC's threads may log while the process exits.
LibraryLog& GetLibraryLog() {
  static auto* const library_log = new LibraryLog;
  return *library_log;
}

void LogLibraryMessage(absl::string_view library_name, bool is_fatal, const char* file, int line,
                       absl::string_view message) {
  LibraryLog& library_log = GetLibraryLog();
  const std::optional<int64_t> num_suppressed_messages =
      library_log.rate_limiter.AdmitMessage(file, line, GetMonotonicTime());
  if (!num_suppressed_messages) return;
  std::string text = absl::StrCat(library_name, ": ", message.substr(0, kMaxLibraryMessageBytes));
  if (*num_suppressed_messages > 0) {
    absl::StrAppend(&text, " (", *num_suppressed_messages, " similar messages were suppressed)");
  }
  library_log.logger->log(is_fatal ? spdlog::level::err : spdlog::level::warn, "{}", text);
}

void LogGrpcRecord(gpr_log_func_args* record) {
  // gRPC emits lower severities only if GRPC_VERBOSITY requests them.
  if (record->severity != GPR_LOG_SEVERITY_ERROR) {
    GetLibraryLog().logger->info("gRPC: {}", record->message);
    return;
  }
  LogLibraryMessage("gRPC", absl::StartsWith(record->message, "assertion failed"), record->file,
                    record->line, record->message);
}

void LogProtobufRecord(google::protobuf::LogLevel level, const char* file, int line,
                       const std::string& message) {
  LogLibraryMessage("Protobuf", level == google::protobuf::LOGLEVEL_FATAL, file, line, message);
}

void LogAbseilRecord(absl::LogSeverity severity, const char* file, int line,
                     const std::string& message) {
  const bool is_fatal = severity == absl::LogSeverity::kFatal;
  LogLibraryMessage("Abseil", is_fatal, file, line, message);
  if (is_fatal) std::abort();
}

// Abseil formats a raw record only to write it synchronously, so only its location is logged.
bool FilterAbseilRawRecord(absl::LogSeverity severity, const char* file, int line,
                           char** /*buffer*/, int* /*buffer_size*/) {
  const bool is_fatal = severity == absl::LogSeverity::kFatal;
  LogLibraryMessage("Abseil", is_fatal, file, line,
                    absl::StrCat(absl::LogSeverityName(severity), " at ", file, ":", line));
  return false;
}

// The default handler writes to standard error synchronously.
[[noreturn]] void LogExceptionAndAbort() {
  std::string description = "std::terminate was called";
  try {
    if (const std::exception_ptr exception = std::current_exception()) {
      std::rethrow_exception(exception);
    }
  } catch (const std::exception& exception) {
    description = absl::StrCat("uncaught exception: ", exception.what());
  } catch (...) {
    description = "uncaught exception of unknown type";
  }
  GetLibraryLog().logger->error("{}", description);
  std::abort();
}

void FlushLogAndReraise(int signal_number) {
  FlushLog();
  std::signal(signal_number, SIG_DFL);
  std::raise(signal_number);
}

// Otherwise the next file or socket to be opened would receive the log.
void ReserveStandardErrorDescriptor() {
  if (fcntl(STDERR_FILENO, F_GETFD) >= 0) return;
  const int descriptor = open("/dev/null", O_WRONLY);
  if (descriptor == STDERR_FILENO) return;
  dup2(descriptor, STDERR_FILENO);
  close(descriptor);
}

}  // namespace

void InitializeProcessLogging() {
  ReserveStandardErrorDescriptor();
  SetProcessLogOptions({});
  gpr_set_log_function(LogGrpcRecord);
  google::protobuf::SetLogHandler(LogProtobufRecord);
  // Debian's Abseil has no public logging API.
  absl::raw_logging_internal::RegisterInternalLogFunction(LogAbseilRecord);
  absl::raw_logging_internal::RegisterLogFilterAndPrefixHook(FilterAbseilRawRecord);
  std::set_terminate(LogExceptionAndAbort);
  std::signal(SIGABRT, FlushLogAndReraise);
}

void SetProcessLogOptions(LogOptions options) {
  options.rewrite_message = ReplaceOptionNames;
  ConfigureLogging(options);
  GetLibraryLog().logger = spdlog::default_logger();
}

}  // namespace caravan
