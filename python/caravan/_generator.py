"""Sends generation requests within the server's limits. It runs on the loop thread."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence

import grpc

from caravan._connection import Connection
from caravan._requests import Request
from caravan.errors import CaravanError
from caravan.outputs import RequestOutput, create_empty_output, merge_response
from caravan.params import LoRARequest
from caravan.v1 import inference_pb2

# Four batches of a GPU, so the server's queue is never empty.
_MAX_OPEN_REQUESTS = 4096

# After a rejection has lowered the limit, at most about one request in ten is rejected again.
_LIMIT_INCREMENT_PER_SUCCESS = 0.1

# For a rejected request that is the only open one. Cancelled requests may still hold the quota.
_RETRY_DELAYS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8)


class _RequestWindow:
    """A FIFO semaphore whose limit adapts to the server's quota."""

    def __init__(self) -> None:
        self.num_open_requests = 0
        self._limit = float(_MAX_OPEN_REQUESTS)
        self._waiters: collections.deque[asyncio.Future[None]] = collections.deque()

    async def __aenter__(self) -> None:
        if self.num_open_requests < int(self._limit):
            self.num_open_requests += 1
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self._release_slot()
            raise

    async def __aexit__(self, *exception_info: object) -> None:
        self._release_slot()

    def record_success(self) -> None:
        self._limit = min(self._limit + _LIMIT_INCREMENT_PER_SUCCESS, _MAX_OPEN_REQUESTS)

    def record_rejection(self) -> None:
        self._limit = max(1, min(self._limit, self.num_open_requests - 1))

    def _release_slot(self) -> None:
        self.num_open_requests -= 1
        while self._waiters and self.num_open_requests < int(self._limit):
            if not (waiter := self._waiters.popleft()).cancelled():
                self.num_open_requests += 1
                waiter.set_result(None)
        if self.num_open_requests == 0:
            self._limit = _MAX_OPEN_REQUESTS


def _is_quota_error(error: CaravanError) -> bool:
    """The status is the same for a message that is too large, for which a retry is useless."""
    return error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and "this tenant" in str(error)


class Generator:
    def __init__(
        self, connection: Connection, load_adapter: Callable[[LoRARequest], Awaitable[None]]
    ) -> None:
        self._connection = connection
        self._load_adapter = load_adapter
        self._window = _RequestWindow()

    async def stream_responses(
        self, request: Request, streaming: bool
    ) -> AsyncGenerator[inference_pb2.GenerateResponse, None]:
        """Retries the request while it exceeds a quota that other open requests will free."""
        if request.lora_request is not None:
            await self._load_adapter(request.lora_request)
        retry_delays = iter(_RETRY_DELAYS_SECONDS)
        has_response = False
        while True:
            async with self._window:
                try:
                    if streaming:
                        call = self._connection.stream_method("GenerateStream", request.message)
                        async with contextlib.aclosing(call):
                            async for response in call:
                                has_response = True
                                yield response
                    else:
                        yield await self._connection.call_method("Generate", request.message)
                    self._window.record_success()
                    return
                except CaravanError as error:
                    if has_response or not _is_quota_error(error):
                        raise
                    self._window.record_rejection()
                    if self._window.num_open_requests == 1:
                        if (delay := next(retry_delays, None)) is None:
                            raise
                        await asyncio.sleep(delay)

    async def generate_all(
        self, requests: Sequence[Request], on_completion: Callable[[], object]
    ) -> list[RequestOutput]:
        """The first error cancels the other requests."""
        results: dict[int, RequestOutput] = {}
        pending_requests = enumerate(requests)

        async def run_worker() -> None:
            for index, request in pending_requests:
                try:
                    async for response in self.stream_responses(request, streaming=False):
                        results[index] = create_empty_output(request.message)
                        merge_response(response, results[index])
                except CaravanError as error:
                    error.add_note(f"The request has index {index} of {len(requests)}.")
                    raise
                on_completion()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(len(requests), _MAX_OPEN_REQUESTS)):
                    workers.create_task(run_worker())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [results[index] for index in range(len(requests))]
