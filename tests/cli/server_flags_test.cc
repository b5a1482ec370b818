#include "cli/flags/server_flags.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "cli/flags/flag_names.h"
#include "tests/cli/command_runner.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

ServeFlags ParseServeFlags(const ArgumentList& arguments) {
  ServeFlags flags;
  CLI::App app("", "caravan serve");
  AddServeFlags(app, flags);
  ParseArguments(app, arguments);
  return flags;
}

TEST(ServeFlagsTest, EngineFlagsSetTheirOptions) {
  const EngineOptions options =
      ParseServeFlags(
          SplitArguments(
              "--model m --revision v2 --served-model-name name --device CPU --weight-dtype int4 "
              "--threads 3 --tensor-parallel-size 2 "
              "--deterministic --scheduler-policy guaranteed_no_evict --max-batch-size 5 "
              "--max-num-tokens 6 --max-prompt-chunk 7 --max-attention-window 8 --max-seq-len 9 "
              "--speculation off --tokens-per-block 16 --kv-cache-size 2KiB --kv-cache-dtype int8 "
              "--host-cache-size 3kB --event-buffer-size 10"))
          .engine;
  EXPECT_EQ(options.model, "m");
  EXPECT_EQ(options.revision, "v2");
  EXPECT_EQ(options.served_model_name, "name");
  EXPECT_EQ(options.device, DeviceType::kCpu);
  EXPECT_EQ(options.weight_dtype, DType::kInt4);
  EXPECT_EQ(options.num_threads, 3);
  EXPECT_EQ(options.tensor_parallel_size, 2);
  EXPECT_TRUE(options.deterministic);
  EXPECT_EQ(options.scheduler_policy, SchedulerPolicy::kGuaranteedNoEvict);
  EXPECT_EQ(options.max_batch_size, 5);
  EXPECT_EQ(options.max_num_tokens, 6);
  EXPECT_EQ(options.max_prompt_chunk, 7);
  EXPECT_EQ(options.max_attention_window, 8);
  EXPECT_EQ(options.max_seq_len, 9);
  EXPECT_FALSE(options.enable_speculation);
  EXPECT_EQ(options.tokens_per_block, 16);
  EXPECT_EQ(options.kv_cache_bytes, 2048);
  EXPECT_EQ(options.kv_cache_dtype, DType::kInt8);
  EXPECT_EQ(options.host_cache_bytes, 3000);
  EXPECT_EQ(options.event_buffer_size, 10);

  // Each flag below is mutually exclusive with a flag above.
  EXPECT_EQ(ParseServeFlags({"--kv-cache-blocks", "11"}).engine.num_kv_cache_blocks, 11);
  EXPECT_EQ(ParseServeFlags({"--kv-cache-memory-fraction", "0.25"}).engine.kv_cache_memory_fraction,
            0.25);
  EXPECT_TRUE(ParseServeFlags({"--no-block-reuse"}).engine.disable_block_reuse);
}

TEST(ServeFlagsTest, AddressAndLimitFlagsSetTheirOptions) {
  const ServeFlags flags = ParseServeFlags(SplitArguments(
      "--listen localhost:1 --control-listen localhost:2 --metrics-listen localhost:3 "
      "--max-open-requests 4 --max-open-size 5MiB --stall-timeout 6 --step-timeout 7 "
      "--shutdown-grace 8 --max-total-open-size 9MiB --log-level WARNING --log-format json"));
  EXPECT_EQ(flags.server.listen.client, "localhost:1");
  EXPECT_EQ(flags.server.listen.control, "localhost:2");
  EXPECT_EQ(flags.server.listen.metrics, "localhost:3");
  EXPECT_EQ(flags.server.quota.max_open_requests, 4);
  EXPECT_EQ(flags.server.quota.max_open_bytes, 5 << 20);
  EXPECT_EQ(flags.server.stall_timeout_seconds, 6);
  EXPECT_EQ(flags.server.step_timeout_seconds, 7);
  EXPECT_EQ(flags.shutdown_grace_seconds, 8);
  EXPECT_EQ(flags.server.quota.max_total_open_bytes, 9 << 20);
  EXPECT_EQ(flags.log.level, LogLevel::kWarning);
  EXPECT_EQ(flags.log.format, LogFormat::kJson);
}

