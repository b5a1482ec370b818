#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "base/status.h"
#include "server/api/service_context.h"
#include "server/transport/responder.h"

namespace caravan {

// Streams a subscription to the KV events. `convert` translates each batch to the API's message.
template <typename Response>
class KvEventResponder final : public Responder<Response> {
 public:
  using Converter = Response (*)(const EventLog::SequencedBatch&);

  // If `tenant` is set, the events cover only its blocks.
  static StatusOrResponder<Response> Subscribe(const ServiceContext& context, RpcLoop& loop,
                                               uint64_t after_sequence_number,
                                               std::optional<absl::string_view> tenant,
                                               Converter convert, Waker wake) {
    ASSIGN_OR_RETURN(EventLog::Subscription subscription,
                     context.engine.event_log().Subscribe(after_sequence_number, tenant));
    return std::make_unique<KvEventResponder>(context, loop, std::move(subscription), convert,
                                              std::move(wake));
  }

  KvEventResponder(const ServiceContext& context, RpcLoop& loop,
                   EventLog::Subscription subscription, Converter convert, Waker wake)
      : engine_(context.engine),
        subscription_(std::move(subscription)),
        convert_(convert),
        registration_(context.kv_event_notifier, loop, std::move(wake)) {}

  typename Responder<Response>::PollResult Poll() override {
    const auto batch = subscription_.ReadNextBatch();
    if (!batch.ok()) return {.final_status = batch.status()};
    if (batch->has_value()) return {.message = convert_(**batch)};
    if (absl::Status status = engine_.GetStatus(); !status.ok()) return {.final_status = status};
    return {};
  }

 private:
  const Engine& engine_;
  EventLog::Subscription subscription_;
  const Converter convert_;
  const CallNotifier::Registration registration_;
};

}  // namespace caravan
