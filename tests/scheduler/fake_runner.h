#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kvcache/tiers/block_directory.h"
#include "model/runner.h"
#include "scheduler/bad_words/vocabulary_index.h"
#include "scheduler/options.h"

namespace caravan {

// A model whose KV slots store a hash of the whole prefix and the adapter, and whose sampled tokens
// depend on that hash and on the sample's parameters. It returns an error for a step that exceeds a
// limit, reads a slot of another prefix, or violates Runner's call order.
class FakeRunner : public Runner {
 public:
  static constexpr int kVocabSize = 12;
  static constexpr TokenId kEosToken = kVocabSize - 1;  // For grammars.
  // The logits after this token are not finite.
  static constexpr TokenId kNonFiniteToken = kVocabSize;

  // Token 0 is "a", token 1 is "b", and so on.
  static const VocabularyIndex& GetVocabulary();
  static std::string DecodeTokens(std::span<const TokenId> tokens);

  explicit FakeRunner(const SchedulerOptions& options, int max_steps_in_flight = 1);

  int max_steps_in_flight() const override { return max_steps_in_flight_; }
  absl::Status SubmitForward(const Batch& batch) override;
  absl::Status SubmitSampling(const Batch& batch) override;
  absl::StatusOr<std::span<const SampleResult>> WaitForResults() override;

  int num_steps_in_flight() const { return std::ssize(steps_in_flight_); }

  // The batch of the last SubmitForward.
  const Batch& last_batch() const { return last_batch_; }

  // One letter per call: F for SubmitForward, S for SubmitSampling and W for WaitForResults.
  const std::string& call_log() const { return call_log_; }

  // WaitForResults calls `callback` with the batch of the step that it returns.
  void set_wait_callback(std::function<void(const Batch&)> callback) {
    wait_callback_ = std::move(callback);
  }

  // Its functions fail the test if they conflict with a step in flight. Both checks must be off if
  // other threads call them, and checks_reads with late masks, whose steps write a slot again.
  BlockMemory GetBlockMemory();
  bool checks_reads = true;
  bool checks_writes = true;

  // For FakeDraftModel.
  struct Slot {
    TokenId token = kNoToken;
    uint64_t previous_hash = 0;  // The hash of the previous position's slot.
    uint64_t hash = 0;
    int64_t write_step = -1;
  };

  static Slot MakeSlot(TokenId token, uint64_t previous_hash);
  static SampleResult SampleToken(const Batch& batch, const SamplingRequest& sample,
                                  const Slot& slot);
  const Slot& GetSlot(int slot_index) const { return slots_.at(slot_index); }
  int64_t step_index() const { return step_index_; }
  absl::Status CheckLimits(const Batch& batch) const;

 private:
  struct SubmittedStep {
    Batch batch;
    bool is_sampled = false;
    std::vector<SampleResult> results;
  };

  // Identifies the adapter and the RoPE frequencies of the token at `position`.
  int GetKvVariant(const BatchSequence& sequence, int position) const;
  std::span<Slot> GetBlockSlots(BlockId block);
  void CopyBlocks(std::span<const BlockCopy> copies);
  bool IsBlockInFlight(BlockId block, bool includes_reads) const;
  Slot& GetSlot(const Batch& batch, const BatchSequence& sequence, int position);
  absl::Status WriteSlots(const Batch& batch, const BatchSequence& sequence);
  absl::Status CheckAttendedSlots(const Batch& batch, const BatchSequence& sequence);

  const SchedulerOptions options_;
  const int max_steps_in_flight_;
  std::vector<Slot> slots_;
  int64_t step_index_ = 0;
  Batch last_batch_;
  std::deque<SubmittedStep> steps_in_flight_;
  std::vector<SampleResult> results_;
  std::string call_log_;
  std::function<void(const Batch&)> wait_callback_;
};

// The reference implementation of SampleAdjustments: returns the adjustment that applies to
// `token`.
LogitAdjustment ResolveAdjustment(const Batch& batch, const SamplingRequest& sample, TokenId token);

}  // namespace caravan
