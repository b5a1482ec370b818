#include "server/engine/request_validator.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/random/random.h"
#include "base/status.h"
#include "base/utf8.h"
#include "model/tokenizer/nfc.h"
#include "scheduler/constraints/grammar_source.h"
#include "scheduler/logits_state.h"
#include "server/chat/chat_constraint.h"
#include "server/chat/chat_renderer.h"

namespace caravan {
namespace {

// Dividing logits by a smaller temperature could overflow, and is equivalent to greedy decoding.
constexpr float kMinTemperature = 1e-6F;

// Also rejects NaN.
template <typename T>
absl::Status CheckRange(absl::string_view field, T value, T min, T max) {
  if (value >= min && value <= max) return absl::OkStatus();
  const std::string range = max == std::numeric_limits<T>::max()
                                ? absl::StrCat(min, " or more")
                                : absl::StrCat("from ", min, " to ", max);
  return absl::InvalidArgumentError(absl::StrCat(field, " is ", value, ", but must be ", range));
}

template <typename T>
absl::Status CheckMinimum(absl::string_view field, T value, T min) {
  return CheckRange(field, value, min, std::numeric_limits<T>::max());
}

absl::Status CheckStringList(absl::string_view field, const std::vector<std::string>& strings,
                             int max_entries) {
  RETURN_IF_ERROR(CheckFieldSize(field, strings.size(), max_entries, "entries"));
  for (int i = 0; i < strings.size(); ++i) {
    const std::string entry_field = absl::StrFormat("%s[%d]", field, i);
    if (strings[i].empty()) return InvalidArgument("%s is empty", entry_field);
    RETURN_IF_ERROR(CheckFieldSize(entry_field, strings[i].size(), kMaxStringBytes, "bytes"));
  }
  return absl::OkStatus();
}

// Requires params.prompt and params.chat_output.
absl::Status ValidateConstraint(const GenerationRequest& request, const LoadedModel& model,
                                const MemoryReserver& reserve_memory, RequestParams& params) {
  const auto reserve_translation_memory = [&](const Constraint& constraint) {
    return ReserveBytes(reserve_memory, params.prompt.capacity() * sizeof(TokenId) +
                                            EstimateTranslationBytes(constraint));
  };
  // The estimate also covers the copies that are made here.
  if (request.constraint) RETURN_IF_ERROR(reserve_translation_memory(*request.constraint));
  const std::optional<Constraint> constraint =
      params.chat_output == nullptr
          ? request.constraint
          : BuildChatConstraint(request.chat, *params.chat_output, request.constraint);
  if (!constraint) return absl::OkStatus();
  RETURN_IF_ERROR(reserve_translation_memory(*constraint));
  ASSIGN_OR_RETURN(params.grammar_source,
                   TranslateConstraint(*constraint, *model.vocabulary, model.config.eos_token_ids));
  return absl::OkStatus();
}

// Requires params.prompt.
absl::Status ValidateOutputSize(const GenerationRequest& request, const LoadedModel& model,
                                RequestParams& params) {
  const int num_remaining_tokens =
      model.GetEffectiveMaxSeqLen() - static_cast<int>(params.prompt.size());
  const int max_tokens = request.max_tokens.value_or(num_remaining_tokens);
  RETURN_IF_ERROR(CheckMinimum("max_tokens", max_tokens, request.prompt_logprobs ? 0 : 1));
  RETURN_IF_ERROR(CheckRange("min_tokens", request.min_tokens, 0, max_tokens));
  params.max_tokens = std::clamp(max_tokens, 1, num_remaining_tokens);
  params.min_tokens = request.min_tokens;
  params.num_sequences = request.n.value_or(1);
  return CheckRange("n", params.num_sequences, 1, kMaxSequencesPerRequest);
}

absl::Status ValidateStopConditions(const GenerationRequest& request, const LoadedModel& model,
                                    RequestParams& params) {
  RETURN_IF_ERROR(
      CheckFieldSize("stop_token_ids", request.stop_token_ids.size(), kMaxListSize, "entries"));
  RETURN_IF_ERROR(CheckTokenIds("stop_token_ids", request.stop_token_ids, model.config.vocab_size));
  params.stop_tokens = request.stop_token_ids;
  if (!request.ignore_eos) params.stop_tokens.append_range(model.config.eos_token_ids);

  RETURN_IF_ERROR(CheckStringList("stop", request.stop, kMaxStopStrings));
  params.stop_strings = request.stop;
  for (const std::string& stop : request.stop) {
    RETURN_IF_ERROR(TokenizeField("stop", stop, /*add_special_tokens=*/false, model).status());
    // A special token produces no output text, so it must be matched by its id.
    if (const std::optional<TokenId> token_id = FindSpecialToken(*model.tokenizer, stop)) {
      params.stop_tokens.push_back(*token_id);
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateBadWords(const GenerationRequest& request, RequestParams& params) {
  RETURN_IF_ERROR(CheckStringList("bad_words", request.bad_words, kMaxListSize));
  params.bad_words = request.bad_words;
  for (const std::string& word : request.bad_words) {
    RETURN_IF_ERROR(CheckUtf8("bad_words", word));
    // Models generate NFC text, regardless of the normalization form of `word`.
    std::string nfc_word = tokenizer::NormalizeNfc(word);
    if (nfc_word != word) params.bad_words.push_back(std::move(nfc_word));
  }
  return absl::OkStatus();
}

absl::Status ValidateSamplingFilters(const GenerationRequest::Sampling& sampling, int vocab_size,
                                     SamplingParams& params) {
  const bool implies_sampling = sampling.top_k || sampling.top_p || sampling.min_p || sampling.seed;
  const float temperature = sampling.temperature.value_or(implies_sampling ? 1 : 0);
  const int top_k = sampling.top_k.value_or(0);
  params.top_p = sampling.top_p.value_or(1);
  params.min_p = sampling.min_p.value_or(0);
  RETURN_IF_ERROR(CheckMinimum("sampling.temperature", temperature, 0.0F));
  RETURN_IF_ERROR(CheckMinimum("sampling.top_k", top_k, -1));
  RETURN_IF_ERROR(CheckRange("sampling.min_p", params.min_p, 0.0F, 1.0F));
  if (std::isnan(params.top_p) || params.top_p <= 0 || params.top_p > 1) {
    return InvalidArgument("sampling.top_p is %g, but must be above 0 and at most 1", params.top_p);
  }
  params.temperature = temperature < kMinTemperature || top_k == 1 ? 0 : temperature;
  params.top_k = top_k < vocab_size ? std::max(top_k, 0) : 0;
  params.seed = sampling.seed ? *sampling.seed : absl::Uniform<uint64_t>(absl::BitGen());
  return absl::OkStatus();
}

absl::Status ValidatePenalties(const GenerationRequest::Sampling& sampling, int vocab_size,
                               SamplingParams& params) {
  params.repetition_penalty = sampling.repetition_penalty.value_or(1);
  params.presence_penalty = sampling.presence_penalty;
  params.frequency_penalty = sampling.frequency_penalty;
  RETURN_IF_ERROR(
      CheckRange("sampling.repetition_penalty", params.repetition_penalty, 0.01F, 100.0F));
  RETURN_IF_ERROR(CheckRange("sampling.presence_penalty", params.presence_penalty, -2.0F, 2.0F));
  RETURN_IF_ERROR(CheckRange("sampling.frequency_penalty", params.frequency_penalty, -2.0F, 2.0F));

  RETURN_IF_ERROR(
      CheckFieldSize("sampling.logit_bias", sampling.logit_bias.size(), kMaxListSize, "entries"));
  for (const auto& [token_id, bias] : sampling.logit_bias) {
    RETURN_IF_ERROR(CheckTokenIds("sampling.logit_bias", {&token_id, 1}, vocab_size));
    RETURN_IF_ERROR(
        CheckRange(absl::StrFormat("sampling.logit_bias[%d]", token_id), bias, -100.0F, 100.0F));
  }
  params.logit_bias = sampling.logit_bias;
  return absl::OkStatus();
}

absl::Status ValidateLogprobs(const GenerationRequest& request, int vocab_size,
                              RequestParams& params) {
  const int max_logprobs = std::min(kMaxTopLogprobs, vocab_size);
  RETURN_IF_ERROR(CheckRange("logprobs", request.logprobs.value_or(0), 0, max_logprobs));
  RETURN_IF_ERROR(
      CheckRange("prompt_logprobs", request.prompt_logprobs.value_or(0), 0, max_logprobs));
  params.num_logprobs = request.logprobs.value_or(kNoLogprobs);
  params.num_prompt_logprobs = request.prompt_logprobs.value_or(kNoLogprobs);
  return absl::OkStatus();
}

// Errors name the fields `field_prefix` + "priority" and `field_prefix` + "duration_ms".
absl::Status AppendRetentionRange(const std::string& field_prefix, RetentionRange range,
                                  std::optional<int> priority, std::optional<int64_t> duration_ms,
                                  RequestParams& params) {
  if (priority) range.priority = *priority;
  if (duration_ms) range.duration = absl::Milliseconds(*duration_ms);
  RETURN_IF_ERROR(CheckRange(field_prefix + "priority", range.priority, 0, kMaxBlockPriority));
  RETURN_IF_ERROR(CheckMinimum<int64_t>(field_prefix + "duration_ms", duration_ms.value_or(0), 0));
  params.retention.push_back(range);
  return absl::OkStatus();
}

// Requires params.prompt.
absl::Status ValidateRetention(const GenerationRequest::Retention& retention,
                               RequestParams& params) {
  constexpr int kUnbounded = std::numeric_limits<int>::max();
  const int num_prompt_tokens = static_cast<int>(params.prompt.size());
  RETURN_IF_ERROR(
      CheckFieldSize("retention.ranges", retention.ranges.size(), kMaxRetentionRanges, "entries"));
  for (int i = 0; i < retention.ranges.size(); ++i) {
    const auto& [start, token_end, priority, duration_ms] = retention.ranges[i];
    const std::string field_prefix = absl::StrFormat("retention.ranges[%d].", i);
    RETURN_IF_ERROR(CheckMinimum(field_prefix + "token_start", start, 0));
    RETURN_IF_ERROR(
        CheckMinimum(field_prefix + "token_end", token_end.value_or(kUnbounded), start));
    const int end = std::min(token_end.value_or(kUnbounded), num_prompt_tokens);
    for (int j = 0; j < i; ++j) {
      if (std::max(start, params.retention[j].start) < std::min(end, params.retention[j].end)) {
        return InvalidArgument("retention.ranges[%d] overlaps retention.ranges[%d]", i, j);
      }
    }
    RETURN_IF_ERROR(
        AppendRetentionRange(field_prefix, {start, end}, priority, duration_ms, params));
  }

  if (!retention.decode_priority && !retention.decode_duration_ms) return absl::OkStatus();
  return AppendRetentionRange("retention.decode_", {num_prompt_tokens, kUnbounded},
                              retention.decode_priority, retention.decode_duration_ms, params);
}

absl::Status AcquireAdapter(const GenerationRequest& request, AdapterRegistry& registry,
                            RequestParams& params) {
  if (request.adapter.empty() && !request.adapter_id) return absl::OkStatus();
  ASSIGN_OR_RETURN(AdapterRegistry::Lease lease, request.adapter_id
                                                     ? registry.AcquireById(*request.adapter_id)
                                                     : registry.AcquireByName(request.adapter));
  params.adapter = std::move(lease.identity);
  params.adapter_lease = std::move(lease.reference);
  return absl::OkStatus();
}

absl::Status ValidateKvPeer(const std::string& kv_peer, const LoadedModel& model) {
  if (kv_peer.empty() || std::ranges::contains(model.kv_peers, kv_peer)) return absl::OkStatus();
  return InvalidArgument("kv_peer is not the address of one of this server's `kv_peers`");
}

}  // namespace

absl::StatusOr<RequestParams> ValidateRequest(const GenerationRequest& request,
                                              const LoadedModel& model,
                                              const MemoryReserver& reserve_memory) {
  const int vocab_size = model.config.vocab_size;
  RequestParams params;
  RETURN_IF_ERROR(AcquireAdapter(request, *model.adapters, params));
  RETURN_IF_ERROR(ValidateSamplingFilters(request.sampling, vocab_size, params.sampling));
  RETURN_IF_ERROR(ValidatePrompt(request, model, reserve_memory, params));
  RETURN_IF_ERROR(ValidateOutputSize(request, model, params));
  RETURN_IF_ERROR(ValidateStopConditions(request, model, params));
  RETURN_IF_ERROR(ValidateBadWords(request, params));
  RETURN_IF_ERROR(ValidatePenalties(request.sampling, vocab_size, params.sampling));
  RETURN_IF_ERROR(ValidateLogprobs(request, vocab_size, params));
  RETURN_IF_ERROR(
      CheckFieldSize("cache_salt", request.cache_salt.size(), kMaxStringBytes, "bytes"));
  params.cache_salt = request.cache_salt;
  RETURN_IF_ERROR(ValidateKvPeer(request.kv_peer, model));
  params.kv_peer = request.kv_peer;
  RETURN_IF_ERROR(ValidateRetention(request.retention, params));
  if (request.priority) params.priority = *request.priority;
  RETURN_IF_ERROR(CheckRange("priority", params.priority, 0.0F, 1.0F));
  RETURN_IF_ERROR(ValidateConstraint(request, model, reserve_memory, params));
  const size_t grammar_bytes = params.grammar_source ? params.grammar_source->ebnf.capacity() : 0;
  // The factor 3 / 2 covers `params` and the temporary memory of LogitsState::Create.
  RETURN_IF_ERROR(
      ReserveBytes(reserve_memory, params.prompt.capacity() * sizeof(TokenId) + grammar_bytes +
                                       3 * LogitsState::EstimateHeapBytes(params, vocab_size) / 2));
  params.logits_state = LogitsState::Create(params, *model.vocabulary);
  return params;
}

void ApplySamplingDefaults(const SamplingDefaults& defaults,
                           GenerationRequest::Sampling& sampling) {
  if (!sampling.temperature) sampling.temperature = defaults.temperature.value_or(1);
  if (!sampling.top_k) sampling.top_k = defaults.top_k;
  if (!sampling.top_p) sampling.top_p = defaults.top_p;
  if (!sampling.min_p) sampling.min_p = defaults.min_p;
  if (!sampling.repetition_penalty) sampling.repetition_penalty = defaults.repetition_penalty;
}

}  // namespace caravan
