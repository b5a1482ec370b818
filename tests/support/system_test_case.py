"""The fixture of the system tests: the real binary, serving a tiny random model on loopback."""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

import grpc
from grpc import StatusCode

from deploy.fleet import launcher
from deploy.fleet.fleet import REPOSITORY_ROOT
from tests.support.grpc_stub import TIMEOUT_SECONDS, Stub
from tests.support.metrics import scrape_metric

BINARY = Path(os.environ.get("CARAVAN_BINARY", REPOSITORY_ROOT / "build/caravan"))

# A flag that a test passes replaces the default of the same name.
DEFAULT_SERVE_FLAGS = {
    "--device": "cpu",
    "--threads": 1,
    "--tokens-per-block": 16,
    "--kv-cache-blocks": 256,
}

# With --max-batch-size 1, this request takes over 100,000 steps, so it stays open until cancelled.
LONG_RUNNING_REQUEST = {"prompt": "a", "n": 128, "ignore_eos": True}

# Prints "xx": the bias forces token 120, which is the byte "x".
GENERATE_XX_COMMAND = ("generate", "--max-tokens", "2", "--logit-bias", "120=100", "a")

# From <sys/ptrace.h> and <sys/wait.h>.
PTRACE_DETACH = 17
PTRACE_SEIZE = 0x4206
PTRACE_INTERRUPT = 0x4207
WAIT_ALL_THREADS = 0x40000000


def wait_until(predicate):
    """Returns the first truthy result of `predicate`."""
    return launcher.wait_until(predicate, "the predicate to be true", TIMEOUT_SECONDS)


def run_command(*command, **options):
    """Runs `command` to completion and captures its output. `options` go to `subprocess.run`."""
    arguments = [str(argument) for argument in command]
    return subprocess.run(
        arguments, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options
    )


def run_caravan(*arguments, **options):
    return run_command(BINARY, *arguments, **options)


def check_output(*command, **options):
    """Asserts that `command` exits with 0, and returns its standard output."""
    result = run_command(*command, **options)
    assert result.returncode == 0, result
    return result.stdout


def parse_json_lines(text):
    """Parses the lines of `text` that are complete JSON objects, and skips other lines."""
    lines = text.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


class ServerUnderTest(launcher.Server):
    """Adds gRPC stubs, metrics and process inspection. `stub_options` go to `Stub`."""

    def create_inference_stub(self, api_key=None, **stub_options):
        return Stub(self.client_address, "caravan.v1.Inference", api_key, **stub_options)

    def create_control_stub(self, api_key=None, **stub_options):
        return Stub(self.control_address, "caravan.v1.Control", api_key, **stub_options)

    def create_trtllm_stub(self, api_key=None):
        return Stub(self.control_address, "trtllm.TrtllmService", api_key)

    def check_health(self, **stub_options):
        """Returns whether the client port and the control port, if open, each report SERVING."""
        serving_status = 1
        return [
            Stub(address, "grpc.health.v1.Health", **stub_options).Check().status == serving_status
            for address in (self.client_address, self.control_address)
            if address
        ]

    def get_metric(self, name, label_filter=""):
        """Returns the sum over the series whose label set contains `label_filter`."""
        values = scrape_metric(self.metrics_address, name, label_filter)
        assert values or scrape_metric(self.metrics_address, name), f"no metric is named {name}"
        return sum(values)

    def wait_for_metric(self, name, expected_value, label_filter=""):
        wait_until(lambda: self.get_metric(name, label_filter) == expected_value)

    def wait_for_exit(self):
        """Returns the exit status."""
        return self.popen.wait(TIMEOUT_SECONDS)

    def get_memory_mib(self, field_name="VmRSS"):
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(re.findall(rf"{field_name}:\s*(\d+)", status)[0]) / 1024

    @contextlib.contextmanager
    def suspend_engine_thread(self):
        """Waits until the engine thread is idle, and stops only that thread, with ptrace."""
        tasks = Path(f"/proc/{self.popen.pid}/task").iterdir()
        engine_task = next(task for task in tasks if (task / "comm").read_text() == "engine\n")
        wait_until(lambda: "State:\tS" in (engine_task / "status").read_text())
        thread_id, ptrace = int(engine_task.name), ctypes.CDLL(None).ptrace
        for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
            assert ptrace(request, thread_id, None, None) == 0, f"ptrace({request:#x}) failed"
        os.waitpid(thread_id, WAIT_ALL_THREADS)
        try:
            yield
        finally:
            if ptrace(PTRACE_DETACH, thread_id, None, None) != 0:  # The process has exited.
                os.waitpid(thread_id, WAIT_ALL_THREADS)


