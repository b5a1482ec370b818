"""Polls KV events and iteration stats, in TensorRT-LLM's formats. It runs on the loop thread.

The server buffers both, so the client keeps only cursors, and is idle between polls.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, TypeAlias, TypeVar

import grpc

from caravan._connection import Connection
from caravan.errors import CaravanError
from caravan.v1 import control_pb2

Record: TypeAlias = dict[str, Any]

T = TypeVar("T")

# A poll that has a message returns once no further one arrives for this long.
_IDLE_TIMEOUT_SECONDS = 0.25

_ALL_ITERATIONS = (1 << 32) - 1
_INVALID_CURSOR_CODES = (grpc.StatusCode.OUT_OF_RANGE, grpc.StatusCode.DATA_LOSS)


async def subscribe_kv_events(
    connection: Connection, cursor: int
) -> AsyncGenerator[control_pb2.KvEventBatch, None]:
    """Restarts with a snapshot if the server has dropped the events after `cursor`."""
    while True:
        request = control_pb2.SubscribeKvEventsRequest(after_sequence_number=cursor)
        call = connection.stream_method("SubscribeKvEvents", request, is_subscription=True)
        try:
            async with contextlib.aclosing(call):
                async for batch in call:
                    yield batch
            return
        except CaravanError as error:
            if error.code not in _INVALID_CURSOR_CODES:
                raise
            cursor = 0


def subscribe_stats(
    connection: Connection, earlier_iterations: int
) -> AsyncGenerator[control_pb2.IterationStats, None]:
    request = control_pb2.StreamIterationStatsRequest(earlier_iterations=earlier_iterations)
    return connection.stream_method("StreamIterationStats", request, is_subscription=True)


class Monitor:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._event_lock = asyncio.Lock()
        self._event_cursor = 0
        self._unread_events: list[Record] = []
        self._stats_lock = asyncio.Lock()
        self._last_iteration = 0

    async def start_recording_events(self) -> None:
        """Reads the snapshot of an empty cache, so that the first poll has every event."""
        async with contextlib.aclosing(subscribe_kv_events(self._connection, 0)) as batches:
            batch = await anext(batches)
        self._event_cursor = batch.sequence_number
        self._unread_events = [
            convert_kv_event(event) for event in batch.events if not event.HasField("cleared")
        ]

    async def poll_kv_events(self, timeout: float | None) -> list[Record]:
        async with self._event_lock:
            source = subscribe_kv_events(self._connection, self._event_cursor)
            batches = await _collect_messages(source, timeout)
            if batches:
                self._event_cursor = batches[-1].sequence_number
            events, self._unread_events = self._unread_events, []
        return events + [convert_kv_event(event) for batch in batches for event in batch.events]

    async def poll_stats(self, timeout: float | None) -> list[Record]:
        async with self._stats_lock:
            records = await _collect_messages(self._read_new_stats(), timeout)
            if records:
                self._last_iteration = records[-1].iteration
        return [convert_stats(record) for record in records]

    async def _read_new_stats(self) -> AsyncGenerator[control_pb2.IterationStats, None]:
        request = control_pb2.GetServerStateRequest(omit_requests=True)
        latest = (await self._connection.call_method("GetServerState", request)).stats.iteration
        if latest < self._last_iteration:  # The server has restarted.
            self._last_iteration = 0
        async with contextlib.aclosing(subscribe_stats(self._connection, _ALL_ITERATIONS)) as call:
            async for record in call:
                if record.iteration > self._last_iteration:
                    yield record


async def _collect_messages(source: AsyncGenerator[T, None], timeout: float | None) -> list[T]:
    loop = asyncio.get_running_loop()
    deadline = float("inf") if timeout is None else loop.time() + timeout
    messages = []
    timer = asyncio.timeout(timeout)
    try:
        async with contextlib.aclosing(source), timer:
            async for message in source:
                messages.append(message)
                timer.reschedule(min(deadline, loop.time() + _IDLE_TIMEOUT_SECONDS))
    except TimeoutError:
        if not timer.expired():
            raise
    return messages


def convert_kv_event(event: control_pb2.KvEvent) -> Record:
    event_type = event.WhichOneof("change")
    data: Record = {"type": event_type}
    if event_type == "created":
        data["num_blocks_per_cache_level"] = list(event.created.num_blocks_per_cache_level)
        data["tokens_per_block"] = event.created.tokens_per_block
    elif event_type == "stored":
        stored = event.stored
        data["parent_hash"] = stored.parent_hash if stored.HasField("parent_hash") else None
        data["blocks"] = [_convert_block(block) for block in stored.blocks]
        if stored.adapter_name:
            data["adapter"] = stored.adapter_name
    elif event_type == "removed":
        data["block_hashes"] = list(event.removed.block_hashes)
    elif event_type == "updated":
        updated = event.updated
        data["block_hash"] = updated.block_hash
        for name in ("cache_level", "priority"):
            change = getattr(updated, name)
            values = {"old_value": change.old_value, "new_value": change.new_value}
            data[name] = {"type": "event_diff", **values} if updated.HasField(name) else None
    return {"event_id": event.event_id, "data": data}


def _convert_block(block: control_pb2.KvBlock) -> Record:
    return {
        "type": "stored_block",
        "block_hash": block.block_hash,
        "tokens": [
            {"type": "unique_token", "token_id": token_id, "token_extra_id": 0}
            for token_id in block.token_ids
        ],
        "cache_level": block.cache_level,
        "priority": block.priority,
    }


def convert_stats(stats: control_pb2.IterationStats) -> Record:
    cache = stats.kv_cache
    return {
        "iter": stats.iteration,
        "timestamp": stats.time.ToDatetime().strftime("%m-%d-%Y %H:%M:%S.%f"),
        "iterLatencyMS": 1000 * stats.latency_seconds,
        "numNewActiveRequests": stats.new_requests,
        "numActiveRequests": stats.running_sequences,
        "numQueuedRequests": stats.waiting_sequences,
        "numCompletedRequests": stats.completed_requests,
        "maxNumActiveRequests": stats.max_batch_size,
        "cpuMemUsage": stats.memory.cpu_bytes,
        "gpuMemUsage": stats.memory.gpu_bytes,
        "pinnedMemUsage": stats.memory.pinned_bytes,
        "kvCacheStats": {
            "maxNumBlocks": cache.device.max_blocks,
            "freeNumBlocks": cache.device.free_blocks,
            "usedNumBlocks": cache.device.used_blocks,
            "tokensPerBlock": cache.tokens_per_block,
            "allocTotalBlocks": cache.allocated_blocks,
            "allocNewBlocks": cache.new_blocks,
            "reusedBlocks": cache.reused_blocks,
            "missedBlocks": cache.missed_blocks,
            "cacheHitRate": cache.hit_rate,
        },
        "inflightBatchingStats": {
            "numScheduledRequests": stats.scheduled_sequences,
            "numContextRequests": stats.context_sequences,
            "numGenRequests": stats.generating_sequences,
            "numPausedRequests": stats.paused_sequences,
            "numCtxTokens": stats.context_tokens,
        },
    }
