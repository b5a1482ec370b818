"""Measures the scheduler and the KV cache under memory pressure, with the default model.

Requires grpcio and grpcio-tools, and matplotlib for `plot`. Each scenario starts its own servers.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from local_server import REPOSITORY_ROOT
from serving import (
    build_random_request,
    connect_to_new_server,
    format_chat_prompt,
    generate_random_tokens,
    protos,
)

POLICIES = ("MAX_UTILIZATION", "GUARANTEED_NO_EVICT")
NUM_CLIENTS = 32
# Greedy output after a random prompt repeats itself, which would overstate speculation's speedup.
NO_SPECULATION_FLAG = "--speculation=off"
# The 32-token blocks that NUM_CLIENTS requests of the `batch` workload use when they finish.
NUM_WORKING_SET_BLOCKS = NUM_CLIENTS * 256 // 32

COUNTRIES = ("France", "Japan", "Brazil", "Egypt", "Canada", "India", "Italy", "Kenya")
QUESTION_TEMPLATES = (
    "What is the capital of {}?",
    "What language is spoken in {}?",
    "Which continent is {} in?",
    "What is the currency of {}?",
    "Name one river in {}.",
    "What is the largest city in {}?",
    "Name one dish from {}.",
    "What colours are on the flag of {}?",
)


def build_batch_requests() -> list[Any]:
    rng = random.Random(1)
    return [build_random_request(rng.randint(64, 192), rng.randint(64, 192)) for _ in range(64)]


def build_short_output_requests() -> list[Any]:
    return [
        protos.GenerateRequest(
            prompt=format_chat_prompt(f"{template.format(country)} Answer in one sentence."),
            max_tokens=2048,
        )
        for template, country in itertools.product(QUESTION_TEMPLATES, COUNTRIES)
    ]


def measure_throughput(policy: str, block_count: int, requests: list[Any]) -> float:
    """Returns output tokens per second."""
    flags = (f"--scheduler-policy={policy}", f"--kv-cache-blocks={block_count}")
    with (
        connect_to_new_server(*flags, NO_SPECULATION_FLAG) as stub,
        ThreadPoolExecutor(NUM_CLIENTS) as executor,
    ):
        start_time = time.perf_counter()
        responses = executor.map(stub.Generate, requests)
        token_count = sum(response.usage.output_tokens for response in responses)
        return token_count / (time.perf_counter() - start_time)


def compare_policies(block_count: int, build_requests: Callable[[], list[Any]]) -> dict[str, float]:
    return {
        policy: measure_throughput(policy, block_count, build_requests()) for policy in POLICIES
    }


def measure_chat_turn() -> dict[str, float]:
    """Returns the tenth turn's time to first token, in ms, after 2,000 tokens of history."""

    def measure_first_token_ms(*flags: str) -> float:
        with connect_to_new_server(*flags, NO_SPECULATION_FLAG) as stub:
            history = generate_random_tokens(200)
            for _ in range(10):
                request = build_random_request(40, 160 if len(history) < 2000 else 1)
                request.prompt_token_ids[:0] = history
                response = stub.Generate(request)
                history = [*request.prompt_token_ids, *response.outputs[0].token_ids]
            return 1000 * response.timing.first_token_seconds

    return {
        "reuse off": measure_first_token_ms("--no-block-reuse"),
        "reuse on": measure_first_token_ms(),
    }


def measure_long_prompt() -> dict[str, float]:
    """Returns four streams' inter-token latency, in ms, during and before a 4,000-token prefill."""
    stream_count = 4
    timestamps_by_stream: list[list[float]] = [[] for _ in range(stream_count)]

    def record_timestamps(stream: Any, timestamps: list[float]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for _ in stream:
                timestamps.append(time.perf_counter())

    with (
        connect_to_new_server(NO_SPECULATION_FLAG) as stub,
        ThreadPoolExecutor(stream_count) as executor,
    ):
        streams = [
            stub.GenerateStream(build_random_request(128, 4000)) for _ in range(stream_count)
        ]
        executor.map(record_timestamps, streams, timestamps_by_stream)
        time.sleep(2)
        prefill_start = time.perf_counter()
        stub.Generate(build_random_request(4000, 1))
        prefill_end = time.perf_counter()
        for stream in streams:
            stream.cancel()

    def get_latencies_ms(start_time: float, end_time: float) -> list[float]:
        return [
            1000 * (current - previous)
            for timestamps in timestamps_by_stream
            for previous, current in itertools.pairwise(timestamps)
            if start_time < current <= end_time
        ]

    return {
        "p99 during": statistics.quantiles(get_latencies_ms(prefill_start, prefill_end), n=100)[-1],
        "p50 before": statistics.median(get_latencies_ms(prefill_start - 1, prefill_start)),
    }


SCENARIOS: dict[str, Callable[[], dict[str, float]]] = {
    "short-outputs": lambda: compare_policies(160, build_short_output_requests),
    "overcommitted": lambda: compare_policies(NUM_WORKING_SET_BLOCKS // 3, build_batch_requests),
    "chat-turn": measure_chat_turn,
    "long-prompt": measure_long_prompt,
}


def plot_policies(output_path: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    workloads = [
        (
            "Short outputs, max_tokens 2,048",
            build_short_output_requests,
            (80, 160, 320, 640, 1280, 2560),
        ),
        ("Outputs that reach max_tokens", build_batch_requests, (40, 80, 160, 320)),
    ]
    for panel, (title, build_requests, block_counts) in zip(panels, workloads, strict=True):
        for policy in POLICIES:
            throughputs = [
                measure_throughput(policy, block_count, build_requests())
                for block_count in block_counts
            ]
            panel.plot(block_counts, throughputs, marker="o", label=policy)
        panel.set(title=title, xlabel="KV pool (blocks)", xscale="log", ylim=(0, None))
        panel.set_xticks(block_counts, map(str, block_counts))
        panel.minorticks_off()
        panel.invert_xaxis()
    panels[0].set_ylabel("Output tokens per second")
    panels[0].legend()
    figure.savefig(output_path, dpi=110)
    print(f"plot: {output_path}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=[*SCENARIOS, "plot"])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for scenario_name in arguments.scenarios:
        if scenario_name == "plot":
            plot_policies(REPOSITORY_ROOT / "docs/policies.png")
            continue
        runs = [SCENARIOS[scenario_name]() for _ in range(arguments.runs)]
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        first_median, second_median = medians.values()
        summary = ", ".join(f"{key} {median:.1f}" for key, median in medians.items())
        print(f"{scenario_name}: {summary}; ratio {first_median / second_median:.2f}", flush=True)


if __name__ == "__main__":
    main()
