"""A `caravan serve` child process on Unix sockets that only this user can reach."""

import collections
import contextlib
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping

from caravan._binary import BINARY_PATH, build_environment
from caravan.errors import ServerStartError

_logger = logging.getLogger("caravan")

_SOCKET_FLAGS = ("listen", "control_listen", "metrics_listen")

# The kernel limits a socket's path to 107 bytes, which includes two names under this directory.
_MAX_TEMP_DIRECTORY_BYTES = 64

_DEFAULT_FLAGS = {
    "shutdown_grace": 0,
    "stall_timeout": 1_000_000,  # The client may be stopped in a debugger, or by Ctrl-Z.
}

_ADDRESS_PATTERN = re.compile(r"(Listening|Control port|Metrics|HTTP) on (.+)")
_STOP_TIMEOUT_SECONDS = 10
_EXIT_STATUS_TIMEOUT_SECONDS = 0.5
_NUM_RETAINED_ERRORS = 10


def format_flags(flags: Mapping[str, object]) -> list[str]:
    """A list repeats its flag, a dict repeats it with KEY=VALUE, and None omits it."""
    arguments = []
    for name, value in flags.items():
        if isinstance(value, Mapping):
            value = [f"{key}={entry}" for key, entry in value.items()]
        for entry in value if isinstance(value, list | tuple) else [value]:
            if entry is not None:
                text = str(entry).lower() if isinstance(entry, bool) else entry
                arguments.append(f"--{name.replace('_', '-')}={text}")
    return arguments


class ServerProcess:
    """The constructor returns once the server is listening. The log goes to the logger "caravan".

    The server exits by itself if this process ends without calling `stop`.
    """

    def __init__(self, flags: Mapping[str, object]) -> None:
        self.addresses: dict[str, str] = {}  # By the label of the log line.
        self._owner_pid = os.getpid()
        self._errors: collections.deque[str] = collections.deque(maxlen=_NUM_RETAINED_ERRORS)
        self._is_startup_over = threading.Event()
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_DIRECTORY_BYTES
        # Its mode is 0700.
        self._directory = tempfile.mkdtemp(prefix="caravan-", dir=None if is_short else "/tmp")
        try:
            self._popen = self._spawn_process(flags)
        except BaseException:
            os.rmdir(self._directory)
            raise
        self._log_thread = threading.Thread(target=self._read_log, name="caravan-log", daemon=True)
        try:
            self._log_thread.start()
            self._is_startup_over.wait()
            if "Listening" not in self.addresses:
                self._popen.wait()
                raise ServerStartError("\n".join(self._errors) or self._describe_exit_status())
        except BaseException:
            self.stop()
            raise

    @property
    def pid(self) -> int:
        return self._popen.pid

    def stop(self) -> None:
        if os.getpid() != self._owner_pid:  # A forked child inherits the finalizers.
            return
        try:
            self._popen.terminate()
            self._popen.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._popen.kill()
            self._popen.wait()
        finally:
            shutil.rmtree(self._directory, ignore_errors=True)

    def get_exit_reason(self) -> str | None:
        """Returns None if the server is running."""
        # A call fails when the socket closes, which precedes the exit status.
        self._log_thread.join(_EXIT_STATUS_TIMEOUT_SECONDS)
        if self._log_thread.is_alive():
            return None
        self._popen.wait()
        return "\n".join([self._describe_exit_status(), *self._errors])

    def _spawn_process(self, flags: Mapping[str, object]) -> subprocess.Popen[bytes]:
        sockets = {name: f"unix:{self._directory}/{name}" for name in _SOCKET_FLAGS}
        arguments = format_flags({**sockets, **_DEFAULT_FLAGS, **flags})
        return subprocess.Popen(
            [BINARY_PATH, "serve", f"--parent-pid={os.getpid()}", "--log-format=json", *arguments],
            env=build_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Otherwise Ctrl-C would stop the server too.
        )

    def _describe_exit_status(self) -> str:
        status = self._popen.returncode
        if status < 0:
            return f"the server was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the server exited with status {status}"

    def _read_log(self) -> None:
        assert self._popen.stdout is not None
        try:
            with self._popen.stdout as lines:
                for line in lines:
                    self._handle_log_line(line.decode(errors="replace").rstrip())
        finally:
            self._is_startup_over.set()

    def _handle_log_line(self, line: str) -> None:
        try:
            record = json.loads(line)
            level = logging.getLevelNamesMapping()[record.pop("level").upper()]
            message = record.pop("message")
        except (ValueError, KeyError, AttributeError, TypeError):
            # An error in the flags, or the output of the loader or of a crash.
            record, level, message = {}, logging.ERROR, line.removeprefix("caravan: ")
        is_starting = not self._is_startup_over.is_set()
        if is_starting and (match := _ADDRESS_PATTERN.fullmatch(message)):
            self.addresses[match[1]] = match[2]
            if match[1] == "Listening":
                self._is_startup_over.set()
            return
        if level >= logging.ERROR:
            self._errors.append(message)
        if is_starting and not _logger.hasHandlers():
            # A download can take minutes, so its progress is shown. An error becomes the exception.
            if level < logging.ERROR:
                with contextlib.suppress(OSError, ValueError):  # Standard error may be closed.
                    print(f"caravan: {message}", file=sys.stderr)
        elif _logger.isEnabledFor(level):
            fields = [f"{key}={value}" for key, value in record.items() if key != "time"]
            _logger.log(level, "%s", " ".join([message, *fields]))
