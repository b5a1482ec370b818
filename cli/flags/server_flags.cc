#include "cli/flags/server_flags.h"

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "base/utf8.h"
#include "cli/flags/config_flag.h"
#include "cli/flags/value_flags.h"

namespace caravan {
namespace {

const CLI::Validator kPositiveIntRange =
    CLI::Range(1, std::numeric_limits<int>::max()).description("POSITIVE");
const CLI::Validator kNotEmpty(
    [](const std::string& value) { return value.empty() ? "the value is empty" : ""; }, "");

void AddDTypeFlag(CLI::App& app, const std::string& flag, std::optional<DType>& dtype,
                  const std::string& help) {
  AddChoiceFlag(app, flag, dtype,
                {{"auto", std::nullopt},
                 {"bf16", DType::kBf16},
                 {"int8", DType::kInt8},
                 {"int4", DType::kInt4},
                 {"fp8", DType::kFp8}},
                help);
}

void AddModelFlags(CLI::App& app, EngineOptions& options) {
  app.add_option("MODEL,--model", options.model,
                 "A model directory or a Hugging Face repository id")
      ->capture_default_str();
  app.add_option("--revision", options.revision,
                 "A branch, tag or commit of the Hugging Face repository [main]");
  app.add_option("--served-model-name", options.served_model_name,
                 "The model's name in responses, metrics and stats [the value of --model]")
      ->check([](const std::string& name) {
        return std::string(CheckUtf8("the name", name).message());
      });
  app.add_option("--chat-template", options.chat_template,
                 "A file with a Jinja chat template [the model's template]")
      ->check(CLI::ExistingFile);
  AddChoiceFlag(
      app, "--device", options.device,
      {{"auto", DeviceType::kAuto}, {"cpu", DeviceType::kCpu}, {"cuda", DeviceType::kCuda}},
      "The device that runs the model");
  AddDTypeFlag(app, "--weight-dtype", options.weight_dtype,
               "Data type of the weights: auto keeps the checkpoint's; int8, int4 and fp8 "
               "quantize a 16-bit checkpoint at load time");
  app.add_option("--threads", options.num_threads, "Number of CPU threads [one per usable core]")
      ->check(CLI::Range(1, 1024));
  app.add_option("--tensor-parallel-size", options.tensor_parallel_size,
                 "Shard the model across this many GPUs, or groups of CPU threads")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  app.add_flag("--deterministic", options.deterministic,
               "Make GPU results batch-invariant, as CPU results always are");
  app.add_flag("--no-cuda-graphs", options.disable_cuda_graphs,
               "Launch each GPU kernel directly instead of replaying CUDA graphs");
}

void AddSchedulerFlags(CLI::App& app, EngineOptions& options) {
  AddChoiceFlag(app, "--scheduler-policy", options.scheduler_policy,
                {{"MAX_UTILIZATION", SchedulerPolicy::kMaxUtilization},
                 {"GUARANTEED_NO_EVICT", SchedulerPolicy::kGuaranteedNoEvict}},
                "Reserve KV blocks for the mean output length and pause sequences if the pool is "
                "exhausted, or reserve for max_tokens");
  app.add_option("--max-batch-size", options.max_batch_size,
                 "Maximum sequences per step [128; GPU 1024]")
      ->check(CLI::Range(1, 16384));
  app.add_option("--max-num-tokens", options.max_num_tokens,
                 "Maximum tokens per step [512; GPU 8192]")
      ->check(CLI::Range(1, 65536));
  app.add_option("--max-prompt-chunk", options.max_prompt_chunk,
                 "Maximum prefill tokens per step while other sequences decode [64; GPU 1024]")
      ->check(kPositiveIntRange);
  app.add_option("--max-attention-window", options.max_attention_window,
                 "Sliding attention window in tokens; older blocks are released [the model's]")
      ->check(CLI::Range(1, 1 << 24));
  app.add_option("--max-seq-len", options.max_seq_len,
                 "Maximum tokens in a prompt plus its output [the model's context length]")
      ->check(CLI::Range(2, 1 << 24));
  AddChoiceFlag(app, "--speculation", options.enable_speculation, {{"auto", true}, {"off", false}},
                "Speculative decoding, in steps with spare compute capacity");
  app.add_option(
      "--draft-model", options.draft_model,
      "A smaller model with the same tokenizer, which proposes draft tokens [n-grams only]");
  app.add_option("--draft-revision", options.draft_revision,
                 "A branch, tag or commit of the draft model's repository [main]");
  AddDTypeFlag(app, "--draft-weight-dtype", options.draft_weight_dtype,
               "Data type of the draft model's weights: auto keeps the checkpoint's, except that "
               "the CPU quantizes 16 bits to int8");
}

void AddKvCacheFlags(CLI::App& app, EngineOptions& options) {
  app.add_option("--tokens-per-block", options.tokens_per_block, "KV block size; a multiple of 16")
      ->check(CLI::Range(16, 1024))
      ->capture_default_str();
  CLI::Option* const blocks_option =
      app.add_option("--kv-cache-blocks", options.num_kv_cache_blocks, "KV pool size in blocks")
          ->check(CLI::Range(1, 1 << 26));
  CLI::Option* const size_option = AddByteSizeFlag(app, "--kv-cache-size", options.kv_cache_bytes,
                                                   "KV pool size in bytes, such as 4GiB")
                                       ->excludes(blocks_option);
  app.add_option(
         "--kv-cache-memory-fraction", options.kv_cache_memory_fraction,
         "KV pool size as a fraction of the memory available after the weights [0.5; GPU 0.9]")
      ->check(CLI::Range(0.0, 1.0))
      ->excludes(blocks_option, size_option);
  AddChoiceFlag(app, "--kv-cache-dtype", options.kv_cache_dtype,
                {{"bf16", DType::kBf16}, {"int8", DType::kInt8}},
                "Data type of the cached keys and values");
  CLI::Option* const host_cache_option =
      AddByteSizeFlag(app, "--host-cache-size", options.host_cache_bytes,
                      "Host memory for blocks evicted from the KV pool, such as 8GiB [none]");
  CLI::Option* const disk_cache_option =
      app.add_option("--disk-cache-dir", options.disk_cache_directory,
                     "Also store blocks in this directory, where they survive a restart [none]")
          ->check(kNotEmpty);
  AddByteSizeFlag(app, "--disk-cache-size", options.disk_cache_bytes,
                  "Maximum size of --disk-cache-dir [half of the free space, up to 64GiB]")
      ->needs(disk_cache_option);
  app.add_option("--kv-load-timeout", options.kv_load_timeout_seconds,
                 "Seconds by which a load from the disk or a peer may lag behind recomputation")
      ->check(CLI::Range(0.0, 1e6))
      ->capture_default_str();
  app.add_flag("--no-block-reuse", options.disable_block_reuse, "Disable prefix caching")
      ->excludes(host_cache_option, disk_cache_option);
  app.add_option("--event-buffer-size", options.event_buffer_size,
                 "Capacity of the KV event buffer for slow subscribers, in blocks")
      ->check(kPositiveIntRange)
      ->capture_default_str();
}

void AddAdapterFlags(CLI::App& app, EngineOptions& options) {
  const auto add_adapters = [&options](const std::vector<std::string>& arguments) {
    options.adapters.clear();
    for (const std::string& argument : arguments) {
      const size_t separator = argument.find('=');
      options.adapters.push_back(
          {argument.substr(0, separator),
           separator == std::string::npos ? argument : argument.substr(separator + 1)});
    }
  };
  app.add_option_function<std::vector<std::string>>(
         "--lora", add_adapters,
         "Load a PEFT LoRA adapter from a directory or a Hugging Face repository; may be repeated")
      ->type_name("NAME=SOURCE")
      ->allow_extra_args(false);
  AddByteSizeFlag(app, "--lora-memory", options.adapter_memory_bytes,
                  "Device memory for all adapters, including those that the control port loads "
                  "[twice the size of those of --lora]");
}

void AddListenFlags(CLI::App& app, ListenAddresses& addresses) {
  app.add_option("--listen", addresses.client,
                 "Address of the client port: HOST:PORT or unix:PATH; port 0 selects a free port")
      ->capture_default_str();
  app.add_option("--http-listen", addresses.http,
                 "Also serve the OpenAI API at this HOST:PORT, with the client port's credentials");
  app.add_option("--control-listen", addresses.control,
                 "Address of the control port, for routers and operators")
      ->capture_default_str();
  app.add_option("--metrics-listen", addresses.metrics,
                 "Address of the Prometheus /metrics endpoint")
      ->capture_default_str();
}

void AddKvEventFlags(CLI::App& app, ServerOptions& options) {
  CLI::Option* const publisher_option =
      app.add_option("--kv-events-zmq", options.listen.kv_events,
                     "Publish KV events in vLLM's format at tcp://HOST:PORT or ipc://PATH")
          ->check(kNotEmpty);
  const auto add_dependent_option = [&](const char* flag, std::string& value, const char* help) {
    return app.add_option(flag, value, help)->check(kNotEmpty)->needs(publisher_option);
  };
  add_dependent_option("--kv-events-replay", options.listen.kv_events_replay,
                       "Replay missed KV events at this endpoint, for vllm-router and Dynamo");
  add_dependent_option("--kv-events-snapshot", options.listen.kv_events_snapshot,
                       "Serve snapshots of the KV cache at this endpoint, for llm-d");
  add_dependent_option("--kv-events-topic", options.kv_events_topic,
                       "The ZeroMQ topic of the KV events [kv@ and the served model name]");
  AddChoiceFlag(
      app, "--kv-events-hash", options.kv_events_use_sha256_cbor,
      {{"uint64", false}, {"sha256_cbor", true}},
      "The block hashes of the KV events: Dynamo requires uint64, and vllm-router sha256_cbor");
  app.get_option("--kv-events-hash")->needs(publisher_option);
  app.add_flag("--kv-events-include-salts", options.kv_events_include_salts,
               "Also publish the blocks of requests that have a cache_salt, with that salt")
      ->needs(publisher_option);
}

void AddKvTransferFlags(CLI::App& app, ServeFlags& flags) {
  app.add_option("--kv-transfer-address", flags.engine.kv_transfer_address,
                 "Serve blocks to peers, which reach the control port at this HOST:PORT")
      ->check(kNotEmpty)
      ->excludes("--no-block-reuse");
  CLI::Option* const peer_option = app.add_option("--kv-peer", flags.engine.kv_peers,
                                                  "Let requests load blocks from the server with "
                                                  "this --kv-transfer-address; may be repeated")
                                       ->allow_extra_args(false)
                                       ->excludes("--no-block-reuse");
  app.add_option("--kv-peer-key-file", flags.security.kv_peer_key_file,
                 "Send the first API key in this file to each --kv-peer")
      ->check(CLI::ExistingFile)
      ->needs(peer_option);
  app.add_option("--kv-peer-ca", flags.security.kv_peer_ca_file,
                 "Connect to each --kv-peer with TLS, and trust the CA certificates in this file")
      ->check(CLI::ExistingFile)
      ->needs(peer_option);
}

void AddSecurityFlags(CLI::App& app, SecurityOptions& options) {
  const auto add_file_option = [&](const char* flag, std::optional<std::string>& path,
                                   const char* help) {
    return app.add_option(flag, path, help)->check(CLI::ExistingFile);
  };
  add_file_option("--api-keys-file", options.api_keys_file,
                  "API keys for the client port: a line is KEY or TENANT KEY");
  add_file_option("--control-keys-file", options.control_keys_file,
                  "API keys for the control port");
  CLI::Option* const certificate_option =
      add_file_option("--tls-cert", options.tls_cert_file,
                      "Serve TLS on the gRPC and HTTP ports, with this PEM certificate chain");
  CLI::Option* const private_key_option =
      add_file_option("--tls-key", options.tls_key_file, "The private key for --tls-cert")
          ->needs(certificate_option);
  certificate_option->needs(private_key_option);
  add_file_option("--client-ca", options.client_ca_file,
                  "On the client port, require a certificate issued by a CA in this file")
      ->needs(certificate_option);
  add_file_option("--control-client-ca", options.control_client_ca_file,
                  "Like --client-ca, for the control port")
      ->needs(certificate_option);
  app.add_option("--http-allow-origin", options.http_allowed_origins,
                 "Let web pages of this origin, such as http://localhost:3000, call the HTTP port; "
                 "may be repeated")
      ->allow_extra_args(false);
  app.add_option("--http-allow-host", options.http_allowed_hosts,
                 "Let an HTTP port without credentials accept this name in the Host header; may be "
                 "repeated")
      ->allow_extra_args(false);
  app.add_flag("--trusted-network", options.trusted_network,
               "Allow a port without credentials on a non-loopback address, and KV events or a "
               "control port without credentials when the client port requires credentials");
}

void AddQuotaFlags(CLI::App& app, QuotaLimits& quota) {
  app.add_option("--max-open-requests", quota.max_open_requests,
                 "Maximum waiting or running requests per tenant")
      ->check(CLI::Range(1, 1 << 24))
      ->capture_default_str();
  const CLI::Validator size_range = CLI::Range(int64_t{1}, int64_t{1} << 50).description("");
  AddByteSizeFlag(
      app, "--max-open-size", quota.max_open_bytes,
      "Maximum memory for a tenant's requests, unread responses and subscriptions [1GiB]")
      ->check(size_range);
  AddByteSizeFlag(app, "--max-total-open-size", quota.max_total_open_bytes,
                  "Like --max-open-size, for all tenants together [half of the memory available "
                  "after the weights and the KV pool]")
      ->check(size_range);
}

void AddLogFlags(CLI::App& app, LogOptions& options) {
  AddChoiceFlag(app, "--log-level", options.level,
                {{"debug", LogLevel::kDebug},
                 {"info", LogLevel::kInfo},
                 {"warning", LogLevel::kWarning},
                 {"error", LogLevel::kError}},
                "The lowest severity that is logged");
  AddChoiceFlag(app, "--log-format", options.format,
                {{"text", LogFormat::kText}, {"json", LogFormat::kJson}},
                "Format of the log on standard error; json is one object per line");
}

void AddTimeoutFlags(CLI::App& app, ServeFlags& flags) {
  const auto add_seconds_option = [&](const char* flag, double& seconds, double min_seconds,
                                      const char* help) {
    app.add_option(flag, seconds, help)->check(CLI::Range(min_seconds, 1e6))->capture_default_str();
  };
  add_seconds_option("--stall-timeout", flags.server.stall_timeout_seconds, 0.01,
                     "Seconds that a client may leave a message unread");
  add_seconds_option("--step-timeout", flags.server.step_timeout_seconds, 0.01,
                     "Seconds after which a step is considered hung, and the server stops");
  add_seconds_option("--shutdown-grace", flags.shutdown_grace_seconds, 0,
                     "Seconds for open requests to finish after SIGTERM or SIGINT");
}

}  // namespace

void AddEngineFlags(CLI::App& app, EngineOptions& options) {
  AddModelFlags(app, options);
  AddSchedulerFlags(app, options);
  AddKvCacheFlags(app, options);
  AddAdapterFlags(app, options);
}

void AddServeFlags(CLI::App& app, ServeFlags& flags) {
  AddEngineFlags(app, flags.engine);
  AddListenFlags(app, flags.server.listen);
  AddKvEventFlags(app, flags.server);
  AddKvTransferFlags(app, flags);
  AddSecurityFlags(app, flags.security);
  AddQuotaFlags(app, flags.server.quota);
  AddTimeoutFlags(app, flags);
  app.add_option("--parent-pid", flags.parent_pid,
                 "Exit when this process, which must be the server's parent, exits")
      ->check(kPositiveIntRange);
  AddLogFlags(app, flags.log);
  AddConfigFlag(app);
}

}  // namespace caravan