TEST(ServeFlagsTest, HttpFlagsSetTheirOptions) {
  const ServeFlags flags = ParseServeFlags(SplitArguments(
      "--http-listen [::1]:4 --http-allow-origin http://a --http-allow-origin http://b "
      "--http-allow-host [::2] model"));
  EXPECT_EQ(flags.server.listen.http, "[::1]:4");
  EXPECT_THAT(flags.security.http_allowed_origins, testing::ElementsAre("http://a", "http://b"));
  EXPECT_THAT(flags.security.http_allowed_hosts, testing::ElementsAre("[::2]"));
  EXPECT_EQ(flags.engine.model, "model");
}

TEST(ServeFlagsTest, AcceptsPositionalModelLeadingZerosAndFractionalSizes) {
  const ServeFlags flags = ParseServeFlags(SplitArguments(
      "--max-seq-len 0100 org/name --threads 08 --stall-timeout 010.1 --kv-cache-size 1.5GiB"));
  EXPECT_EQ(flags.engine.model, "org/name");
  EXPECT_EQ(flags.engine.max_seq_len, 100);
  EXPECT_EQ(flags.engine.num_threads, 8);
  EXPECT_EQ(flags.server.stall_timeout_seconds, 10.1);
  EXPECT_EQ(flags.engine.kv_cache_bytes, int64_t{3} << 29);
}

TEST(ServeFlagsTest, SecurityFlagsSetTheirOptions) {
  const TempDirectory directory;
  const auto get_path = [&](const std::string& flag) { return (directory.path() / flag).string(); };
  ArgumentList arguments = {"--trusted-network"};
  for (const std::string flag : {"--api-keys-file", "--control-keys-file", "--tls-cert",
                                 "--tls-key", "--client-ca", "--control-client-ca"}) {
    ASSERT_OK(WriteFile(get_path(flag), ""));
    arguments.insert(arguments.end(), {flag, get_path(flag)});
  }
  const SecurityOptions options = ParseServeFlags(arguments).security;
  EXPECT_TRUE(options.trusted_network);
  EXPECT_EQ(options.api_keys_file, get_path("--api-keys-file"));
  EXPECT_EQ(options.control_keys_file, get_path("--control-keys-file"));
  EXPECT_EQ(options.tls_cert_file, get_path("--tls-cert"));
  EXPECT_EQ(options.tls_key_file, get_path("--tls-key"));
  EXPECT_EQ(options.client_ca_file, get_path("--client-ca"));
  EXPECT_EQ(options.control_client_ca_file, get_path("--control-client-ca"));
}

ServeFlags ParseConfigFile(const std::string& contents, ArgumentList arguments = {}) {
  const TempDirectory directory;
  const std::string path = directory.path() / "serve.toml";
  EXPECT_OK(WriteFile(path, contents));
  arguments.insert(arguments.begin(), {"--config", path});
  return ParseServeFlags(arguments);
}

TEST(ConfigFlagTest, ReadsEachValueTypeFromAFileWithBomAndCrlf) {
  const ServeFlags flags = ParseConfigFile(
      "\uFEFFmodel = my models/a#1, b  # A comment.\r\n"
      "\r\n"
      "; A comment.\r\n"
      "  served-model-name=\"a #\\\"b\\\\\"\t# A comment.\r\n"
      "revision = 'a\\b'\r\n"
      "listen = [::1]:50051 \r\n"
      "max-seq-len = 0100\r\n"
      "host-cache-size = 1.5 GiB\r\n"
      "no-block-reuse = false\r\n"
      "no-cuda-graphs = True\r\n"
      "deterministic\r\n"
      "log-format = \"JSON\"");
  EXPECT_EQ(flags.engine.model, "my models/a#1, b");
  EXPECT_EQ(flags.engine.served_model_name, "a #\"b\\");
  EXPECT_EQ(flags.engine.revision, "a\\b");
  EXPECT_EQ(flags.server.listen.client, "[::1]:50051");
  EXPECT_EQ(flags.engine.max_seq_len, 100);
  EXPECT_EQ(flags.engine.host_cache_bytes, int64_t{3} << 29);
  EXPECT_FALSE(flags.engine.disable_block_reuse);
  EXPECT_TRUE(flags.engine.disable_cuda_graphs);
  EXPECT_TRUE(flags.engine.deterministic);
  EXPECT_EQ(flags.log.format, LogFormat::kJson);
}

