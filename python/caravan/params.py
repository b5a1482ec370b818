"""The parameters of a request. The server validates their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """A constraint on the output's text. Set one field."""

    json: str | Mapping[str, Any] | type | None = None  # A JSON schema, or a pydantic model.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


GuidedDecodingParams = StructuredOutputsParams  # TensorRT-LLM's name.


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """The fields of the same names in inference.proto. None selects the server's default.

    As in TensorRT-LLM, decoding is greedy unless a sampling field is set, and `max_tokens` is 32.
    """

    n: int | None = None
    max_tokens: int | None = 32
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    bad_words: str | Sequence[str] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    add_special_tokens: bool | None = None
    structured_outputs: StructuredOutputsParams | None = None

    # TensorRT-LLM's names for `bad_words` and `structured_outputs`.
    bad: str | Sequence[str] | None = None
    guided_decoding: StructuredOutputsParams | None = None


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """Selects the adapter `lora_name`. With `lora_path`, the first request loads it.

    Adapters are identified by name, so `lora_int_id` is only a label.
    """

    lora_name: str
    lora_int_id: int | None = None
    lora_path: str = ""
