#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <variant>

#include "absl/strings/string_view.h"

namespace caravan {

// Plain messages are logged with spdlog::info, spdlog::warn etc. This header adds records with
// named fields, and configures spdlog's default logger. Functions are thread-safe unless noted.

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };
enum class LogFormat : uint8_t { kText, kJson };

struct LogField {
  // A snake_case literal other than "time", "level" and "message".
  absl::string_view name;
  // A string may contain arbitrary bytes. A double is logged with at most six decimals.
  std::variant<std::string, int64_t, double, bool> value;
};

// Logs one line through spdlog's default logger. In text format it is `message name=value ...`,
// where a string is quoted and escaped unless it matches [A-Za-z0-9_.:/@+-]+. In JSON format each
// field is a member of the line's object.
void LogWithFields(LogLevel level, absl::string_view message, std::span<const LogField> fields);

// Lets a caller skip building the fields of a record that would be discarded.
bool IsLogLevelEnabled(LogLevel level);

struct LogOptions {
  LogLevel level = LogLevel::kInfo;
  LogFormat format = LogFormat::kText;
  // If set, it rewrites each plain message. It is never applied to a record with fields.
  std::string (*rewrite_message)(absl::string_view) = nullptr;
};

// Makes spdlog's default logger write to standard error through a bounded queue, so that logging
// never blocks. Not thread-safe: call it before other threads log.
void ConfigureLogging(const LogOptions& options);

// Waits until the queued lines are written, for at most about two seconds. Call it before the
// process exits. Async-signal-safe.
void FlushLog();

// Logs the error that ends the process, and calls FlushLog. In text format the line is
// "caravan: `message`". Before ConfigureLogging, it is written directly to standard error.
void LogExitError(absl::string_view message);

// The number of lines discarded because standard error was blocked or failed.
int64_t CountDroppedLogLines();

// True if the log is text on a terminal, so that WriteTerminalText may redraw a line.
bool IsLogInteractive();

// Queues `text` verbatim, in order with the log. Requires IsLogInteractive().
void WriteTerminalText(std::string text);

}  // namespace caravan
