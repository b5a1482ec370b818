#pragma once

#include <optional>

#include "caravan/v1/control.pb.h"
#include "server/api/service_context.h"
#include "server/grpc/rpc_service.h"
#include "server/transport/tenant_task_pool.h"

namespace caravan {

// caravan.v1.Control, the operator's view of all tenants.
class ControlService final : public RpcService {
 public:
  explicit ControlService(const ServiceContext& context);

 private:
  StatusOrResponder<v1::KvEventBatch> HandleSubscribeKvEvents(
      const v1::SubscribeKvEventsRequest& request, CallContext& call);
  StatusOrResponder<v1::IterationStats> HandleStreamIterationStats(
      const v1::StreamIterationStatsRequest& request, CallContext& call);

  // Both handlers block until the engine's current iteration ends.
  absl::Status HandleGetServerState(const v1::GetServerStateRequest& request, CallContext& call,
                                    v1::GetServerStateResponse& response);
  absl::Status HandleClearKvCache(const v1::ClearKvCacheRequest& request, CallContext& call,
                                  v1::ClearKvCacheResponse& response);

  // In block_transfer.cc.
  StatusOrResponder<v1::KvBlockChunk> HandleReadKvBlocks(const v1::ReadKvBlocksRequest& request,
                                                         CallContext& call);

  // These three are in adapter_methods.cc.
  StatusOrResponder<v1::LoadAdapterResponse> HandleLoadAdapter(
      const v1::LoadAdapterRequest& request, CallContext& call);
  StatusOrResponder<v1::UnloadAdapterResponse> HandleUnloadAdapter(
      const v1::UnloadAdapterRequest& request, CallContext& call);
  absl::Status HandleListAdapters(const v1::ListAdaptersRequest& request, CallContext& call,
                                  v1::ListAdaptersResponse& response);

  const ServiceContext context_;
  // Downloads and reads adapters, which would block the port's other handlers. Unset if the server
  // has no memory for adapters.
  std::optional<TenantTaskPool> adapter_loaders_;
};

}  // namespace caravan
