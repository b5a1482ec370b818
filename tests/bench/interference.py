"""Measures how much one tenant's most expensive valid requests slow another tenant's stream.

Each request is compared with a baseline request that has the same prompt and sequence count. A row
gives the streaming tenant's mean and maximum inter-token latency, and their ratios to the baseline.
The mean is weighted by latency, so the fast steps before admission do not dominate it.
"""

import argparse
import itertools
import random
import statistics
import string
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from local_server import REPOSITORY_ROOT, run_server

from tests.support.grpc_stub import Stub

MAX_SEQUENCES = 128
MAX_LIST_SIZE = 1024
MAX_STRING_BYTES = 1024
MAX_STOP_STRINGS = 64
MAX_RETENTION_RANGES = 64
FIRST_TOKEN_ID = 1000
NUM_DISTINCT_PROMPT_TOKENS = 1100  # Enough for the repetition penalty to use a bitmask.
API_KEYS = ("key-of-the-streaming-tenant", "key-of-the-expensive-tenant")

Fields = dict[str, Any]


@dataclass(frozen=True)
class InterTokenLatency:
    mean_seconds: float
    max_seconds: float


def build_expensive_options(stub: Stub, letter_token: int) -> dict[str, Fields]:
    """Returns request fields by name. The strings nearly match a text that repeats "a"."""
    rng = random.Random(1)
    token_ids = range(FIRST_TOKEN_ID, FIRST_TOKEN_ID + MAX_LIST_SIZE - 1)
    suffixes = [f" {stub.Detokenize(token_ids=[token]).text.strip()}" for token in token_ids]
    near_matches = ["a" * (MAX_STRING_BYTES - len(suffix.encode())) + suffix for suffix in suffixes]
    nested_words = ["a" * length + " " for length in range(1, MAX_STRING_BYTES)]
    random_words = [
        "".join(rng.choices(string.ascii_lowercase, k=MAX_STRING_BYTES))
        for _ in range(MAX_LIST_SIZE)
    ]
    letter_bias = {"logit_bias": {letter_token: 100}}
    penalties = {"repetition_penalty": 100, "presence_penalty": 2, "frequency_penalty": 2}
    # Outliers at every scale, and a flat distribution, maximize the search for the cutoffs.
    outliers = {token: (-1) ** token * 100 / 1.5 ** (token % 12) for token in token_ids}
    filters = {"temperature": 1000, "top_k": 20_000, "top_p": 0.99, "min_p": 1e-9}
    stop_and_retention_fields = {
        "stop_token_ids": token_ids,
        "retention": {
            "ranges": [
                {"token_start": start, "token_end": start + 1, "priority": 100}
                for start in range(MAX_RETENTION_RANGES)
            ]
        },
    }
    return {
        "penalties": {"sampling": penalties},
        "top_k, top_p, logit_bias": {"sampling": filters | {"logit_bias": outliers}},
        "logprobs": {"logprobs": 20},
        "near-matching bad_words": {"bad_words": near_matches, "sampling": letter_bias},
        "nested bad_words": {"bad_words": nested_words, "sampling": letter_bias},
        "random bad_words": {"bad_words": random_words},
        "stop strings": {"stop": near_matches[:MAX_STOP_STRINGS], "sampling": letter_bias},
        "all options": {
            "bad_words": near_matches,
            "stop": near_matches[:MAX_STOP_STRINGS],
            "logprobs": 20,
            "priority": 1,
            "sampling": filters | penalties | {"logit_bias": outliers},
            **stop_and_retention_fields,
        },
    }


def measure_stream_latency(
    streaming_stub: Stub, expensive_stub: Stub, request: Fields
) -> InterTokenLatency:
    """Returns the inter-token latency of a stream that runs concurrently with `request`."""
    stream = streaming_stub.GenerateStream(prompt="Once upon a time", ignore_eos=True)
    next(stream)
    arrival_times = [time.perf_counter()]
    with ThreadPoolExecutor(max_workers=1) as executor:
        response = executor.submit(expensive_stub.Generate, **request)
        while not response.done():
            next(stream)
            arrival_times.append(time.perf_counter())
        stream.cancel()
        response.result()
    latencies = [end - start for start, end in itertools.pairwise(arrival_times)]
    return InterTokenLatency(statistics.fmean(latencies, weights=latencies), max(latencies))