TEST(ConfigFlagTest, FlagOverridesItsKeyAndTheKeysThatItExcludes) {
  const EngineOptions options =
      ParseConfigFile(
          "model = a\nthreads = 2\nmax-seq-len = 3\nkv-cache-size = 1GiB\ndeterministic",
          SplitArguments("b --threads 4 --kv-cache-blocks 5 --deterministic=false"))
          .engine;
  EXPECT_EQ(options.model, "b");
  EXPECT_EQ(options.num_threads, 4);
  EXPECT_EQ(options.max_seq_len, 3);
  EXPECT_EQ(options.num_kv_cache_blocks, 5);
  EXPECT_EQ(options.kv_cache_bytes, EngineOptions().kv_cache_bytes);
  EXPECT_FALSE(options.deterministic);
}

TEST(ConfigFlagTest, ErrorNamesTheFileTheLineAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"max_seq_len = 5", "unknown key \"max_seq_len\". Did you mean max-seq-len?"},
      {"max-model-len = 5",
       "unknown key \"max-model-len\". It is a flag of vLLM; Caravan's equivalent is max-seq-len"},
      {"x", "unknown key \"x\""},
      {"config = other.toml", "unknown key \"config\""},
      {"help", "unknown key \"help\""},
      {"max-model-len: 5", "expected KEY = VALUE, not YAML. To convert a vLLM"},
      {"[serve]", "sections are not supported"},
      {"max-seq-len 5", "expected KEY = VALUE"},
      {"threads = 3", "threads is already set on line 1"},
      {"model", "model needs a value"},
      {"model = # a", "model: the value is missing"},
      {"model = \"a", "model: the value \"a has no closing quote"},
      {"model = 'a' b", "model: the value 'a' b has text after"},
      {R"(model = "C:\models")", R"(model: the value "C:\models" has an invalid escape)"},
      {"model = “a”", "model: the value “a” has typographic quotes"},
      {"model =\u00A0'a'", "model: replace the no-break space"},
      {"model\u00A0= a", "replace the no-break space"},
      {"served-model-name = [a, b]", "served-model-name: expected one value"},
      {"model = caf\xE9", "the line is not UTF-8"},
      {"stall-timeout = nan", "--stall-timeout: expected a finite decimal number"},
      {"max-seq-len = 1", "--max-seq-len: Value 1 not in range"},
      {"deterministic = maybe", "--deterministic: expected true or false"},
  };
  for (const auto& [line, expected_error] : cases) {
    EXPECT_THAT([&] { ParseConfigFile("threads = 2\n\n" + line); },
                testing::ThrowsMessage<CLI::ConfigError>(
                    testing::HasSubstr("serve.toml, line 3: " + expected_error)));
  }
}

TEST(ConfigFlagTest, RejectsAMissingFileAndMutuallyExclusiveKeys) {
  const TempDirectory directory;
  EXPECT_THROW(ParseServeFlags({"--config", directory.path() / "missing"}), CLI::ValidationError);
  EXPECT_THROW(ParseConfigFile("kv-cache-size = 1GiB\nkv-cache-blocks = 5"), CLI::ExcludesError);
}

TEST(FlagNamesTest, TableListsExactlyTheServeFlags) {
  ServeFlags flags;
  CLI::App app;
  app.set_help_flag();  // Removes --help.
  AddServeFlags(app, flags);
  app.set_config();  // Removes --config.
  std::multiset<std::string> declared_flags;
  for (const CLI::Option* option : app.get_options()) declared_flags.insert(option->get_name());
  std::multiset<std::string> listed_flags;
  for (const OptionFlag& entry : GetOptionFlags()) listed_flags.emplace(entry.flag);
  EXPECT_THAT(listed_flags, testing::ContainerEq(declared_flags));
}

TEST(FlagNamesTest, ReplacesEveryOptionNameInBackticks) {
  EXPECT_EQ(
      ReplaceOptionNames("`num_threads` is 3; lower `num_threads` or `control_client_ca_file`"),
      "--threads is 3; lower --threads or --control-client-ca");
}

TEST(FlagNamesTest, LeavesOtherTextUnchanged) {
  for (const std::string message :
       {"", "num_threads is 3", "run `caravan serve`", "`num_threads"}) {
    EXPECT_EQ(ReplaceOptionNames(message), message);
  }
}

}  // namespace
}  // namespace caravan
