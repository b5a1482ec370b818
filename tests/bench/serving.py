"""Server and request helpers of the benchmark scripts. Requires grpcio and grpcio-tools."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import grpc
from local_server import REPOSITORY_ROOT, run_server

sys.path.append(str(REPOSITORY_ROOT / "proto"))
protos, services = grpc.protos_and_services("caravan/v1/inference.proto")

BINARY = REPOSITORY_ROOT / "build/caravan"


def format_chat_prompt(user_message: str) -> str:
    """Applies the default model's chat template."""
    return f"<|im_start|>user\n{user_message}<|im_end|>\n<|im_start|>assistant\n"


@contextlib.contextmanager
def connect_to_new_server(*flags: str) -> Iterator[Any]:
    """Starts a server, sends one warm-up request, and yields its Inference stub."""
    with (
        run_server(BINARY, flags) as server,
        grpc.insecure_channel(server.client_address) as channel,
    ):
        stub = services.InferenceStub(channel)
        stub.Generate(build_random_request(8, 1))
        yield stub


def generate_random_tokens(token_count: int) -> list[int]:
    return random.choices(range(1000, 32000), k=token_count)


def build_random_request(num_prompt_tokens: int, num_output_tokens: int, **fields: Any) -> Any:
    """`fields` are further fields of GenerateRequest."""
    return protos.GenerateRequest(
        prompt_token_ids=generate_random_tokens(num_prompt_tokens),
        max_tokens=num_output_tokens,
        ignore_eos=True,
        **fields,
    )
