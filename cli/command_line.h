#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "cli/commands.h"

namespace caravan {

// Selects a command and parses its flags. Each command is a root CLI::App, because CLI11 2.1 reads
// a config file only for the root.
class CommandLineParser {
 public:
  CommandLineParser();

  // `arguments` excludes the program name. The result must not outlive this object. Throws a
  // CLI::ParseError for an invalid command line, and for --help and --version.
  CommandHandler ParseArguments(std::span<const std::string> arguments);

  // Prints the help, the version or the message for an exception from ParseArguments, and returns
  // the exit status.
  int ReportParseError(const CLI::ParseError& error) const;

 private:
  struct Command {
    std::string name;
    std::unique_ptr<CLI::App> app;
    CommandHandler handler;
  };

  std::string DescribeUnknownCommand(const std::string& argument) const;
  void ParseFlags(CLI::App& app, std::span<const std::string> arguments) const;

  CLI::App root_app_;  // Handles only --help and --version.
  std::vector<Command> commands_;
  const CLI::App* selected_app_ = &root_app_;
};

}  // namespace caravan
