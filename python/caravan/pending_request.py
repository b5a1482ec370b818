"""The handle of a request that is running."""

import time
from collections.abc import Generator
from typing import Any, Self

from caravan._event_loop import Stream
from caravan.outputs import RequestOutput, copy_output, create_empty_output, merge_response
from caravan.v1 import inference_pb2


class PendingRequest:
    """A future for the final `RequestOutput`, and a blocking or asyncio iterator over updates.

    The request is cancelled by `abort`, by KeyboardInterrupt or task cancellation during a wait,
    and when this object is garbage-collected.
    """

    def __init__(
        self,
        request: inference_pb2.GenerateRequest,
        responses: Stream[inference_pb2.GenerateResponse],
    ) -> None:
        self._request = request
        self._responses = responses
        self._output: RequestOutput | None = None
        self._is_output_shared = False  # The caller has `_output`, so a merge needs a copy.

    @property
    def finished(self) -> bool:
        """Whether `result` would return or raise without waiting."""
        return self._responses.is_done()

    def abort(self) -> None:
        """Cancels the request. Unfinished outputs get the `finish_reason` "cancelled"."""
        self._responses.close()

    def aborted(self) -> bool:
        return self._responses.is_cancelled()

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Waits for the request. After a TimeoutError it is still running."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while response := self._responses.read(deadline and deadline - time.monotonic()):
            merge_response(response, self._get_writable_output())
        return self._finish_output()

    async def aresult(self) -> RequestOutput:
        async for response in self._responses:
            merge_response(response, self._get_writable_output())
        return self._finish_output()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self.aresult().__await__()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> RequestOutput:
        if (output := self._create_update(self._responses.read())) is None:
            raise StopIteration
        return output

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        if (output := self._create_update(await self._responses.read_async())) is None:
            raise StopAsyncIteration
        return output

    def _get_writable_output(self) -> RequestOutput:
        if self._output is None:
            self._output = create_empty_output(self._request)
        elif self._is_output_shared:
            self._output = copy_output(self._output)
        self._is_output_shared = False
        return self._output

    def _create_update(
        self, response: inference_pb2.GenerateResponse | None
    ) -> RequestOutput | None:
        """Returns None after the update that is `finished`."""
        if self._output is not None and self._output.finished:
            return None
        if response is None:
            return self._finish_output()
        output = self._get_writable_output()
        merge_response(response, output)
        self._is_output_shared = True
        return output

    def _finish_output(self) -> RequestOutput:
        if self._output is not None and self._output.finished:
            return self._output
        result = self._get_writable_output()
        for output in result.outputs:
            output.finish_reason = output.finish_reason or "cancelled"
        result.finished = True
        return result
