#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "caravan/v1/inference.grpc.pb.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "tests/cli/request_recorder.h"
#include "tests/cli/text_proto.h"

namespace caravan {

// An Inference service on a loopback port. The test supplies the GenerateStream handler.
class MockGrpcServer : public v1::Inference::Service, public RequestRecorder<v1::GenerateRequest> {
 public:
  static constexpr int kVocabSize = 3000;
  static constexpr int kMaxSeqLen = 100;

  struct StreamCall {
    const v1::GenerateRequest& request;
    grpc::ServerWriter<v1::GenerateResponse>& writer;
  };
  using StreamHandler = std::function<grpc::Status(const StreamCall&)>;

  // Sends max_tokens responses of one token each, and reports 5 cached prompt tokens.
  static grpc::Status SendAllTokens(const StreamCall& call) {
    v1::GenerateResponse response;
    response.add_outputs()->add_token_ids(7);
    response.mutable_usage()->set_cached_tokens(5);
    for (int i = 0; i < call.request.max_tokens(); ++i) call.writer.Write(response);
    return grpc::Status::OK;
  }

  // Returns a handler that sends `responses`, given in text format, and returns `final_status`.
  static StreamHandler MakeFixedHandler(std::vector<std::string> responses,
                                        grpc::Status final_status = {}) {
    return [responses = std::move(responses),
            final_status = std::move(final_status)](const StreamCall& call) {
      for (const std::string& text : responses) {
        call.writer.Write(ParseTextProto<v1::GenerateResponse>(text));
      }
      return final_status;
    };
  }

  explicit MockGrpcServer(StreamHandler handler = SendAllTokens) : handler_(std::move(handler)) {
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_)
                  .RegisterService(this)
                  .BuildAndStart();
  }

  std::string address() const { return absl::StrCat("127.0.0.1:", port_); }

  grpc::Status GenerateStream(grpc::ServerContext* /*context*/, const v1::GenerateRequest* request,
                              grpc::ServerWriter<v1::GenerateResponse>* writer) override {
    RecordRequest(*request);
    return handler_({*request, *writer});
  }

  // Echoes the prompt, or the last message, as the output text.
  grpc::Status Generate(grpc::ServerContext* /*context*/, const v1::GenerateRequest* request,
                        v1::GenerateResponse* response) override {
    RecordRequest(*request);
    response->add_outputs()->set_text(
        request->messages().empty() ? request->prompt() : request->messages().rbegin()->content());
    response->mutable_usage()->set_prompt_tokens(100);
    response->mutable_usage()->set_cached_tokens(80);
    return grpc::Status::OK;
  }

  grpc::Status GetModelInfo(grpc::ServerContext* /*context*/,
                            const v1::GetModelInfoRequest* /*request*/,
                            v1::GetModelInfoResponse* response) override {
    response->set_vocab_size(kVocabSize);
    response->set_max_seq_len(kMaxSeqLen);
    return grpc::Status::OK;
  }

 private:
  const StreamHandler handler_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace caravan
