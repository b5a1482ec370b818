#include <memory>
#include <utility>

#include "base/status.h"
#include "cli/bench/transport.h"
#include "cli/client/connection.h"

namespace caravan {
namespace {

// One GenerateStream RPC. Exactly one operation is pending at a time, and its completion queue tag
// is the address of this object.
struct GrpcStreamCall {
  enum class Operation { kStart, kRead, kFinish };

  RequestTrace& trace;
  Operation pending_operation = Operation::kStart;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateResponse>> stream;
  v1::GenerateResponse response;
  grpc::Status status;
};

// Returns the number of tokens in `response`.
int RecordResponse(const v1::GenerateResponse& response, RequestTrace& trace) {
  int num_tokens = 0;
  for (const v1::Output& output : response.outputs()) num_tokens += output.token_ids_size();
  if (num_tokens > 0) trace.chunks.push_back({SteadyClock::now(), num_tokens});
  trace.num_output_tokens += num_tokens;
  trace.num_prompt_tokens = response.usage().prompt_tokens();
  trace.num_cached_tokens = response.usage().cached_tokens();
  return num_tokens;
}

class GrpcTransport final : public BenchmarkTransport {
 public:
  GrpcTransport(ClientConnection connection, int vocab_size, absl::Duration request_timeout)
      : connection_(std::move(connection)),
        vocab_size_(vocab_size),
        request_timeout_(request_timeout) {}

  std::optional<int> vocab_size() const override { return vocab_size_; }

  void StartRequest(const BenchmarkRequest& request, RequestTrace& trace) override {
    v1::GenerateRequest message;
    message.set_prompt(request.prompt);
    message.mutable_prompt_token_ids()->Add(request.prompt_token_ids.begin(),
                                            request.prompt_token_ids.end());
    message.set_max_tokens(request.max_tokens);
    message.set_ignore_eos(true);
    message.set_adapter(request.adapter);
    message.mutable_sampling()->set_temperature(0);

    // WaitForEvents deletes the call when its Finish operation completes.
    auto* call = new GrpcStreamCall{.trace = trace};
    call->context.set_deadline(MakeRpcDeadline(request_timeout_));
    call->stream = connection_.inference_stub().AsyncGenerateStream(&call->context, message,
                                                                    &completion_queue_, call);
  }

  EventCounts WaitForEvents() override {
    using enum GrpcStreamCall::Operation;
    void* tag = nullptr;
    bool ok = false;
    completion_queue_.Next(&tag, &ok);
    auto* call = static_cast<GrpcStreamCall*>(tag);

    if (call->pending_operation == kFinish) {
      call->trace.status = connection_.ConvertStatus(call->status);
      delete call;
      return {.num_finished_requests = 1};
    }
    if (!ok) {
      call->pending_operation = kFinish;
      call->stream->Finish(&call->status, call);
      return {};
    }
    const int num_tokens =
        call->pending_operation == kRead ? RecordResponse(call->response, call->trace) : 0;
    call->pending_operation = kRead;
    call->stream->Read(&call->response, call);
    return {.num_received_tokens = num_tokens};
  }

 private:
  const ClientConnection connection_;
  const int vocab_size_;
  const absl::Duration request_timeout_;
  grpc::CompletionQueue completion_queue_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<BenchmarkTransport>> CreateGrpcTransport(
    const std::string& address, const ClientCredentials& credentials,
    absl::Duration request_timeout) {
  ClientConnection connection(address, credentials);
  ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model_info, connection.GetModelInfo());
  return std::make_unique<GrpcTransport>(std::move(connection), model_info.vocab_size(),
                                         request_timeout);
}

}  // namespace caravan
