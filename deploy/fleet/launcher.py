"""Starts, monitors and stops `caravan serve` and other child processes.

This module imports only the standard library, because it is also installed outside the repository.
"""

import contextlib
import math
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

LOOPBACK_HOST = "127.0.0.1"
LISTEN_FLAGS = ("--listen", "--control-listen", "--metrics-listen")
NUM_LOG_LINES_IN_ERROR = 10

T = TypeVar("T")


class ProcessError(Exception):
    """A child process could not start, exited unexpectedly or timed out."""


class ChildProcess:
    """A restartable child process whose stdout and stderr are appended to `log_path`.

    The kernel kills it when the thread that called `start` exits, so it is never orphaned.
    `environment` replaces the parent's environment. As a context manager, it starts and stops.
    """

    def __init__(
        self,
        command: Iterable[object],
        log_path: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.command = [str(argument) for argument in command]
        self.log_path = log_path
        self._environment = environment
        self._popen: subprocess.Popen[bytes] | None = None
        self._is_exit_expected = False
        self._log_offset = 0  # Where the output of the latest start begins, in bytes.
        log_path.write_bytes(b"")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    @property
    def popen(self) -> subprocess.Popen[bytes]:
        """The process of the latest `start`."""
        if self._popen is None:
            raise ProcessError(f"{self.log_path.stem} has not been started")
        return self._popen

    def start(self) -> None:
        self._is_exit_expected = False
        with self.log_path.open("ab") as log_file:
            self._log_offset = log_file.tell()
            self._popen = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *self.command],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                # Otherwise Ctrl-C would reach the child, and its exit would count as a failure.
                start_new_session=True,
            )

    def stop(self, grace_seconds: float = 5) -> int:
        """Sends SIGTERM, and SIGKILL after `grace_seconds`. Returns the exit status."""
        self.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(grace_seconds)
        return self.kill()

    def kill(self) -> int:
        """Sends SIGKILL to the process group. Returns the exit status."""
        self._is_exit_expected = True
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
        return self.popen.wait()

    def read_log(self) -> str:
        """Returns the output since the latest `start`."""
        return self.log_path.read_bytes()[self._log_offset :].decode(errors="replace")

    def get_failure(self) -> str | None:
        """Returns an error message if the process has exited without `stop` or `kill`."""
        if self._is_exit_expected or self.popen.poll() is None:
            return None
        summary = f"{self.log_path.stem} exited with status {self.popen.returncode}."
        last_lines = self.read_log().splitlines()[-NUM_LOG_LINES_IN_ERROR:]
        return "\n".join([f"{summary} {self.log_path}:", *last_lines])

    def wait_for_log(self, pattern: str, timeout_seconds: float = math.inf) -> re.Match[str]:
        """Waits until the log matches the regular expression `pattern`, where `.` spans lines."""
        return wait_until(
            lambda: re.search(pattern, self.read_log(), re.DOTALL),
            f"{pattern!r} in {self.log_path}",
            timeout_seconds,
            processes=[self],
        )


class Server(ChildProcess):
    """`caravan serve`. Each port that `flags` does not set is an ephemeral port on loopback.

    `command_prefix` is a wrapper, such as `taskset`, that execs the binary or forwards SIGTERM.
    `wait_until_listening` sets the addresses, and so does entering the context manager.
    An address or endpoint is empty if the server keeps that port closed.
    """

    client_address: str
    control_address: str
    metrics_address: str
    http_address: str
    kv_events_endpoint: str
    kv_replay_endpoint: str
    kv_snapshot_endpoint: str

    def __init__(
        self,
        binary: Path | str,
        flags: Iterable[object],
        log_path: Path,
        environment: Mapping[str, str] | None = None,
        command_prefix: Iterable[object] = (),
    ) -> None:
        command = [*command_prefix, *build_serve_command(binary, flags)]
        super().__init__(command, log_path, environment)

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_until_listening()
        except BaseException:
            self.kill()
            raise
        return self

    def wait_until_listening(self, timeout_seconds: float = math.inf) -> None:
        # The first alternative is the text format, and the second is the JSON format.
        pattern = r'(?: info |"message":")({}) on ([^\s"]+)["\n]'
        # The server logs this line after the lines of its other ports.
        self.wait_for_log(pattern.format("Listening"), timeout_seconds)
        labels = "Listening|Control port|Metrics|HTTP|KV events|KV event replay|KV event snapshots"
        addresses = dict(re.findall(pattern.format(labels), self.read_log()))
        self.client_address = addresses["Listening"]
        self.control_address = addresses.get("Control port", "")
        self.metrics_address = addresses["Metrics"]
        self.http_address = addresses.get("HTTP", "")
        self.kv_events_endpoint = addresses.get("KV events", "")
        self.kv_replay_endpoint = addresses.get("KV event replay", "")
        self.kv_snapshot_endpoint = addresses.get("KV event snapshots", "")


def reserve_port(port: int = 0) -> socket.socket:
    """Binds `port` on loopback, or an ephemeral port if it is 0, until the result is closed.

    The kernel then assigns it to no other socket, but SO_REUSEADDR lets a server listen on it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reservation.bind((LOOPBACK_HOST, port))
    except (OSError, OverflowError) as error:
        reservation.close()
        raise ProcessError(f"cannot listen on {LOOPBACK_HOST}:{port}: {error}") from None
    return reservation


def add_default_flags(flags: Iterable[object], defaults: Mapping[str, object]) -> list[str]:
    """Returns `flags`, preceded by each entry of `defaults` whose name is not in `flags`."""
    arguments = [str(flag) for flag in flags]
    names = {argument.partition("=")[0] for argument in arguments}
    missing_flags = [f"{name}={value}" for name, value in defaults.items() if name not in names]
    return [*missing_flags, *arguments]


def build_serve_command(binary: Path | str, flags: Iterable[object]) -> list[str]:
    defaults = dict.fromkeys(LISTEN_FLAGS, f"{LOOPBACK_HOST}:0")
    return [str(binary), "serve", *add_default_flags(flags, defaults)]


def wait_until(
    predicate: Callable[[], T | None],
    description: str,
    timeout_seconds: float = math.inf,
    processes: Sequence[ChildProcess] = (),
    poll_interval_seconds: float = 0.01,
) -> T:
    """Polls `predicate` and returns its first truthy result.

    Raises ProcessError if one of `processes` exits or `timeout_seconds` elapses first.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        # Sampled before the predicate, which may be satisfied by a process's final output.
        failures = [failure for process in processes if (failure := process.get_failure())]
        if result := predicate():
            return result
        if failures:
            raise ProcessError(failures[0])
        if time.monotonic() > deadline:
            raise ProcessError(f"timed out after {timeout_seconds} s waiting for {description}")
        time.sleep(poll_interval_seconds)
