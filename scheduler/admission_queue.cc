#include "scheduler/admission_queue.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace caravan {
namespace {

// These bound the work of one step. A scan visits the first kNumLeadingTenants blocked tenants, and
// then kNumLeadingTenants more, starting after resume_rank_.
constexpr int kNumLeadingTenants = 16;
constexpr int kMaxSkipsPerTenant = 16;
constexpr int kMaxSkipsPerScan = 64;

// True if the last token of `sequence` is in flight, or if a sibling sequence is computing the
// prompt, which `sequence` can then share in a later step.
bool IsWaitingForComputation(const Sequence& sequence) {
  const std::span<const Sequence> siblings = sequence.request.sequences();
  return !sequence.is_schedulable() ||
         (std::ranges::none_of(siblings, &Sequence::has_computed_prompt) &&
          std::ranges::contains(siblings, Stage::kRunning, &Sequence::stage));
}

}  // namespace

void AdmissionQueue::RemoveSequence(Sequence& sequence) {
  std::erase_if(wait_reasons_.skips(),
                [&](const WaitReasonTracker::Skip& skip) { return skip.sequence == &sequence; });
  backfill_policy_.RemoveReservation(sequence);
  std::erase(loaded_sequences_, &sequence);
  if (starved_sequence_ == &sequence) starved_sequence_ = nullptr;
  sequence.admission_attempt = {};
}

// --- Starvation

// Round robin alone would leave a tenant waiting while another's long outputs fill the batch or the
// pool. A starved sequence stays so until it is admitted, or else its victims would resume first.
Sequence* AdmissionQueue::UpdateStarvedSequence(std::span<Sequence* const> running) {
  Sequence* const previous_sequence = std::exchange(starved_sequence_, nullptr);
  if (tenant_queues_.num_tenants() < 2 || tenant_queues_.num_queued_sequences() == 0)
    return nullptr;

  const int num_unreserved_blocks = reservation_policy_.CountUnreservedBlocks(running);
  Sequence* victim = nullptr;
  const auto try_mark_starved = [&](Sequence& sequence) {
    const LimitingResource limiting_resource =
        FindLimitingResource(sequence, num_unreserved_blocks, running);
    if (limiting_resource == LimitingResource::kNotPreemptible) return;
    if (limiting_resource == LimitingResource::kNone && &sequence != previous_sequence) return;
    if (limiting_resource == LimitingResource::kBlocks) {
      victim = fair_share_.FindPoolVictim(*sequence.request.tenant, running);
      if (victim == nullptr) return;
    }
    if (limiting_resource == LimitingResource::kBatchSize &&
        options_.policy == SchedulerPolicy::kMaxUtilization) {
      victim = &FairSharePolicy::SelectBatchVictim(running);
    }
    starved_sequence_ = &sequence;
  };

  if (previous_sequence != nullptr) try_mark_starved(*previous_sequence);
  TenantRank rank;
  for (int i = 0; i < kNumLeadingTenants && starved_sequence_ == nullptr; ++i) {
    const Tenant* const tenant = tenant_queues_.FindQueuedTenantAfter(rank);
    if (tenant == nullptr) break;
    try_mark_starved(**tenant->queue.begin());
    rank = tenant->rank();
  }
  return victim;
}

// GUARANTEED_NO_EVICT never preempts a tenant's blocks. It time-slices a full batch by running more
// than max_batch_size sequences.
AdmissionQueue::LimitingResource AdmissionQueue::FindLimitingResource(
    const Sequence& sequence, int num_unreserved_blocks, std::span<Sequence* const> running) const {
  const Tenant& tenant = *sequence.request.tenant;
  const bool is_batch_full = running.size() >= options_.max_batch_size;
  const bool can_pause = options_.policy == SchedulerPolicy::kMaxUtilization;
  if ((is_batch_full && !fair_share_.FitsBatchShare(tenant)) ||
      (!can_pause && running.size() == options_.max_running_sequences()) ||
      IsWaitingForComputation(sequence)) {
    return LimitingResource::kNotPreemptible;
  }

  const int num_blocks = sequence.admission_attempt.num_required_blocks;  // 0 before any attempt.
  if (num_blocks == 0 || num_blocks <= num_unreserved_blocks) {
    return is_batch_full ? LimitingResource::kBatchSize : LimitingResource::kNone;
  }
  const bool is_preemptible = can_pause && fair_share_.FitsPoolShare(tenant, num_blocks, running);
  return is_preemptible ? LimitingResource::kBlocks : LimitingResource::kNotPreemptible;
}

// --- The scan

