"""Measures a routing policy on prefixes that exceed one worker's KV pool but fit in two.

Run it from the repository root, after `./run fleet` or `./run test` has created the environment:

    build/fleet-venv/bin/python -m tests.bench.routing_bench kv_aware --seed 1
"""

import argparse
import functools
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from deploy.fleet.fleet import REPOSITORY_ROOT, Fleet
from deploy.fleet.http_client import send_request

WORKER_FLAGS = ["--device=cpu", "--threads=1", "--kv-cache-blocks=160"]  # 5,120 tokens each.
NUM_PREFIXES = 16
NUM_PREFIX_TOKENS = 512
NUM_SUFFIX_TOKENS = 16
NUM_OUTPUT_TOKENS = 8
NUM_CLIENTS = 2
NUM_WARMUP_REQUESTS = 2 * NUM_PREFIXES
NUM_REQUESTS = 120


class RequestMetrics(NamedTuple):
    first_token_seconds: float
    num_cached_tokens: int


def generate_prompts(seed: int) -> tuple[list[list[int]], list[list[int]]]:
    """Returns the warm-up prompts, which use each prefix equally often, and the timed prompts."""
    rng = random.Random(seed)

    def generate_tokens(token_count: int) -> list[int]:
        return rng.choices(range(1000, 30000), k=token_count)

    prefixes = [generate_tokens(NUM_PREFIX_TOKENS) for _ in range(NUM_PREFIXES)]
    request_prefixes = [prefixes[index % NUM_PREFIXES] for index in range(NUM_WARMUP_REQUESTS)]
    request_prefixes += rng.choices(prefixes, k=NUM_REQUESTS)
    prompts = [prefix + generate_tokens(NUM_SUFFIX_TOKENS) for prefix in request_prefixes]
    return prompts[:NUM_WARMUP_REQUESTS], prompts[NUM_WARMUP_REQUESTS:]


def measure_request(address: str, prompt: list[int]) -> RequestMetrics:
    body = {"prompt": prompt, "max_tokens": NUM_OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    start_time = time.perf_counter()
    with send_request(address, "/v1/completions", body) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP status {response.status}: {response.read().decode()}")
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    first_event_time, last_event = events[0][0], events[-1][1]
    usage = json.loads(last_event.removeprefix(b"data: "))["usage"]
    num_cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return RequestMetrics(first_event_time - start_time, num_cached_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", choices=["kv_aware", "round_robin"])
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    warmup_prompts, prompts = generate_prompts(arguments.seed)

    with tempfile.TemporaryDirectory() as output_directory, Fleet(Path(output_directory)) as fleet:
        workers = fleet.start_workers(REPOSITORY_ROOT / "build/caravan", WORKER_FLAGS)
        router = fleet.start_router(workers, ["--policy", arguments.policy], fleet.reserve_port())
        measure_prompt = functools.partial(measure_request, router.address)
        with ThreadPoolExecutor(NUM_CLIENTS) as executor:
            list(executor.map(measure_prompt, warmup_prompts))
            start_time = time.perf_counter()
            results = list(executor.map(measure_prompt, prompts))
            elapsed_seconds = time.perf_counter() - start_time

    hit_rate = sum(result.num_cached_tokens for result in results) / sum(map(len, prompts))
    latencies_ms = [1000 * result.first_token_seconds for result in results]
    print(
        f"{arguments.policy}: {hit_rate:.1%} of prompt tokens cached; first token mean "
        f"{statistics.mean(latencies_ms):.0f} ms, median {statistics.median(latencies_ms):.0f} ms, "
        f"p90 {statistics.quantiles(latencies_ms, n=10)[-1]:.0f} ms; "
        f"{NUM_REQUESTS / elapsed_seconds:.1f} requests/s"
    )


if __name__ == "__main__":
    main()
