// Times single steps of a model, without the scheduler or the network:
//   step_bench MODEL [int8|int4|fp8] [Google Benchmark's flags]

#include <iostream>

#include "base/numbers.h"
#include "benchmark/benchmark.h"
#include "server/engine/loaded_model.h"

namespace caravan {
namespace {

constexpr int kTokensPerBlock = 32;

// Each sequence has `context_length` computed tokens and computes `query_length` more. All
// sequences share the first `prefix_length` tokens.
Batch MakeBatch(int num_sequences, int query_length, int context_length, int prefix_length) {
  Batch batch;
  BlockId next_block = prefix_length / kTokensPerBlock;
  for (int sequence_index = 0; sequence_index < num_sequences; ++sequence_index) {
    const int table_offset = std::ssize(batch.block_tables);
    batch.sequences.push_back(
        {sequence_index * query_length, query_length, context_length, table_offset});
    for (int i = 0; i < CeilDiv(context_length + query_length, kTokensPerBlock); ++i) {
      batch.block_tables.push_back(i < prefix_length / kTokensPerBlock ? i : next_block++);
    }
    for (int position = context_length; position < context_length + query_length; ++position) {
      batch.tokens.push_back(Mix64(batch.tokens.size()) % 256);
      batch.positions.push_back(position);
      const BlockId block = batch.block_tables[table_offset + position / kTokensPerBlock];
      batch.slot_mapping.push_back(block * kTokensPerBlock + position % kTokensPerBlock);
    }
    // A short chunk is a draft, each of whose tokens is sampled.
    for (int i = query_length <= 16 ? query_length : 1; i > 0; --i) {
      batch.samples.push_back({.token_index = (sequence_index + 1) * query_length - i});
    }
  }
  return batch;
}

void RunStep(Runner& runner, const Batch& batch) {
  if (!runner.SubmitForward(batch).ok() || !runner.SubmitSampling(batch).ok() ||
      !runner.WaitForResults().ok()) {
    std::abort();
  }
}

std::optional<DType> FindWeightDType(absl::string_view name) {
  for (const DType dtype : {DType::kInt8, DType::kInt4, DType::kFp8}) {
    if (GetDTypeName(dtype) == name) return dtype;
  }
  return std::nullopt;
}

void BenchmarkStep(benchmark::State& state, Runner* runner) {
  const Batch batch = MakeBatch(state.range(0), state.range(1), state.range(2), state.range(3));
  // Write every block first. Untouched memory maps to one zero page, which stays in the CPU cache.
  Batch warm_up_batch = batch;
  for (const BlockId block : batch.block_tables) {
    warm_up_batch.copies.push_back({block == 0 ? 1 : 0, block});
  }
  RunStep(*runner, warm_up_batch);

  while (state.KeepRunning()) RunStep(*runner, batch);
  state.SetItemsProcessed(state.iterations() * std::ssize(batch.tokens));
}

}  // namespace
}  // namespace caravan

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  const absl::StatusOr<caravan::LoadedModel> model =
      caravan::LoadModel({.model = argc > 1 ? argv[1] : caravan::kDefaultModel,
                          .weight_dtype = caravan::FindWeightDType(argc > 2 ? argv[2] : ""),
                          .num_kv_cache_blocks = 512});
  if (!model.ok()) {
    std::cerr << model.status() << "\n";
    return 1;
  }
  benchmark::RegisterBenchmark("Step", caravan::BenchmarkStep, model->runner.get())
      ->ArgNames({"num_sequences", "query_length", "context_length", "prefix_length"})
      ->Args({1, 1, 192, 0})
      ->ArgsProduct({{1}, {2, 3, 4, 5, 6, 7, 8, 12}, {192}, {0}})
      ->Args({1, 1, 8000, 0})
      ->Args({4, 1, 2048, 0})
      ->ArgsProduct({{6, 7, 12, 13, 18, 19, 32}, {1}, {192}, {0}})
      ->Args({32, 1, 1088, 1024})
      ->Args({1, 128, 0, 0})
      ->Args({1, 512, 0, 0})
      ->Args({1, 512, 1536, 0})
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
  benchmark::RunSpecifiedBenchmarks();
}
