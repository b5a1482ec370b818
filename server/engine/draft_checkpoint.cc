#include "server/engine/draft_checkpoint.h"

#include <algorithm>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "model/checkpoint/model_directory.h"

namespace caravan {
namespace {

// Models of one family rename their reserved special tokens, and add tokens at the end.
absl::Status CheckSameTokens(const Tokenizer& draft, const Tokenizer& target) {
  for (TokenId id = 0; id < std::min(draft.vocab_size(), target.vocab_size()); ++id) {
    const auto have_same_bytes = [&](bool skip_special_tokens) {
      return draft.DecodeTokenBytes(id, skip_special_tokens) ==
             target.DecodeTokenBytes(id, skip_special_tokens);
    };
    if (have_same_bytes(true) || have_same_bytes(false)) continue;
    return InvalidArgument(
        "its tokenizer differs from that of `model`: token %d is \"%s\", but \"%s\" in `model`", id,
        absl::CHexEscape(draft.DecodeTokenBytes(id, false)),
        absl::CHexEscape(target.DecodeTokenBytes(id, false)));
  }
  return absl::OkStatus();
}

absl::StatusOr<DraftCheckpoint> OpenDraftFiles(const EngineOptions& options,
                                               const Tokenizer& target_tokenizer, bool is_gpu) {
  ASSIGN_OR_RETURN(const std::filesystem::path directory,
                   ResolveModel(options.draft_model, options.draft_revision));
  RETURN_IF_ERROR(CheckModelDirectory(directory));
  DraftCheckpoint draft;
  ASSIGN_OR_RETURN(draft.config, LoadModelConfig(directory));
  ASSIGN_OR_RETURN(const std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Load(directory));
  RETURN_IF_ERROR(CheckSameTokens(*tokenizer, target_tokenizer));
  ASSIGN_OR_RETURN(draft.checkpoint, Checkpoint::Open(directory));
  ASSIGN_OR_RETURN(draft.weight_plan,
                   PlanWeights(draft.config, *draft.checkpoint, options.draft_weight_dtype));
  // The draft model's precision cannot change the output, so the CPU takes its fastest type.
  if (!is_gpu && !options.draft_weight_dtype && !draft.weight_plan.keeps_quantized_modules) {
    ASSIGN_OR_RETURN(draft.weight_plan, PlanWeights(draft.config, *draft.checkpoint, DType::kInt8));
  }
  return draft;
}

}  // namespace

absl::StatusOr<DraftCheckpoint> DraftCheckpoint::Open(const EngineOptions& options,
                                                      const Tokenizer& target_tokenizer,
                                                      bool is_gpu) {
  absl::StatusOr<DraftCheckpoint> draft = OpenDraftFiles(options, target_tokenizer, is_gpu);
  if (draft.ok()) return draft;
  const std::string message = absl::StrReplaceAll(
      draft.status().message(),
      {{"`revision`", "`draft_revision`"}, {"`weight_dtype`", "`draft_weight_dtype`"}});
  return WithContext("`draft_model`", absl::Status(draft.status().code(), message));
}

// Beyond original_length, the RoPE frequencies of cached keys would depend on the sequence.
ModelOptions DraftCheckpoint::MakeModelOptions(const ModelOptions& target_options) const {
  ModelOptions options = {.limits = target_options.limits,
                          .kv = {.tokens_per_block = target_options.kv.tokens_per_block,
                                 .dtype = target_options.kv.dtype,
                                 .num_host_blocks = target_options.kv.num_host_blocks},
                          .weight_dtype = weight_plan.dtype,
                          .num_load_threads = target_options.num_load_threads,
                          .weight_plan = weight_plan};
  options.limits.max_seq_len =
      std::min({options.limits.max_seq_len, config.context_length, config.rope.original_length});
  return options;
}

}  // namespace caravan
