#include "kernels/cuda/adapters/adapter_runner.h"

#include <algorithm>
#include <ranges>
#include <vector>

namespace caravan::cuda {
namespace {

size_t GetMatrixTableBytes(size_t num_matrices) {
  return RoundUp(num_matrices * sizeof(DeviceMatrixUpdates), 256);
}

}  // namespace

absl::Status AdapterRunner::AllocateBuffers(const ModelShape& shape, DeviceArena& arena) {
  const size_t max_num_tokens = shape.limits.max_num_tokens;
  const size_t max_num_samples = shape.limits.max_num_samples;
  // At worst, each row has its own tile.
  const size_t num_tile_bytes =
      sizeof(TileHeader) + (2 * max_num_tokens + max_num_samples) * sizeof(AdapterTile);
  for (PinnedBuffer& buffer : host_tiles_) RETURN_IF_ERROR(buffer.Reserve(num_tile_bytes));
  ASSIGN_OR_RETURN(device_tiles_, arena.Allocate<std::byte>(num_tile_bytes));
  ASSIGN_OR_RETURN(products_, arena.Allocate<Bf16>(std::max(max_num_tokens, max_num_samples) *
                                                   kAdapterProductColumns));
  // No tile has the padding rows of a graph, so they read these zeros or earlier biases.
  ASSIGN_OR_RETURN(gated_biases_, arena.AllocateZeros<float>(
                                      max_num_tokens * shape.adapters.max_outputs, stream_));
  return absl::OkStatus();
}

absl::Status AdapterRunner::LoadAdapter(AdapterSlot slot, std::span<const MatrixUpdates> matrices) {
  int64_t num_bytes = GetMatrixTableBytes(matrices.size());
  for (const MatrixUpdates& matrix : matrices) {
    for (const LowRankUpdate& update : matrix.updates) {
      num_bytes += sizeof(Bf16) * update.padded_rank() * (update.a.num_columns + update.b.num_rows);
    }
  }
  void* memory = nullptr;
  const cudaError_t error = cudaMalloc(&memory, num_bytes);
  if (error == cudaErrorMemoryAllocation) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the GPU has no memory for an adapter of %d bytes", num_bytes));
  }
  RETURN_IF_ERROR(CheckCuda(error, "allocating an adapter"));
  adapters_[slot] = {UniqueHandle<void*, cudaFree>(memory), num_bytes};
  loaded_bytes_ += num_bytes;
  return UploadAdapter(matrices, static_cast<std::byte*>(memory));
}

absl::Status AdapterRunner::UploadAdapter(std::span<const MatrixUpdates> matrices,
                                          std::byte* memory) {
  std::vector<DeviceMatrixUpdates> table(matrices.size());
  // Every rank is a multiple of 16, so each array is aligned to 32 bytes.
  auto* weights = reinterpret_cast<Bf16*>(memory + GetMatrixTableBytes(matrices.size()));
  for (auto [matrix, entry] : std::views::zip(matrices, table)) {
    entry.a = weights;
    for (const LowRankUpdate& update : matrix.updates) {
      RETURN_IF_ERROR(UploadPadded(update.a, update.padded_rank(), update.a.num_columns, weights));
      weights += static_cast<size_t>(update.padded_rank()) * update.a.num_columns;
    }
    for (auto [update, device_update] : std::views::zip(matrix.updates, entry.updates)) {
      device_update = {.b = weights,
                       .first_output = update.first_output,
                       .num_outputs = update.b.num_rows,
                       .first_rank = entry.total_rank,
                       .rank = update.padded_rank(),
                       .scale = update.scale};
      RETURN_IF_ERROR(UploadPadded(update.b, update.b.num_rows, update.padded_rank(), weights));
      weights += static_cast<size_t>(update.padded_rank()) * update.b.num_rows;
      entry.total_rank += update.padded_rank();
    }
  }
  const auto write_entry = [&](int index, void* output) {
    *static_cast<DeviceMatrixUpdates*>(output) = table[index];
  };
  return uploader_.UploadRows(std::ssize(table), sizeof(DeviceMatrixUpdates), write_entry, memory);
}

