#include "kernels/cpu/adapters/adapter_runner.h"

#include <algorithm>

#include "base/status.h"

namespace caravan::cpu {

absl::StatusOr<int64_t> AdapterRunner::AllocateBuffers(const ModelShape& shape, Arena& arena) {
  // A gated matrix pads each of its halves.
  const size_t num_deltas =
      std::max(static_cast<size_t>(shape.limits.max_num_tokens) *
                   GetActivationStride(shape.adapters.max_outputs + kPanelColumns),
               static_cast<size_t>(std::min(shape.limits.max_num_samples, kMaxLogitRows)) *
                   GetActivationStride(shape.vocab_size));
  ASSIGN_OR_RETURN(deltas_, arena.Allocate<float>(num_deltas));
  const size_t scratch_size = GetAdapterScratchSize(shape.adapters.max_inputs);
  worker_scratch_.resize(context_.thread_pool.num_threads());
  for (float*& scratch : worker_scratch_) {
    ASSIGN_OR_RETURN(scratch, arena.Allocate<float>(scratch_size));
  }
  return (num_deltas + worker_scratch_.size() * scratch_size) * sizeof(float);
}

absl::Status AdapterRunner::LoadAdapter(AdapterSlot slot, std::span<const MatrixUpdates> matrices) {
  ASSIGN_OR_RETURN(std::unique_ptr<PackedAdapter> adapter, PackedAdapter::Pack(context_, matrices));
  adapters_[slot] = std::move(adapter);
  return absl::OkStatus();
}

absl::Status AdapterRunner::BeginStep(const Batch& batch,
                                      std::span<const int> sampled_token_indices) {
  rows_.AssignFromBatch(batch, sampled_token_indices);
  return rows_.CheckSlotsLoaded([&](AdapterSlot slot) { return adapters_.contains(slot); });
}

const float* const* AdapterRunner::ComputeDeltas(AdapterSite site, GemmInput input,
                                                 bool is_input_int16, int num_outputs) {
  const int num_columns = PadToPanels(num_outputs);
  const int stride = GetActivationStride(num_columns);
  tasks_.clear();
  row_deltas_.assign(input.num_rows, nullptr);
  float* next_deltas = deltas_;
  for (const auto& [slot, all_rows] : rows_.GetGroups(site.row_set)) {
    if (slot == kNoAdapter) continue;
    const std::span<const PackedUpdate> updates = adapters_.at(slot)->GetUpdates(site.matrix_index);
    if (updates.empty()) continue;
    std::span<const int> rows(std::ranges::lower_bound(all_rows, site.first_row),
                              std::ranges::lower_bound(all_rows, site.first_row + input.num_rows));
    for (int num_tasks = CeilDiv(std::ssize(rows), kMaxAdapterTaskRows); num_tasks > 0;
         --num_tasks) {
      const int num_rows = std::ssize(rows) / num_tasks;
      tasks_.push_back({.input = input,
                        .is_input_int16 = is_input_int16,
                        .rows = rows.first(num_rows),
                        .first_row = site.first_row,
                        .updates = updates,
                        .deltas = {next_deltas, num_rows, num_columns, stride}});
      for (const int row : rows.first(num_rows)) {
        row_deltas_[row - site.first_row] = next_deltas;
        next_deltas += stride;
      }
      rows = rows.subspan(num_rows);
    }
  }
  if (tasks_.empty()) return nullptr;

  // Idle threads take ranges of the columns. Each repeats the shrink GEMMs of its range.
  const int num_panels = num_columns / kPanelColumns;
  const int num_tasks = std::ssize(tasks_);
  const int num_splits = std::clamp(context_.thread_pool.num_threads() / num_tasks, 1, num_panels);
  context_.thread_pool.ParallelFor(num_tasks * num_splits, [&](int task_index, int worker_index) {
    AdapterTask task = tasks_[task_index / num_splits];
    const int split_index = task_index % num_splits;
    task.first_column = num_panels * split_index / num_splits * kPanelColumns;
    task.end_column = num_panels * (split_index + 1) / num_splits * kPanelColumns;
    context_.kernels.RunAdapterTask(task, worker_scratch_[worker_index]);
  });
  return row_deltas_.data();
}

}  // namespace caravan::cpu