AdmissionQueue::Scan AdmissionQueue::BeginScan(std::span<Sequence* const> running,
                                               std::span<Sequence* const> deferred_prefills) {
  wait_reasons_.skips().clear();
  // Skips the O(running.size()) setup for a scan that cannot admit any sequence.
  if (tenant_queues_.num_queued_sequences() == 0) return {};
  if (running.size() >= options_.max_batch_size && !has_starved_sequence()) return {};
  backfill_policy_.RemoveIneligibleReservations(running);
  return {deferred_prefills, reservation_policy_.CountUnreservedBlocks(running)};
}

std::optional<AdmissionQueue::Admission> AdmissionQueue::SelectNextSequence(
    Scan& scan, std::span<Sequence* const> running, const TokenBudget& budget) {
  if (running.size() >= options_.max_batch_size && !has_starved_sequence()) {
    return EndScan(WaitReason::kBatchFull);
  }
  if (budget.is_exhausted()) return EndScan(WaitReason::kTokenBudget);
  if (has_starved_sequence()) {
    std::expected<Admission, WaitReason> admission =
        TryAdmitSequence(*starved_sequence_, scan, running);
    return admission ? std::optional(*std::move(admission)) : EndScan(admission.error());
  }
  if (std::optional<Admission> admission = SelectFromLoadedSequences(scan, running))
    return admission;
  if (std::optional<Admission> admission = SelectFromBackfillReservations(scan, running))
    return admission;

  while (Tenant* const tenant = tenant_queues_.FindQueuedTenantAfter(scan.last_blocked_rank)) {
    if (std::optional<Admission> admission = SelectFromTenant(*tenant, scan, running)) {
      return admission;
    }
    scan.last_blocked_rank = tenant->rank();
    if (++scan.num_blocked_tenants == kNumLeadingTenants) {
      scan.last_blocked_rank = std::max(scan.last_blocked_rank, std::exchange(resume_rank_, {}));
    } else if (scan.num_blocked_tenants == 2 * kNumLeadingTenants) {
      resume_rank_ = scan.last_blocked_rank;
      break;
    }
  }
  const std::span skips = wait_reasons_.skips();
  return EndScan(skips.empty() ? WaitReason::kTokenBudget : skips.back().reason);
}

std::optional<AdmissionQueue::Admission> AdmissionQueue::SelectFromLoadedSequences(
    Scan& scan, std::span<Sequence* const> running) {
  for (int& index = scan.num_rejected_loaded_sequences; index < std::ssize(loaded_sequences_);
       ++index) {
    if (auto admission = TryAdmitSequence(*loaded_sequences_[index], scan, running))
      return *std::move(admission);
  }
  return std::nullopt;
}

// Sequences with a backfill reservation are tried before any sequence is skipped.
std::optional<AdmissionQueue::Admission> AdmissionQueue::SelectFromBackfillReservations(
    Scan& scan, std::span<Sequence* const> running) {
  if (!wait_reasons_.skips().empty()) return std::nullopt;
  for (; scan.num_rejected_reservations < std::ssize(backfill_policy_.reservations());
       ++scan.num_rejected_reservations) {
    Sequence& sequence = *backfill_policy_.reservations()[scan.num_rejected_reservations].sequence;
    if (auto admission = TryAdmitSequence(sequence, scan, running)) return *std::move(admission);
  }
  return std::nullopt;
}

// Returns nullopt if the tenant is blocked for the rest of the scan.
std::optional<AdmissionQueue::Admission> AdmissionQueue::SelectFromTenant(
    Tenant& tenant, Scan& scan, std::span<Sequence* const> running) {
  using Skip = WaitReasonTracker::Skip;
  std::vector<Skip>& skips = wait_reasons_.skips();
  int num_tenant_skips = 0;
  for (Skip& skip : skips) {
    if (skip.tenant != &tenant) continue;
    skip.blocks_tenant |= skip.sequence->admission_attempt.skip_count >= kMaxSkipCount;
    if (skip.blocks_tenant) return std::nullopt;
    ++num_tenant_skips;
  }

  for (Sequence* sequence : tenant.queue | std::views::drop(num_tenant_skips)) {
    std::expected<Admission, WaitReason> admission = TryAdmitSequence(*sequence, scan, running);
    if (admission) {
      for (const Skip& skip : skips) {
        if (skip.tenant == &tenant) ++skip.sequence->admission_attempt.skip_count;
      }
      return *std::move(admission);
    }
    // A paused sequence is never skipped: its tenant's later admissions would evict its blocks.
    const bool blocks_tenant =
        sequence->stage == Stage::kPaused || admission.error() == WaitReason::kPrefixComputing ||
        sequence->admission_attempt.skip_count >= kMaxSkipCount ||
        num_tenant_skips++ == kMaxSkipsPerTenant || skips.size() >= kMaxSkipsPerScan;
    skips.push_back({sequence, &tenant, admission.error(), blocks_tenant});
    if (blocks_tenant) break;
  }
  return std::nullopt;
}

