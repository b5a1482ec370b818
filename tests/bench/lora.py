"""Compares the throughput of the base model and of random LoRA adapters that share its batches.

Further flags, written as --flag=value, go to the server.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from local_server import REPOSITORY_ROOT, run_server

from tests.support.random_adapter import write_random_adapter


def measure_throughput(arguments: argparse.Namespace, address: str, names: list[str]) -> float:
    command = [arguments.binary, "bench", "--json", "--address", address]
    command += ["--workload", arguments.workload, *(f"--adapter={name}" for name in names)]
    report = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return float(report["workloads"][0]["servers"][0]["median"]["output_tokens_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a model directory")
    parser.add_argument("--binary", type=Path, default=REPOSITORY_ROOT / "build/caravan")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--workload", default="batch")
    parser.add_argument("--runs", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    names = [f"adapter-{index}" for index in range(arguments.adapters)]
    with tempfile.TemporaryDirectory() as directory:
        for seed, name in enumerate(names):
            write_random_adapter(arguments.model, Path(directory, name), arguments.rank, seed)
            flags.append(f"--lora={name}={Path(directory, name)}")
        # Random adapters would change how many draft tokens are accepted.
        flags += ["--model", str(arguments.model), "--speculation=off"]
        with run_server(arguments.binary, flags) as server:
            ratios = []
            for _ in range(arguments.runs):
                base_rate = measure_throughput(arguments, server.client_address, [])
                rate = measure_throughput(arguments, server.client_address, names)
                ratios.append(rate / base_rate)
                print(f"base {base_rate:.1f} tokens/s, adapters {rate:.1f} tokens/s", flush=True)
    print(f"median ratio {statistics.median(ratios):.1%}")


if __name__ == "__main__":
    main()
