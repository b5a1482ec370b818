#include "base/logging.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "base/log_writer.h"
#include "base/spdlog.h"
#include "base/text.h"
#include "base/utf8.h"
#include "spdlog/details/null_mutex.h"
#include "spdlog/sinks/base_sink.h"

namespace caravan {
namespace {

constexpr int64_t kLogQueueBytes = 4 << 20;
constexpr std::chrono::milliseconds kLogFlushTimeout(1000);

// A record with this address as its source function has a payload that is already escaped and in
// the current format. Message text cannot forge the marker.
constexpr char kFormattedPayloadMarker[] = "LogWithFields";

std::atomic<LogFormat> log_format = LogFormat::kText;
std::atomic<bool> log_is_on_terminal = false;

// Never destroyed: its thread may be blocked, and libraries' threads may log during exit.
std::atomic<LogWriter*> log_writer = nullptr;

spdlog::level::level_enum ToSpdlogLevel(LogLevel level) {
  switch (level) {
    case LogLevel::kDebug:
      return spdlog::level::debug;
    case LogLevel::kInfo:
      return spdlog::level::info;
    case LogLevel::kWarning:
      return spdlog::level::warn;
    case LogLevel::kError:
      return spdlog::level::err;
  }
  std::unreachable();
}

// Returns a JSON string literal. Unlike a JSON library, it also escapes DEL, the C1 controls and
// the Unicode line separators, on which terminals and log collectors act.
std::string QuoteLogString(absl::string_view bytes) {
  std::string valid_text;
  Utf8Sanitizer sanitizer;
  sanitizer.Append(bytes, valid_text);
  sanitizer.Flush(valid_text);
  std::string quoted_text = "\"";
  for (absl::string_view text = valid_text; !text.empty();) {
    const absl::string_view character = GetFirstCharacter(text);
    text.remove_prefix(character.size());
    if (character == "\"" || character == "\\") {
      absl::StrAppend(&quoted_text, "\\", character);
    } else if (EscapeControlCharacters(character) != character) {
      absl::StrAppendFormat(&quoted_text, "\\u%04x",
                            static_cast<uint32_t>(DecodeCodePoint(character)));
    } else {
      absl::StrAppend(&quoted_text, character);
    }
  }
  return quoted_text + '"';
}

bool CanOmitQuotes(absl::string_view text) {
  return !text.empty() && absl::c_all_of(text, [](char character) {
    return absl::ascii_isalnum(character) || absl::StrContains("_-.:/@+", character);
  });
}

struct FieldValueFormatter {
  std::string operator()(const std::string& text) const {
    return format == LogFormat::kText && CanOmitQuotes(text) ? text : QuoteLogString(text);
  }
  std::string operator()(int64_t number) const { return absl::StrCat(number); }
  std::string operator()(double number) const {
    if (!std::isfinite(number)) return "null";
    std::string digits = absl::StrFormat("%.6f", number);
    digits.erase(digits.find_last_not_of('0') + 1);
    return std::string(absl::StripSuffix(digits, "."));
  }
  std::string operator()(bool value) const { return value ? "true" : "false"; }

  LogFormat format;
};

// Returns the part of a line that follows the time and the level.
std::string FormatLogPayload(absl::string_view message, std::span<const LogField> fields = {}) {
  const LogFormat format = log_format;
  const bool is_json = format == LogFormat::kJson;
  std::string payload = is_json ? absl::StrCat(R"("message":)", QuoteLogString(message))
                                : EscapeControlCharacters(message);
  for (const LogField& field : fields) {
    absl::StrAppend(&payload, is_json ? ",\"" : " ", field.name, is_json ? "\":" : "=",
                    std::visit(FieldValueFormatter{format}, field.value));
  }
  return payload;
}

std::string FormatLogLine(spdlog::log_clock::time_point time, spdlog::level::level_enum level,
                          absl::string_view payload) {
  const absl::Time absl_time = absl::FromChrono(time);
  std::string level_name = spdlog::level::to_string_view(level).data();
  if (log_format == LogFormat::kJson) {
    return absl::StrCat(R"({"time":")",
                        absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl_time, absl::UTCTimeZone()),
                        R"(","level":")", level_name, "\",", payload, "}\n");
  }
  if (log_is_on_terminal && level >= spdlog::level::warn) {
    // Bold yellow or bold red.
    level_name = absl::StrCat(level == spdlog::level::warn ? "\033[1;33m" : "\033[1;31m",
                              level_name, "\033[m");
  }
  static const absl::TimeZone kLocalTimeZone = absl::LocalTimeZone();
  return absl::StrCat(absl::FormatTime("%Y-%m-%d %H:%M:%E3S ", absl_time, kLocalTimeZone),
                      level_name, " ", payload, "\n");
}

