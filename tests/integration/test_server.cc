#include "tests/integration/test_server.h"

#include <deque>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "google/protobuf/text_format.h"
#include "grpcpp/create_channel.h"
#include "spdlog/spdlog.h"

namespace caravan {

// Blocks each forward pass until the test allows a step, and substitutes any scripted tokens.
class TestServer::ThrottledRunner final : public Runner {
 public:
  static constexpr int64_t kUnlimitedSteps = int64_t{1} << 62;

  explicit ThrottledRunner(std::shared_ptr<Runner> runner) : runner_(std::move(runner)) {}

  void SetAllowedSteps(int64_t num_steps) {
    const absl::MutexLock lock(&mutex_);
    num_allowed_steps_ = num_steps;
  }

  void SetScriptedTokens(const std::vector<TokenId>& token_ids) {
    const absl::MutexLock lock(&mutex_);
    scripted_tokens_.assign_range(token_ids);
  }

  int max_steps_in_flight() const override { return runner_->max_steps_in_flight(); }

  absl::Status SubmitForward(const Batch& batch) override {
    mutex_.LockWhen(
        absl::Condition(+[](int64_t* num_steps) { return *num_steps > 0; }, &num_allowed_steps_));
    --num_allowed_steps_;
    mutex_.Unlock();
    return runner_->SubmitForward(batch);
  }

  absl::Status SubmitSampling(const Batch& batch) override {
    return runner_->SubmitSampling(batch);
  }

  absl::StatusOr<std::span<const SampleResult>> WaitForResults() override {
    ASSIGN_OR_RETURN(const std::span<const SampleResult> results, runner_->WaitForResults());
    const absl::MutexLock lock(&mutex_);
    if (scripted_tokens_.empty() || results.empty()) return results;
    scripted_result_ = {.chosen = {.token = scripted_tokens_.front()}};
    scripted_tokens_.pop_front();
    return std::span<const SampleResult>(&scripted_result_, 1);
  }

 private:
  const std::shared_ptr<Runner> runner_;
  absl::Mutex mutex_;
  int64_t num_allowed_steps_ = kUnlimitedSteps;
  std::deque<TokenId> scripted_tokens_;
  SampleResult scripted_result_;
};

v1::GenerateRequest ParseTextRequest(const std::string& text) {
  v1::GenerateRequest request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

absl::Status FromGrpcStatus(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

std::shared_ptr<grpc::Channel> CreateTestChannel(const std::string& address,
                                                 grpc::ChannelArguments arguments) {
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

v1::GenerateResponse MergeResponses(const std::vector<v1::GenerateResponse>& messages) {
  v1::GenerateResponse merged;
  for (v1::GenerateResponse message : messages) {
    for (v1::Output& output : *message.mutable_outputs()) {
      while (merged.outputs_size() <= output.index()) merged.add_outputs();
      v1::Output& merged_output = *merged.mutable_outputs(output.index());
      // MergeFrom would replace the text instead of appending to it.
      merged_output.mutable_text()->append(output.text());
      merged_output.mutable_reasoning()->append(output.reasoning());
      output.clear_text();
      output.clear_reasoning();
      merged_output.MergeFrom(output);
    }
    message.clear_outputs();
    merged.MergeFrom(message);
  }
  return merged;
}

std::string FormatDeterministicFields(v1::GenerateResponse response) {
  response.clear_request_id();
  response.clear_timing();
  response.mutable_usage()->clear_cached_tokens();
  return response.DebugString();
}

TestServer::TestServer(const EngineOptions& options) {
  spdlog::set_level(spdlog::level::warn);  // Omits the per-request log line.
  LoadedModel model = LoadModel(options).value();
  auto runner = std::make_unique<ThrottledRunner>(std::move(model.runner));
  runner_ = runner.get();
  model.runner = std::move(runner);
  // The stall timeout must not cancel the unread streams of a slow test.
  server_ = Server::Start(std::move(model),
                          {.listen = GetEphemeralLoopbackAddresses(), .stall_timeout_seconds = 1e6})
                .value();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  channel_ = CreateTestChannel(addresses().client, arguments);
  stub_ = v1::Inference::NewStub(channel_);
}

TestServer::~TestServer() { Stop(); }

void TestServer::Stop() {
  if (server_ != nullptr) UnblockSteps();
  server_.reset();
}

absl::StatusOr<v1::GenerateResponse> TestServer::Generate(const v1::GenerateRequest& request) {
  grpc::ClientContext context;
  v1::GenerateResponse response;
  RETURN_IF_ERROR(FromGrpcStatus(stub_->Generate(&context, request, &response)));
  return response;
}

absl::StatusOr<std::vector<v1::GenerateResponse>> TestServer::GenerateStream(
    const v1::GenerateRequest& request) {
  StreamingCall stream(*this, request);
  return ReadAllMessages(*stream.reader);
}

void TestServer::SeedOutputLengthEstimate() {
  EXPECT_OK(Generate(ParseTextRequest("prompt_token_ids: 0 max_tokens: 1 n: 40")));
}

void TestServer::SetScriptedTokens(const std::vector<TokenId>& token_ids) {
  // A request of one token completes after any step that an earlier request left in flight.
  EXPECT_OK(Generate(ParseTextRequest("prompt_token_ids: 0 max_tokens: 1")));
  runner_->SetScriptedTokens(token_ids);
}

void TestServer::BlockSteps() { runner_->SetAllowedSteps(0); }

void TestServer::UnblockSteps() { runner_->SetAllowedSteps(ThrottledRunner::kUnlimitedSteps); }

void TestServer::StepUntil(const std::function<bool(const IterationStats&)>& predicate) {
  while (!predicate(GetLatestStats())) {
    runner_->SetAllowedSteps(1);
    grpc::ClientContext context;
    v1::GetModelInfoResponse info;
    ASSERT_TRUE(stub_->GetModelInfo(&context, {}, &info).ok());
  }
}

}  // namespace caravan
