#include "kernels/cuda/communicator.h"

#include "kernels/cuda/step_context.h"
#include "kernels/shard.h"

namespace caravan::cuda {

void CudaCommunicator::AllReduce(StepContext& step, Fp32Tensor values) {
  LaunchCollective(step, [&] {
    const size_t num_elements = static_cast<size_t>(values.num_rows) * values.stride;
    return group_->nccl().AllReduce(shard_index_, values.data, num_elements, stream_);
  });
}

void CudaCommunicator::AllGather(StepContext& step, Fp32Tensor input, Fp32Tensor output) {
  float* const staging = ToCudaContext(step).workspace->all_gather_staging;
  const size_t stride = GetStagingStride(output.num_columns);
  const size_t num_elements_per_shard = stride * output.num_rows;
  const auto copy_columns = [&](float* destination, size_t destination_stride, const float* source,
                                size_t source_stride, size_t num_columns) {
    return CheckCuda(cudaMemcpy2DAsync(destination, destination_stride * sizeof(float), source,
                                       source_stride * sizeof(float), num_columns * sizeof(float),
                                       output.num_rows, cudaMemcpyDeviceToDevice, stream_),
                     "all-gather");
  };
  LaunchCollective(step, [&]() -> absl::Status {
    RETURN_IF_ERROR(copy_columns(staging + shard_index_ * num_elements_per_shard, stride,
                                 input.data, input.stride, input.num_columns));
    RETURN_IF_ERROR(
        group_->nccl().AllGather(shard_index_, staging, num_elements_per_shard, stream_));
    for (int shard = 0; shard < group_->num_shards(); ++shard) {
      const Range columns = Shard{shard, group_->num_shards()}.GetColumnRange(output.num_columns);
      RETURN_IF_ERROR(copy_columns(output.data + columns.offset, output.stride,
                                   staging + shard * num_elements_per_shard, stride,
                                   columns.length));
    }
    return absl::OkStatus();
  });
}

size_t CudaCommunicator::GetStagingSize(int num_rows, int num_columns) const {
  return GetStagingStride(num_columns) * num_rows * group_->num_shards();
}

// NCCL gathers equal counts, so every shard's columns are padded to the widest range: the last.
size_t CudaCommunicator::GetStagingStride(int num_columns) const {
  return Shard{group_->num_shards() - 1, group_->num_shards()}.GetColumnRange(num_columns).length;
}

void CudaCommunicator::LaunchCollective(StepContext& step,
                                        absl::FunctionRef<absl::Status()> launch) {
  absl::Status& status = ToCudaContext(step).status;
  status.Update(Barrier(status));
  if (status.ok()) status = launch();
  status.Update(Barrier(status));
}

}  // namespace caravan::cuda
