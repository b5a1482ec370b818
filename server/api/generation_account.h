#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/access/memory_budget.h"
#include "server/engine/generation_request.h"
#include "server/engine/loaded_model.h"
#include "server/engine/request_output.h"
#include "server/engine/request_validator.h"
#include "server/transport/responder.h"

namespace caravan {

// Returns a function that charges a validator's allocations to the call's working memory.
MemoryReserver CreateMemoryReserver(CallContext& call);

struct ValidatedRequest {
  RequestParams params;
  // `max_tokens` is 0: the outputs have the prompt's log-probabilities, and no tokens.
  bool is_scoring_only = false;
};

// Validates, renders and tokenizes `request` within the memory limit of the call's tenant, and sets
// its tenant and id. The time grows with the request, so do not call this on a polling thread.
absl::StatusOr<ValidatedRequest> PrepareRequest(const GenerationRequest& request,
                                                const LoadedModel& model, CallContext& call);

// The charges of a submitted request: its state in the engine, and its unread output. Not
// thread-safe.
class GenerationAccount {
 public:
  // `buffer_bytes` is the size of the buffer before any output.
  static absl::StatusOr<GenerationAccount> Open(const RequestParams& params, int64_t buffer_bytes,
                                                CallContext& call);

  // For Engine::SubmitRequest.
  std::shared_ptr<const void> state_charge() const { return state_charge_; }

  // Call before buffering `output`, with the size that the buffer will then have.
  absl::Status ChargeOutput(const RequestOutput& output, int64_t buffer_bytes);

  // Call when the buffer has shrunk to `buffer_bytes`.
  void ReleaseReadOutput(int64_t buffer_bytes);

  // Call when the buffer has no pending message.
  void ResetUnreadEntryCount() { num_unread_entries_ = 0; }

 private:
  GenerationAccount(const RequestParams& params, const MemoryCharge& sibling);

  const int64_t initial_state_bytes_;
  const int64_t state_bytes_per_token_;
  const int64_t empty_buffer_bytes_;
  const int entries_per_output_token_;
  const int entries_per_prompt_token_;

  std::shared_ptr<MemoryCharge> state_charge_;  // Null after the final output.
  MemoryCharge buffer_charge_;
  int64_t num_unread_entries_ = 0;  // Since the buffer was last empty.
};

}  // namespace caravan
