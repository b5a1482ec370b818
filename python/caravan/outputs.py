"""The results of a request, with the attribute names of vLLM and TensorRT-LLM."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, overload

from google.protobuf import json_format

from caravan.v1 import inference_pb2

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]

_FINISH_REASONS: dict[int, FinishReason] = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # From 1. None if the token is not among the requested alternatives.
    decoded_token: str


# By token id: the token at one position, and then the most likely alternatives.
PositionLogprobs: TypeAlias = dict[int, Logprob]


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` outputs. In a stream, only the `_diff` fields are not cumulative."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[PositionLogprobs] | None = None
    cumulative_logprob: float | None = None
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # In OpenAI's format.
    text_diff: str = field(default="", repr=False, compare=False)
    token_ids_diff: list[int] = field(default_factory=list, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def logprobs_diff(self) -> list[PositionLogprobs]:
        return (self.logprobs or [])[len(self.token_ids) - len(self.token_ids_diff) :]

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """The result of one prompt or conversation.

    It is also a sequence that contains only itself, because for a single prompt TensorRT-LLM
    returns the result, and vLLM a list.
    """

    request_id: str
    prompt: str | None  # None for token ids and for a conversation.
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # None for the first token.
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    timing: inference_pb2.Timing = field(repr=False, compare=False)

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["RequestOutput"]:
        yield self

    @overload
    def __getitem__(self, index: int) -> "RequestOutput": ...
    @overload
    def __getitem__(self, index: slice) -> list["RequestOutput"]: ...
    def __getitem__(self, index: int | slice) -> "RequestOutput | list[RequestOutput]":
        return [self][index]


def create_empty_output(request: inference_pb2.GenerateRequest) -> RequestOutput:
    outputs = [CompletionOutput(index) for index in range(max(request.n, 1))]
    if request.HasField("logprobs"):
        for output in outputs:
            output.logprobs, output.cumulative_logprob = [], 0.0
    return RequestOutput(
        request_id=request.request_id,
        prompt=request.prompt or None,
        prompt_token_ids=[],
        prompt_logprobs=[None] if request.HasField("prompt_logprobs") else None,
        outputs=outputs,
        finished=False,
        num_cached_tokens=0,
        timing=inference_pb2.Timing(),
    )


def copy_output(result: RequestOutput) -> RequestOutput:
    """Returns a copy without diffs, which `merge_response` can change independently."""
    outputs = [
        dataclasses.replace(
            output,
            token_ids=list(output.token_ids),
            logprobs=None if output.logprobs is None else list(output.logprobs),
            tool_calls=list(output.tool_calls),
            text_diff="",
            token_ids_diff=[],
        )
        for output in result.outputs
    ]
    return dataclasses.replace(result, outputs=outputs)


def merge_response(response: inference_pb2.GenerateResponse, result: RequestOutput) -> None:
    result.request_id = response.request_id
    result.num_cached_tokens = response.usage.cached_tokens
    if response.HasField("timing"):
        result.timing = inference_pb2.Timing()
        result.timing.CopyFrom(response.timing)  # A reference would keep the response allocated.
    if response.prompt_token_ids:
        result.prompt_token_ids = list(response.prompt_token_ids)
    if response.prompt_logprobs:
        result.prompt_logprobs = [None, *map(_convert_logprobs, response.prompt_logprobs)]
    for message in response.outputs:
        output = result.outputs[message.index]
        output.text += message.text
        output.text_diff += message.text
        output.token_ids += message.token_ids
        output.token_ids_diff += message.token_ids
        output.reasoning += message.reasoning
        output.tool_calls += map(json_format.MessageToDict, message.tool_calls)
        output.finish_reason = _FINISH_REASONS.get(message.finish_reason)
        if output.logprobs is not None and output.cumulative_logprob is not None:
            for entry in message.logprobs:
                output.logprobs.append(_convert_logprobs(entry))
                output.cumulative_logprob += entry.logprob
    result.finished = all(output.finished() for output in result.outputs)


def _convert_logprobs(entry: inference_pb2.TokenLogprob) -> PositionLogprobs:
    logprobs = {entry.token_id: Logprob(entry.logprob, None, entry.text)}
    for rank, alternative in enumerate(entry.top, start=1):
        logprobs[alternative.token_id] = Logprob(alternative.logprob, rank, alternative.text)
    return logprobs