def compare_requests(
    stubs: list[Stub], baseline_request: Fields, options_by_name: dict[str, Fields], num_runs: int
) -> dict[str, float]:
    """Prints a row for each of `options_by_name`, and returns the ratios of the mean latencies."""

    is_uncached = "cache_salt" in baseline_request

    def measure_median_latency(options: Fields) -> InterTokenLatency:
        runs = []
        for _ in range(num_runs):
            request = baseline_request | options
            if is_uncached:
                request["cache_salt"] = uuid.uuid4().hex
            runs.append(measure_stream_latency(*stubs, request))
        return InterTokenLatency(
            statistics.median(run.mean_seconds for run in runs),
            statistics.median(run.max_seconds for run in runs),
        )

    baseline = measure_median_latency({})
    ratios = {}
    # The second measurement of the baseline request shows the noise.
    for name, options in ({"baseline": {}} | options_by_name).items():
        latency = measure_median_latency(options)
        label = f"n={baseline_request['n']} {'uncached ' if is_uncached else ''}{name}"
        ratios[label] = latency.mean_seconds / baseline.mean_seconds
        print(
            f"{label:32} mean {1000 * latency.mean_seconds:7.1f} ms ({ratios[label]:.2f})"
            f"  max {1000 * latency.max_seconds:7.1f} ms"
            f" ({latency.max_seconds / baseline.max_seconds:.2f})",
            flush=True,
        )
    return ratios


def run_comparisons(stubs: list[Stub], num_runs: int) -> dict[str, float]:
    expensive_stub = stubs[1]
    (letter_token,) = expensive_stub.Tokenize(text="a", add_special_tokens=False).token_ids
    prompt = [
        *range(FIRST_TOKEN_ID, FIRST_TOKEN_ID + NUM_DISTINCT_PROMPT_TOKENS),
        *[letter_token] * MAX_STRING_BYTES,
    ]
    options = build_expensive_options(expensive_stub, letter_token)
    expensive_stub.Generate(prompt_token_ids=prompt, max_tokens=1)  # Caches the prompt.

    def build_request(num_sequences: int, num_tokens: int) -> Fields:
        return {
            "prompt_token_ids": prompt,
            "n": num_sequences,
            "max_tokens": num_tokens,
            "ignore_eos": True,
        }

    # min_tokens prevents stop_token_ids from ending a sequence early.
    def add_min_tokens(num_tokens: int) -> dict[str, Fields]:
        return options | {"all options": options["all options"] | {"min_tokens": num_tokens}}

    uncached_request = build_request(1, 1) | {"prompt_token_ids": prompt[:1024], "cache_salt": ""}
    return (
        compare_requests(stubs, build_request(1, 40), add_min_tokens(40), num_runs)
        | compare_requests(stubs, build_request(MAX_SEQUENCES, 5), add_min_tokens(5), num_runs)
        | compare_requests(
            stubs, uncached_request, {"prompt_logprobs": {"prompt_logprobs": 20}}, num_runs
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--binary", type=Path, default=REPOSITORY_ROOT / "build/caravan")
    parser.add_argument("--runs", type=int, default=3, help="runs of each request")
    args, server_flags = parser.parse_known_args()
    with tempfile.NamedTemporaryFile("w") as keys_file:
        print(*API_KEYS, sep="\n", file=keys_file, flush=True)
        # Without speculation, each of the stream's tokens is one step.
        flags = ["--speculation=off", "--api-keys-file", keys_file.name, *server_flags]
        with run_server(args.binary, flags) as server:
            stubs = [Stub(server.client_address, "caravan.v1.Inference", key) for key in API_KEYS]
            ratios = run_comparisons(stubs, args.runs)
    worst_label = max(ratios, key=ratios.__getitem__)
    print(f"Worst case: {worst_label}, {ratios[worst_label]:.2f} times the baseline's mean")


if __name__ == "__main__":
    main()
