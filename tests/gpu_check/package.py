"""Runs the programs of the unpacked package that this file is part of."""

import importlib.util
import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher import Server

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
CHECKS_DIRECTORY = PACKAGE_DIRECTORY / "gpu-check"
BINARY = PACKAGE_DIRECTORY / "bin/caravan"

TWO_SHARDS_FLAG = "--tensor-parallel-size=2"


class CheckError(Exception):
    pass


@dataclass(frozen=True)
class GenerationOutput:
    """The log-probabilities are those of the prompt after its first token, then of `tokens`."""

    tokens: list[int] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def build_library_path() -> str:
    """Adds the CUDA libraries that come with PyTorch, for a machine without the CUDA toolkit."""
    nvidia_spec = importlib.util.find_spec("nvidia")
    package_roots = nvidia_spec.submodule_search_locations if nvidia_spec else None
    directories = [
        str(directory)
        for root in package_roots or []
        for name in ("cu*", "nccl")
        for directory in Path(root).glob(f"{name}/lib")
    ]
    return ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *directories]))


class Package:
    """Runs programs, and terminates each one `timeout_seconds` after construction."""

    def __init__(
        self, is_emulated: bool, has_two_gpus: bool, temp_directory: Path, timeout_seconds: float
    ) -> None:
        self.is_emulated = is_emulated
        self.has_two_gpus = has_two_gpus
        self.temp_directory = temp_directory
        self._deadline = time.monotonic() + timeout_seconds
        self._environment = {
            **os.environ,
            "CARAVAN_BINARY": str(BINARY),
            "CARAVAN_TEST_DATA": str(CHECKS_DIRECTORY / "data"),
            "CARAVAN_TEST_DEVICE": "emulated" if is_emulated else "cuda",
            "HF_HUB_CACHE": str(temp_directory / "empty hub cache"),
            "HF_HUB_OFFLINE": "1",
            "LD_LIBRARY_PATH": build_library_path(),
        }
        if is_emulated:
            self._environment["CARAVAN_CUDA_MODULE"] = str(CHECKS_DIRECTORY / "libcaravan_cuda.so")

    def get_program_path(self, name: str) -> Path:
        """Returns the path of the GPU or emulated build of the program `name`."""
        return CHECKS_DIRECTORY / f"{'cuda_emulated' if self.is_emulated else 'gpu'}_{name}"

    def get_remaining_seconds(self) -> float:
        remaining_seconds = self._deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise CheckError(f"the deadline expired {-remaining_seconds:.0f} s ago")
        return remaining_seconds

    def _build_timeout_prefix(self) -> list[str]:
        """`timeout` also terminates the command's child processes."""
        return ["timeout", "--verbose", "--kill-after=5", f"{self.get_remaining_seconds():.1f}"]

    def run_command(self, *command: object) -> str:
        """Returns the standard output."""
        arguments = list(map(str, command))
        result = subprocess.run(
            [*self._build_timeout_prefix(), *arguments],
            env=self._environment,
            capture_output=True,
            text=True,
        )
        if result.returncode != 0:
            lines = (result.stdout + result.stderr).splitlines()
            details = [line for line in lines if not line.startswith(("[       OK", "[-----"))]
            heading = f"{shlex.join(arguments)[:300]}: exit code {result.returncode}"
            raise CheckError("\n".join([heading, *details[-60:]]))
        return result.stdout

    def write_model(self, name: str, *flags: object) -> Path:
        directory = self.temp_directory / name
        self.run_command(BINARY, "random-model", *flags, directory)
        return directory

    @contextmanager
    def start_server(self, model_directory: Path, *flags: object) -> Iterator[Server]:
        # The emulation takes seconds for the warm-up's largest step at the default size.
        if self.is_emulated and not any("--max-num-tokens" in str(flag) for flag in flags):
            flags = (*flags, "--max-num-tokens=256")
        with (
            tempfile.NamedTemporaryFile(dir=self.temp_directory) as log_file,
            Server(
                BINARY,
                ["--device=cuda", "--model", model_directory, *flags],
                Path(log_file.name),
                self._environment,
                self._build_timeout_prefix(),
            ) as server,
        ):
            try:
                yield server
            except CheckError as error:
                raise CheckError(f"{error}\n{server.read_log()}") from None

    def generate_tokens(self, address: str, prompt: list[int], num_tokens: int) -> GenerationOutput:
        lines = self.run_command(
            *(BINARY, "generate", "--address", address, "--json", "--ignore-eos", "--seed=1"),
            *("--logprobs=0", "--prompt-logprobs=0", f"--max-tokens={num_tokens}"),
            f"--prompt-token-ids={','.join(map(str, prompt))}",
        )
        output = GenerationOutput()
        for message in map(json.loads, lines.splitlines()):
            output.prompt_logprobs.extend(entry["logprob"] for entry in message["prompt_logprobs"])
            for delta in message["outputs"]:
                output.tokens.extend(delta["token_ids"])
                output.logprobs.extend(entry["logprob"] for entry in delta["logprobs"])
        return output

    def measure_throughput(
        self, address: str, num_clients: int, num_requests: int, num_runs: int
    ) -> float:
        """The median of output tokens per second, with 128 tokens in and 128 out."""
        report = self.run_command(
            *(BINARY, "bench", "--address", address, "--workload=solo", "--json"),
            *(f"--clients={num_clients}", f"--requests={num_requests}", f"--runs={num_runs}"),
        )
        metrics = json.loads(report)["workloads"][0]["servers"][0]["median"]
        return float(metrics["output_tokens_per_second"])


def read_config(model_directory: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((model_directory / "config.json").read_text())
    return config
