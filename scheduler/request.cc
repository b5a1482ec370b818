#include "scheduler/request.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/numbers.h"
#include "kvcache/salt.h"
#include "scheduler/constraints/grammar_source.h"

namespace caravan {
namespace {

std::string BuildRequestSalt(const RequestParams& params) {
  std::string salt = BuildSalt(params.tenant, params.cache_salt);
  if (params.adapter != nullptr) {
    AppendAdapterToSalt(params.adapter->name, params.adapter->digest, salt);
  }
  return salt;
}

Prefix BuildPrefix(const Sequence& sequence, int num_tokens, bool has_extended_rope) {
  const std::span tokens = sequence.tokens;
  return {sequence.request.GetSalt(has_extended_rope),
          tokens.first(std::min<size_t>(num_tokens, tokens.size())),
          sequence.request.params().retention, &sequence.request.params().adapter};
}

}  // namespace

Sequence::Sequence(Request& request, int index)
    : request(request), index(index), logits_processor(request.params()) {
  tokens.reserve(std::min(request.max_length(), request.prompt_length() + kMinOutputCapacity));
  tokens.append_range(request.params().prompt);
}

Prefix Sequence::GetPrefix(int num_tokens) const {
  return BuildPrefix(*this, num_tokens, needs_extended_rope());
}

Prefix Sequence::GetComputedPrefix() const {
  return BuildPrefix(*this, num_computed_tokens, has_extended_rope_kv);
}

int Sequence::GetMaxReusableTokenCount() const {
  return request.GetNextPromptLogprobPosition().value_or(length() - 1);
}

void Sequence::AcquirePrefix(PrefixMatch match, KvCache& cache) {
  has_extended_rope_kv = needs_extended_rope();
  num_computed_tokens = match.num_tokens;
  block_table =
      cache.AcquirePrefixBlocks(std::move(match), GetPrefix(length()), request.params().tenant);
}

SamplingRequest Sequence::MakeSamplingRequest(int token_index, int position) const {
  const SamplingParams& sampling = request.params().sampling;
  return {.token_index = token_index,
          .top_logprobs = request.params().num_logprobs,
          .temperature = sampling.temperature,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .uniform_sample = ToUniformFloat(Mix64(Mix64(Mix64(sampling.seed) + index) + position))};
}

FinishReason Sequence::AppendToken(TokenId token) {
  // The default growth would double the prompt's capacity too.
  if (tokens.size() == tokens.capacity()) tokens.reserve(tokens.size() + num_output_tokens());
  tokens.push_back(token);
  --num_tokens_in_flight;
  logits_processor.RecordOutputToken(token);
  const RequestParams& params = request.params();
  if (std::ranges::contains(params.stop_tokens, token)) return FinishReason::kStop;
  // Under ignore_eos, a grammar allows an EOS token only if nothing else can follow.
  if (params.grammar_source && std::ranges::contains(params.grammar_source->eos_tokens, token)) {
    return FinishReason::kStop;
  }
  return num_output_tokens() == params.max_tokens ? FinishReason::kLength : FinishReason::kNone;
}

void Sequence::TruncateOutput(int num_kept_tokens) {
  tokens.resize(request.prompt_length() + num_kept_tokens);
  num_tokens_in_flight = 0;
  num_computed_tokens = std::min(num_computed_tokens, length() - 1);
}

Request::Request(RequestId id, RequestParams params, std::shared_ptr<const void> memory_charge)
    : timing{.arrival_time = GetMonotonicTime()},
      memory_charge_(std::move(memory_charge)),
      id_(id),
      params_(std::move(params)),
      salt_(BuildRequestSalt(params_)),
      num_base_salt_bytes_(salt_.size()) {
  sequences_.reserve(params_.num_sequences);  // The queues store pointers to the elements.
  sequences_.emplace_back(*this, 0);
}

void Request::SetRopeLengthRule(const RopeLengthRule& rule) {
  rope_length_rule_ = rule;
  if (max_length() <= rule.original_length) return;
  AppendRopeLengthToSalt(rule.recompute_on_crossing ? rule.original_length + 1 : prompt_length(),
                         salt_);
}

void Request::SetGrammar(std::shared_ptr<const CompiledGrammar> grammar) {
  grammar_ = std::move(grammar);
  sequences_.front().logits_processor.SetGrammar(grammar_);
}

void Request::CreateAllSequences() {
  while (sequences_.size() < params_.num_sequences) {
    sequences_.emplace_back(*this, sequences_.size()).logits_processor.SetGrammar(grammar_);
  }
}

}  // namespace caravan
