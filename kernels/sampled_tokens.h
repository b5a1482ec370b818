#pragma once

#include <algorithm>
#include <ranges>
#include <vector>

#include "kernels/batch.h"

namespace caravan {

// The tokens of a batch that have a sample, which Ops::GatherRows moves to the front.
class SampledTokens {
 public:
  void AssignFromBatch(const Batch& batch) {
    indices_.assign_range(std::views::transform(batch.samples, &SamplingRequest::token_index));
    std::ranges::sort(indices_);
    indices_.erase(std::ranges::unique(indices_).begin(), indices_.end());
  }

  // Ascending and distinct.
  const std::vector<int>& indices() const { return indices_; }

  int FindGatheredRow(const SamplingRequest& sample) const {
    return std::ranges::lower_bound(indices_, sample.token_index) - indices_.begin();
  }

 private:
  std::vector<int> indices_;
};

}  // namespace caravan
