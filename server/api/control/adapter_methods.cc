// The methods of ControlService that manage adapters.

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "server/api/control/service.h"
#include "server/engine/adapter_loading.h"

namespace caravan {
namespace {

// Sends one response, which another thread provides.
template <typename Response>
class DeferredResponder final : public Responder<Response> {
 public:
  // Thread-safe, and may outlive the call.
  class Promise {
   public:
    explicit Promise(Waker wake) : wake_(std::move(wake)) {}

    void SetResult(absl::StatusOr<Response> result) {
      std::unique_lock lock(mutex_);
      result_.final_status = result.status();
      if (result.ok()) result_.message = *std::move(result);
      lock.unlock();
      wake_();
    }

    typename Responder<Response>::PollResult GetResult() {
      const std::scoped_lock lock(mutex_);
      return result_;
    }

   private:
    const Waker wake_;
    std::mutex mutex_;
    typename Responder<Response>::PollResult result_;
  };

  explicit DeferredResponder(Waker wake) : promise_(std::make_shared<Promise>(std::move(wake))) {}

  // Expires when the call ends.
  std::weak_ptr<Promise> promise() const { return promise_; }

  typename Responder<Response>::PollResult Poll() override { return promise_->GetResult(); }

 private:
  const std::shared_ptr<Promise> promise_;
};

v1::Adapter BuildAdapterMessage(const AdapterState& state) {
  v1::Adapter message;
  message.set_name(state.identity->name);
  message.set_id(state.identity->id);
  message.set_digest(state.identity->digest);
  message.set_source(state.source);
  message.set_max_rank(state.max_rank);
  message.set_memory_bytes(state.num_bytes);
  message.set_open_requests(state.num_open_requests);
  message.set_unloading(state.is_unloading);
  return message;
}

absl::StatusOr<v1::LoadAdapterResponse> RunAdapterLoad(const AdapterOption& option,
                                                       const ServiceContext& context) {
  ASSIGN_OR_RETURN(const AdapterState state, LoadAdapter(option, context.model, context.engine));
  v1::LoadAdapterResponse response;
  *response.mutable_adapter() = BuildAdapterMessage(state);
  return response;
}

}  // namespace

StatusOrResponder<v1::LoadAdapterResponse> ControlService::HandleLoadAdapter(
    const v1::LoadAdapterRequest& request, CallContext& call) {
  AdapterOption option = {request.name(), request.source()};
  // This also rejects every load if there are no adapter_loaders_.
  RETURN_IF_ERROR(CheckAdapterLoadable(option, context_.model));
  auto responder = std::make_unique<DeferredResponder<v1::LoadAdapterResponse>>(call.wake);
  adapter_loaders_->EnqueueTask(
      call.tenant, [this, option = std::move(option), weak_promise = responder->promise()] {
        if (const auto promise = weak_promise.lock()) {
          promise->SetResult(RunAdapterLoad(option, context_));
        }
      });
  return responder;
}

StatusOrResponder<v1::UnloadAdapterResponse> ControlService::HandleUnloadAdapter(
    const v1::UnloadAdapterRequest& request, CallContext& call) {
  auto responder = std::make_unique<DeferredResponder<v1::UnloadAdapterResponse>>(call.wake);
  RETURN_IF_ERROR(BeginAdapterUnload(
      request.name(), context_.model, context_.engine,
      [weak_promise = responder->promise()](const absl::Status& status) {
        const auto promise = weak_promise.lock();
        if (promise == nullptr) return;
        status.ok() ? promise->SetResult(v1::UnloadAdapterResponse()) : promise->SetResult(status);
      }));
  return responder;
}

absl::Status ControlService::HandleListAdapters(const v1::ListAdaptersRequest& /*request*/,
                                                CallContext& /*call*/,
                                                v1::ListAdaptersResponse& response) {
  const AdapterRegistry& registry = *context_.model.adapters;
  for (const AdapterState& state : registry.ListAdapters()) {
    *response.add_adapters() = BuildAdapterMessage(state);
  }
  response.set_max_memory_bytes(registry.max_bytes());
  response.set_free_memory_bytes(registry.GetFreeBytes());
  return absl::OkStatus();
}

}  // namespace caravan
