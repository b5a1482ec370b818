"""Translates prompts, conversations and `SamplingParams` to protobuf requests."""

import dataclasses
import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from caravan.errors import InvalidRequestError
from caravan.params import LoRARequest, SamplingParams, StructuredOutputsParams
from caravan.v1 import inference_pb2

Fields: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[int] | Fields
Conversation: TypeAlias = Sequence[Fields]
Adapter: TypeAlias = LoRARequest | str | None

MessageT = TypeVar("MessageT", bound=Message)

_SAMPLING_FIELD_NAMES = frozenset(inference_pb2.Sampling.DESCRIPTOR.fields_by_name)


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    message: inference_pb2.GenerateRequest
    lora_request: LoRARequest | None


def parse_fields(fields: Fields, message: MessageT) -> MessageT:
    """Sets the fields of `message`, except those whose value is None."""
    fields = {name: value for name, value in fields.items() if value is not None}
    if "messages" in fields:
        fields["messages"] = [_convert_chat_message(entry) for entry in fields["messages"]]
    if "tools" in fields:
        fields["tools"] = [_convert_tool(tool) for tool in fields["tools"]]
    if "chat_template_kwargs" in fields:
        fields["chat_template_kwargs"] = _convert_to_json_text(fields["chat_template_kwargs"])
    try:
        return json_format.ParseDict(fields, message)
    except json_format.ParseError as error:
        raise InvalidRequestError(str(error)) from None


def is_single_prompt(prompts: Any) -> bool:
    if isinstance(prompts, str | bytes | Mapping):
        return True
    return len(prompts) > 0 and isinstance(prompts[0], numbers.Integral)


def convert_prompt(prompt: Prompt) -> Fields:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Mapping):
        return prompt
    if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        raise TypeError(f"a prompt is a str, token ids or a dict, not {type(prompt).__name__}")
    return {"prompt_token_ids": list(prompt)}


def build_requests(
    inputs: Sequence[Fields],
    sampling_params: SamplingParams | Sequence[SamplingParams] | None,
    lora_request: Adapter | Sequence[Adapter],
    fields: Fields,
) -> list[Request]:
    """Returns a request for each of `inputs`, whose fields override the common `fields`."""
    all_params = _broadcast("sampling_params", sampling_params, len(inputs))
    adapters = _broadcast("lora_request", lora_request, len(inputs))
    templates: dict[int, inference_pb2.GenerateRequest] = {}  # By the id of the SamplingParams.
    requests = []
    for input_fields, params, adapter in zip(inputs, all_params, adapters, strict=True):
        if id(params) not in templates:
            templates[id(params)] = parse_fields(fields, _convert_sampling_params(params))
        message = inference_pb2.GenerateRequest()
        message.CopyFrom(templates[id(params)])
        parse_fields(input_fields, message)
        if isinstance(adapter, str):
            adapter = LoRARequest(adapter)
        if adapter is not None:
            message.adapter = adapter.lora_name
        requests.append(Request(message, adapter))
    return requests


def _broadcast(name: str, value: object, count: int) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} entries for {count} prompts")
    return list(value)


def _convert_sampling_params(params: SamplingParams | None) -> inference_pb2.GenerateRequest:
    if params is None:
        params = SamplingParams()
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params is a caravan.SamplingParams, not {type(params)}")
    fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    for alias, name in (("bad", "bad_words"), ("guided_decoding", "structured_outputs")):
        if (value := fields.pop(alias)) is not None:
            if fields[name] is not None:
                raise InvalidRequestError(f"{alias} and {name} are synonyms, and both are set")
            fields[name] = value
    for name in ("stop", "bad_words", "stop_token_ids"):
        if (value := fields[name]) is not None:
            fields[name] = [value] if isinstance(value, str) else list(value)
    if (constraint := fields.pop("structured_outputs")) is not None:
        fields["constraint"] = _convert_constraint(constraint)
    fields["sampling"] = {name: fields.pop(name) for name in _SAMPLING_FIELD_NAMES & set(fields)}
    has_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
    message = inference_pb2.GenerateRequest(
        include_prompt_token_ids=True, include_logprob_text=has_logprobs
    )
    return parse_fields(fields, message)


def _convert_constraint(params: StructuredOutputsParams) -> Fields:
    schema: Any = params.json
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    return {
        "json_schema": _convert_to_json_text(schema),
        "regex": params.regex,
        "choices": params.choice,
        "grammar": params.grammar,
        "json_object": params.json_object,
    }


def _convert_to_json_text(value: Any) -> str | None:
    """Unlike protobuf's Struct, JSON text preserves integers and the order of keys."""
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _convert_tool(tool: Fields) -> Fields:
    function = tool.get("function") or {}
    if function.get("parameters") is None:
        return tool
    parameters = _convert_to_json_text(function["parameters"])
    return {**tool, "function": {**function, "parameters": parameters}}


def _convert_chat_message(message: Fields) -> Fields:
    """Joins the text parts of a message in OpenAI's format."""
    if not isinstance(message, Mapping):
        raise TypeError(f"a message is a dict with a role and content, not {message!r}")
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    for part in parts:
        if part.get("type") != "text":
            raise InvalidRequestError(f"content parts of type {part.get('type')!r} are unsupported")
    return {**message, "content": "\n".join(part["text"] for part in parts)}
