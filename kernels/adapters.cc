#include "kernels/adapters.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"

namespace caravan {
namespace {

std::vector<AdapterRows::Group> GroupRowsBySlot(std::span<const AdapterSlot> token_slots,
                                                auto token_indices) {
  std::vector<AdapterRows::Group> groups;
  int row = 0;
  for (const int token_index : token_indices) {
    const AdapterSlot slot = token_slots[token_index];
    auto group = std::ranges::lower_bound(groups, slot, {}, &AdapterRows::Group::slot);
    if (group == groups.end() || group->slot != slot) group = groups.insert(group, {.slot = slot});
    group->rows.push_back(row++);
  }
  return groups;
}

}  // namespace

bool HasAdapters(const Batch& batch) {
  return std::ranges::any_of(batch.sequences, [](const BatchSequence& sequence) {
    return sequence.adapter != kNoAdapter;
  });
}

void AdapterRows::AssignFromBatch(const Batch& batch, std::span<const int> sampled_token_indices) {
  std::vector<AdapterSlot> token_slots(batch.tokens.size(), kNoAdapter);
  for (const BatchSequence& sequence : batch.sequences) {
    std::fill_n(&token_slots[sequence.first_token_index], sequence.num_tokens, sequence.adapter);
  }
  groups_[static_cast<int>(RowSet::kTokens)] =
      GroupRowsBySlot(token_slots, std::views::iota(0, static_cast<int>(token_slots.size())));
  groups_[static_cast<int>(RowSet::kSampledTokens)] =
      GroupRowsBySlot(token_slots, sampled_token_indices);
  groups_[static_cast<int>(RowSet::kSamples)] = GroupRowsBySlot(
      token_slots, std::views::transform(batch.samples, &SamplingRequest::token_index));
}

absl::Status AdapterRows::CheckSlotsLoaded(absl::FunctionRef<bool(AdapterSlot)> is_loaded) const {
  for (const Group& group : GetGroups(RowSet::kTokens)) {
    if (group.slot == kNoAdapter || is_loaded(group.slot)) continue;
    return absl::InternalError(absl::StrCat("the batch uses the empty adapter slot ", group.slot));
  }
  return absl::OkStatus();
}

}  // namespace caravan