absl::Status AdapterRunner::UploadPadded(const TensorView& source, int num_rows, int num_columns,
                                         Bf16* destination) {
  const auto write_row = [&](int row, void* output) {
    std::fill_n(static_cast<Bf16*>(output), num_columns, Bf16{});
    if (row < source.num_rows) source.ReadRow(row, static_cast<Bf16*>(output));
  };
  return uploader_.UploadRows(num_rows, num_columns * sizeof(Bf16), write_row, destination);
}

absl::Status AdapterRunner::UnloadAdapter(AdapterSlot slot) {
  const auto adapter = adapters_.find(slot);
  if (adapter == adapters_.end()) return absl::OkStatus();
  // A step in flight may have rows of a request that has since ended.
  RETURN_IF_ERROR(CheckCuda(cudaStreamSynchronize(stream_), "unloading an adapter"));
  loaded_bytes_ -= adapter->second.num_bytes;
  adapters_.erase(adapter);
  return absl::OkStatus();
}

absl::Status AdapterRunner::BeginStep(const Batch& batch,
                                      std::span<const int> sampled_token_indices) {
  rows_.AssignFromBatch(batch, sampled_token_indices);
  RETURN_IF_ERROR(
      rows_.CheckSlotsLoaded([&](AdapterSlot slot) { return adapters_.contains(slot); }));
  auto* const header = host_tiles_[num_steps_++ % host_tiles_.size()].data<TileHeader>();
  auto* const tiles = reinterpret_cast<AdapterTile*>(header + 1);
  int num_tiles = 0;
  for (auto [row_set, range] : std::views::enumerate(header->ranges)) {
    range.first_tile = num_tiles;
    for (const auto& [slot, rows] : rows_.GetGroups(static_cast<RowSet>(row_set))) {
      const void* const memory = slot == kNoAdapter ? nullptr : adapters_.at(slot).memory.get();
      for (const auto tile_rows : std::views::chunk(rows, kAdapterTileRows)) {
        AdapterTile& tile = tiles[num_tiles++];
        tile.matrices = static_cast<const DeviceMatrixUpdates*>(memory);
        std::ranges::fill(tile.rows, kNoRow);
        std::ranges::copy(tile_rows, tile.rows);
      }
    }
    range.end_tile = num_tiles;
  }
  return CheckCuda(
      cudaMemcpyAsync(device_tiles_, header, sizeof(TileHeader) + num_tiles * sizeof(AdapterTile),
                      cudaMemcpyHostToDevice, stream_),
      "transferring a step's adapter tiles");
}

absl::Status AdapterRunner::RunLinearLayer(const LinearLayer& layer,
                                           absl::FunctionRef<void(GatedBias bias)> run_gemm) {
  const int num_outputs = layer.weights.num_outputs;
  AdapterArgs args = {
      .tile_range = reinterpret_cast<const AdapterTileRange*>(device_tiles_) +
                    static_cast<int>(layer.site.row_set),
      .tiles = reinterpret_cast<const AdapterTile*>(device_tiles_ + sizeof(TileHeader)),
      .site = layer.site,
      .input = layer.input.Cast<Bf16>(),
      .products = products_,
      .output = {static_cast<float*>(layer.output.data), layer.input.num_rows, num_outputs,
                 layer.output.stride},
      .is_gated = layer.epilogue == Epilogue::kSwiGlu,
      .bias = layer.bias};
  if (args.is_gated) {
    args.output = {gated_biases_, layer.input.num_rows, num_outputs, num_outputs};
  } else {
    run_gemm({});
  }
  RETURN_IF_ERROR(CheckCuda(ApplyAdapters(stream_, args), "applying adapters"));
  if (args.is_gated) run_gemm({{gated_biases_}, {gated_biases_ + num_outputs / 2}, num_outputs});
  return absl::OkStatus();
}

}  // namespace caravan::cuda
