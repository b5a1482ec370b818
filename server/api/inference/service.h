#pragma once

#include "caravan/v1/inference.pb.h"
#include "server/api/service_context.h"
#include "server/grpc/rpc_service.h"

namespace caravan {

// caravan.v1.Inference.
class InferenceService final : public RpcService {
 public:
  explicit InferenceService(const ServiceContext& context);

 private:
  StatusOrResponder<v1::GenerateResponse> HandleGenerate(const v1::GenerateRequest& request,
                                                         CallContext& call);
  StatusOrResponder<v1::GenerateResponse> HandleGenerateStream(const v1::GenerateRequest& request,
                                                               CallContext& call);
  absl::Status HandleTokenize(const v1::TokenizeRequest& request, CallContext& call,
                              v1::TokenizeResponse& response);
  absl::Status HandleDetokenize(const v1::DetokenizeRequest& request, CallContext& call,
                                v1::DetokenizeResponse& response);
  absl::Status HandleGetModelInfo(const v1::GetModelInfoRequest& request, CallContext& call,
                                  v1::GetModelInfoResponse& response);

  const LoadedModel& model_;
  Engine& engine_;
};

}  // namespace caravan
