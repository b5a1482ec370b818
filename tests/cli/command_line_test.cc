#include "cli/command_line.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/flags/foreign_flags.h"
#include "tests/cli/command_runner.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

using ErrorCases = std::vector<std::pair<std::string, std::string>>;

// Returns an empty string if the command line is valid.
std::string GetCommandLineError(const std::string& command_line) {
  try {
    CommandLineParser().ParseArguments(SplitArguments(command_line));
    return "";
  } catch (const CLI::ParseError& error) {
    return error.what();
  }
}

void ExpectCommandLineErrors(const ErrorCases& cases) {
  for (const auto& [command_line, expected_error] : cases) {
    EXPECT_THAT(GetCommandLineError(command_line), HasSubstr(expected_error)) << command_line;
  }
}

TEST(CommandLineTest, SuggestsACommand) {
  ExpectCommandLineErrors({
      {"server --threads 2", "unknown command \"server\". Did you mean `caravan serve`?"},
      {"gen", "`caravan generate`?"},
      {"run-batch", "`caravan batch`?"},
      {"stast", "`caravan stats`?"},
      {"benchmark", "`caravan bench`?"},
      {"random_model", "`caravan random-model`?"},
      {"help", "`caravan --help`?"},
      {"--verison", "`caravan --version`?"},
      {"org/name", "The commands are serve, generate, chat, batch, stats,"},
      {"--threads 2 serve", "expected a command before --threads"},
  });
}

TEST(CommandLineTest, SuggestsAFlag) {
  ExpectCommandLineErrors({
      {"serve --max-seq-lne 5", "unknown flag --max-seq-lne. Did you mean --max-seq-len?"},
      {"serve --model m --thread=2", "unknown flag --thread. Did you mean --threads?"},
      {"serve --model m --thraeds 2", "Did you mean --threads?"},
      {"serve -threads 2", "Did you mean --threads?"},
      {"serve --speculaton off", "Did you mean --speculation?"},
      {"serve --top-k 5", "It is a flag of `caravan generate` and `caravan chat`."},
      {"generate -n3 --stop --x --top-k -1 --temprature 1 a", "Did you mean --temperature?"},
      {"stats --onec", "Did you mean --once?"},
      {"random-model --shpae tiny directory", "Did you mean --shape?"},
  });
  EXPECT_EQ(GetCommandLineError("serve --xyzzy=secret"), "unknown flag --xyzzy.");
}

TEST(CommandLineTest, NamesTheEquivalentOfAnotherServersFlag) {
  ExpectCommandLineErrors({
      {"serve m --max-model-len 4096", "of vLLM; Caravan's equivalent is --max-seq-len."},
      {"serve --max_num_seqs=4", "equivalent is --max-batch-size"},
      {"serve --gpu-memory-utilization 0.9", "equivalent is --kv-cache-memory-fraction"},
      {"serve -tp 2", "equivalent is --tensor-parallel-size"},
      {"serve --no-enable-prefix-caching", "equivalent is --no-block-reuse"},
      {"serve --no-trust-remote-code", "Caravan has no equivalent"},
      {"serve --data-parallel-size 2", "Caravan has no equivalent. Run several servers"},
      {"serve --max_batch_size 4", "Did you mean --max-batch-size?"},
      {"serve --tp_size 2", "of TensorRT-LLM; Caravan's equivalent is --tensor-parallel-size"},
      {"serve -c 4096", "of llama.cpp; Caravan's equivalent is --max-seq-len"},
      {"serve -hf org/name", "equivalent is --model"},
      {"serve --port 8000",
       "vLLM, TensorRT-LLM and llama.cpp; Caravan's equivalent is --http-listen HOST:PORT"},
      {"demo --port 8000", "caravan demo has no equivalent"},
      {"generate --temp 1 a", "equivalent is --temperature"},
      {"chat --system-prompt a", "equivalent is --system"},
      {"chat -m name", "equivalent is --model"},
      {"batch --input-file a", "equivalent is --input"},
      {"batch --max-model-len 5", "equivalent is --max-seq-len"},
      {"serve --tool-call-parser hermes", "selected from the chat template"},
      {"bench --num-prompts 5", "equivalent is --requests"},
  });
}

