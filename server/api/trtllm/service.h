#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "server/api/service_context.h"
#include "server/api/trtllm/tokenizer_zip.h"
#include "server/grpc/rpc_service.h"
#include "trtllm/service.pb.h"

namespace caravan {

// TensorRT-LLM's gRPC protocol, which routers use. Each call is scoped to its tenant.
class TrtllmService final : public RpcService {
 public:
  explicit TrtllmService(const ServiceContext& context);

 private:
  class AbortableResponder;

  // Keyed by the tenant and the client's request_id, which need not be unique.
  using OpenRequestMap = std::multimap<std::pair<std::string, std::string>, RequestId>;

  StatusOrResponder<trtllm::GenerateResponse> HandleGenerate(const trtllm::GenerateRequest& request,
                                                             CallContext& call);
  StatusOrResponder<trtllm::KvEventBatch> HandleSubscribeKvEvents(
      const trtllm::SubscribeKvEventsRequest& request, CallContext& call);
  StatusOrResponder<trtllm::GetTokenizerChunk> HandleGetTokenizer(
      const trtllm::GetTokenizerRequest& request, CallContext& call);
  absl::Status HandleAbort(const trtllm::AbortRequest& request, CallContext& call,
                           trtllm::AbortResponse& response);
  absl::Status HandleHealthCheck(const trtllm::HealthCheckRequest& request, CallContext& call,
                                 trtllm::HealthCheckResponse& response);
  absl::Status HandleGetModelInfo(const trtllm::GetModelInfoRequest& request, CallContext& call,
                                  trtllm::GetModelInfoResponse& response);
  absl::Status HandleGetServerInfo(const trtllm::GetServerInfoRequest& request, CallContext& call,
                                   trtllm::GetServerInfoResponse& response);

  const ServiceContext context_;

  // Created by the first GetTokenizer call, and shared by all.
  std::once_flag tokenizer_zip_once_;
  absl::StatusOr<TokenizerZip> tokenizer_zip_;

  absl::Mutex mutex_;
  OpenRequestMap open_requests_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace caravan
