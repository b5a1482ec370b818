#pragma once

// Translates the engine's state to the messages of control.proto.

#include <span>

#include "caravan/v1/control.pb.h"
#include "kvcache/events/event_log.h"
#include "scheduler/stats.h"
#include "server/engine/loaded_model.h"
#include "server/metrics/memory_usage.h"

namespace caravan {

google::protobuf::Timestamp ToProtoTimestamp(absl::Time time);

v1::KvEventBatch BuildKvEventBatchMessage(const EventLog::SequencedBatch& sequenced_batch);

v1::IterationStats BuildStatsMessage(const IterationStats& stats, const MemoryUsage& memory,
                                     const LoadedModel& model);

v1::ServerSettings BuildSettingsMessage(const LoadedModel& model);

// `sequences` has all the sequences of one request.
v1::RequestState BuildRequestStateMessage(std::span<const SequenceState> sequences,
                                          const LoadedModel& model);

}  // namespace caravan
