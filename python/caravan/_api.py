"""The names that the `caravan` package exports."""

from caravan._event_loop import Stream
from caravan.client import Client
from caravan.errors import (
    CaravanError,
    InvalidRequestError,
    RequestTimeoutError,
    ServerStartError,
    ServerUnavailableError,
)
from caravan.llm import LLM, KvCacheConfig
from caravan.outputs import CompletionOutput, Logprob, RequestOutput
from caravan.params import (
    GuidedDecodingParams,
    LoRARequest,
    SamplingParams,
    StructuredOutputsParams,
)
from caravan.pending_request import PendingRequest

__all__ = [
    "LLM",
    "CaravanError",
    "Client",
    "CompletionOutput",
    "GuidedDecodingParams",
    "InvalidRequestError",
    "KvCacheConfig",
    "LoRARequest",
    "Logprob",
    "PendingRequest",
    "RequestOutput",
    "RequestTimeoutError",
    "SamplingParams",
    "ServerStartError",
    "ServerUnavailableError",
    "Stream",
    "StructuredOutputsParams",
]
