#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "server/api/generation_account.h"
#include "server/engine/engine.h"
#include "server/engine/request_log.h"
#include "server/transport/responder.h"

namespace caravan {

enum class DeliveryMode { kStreaming, kOnCompletion };

// Returns a callback that passes each output to `on_output` without its tokens.
inline OutputCallback DiscardGeneratedTokens(OutputCallback on_output) {
  return [on_output = std::move(on_output)](RequestOutput output) {
    output.tokens.clear();
    output.usage.num_output_tokens = output.usage.num_reasoning_tokens = 0;
    on_output(output);
  };
}

// With PrepareRequest, the entry point of every API, on any transport or in process.
//
// Sends a request's outputs to its call, and cancels the request if the call ends first. The engine
// only appends to a buffer, so a slow reader gets fewer and larger messages and never delays a
// step. The call is aborted if the buffer exceeds its tenant's memory limit.
//
// Builder translates to one API: AppendOutput(RequestOutput) buffers an output, and TakeMessage()
// returns a Builder::Response unless empty(). buffered_bytes() bounds its heap memory, which
// AppendOutput increases by EstimateAppendedBytes(RequestOutput).
template <typename Builder>
class GenerationResponder final : public Responder<typename Builder::Response> {
 public:
  using Response = typename Builder::Response;

  // Does not block: a constraint compiles in the background, and Poll reports its failure.
  // `call.abort` and `call.log_entry` may be null.
  static absl::StatusOr<std::unique_ptr<GenerationResponder>> SubmitRequest(
      Engine& engine, ValidatedRequest request, Builder builder, DeliveryMode mode,
      CallContext& call) {
    ASSIGN_OR_RETURN(GenerationAccount account,
                     GenerationAccount::Open(request.params, builder.buffered_bytes(), call));
    std::shared_ptr<const void> state_charge = account.state_charge();
    auto buffer = std::make_shared<OutputBuffer>(std::move(builder), std::move(account));
    OutputCallback on_output = [buffer, mode, wake = call.wake, abort = call.abort,
                                log_entry = call.log_entry](const RequestOutput& output) {
      if (output.final_status && log_entry != nullptr) log_entry->RecordFinalOutput(output);
      if (absl::Status status = buffer->AppendOutput(output); !status.ok()) {
        return abort ? abort(status) : wake();
      }
      if (mode == DeliveryMode::kStreaming || output.final_status) wake();
    };
    if (request.is_scoring_only) on_output = DiscardGeneratedTokens(std::move(on_output));
    ASSIGN_OR_RETURN(const RequestId request_id,
                     engine.SubmitRequest(std::move(request.params), std::move(on_output),
                                          std::move(state_charge)));
    return std::unique_ptr<GenerationResponder>(
        new GenerationResponder(engine, request_id, mode, std::move(buffer)));
  }

  ~GenerationResponder() override {
    // pending_output may be large, so it is freed here, after unlocking, not on the output thread.
    std::unique_ptr<PendingOutput> pending_output;
    const absl::MutexLock lock(&buffer_->mutex);
    pending_output.swap(buffer_->pending_output);
    if (!buffer_->final_status || !buffer_->final_status->ok()) engine_.CancelRequest(request_id_);
  }

  RequestId request_id() const { return request_id_; }

  typename Responder<Response>::PollResult Poll() override {
    const absl::MutexLock lock(&buffer_->mutex);
    const std::optional<absl::Status>& final_status = buffer_->final_status;
    if (mode_ == DeliveryMode::kOnCompletion && !final_status) return {};
    if (buffer_->has_overflowed) return {.final_status = final_status};
    auto& [account, builder] = *buffer_->pending_output;
    // The previous message has been freed, and the next one stays charged while it is serialized.
    account.ReleaseReadOutput(builder.buffered_bytes());
    std::optional<Response> message;
    if (!builder.empty()) message = builder.TakeMessage();
    if (!builder.empty()) return {std::move(message)};
    account.ResetUnreadEntryCount();
    return {std::move(message), final_status};
  }

 private:
  struct PendingOutput {
    GenerationAccount account;
    Builder builder;  // Destroyed before its charge.
  };

  // Shared with the engine's callback, which may outlive the call.
  struct OutputBuffer {
    OutputBuffer(Builder builder, GenerationAccount account)
        : pending_output(std::make_unique<PendingOutput>(std::move(account), std::move(builder))) {}

    // Returns an error the first time that a limit is exceeded, and discards all later output.
    absl::Status AppendOutput(const RequestOutput& output) {
      const absl::MutexLock lock(&mutex);
      if (pending_output == nullptr || final_status) return absl::OkStatus();
      auto& [account, builder] = *pending_output;
      absl::Status status = account.ChargeOutput(
          output, builder.buffered_bytes() + builder.EstimateAppendedBytes(output));
      has_overflowed = !status.ok();
      final_status = has_overflowed ? status : output.final_status;
      if (!has_overflowed) builder.AppendOutput(output);
      return status;
    }

    absl::Mutex mutex;
    std::unique_ptr<PendingOutput> pending_output ABSL_GUARDED_BY(mutex);  // Null after the call.
    std::optional<absl::Status> final_status ABSL_GUARDED_BY(mutex);
    bool has_overflowed ABSL_GUARDED_BY(mutex) = false;
  };

  GenerationResponder(Engine& engine, RequestId request_id, DeliveryMode mode,
                      std::shared_ptr<OutputBuffer> buffer)
      : engine_(engine), request_id_(request_id), mode_(mode), buffer_(std::move(buffer)) {}

  Engine& engine_;
  const RequestId request_id_;
  const DeliveryMode mode_;
  const std::shared_ptr<OutputBuffer> buffer_;
};

}  // namespace caravan
