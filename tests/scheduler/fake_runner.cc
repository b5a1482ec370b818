#include "tests/scheduler/fake_runner.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "base/numbers.h"
#include "base/status.h"
#include "gtest/gtest.h"

namespace caravan {
namespace {

uint64_t CombineHash(uint64_t hash, uint64_t value) { return Mix64(hash + value); }
uint64_t HashToken(uint64_t hash, TokenId token, uint64_t kv_variant) {
  return CombineHash(hash, token + (kv_variant << 32));
}
uint32_t GetFloatBits(float value) { return std::bit_cast<uint32_t>(value); }

}  // namespace

LogitAdjustment ResolveAdjustment(const Batch& batch, const SamplingRequest& sample,
                                  TokenId token) {
  const SampleAdjustments& sample_adjustments = sample.adjustments;
  LogitAdjustment resolved_adjustment = {token};
  if (sample_adjustments.penalty_bitmask_offset != kNoBitmask &&
      ContainsToken(&batch.token_bitmasks.at(sample_adjustments.penalty_bitmask_offset), token)) {
    resolved_adjustment.penalty = sample_adjustments.penalty;
  }
  for (const auto [offset, num_adjustments] :
       {sample_adjustments.request_range, sample_adjustments.sequence_range}) {
    for (int i = offset; i < offset + num_adjustments; ++i) {
      if (batch.adjustments.at(i).token == token) resolved_adjustment = batch.adjustments[i];
    }
  }
  if (sample_adjustments.allowed_bitmask_offset != kNoBitmask &&
      !ContainsToken(&batch.token_bitmasks.at(sample_adjustments.allowed_bitmask_offset), token)) {
    resolved_adjustment.bias = -INFINITY;
  }
  return resolved_adjustment;
}

const VocabularyIndex& FakeRunner::GetVocabulary() {
  static const VocabularyIndex vocabulary([] {
    std::vector<VocabularyToken> tokens;
    for (TokenId token = 0; token <= kNonFiniteToken; ++token) {
      tokens.push_back({DecodeTokens({&token, 1})});
    }
    return tokens;
  }());
  return vocabulary;
}

std::string FakeRunner::DecodeTokens(std::span<const TokenId> tokens) {
  std::string text;
  for (const TokenId token : tokens) text += static_cast<char>('a' + token);
  return text;
}

FakeRunner::FakeRunner(const SchedulerOptions& options, int max_steps_in_flight)
    : options_(options),
      max_steps_in_flight_(max_steps_in_flight),
      slots_((options.cache.num_device_blocks + options.cache.num_host_blocks) *
             options.cache.tokens_per_block) {}

absl::Status FakeRunner::SubmitForward(const Batch& batch) {
  call_log_ += 'F';
  if (num_steps_in_flight() == max_steps_in_flight_) {
    return absl::FailedPreconditionError(
        absl::StrFormat("SubmitForward exceeds max_steps_in_flight=%d", max_steps_in_flight_));
  }
  if (!steps_in_flight_.empty() && !steps_in_flight_.back().is_sampled) {
    return absl::FailedPreconditionError(
        absl::StrFormat("SubmitForward precedes the SubmitSampling of step %d", step_index_));
  }
  RETURN_IF_ERROR(CheckLimits(batch));
  ++step_index_;
  results_.clear();  // WaitForResults's span is no longer valid.
  CopyBlocks(batch.copies);
  for (const BatchSequence& sequence : batch.sequences) {
    RETURN_IF_ERROR(WriteSlots(batch, sequence));
  }
  for (const BatchSequence& sequence : batch.sequences) {
    RETURN_IF_ERROR(CheckAttendedSlots(batch, sequence));
  }
  steps_in_flight_.push_back({batch});
  last_batch_ = batch;
  return absl::OkStatus();
}

absl::Status FakeRunner::SubmitSampling(const Batch& batch) {
  call_log_ += 'S';
  if (steps_in_flight_.empty() || steps_in_flight_.back().is_sampled) {
    return absl::FailedPreconditionError(
        absl::StrFormat("SubmitSampling has no SubmitForward after step %d", step_index_));
  }
  SubmittedStep& step = steps_in_flight_.back();
  if (batch.tokens != step.batch.tokens || batch.slot_mapping != step.batch.slot_mapping ||
      !std::ranges::equal(batch.samples, step.batch.samples, {}, &SamplingRequest::token_index,
                          &SamplingRequest::token_index)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the batch of step %d differs between SubmitForward and SubmitSampling", step_index_));
  }
  results_.clear();
  for (const SamplingRequest& sample : batch.samples) {
    step.results.push_back(
        SampleToken(batch, sample, GetSlot(batch.slot_mapping.at(sample.token_index))));
  }
  step.is_sampled = true;
  return absl::OkStatus();
}

absl::StatusOr<std::span<const SampleResult>> FakeRunner::WaitForResults() {
  call_log_ += 'W';
  if (steps_in_flight_.empty() || !steps_in_flight_.front().is_sampled) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "WaitForResults has no sampled step among the %d in flight", num_steps_in_flight()));
  }
  if (wait_callback_) wait_callback_(steps_in_flight_.front().batch);
  results_ = std::move(steps_in_flight_.front().results);
  steps_in_flight_.pop_front();
  return results_;
}

