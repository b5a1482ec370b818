#include "kernels/self_test/self_test.h"

#include <cmath>
#include <utility>

#include "base/numbers.h"
#include "base/status.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/self_test/tiny_model.h"

namespace caravan {
namespace {

// Both devices compute log-probabilities from the same logits in fp32.
constexpr double kLogprobTolerance = 1e-4;

// Four tokens have nearly all the probability. In the order of ids, the CDF is 0.1, 0.5, 0.7, 1.
std::vector<float> MakeFixedLogits() {
  std::vector<float> logits(SelfTestModel::kVocabSize);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = -20 - 10 * ToUniformFloat(Mix64(i));
  logits[100] = std::log(0.1F);
  logits[1500] = std::log(0.4F);
  logits[4097] = std::log(0.2F);
  logits.back() = std::log(0.3F);
  return logits;
}

struct SamplingCase {
  const char* name;
  SamplingRequest request;
};

constexpr int kNumBitmaskWords = GetBitmaskWordCount(SelfTestModel::kVocabSize);

// Each filter changes the token, and no threshold or uniform sample is near a boundary of the CDF.
constexpr SamplingCase kSamplingCases[] = {
    {"greedy sampling", {.top_logprobs = 3}},
    {"temperature sampling", {.temperature = 1, .uniform_sample = 0.62F}},
    {"top-k sampling", {.temperature = 1, .top_k = 2, .uniform_sample = 0.62F}},
    {"top-p sampling", {.temperature = 1, .top_p = 0.8F, .uniform_sample = 0.05F}},
    {"top-k with top-p", {.temperature = 1, .top_k = 3, .top_p = 0.6F, .uniform_sample = 0.62F}},
    {"min-p sampling", {.temperature = 1, .min_p = 0.6F, .uniform_sample = 0.62F}},
    {"logit adjustment", {.top_logprobs = 1, .adjustments = {.request_range = {0, 2}}}},
    {"token bitmasks",
     {.top_logprobs = 1,
      .adjustments = {.penalty_bitmask_offset = 0,
                      .penalty = 3,
                      .allowed_bitmask_offset = kNumBitmaskWords}}},
    {"prompt scoring", {.forced_token = 7, .top_logprobs = 0}}};

struct SelfTestSequence {
  std::vector<BlockId> block_table;
  int num_computed_tokens = 0;
  AdapterSlot adapter = kNoAdapter;  // Ignored unless the config has adapters.
};

class SelfTestRunner {
 public:
  SelfTestRunner(const SelfTestConfig& config, Device& device, Shard shard, bool is_reference,
                 SelfTestTraceCheck check_trace = nullptr)
      : model_(config, device, shard, is_reference),
        check_trace_(std::move(check_trace)),
        overlaps_steps_(device.properties().max_steps_in_flight > 1) {}

  absl::StatusOr<SelfTestTrace> RunAllSteps() {
    RETURN_IF_ERROR(model_.LoadModel(MakeFixedLogits()));
    AddChunk(long_sequence_, 272);
    AddChunk(short_sequence_, 12);
    batch_.samples.push_back({.token_index = 100});
    RETURN_IF_ERROR(RunStep("prefill"));
    AddChunk(long_sequence_, 12);
    RETURN_IF_ERROR(RunStep("short prefill"));

    // A GPU launches the first step of each batch size directly, and then replays a CUDA graph.
    for (const char* step_name : {"split-KV decode", "graph capture and replay", "graph replay"}) {
      AddChunk(long_sequence_, 1);
      AddChunk(short_sequence_, 1);
      RETURN_IF_ERROR(RunStep(step_name));
    }
    RETURN_IF_ERROR(RunSamplingAndOverlappedStep());
    RETURN_IF_ERROR(RunSharedPrefixSteps());
    RETURN_IF_ERROR(RunBlockCopyStep());
    AddChunk(long_sequence_, 24);
    RETURN_IF_ERROR(RunStep("sliding window"));
    return std::move(trace_);
  }

 private:
  static constexpr BlockId kFirstUnusedBlock = 11;
  static constexpr int kNumPrefixBlocks = 8;

  absl::Status RunSharedPrefixSteps() {
    std::vector<SelfTestSequence> sequences(SelfTestModel::kLimits.max_num_sequences);
    BlockId next_block = kFirstUnusedBlock;
    for (SelfTestSequence& sequence : sequences) {
      sequence = {long_sequence_.block_table, kNumPrefixBlocks * SelfTestModel::kTokensPerBlock};
      sequence.block_table.resize(kNumPrefixBlocks);
      sequence.adapter = next_block % 3 - 1;
      sequence.block_table.push_back(next_block++);
    }
    for (const char* step_name : {"shared-prefix decode", "shared-prefix graph replay"}) {
      for (SelfTestSequence& sequence : sequences) AddChunk(sequence, 1);
      batch_.samples = {batch_.samples[5], batch_.samples.back()};
      RETURN_IF_ERROR(RunStep(step_name));
    }
    return absl::OkStatus();
  }

  absl::Status RunBlockCopyStep() {
    constexpr BlockId kHostBlock = SelfTestModel::kNumBlocks;
    const BlockId source_block = short_sequence_.block_table.front();
    for (const BlockId block : {kFirstUnusedBlock, kFirstUnusedBlock + 1}) {
      SelfTestSequence forked_sequence = {{block}, short_sequence_.num_computed_tokens};
      AddChunk(forked_sequence, 1);
    }
    batch_.copies = {{source_block, kFirstUnusedBlock},
                     {source_block, kHostBlock},
                     {kHostBlock, kFirstUnusedBlock + 1}};
    return RunStep("block copies");
  }

