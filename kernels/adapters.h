#pragma once

// LoRA adapters, as a device sees them.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/adapter_identity.h"
#include "base/dtype.h"
#include "base/numbers.h"
#include "kernels/batch.h"

namespace caravan {

inline constexpr int kMaxAdapterRank = 512;
// Zeros pad each rank to a multiple of this.
inline constexpr int kAdapterRankMultiple = 16;
// The queries, the keys and the values are in one matrix.
inline constexpr int kMaxUpdatesPerMatrix = 3;

// Adds `scale * b * a * input` to a range of the outputs of one matrix. The range starts at a
// multiple of 16 or, in a gated matrix, is the whole gate or up projection.
struct LowRankUpdate {
  int padded_rank() const { return RoundUp(a.num_rows, kAdapterRankMultiple); }

  // An upper bound on the memory that any device allocates for the update.
  int64_t CountDeviceBytes() const {
    const int64_t num_outputs = RoundUp(b.num_rows, 16);
    return 2 * int64_t{padded_rank()} * (a.num_columns + num_outputs) +
           4 * (padded_rank() + num_outputs) + 256;
  }

  int first_output = 0;
  TensorView a;  // [rank][inputs]
  TensorView b;  // [outputs][rank]
  float scale = 1;
};

// An adapter's updates of one matrix, by increasing first_output. Their outputs do not overlap.
struct MatrixUpdates {
  bool is_gated = false;
  std::vector<LowRankUpdate> updates;
};

// The rows of a GEMM's input: the batch's tokens, the result of Ops::GatherRows, or the samples.
enum class RowSet { kTokens, kSampledTokens, kSamples };
inline constexpr int kNumRowSets = 3;

// Tells a linear layer which updates apply to each of its rows.
struct AdapterSite {
  static constexpr int kNoMatrix = -1;

  int matrix_index = kNoMatrix;  // In the span that StepExecutor::LoadAdapter receives.
  RowSet row_set = RowSet::kTokens;
  int first_row = 0;  // Row 0 of the input is this element of the row set.
};

bool HasAdapters(const Batch& batch);

// A step's rows, grouped by adapter so that each adapter's weights are read once.
class AdapterRows {
 public:
  struct Group {
    AdapterSlot slot;       // kNoAdapter for the base model's rows.
    std::vector<int> rows;  // Ascending.
  };

  // `sampled_token_indices` is SampledTokens::indices().
  void AssignFromBatch(const Batch& batch, std::span<const int> sampled_token_indices);

  // By increasing slot. None is empty.
  const std::vector<Group>& GetGroups(RowSet row_set) const {
    return groups_[static_cast<int>(row_set)];
  }

  absl::Status CheckSlotsLoaded(absl::FunctionRef<bool(AdapterSlot)> is_loaded) const;

 private:
  std::array<std::vector<Group>, kNumRowSets> groups_;
};

}  // namespace caravan
