"""A gRPC channel to one port. Except for its constructor, it is used only on the loop thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import Message

from caravan.errors import CaravanError, create_status_error

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # http_proxy is often set for model downloads, and gRPC would apply it to these calls.
    ("grpc.enable_http_proxy", 0),
    # The default reconnect backoff grows to two minutes while a server restarts.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
)


class Connection:
    def __init__(
        self,
        address: str | None,
        stub_class: Callable[[grpc.aio.Channel], Any],
        api_key: str | None,
        credentials: grpc.ChannelCredentials | None,
        timeout: float | None,
    ) -> None:
        self._address = address
        self._stub_class = stub_class
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else None
        self._credentials = credentials
        self._timeout = timeout
        self._channel: grpc.aio.Channel | None = None
        self._stub: Any = None
        self._is_closed = False
        # Returns why the server has exited, if that is known.
        self.get_exit_reason: Callable[[], str | None] = lambda: None

    async def call_method(self, method_name: str, request: Message) -> Any:
        with self._convert_errors():
            return await self._start_call(method_name, request, self._timeout)

    async def stream_method(
        self, method_name: str, request: Message, is_subscription: bool = False
    ) -> AsyncGenerator[Any, None]:
        """A subscription has no deadline."""
        with self._convert_errors():
            timeout = None if is_subscription else self._timeout
            call = self._start_call(method_name, request, timeout)
            try:
                while (response := await call.read()) is not grpc.aio.EOF:
                    yield response
            finally:
                call.cancel()

    async def close(self) -> None:
        self._is_closed = True
        if self._channel is not None:
            await self._channel.close(None)

    def _start_call(self, method_name: str, request: Message, timeout: float | None) -> Any:
        self._check_is_open()
        if self._address is None:
            raise CaravanError(f"{method_name} needs the `control_address` argument of Client")
        if self._channel is None:
            self._channel = (
                grpc.aio.insecure_channel(self._address, _CHANNEL_OPTIONS)
                if self._credentials is None
                else grpc.aio.secure_channel(self._address, self._credentials, _CHANNEL_OPTIONS)
            )
            self._stub = self._stub_class(self._channel)
        return getattr(self._stub, method_name)(request, timeout=timeout, metadata=self._metadata)

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise CaravanError("the client has been shut down") from None

    @contextlib.contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            self._check_is_open()  # Closing a channel cancels its calls.
            raise
        except grpc.aio.AioRpcError as error:
            self._check_is_open()
            code, message = error.code(), error.details() or error.code().name
            if code == grpc.StatusCode.UNAVAILABLE:
                message = self.get_exit_reason() or f"{self._address} is unavailable: {message}"
            elif code == grpc.StatusCode.UNIMPLEMENTED:
                message = f"{self._address} is another kind of port, or an older server: {message}"
            raise create_status_error(code, message) from None
