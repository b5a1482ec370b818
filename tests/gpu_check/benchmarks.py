"""Measures the GPU's peak rates, attention latency against PyTorch, and server throughput."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from package import Package, read_config


class AttentionCase(NamedTuple):
    """In the order of attention_bench's arguments."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    num_sequences: int
    num_query_tokens: int
    context_length: int
    prefix_length: int = 0


ATTENTION_CASES = [
    AttentionCase(*heads, *batch)
    for heads in ((32, 4, 64), (32, 8, 128))
    for batch in (
        (1, 1, 256, 0),
        (1, 1, 32768, 0),
        (64, 1, 2048, 0),
        (64, 1, 2080, 2048),
        (512, 1, 256, 0),
        (1, 4096, 4096, 0),
    )
]
EMULATED_ATTENTION_CASES = [
    AttentionCase(4, 2, 64, 2, 1, 300, 256),
    AttentionCase(4, 2, 128, 1, 40, 40),
]

# The numbers of clients, requests and runs.
LOADS = [(1, 2, 3), (32, 64, 1), (1024, 3072, 1)]
EMULATED_LOADS = [(1, 2, 1), (2, 6, 1)]


def count_weight_bytes_per_token(model_directory: Path) -> int:
    """Counts all weights except the embedding table, of which a token reads one row."""
    config = read_config(model_directory)
    embedding_bytes: int = 2 * config["vocab_size"] * config["hidden_size"]
    return (model_directory / "model.safetensors").stat().st_size - embedding_bytes


class GpuBenchmark:
    """With the emulation, PyTorch runs on the CPU."""

    def __init__(self, package: Package) -> None:
        self._package = package
        self._device = "cpu" if package.is_emulated else "cuda"
        self._num_launches = 1 if package.is_emulated else 50
        self._bytes_per_second = float("nan")

    def _make_random_tensor(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self._device)

    def _measure_seconds(self, operation: Callable[[], object]) -> float:
        """The minimum of five runs. A CUDA graph removes launch overhead, as in the server."""

        def launch_operations() -> None:
            for _ in range(self._num_launches):
                operation()

        run_repetition = launch_operations
        run_repetition()
        if self._device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                launch_operations()
            run_repetition = graph.replay
        durations_seconds = []
        for _ in range(5):
            start_time = time.perf_counter()
            run_repetition()
            getattr(torch, self._device).synchronize()
            durations_seconds.append(time.perf_counter() - start_time)
        return min(durations_seconds) / self._num_launches

    def measure_peak_rates(self) -> str:
        matrix_size = 256 if self._package.is_emulated else 8192
        source = self._make_random_tensor(8, matrix_size, matrix_size)
        destination = torch.empty_like(source)
        # A kernel, since the copy engine that a graph uses for copy_ has less bandwidth.
        copy_seconds = self._measure_seconds(lambda: torch.neg(source, out=destination))
        self._bytes_per_second = 2 * source.nbytes / copy_seconds
        gemm_seconds = self._measure_seconds(
            lambda: torch.mm(source[0], source[1].T, out=destination[0])
        )
        return (
            f"{torch.cuda.get_device_name() if self._device == 'cuda' else 'CPU'}: copies at "
            f"{self._bytes_per_second / 1e9:.0f} GB/s, read and written; "
            f"{2 * matrix_size**3 / gemm_seconds / 1e12:.1f} TFLOP/s in bf16"
        )

    def _measure_pytorch_attention_seconds(self, case: AttentionCase) -> float:
        queries = self._make_random_tensor(
            case.num_sequences, case.num_heads, case.num_query_tokens, case.head_size
        )
        keys, values = self._make_random_tensor(
            2, case.num_sequences, case.num_kv_heads, case.context_length, case.head_size
        )
        return self._measure_seconds(
            lambda: torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=case.num_query_tokens > 1, enable_gqa=True
            )
        )

    def benchmark_attention(self) -> str:
        lines = ["", "heads/KV/size  sequences  queries  context  prefix  Caravan us  PyTorch us"]
        program = self._package.get_program_path("attention_bench")
        for case in EMULATED_ATTENTION_CASES if self._package.is_emulated else ATTENTION_CASES:
            caravan_us = float(self._package.run_command(program, *case, self._num_launches))
            pytorch_us = 1e6 * self._measure_pytorch_attention_seconds(case)
            lines.append(
                f"{'/'.join(map(str, case[:3])):>13}  {case.num_sequences:9}  "
                f"{case.num_query_tokens:7}  {case.context_length:7}  {case.prefix_length:6}  "
                f"{caravan_us:10.1f}  {pytorch_us:10.1f}"
            )
        return "\n".join(lines)

    def benchmark_server(self, model_directory: Path, *flags: str) -> str:
        torch.cuda.empty_cache()
        loads = EMULATED_LOADS if self._package.is_emulated else LOADS
        # Greedy output of random weights repeats itself, which would overstate the acceptance rate.
        with self._package.start_server(model_directory, "--speculation=off", *flags) as server:
            token_rates = [
                self._package.measure_throughput(server.client_address, *load) for load in loads
            ]
        summary = ", ".join(
            f"{rate:.0f} with {load[0]} clients"
            for rate, load in zip(token_rates, loads, strict=True)
        )
        summary += " (output tokens per second, 128 prompt and 128 output tokens per request)"
        if flags:
            return summary
        bytes_per_second = token_rates[0] * count_weight_bytes_per_token(model_directory)
        return (
            f"{summary}\nwith one client, decode reads weights at "
            f"{bytes_per_second / 1e9:.0f} GB/s, "
            f"{bytes_per_second / self._bytes_per_second:.0%} of the measured bandwidth"
        )
