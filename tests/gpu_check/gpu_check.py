"""Verifies and times the CUDA back end on this machine's GPU, unattended.

Needs CUDA's libraries and compute-sanitizer, PyTorch and transformers, a GPU with 24 GB, and 22 GB
in the temporary directory. It uses no network. Each result is printed as soon as it is known, the
most important first.
"""

import argparse
import re
import sys
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import accuracy
import benchmarks
import torch
import transformers
from package import CHECKS_DIRECTORY, TWO_SHARDS_FLAG, CheckError, Package

# The whole run ends within eight minutes, including the time to stop programs and remove files.
TIMEOUT_SECONDS = 450
TEST_TIMEOUT_SECONDS = 60

FP8_FLAG = "--weight-dtype=fp8"


class Report:
    def __init__(self, package: Package) -> None:
        self._package = package
        self.failed_checks: list[str] = []

    def run_check(self, name: str, check: Callable[[], str]) -> None:
        """A failure does not stop the other checks, since GPU time may be limited."""
        start_time = time.monotonic()
        try:
            self._package.get_remaining_seconds()
            status, message = "ok", check()
        except Exception as error:
            self.failed_checks.append(name)
            status = "FAILED"
            message = str(error) if isinstance(error, CheckError) else traceback.format_exc()
        first_line, _, details = message.partition("\n")
        heading = f"{status:6} {name} ({time.monotonic() - start_time:.0f} s): {first_line}"
        print(f"{heading}\n{textwrap.indent(details, ' ' * 9)}".rstrip(), flush=True)


def summarize_passed_tests(output: str) -> str:
    num_passed = output.count("[       OK ]")
    if num_passed == 0:
        raise CheckError("no test ran")
    return f"{num_passed} passed"


def run_tests(package: Package, *command: object) -> str:
    return summarize_passed_tests(package.run_command(*command))


def run_sanitizer(package: Package, tool: str) -> str:
    # The back end checks every status itself, and cuBLASLt's kernels are not under test.
    flags = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=caravan"]
    sanitizer = [] if package.is_emulated else ["compute-sanitizer", f"--tool={tool}", *flags]
    return run_tests(
        package, *sanitizer, package.get_program_path("test"), "--label=compute-sanitizer"
    )


def check_start_up(package: Package, model_future: Future[Path]) -> str:
    model_directory = model_future.result()
    start_time = time.monotonic()
    with package.start_server(model_directory) as server:
        package.generate_tokens(server.client_address, [1], 1)
        lines = re.findall(r"(?:GPU self-test|Warm-up).*", server.read_log())
        return "\n".join([f"first token after {time.monotonic() - start_time:.1f} s", *lines])


def run_tests_separately(
    package: Package, command: list[object], flags: list[str], num_processes: int
) -> str:
    """Each test has its own process and timeout, so a hang or a fault fails only that test."""
    test_names = []
    suite_name = ""
    for line in package.run_command(*command, *flags, "--gtest_list_tests").splitlines():
        if line.startswith(" "):
            test_names.append(suite_name + line.split()[0])
        else:
            suite_name = line.partition(" ")[0]

    def run_test(name: str) -> str:
        timeout_prefix = ["timeout", "--verbose", "--kill-after=5", TEST_TIMEOUT_SECONDS]
        return package.run_command(*timeout_prefix, *command, f"--gtest_filter={name}")

    with ThreadPoolExecutor(num_processes) as executor:
        futures = [executor.submit(run_test, name) for name in test_names]
    errors = [str(future.exception()) for future in futures if future.exception()]
    if errors:
        raise CheckError("\n".join([f"{len(errors)} of {len(futures)} tests failed", *errors]))
    return summarize_passed_tests("".join(future.result() for future in futures))


def check_end_to_end(package: Package, *environment: str) -> str:
    def run_program(name: str, flag: str, num_processes: int) -> str:
        command = ["env", *environment, CHECKS_DIRECTORY / name]
        return run_tests_separately(package, command, [flag], num_processes)

    if package.is_emulated:
        return run_program("integration_test", "--label=smoke", 1)
    # A system test's server may allocate most of the GPU's memory.
    return ", ".join(
        [
            run_program("integration_test", "--exclude-label=default-model", 6),
            run_program("system_test", "--exclude-label=needs-build-directory", 1),
        ]
    )


