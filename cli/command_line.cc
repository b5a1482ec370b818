#include "cli/command_line.h"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/logging.h"
#include "cli/flags/flag_hints.h"
#include "cli/flags/value_flags.h"
#include "cli/parsing/closest_name.h"

namespace caravan {
namespace {

struct CommandDefinition {
  const char* name;
  const char* help;
  CommandHandler (*define_command)(CLI::App&);
};

constexpr auto kCommandDefinitions = std::to_array<CommandDefinition>({
    {"serve", "Serve a model", DefineServeCommand},
    {"generate", "Stream text from a server", DefineGenerateCommand},
    {"chat", "Chat with a server or a model in the terminal", DefineChatCommand},
    {"batch", "Run a JSON Lines file of requests on a model", DefineBatchCommand},
    {"stats", "Show a server's load and its bottleneck", DefineStatsCommand},
    {"events", "Print a server's KV cache events", DefineEventsCommand},
    {"bench", "Measure a server's throughput and latency", DefineBenchCommand},
    {"demo", "Start a server, send it several concurrent requests, and exit", DefineDemoCommand},
    {"random-model", "Write a checkpoint with random weights", DefineRandomModelCommand},
});

// Command names of other programs, and what to use instead.
constexpr auto kCommandSynonyms = std::to_array<std::pair<absl::string_view, absl::string_view>>({
    {"run-batch", "batch"},
    {"complete", "generate"},
    {"run", "serve"},
    {"start", "serve"},
    {"help", "--help"},
    {"version", "--version"},
    {"v", "--version"},
});

[[noreturn]] void ThrowUnknownArgumentError(const std::string& message) {
  throw CLI::ExtrasError(message, CLI::ExitCodes::ExtrasError);
}

}  // namespace

CommandLineParser::CommandLineParser()
    : root_app_("A gRPC and OpenAI-compatible inference server for Llama-family models.",
                "caravan") {
  root_app_.set_version_flag("--version", CARAVAN_VERSION);
  root_app_.require_subcommand(1);
  for (const auto& [name, help, define_command] : kCommandDefinitions) {
    root_app_.add_subcommand(name, help);
    auto app = std::make_unique<CLI::App>(help, absl::StrCat("caravan ", name));
    CommandHandler handler = define_command(*app);
    AddStrictValueParsing(*app);
    commands_.push_back({name, std::move(app), std::move(handler)});
  }
}

CommandHandler CommandLineParser::ParseArguments(std::span<const std::string> arguments) {
  if (arguments.empty()) throw CLI::RequiredError("a command");
  const std::string& first_argument = arguments.front();
  const auto command = std::ranges::find(commands_, first_argument, &Command::name);
  if (command != commands_.end()) {
    selected_app_ = command->app.get();
    ParseFlags(*command->app, arguments.subspan(1));
    return command->handler;
  }
  if (first_argument == "--version") throw CLI::CallForVersion(CARAVAN_VERSION, 0);
  if (first_argument != "--help" && first_argument != "-h") {
    ThrowUnknownArgumentError(DescribeUnknownCommand(first_argument));
  }
  for (const Command& candidate : commands_) {
    if (arguments.size() > 1 && arguments[1] == candidate.name) selected_app_ = candidate.app.get();
  }
  throw CLI::CallForHelp();
}

int CommandLineParser::ReportParseError(const CLI::ParseError& error) const {
  if (error.get_exit_code() == 0) return selected_app_->exit(error);
  const std::string message = error.what();
  const bool has_final_punctuation = message.ends_with('.') || message.ends_with('?');
  LogExitError(absl::StrCat(message, has_final_punctuation ? "" : ".", " See `",
                            selected_app_->get_name(), " --help`."));
  return error.get_exit_code();
}

std::string CommandLineParser::DescribeUnknownCommand(const std::string& argument) const {
  std::vector<std::string> names = {"--help", "--version"};
  for (const Command& command : commands_) names.push_back(command.name);
  std::optional<std::string> suggestion = FindClosestName(argument, names);
  for (const auto& [synonym, name] : kCommandSynonyms) {
    if (NormalizeName(argument) == synonym) suggestion = std::string(name);
  }
  const std::string description =
      argument.starts_with('-')
          ? absl::StrCat("expected a command before ", argument.substr(0, argument.find('=')), ".")
          : absl::StrCat("unknown command \"", argument, "\".");
  if (suggestion) return absl::StrCat(description, " Did you mean `caravan ", *suggestion, "`?");
  return absl::StrCat(description, " The commands are ",
                      absl::StrJoin(std::span(names).subspan(2), ", "), ".");
}

void CommandLineParser::ParseFlags(CLI::App& app, std::span<const std::string> arguments) const {
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::ParseError&) {
    if (std::ranges::contains(arguments, "--help") || std::ranges::contains(arguments, "-h")) throw;
    // An unknown flag takes precedence, because it may have caused the error: CLI11 parses its
    // value as a positional argument, and -hf as -h -f.
    const std::optional<std::string> flag = FindUnknownFlag(app, arguments);
    if (!flag) throw;
    std::vector<const CLI::App*> apps;
    apps.reserve(commands_.size());
    for (const Command& command : commands_) apps.push_back(command.app.get());
    const std::optional<std::string> hint = GetUnknownFlagHint(app, *flag, apps);
    ThrowUnknownArgumentError(absl::StrCat("unknown flag ", *flag, ".", hint ? " " + *hint : ""));
  } catch (const std::out_of_range&) {
    // CLI11 converts the value of a negated flag with std::stoll before any validator runs.
    throw CLI::ValidationError("the value of a Boolean flag must be true or false");
  }
}

}  // namespace caravan
