"""Times each API feature against a baseline request without the feature.

Requires grpcio and grpcio-tools. Each scenario starts its own server and interleaves its variants.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from local_server import run_server
from serving import (
    BINARY,
    build_random_request,
    connect_to_new_server,
    generate_random_tokens,
    protos,
    services,
)

trtllm_protos, trtllm_services = grpc.protos_and_services("trtllm/service.proto")

Workload = Callable[[], object]
Variants = dict[str, Workload]

NUM_CLIENTS = 32
NUM_RUNS = 3
SERVE_FLAGS = ("--speculation=off", "--kv-cache-size=256MiB")
# The default model's shape with Llama 3's vocabulary. In a larger model, sampling is a smaller
# fraction of a step.
LARGE_VOCABULARY_CONFIG = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
}


def make_concurrent_workload(send_request: Workload) -> Workload:
    """Returns a workload that calls `send_request` from NUM_CLIENTS threads."""

    def run_clients() -> object:
        with ThreadPoolExecutor(NUM_CLIENTS) as executor:
            return list(executor.map(lambda _: send_request(), range(NUM_CLIENTS)))

    return run_clients


@contextlib.contextmanager
def set_up_sampling() -> Iterator[Variants]:
    sampling = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 1}
    with tempfile.TemporaryDirectory() as model_directory:
        config_path = Path(model_directory, "shape.json")
        config_path.write_text(json.dumps(LARGE_VOCABULARY_CONFIG))
        subprocess.run(
            [BINARY, "random-model", "--config", config_path, model_directory], check=True
        )
        with connect_to_new_server(*SERVE_FLAGS, f"--model={model_directory}") as stub:
            yield {
                "greedy": make_concurrent_workload(
                    lambda: stub.Generate(build_random_request(64, 64))
                ),
                "sampled": make_concurrent_workload(
                    lambda: stub.Generate(
                        build_random_request(64, 64, sampling=sampling, logprobs=5)
                    )
                ),
            }


@contextlib.contextmanager
def set_up_parallel_sampling() -> Iterator[Variants]:
    with connect_to_new_server(*SERVE_FLAGS) as stub:
        yield {
            "n=1": lambda: stub.Generate(build_random_request(128, 128, sampling={"seed": 1})),
            "n=8": lambda: stub.Generate(build_random_request(128, 128, sampling={"seed": 1}, n=8)),
        }


@contextlib.contextmanager
def set_up_prompt_logprobs() -> Iterator[Variants]:
    with connect_to_new_server(*SERVE_FLAGS) as stub:
        yield {
            "without": lambda: stub.Generate(build_random_request(2048, 1)),
            "with": lambda: stub.Generate(build_random_request(2048, 1, prompt_logprobs=5)),
        }


@contextlib.contextmanager
def set_up_long_context() -> Iterator[Variants]:
    request = protos.GenerateRequest()

    def prefill_new_prompt() -> object:
        request.CopyFrom(build_random_request(8000, 1))
        return stub.Generate(request)

    def decode_after_cached_prompt() -> object:
        request.max_tokens = 100
        return stub.Generate(request)

    with connect_to_new_server(*SERVE_FLAGS) as stub:
        yield {"prompt": prefill_new_prompt, "100 tokens": decode_after_cached_prompt}


@contextlib.contextmanager
def set_up_protocols() -> Iterator[Variants]:
    with (
        run_server(BINARY, SERVE_FLAGS) as server,
        grpc.insecure_channel(server.client_address) as client_channel,
        grpc.insecure_channel(server.control_address) as control_channel,
    ):
        stub = services.InferenceStub(client_channel)
        trtllm_stub = trtllm_services.TrtllmServiceStub(control_channel)

        def send_trtllm_request() -> object:
            token_ids = generate_random_tokens(64)
            request = trtllm_protos.GenerateRequest(
                request_id=str(hash(tuple(token_ids))),
                tokenized={"input_token_ids": token_ids},
                sampling_config={"temperature": 0},
                max_tokens=64,
                ignore_eos=True,
                streaming=True,
            )
            return list(trtllm_stub.Generate(request))

        yield {
            "unary": make_concurrent_workload(lambda: stub.Generate(build_random_request(64, 64))),
            "streamed": make_concurrent_workload(
                lambda: list(stub.GenerateStream(build_random_request(64, 64)))
            ),
            "router": make_concurrent_workload(send_trtllm_request),
        }


@contextlib.contextmanager
def set_up_startup() -> Iterator[Variants]:
    with contextlib.ExitStack() as servers:
        yield {"first token": lambda: servers.enter_context(connect_to_new_server())}


SCENARIOS = {
    "sampling": set_up_sampling,
    "outputs": set_up_parallel_sampling,
    "prompt-logprobs": set_up_prompt_logprobs,
    "long-context": set_up_long_context,
    "protocols": set_up_protocols,
    "start-up": set_up_startup,
}


def measure_seconds(workload: Workload) -> float:
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS)
    for scenario_name in parser.parse_args().scenarios:
        with SCENARIOS[scenario_name]() as variants:
            runs = [list(map(measure_seconds, variants.values())) for _ in range(NUM_RUNS)]
        medians = zip(variants, map(statistics.median, zip(*runs, strict=True)), strict=True)
        summary = ", ".join(f"{variant} {median:.2f} s" for variant, median in medians)
        print(f"{scenario_name}: {summary}", flush=True)


if __name__ == "__main__":
    main()
