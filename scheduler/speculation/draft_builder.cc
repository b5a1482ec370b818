#include "scheduler/speculation/draft_builder.h"

#include <algorithm>

namespace caravan {
namespace {

constexpr int kMaxDraftTokensPerSequence = 16;

}  // namespace

bool DraftBuilder::CanAppendToken(const Sequence& sequence) const {
  const int draft_length = std::ssize(sequence.draft_state->draft.tokens);
  // The last token of a sequence is never computed.
  int end_position = sequence.request.max_length() - 1;
  // Positions from rule.original_length onward need the extended RoPE frequencies.
  if (const RopeLengthRule& rule = options_.rope_length_rule;
      rule.recompute_on_crossing && !sequence.has_extended_rope_kv) {
    end_position = std::min(end_position, rule.original_length);
  }
  return num_draft_tokens_ < limits_.max_draft_tokens &&
         draft_length < kMaxDraftTokensPerSequence && sequence.draft_end_position() < end_position;
}

bool DraftBuilder::AppendToken(Sequence& sequence, TokenId token, bool is_from_model) {
  if (!CanAppendToken(sequence) ||
      std::ranges::contains(sequence.request.params().stop_tokens, token)) {
    return false;
  }
  Draft& draft = sequence.draft_state->draft;
  BlockTable& table = sequence.block_table;
  const int num_slots = sequence.draft_end_position() + 1;
  if (cache_.CountRequiredBlocks(num_slots) > std::ssize(table.blocks)) {
    const bool needs_spare_block =
        table.num_referenced_blocks() >= reservation_policy_.CountReservedBlocks(sequence);
    if (needs_spare_block && limits_.num_spare_blocks <= 0) return false;
    if (!cache_.AllocateBlocks(table, num_slots)) return false;
    limits_.num_spare_blocks -= needs_spare_block;
  }
  draft.tokens.push_back(token);
  draft.is_from_model.push_back(is_from_model);
  ++num_draft_tokens_;
  return true;
}

}  // namespace caravan