std::nullopt_t AdmissionQueue::EndScan(WaitReason reason) {
  wait_reasons_.set_scan_end_reason(reason);
  return std::nullopt;
}

// --- One sequence

std::expected<AdmissionQueue::Admission, WaitReason> AdmissionQueue::TryAdmitSequence(
    Sequence& sequence, Scan& scan, std::span<Sequence* const> running) {
  if (IsWaitingForComputation(sequence)) return std::unexpected(WaitReason::kPrefixComputing);
  const bool is_starved = &sequence == starved_sequence_;
  const bool is_for_load_only =
      !is_starved && !CanPrecedeDeferredPrefills(sequence, scan.deferred_prefills);
  if (is_for_load_only &&
      sequence.load_history.next_tier_index == std::ssize(options_.external_tiers.tiers)) {
    return std::unexpected(WaitReason::kTokenBudget);
  }

  std::optional<PrefixMatch> match = MatchPrefixIfBlocksAvailable(sequence, scan);
  const int num_required_blocks = sequence.admission_attempt.num_required_blocks;
  if (!match) {
    if (tenant_queues_.num_tenants() > 1) {
      backfill_policy_.TryAddReservation(sequence, admission_count_, running);
    }
    return std::unexpected(num_required_blocks > cache_.num_free_blocks()
                               ? WaitReason::kBlocksInUse
                               : WaitReason::kBlocksReserved);
  }
  if (!is_starved && !std::ranges::contains(loaded_sequences_, &sequence) &&
      !backfill_policy_.PermitsAdmission(sequence, match->num_tokens, scan.num_unreserved_blocks,
                                         running)) {
    return std::unexpected(WaitReason::kBlocksReserved);
  }
  scan.num_unreserved_blocks -= num_required_blocks;
  sequence.admission_index = admission_count_++;
  return Admission{&sequence, *std::move(match), is_for_load_only};
}

// A sequence that shares the uncomputed tokens of a deferred prefill does not count as short, so it
// waits and then reuses them.
bool AdmissionQueue::CanPrecedeDeferredPrefills(
    const Sequence& sequence, std::span<Sequence* const> deferred_prefills) const {
  const Request& request = sequence.request;
  const Sequence* deferred_prefill = nullptr;
  for (const Sequence* prefill : deferred_prefills) {
    if (prefill->request.tenant != request.tenant) continue;
    if (deferred_prefill != nullptr) return false;  // An arrival already preceded a prefill.
    deferred_prefill = prefill;
  }
  if (deferred_prefill == nullptr) return true;
  const float deferred_priority = deferred_prefill->request.params().priority;
  if (request.params().priority != deferred_priority) {
    return request.params().priority > deferred_priority;
  }
  const int num_uncached_tokens = sequence.length() - FindReusablePrefix(sequence).num_tokens;
  return 4 * num_uncached_tokens <= deferred_prefill->num_uncomputed_tokens();
}

// Returns nullopt if `sequence` requires more than scan.num_unreserved_blocks. Updates
// sequence.admission_attempt.
std::optional<PrefixMatch> AdmissionQueue::MatchPrefixIfBlocksAvailable(Sequence& sequence,
                                                                        const Scan& scan) const {
  AdmissionAttempt& attempt = sequence.admission_attempt;
  const int64_t admission_stamp = sequence.request.tenant->admission_stamp;
  if (attempt.admission_stamp == admission_stamp &&
      attempt.num_required_blocks > scan.num_unreserved_blocks) {
    return std::nullopt;
  }
  PrefixMatch match = FindReusablePrefix(sequence);
  attempt.admission_stamp = admission_stamp;
  attempt.num_required_blocks = reservation_policy_.CountRequiredBlocks(sequence, match);
  if (attempt.num_required_blocks > scan.num_unreserved_blocks) return std::nullopt;
  return match;
}

// Returns the longer of the prefix cache's match and the prompt that a sibling has computed.
PrefixMatch AdmissionQueue::FindReusablePrefix(const Sequence& sequence) const {
  const Request& request = sequence.request;
  const std::span<const Sequence> siblings = request.sequences();
  const auto sibling = std::ranges::find_if(siblings, [&](const Sequence& candidate) {
    return candidate.has_computed_prompt &&
           candidate.has_extended_rope_kv == sequence.needs_extended_rope();
  });
  PrefixMatch sibling_match;
  if (sibling != siblings.end()) {
    sibling_match = cache_.MatchBlockTable(sibling->block_table, request.prompt_length());
  }
  const int max_tokens = sequence.GetMaxReusableTokenCount();
  if (sibling_match.num_tokens >= max_tokens) return sibling_match;
  PrefixMatch cache_match = cache_.MatchPrefix(sequence.GetPrefix(max_tokens));
  return std::move(sibling_match.num_tokens > cache_match.num_tokens ? sibling_match : cache_match);
}

}  // namespace caravan
