"""The client of a running server."""

import concurrent.futures
import os
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, Self, cast, overload

import grpc
from tqdm import tqdm

from caravan import _event_loop, _monitor
from caravan._adapters import AdapterLoader
from caravan._connection import Connection
from caravan._event_loop import Stream, await_coroutine, run_coroutine
from caravan._generator import Generator
from caravan._requests import (
    Adapter,
    Conversation,
    Fields,
    Prompt,
    Request,
    build_requests,
    convert_prompt,
    is_single_prompt,
    parse_fields,
)
from caravan.outputs import RequestOutput
from caravan.params import SamplingParams
from caravan.pending_request import PendingRequest
from caravan.v1 import control_pb2, control_pb2_grpc, inference_pb2, inference_pb2_grpc

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_DEFAULT_CONTROL_ADDRESS = "127.0.0.1:50052"

# Beyond this many unread messages, a subscription falls behind on the server.
_SUBSCRIPTION_CAPACITY = 1024

_CLOSE_TIMEOUT_SECONDS = 5


class Client:
    """Calls `caravan serve`. Any thread or event loop may use it.

    An address is HOST:PORT or unix:PATH. Stats, events and adapter management need
    `control_address`, which has a default only if `address` is omitted. `api_key` defaults to the
    environment variable CARAVAN_API_KEY. `credentials` enables TLS, as in
    `grpc.ssl_channel_credentials()`. `timeout` is the deadline of each call, in seconds.

    The `**fields` of a method are further fields of `GenerateRequest` in inference.proto, such as
    `tools`, `cache_salt` or `retention`.
    """

    def __init__(
        self,
        address: str | None = None,
        control_address: str | None = None,
        *,
        api_key: str | None = None,
        control_api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        self.address = address or _DEFAULT_ADDRESS
        self.control_address = control_address or (None if address else _DEFAULT_CONTROL_ADDRESS)
        api_key = os.environ.get("CARAVAN_API_KEY") if api_key is None else api_key
        self._inference = Connection(
            self.address, inference_pb2_grpc.InferenceStub, api_key, credentials, timeout
        )
        self._control = Connection(
            self.control_address,
            control_pb2_grpc.ControlStub,
            control_api_key,
            credentials,
            timeout,
        )
        self._adapters = AdapterLoader(self._control)
        self._generator = Generator(self._inference, self._adapters.load_if_missing)
        self._monitor = _monitor.Monitor(self._control)
        _event_loop.get_loop()  # The finalizer cannot start a thread at interpreter exit.
        self._finalizer = weakref.finalize(self, _close_connections, self._inference, self._control)

    def shutdown(self) -> None:
        """Cancels the open calls. It also runs on garbage collection and at exit."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.shutdown()

    @overload
    def generate(
        self,
        prompts: Prompt,
        sampling_params: SamplingParams | None = None,
        use_tqdm: bool = True,
        lora_request: Adapter = None,
        **fields: Any,
    ) -> RequestOutput: ...
    @overload
    def generate(
        self,
        prompts: Iterable[Prompt] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: Adapter | Sequence[Adapter] = None,
        **fields: Any,
    ) -> list[RequestOutput]: ...
    def generate(
        self,
        prompts: Any = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: Adapter | Sequence[Adapter] = None,
        **fields: Any,
    ) -> RequestOutput | list[RequestOutput]:
        """Runs one prompt, or any number concurrently, and returns their results in order.

        A prompt is text, token ids, or a dict of fields such as {"prompt_token_ids": [1, 2]}.
        `sampling_params` and `lora_request` may have one entry for each prompt. `use_tqdm` shows
        a progress bar on a terminal. An error or KeyboardInterrupt cancels all of the requests.
        """
        prompts = _select_prompts(prompts, fields)
        if not isinstance(prompts, Sequence | Mapping):
            prompts = list(prompts)
        is_single = is_single_prompt(prompts)
        inputs = [convert_prompt(prompt) for prompt in ([prompts] if is_single else prompts)]
        requests = build_requests(inputs, sampling_params, lora_request, fields)
        results = self._run_requests(requests, use_tqdm)
        return results[0] if is_single else results

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: Adapter | Sequence[Adapter] = None,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation in OpenAI's format or a list of them."""
        is_single = len(messages) > 0 and isinstance(messages[0], Mapping)
        inputs = [{"messages": entry} for entry in ([messages] if is_single else messages)]
        requests = build_requests(inputs, sampling_params, lora_request, fields)
        return self._run_requests(requests, use_tqdm)

    def generate_async(
        self,
        prompt: Prompt | None = None,
        sampling_params: SamplingParams | None = None,
        lora_request: Adapter = None,
        *,
        streaming: bool = False,
        **fields: Any,
    ) -> PendingRequest:
        """Starts one request. With `streaming`, its iterator has an update for each step."""
        input_fields = convert_prompt(_select_prompts(prompt, fields))
        return self._start_request(input_fields, sampling_params, lora_request, streaming, fields)

    def chat_async(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        lora_request: Adapter = None,
        *,
        streaming: bool = False,
        **fields: Any,
    ) -> PendingRequest:
        """Like `generate_async`, for one conversation."""
        input_fields = {"messages": messages}
        return self._start_request(input_fields, sampling_params, lora_request, streaming, fields)

    def tokenize(self, text: str | Conversation, **fields: Any) -> list[int]:
        """`fields` are those of `TokenizeRequest`."""
        fields["text" if isinstance(text, str) else "messages"] = text
        request = parse_fields(fields, inference_pb2.TokenizeRequest())
        return list(run_coroutine(self._inference.call_method("Tokenize", request)).token_ids)

    def detokenize(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        request = inference_pb2.DetokenizeRequest(
            token_ids=token_ids, skip_special_tokens=skip_special_tokens
        )
        return str(run_coroutine(self._inference.call_method("Detokenize", request)).text)

    def get_model_info(self) -> inference_pb2.GetModelInfoResponse:
        request = inference_pb2.GetModelInfoRequest()
        response = run_coroutine(self._inference.call_method("GetModelInfo", request))
        return cast(inference_pb2.GetModelInfoResponse, response)

    def get_server_state(self, **fields: Any) -> control_pb2.GetServerStateResponse:
        """`fields` are those of `GetServerStateRequest`."""
        request = parse_fields(fields, control_pb2.GetServerStateRequest())
        response = run_coroutine(self._control.call_method("GetServerState", request))
        return cast(control_pb2.GetServerStateResponse, response)

    def get_stats(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """Returns the iterations since the previous call that the server still buffers.

        It waits up to `timeout` seconds, and returns earlier once the records stop arriving.
        """
        return run_coroutine(self._monitor.poll_stats(timeout))

    async def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[dict[str, Any]]:
        """Like `get_stats`, but it continues until no record arrives for `timeout` seconds."""
        while records := await await_coroutine(self._monitor.poll_stats(timeout)):
            for record in records:
                yield record

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """Returns the events since the previous call. It waits as `get_stats` does.

        If the server does not buffer all of them, it returns a snapshot of the cache instead.
        """
        return run_coroutine(self._monitor.poll_kv_events(timeout))

    async def get_kv_cache_events_async(
        self, timeout: float | None = 2
    ) -> AsyncIterator[dict[str, Any]]:
        """Like `get_stats_async`, for the events of `get_kv_cache_events`."""
        while events := await await_coroutine(self._monitor.poll_kv_events(timeout)):
            for event in events:
                yield event

    def stream_stats(self, earlier_iterations: int = 0) -> Stream[control_pb2.IterationStats]:
        """Subscribes to the latest iteration's record, and each later one."""
        source = _monitor.subscribe_stats(self._control, earlier_iterations)
        return Stream(source, _SUBSCRIPTION_CAPACITY, owner=self)

    def stream_kv_events(self, after_sequence_number: int = 0) -> Stream[control_pb2.KvEventBatch]:
        """Subscribes to KV events. A new snapshot replaces any that the server has dropped."""
        source = _monitor.subscribe_kv_events(self._control, after_sequence_number)
        return Stream(source, _SUBSCRIPTION_CAPACITY, owner=self)

    def reset_prefix_cache(self) -> bool:
        """Evicts the cached blocks that no request references. Returns True, as in vLLM."""
        run_coroutine(self._control.call_method("ClearKvCache", control_pb2.ClearKvCacheRequest()))
        return True

    def load_adapter(self, name: str, source: str | os.PathLike[str]) -> control_pb2.Adapter:
        """`source` is a directory on the server, or a Hugging Face repository id."""
        return run_coroutine(self._adapters.load_adapter(name, os.fspath(source)))

    def unload_adapter(self, name: str) -> None:
        run_coroutine(self._adapters.unload_adapter(name))

    def list_adapters(self) -> list[control_pb2.Adapter]:
        return run_coroutine(self._adapters.list_adapters())

    def _run_requests(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        # With `disable=None`, tqdm draws only on a terminal.
        disable = None if use_tqdm and len(requests) > 1 else True
        with tqdm(total=len(requests), unit="prompt", leave=False, disable=disable) as progress:
            return run_coroutine(self._generator.generate_all(requests, progress.update))

    def _start_request(
        self,
        input_fields: Fields,
        sampling_params: SamplingParams | None,
        lora_request: Adapter,
        streaming: bool,
        fields: Fields,
    ) -> PendingRequest:
        [request] = build_requests([input_fields], sampling_params, lora_request, fields)
        responses = Stream(self._generator.stream_responses(request, streaming), owner=self)
        return PendingRequest(request.message, responses)


def _select_prompts(prompts: Any, fields: dict[str, Any]) -> Any:
    """TensorRT-LLM names the parameter `inputs`."""
    prompts = fields.pop("inputs", None) if prompts is None else prompts
    if prompts is None:
        raise TypeError("the prompt argument is missing")
    return prompts


def _close_connections(*connections: Connection) -> None:
    if _event_loop.is_forked_child():
        return
    futures = [_event_loop.submit_coroutine(connection.close()) for connection in connections]
    if not _event_loop.is_loop_thread():  # The garbage collector can run on any thread.
        concurrent.futures.wait(futures, _CLOSE_TIMEOUT_SECONDS)