def run_accuracy_checks(
    package: Package, report: Report, shape: str, model_future: Future[Path], checks_fp8: bool
) -> None:
    with ThreadPoolExecutor(1) as executor:
        two_layer_model = executor.submit(
            lambda: accuracy.write_two_layer_model(package, model_future.result())
        )
    report.run_check(
        f"{shape} against transformers",
        lambda: accuracy.compare_with_transformers(package, two_layer_model.result()),
    )
    report.run_check(
        f"{shape} batch invariance",
        lambda: accuracy.check_batch_invariance(package, two_layer_model.result()),
    )
    if checks_fp8:
        report.run_check(
            f"{shape} batch invariance in FP8",
            lambda: accuracy.check_batch_invariance(package, two_layer_model.result(), FP8_FLAG),
        )
    if package.has_two_gpus:
        report.run_check(
            f"{shape} on two GPUs",
            lambda: accuracy.compare_with_transformers(
                package, two_layer_model.result(), TWO_SHARDS_FLAG
            ),
        )


def run_all_checks(package: Package, report: Report, executor: ThreadPoolExecutor) -> None:
    shapes = ["tiny"] if package.is_emulated else ["1.1B", "8B"]
    model_futures = {
        shape: executor.submit(package.write_model, shape, "--shape", shape) for shape in shapes
    }
    gpu_benchmark = benchmarks.GpuBenchmark(package)

    def benchmark_server(shape: str, *flags: str) -> None:
        report.run_check(
            " ".join([shape, "speed", *flags]),
            lambda: gpu_benchmark.benchmark_server(model_futures[shape].result(), *flags),
        )

    # One correctness check and one benchmark run first, in case the deadline expires.
    report.run_check(
        f"{shapes[0]} start-up", partial(check_start_up, package, model_futures[shapes[0]])
    )
    report.run_check("hardware limits", gpu_benchmark.measure_peak_rates)
    benchmark_server(shapes[0])

    report.run_check(
        "kernels and models", partial(run_tests, package, package.get_program_path("test"))
    )
    for shape in shapes[1:]:
        report.run_check(
            f"{shape} start-up", partial(check_start_up, package, model_futures[shape])
        )
        benchmark_server(shape)

    # The sanitizers run concurrently with the correctness checks, but never with a benchmark.
    tools = ["no sanitizer"] if package.is_emulated else ["memcheck", "racecheck", "synccheck"]
    sanitizers = [
        executor.submit(report.run_check, tool, partial(run_sanitizer, package, tool))
        for tool in tools
    ]
    for shape, model_future in model_futures.items():
        run_accuracy_checks(package, report, shape, model_future, checks_fp8=shape == shapes[0])
    report.run_check("end to end", partial(check_end_to_end, package))
    if package.has_two_gpus:
        report.run_check(
            "end to end on two GPUs", partial(check_end_to_end, package, "CARAVAN_TEST_SHARDS=2")
        )
    for sanitizer in sanitizers:
        sanitizer.result()

    report.run_check("attention", gpu_benchmark.benchmark_attention)
    for mode in (FP8_FLAG, "--weight-dtype=int4", "--weight-dtype=int8"):
        benchmark_server(shapes[-1], mode)
    modes = ["--deterministic"]
    for mode in [*modes, TWO_SHARDS_FLAG] if package.has_two_gpus else modes:
        for shape in shapes:
            benchmark_server(shape, mode)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--emulated", action="store_true", help="run with small sizes on the emulated GPU"
    )
    is_emulated = parser.parse_args().emulated
    transformers.logging.disable_progress_bar()
    has_two_gpus = is_emulated or torch.cuda.device_count() > 1
    with (
        tempfile.TemporaryDirectory(prefix="caravan-gpu-check-") as directory,
        ThreadPoolExecutor(8) as executor,
    ):
        package = Package(is_emulated, has_two_gpus, Path(directory), TIMEOUT_SECONDS)
        report = Report(package)
        report.run_check(
            "a model against the CPU",
            partial(run_tests, package, package.get_program_path("test"), "--label=smoke"),
        )
        if not report.failed_checks or is_emulated or torch.cuda.is_available():
            run_all_checks(package, report, executor)
    if is_emulated:
        print("This ran on the emulation: the results do not apply to a GPU.")
    failed_checks = report.failed_checks
    print(f"Failed: {', '.join(failed_checks)}" if failed_checks else "All checks passed.")
    return 1 if failed_checks else 0


if __name__ == "__main__":
    sys.exit(main())
