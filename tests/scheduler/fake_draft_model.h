#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tests/scheduler/fake_runner.h"

namespace caravan {

// A draft model for a FakeRunner, with its own KV slots. It returns an error for a step that
// exceeds a limit, or that attends to a slot whose token is not the sequence's.
class FakeDraftModel {
 public:
  // Returns options that forward each step to `model`, which need not be constructed yet.
  static DraftModel MakeOptions(FakeDraftModel* model);

  // `target` must outlive the model.
  FakeDraftModel(const SchedulerOptions& options, const FakeRunner& target);

  absl::StatusOr<std::span<const SampleResult>> RunStep(const Batch& batch);

  double accuracy = 1;  // How often a proposal is the token that the target samples.
  std::function<void(const Batch&)> step_callback;
  int64_t num_steps = 0;
  int64_t num_computed_tokens = 0;
  int64_t num_copies = 0;

 private:
  struct Slot {
    TokenId token = kNoToken;
    int position = -1;
    int64_t target_step = -1;  // FakeRunner::step_index() at the last write.
    int64_t write_step = -1;
  };

  absl::Status WriteSlots(const Batch& batch);
  // Returns the target's slot for the sequence's last token.
  absl::StatusOr<FakeRunner::Slot> AttendToSlots(const Batch& batch, const BatchSequence& sequence);

  const SchedulerOptions options_;
  const FakeRunner& target_;
  std::vector<Slot> slots_;
  std::vector<SampleResult> results_;
};

}  // namespace caravan
