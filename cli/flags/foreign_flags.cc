#include "cli/flags/foreign_flags.h"

#include <array>

namespace caravan {
namespace {

// The flags of `vllm serve`, `trtllm-serve` and `llama-server`. The first match applies.
// clang-format off
constexpr auto kForeignServeFlags = std::to_array<ForeignFlag>({
    // The model.
    {"", "", "-m -hf -hfr --hf-repo", "--model", "It takes a safetensors checkpoint, not GGUF"},
    {"", "", "-a --alias", "--served-model-name"},
    {"--code-revision --tokenizer-revision", "", "", "--revision", "It applies to every file"},
    {"--dtype --quantization -q", "", "", "--weight-dtype",
     "A quantized checkpoint is detected; int8, int4 and fp8 quantize a 16-bit one at load time"},
    {"--enforce-eager", "", "", "--no-cuda-graphs"},
    {"--tokenizer --tokenizer-mode --skip-tokenizer-init", "--tokenizer --custom_tokenizer", "", "",
     "The tokenizer is read from the model's directory"},
    {"--trust-remote-code", "--trust_remote_code", "", "", "It never runs a model's code"},
    {"--hf-token", "", "-hft --hf-token", "", "Set the environment variable HF_TOKEN"},
    {"--download-dir", "", "", "", "Set the environment variable HF_HUB_CACHE"},
    {"", "", "--offline", "", "Set the environment variable HF_HUB_OFFLINE=1"},
    {"--load-format --config-format --model-impl", "", "-hff --hf-file -mu --model-url", "",
     "It loads Hugging Face safetensors checkpoints"},
    {"--hf-overrides --hf-config-path --disable-sliding-window", "", "--rope-* --yarn-* --override-kv", "",
     "Edit the model's config.json"},
    {"--enable-lora --lora-modules", "", "--lora-scaled --lora-init-without-apply", "--lora",
     "It takes NAME=DIRECTORY of a PEFT adapter, and each request selects its adapter"},
    {"--max-loras --max-lora-rank --max-cpu-loras", "", "", "--lora-memory",
     "One batch can mix all loaded adapters, of ranks up to 512"},
    {"--lora-dtype --lora-target-modules --fully-sharded-loras", "", "", "",
     "An adapter is applied as it was saved, in 16 bits; see docs/lora.md"},

    // Devices.
    {"", "", "-t -tb --threads-batch", "--threads"},
    {"", "", "-ngl --gpu-layers --n-gpu-layers -dev", "--device", "All layers run on the GPU, or all on the CPU"},
    {"-tp", "--tp_size", "-sm --split-mode -ts --tensor-split", "--tensor-parallel-size"},
    {"--device-ids", "--gpus_per_node", "-mg --main-gpu", "", "Set the environment variable CUDA_VISIBLE_DEVICES"},
    {"-dp --data-parallel-*", "", "", "", "Run several servers behind a router; see docs/fleet.md"},
    {"-pp --pipeline-parallel-size -dcp --decode-context-parallel-size -pcp --prefill-context-parallel-size "
     "-ep --enable-expert-parallel --distributed-executor-backend --nnodes --node-rank --cpu-offload-gb",
     "--pp_size --pipeline_parallel_size --cp_size --context_parallel_size --ep_size --moe_expert_parallel_size",
     "--rpc", "", "To use several GPUs of one machine, set --tensor-parallel-size"},

    // Scheduling.
    {"--max-model-len", "", "-c --ctx-size", "--max-seq-len", "It limits each sequence"},
    {"--max-num-seqs --max-num-active-seqs", "", "-np --parallel", "--max-batch-size"},
    {"--max-num-batched-tokens --max-num-scheduled-tokens", "", "-b --batch-size -ub --ubatch-size", "--max-num-tokens"},
    {"--long-prefill-token-threshold", "", "", "--max-prompt-chunk"},
    {"--max-num-queued-reqs", "", "", "--max-open-requests", "It limits each tenant"},
    {"--scheduling-policy", "", "", "", "Requests start in order of their priority field, then of arrival"},
    {"--enable-chunked-prefill", "--enable_chunked_prefill", "", "",
     "Prefill is always chunked; see --max-prompt-chunk"},
    {"--async-scheduling", "", "-cb --cont-batching -fa --flash-attn --metrics", "", "That behavior is always enabled"},
    {"-sc --speculative-config --spec-model", "", "-md --model-draft -hfd -hfrd --hf-repo-draft --spec-draft-model",
     "--draft-model", "Without it, drafts come from n-grams"},
    {"--spec-*", "", "--draft --draft-max --draft-min --draft-n --draft-n-min --draft-p-min --spec-*", "--speculation",
     "The draft length adapts by itself; see also --draft-model"},

    // The KV cache.
    {"--block-size", "", "", "--tokens-per-block"},
    {"--gpu-memory-utilization --device-memory-utilization",
     "--free_gpu_memory_fraction --kv_cache_free_gpu_memory_fraction", "", "--kv-cache-memory-fraction",
     "It is a fraction of the memory that remains after the weights"},
    {"--kv-cache-memory-bytes", "", "", "--kv-cache-size"},
    {"--num-gpu-blocks-override", "", "", "--kv-cache-blocks"},
    {"", "", "-ctk --cache-type-k -ctv --cache-type-v", "--kv-cache-dtype"},
    {"--kv-offloading-size --swap-space", "", "-cram --cache-ram", "--host-cache-size", "It needs a unit, as in 8GiB"},
    {"", "", "--slot-save-path", "--disk-cache-dir"},
    {"--kv-transfer-config", "--server_role", "", "",
     "Use --kv-transfer-address and --kv-peer; see docs/disaggregation.md"},
    {"--no-enable-prefix-caching", "", "--no-cache-prompt", "--no-block-reuse"},
    {"--enable-prefix-caching", "", "--cache-prompt --cache-reuse", "",
     "Prefix caching is enabled unless you pass --no-block-reuse"},
    {"--kv-events-config", "", "", "--kv-events-zmq",
     "It takes the endpoint; see also --kv-events-replay, --kv-events-snapshot and --kv-events-topic"},
    {"--prefix-caching-hash-algo", "", "", "--kv-events-hash", "It affects only the KV events"},

    // The server.
    {"--uds", "", "", "--http-listen unix:PATH"},
    {"--host --port", "--host --port", "--host --port", "--http-listen HOST:PORT",
     "It serves the OpenAI API, and --listen serves gRPC"},
    {"--grpc-port", "", "", "--listen HOST:PORT"},
    {"--allowed-origins", "", "", "--http-allow-origin"},
    {"", "--grpc", "", "", "It always serves gRPC"},
    {"--api-key", "", "--api-key --api-key-file", "--api-keys-file"},
    {"--ssl-certfile", "", "--ssl-cert-file", "--tls-cert"},
    {"--ssl-keyfile", "", "--ssl-key-file", "--tls-key"},
    {"--ssl-ca-certs --ssl-cert-reqs", "", "", "--client-ca"},
    {"--enable-ssl-refresh", "", "", "", "SIGHUP reloads the certificates and the API keys"},
    {"--shutdown-timeout", "", "", "--shutdown-grace"},
    {"", "", "-to --timeout", "--stall-timeout"},
    {"", "--extra_llm_api_options", "", "--config", "Its lines are KEY = VALUE, not YAML"},
    {"--uvicorn-log-level", "", "-v --verbose --log-verbose -lv --verbosity --log-verbosity --log-disable", "--log-level"},
    {"--disable-log-requests --no-enable-log-requests --disable-uvicorn-access-log", "", "", "--log-level warning"},
    {"--logging-config --log-config-file", "", "--log-jsonl", "--log-format"},
    {"--enable-log-requests --enable-request-id-headers", "", "", "", "Each request is logged with its request_id"},
    {"", "", "--log-file", "", "Redirect standard error"},

    // Requests.
    {"--seed --generation-config --override-generation-config", "",
     "-s --temp --repeat-penalty -n --predict --n-predict", "", "Each request sets its own sampling parameters"},
    {"", "", "--chat-template-file", "--chat-template"},
    {"--default-chat-template-kwargs", "", "--chat-template-kwargs --reasoning-budget", "",
     "Each request sets its own chat_template_kwargs"},
    {"--chat-template-content-format", "", "--jinja", "", "The model's chat template is always applied to messages"},
    {"--reasoning-parser --tool-call-parser --enable-auto-tool-choice", "--reasoning_parser --tool_parser",
     "--reasoning-format", "", "The parsers are selected from the chat template; see docs/chat.md"},
    {"--structured-outputs-config --guided-decoding-*", "", "--grammar --grammar-file -j --json-schema -jf --json-schema-file",
     "", "Each request sets its own constraint; see docs/structured-output.md"},
    {"--enable-prompt-tokens-details", "", "", "", "Usage always includes the cached tokens"},
    {"--disable-log-stats --max-logprobs --max-log-len --logprobs-mode --attention-backend -cc --compilation-config "
     "--otlp-traces-endpoint --limit-mm-per-prompt --mm-* --runner "
     "--enable-sleep-mode --disable-custom-all-reduce --root-path --middleware --stream-interval",
     "--backend --max_beam_width --num_postprocess_workers --otlp_traces_endpoint",
     "--numa --keep --context-shift -mm --mmproj --embedding --embeddings "
     "--rerank --slots --warmup --webui --threads-http -kvu --kv-unified -ot --override-tensor -cmoe --cpu-moe"},
});

// The flags of `vllm complete`, `vllm chat` and llama.cpp's command-line programs.
constexpr auto kForeignClientFlags = std::to_array<ForeignFlag>({
    {"--url", "", "--host --port", "--address HOST:PORT"},
    {"--api-key", "", "", "--api-key-file"},
    {"", "", "--predict --n-predict", "--max-tokens"},
    {"", "", "--temp", "--temperature"},
    {"", "", "-s", "--seed"},
    {"", "", "--repeat-penalty", "--repetition-penalty"},
    {"", "", "-r --reverse-prompt", "--stop"},
    {"", "", "-l", "--logit-bias"},
    {"--system-prompt", "", "-sys --system-prompt", "--system"},
    {"", "", "-sysf --system-prompt-file", "--system-file"},
    {"", "", "-j", "--json-schema"},
    {"", "", "-jf", "--json-schema-file"},
    {"--model-name", "", "", "", "The server's model is used"},
});

// Like kForeignClientFlags, for the flags that do not apply to `caravan chat`.
constexpr auto kForeignGenerateFlags = std::to_array<ForeignFlag>({
    {"-q --quick", "", "-p --prompt -f --file", "", "Pass the prompt as an argument, or on standard input"},
    {"", "", "-cnv --conversation -i --interactive", "", "The command `caravan chat` is interactive"},
    {"", "", "-m", "", "The server's model is used"},
});

// The flags of `vllm run-batch`, in addition to those of `vllm serve`.
constexpr auto kForeignBatchFlags = std::to_array<ForeignFlag>({
    {"--input-file", "", "", "--input"},
    {"--output-file", "", "", "--output"},
});

// The flags of `vllm bench serve`.
constexpr auto kForeignBenchFlags = std::to_array<ForeignFlag>({
    {"--base-url --host --port --endpoint --backend", "", "", "--address"},
    {"--max-concurrency", "", "", "--clients"},
    {"--num-prompts", "", "", "--requests"},
    {"--served-model-name", "", "", "--model"},
    {"--dataset-name --input-len --output-len --random-*", "", "", "--workload"},
    {"--dataset-path", "", "", "--prompts"},
    {"--save-result --result-*", "", "", "--json"},
    {"--ignore-eos", "", "", "", "That behavior is always enabled"},
    {"--request-rate --burstiness", "", "", "", "Its clients are closed-loop; see --clients"},
});
// clang-format on

}  // namespace

std::vector<ForeignFlag> GetForeignFlags(absl::string_view command_name) {
  std::vector<ForeignFlag> flags;
  if (command_name == "bench") flags.append_range(kForeignBenchFlags);
  if (command_name == "batch") flags.append_range(kForeignBatchFlags);
  if (command_name == "generate") flags.append_range(kForeignGenerateFlags);
  if (command_name == "generate" || command_name == "chat") {
    flags.append_range(kForeignClientFlags);
  }
  if (command_name == "serve" || command_name == "demo" || command_name == "batch" ||
      command_name == "chat") {
    flags.append_range(kForeignServeFlags);
  }
  return flags;
}

}  // namespace caravan
