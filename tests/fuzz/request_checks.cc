#include "tests/fuzz/request_checks.h"

#include <cmath>

#include "base/utf8.h"
#include "scheduler/logits_state.h"
#include "server/chat/chat_renderer.h"
#include "server/engine/vocabulary.h"
#include "tests/fuzz/fuzz.h"
#include "tests/server/chat/test_templates.h"

namespace caravan {

LoadedModel MakeModelWithoutWeights() {
  LoadedModel model = {.max_seq_len = 400,
                       .scheduler_options = {.cache = {.num_device_blocks = 12}}};
  model.tokenizer = Tokenizer::Load(GetTestTokenizerPath("llama3")).value();
  model.config = {.vocab_size = model.tokenizer->vocab_size() - 1, .eos_token_ids = {2}};
  model.vocabulary = BuildVocabularyIndex(*model.tokenizer, model.config.vocab_size);
  model.chat_renderer = std::make_shared<ChatRenderer>(
      ChatTemplate::Create(*model.tokenizer, "fuzz",
                           MakeToolTemplate(kHermesCallList, kReasoningSuffix)),
      *model.tokenizer);
  return model;
}

void CheckRequestParams(const absl::StatusOr<RequestParams>& params_or_status,
                        const LoadedModel& model) {
  if (!params_or_status.ok()) {
    return CheckOrAbort(absl::IsInvalidArgument(params_or_status.status()) ||
                        absl::IsUnimplemented(params_or_status.status()));
  }
  const auto check_tokens = [&](std::span<const TokenId> tokens) {
    for (const TokenId token : tokens) CheckOrAbort(token >= 0 && token < model.config.vocab_size);
  };
  const RequestParams& params = *params_or_status;
  CheckOrAbort(!params.prompt.empty() && params.max_tokens >= 1);
  CheckOrAbort(params.prompt.size() + params.max_tokens <= model.GetEffectiveMaxSeqLen());
  CheckOrAbort(params.num_sequences >= 1 && params.num_sequences <= kMaxSequencesPerRequest &&
               !std::isnan(params.priority));
  for (const int num_logprobs : {params.num_logprobs, params.num_prompt_logprobs}) {
    CheckOrAbort(num_logprobs >= kNoLogprobs && num_logprobs <= kMaxTopLogprobs);
  }
  check_tokens(params.prompt);
  check_tokens(params.stop_tokens);
  for (const std::string& stop : params.stop_strings) CheckOrAbort(!stop.empty());
  for (const std::string& word : params.bad_words) CheckOrAbort(!word.empty() && IsValidUtf8(word));
  if (params.logits_state != nullptr) {
    CheckOrAbort(params.logits_state->CountHeapBytes() <=
                 LogitsState::EstimateHeapBytes(params, model.config.vocab_size));
  }
  for (const RetentionRange& range : params.retention) {
    CheckOrAbort(range.priority >= 0 && range.priority <= kMaxBlockPriority);
    CheckOrAbort(range.start >= 0 && range.duration >= absl::ZeroDuration());
  }

  const SamplingParams& sampling = params.sampling;
  CheckOrAbort(sampling.temperature == 0 || std::isfinite(1 / sampling.temperature));
  CheckOrAbort(sampling.top_k >= 0 && sampling.top_k < model.config.vocab_size);
  CheckOrAbort(sampling.top_p > 0 && sampling.top_p <= 1 && sampling.min_p >= 0 &&
               sampling.min_p <= 1);
  CheckOrAbort(std::isfinite(sampling.temperature + 1 / sampling.repetition_penalty +
                             sampling.presence_penalty + sampling.frequency_penalty));
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_tokens({&token, 1});
    CheckOrAbort(std::isfinite(bias));
  }
}

}  // namespace caravan
