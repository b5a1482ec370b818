#pragma once

// Computes a fixture's log-probabilities, and compares them with those of transformers.

#include <cmath>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/status.h"
#include "model/parallel/sharded_model.h"
#include "model/weight_plan.h"
#include "tests/kernels/device_harness.h"

namespace caravan {

inline constexpr int kMaxTokens = 1024;
inline constexpr int kTokensPerBlock = 32;
inline constexpr ModelOptions kModelOptions = {.limits = {.max_num_tokens = kMaxTokens,
                                                          .max_num_sequences = 1,
                                                          .max_num_samples = kMaxTokens,
                                                          .max_seq_len = kMaxTokens},
                                               .kv = {.tokens_per_block = kTokensPerBlock}};

inline DeviceSet MakeSingleDeviceSet(const DeviceVariant& variant) {
  return {1, variant.name,
          [=](int) -> DeviceFactory { return [=](int) { return variant.create(); }; }};
}

struct ScoringOptions {
  DeviceSet devices = GetDeviceSetUnderTest();
  int num_shards = 1;
  DType kv_dtype = DType::kBf16;
  std::optional<DType> weight_dtype;
  std::optional<std::filesystem::path> adapter_directory;
};

// Computes positions `begin` to `end` of `tokens`, and scores the next token at each position.
inline Batch MakeScoringBatch(const std::vector<TokenId>& tokens, int begin, int end) {
  Batch batch = MakeSequentialBatch(end, kTokensPerBlock);
  batch.tokens.assign(tokens.begin() + begin, tokens.begin() + end);
  batch.positions.erase(batch.positions.begin(), batch.positions.begin() + begin);
  batch.slot_mapping = batch.positions;
  batch.sequences = {{.num_tokens = end - begin, .first_position = begin}};
  for (int position = begin; position < end && position + 1 < tokens.size(); ++position) {
    batch.samples.push_back(
        {.token_index = position - begin, .forced_token = tokens[position + 1], .top_logprobs = 0});
  }
  return batch;
}

inline absl::Status AppendLogprobs(Runner& runner, std::vector<float>& logprobs) {
  ASSIGN_OR_RETURN(const std::span<const SampleResult> results, runner.WaitForResults());
  for (const SampleResult& result : results) logprobs.push_back(result.chosen.logprob);
  return absl::OkStatus();
}

// The log-probability of each of the fixture's tokens after the first.
inline absl::StatusOr<std::vector<float>> ScoreFixture(const std::filesystem::path& directory,
                                                       const Json& fixture,
                                                       const ScoringOptions& scoring_options) {
  const std::vector<TokenId> tokens = fixture["tokens"];
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(directory));
  ModelOptions options = kModelOptions;
  options.kv.dtype = scoring_options.kv_dtype;
  options.kv.window_size = fixture.value("window", config.GetMaxWindowSize());
  ASSIGN_OR_RETURN(const auto checkpoint, Checkpoint::Open(directory));
  ASSIGN_OR_RETURN(const WeightPlan plan,
                   PlanWeights(config, *checkpoint, scoring_options.weight_dtype));
  options.weight_dtype = plan.dtype;
  options.num_load_threads = 2;
  options.enables_adapters = scoring_options.adapter_directory.has_value();
  ASSIGN_OR_RETURN(const auto model,
                   ShardedModel::Open(scoring_options.devices, scoring_options.num_shards, config));
  RETURN_IF_ERROR(model->LoadDecoders(*checkpoint, options));
  RETURN_IF_ERROR(checkpoint->CheckAllTensorsUsed());
  RETURN_IF_ERROR(model->AllocateKvCache(kMaxTokens / kTokensPerBlock));

  Batch batch = MakeScoringBatch(tokens, 0, std::ssize(tokens));
  batch.sequences.front().rope_length = fixture.value("prompt_length", tokens.size());
  if (scoring_options.adapter_directory) {
    ASSIGN_OR_RETURN(
        const AdapterCheckpoint adapter,
        AdapterCheckpoint::Read(*scoring_options.adapter_directory, config, directory));
    RETURN_IF_ERROR(model->LoadAdapter(/*slot=*/0, adapter));
    batch.sequences.front().adapter = 0;
  }
  RETURN_IF_ERROR(model->SubmitForward(batch));
  RETURN_IF_ERROR(model->SubmitSampling(batch));
  std::vector<float> logprobs;
  RETURN_IF_ERROR(AppendLogprobs(*model, logprobs));
  return logprobs;
}

// A fixture has transformers' fp32 log-probabilities, and the mean error of its own bf16 run,
// under `error_key`.
inline void ExpectAsAccurateAsTransformers(const std::string& name, const Json& fixture,
                                           const absl::StatusOr<std::vector<float>>& logprobs,
                                           const char* error_key = "bf16_mean_error") {
  ASSERT_OK(logprobs);
  const std::vector<double> expected = fixture["logprobs"];
  ASSERT_EQ(logprobs->size(), expected.size());
  double total_error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    total_error += std::abs((*logprobs)[i] - expected[i]);
  }
  const double error_ratio = total_error / expected.size() / fixture[error_key].get<double>();
  std::cout << name << ": " << error_ratio << " times the " << error_key << " of transformers\n";
  EXPECT_LE(error_ratio, 1.5) << name;
}

}  // namespace caravan
