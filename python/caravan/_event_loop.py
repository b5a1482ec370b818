"""The thread that runs every gRPC call, and the bridges to it from other threads and loops.

With one loop, blocking and asyncio calls share an implementation, and a client is not tied to the
event loop of its caller.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, Generic, Self, TypeVar

from caravan.errors import CaravanError

T = TypeVar("T")


class _LoopThread(threading.Thread):
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.pid = os.getpid()
        super().__init__(target=self.loop.run_forever, name="caravan-grpc", daemon=True)


_thread: _LoopThread | None = None
_thread_lock = threading.Lock()


def is_forked_child() -> bool:
    return _thread is not None and _thread.pid != os.getpid()


def is_loop_thread() -> bool:
    return threading.current_thread() is _thread


def get_loop() -> asyncio.AbstractEventLoop:
    global _thread
    if is_forked_child():
        raise CaravanError(
            "this process was forked after its parent had used caravan, which gRPC does not "
            'support; use the "spawn" start method of multiprocessing'
        )
    if _thread is None:
        with _thread_lock:
            if _thread is None:
                _thread = _LoopThread()
                _thread.start()
    return _thread.loop


def submit_coroutine(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    try:
        return asyncio.run_coroutine_threadsafe(coroutine, get_loop())
    except CaravanError:
        coroutine.close()
        raise


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Blocks until `coroutine` returns. KeyboardInterrupt cancels it."""
    future = submit_coroutine(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


async def await_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(submit_coroutine(coroutine))


class _Buffer(Generic[T]):
    """The state of a `Stream`. Its producer does not reference the `Stream`, which can be freed."""

    def __init__(self, source: AsyncGenerator[T, None], capacity: int | None) -> None:
        self.items: collections.deque[T] = collections.deque()
        self._has_update = asyncio.Event()
        self._has_space = asyncio.Event()
        self.producer = submit_coroutine(self._fill(source, capacity))
        loop, has_update = get_loop(), self._has_update
        self.producer.add_done_callback(lambda _: loop.call_soon_threadsafe(has_update.set))

    def is_ready(self) -> bool:
        return bool(self.items) or self.producer.done()

    async def wait_until_ready(self, timeout: float | None) -> None:
        async with asyncio.timeout(timeout):
            while not self.is_ready():
                self._has_space.set()
                self._has_update.clear()
                await self._has_update.wait()

    async def _fill(self, source: AsyncGenerator[T, None], capacity: int | None) -> None:
        async with contextlib.aclosing(source):
            async for item in source:
                self.items.append(item)
                self._has_update.set()
                if capacity is not None and len(self.items) >= capacity:
                    self._has_space.clear()
                    await self._has_space.wait()


class Stream(Generic[T]):
    """The messages of an open call, for one reader, with `for` or `async for`.

    The call is cancelled by `close`, by KeyboardInterrupt or task cancellation while the reader
    waits, and when the stream is garbage-collected.
    """

    def __init__(
        self, source: AsyncGenerator[T, None], capacity: int | None = None, *, owner: object
    ) -> None:
        self._owner = owner  # The client, which would close the call if it were collected.
        self._buffer = _Buffer(source, capacity)

    def __del__(self) -> None:
        if hasattr(self, "_buffer") and not is_forked_child():
            self.close()

    def close(self) -> None:
        self._buffer.producer.cancel()

    def is_done(self) -> bool:
        """Returns whether the call has ended. Messages may still be unread."""
        return self._buffer.producer.done()

    def is_cancelled(self) -> bool:
        return self._buffer.producer.cancelled()

    def read(self, timeout: float | None = None) -> T | None:
        """Returns the next message, or None at the end. TimeoutError leaves the call open."""
        if not self._buffer.is_ready():
            try:
                run_coroutine(self._buffer.wait_until_ready(timeout))
            except KeyboardInterrupt:
                self.close()
                raise
        return self._pop_item()

    async def read_async(self) -> T | None:
        if not self._buffer.is_ready():
            try:
                await await_coroutine(self._buffer.wait_until_ready(None))
            except asyncio.CancelledError:
                self.close()
                raise
        return self._pop_item()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if (item := self.read()) is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if (item := await self.read_async()) is None:
            raise StopAsyncIteration
        return item

    def _pop_item(self) -> T | None:
        if self._buffer.items:
            return self._buffer.items.popleft()
        if not self.is_cancelled():
            self._buffer.producer.result()  # Raises the call's error.
        return None
