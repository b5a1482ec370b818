#include "server/grpc/rpc_service.h"

#include "grpcpp/impl/rpc_service_method.h"
#include "server/grpc/rpc_call.h"

namespace caravan {

void RpcService::AcceptCalls(RpcLoop& loop) {
  loop_ = &loop;
  for (const RpcMethod& method : rpc_methods_) RpcCall::AcceptNextCall(method);
}

void RpcService::RegisterMethod(absl::string_view method_name, CallKind kind,
                                const google::protobuf::Message& request_prototype,
                                RpcMethod::Handler create_responder) {
  const RpcMethod& method = rpc_methods_.emplace_back(
      *this, std::ssize(rpc_methods_), absl::StrCat("/", name_, "/", method_name), kind,
      request_prototype, std::move(create_responder));
  // As in the generated services.
  AddMethod(new grpc::internal::RpcServiceMethod(
      method.path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, /*handler=*/nullptr));
  MarkMethodRaw(method.index);
}

}  // namespace caravan
