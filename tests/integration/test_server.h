#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "caravan/v1/inference.grpc.pb.h"
#include "grpcpp/channel.h"
#include "grpcpp/support/channel_arguments.h"
#include "server/server.h"
#include "tests/integration/test_options.h"
#include "tests/support/labels.h"
#include "tests/support/testing.h"

namespace caravan {

// Parses Protobuf's text format.
v1::GenerateRequest ParseTextRequest(const std::string& text);

absl::Status FromGrpcStatus(const grpc::Status& status);

// Creates a channel without TLS that bypasses any HTTP proxy.
std::shared_ptr<grpc::Channel> CreateTestChannel(const std::string& address,
                                                 grpc::ChannelArguments arguments = {});

// Blocks until the stream ends.
template <typename Message>
absl::StatusOr<std::vector<Message>> ReadAllMessages(grpc::ClientReader<Message>& reader) {
  std::vector<Message> messages;
  for (Message message; reader.Read(&message);) messages.push_back(message);
  RETURN_IF_ERROR(FromGrpcStatus(reader.Finish()));
  return messages;
}

// Merges the messages of a stream into the equivalent unary response.
v1::GenerateResponse MergeResponses(const std::vector<v1::GenerateResponse>& messages);

// Formats the fields that must be identical for identical requests: all except request_id, the
// timing and cached_tokens.
std::string FormatDeterministicFields(v1::GenerateResponse response);

// An in-process server on ephemeral ports, with a client.
class TestServer {
 public:
  explicit TestServer(const EngineOptions& options = MakeTinyOptions());
  ~TestServer();

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  v1::Inference::Stub& stub() { return *stub_; }
  const ListenAddresses& addresses() const { return server_->addresses(); }
  IterationStats GetLatestStats() const { return server_->GetLatestStats(); }
  void Stop();

  absl::StatusOr<v1::GenerateResponse> Generate(const v1::GenerateRequest& request);
  absl::StatusOr<std::vector<v1::GenerateResponse>> GenerateStream(
      const v1::GenerateRequest& request);

  // Lowers MAX_UTILIZATION's estimate of the output length, so that longer outputs exceed their
  // reservations.
  void SeedOutputLengthEstimate();

  // The next samples are `token_ids`, whatever the model's logits. Requires an idle server, and
  // then one sequence without draft tokens or a constraint.
  void SetScriptedTokens(const std::vector<TokenId>& token_ids);

  // After this, the model runs a step only when StepUntil allows one.
  void BlockSteps();
  void UnblockSteps();

  // Allows one step at a time until `predicate` is true. Each step waits for an RPC round trip,
  // so that calls that the client has already started take effect within a few steps.
  void StepUntil(const std::function<bool(const IterationStats&)>& predicate);

 private:
  class ThrottledRunner;

  ThrottledRunner* runner_;
  std::unique_ptr<Server> server_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<v1::Inference::Stub> stub_;
};

// A GenerateStream call that has started and that the test reads later, or never.
struct StreamingCall {
  StreamingCall(TestServer& server, const v1::GenerateRequest& request)
      : reader(server.stub().GenerateStream(&context, request)) {}

  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReader<v1::GenerateResponse>> reader;
};

}  // namespace caravan