  // The second step's inputs are the first step's sampled tokens, before the host reads them.
  absl::Status RunSamplingAndOverlappedStep() {
    AddChunk(short_sequence_, std::size(kSamplingCases));
    batch_.samples.clear();
    for (const SamplingCase& sampling_case : kSamplingCases) {
      batch_.samples.push_back(sampling_case.request);
    }
    batch_.adjustments = {{.token = 1500, .penalty = 3}, {.token = 100, .bias = 1.5F}};
    // The first bitmask penalizes the most probable token, and the second bans the
    // second most probable token.
    batch_.token_bitmasks.resize(kNumBitmaskWords, 0);
    batch_.token_bitmasks.resize(2 * kNumBitmaskWords, ~0);
    InsertToken(batch_.token_bitmasks.data(), 1500);
    EraseToken(&batch_.token_bitmasks[kNumBitmaskWords], SelfTestModel::kVocabSize - 1);
    RETURN_IF_ERROR(model_.SubmitSamplingStep(batch_));

    batch_.Clear();
    AddChunk(long_sequence_, 1);
    AddChunk(short_sequence_, 1);
    batch_.tokens = {~1, ~6};
    if (overlaps_steps_) RETURN_IF_ERROR(model_.SubmitLogitsStep(batch_));
    ASSIGN_OR_RETURN(const std::span<const SampleResult> results, model_.WaitForResults());
    RecordSamples(results);
    if (!overlaps_steps_) {
      for (TokenId& token : batch_.tokens) token = results[~token].chosen.token;
      RETURN_IF_ERROR(model_.SubmitLogitsStep(batch_));
    }
    return FinishStep("overlapped step");
  }

  void RecordSamples(std::span<const SampleResult> results) {
    for (size_t i = 0; i < results.size(); ++i) {
      const auto& [name, request] = kSamplingCases[i];
      const auto record_token = [&](const char* suffix, TokenLogprob entry) {
        trace_.push_back({"sampling",
                          absl::StrCat(name, suffix, ": the token"),
                          1,
                          {static_cast<float>(entry.token)},
                          0});
        if (request.top_logprobs == kNoLogprobs) return;
        trace_.push_back({"sampling",
                          absl::StrCat(name, suffix, ": the log-probability"),
                          1,
                          {entry.logprob},
                          kLogprobTolerance});
      };
      record_token("", results[i].chosen);
      for (int rank = 0; rank < request.top_logprobs; ++rank) {
        record_token(", top log-probabilities", results[i].top[rank]);
      }
    }
  }

  // Appends `num_tokens` random tokens to batch_, and a sampling request for the last token.
  void AddChunk(SelfTestSequence& sequence, int num_tokens) {
    batch_.sequences.push_back({.first_token_index = static_cast<int>(batch_.tokens.size()),
                                .num_tokens = num_tokens,
                                .first_position = sequence.num_computed_tokens,
                                .block_table_offset = static_cast<int>(batch_.block_tables.size()),
                                .adapter = sequence.adapter});
    batch_.block_tables.append_range(sequence.block_table);
    for (int i = 0; i < num_tokens; ++i) {
      const int position = sequence.num_computed_tokens++;
      const auto [block_index, offset] = std::div(position, SelfTestModel::kTokensPerBlock);
      batch_.tokens.push_back(Mix64(random_counter_++) % SelfTestModel::kVocabSize);
      batch_.positions.push_back(position);
      batch_.slot_mapping.push_back(
          sequence.block_table[block_index] * SelfTestModel::kTokensPerBlock + offset);
    }
    batch_.samples.push_back({.token_index = static_cast<int>(batch_.tokens.size()) - 1});
  }

  absl::Status RunStep(const std::string& step_name) {
    RETURN_IF_ERROR(WithContext(step_name, model_.SubmitLogitsStep(batch_)));
    return FinishStep(step_name);
  }

  absl::Status FinishStep(const std::string& step_name) {
    RETURN_IF_ERROR(WithContext(step_name, model_.WaitForResults().status()));
    RETURN_IF_ERROR(model_.ReadOutputs(step_name, batch_, trace_));
    batch_.Clear();
    return check_trace_ ? check_trace_(trace_) : absl::OkStatus();
  }

  SelfTestModel model_;
  const SelfTestTraceCheck check_trace_;
  const bool overlaps_steps_;
  SelfTestSequence long_sequence_ = {.block_table = {7, 2, 9, 0, 4, 10, 1, 6, 3, 8}, .adapter = 0};
  SelfTestSequence short_sequence_ = {{5}};
  uint64_t random_counter_ = 0;
  Batch batch_;
  SelfTestTrace trace_;
};

}  // namespace

absl::StatusOr<SelfTestTrace> RunSelfTestSteps(const SelfTestConfig& config, Device& device,
                                               Shard shard, const SelfTestTraceCheck& check_trace) {
  return SelfTestRunner(config, device, shard, /*is_reference=*/false, check_trace).RunAllSteps();
}

absl::StatusOr<SelfTestTrace> ComputeSelfTestReference(const SelfTestConfig& config) {
  return SelfTestRunner(config, *CreateCpuDevice(1), {}, /*is_reference=*/true).RunAllSteps();
}

}  // namespace caravan
