#include <csignal>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/cord.h"
#include "base/files.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "cli/batch/batch_runner.h"
#include "cli/commands.h"
#include "cli/flags/server_flags.h"
#include "cli/support/model_loading.h"
#include "server/heap_trimmer.h"

namespace caravan {
namespace {

struct BatchFlags {
  std::string input_path;
  std::string output_path;
  PlainPromptDefaults defaults = {.max_tokens = kDefaultCommandMaxTokens};
  EngineOptions engine;
};

// Serializes the flags that must not change when a run is resumed, because they affect the results.
absl::StatusOr<std::string> SerializeResultSettings(const BatchFlags& flags) {
  const EngineOptions& engine = flags.engine;
  std::error_code error;
  const std::string model_directory = std::filesystem::canonical(engine.model, error);
  std::string chat_template;
  if (!engine.chat_template.empty()) {
    ASSIGN_OR_RETURN(chat_template, ReadFile(engine.chat_template));
  }
  std::string adapters;
  for (const auto& [name, source] : engine.adapters)
    absl::StrAppend(&adapters, "\n", name, "=", source);
  return absl::StrFormat("%s\n%s\n%s %d %d %d %.17g\n%s%s", error ? engine.model : model_directory,
                         engine.revision.empty() ? "main" : engine.revision,
                         engine.weight_dtype.transform(GetDTypeName).value_or("auto"),
                         std::to_underlying(engine.kv_cache_dtype),
                         engine.max_attention_window.value_or(0), flags.defaults.max_tokens,
                         flags.defaults.temperature.value_or(-1), chat_template, adapters);
}

absl::Status RunBatchCommand(const BatchFlags& flags) {
  // A closed pipe and a file size limit then cause write errors, which are reported.
  for (const int signal_number : {SIGPIPE, SIGXFSZ}) std::signal(signal_number, SIG_IGN);
  ASSIGN_OR_RETURN(const std::string settings, SerializeResultSettings(flags));
  ASSIGN_OR_RETURN(BatchInputFile input, BatchInputFile::Open(flags.input_path, settings));
  ASSIGN_OR_RETURN(BatchOutputFile output,
                   BatchOutputFile::OpenAndResume(flags.output_path, input));
  if (output.result_count() > 0) {
    spdlog::info("Resuming: {} already has {} results", flags.output_path, output.result_count());
  }
  if (output.result_count() != input.line_count()) {
    ConfigureAllocator();
    ASSIGN_OR_RETURN(const LoadedModel model, LoadModelAndLogSummary(flags.engine));
    absl::Status status = RunBatchRequests(model, flags.defaults, input, output);
    status.Update(output.Sync());
    if (!status.ok()) {
      return {status.code(), absl::StrFormat("%s. Repeat the command to resume after %d results",
                                             status.message(), output.result_count())};
    }
  }
  if (output.error_count() == 0) {
    spdlog::info("{} has all {} results", flags.output_path, output.result_count());
    return absl::OkStatus();
  }
  absl::Status status =
      InvalidArgument(R"(%d of %d requests failed; see the lines of %s in which "error" is set. )"
                      "To retry those requests, use another --output",
                      output.error_count(), output.result_count(), flags.output_path);
  status.SetPayload(kPartialFailurePayloadUrl, absl::Cord());
  return status;
}

}  // namespace

CommandHandler DefineBatchCommand(CLI::App& app) {
  const auto flags = std::make_shared<BatchFlags>();
  app.add_option("-i,--input", flags->input_path,
                 R"(A JSON Lines file in OpenAI's batch format, or of lines such as {"prompt": )"
                 R"("Hello"} or {"messages": [...]})")
      ->type_name("FILE")
      ->required();
  app.add_option("-o,--output", flags->output_path,
                 "Write one result for each line to this file; an interrupted run resumes from it")
      ->type_name("FILE")
      ->required();
  app.add_option("--max-tokens", flags->defaults.max_tokens, "Default max_tokens for plain prompts")
      ->check(CLI::Range(1, 1 << 24))
      ->capture_default_str();
  app.add_option("--temperature", flags->defaults.temperature,
                 "Default temperature for plain prompts [0, or 1 with top_k, top_p, min_p or seed]")
      ->check(CLI::NonNegativeNumber);
  AddEngineFlags(app, flags->engine);
  return [flags] { return RunBatchCommand(*flags); };
}

}  // namespace caravan
