#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>
#include <vector>

#include "base/numbers.h"
#include "model/runner.h"

namespace caravan {

// Simulates a device that executes submissions in order, in a fixed time per step and with no CPU
// time. The forward pass takes 98% of that time. The sampled tokens are random.
class PacedRunner final : public Runner {
 public:
  using Clock = std::chrono::steady_clock;

  PacedRunner(int vocab_size, int max_steps_in_flight, Clock::duration step_time)
      : vocab_size_(vocab_size),
        max_steps_in_flight_(max_steps_in_flight),
        sampling_time_(step_time / 50),
        forward_time_(step_time - sampling_time_) {}

  int max_steps_in_flight() const override { return max_steps_in_flight_; }

  absl::Status SubmitForward(const Batch& /*batch*/) override {
    EnqueueWork(forward_time_);
    return absl::OkStatus();
  }

  absl::Status SubmitSampling(const Batch& batch) override {
    EnqueueWork(sampling_time_);
    sampled_steps_.push_back({batch.samples.size(), busy_until_});
    return absl::OkStatus();
  }

  absl::StatusOr<std::span<const SampleResult>> WaitForResults() override {
    std::this_thread::sleep_until(sampled_steps_.front().end_time);
    results_.resize(sampled_steps_.front().num_samples);
    sampled_steps_.pop_front();
    for (SampleResult& result : results_) {
      result.chosen.token = Mix64(++sample_count_) % vocab_size_;
    }
    return results_;
  }

 private:
  struct SampledStep {
    size_t num_samples;
    Clock::time_point end_time;
  };

  void EnqueueWork(Clock::duration duration) {
    busy_until_ = std::max(busy_until_, Clock::now()) + duration;
  }

  const int vocab_size_;
  const int max_steps_in_flight_;
  const Clock::duration sampling_time_;
  const Clock::duration forward_time_;
  Clock::time_point busy_until_;
  std::deque<SampledStep> sampled_steps_;
  std::vector<SampleResult> results_;
  uint64_t sample_count_ = 0;
};

}  // namespace caravan
