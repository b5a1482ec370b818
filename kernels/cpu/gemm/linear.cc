#include "kernels/cpu/gemm/linear.h"

#include <algorithm>

#include "kernels/cpu/adapters/adapter_runner.h"

namespace caravan::cpu {
namespace {

// Divides a GEMM into tasks, which are ordered as [row partition][panel][row block]. K is never
// split, so the result is independent of the number of threads.
struct GemmPartition {
  GemmPartition(int row_count, const Matrix& weights, RowBlocking row_blocking, int num_threads)
      : num_rows(row_count),
        blocking(row_blocking),
        num_row_partitions(std::clamp(num_rows / kMinPartitionRows, 1, num_threads)),
        num_panels(CountPanels(weights)),
        num_row_blocks(CeilDiv(CeilDiv(num_rows, num_row_partitions), blocking.max_rows)),
        num_tasks(num_row_partitions * num_panels * num_row_blocks) {}

  // `row_block` is an index among the row blocks of all partitions.
  int GetFirstRow(int row_block) const {
    const int num_units = CeilDiv(num_rows, blocking.row_multiple);
    const int first_unit = num_units * row_block / (num_row_partitions * num_row_blocks);
    return std::min(num_rows, first_unit * blocking.row_multiple);
  }

  // A row partition stays in the same threads' caches from one operation to the next, but each
  // partition reads all the weights.
  static constexpr int kMinPartitionRows = 48;