TEST(CommandLineTest, EachForeignFlagIsUnknownAndItsEquivalentExists) {
  for (const std::string command : {"serve", "generate", "bench"}) {
    for (const ForeignFlag& entry : GetForeignFlags(command)) {
      const std::string names =
          absl::StrJoin({entry.vllm_names, entry.tensorrt_llm_names, entry.llama_cpp_names}, " ");
      const std::string expected_text = entry.equivalent.empty()
                                            ? "Caravan has no equivalent"
                                            : absl::StrCat("equivalent is ", entry.equivalent);
      for (const absl::string_view name : absl::StrSplit(names, ' ', absl::SkipEmpty())) {
        EXPECT_THAT(GetCommandLineError(absl::StrCat(command, " ", name, " 1")),
                    HasSubstr(expected_text))
            << command << " " << name;
      }
    }
  }
}

TEST(CommandLineTest, EveryNumericFlagRejectsNonDecimalAndNonFiniteValues) {
  int num_numeric_flags = 0;
  for (const auto& [command, define_command] : {std::pair("serve", DefineServeCommand),
                                                {"generate", DefineGenerateCommand},
                                                {"batch", DefineBatchCommand},
                                                {"bench", DefineBenchCommand},
                                                {"random-model", DefineRandomModelCommand}}) {
    CLI::App app;
    const CommandHandler handler = define_command(app);
    for (const CLI::Option* option : app.get_options()) {
      const std::string type_name = option->get_type_name();
      if (option->get_expected_min() == 0 || type_name.starts_with("TEXT") || type_name == "FILE" ||
          type_name == "MODEL" || type_name == "NAME=SOURCE") {
        continue;
      }
      ++num_numeric_flags;
      for (const char* value : {"nan", "inf", "0x20", "1e999"}) {
        const std::string error =
            GetCommandLineError(absl::StrCat(command, " ", option->get_name(), " ", value));
        EXPECT_THAT(error, testing::AllOf(HasSubstr(option->get_name()), HasSubstr(value)));
      }
    }
  }
  EXPECT_GE(num_numeric_flags, 40);
}

TEST(CommandLineTest, RejectsValuesThatOverflowTheirField) {
  ExpectCommandLineErrors({
      {"generate --max-tokens 4294967297 a", "--max-tokens"},
      {"generate --seed 18446744073709551616 a", "--seed: 18446744073709551616 is out of range"},
      {"generate --seed -1 a", "non-negative"},
      {"generate --temperature 1e39 a", "--temperature: 1e39 is out of range"},
      {"generate --prompt-token-ids 1,4294967297", "--prompt-token-ids"},
      {"generate --no-add-special-tokens=99999999999999999999 a", "true or false"},
      {"serve --kv-cache-size 16EiB", "--kv-cache-size: 16EiB is out of range"},
      {"serve --deterministic=2x", "--deterministic: expected true or false"},
  });
}

TEST(CommandLineTest, RejectsFlagsThatConflictOrHaveInvalidJson) {
  EXPECT_THAT(GetCommandLineError("chat m --threads 1 --system a"), IsEmpty());
  ExpectCommandLineErrors({
      {"chat --threads 1", "--threads requires --model"},
      {"chat m --address a:1", "excludes"},
      {"chat m --tls", "excludes"},
      {"batch --input a", "--output is required"},
      {"generate --regex a --json-object a", "excludes"},
      {"generate --messages {} a", "--messages: expected a non-empty JSON array"},
      {R"(generate --messages [{"rol":"user"}])", "rol"},
      {"generate --tools [ a", "--tools: not valid JSON"},
      {"generate --system \xFF a", "--system: the value is not UTF-8"},
  });
}

TEST(CommandLineTest, ModelIsPositionalOrAFlagButNotBoth) {
  EXPECT_THAT(GetCommandLineError("serve m --threads 1"), IsEmpty());
  EXPECT_THAT(GetCommandLineError("demo m"), IsEmpty());
  ExpectCommandLineErrors(
      {{"serve a --model b", "--model"}, {"serve --model a b", "not expected: b"}});
}

}  // namespace
}  // namespace caravan
