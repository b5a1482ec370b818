#include "server/api/control/service.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "server/api/control/messages.h"
#include "server/api/kv_event_responder.h"
#include "server/api/proto_fields.h"

namespace caravan {
namespace {

constexpr int kMaxSequencesPerPage = 20'000;
// Below the 4 MiB that gRPC clients accept by default.
constexpr int64_t kMaxPageBytes = 3 << 20;

// A SequenceState and its part of the response, without the strings.
constexpr int64_t kHeapBytesPerSequenceState = 1024;

// Reading the memory usage from the kernel costs more than building the rest of a record.
constexpr absl::Duration kMemoryRefreshInterval = absl::Milliseconds(100);

// Streams the engine's StatsHistory. It has only a cursor, and buffers no records.
class StatsResponder final : public Responder<v1::IterationStats> {
 public:
  StatsResponder(const ServiceContext& context, RpcLoop& loop, int64_t num_earlier_iterations,
                 Waker wake)
      : context_(context),
        cursor_(context.engine.stats_history().GetLatest().iteration - num_earlier_iterations - 1),
        registration_(context.stats_notifier, loop, std::move(wake)) {}

  PollResult Poll() override {
    const std::optional<IterationStats> stats =
        context_.engine.stats_history().GetNextAfter(cursor_);
    if (!stats) {
      const absl::Status status = context_.engine.GetStatus();
      return status.ok() ? PollResult{} : PollResult{.final_status = status};
    }
    if (const absl::Time now = GetMonotonicTime();
        now - memory_measurement_time_ > kMemoryRefreshInterval) {
      memory_usage_ = MeasureMemoryUsage(*context_.model.sharded_model);
      memory_measurement_time_ = now;
    }
    v1::IterationStats message = BuildStatsMessage(*stats, memory_usage_, context_.model);
    if (std::exchange(has_sent_message_, true)) {
      message.set_skipped_iterations(stats->iteration - cursor_ - 1);
    }
    cursor_ = stats->iteration;
    return {.message = std::move(message)};
  }

 private:
  const ServiceContext context_;
  int64_t cursor_;  // The next message's iteration is greater than cursor_.
  bool has_sent_message_ = false;
  MemoryUsage memory_usage_;
  absl::Time memory_measurement_time_ = absl::InfinitePast();
  const CallNotifier::Registration registration_;
};

// `states` is sorted by request_id.
void FillRequestPage(const std::vector<SequenceState>& states, const LoadedModel& model,
                     v1::GetServerStateResponse& response) {
  int64_t page_bytes = 0;
  for (auto state = states.begin(); state != states.end();) {
    if (state - states.begin() >= kMaxSequencesPerPage || page_bytes >= kMaxPageBytes) {
      return response.set_next_request_id(state->request_id);
    }
    const auto sequences =
        std::ranges::equal_range(states, state->request_id, {}, &SequenceState::request_id);
    v1::RequestState& message = *response.add_requests();
    message = BuildRequestStateMessage(sequences, model);
    page_bytes += message.ByteSizeLong();
    state = sequences.end();
  }
}

int64_t EstimatePageHeapBytes(const std::vector<SequenceState>& states) {
  int64_t num_bytes = 0;
  for (const SequenceState& state : states) {
    num_bytes +=
        kHeapBytesPerSequenceState + 2 * (state.external_request_id.size() + state.tenant.size());
  }
  return num_bytes;
}

}  // namespace

ControlService::ControlService(const ServiceContext& context)
    : RpcService("caravan.v1.Control"), context_(context) {
  AddResponderMethod("SubscribeKvEvents", CallKind::kSubscription,
                     &ControlService::HandleSubscribeKvEvents);
  AddResponderMethod("StreamIterationStats", CallKind::kSubscription,
                     &ControlService::HandleStreamIterationStats);
  AddQueryMethod("GetServerState", &ControlService::HandleGetServerState);
  AddQueryMethod("ClearKvCache", &ControlService::HandleClearKvCache);
  AddResponderMethod("ReadKvBlocks", CallKind::kQuery, &ControlService::HandleReadKvBlocks);
  AddResponderMethod("LoadAdapter", CallKind::kQuery, &ControlService::HandleLoadAdapter);
  AddResponderMethod("UnloadAdapter", CallKind::kQuery, &ControlService::HandleUnloadAdapter);
  AddQueryMethod("ListAdapters", &ControlService::HandleListAdapters);
  if (context.model.adapters->max_bytes() > 0) adapter_loaders_.emplace();
}

StatusOrResponder<v1::KvEventBatch> ControlService::HandleSubscribeKvEvents(
    const v1::SubscribeKvEventsRequest& request, CallContext& call) {
  return KvEventResponder<v1::KvEventBatch>::Subscribe(
      context_, loop(), request.after_sequence_number(), /*tenant=*/std::nullopt,
      BuildKvEventBatchMessage, call.wake);
}

StatusOrResponder<v1::IterationStats> ControlService::HandleStreamIterationStats(
    const v1::StreamIterationStatsRequest& request, CallContext& call) {
  return std::make_unique<StatsResponder>(context_, loop(), request.earlier_iterations(),
                                          call.wake);
}

absl::Status ControlService::HandleGetServerState(const v1::GetServerStateRequest& request,
                                                  CallContext& call,
                                                  v1::GetServerStateResponse& response) {
  const LoadedModel& model = context_.model;
  if (!request.omit_requests()) {
    // The query includes the first request of the next page.
    ASSIGN_OR_RETURN(const std::vector<SequenceState> states,
                     context_.engine.GetSequenceStates(
                         {.first_request_id = request.first_request_id(),
                          .max_sequences = kMaxSequencesPerPage + kMaxSequencesPerRequest,
                          .tenant = GET_OPTIONAL_FIELD(request, tenant)}));
    RETURN_IF_ERROR(
        call.working_memory.AddBytes(EstimatePageHeapBytes(states), ChargePriority::kBuffer));
    FillRequestPage(states, model, response);
  }
  *response.mutable_settings() = BuildSettingsMessage(model);
  *response.mutable_stats() = BuildStatsMessage(context_.engine.stats_history().GetLatest(),
                                                MeasureMemoryUsage(*model.sharded_model), model);
  *response.mutable_time() = ToProtoTimestamp(absl::Now());
  return absl::OkStatus();
}

absl::Status ControlService::HandleClearKvCache(const v1::ClearKvCacheRequest& request,
                                                CallContext& /*call*/,
                                                v1::ClearKvCacheResponse& response) {
  std::optional<absl::string_view> tenant;
  if (request.has_tenant()) tenant = request.tenant();
  ASSIGN_OR_RETURN(const int num_evicted_blocks, context_.engine.ClearCache(tenant));
  response.set_dropped_blocks(num_evicted_blocks);
  return absl::OkStatus();
}

}  // namespace caravan
