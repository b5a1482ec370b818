#pragma once

#include "kvcache/events/event_log.h"
#include "trtllm/service.pb.h"

namespace caravan {

// Omits the events that do not change which blocks are cached.
trtllm::KvEventBatch BuildTrtllmEventBatch(const EventLog::SequencedBatch& sequenced_batch);

}  // namespace caravan
