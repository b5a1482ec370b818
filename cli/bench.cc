#include <csignal>
#include <memory>

#include "CLI/CLI.hpp"
#include "cli/bench/benchmark.h"
#include "cli/commands.h"
#include "cli/flags/client_flags.h"
#include "cli/flags/value_flags.h"

namespace caravan {

CommandHandler DefineBenchCommand(CLI::App& app) {
  const auto options = std::make_shared<BenchmarkOptions>();
  const CLI::Validator positive_range = CLI::Range(1, 1'000'000).description("");

  AddConnectionFlags(app, options->addresses, options->credentials,
                     "A Caravan server as HOST:PORT, or an OpenAI-compatible one as http(s)://...; "
                     "repeat it to compare servers with the first");
  app.add_option("--model", options->openai_model, "The model field of OpenAI-compatible requests");
  app.add_option("--adapter", options->adapters,
                 "LoRA adapters that the requests use in turn: NAME,NAME,...")
      ->delimiter(',');
  AddOpenAiApiKeyFlag(app, options->openai_api_key);
  CLI::Option* const workload_option =
      app.add_option("--workload", options->workload_names,
                     "One or more of solo, batch, shared and long (random tokens), and "
                     "stream, burst and prefill (text)")
          ->delimiter(',')
          ->default_str(options->workload_names[0]);
  CLI::Option* const text_option =
      app.add_option("--text", options->text_file,
                     "The source of the text workloads' prompts [a built-in English text]")
          ->type_name("FILE");
  CLI::Option* const vocab_size_option =
      app.add_option("--vocab-size", options->vocab_size,
                     "Exclusive upper bound on token ids [Caravan's vocabulary size, or 32000]")
          ->check(positive_range);
  CLI::Option* const seed_option =
      app.add_option("--seed", options->seed, "Seed for the prompts [random]");
  CLI::Option* const limit_option =
      app.add_option("--limit", options->roofline_model,
                     "Measure this machine's CPU, and report throughput as a fraction of its "
                     "roofline for this model (a directory or a Hugging Face repository id)")
          ->type_name("MODEL");
  AddChoiceFlag(app, "--limit-weight-dtype", options->roofline_weight_dtype,
                {{"bf16", DType::kBf16}, {"int8", DType::kInt8}, {"int4", DType::kInt4}},
                "Data type of the weights in the roofline");
  app.get_option("--limit-weight-dtype")->needs(limit_option);
  CLI::Option* const prompts_option =
      app.add_option("--prompts", options->prompts_file,
                     R"(Send this JSON Lines file of {"prompt" or "prompt_token_ids", optional )"
                     R"("max_tokens"} instead of a workload. Later runs may hit the prefix cache)")
          ->type_name("FILE")
          ->excludes(workload_option, text_option, vocab_size_option, seed_option, limit_option);
  app.add_option("--max-tokens", options->default_max_tokens,
                 "Default max_tokens for the lines of --prompts")
      ->check(positive_range)
      ->capture_default_str()
      ->needs(prompts_option);
  app.add_option("--clients", options->num_clients,
                 "Number of concurrent requests [the workload's, or 1 with --prompts]")
      ->check(positive_range);
  app.add_option("--requests", options->num_requests,
                 "Number of requests per run [the workload's, or every line of --prompts]")
      ->check(positive_range);
  app.add_option("--runs", options->num_runs,
                 "Number of runs per server, interleaved; medians are reported")
      ->check(positive_range)
      ->capture_default_str();
  app.add_option("--timeout", options->request_timeout_seconds,
                 "Timeout for each request, in seconds")
      ->check(positive_range)
      ->capture_default_str();
  app.add_flag("--json", options->json, "Print the report as JSON");

  return [options] {
    // libcurl may write to a closed TLS connection.
    std::signal(SIGPIPE, SIG_IGN);
    return RunBenchmark(*options);
  };
}

}  // namespace caravan
