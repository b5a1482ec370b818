#include "cli/bench/roofline.h"

#include <algorithm>
#include <span>

#include "kernels/quantization/quantizer.h"

namespace caravan {
namespace {

constexpr int kBytesPerKvElement = 2;

// The code, a byte per subgroup for the multiplier and zero point, and a float scale per group.
constexpr double kBitsPerInt4Weight = 4 + 8.0 / kSubgroupSize + 32.0 / kInt4GroupSize;

// The bytes of weights that one decode step reads.
double ComputeGemmBytes(const RooflineModel& model) {
  const double num_layer_weights = model.config.CountDecoderParameters();
  const double num_lm_head_weights = model.config.CountEmbeddingParameters();
  return model.weight_dtype == DType::kInt4
             ? num_layer_weights * kBitsPerInt4Weight / 8 + num_lm_head_weights
             : (num_layer_weights + num_lm_head_weights) * GetDTypeSize(model.weight_dtype);
}

// The (query, key) pairs of causal attention for the queries at positions [begin, end).
double CountAttentionPairs(double begin, double end) {
  return (end - begin) * (begin + end + 1) / 2;
}

}  // namespace

Roofline ComputeRoofline(const RooflineModel& model, const cpu::PeakRates& peak_rates,
                         std::vector<BenchmarkRequest> requests, int num_clients,
                         double text_prompt_length) {
  const ModelConfig& config = model.config;
  // A multiply-add is 2 operations. An attention pair has 2 multiply-adds per query element, for
  // Q*K and P*V, and reads one key and one value.
  const double operations_per_pair = 4.0 * config.num_layers * config.GetQuerySize();
  const double kv_bytes_per_token =
      2.0 * config.num_layers * config.GetKvSize() * kBytesPerKvElement;
  const double num_decoder_parameters = config.CountDecoderParameters();
  const double num_gemm_parameters = config.CountGemmParameters();

  double num_prompt_tokens = 0;
  double num_prefill_tokens = 0;
  double num_prefill_pairs = 0;
  double num_decode_tokens = 0;
  double num_decode_steps = 0;
  double num_decode_pairs = 0;
  double num_kv_token_reads = 0;  // Like num_decode_pairs, but a shared prefix is counted once.
  // After sorting, a prompt's longest prefix shared with an earlier prompt is with its predecessor.
  std::ranges::sort(requests, {}, &BenchmarkRequest::prompt_token_ids);
  for (std::span<const TokenId> previous_prompt; const BenchmarkRequest& request : requests) {
    const std::span prompt = request.prompt_token_ids;
    const double prompt_length = prompt.empty() ? text_prompt_length : prompt.size();
    const double shared_length =
        std::ranges::mismatch(prompt, previous_prompt).in1 - prompt.begin();
    const double unique_length = prompt_length - shared_length;
    previous_prompt = prompt;
    num_prompt_tokens += prompt_length;
    num_prefill_tokens += unique_length;
    num_prefill_pairs += CountAttentionPairs(shared_length, prompt_length);

    const double decode_length = request.max_tokens - 1;  // Prefill produces the first token.
    num_decode_tokens += decode_length;
    num_decode_steps = std::max(num_decode_steps, decode_length);
    num_decode_pairs += CountAttentionPairs(prompt_length, prompt_length + decode_length);
    num_kv_token_reads += CountAttentionPairs(unique_length, unique_length + decode_length);
  }
  num_decode_steps = std::max(num_decode_steps, num_decode_tokens / num_clients);

  const double gemm_rate = model.weight_dtype == DType::kBf16
                               ? peak_rates.operations_per_second
                               : peak_rates.int8_operations_per_second;
  const double pairs_per_second = peak_rates.operations_per_second / operations_per_pair;
  const double prefill_seconds = 2 * num_decoder_parameters * num_prefill_tokens / gemm_rate +
                                 num_prefill_pairs / pairs_per_second;
  const double gemm_seconds =
      std::max(2 * num_gemm_parameters * num_decode_tokens / gemm_rate,
               ComputeGemmBytes(model) * num_decode_steps / peak_rates.bytes_per_second);
  const double attention_seconds =
      std::max(num_decode_pairs / pairs_per_second,
               kv_bytes_per_token * num_kv_token_reads / peak_rates.bytes_per_second);
  const double total_seconds = prefill_seconds + gemm_seconds + attention_seconds;
  return {.peak_rates = peak_rates,
          .output_tokens_per_second = (num_decode_tokens + requests.size()) / total_seconds,
          .prompt_tokens_per_second = num_prompt_tokens / total_seconds,
          .gemm_operations_per_second = gemm_rate};
}

}  // namespace caravan