std::span<FakeRunner::Slot> FakeRunner::GetBlockSlots(BlockId block) {
  const int block_size = options_.cache.tokens_per_block;
  return {&slots_.at(block * block_size), static_cast<size_t>(block_size)};
}

void FakeRunner::CopyBlocks(std::span<const BlockCopy> copies) {
  for (const BlockCopy& copy : copies) {
    std::ranges::copy(GetBlockSlots(copy.source), GetBlockSlots(copy.destination).begin());
  }
}

// A step takes effect when it is submitted, whereas a GPU may run it until its results are read.
bool FakeRunner::IsBlockInFlight(BlockId block, bool includes_reads) const {
  return std::ranges::any_of(steps_in_flight_, [&](const SubmittedStep& step) {
    const Batch& batch = step.batch;
    const auto get_block = [&](int slot) { return slot / options_.cache.tokens_per_block; };
    return std::ranges::contains(batch.slot_mapping, block, get_block) ||
           std::ranges::contains(batch.copies, block, &BlockCopy::destination) ||
           (includes_reads && (std::ranges::contains(batch.block_tables, block) ||
                               std::ranges::contains(batch.copies, block, &BlockCopy::source)));
  });
}

BlockMemory FakeRunner::GetBlockMemory() {
  const size_t block_bytes = GetBlockSlots(0).size_bytes();
  return {
      .block_bytes = static_cast<int64_t>(block_bytes),
      .read_block =
          [=, this](BlockId block, char* bytes) {
            EXPECT_FALSE(checks_reads && IsBlockInFlight(block, /*includes_reads=*/false)) << block;
            std::memcpy(bytes, GetBlockSlots(block).data(), block_bytes);
            return absl::OkStatus();
          },
      .write_block =
          [=, this](BlockId block, const char* bytes) {
            EXPECT_FALSE(checks_writes && IsBlockInFlight(block, /*includes_reads=*/true)) << block;
            std::memcpy(GetBlockSlots(block).data(), bytes, block_bytes);
            return absl::OkStatus();
          },
      .copy_blocks =
          [this](std::span<const BlockCopy> copies) {
            EXPECT_EQ(num_steps_in_flight(), 0);
            CopyBlocks(copies);
            return absl::OkStatus();
          }};
}

absl::Status FakeRunner::CheckLimits(const Batch& batch) const {
  if (batch.tokens.size() <= options_.max_num_tokens &&
      batch.sequences.size() <= options_.max_batch_size &&
      batch.samples.size() <= options_.max_num_samples()) {
    return absl::OkStatus();
  }
  return absl::InternalError(absl::StrFormat(
      "the batch has %d tokens, %d sequences and %d samples, but the limits are %d, %d and %d",
      batch.tokens.size(), batch.sequences.size(), batch.samples.size(), options_.max_num_tokens,
      options_.max_batch_size, options_.max_num_samples()));
}

int FakeRunner::GetKvVariant(const BatchSequence& sequence, int position) const {
  const RopeLengthRule& rule = options_.rope_length_rule;
  const int length = std::max(sequence.rope_length, position + 1);
  const int adapter_offset = (sequence.adapter - kNoAdapter) << 20;
  if (length <= rule.original_length) return adapter_offset;
  return adapter_offset + (rule.recompute_on_crossing ? 1 : length);
}

