#include "server/api/generation_account.h"

#include <algorithm>

#include "base/status.h"
#include "scheduler/request_memory.h"
#include "server/engine/output_processor.h"
#include "server/limits.h"

namespace caravan {
namespace {

// Charges grow in steps of this size, so most outputs do not lock the budget.
constexpr int64_t kChargeStepBytes = 8 << 10;

// A sequence's message in a response, without tokens.
constexpr int64_t kBufferBytesPerSequence = 512;

// More than a stream buffers while its client keeps reading.
constexpr int64_t kMaxProgressBufferBytes = 512 << 10;

int64_t RoundUpToChargeStep(int64_t num_bytes) {
  return (num_bytes + kChargeStepBytes - 1) / kChargeStepBytes * kChargeStepBytes;
}

ChargeFactory CreateChargeFactory(const CallContext& call) {
  return [account = std::make_shared<MemoryCharge>(call.working_memory.CreateSibling())] {
    return ChargeResizer([charge = account->CreateSibling()](int64_t num_bytes) mutable {
      return charge.Resize(num_bytes, ChargePriority::kBuffer);
    });
  };
}

}  // namespace

MemoryReserver CreateMemoryReserver(CallContext& call) {
  return [&memory = call.working_memory,
          parsed_bytes = call.working_memory.num_bytes()](int64_t num_bytes) {
    return memory.Resize(parsed_bytes + num_bytes, ChargePriority::kNewRequest);
  };
}

absl::StatusOr<ValidatedRequest> PrepareRequest(const GenerationRequest& request,
                                                const LoadedModel& model, CallContext& call) {
  const int64_t parsed_bytes = call.working_memory.num_bytes();
  ASSIGN_OR_RETURN(RequestParams params,
                   ValidateRequest(request, model, CreateMemoryReserver(call)));
  params.tenant = call.tenant;
  params.request_id = call.request_id;
  if (params.grammar_source != nullptr) params.create_memory_charge = CreateChargeFactory(call);
  call.working_memory.ShrinkTo(parsed_bytes);
  return ValidatedRequest{std::move(params), /*is_scoring_only=*/request.max_tokens == 0};
}

GenerationAccount::GenerationAccount(const RequestParams& params, const MemoryCharge& sibling)
    : initial_state_bytes_(CountInitialRequestBytes(params) +
                           RequestOutputBuilder::EstimateHeapBytes(params)),
      state_bytes_per_token_(CountBytesPerOutputToken(params)),
      empty_buffer_bytes_(kBufferBytesPerSequence * params.num_sequences +
                          std::ssize(params.stop_tokens) * sizeof(TokenId)),
      entries_per_output_token_(1 + std::max(0, params.num_logprobs)),
      entries_per_prompt_token_(1 + params.num_prompt_logprobs),
      state_charge_(std::make_shared<MemoryCharge>(sibling.CreateSibling())),
      buffer_charge_(sibling.CreateSibling()) {}

absl::StatusOr<GenerationAccount> GenerationAccount::Open(const RequestParams& params,
                                                          int64_t buffer_bytes, CallContext& call) {
  GenerationAccount account(params, call.working_memory);
  RETURN_IF_ERROR(account.state_charge_->Resize(RoundUpToChargeStep(account.initial_state_bytes_),
                                                ChargePriority::kNewRequest));
  RETURN_IF_ERROR(
      account.buffer_charge_.Resize(RoundUpToChargeStep(account.empty_buffer_bytes_ + buffer_bytes),
                                    ChargePriority::kNewRequest));
  return account;
}

absl::Status GenerationAccount::ChargeOutput(const RequestOutput& output, int64_t buffer_bytes) {
  if (output.final_status) {
    state_charge_.reset();
  } else {
    const int64_t state_bytes = initial_state_bytes_ +
                                state_bytes_per_token_ * output.usage.num_output_tokens +
                                output.parser_buffer_bytes;
    RETURN_IF_ERROR(
        state_charge_->Resize(RoundUpToChargeStep(state_bytes), ChargePriority::kProgress));
  }

  num_unread_entries_ += std::ssize(output.tokens) * entries_per_output_token_ +
                         std::ssize(output.prompt_logprobs) * entries_per_prompt_token_;
  if (num_unread_entries_ > kMaxUnsentEntries) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the unread output exceeds ", kMaxUnsentEntries,
                     " tokens and log-probabilities; use a streaming call, and keep reading it"));
  }
  return buffer_charge_.Resize(
      RoundUpToChargeStep(empty_buffer_bytes_ + buffer_bytes),
      buffer_bytes > kMaxProgressBufferBytes ? ChargePriority::kBuffer : ChargePriority::kProgress);
}

void GenerationAccount::ReleaseReadOutput(int64_t buffer_bytes) {
  buffer_charge_.ShrinkTo(RoundUpToChargeStep(empty_buffer_bytes_ + buffer_bytes));
}

}  // namespace caravan
