#pragma once

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "cli/commands.h"
#include "cli/flags/value_flags.h"
#include "gtest/gtest.h"
#include "tests/support/log_capture.h"
#include "tests/support/testing.h"

namespace caravan {

using ArgumentList = std::vector<std::string>;

struct CommandResult {
  absl::Status status;
  std::string stdout_text;
  std::string stderr_text;
};

inline ArgumentList SplitArguments(absl::string_view command_line) {
  return absl::StrSplit(command_line, ' ');
}

inline void ParseArguments(CLI::App& app, ArgumentList arguments) {
  AddStrictValueParsing(app);
  std::ranges::reverse(arguments);  // CLI11 takes `arguments` in reverse order.
  app.parse(arguments);
}

inline void ReplaceStandardInput(const std::string& contents) {
  const TempDirectory directory;
  ASSERT_OK(WriteFile(directory.path() / "input", contents));
  ASSERT_NE(std::freopen((directory.path() / "input").c_str(), "r", stdin), nullptr);
  std::cin.clear();
}

inline CommandResult RunAndCaptureOutput(const CommandHandler& handler) {
  testing::internal::CaptureStdout();
  CommandResult result;
  result.stderr_text = CaptureLogOutput({}, [&] { result.status = handler(); });
  result.stdout_text = testing::internal::GetCapturedStdout();
  return result;
}

// Runs a client command in this process, with `--address address` before `arguments`.
inline CommandResult RunClientCommand(CommandHandler (*define_command)(CLI::App&),
                                      const std::string& address, ArgumentList arguments) {
  CLI::App app;
  const CommandHandler handler = define_command(app);
  arguments.insert(arguments.begin(), {"--address", address});
  ParseArguments(app, arguments);
  return RunAndCaptureOutput(handler);
}

}  // namespace caravan