  int num_rows;
  RowBlocking blocking;
  int num_row_partitions;
  int num_panels;
  int num_row_blocks;  // In each row partition.
  int num_tasks;
};

bool UsesInt16Input(const Kernels& kernels, const WeightFormat& format) {
  return kernels.uses_int16_gemm() && !format.uses_8bit_activations && format.dtype != DType::kFp8;
}

template <typename Element>
Tensor<Element> ResizeBuffer(std::vector<Element>& buffer, int num_rows, int num_columns,
                             int stride) {
  buffer.resize(std::max(buffer.size(), static_cast<size_t>(num_rows) * stride));
  return {buffer.data(), num_rows, num_columns, stride};
}

template <typename Operand>
void GatherRow(GemmInput input, int row, const int32_t* input_indices, GemmInput output) {
  const Operand* const source = input.Cast<Operand>().GetRow(row);
  std::ranges::transform(
      std::span(input_indices, output.num_columns), output.Cast<Operand>().GetRow(row),
      [&](int32_t index) { return index == kPaddingInput ? Operand{} : source[index]; });
}

}  // namespace

void LinearRunner::RunGemm(ComputeContext context, const LinearArgs& args) {
  const int num_rows = args.input.num_rows;
  if (num_rows == 0) return;
  const GemmInput input = PrepareInput(context, args.input, args.weights.format);
  const float* const* row_deltas = nullptr;
  if (args.adapters != nullptr) {
    const WeightFormat& format = args.weights.format;
    const bool shares_input = UsesInt16Input(context.kernels, format) && !format.input_indices;
    row_deltas = args.adapters->ComputeDeltas(args.site, shares_input ? input : args.input,
                                              shares_input, args.weights.num_outputs);
  }
  ThreadPool& thread_pool = context.thread_pool;
  const GemmPartition partition(num_rows, args.weights,
                                context.kernels.GetRowBlocking(args.weights.format),
                                thread_pool.num_threads());
  const Matrix& next_weights = FindNextWeights(args.weights);

  // Each row block of a panel prefetches an equal part of the worker's next panel. After the
  // worker's last panel, the next is its first panel of `next_weights`.
  const auto get_prefetch_range = [&](int task_index, int panel_index, int row_block,
                                      int worker_index) {
    const bool has_next_panel =
        task_index >= thread_pool.GetFirstTaskIndex(partition.num_tasks, worker_index) &&
        task_index - row_block + partition.num_row_blocks <
            thread_pool.GetFirstTaskIndex(partition.num_tasks, worker_index + 1);
    const Matrix& matrix = has_next_panel ? args.weights : next_weights;
    const int next_panel =
        has_next_panel ? panel_index + 1
                       : thread_pool.GetFirstTaskIndex(
                             partition.num_row_partitions * CountPanels(matrix), worker_index);
    const size_t panel_bytes = GetPanelBytes(matrix);
    const size_t num_bytes =
        std::min(panel_bytes, GetPanelBytes(args.weights)) / partition.num_row_blocks;
    const size_t offset_bytes =
        next_panel % CountPanels(matrix) * panel_bytes + row_block * num_bytes;
    return std::span(static_cast<const std::byte*>(matrix.data) + offset_bytes, num_bytes);
  };

  thread_pool.ParallelFor(partition.num_tasks, [&](int task_index, int worker_index) {
    const int row_block = task_index % partition.num_row_blocks;
    const int panel_index = task_index / partition.num_row_blocks % partition.num_panels;
    const int row_partition = task_index / partition.num_row_blocks / partition.num_panels;
    const int global_row_block = row_partition * partition.num_row_blocks + row_block;
    const int first_row = partition.GetFirstRow(global_row_block);
    const int end_row = partition.GetFirstRow(global_row_block + 1);
    context.kernels.RunLinearTask(
        {.input = input,
         .weights = args.weights,
         .epilogue = args.epilogue,
         .bias = args.bias,
         .row_deltas = row_deltas,
         .output = args.output,
         .output_stride = args.output_stride,
         .panel_index = panel_index,
         .first_row = first_row,
         .num_rows = end_row - first_row,
         .prefetch_range = get_prefetch_range(task_index, panel_index, row_block, worker_index)});
  });
}

int64_t LinearRunner::GetMaxBufferBytes(const Kernels& kernels, int max_num_rows) const {
  int gathered_stride = 0;
  int int16_stride = 0;
  int num_blocks = 0;
  for (const Matrix& matrix : matrices_) {
    const WeightFormat& format = matrix.format;
    if (format.input_indices != nullptr) {
      gathered_stride = std::max(gathered_stride, GetActivationStride(format.num_stored_inputs));
    }
    if (UsesInt16Input(kernels, format)) {
      int16_stride = std::max(int16_stride, GetInt16Stride(format.num_stored_inputs));
    }
    if (format.uses_8bit_activations) {
      num_blocks = std::max(num_blocks, BlockLayout(format).num_blocks);
    }
  }
  return max_num_rows * (gathered_stride * sizeof(float) + int16_stride * sizeof(int16_t) +
                         2 * sizeof(ActivationBlock) * num_blocks);
}

GemmInput LinearRunner::PrepareInput(ComputeContext context, GemmInput input,
                                     const WeightFormat& format) {
  if (format.input_indices != nullptr) input = GatherInputs(context, input, format);
  if (format.uses_8bit_activations) return QuantizeToInt8(context, input, BlockLayout(format));
  return UsesInt16Input(context.kernels, format) ? QuantizeToInt16(context, input) : input;
}

GemmInput LinearRunner::GatherInputs(ComputeContext context, GemmInput input,
                                     const WeightFormat& format) {
  const int num_columns = format.num_stored_inputs;
  const GemmInput output =
      ResizeBuffer(gathered_input_, input.num_rows, num_columns, GetActivationStride(num_columns))
          .Cast<void>();
  const auto gather_row =
      context.kernels.operand_bytes() == sizeof(float) ? GatherRow<float> : GatherRow<Bf16>;
  ParallelForRows(context.thread_pool, input.num_rows,
                  [&](int row) { gather_row(input, row, format.input_indices, output); });
  return output;
}

GemmInput LinearRunner::QuantizeToInt16(ComputeContext context, GemmInput input) {
  const Tensor<int16_t> output = ResizeBuffer(int16_input_, input.num_rows, input.num_columns,
                                              GetInt16Stride(input.num_columns));
  ParallelForRows(context.thread_pool, input.num_rows, [&](int row) {
    context.kernels.QuantizeToInt16(input.Cast<float>().GetRow(row), input.num_columns,
                                    output.GetRow(row));
  });
  return output.Cast<void>();
}

GemmInput LinearRunner::QuantizeToInt8(ComputeContext context, GemmInput input,
                                       const BlockLayout& layout) {
  const Tensor<ActivationBlock> output =
      ResizeBuffer(int8_input_, 2 * input.num_rows, layout.num_blocks, layout.num_blocks);
  ParallelForRows(context.thread_pool, input.num_rows, [&](int row) {
    context.kernels.QuantizeToInt8(input, row, layout, output.GetRow(row),
                                   output.GetRow(input.num_rows + row));
  });
  return output.Slice(input.num_rows).Cast<void>();
}

// The search resumes after the previous match, so it normally ends in the first iteration.
const Matrix& LinearRunner::FindNextWeights(const Matrix& weights) {
  for (size_t i = 0; i < matrices_.size(); ++i) {
    const bool is_match = matrices_[next_matrix_index_].data == weights.data;
    next_matrix_index_ = (next_matrix_index_ + 1) % matrices_.size();
    if (is_match) break;
  }
  return matrices_[next_matrix_index_];
}

}  // namespace caravan::cpu