class SystemTestCase(unittest.TestCase):
    def setUp(self):
        self.temp_directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model_directory = self.temp_directory / "model"
        self.missing_model_flags = ("--model", self.temp_directory / "missing")
        check_output(BINARY, "random-model", "--shape", "tiny", self.model_directory)

    def write_file(self, name, contents):
        path = self.temp_directory / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    def build_serve_flags(self, *flags):
        defaults = {"--model": self.model_directory, **DEFAULT_SERVE_FLAGS}
        return launcher.add_default_flags(flags, defaults)

    def build_serve_command(self, *flags):
        return launcher.build_serve_command(BINARY, self.build_serve_flags(*flags))

    def start_process(self, *command):
        """Starts a background process, which is stopped when the test ends."""
        return self.enterContext(launcher.ChildProcess(command, self._create_log_path("process")))

    def start_server(self, *flags, command_prefix=()):
        """Unless the test waits for its exit, the server must exit with 0 when the test ends."""
        server = ServerUnderTest(
            BINARY,
            self.build_serve_flags(*flags),
            self._create_log_path("server"),
            command_prefix=command_prefix,
        )
        server.start()
        self.addCleanup(server.kill)
        server.wait_until_listening(TIMEOUT_SECONDS)
        self.addCleanup(self._assert_clean_shutdown, server)
        return server

    def assert_startup_fails(self, expected_pattern, *flags):
        """Returns the standard error of `caravan serve`."""
        result = run_command(*self.build_serve_command(*flags))
        self.assertGreater(result.returncode, 0)
        self.assertRegex(result.stderr, expected_pattern)
        return result.stderr

    def assert_access_check_passes(self, *flags):
        """Asserts that startup reaches model loading. The model is missing, so no port opens."""
        return self.assert_startup_fails("neither a directory", *self.missing_model_flags, *flags)

    @contextlib.contextmanager
    def assert_rpc_error(self, expected_code, expected_pattern="^"):
        with self.assertRaises(grpc.RpcError) as context:
            yield
        self.assertEqual(context.exception.code(), expected_code, context.exception.details())
        self.assertRegex(context.exception.details(), expected_pattern)

    def exhaust_quota(self, stub, stream_count, request, expected_pattern="^"):
        """Opens `stream_count` + 1 streams, expects one rejection, and returns the open streams."""
        streams = [stub.GenerateStream(**request) for _ in range(stream_count + 1)]
        rejected_stream = wait_until(lambda: [stream for stream in streams if stream.done()])[0]
        self.assertEqual(
            rejected_stream.code(), StatusCode.RESOURCE_EXHAUSTED, rejected_stream.details()
        )
        self.assertRegex(rejected_stream.details(), expected_pattern)
        streams.remove(rejected_stream)
        for stream in streams:
            self.addCleanup(stream.cancel)
        return streams

    def _create_log_path(self, prefix):
        return self.temp_directory / f"{prefix}-{time.monotonic_ns()}.log"

    def _assert_clean_shutdown(self, server):
        if server.popen.returncode is None:
            self.assertEqual(server.stop(TIMEOUT_SECONDS), 0, server.read_log())
