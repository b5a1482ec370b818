"""Measures streams while long prompts arrive, with and without disaggregation, on the same cores.

Run it from the repository root, after `./run fleet` or `./run test` has created the environment:

    build/fleet-venv/bin/python -m tests.bench.disaggregation
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deploy.fleet.fleet import REPOSITORY_ROOT, Fleet
from deploy.fleet.http_client import send_request
from tests.bench.local_server import run_server

BINARY = REPOSITORY_ROOT / "build/caravan"
LAYOUTS = ("one server", "two workers", "disaggregated")
# Without speculation, each token of a stream is one step.
WORKER_FLAGS = ["--device=cpu", "--speculation=off", "--kv-cache-size=1GiB"]
NUM_STREAMS = 4
NUM_PROMPT_TOKENS = 1000
PROMPT_INTERVAL_SECONDS = 4


@contextlib.contextmanager
def start_layout(layout: str, flags: list[str]) -> Iterator[str]:
    """Yields the address of the OpenAI API."""
    if layout == "one server":
        with run_server(BINARY, [*flags, "--http-listen=127.0.0.1:0"]) as server:
            yield server.http_address
        return
    with tempfile.TemporaryDirectory() as directory, Fleet(Path(directory)) as fleet:
        workers = fleet.start_workers(BINARY, flags, [] if layout == "disaggregated" else None)
        yield fleet.start_router(workers, [], fleet.reserve_port()).address


def stream_token_times(
    address: str, prompt_length: int, seed: int, **fields: int
) -> Iterator[float]:
    prompt = random.Random(seed).choices(range(1000, 30000), k=prompt_length)
    body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "stream": True, **fields}
    with send_request(address, "/v1/completions", body) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP status {response.status}: {response.read().decode()}")
        for line in response:
            if line.startswith(b"data: {"):
                yield time.perf_counter()


def measure_layout(address: str, prompt_count: int) -> str:
    stop_event = threading.Event()

    def measure_stream(seed: int) -> list[float]:
        times = stream_token_times(address, 16, seed, max_tokens=4000)
        kept_times = itertools.takewhile(lambda _: not stop_event.is_set(), times)
        return [end - start for start, end in itertools.pairwise(kept_times)]

    def measure_first_token(index: int) -> float:
        time.sleep((index + 0.25) * PROMPT_INTERVAL_SECONDS)
        start_time = time.perf_counter()
        times = stream_token_times(address, NUM_PROMPT_TOKENS, NUM_STREAMS + index, max_tokens=4)
        return list(times)[0] - start_time

    with ThreadPoolExecutor(NUM_STREAMS + prompt_count) as executor:
        streams = executor.map(measure_stream, range(NUM_STREAMS))
        try:
            first_token_seconds = list(executor.map(measure_first_token, range(prompt_count)))
        finally:
            stop_event.set()
        gaps_ms = [1000 * gap for stream in streams for gap in stream]
    return (
        f"time between tokens: median {statistics.median(gaps_ms):.0f} ms, "
        f"p99 {statistics.quantiles(gaps_ms, n=100)[-1]:.0f} ms, of {len(gaps_ms)}; "
        f"first token of a long prompt: median {statistics.median(first_token_seconds):.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, default=6, help="the number of long prompts")
    args, server_flags = parser.parse_known_args()
    for layout in LAYOUTS:
        with start_layout(layout, [*WORKER_FLAGS, *server_flags]) as address:
            print(f"{layout}: {measure_layout(address, args.prompts)}", flush=True)


if __name__ == "__main__":
    main()
