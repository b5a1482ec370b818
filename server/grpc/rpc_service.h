#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "base/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/impl/service_type.h"
#include "server/access/admission_controller.h"
#include "server/transport/responder.h"

namespace caravan {

class RpcLoop;
class RpcService;

using MessageResponder = Responder<std::unique_ptr<google::protobuf::Message>>;

// A unary or server-streaming method, independent of its message types.
struct RpcMethod {
  using Handler = std::function<absl::StatusOr<std::unique_ptr<MessageResponder>>(
      const google::protobuf::Message& request, CallContext& call)>;

  RpcService& service;
  int index;         // Among the service's methods.
  std::string path;  // "/SERVICE/METHOD"
  CallKind kind;
  const google::protobuf::Message& request_prototype;
  Handler create_responder;
};

// The base of each gRPC service. It registers every method as a bidirectional stream of bytes,
// which is equivalent on the wire. gRPC then reports a call as soon as its headers arrive, so the
// call is authenticated and charged before its message is read or parsed.
class RpcService : public grpc::Service {
 public:
  const std::string& name() const { return name_; }

  // Call after the gRPC server has started.
  void AcceptCalls(RpcLoop& loop);

  // Valid after AcceptCalls.
  RpcLoop& loop() const { return *loop_; }

  using grpc::Service::RequestAsyncBidiStreaming;

 protected:
  // `name` is the service's full name in its .proto file.
  explicit RpcService(std::string name) : name_(std::move(name)) {}

  // Call AddResponderMethod and AddQueryMethod from the constructor. `handler` is a member function
  // of the derived class.
  template <typename Service, typename Request, typename Response>
  void AddResponderMethod(absl::string_view method_name, CallKind kind,
                          StatusOrResponder<Response> (Service::*handler)(const Request&,
                                                                          CallContext&)) {
    AddTypedMethod<Request, Response>(method_name, kind,
                                      std::bind_front(handler, static_cast<Service*>(this)));
  }

  // Adds a unary method whose `handler` responds synchronously.
  template <typename Service, typename Request, typename Response>
  void AddQueryMethod(absl::string_view method_name,
                      absl::Status (Service::*handler)(const Request&, CallContext&, Response&),
                      CallKind kind = CallKind::kQuery) {
    AddTypedMethod<Request, Response>(
        method_name, kind,
        [this, handler](const Request& request, CallContext& call) -> StatusOrResponder<Response> {
          Response response;
          RETURN_IF_ERROR((static_cast<Service*>(this)->*handler)(request, call, response));
          return std::make_unique<ImmediateResponder<Response>>(std::move(response));
        });
  }

 private:
  template <typename Response>
  class TypeErasedResponder final : public MessageResponder {
   public:
    explicit TypeErasedResponder(std::unique_ptr<Responder<Response>> responder)
        : responder_(std::move(responder)) {}

    PollResult Poll() override {
      auto [message, final_status] = responder_->Poll();
      if (!message) return {.final_status = std::move(final_status)};
      return {std::make_unique<Response>(*std::move(message)), std::move(final_status)};
    }

   private:
    const std::unique_ptr<Responder<Response>> responder_;
  };

  template <typename Request, typename Response, typename ResponderFactory>
  void AddTypedMethod(absl::string_view method_name, CallKind kind, ResponderFactory factory) {
    RegisterMethod(
        method_name, kind, Request::default_instance(),
        [factory](const google::protobuf::Message& request,
                  CallContext& call) -> absl::StatusOr<std::unique_ptr<MessageResponder>> {
          ASSIGN_OR_RETURN(std::unique_ptr<Responder<Response>> responder,
                           factory(static_cast<const Request&>(request), call));
          return std::make_unique<TypeErasedResponder<Response>>(std::move(responder));
        });
  }

  void RegisterMethod(absl::string_view method_name, CallKind kind,
                      const google::protobuf::Message& request_prototype,
                      RpcMethod::Handler create_responder);

  const std::string name_;
  std::deque<RpcMethod> rpc_methods_;  // gRPC and the calls keep pointers into the elements.
  RpcLoop* loop_ = nullptr;
};

}  // namespace caravan