std::string FormatDropReport(int64_t num_dropped_lines) {
  const LogField fields[] = {{"dropped_lines", num_dropped_lines}};
  return FormatLogLine(
      spdlog::log_clock::now(), spdlog::level::warn,
      FormatLogPayload("Dropped log lines, because standard error was not writable", fields));
}

class LogWriterSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  explicit LogWriterSink(const LogOptions& options) : options_(options) {}

 private:
  void sink_it_(const spdlog::details::log_msg& record) override {
    std::string payload(record.payload.data(), record.payload.size());
    if (record.source.funcname != kFormattedPayloadMarker) {
      if (options_.rewrite_message != nullptr) payload = options_.rewrite_message(payload);
      payload = FormatLogPayload(payload);
    }
    log_writer.load()->Enqueue(FormatLogLine(record.time, record.level, payload),
                               record.level >= spdlog::level::err ? LogWriter::Priority::kHigh
                                                                  : LogWriter::Priority::kLow);
  }

  void flush_() override { FlushLog(); }

  const LogOptions options_;
};

}  // namespace

void LogWithFields(LogLevel level, absl::string_view message, std::span<const LogField> fields) {
  if (!IsLogLevelEnabled(level)) return;
  const std::string payload = FormatLogPayload(message, fields);
  spdlog::default_logger_raw()->log({"", 0, kFormattedPayloadMarker}, ToSpdlogLevel(level),
                                    spdlog::string_view_t(payload));
}

bool IsLogLevelEnabled(LogLevel level) { return spdlog::should_log(ToSpdlogLevel(level)); }

void ConfigureLogging(const LogOptions& options) {
  const char* const terminal_type = std::getenv("TERM");
  log_format = options.format;
  log_is_on_terminal = isatty(STDERR_FILENO) != 0 &&
                       (terminal_type == nullptr || absl::string_view(terminal_type) != "dumb");
  if (log_writer == nullptr) {
    log_writer = new LogWriter(STDERR_FILENO, kLogQueueBytes, FormatDropReport);
  }
  auto logger =
      std::make_shared<spdlog::logger>("caravan", std::make_shared<LogWriterSink>(options));
  logger->set_level(ToSpdlogLevel(options.level));
  // spdlog's own error handler writes to standard error synchronously.
  logger->set_error_handler([](const std::string& message) {
    log_writer.load()->Enqueue(
        FormatLogLine(spdlog::log_clock::now(), spdlog::level::err, FormatLogPayload(message)),
        LogWriter::Priority::kLow);
  });
  spdlog::set_default_logger(std::move(logger));
}

void FlushLog() {
  if (LogWriter* const writer = log_writer) writer->Flush(kLogFlushTimeout);
}

void LogExitError(absl::string_view message) {
  const std::string payload = FormatLogPayload(message);
  std::string line = log_format == LogFormat::kJson
                         ? FormatLogLine(spdlog::log_clock::now(), spdlog::level::err, payload)
                         : absl::StrCat("caravan: ", payload, "\n");
  if (LogWriter* const writer = log_writer) {
    writer->Enqueue(std::move(line), LogWriter::Priority::kHigh);
    FlushLog();
  } else {
    std::fputs(line.c_str(), stderr);
  }
}

int64_t CountDroppedLogLines() {
  const LogWriter* const writer = log_writer;
  return writer == nullptr ? 0 : writer->num_dropped_lines();
}

bool IsLogInteractive() {
  return log_is_on_terminal && log_format == LogFormat::kText && IsLogLevelEnabled(LogLevel::kInfo);
}

void WriteTerminalText(std::string text) {
  log_writer.load()->Enqueue(std::move(text), LogWriter::Priority::kLow);
}

}  // namespace caravan

#if FMT_VERSION / 10000 == 9
template void fmt::detail::vformat_to<char>(fmt::detail::buffer<char>&, fmt::string_view,
                                            fmt::format_args, fmt::detail::locale_ref);
#endif