FakeRunner::Slot& FakeRunner::GetSlot(const Batch& batch, const BatchSequence& sequence,
                                      int position) {
  const auto [block_index, offset] = std::div(position, options_.cache.tokens_per_block);
  const BlockId block = batch.block_tables.at(sequence.block_table_offset + block_index);
  if (block >= options_.cache.num_device_blocks) {
    throw std::out_of_range(absl::StrCat("a block table contains host block ", block));
  }
  return slots_.at(block * options_.cache.tokens_per_block + offset);
}

absl::Status FakeRunner::WriteSlots(const Batch& batch, const BatchSequence& sequence) {
  for (int i = 0; i < sequence.num_tokens; ++i) {
    const int token_index = sequence.first_token_index + i;
    const int position = sequence.first_position + i;
    Slot& slot = GetSlot(batch, sequence, position);
    const int slot_index = &slot - slots_.data();
    if (batch.positions[token_index] != position || batch.slot_mapping[token_index] != slot_index) {
      return absl::InternalError(absl::StrFormat(
          "token %d has position %d and slot %d, expected %d and %d", token_index,
          batch.positions[token_index], batch.slot_mapping[token_index], position, slot_index));
    }
    if (slot.write_step == step_index_) {
      return absl::InternalError(absl::StrFormat("slot %d is written twice", slot_index));
    }
    TokenId token = batch.tokens[token_index];
    if (token < 0) {
      if (steps_in_flight_.empty()) {
        return absl::InternalError(absl::StrFormat(
            "token %d refers to sample %d, but no step is in flight", token_index, ~token));
      }
      token = steps_in_flight_.back().results.at(~token).chosen.token;
    }
    const uint64_t previous_hash = position == 0 ? 0 : GetSlot(batch, sequence, position - 1).hash;
    slot = {token, previous_hash, HashToken(previous_hash, token, GetKvVariant(sequence, position)),
            step_index_};
  }
  return absl::OkStatus();
}

absl::Status FakeRunner::CheckAttendedSlots(const Batch& batch, const BatchSequence& sequence) {
  const int start_position =
      std::max(0, sequence.first_position + 1 - options_.cache.sliding_window.value_or(INT_MAX));
  const int end_position = sequence.first_position + sequence.num_tokens;
  uint64_t hash = start_position == 0 ? 0 : GetSlot(batch, sequence, start_position).previous_hash;
  for (int position = start_position; position < end_position; ++position) {
    const Slot& slot = GetSlot(batch, sequence, position);
    // Under LongRoPE, every attended slot must have the frequencies of the chunk's last token.
    const int rope_position =
        options_.rope_length_rule.recompute_on_crossing ? end_position - 1 : position;
    hash = HashToken(hash, slot.token, GetKvVariant(sequence, rope_position));
    if (slot.hash != hash) {
      return absl::InternalError(absl::StrFormat(
          "the slot of position %d has another prefix, another adapter or other RoPE frequencies",
          position));
    }
  }
  return absl::OkStatus();
}

FakeRunner::Slot FakeRunner::MakeSlot(TokenId token, uint64_t previous_hash) {
  return {token, previous_hash, HashToken(previous_hash, token, /*kv_variant=*/0)};
}

SampleResult FakeRunner::SampleToken(const Batch& batch, const SamplingRequest& sample,
                                     const Slot& slot) {
  if (slot.token == kNonFiniteToken) return {};
  const float logprob = -ToUniformFloat(slot.hash);
  if (sample.forced_token != kNoToken) return {{sample.forced_token, logprob}};

  uint64_t hash =
      CombineHash(slot.hash, sample.temperature > 0 ? GetFloatBits(sample.uniform_sample) : 0);
  for (TokenId token = 0; token < kVocabSize; ++token) {
    const LogitAdjustment adjustment = ResolveAdjustment(batch, sample, token);
    if (adjustment.penalty == 1 && adjustment.bias == 0) continue;
    hash = CombineHash(hash, adjustment.token);
    hash = CombineHash(hash, GetFloatBits(adjustment.penalty));
    hash = CombineHash(hash, GetFloatBits(adjustment.bias));
  }
  // The next token is often slot.token + 1, so that n-gram drafts are often accepted.
  const uint64_t first_candidate = ToUniformFloat(hash) < 0.6F ? slot.token + 1 : hash % kVocabSize;
  for (int i = 0; i < kVocabSize; ++i) {
    const auto token = static_cast<TokenId>((first_candidate + i) % kVocabSize);
    if (!std::isinf(ResolveAdjustment(batch, sample, token).bias)) return {{token, logprob}};
  }
  return {};
}

}  // namespace caravan
