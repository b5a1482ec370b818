#include "scheduler/backfill_policy.h"

#include <algorithm>

namespace caravan {
namespace {

// Bounds the work of one PermitsAdmission call.
constexpr int kMaxBackfillReservations = 8;

}  // namespace

void BackfillPolicy::TryAddReservation(Sequence& sequence, int64_t admission_count,
                                       std::span<Sequence* const> running) {
  if (reservations_.size() == kMaxBackfillReservations ||
      std::ranges::contains(reservations_, &sequence, &BackfillReservation::sequence)) {
    return;
  }
  if (IsEligibleForReservation(sequence, running))
    reservations_.push_back({&sequence, admission_count});
}

void BackfillPolicy::RemoveReservation(const Sequence& sequence) {
  std::erase_if(reservations_, [&](const BackfillReservation& reservation) {
    return reservation.sequence == &sequence;
  });
}

void BackfillPolicy::RemoveIneligibleReservations(std::span<Sequence* const> running) {
  std::erase_if(reservations_, [&](const BackfillReservation& reservation) {
    return !IsEligibleForReservation(*reservation.sequence, running);
  });
}

bool BackfillPolicy::IsEligibleForReservation(const Sequence& sequence,
                                              std::span<Sequence* const> running) const {
  const Tenant& tenant = *sequence.request.tenant;
  return *tenant.queue.begin() == &sequence &&
         fair_share_.FitsPoolShare(tenant, /*num_blocks=*/0, running);
}

bool BackfillPolicy::PermitsAdmission(const Sequence& sequence, int num_matched_tokens,
                                      int num_unreserved_blocks,
                                      std::span<Sequence* const> running) const {
  const int num_blocks_after_admission =
      num_unreserved_blocks - sequence.admission_attempt.num_required_blocks;
  for (const BackfillReservation& reservation : reservations_) {
    if (reservation.sequence->request.tenant == sequence.request.tenant) break;
    if (reservation.sequence->admission_attempt.num_required_blocks <= num_blocks_after_admission)
      continue;
    if (!CanBackfill(reservation, sequence, num_matched_tokens, running)) return false;
  }
  return true;
}

// reservation.sequence waits for the sequences admitted before reservation.admission_count, and
// then at most for the sequences that were backfilled while those were running.
bool BackfillPolicy::CanBackfill(const BackfillReservation& reservation, const Sequence& sequence,
                                 int num_matched_tokens, std::span<Sequence* const> running) const {
  const int num_steps = CountRemainingSteps(sequence, num_matched_tokens);
  // Blocks of the running sequences that may have more than num_steps remaining steps.
  int num_longer_running_blocks = 0;
  // Blocks of the running sequences that were admitted before `reservation`, or that belong to the
  // tenant of reservation.sequence.
  int num_preceding_blocks = 0;
  // Blocks of the running sequences that num_preceding_blocks excludes.
  int num_backfilled_blocks = 0;
  for (const Sequence* running_sequence : running) {
    const int num_blocks = reservation_policy_.CountReservedBlocks(*running_sequence);
    if (CountRemainingSteps(*running_sequence, running_sequence->num_computed_tokens) > num_steps) {
      num_longer_running_blocks += num_blocks;
    }
    const bool precedes_reservation =
        running_sequence->admission_index < reservation.admission_count ||
        running_sequence->request.tenant == reservation.sequence->request.tenant;
    (precedes_reservation ? num_preceding_blocks : num_backfilled_blocks) += num_blocks;
  }

  const int num_blocks_outside_reservation =
      options_.cache.num_device_blocks -
      reservation.sequence->admission_attempt.num_required_blocks;
  if (num_longer_running_blocks > num_blocks_outside_reservation) return true;
  const int num_required_blocks = sequence.admission_attempt.num_required_blocks;
  return (num_preceding_blocks > num_blocks_outside_reservation ||
          num_backfilled_blocks + num_required_blocks <= num_blocks_outside_reservation) &&
         fair_share_.FitsPoolShare(*sequence.request.tenant, num_required_blocks, running);
}

// Assumes full prefill chunks, and an output of max_tokens.
int BackfillPolicy::CountRemainingSteps(const Sequence& sequence, int num_computed_tokens) const {
  return (sequence.length() - num_computed_tokens) / options_.max_num_tokens +
         sequence.request.max_length() - sequence.length();
}

}  // namespace caravan
