#include "scheduler/wait_reason_tracker.h"

#include <algorithm>
#include <utility>

namespace caravan {
namespace {

template <typename Count>
void MoveCount(int count, WaitReason source, WaitReason destination,
               std::array<Count, kNumWaitReasons>& counts) {
  counts[std::to_underlying(source)] -= count;
  counts[std::to_underlying(destination)] += count;
}

}  // namespace

WaitReason WaitReasonTracker::GetTenantReason(const Tenant& tenant) const {
  const auto blocking_skip = std::ranges::find_if(
      skips_, [&](const Skip& skip) { return skip.tenant == &tenant && skip.blocks_tenant; });
  return blocking_skip == skips_.end() ? scan_end_reason_ : blocking_skip->reason;
}

WaitReason WaitReasonTracker::GetReason(const Sequence& sequence) const {
  if (sequence.stage == Stage::kLoading) return WaitReason::kBlocksLoading;
  const auto skip = std::ranges::find(skips_, &sequence, &Skip::sequence);
  return skip == skips_.end() ? GetTenantReason(*sequence.request.tenant) : skip->reason;
}

std::array<int, kNumWaitReasons> WaitReasonTracker::CountSequencesByReason(
    int num_queued_sequences) const {
  std::array<int, kNumWaitReasons> counts = {};
  counts[std::to_underlying(scan_end_reason_)] = num_queued_sequences;
  for (const Skip& skip : skips_) {
    if (skip.blocks_tenant) {
      MoveCount(std::ssize(skip.tenant->queue), scan_end_reason_, skip.reason, counts);
    } else {
      MoveCount(1, GetTenantReason(*skip.tenant), skip.reason, counts);
    }
  }
  return counts;
}

void WaitReasonTracker::AddRequest(Request& request) const {
  for (int i = 0; i < kNumWaitReasons; ++i) {
    request.wait_step_offsets[i] = -step_counts_[i] - request.tenant->wait_step_offsets[i];
  }
}

void WaitReasonTracker::RecordStep() {
  ++step_counts_[std::to_underlying(scan_end_reason_)];
  for (const Skip& skip : skips_) {
    if (skip.blocks_tenant) {
      MoveCount(1, scan_end_reason_, skip.reason, skip.tenant->wait_step_offsets);
    } else {
      MoveCount(1, GetTenantReason(*skip.tenant), skip.reason,
                skip.sequence->request.wait_step_offsets);
    }
  }
}

WaitStepCounts WaitReasonTracker::GetHistory(const Request& request) const {
  WaitStepCounts counts = step_counts_;
  for (int i = 0; i < kNumWaitReasons; ++i) {
    counts[i] += request.tenant->wait_step_offsets[i] + request.wait_step_offsets[i];
  }
  return counts;
}

void WaitReasonTracker::ReassignStepsSince(const WaitStepCounts& earlier_history, WaitReason reason,
                                           Request& request) const {
  const WaitStepCounts history = GetHistory(request);
  for (int i = 0; i < kNumWaitReasons; ++i) {
    MoveCount(history[i] - earlier_history[i], static_cast<WaitReason>(i), reason,
              request.wait_step_offsets);
  }
}

std::optional<WaitReason> WaitReasonTracker::FindMostFrequentReason(const Request& request) const {
  const WaitStepCounts counts = GetHistory(request);
  const int reason_index = std::ranges::max_element(counts) - counts.begin();
  if (counts[reason_index] == 0) return std::nullopt;
  return static_cast<WaitReason>(reason_index);
}

}  // namespace caravan
