#include "scheduler/fair_share.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace caravan {
namespace {

// Returns the last admitted of the eligible sequences with the lowest priority, or null.
template <typename Predicate>
Sequence* FindLowestPrioritySequence(std::span<Sequence* const> running, Predicate is_eligible) {
  Sequence* victim = nullptr;
  for (Sequence* sequence : running | std::views::filter(is_eligible)) {
    if (victim == nullptr ||
        sequence->request.params().priority <= victim->request.params().priority) {
      victim = sequence;
    }
  }
  return victim;
}

Sequence& SelectVictimInTenant(const Tenant& tenant, std::span<Sequence* const> running) {
  return *FindLowestPrioritySequence(
      running, [&](const Sequence* sequence) { return sequence->request.tenant == &tenant; });
}

// The time slice doubles with each pause, so that a sequence that exceeds its tenant's share by
// itself yields immediately to a single arrival, and still finishes under continuous arrivals.
bool HasUsedTimeSlice(const Sequence& sequence) {
  constexpr int kBaseTimeSliceSteps = 8;
  constexpr int kMaxDoublings = 7;
  const int num_doublings = std::min(sequence.pause_count, kMaxDoublings);
  return sequence.num_progress_steps >= kBaseTimeSliceSteps * ((1 << num_doublings) - 1);
}

}  // namespace

Sequence& FairSharePolicy::SelectBatchVictim(std::span<Sequence* const> running) {
  const Sequence* const sequence = std::ranges::max(
      std::views::reverse(running), {},
      [](const Sequence* candidate) { return candidate->request.tenant->num_running_sequences; });
  return SelectVictimInTenant(*sequence->request.tenant, running);
}

Sequence& FairSharePolicy::SelectPoolVictim(std::span<Sequence* const> running) const {
  return SelectVictimInTenant(FindTenantWithMostBlocks(running), running);
}

Sequence* FairSharePolicy::FindPoolVictim(const Tenant& starved_tenant,
                                          std::span<Sequence* const> running) const {
  if (running.empty()) return nullptr;  // Loads hold the blocks.
  const Tenant& tenant = FindTenantWithMostBlocks(running);
  const int num_fair_share_blocks = GetFairShareBlockCount(starved_tenant);
  if (reservation_policy_.CountTenantBlocks(tenant, running) <= num_fair_share_blocks)
    return nullptr;
  return FindLowestPrioritySequence(running, [&](const Sequence* sequence) {
    return sequence->request.tenant == &tenant &&
           (HasUsedTimeSlice(*sequence) ||
            reservation_policy_.CountReservedBlocks(*sequence) <= num_fair_share_blocks);
  });
}

// A tie selects the tenant of the last admitted sequence.
const Tenant& FairSharePolicy::FindTenantWithMostBlocks(std::span<Sequence* const> running) const {
  const Tenant* largest_tenant = nullptr;
  int max_blocks = -1;
  absl::flat_hash_set<const Tenant*> visited_tenants;
  for (const Sequence* sequence : std::views::reverse(running)) {
    const Tenant* const tenant = sequence->request.tenant;
    if (!visited_tenants.insert(tenant).second) continue;
    const int num_blocks = reservation_policy_.CountTenantBlocks(*tenant, running);
    if (num_blocks <= max_blocks) continue;
    largest_tenant = tenant;
    max_blocks = num_blocks;
  }
  return *largest_tenant;
}

std::vector<Sequence*> SelectStepSequences(std::span<Sequence* const> running, int max_sequences,
                                           int64_t step_index) {
  struct Candidate {
    Sequence* sequence;
    int rank_in_tenant = 0;
  };
  std::vector<Candidate> candidates;
  for (Sequence* sequence : running) {
    if (sequence->is_schedulable()) candidates.push_back({sequence});
  }
  std::ranges::stable_sort(candidates, std::greater(), [](const Candidate& candidate) {
    return candidate.sequence->last_omitted_step;
  });
  absl::flat_hash_map<const Tenant*, int> count_by_tenant;
  for (auto& [sequence, rank] : candidates) rank = count_by_tenant[sequence->request.tenant]++;
  std::ranges::stable_sort(candidates, {}, &Candidate::rank_in_tenant);

  std::vector<Sequence*> selected_sequences;
  for (const auto& [sequence, rank] : candidates) {
    if (std::ssize(selected_sequences) < max_sequences) {
      selected_sequences.push_back(sequence);
    } else {
      sequence->last_omitted_step = step_index;
    }
  }
  std::ranges::sort(selected_sequences, {}, &Sequence::admission_index);
  return selected_sequences;
}

PrefillOrder OrderPrefills(std::span<Sequence* const> running, bool should_yield,
                           int num_queued_sequences) {
  std::vector<Sequence*> prefills;
  for (Sequence* sequence : running) {
    if (!sequence->is_decoding() && sequence->is_schedulable()) prefills.push_back(sequence);
  }
  if (prefills.empty()) return {};
  std::ranges::sort(prefills, {}, [](const Sequence* sequence) {
    return std::pair(sequence->request.tenant->prefill_stamp, sequence->admission_index);
  });
  Tenant* const first_tenant = prefills.front()->request.tenant;
  if (!should_yield) return {first_tenant, std::move(prefills)};

  const auto first_tenant_end = std::ranges::find_if(
      prefills, [&](const Sequence* sequence) { return sequence->request.tenant != first_tenant; });
  const auto oldest_prefill = std::rotate(prefills.begin(), prefills.begin() + 1, first_tenant_end);
  const bool is_other_tenant_queued = num_queued_sequences > std::ssize(first_tenant->queue);
  const auto first_deferred = is_other_tenant_queued ? prefills.begin() : oldest_prefill;
  return {first_tenant, {prefills.begin(), first_deferred}, {first_deferred, prefills.end()}};
}

}  // namespace caravan
