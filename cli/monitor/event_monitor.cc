#include "cli/monitor/event_monitor.h"

#include <iostream>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "cli/client/connection.h"
#include "cli/support/output.h"
#include "cli/support/time_util.h"

namespace caravan {
namespace {

// Avoids a busy loop against a server that is shutting down, which fails each RPC immediately.
constexpr absl::Duration kResubscribeDelay = absl::Milliseconds(100);

std::string FormatBlockHash(uint64_t hash) { return absl::StrFormat("%016x", hash); }

std::string FormatBlockRange(int num_blocks, uint64_t first_hash, uint64_t last_hash) {
  if (num_blocks == 1) return absl::StrCat("1 block ", FormatBlockHash(first_hash));
  return absl::StrCat(num_blocks, " blocks ", FormatBlockHash(first_hash), "..",
                      FormatBlockHash(last_hash));
}

std::string FormatStoredEvent(const v1::KvBlocksStored& stored) {
  const auto& blocks = stored.blocks();
  if (blocks.empty()) return "no blocks";
  return absl::StrCat(
      FormatBlockRange(blocks.size(), blocks.begin()->block_hash(), blocks.rbegin()->block_hash()),
      stored.has_parent_hash() ? " after " + FormatBlockHash(stored.parent_hash())
                               : " at the root");
}

std::string FormatRemovedEvent(const v1::KvBlocksRemoved& removed) {
  const auto& hashes = removed.block_hashes();
  if (hashes.empty()) return "no blocks";
  return FormatBlockRange(hashes.size(), *hashes.begin(), *hashes.rbegin());
}

std::string FormatUpdatedEvent(const v1::KvBlockUpdated& updated) {
  const auto format_change = [](absl::string_view name, const v1::KvBlockUpdated::Change& change) {
    return absl::StrFormat(", %s %d -> %d", name, change.old_value(), change.new_value());
  };
  return absl::StrCat(
      "block ", FormatBlockHash(updated.block_hash()),
      updated.has_cache_level() ? format_change("level", updated.cache_level()) : "",
      updated.has_priority() ? format_change("priority", updated.priority()) : "");
}

std::string FormatKvEvent(const v1::KvEvent& event) {
  switch (event.change_case()) {
    case v1::KvEvent::kCreated:
      return absl::StrFormat("created  %s blocks of %d tokens",
                             absl::StrJoin(event.created().num_blocks_per_cache_level(), " + "),
                             event.created().tokens_per_block());
    case v1::KvEvent::kStored:
      return "stored   " + FormatStoredEvent(event.stored());
    case v1::KvEvent::kRemoved:
      return "removed  " + FormatRemovedEvent(event.removed());
    case v1::KvEvent::kUpdated:
      return "updated  " + FormatUpdatedEvent(event.updated());
    case v1::KvEvent::kCleared:
      return "cleared";
    case v1::KvEvent::CHANGE_NOT_SET:
      break;
  }
  return "unknown event type";
}

// Prints the batches after sequence number `cursor`, and advances `cursor`, until the stream ends.
// Never returns OK.
absl::Status StreamKvEvents(const ClientConnection& connection, bool json, uint64_t& cursor) {
  v1::SubscribeKvEventsRequest request;
  request.set_after_sequence_number(cursor);
  grpc::ClientContext context;
  context.set_wait_for_ready(true);
  const auto stream = connection.control_stub().SubscribeKvEvents(&context, request);
  for (v1::KvEventBatch batch; stream->Read(&batch); cursor = batch.sequence_number()) {
    RETURN_IF_ERROR(json ? PrintJsonLine(batch) : PrintText(FormatKvEvents(batch)));
  }
  return connection.ConvertSubscriptionStatus(stream->Finish());
}

}  // namespace

std::string FormatKvEvents(const v1::KvEventBatch& batch) {
  const std::string timestamp =
      absl::FormatTime("%H:%M:%E3S", ToAbslTime(batch.time()), absl::LocalTimeZone());
  std::string text;
  for (const v1::KvEvent& event : batch.events()) {
    absl::StrAppendFormat(&text, "%s %5d  %s\n", timestamp, event.event_id(), FormatKvEvent(event));
  }
  return text;
}

absl::Status RunEventMonitor(const EventMonitorOptions& options) {
  const ClientConnection connection(options.address, options.credentials);
  RETURN_IF_ERROR(connection.GetServerState(/*omit_requests=*/true).status());
  for (uint64_t cursor = 0;; absl::SleepFor(kResubscribeDelay)) {
    absl::Status status = StreamKvEvents(connection, options.json, cursor);
    // RESOURCE_EXHAUSTED is the server's stall timeout, as when a pager blocks standard output.
    if (absl::IsUnavailable(status) || absl::IsResourceExhausted(status)) {
      std::cerr << status.message() << "; waiting to resubscribe\n";
    } else if (absl::IsOutOfRange(status) || absl::IsDataLoss(status)) {
      std::cerr << (absl::IsDataLoss(status)
                        ? "subscriber lag exceeded --event-buffer-size"
                        : "the server has restarted, or no longer buffers the events")
                << " after cursor " << cursor << "; resyncing from a snapshot\n";
      cursor = 0;
    } else {
      return status;
    }
  }
}

}  // namespace caravan
