"""Measures the first token of a long prompt: computed, and from the disk cache after a restart.

Run it from the repository root:

    build/fleet-venv/bin/python -m tests.bench.disk_cache HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from deploy.fleet.launcher import Server, wait_until
from tests.bench.local_server import REPOSITORY_ROOT, run_server
from tests.support.grpc_stub import Stub
from tests.support.metrics import scrape_metric

TOKENS_PER_BLOCK = 32


def measure_first_token(server: Server, prompt: list[int], label: str) -> tuple[float, object]:
    """Returns the seconds, and the token with its log-probabilities."""
    stub = Stub(server.client_address, "caravan.v1.Inference")
    stub.GetModelInfo()
    start_time = time.perf_counter()
    response = stub.Generate(prompt_token_ids=prompt, max_tokens=1, logprobs=20, timeout=None)
    seconds = time.perf_counter() - start_time
    print(f"{label}: {seconds:.2f} s, {response.usage.cached_tokens} cached tokens", flush=True)
    return seconds, response.outputs[0]


def drop_page_cache(directory: Path) -> None:
    for path in directory.glob("*/*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", type=Path, default=REPOSITORY_ROOT / "build/caravan")
    parser.add_argument("--prompt-tokens", type=int, default=4000)
    parser.add_argument("--runs", type=int, default=2, help="restarts of each kind")
    args, server_flags = parser.parse_known_args()
    prompt = random.Random(1).choices(range(1000, 30000), k=args.prompt_tokens)
    with tempfile.TemporaryDirectory(dir=REPOSITORY_ROOT / "build") as directory:
        flags = [*server_flags, "--disk-cache-dir", directory]
        with run_server(args.binary, flags) as server:
            computed_seconds, expected_output = measure_first_token(server, prompt, "computed")
            metric = (server.metrics_address, "caravan_kv_disk_written_blocks_total")
            expected_block_count = len(prompt) // TOKENS_PER_BLOCK
            wait_until(
                lambda: sum(scrape_metric(*metric)) == expected_block_count, "the writes", 60
            )
        for label in ["from the disk", "from the page cache"] * args.runs:
            if label == "from the disk":
                drop_page_cache(Path(directory))
            with run_server(args.binary, flags) as server:
                seconds, output = measure_first_token(server, prompt, label)
            if output != expected_output:
                raise RuntimeError(f"the output is {output}, expected {expected_output}")
            print(f"  {computed_seconds / seconds:.1f} times sooner, with the same bits")


if __name__ == "__main__":
    main()
