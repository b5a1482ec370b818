"""Makes the launcher available to the benchmarks, which run as scripts from any directory."""

import contextlib
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from deploy.fleet.fleet import REPOSITORY_ROOT
from deploy.fleet.launcher import ChildProcess, Server

__all__ = ["REPOSITORY_ROOT", "Server", "run_process", "run_server"]


@contextlib.contextmanager
def run_server(binary: Path, flags: Iterable[object]) -> Iterator[Server]:
    """Yields a listening server that logs to a temporary file."""
    with (
        tempfile.NamedTemporaryFile(prefix="server-") as log,
        Server(binary, flags, Path(log.name)) as server,
    ):
        yield server


@contextlib.contextmanager
def run_process(*command: object) -> Iterator[ChildProcess]:
    """Yields a background process that logs to a temporary file."""
    with tempfile.NamedTemporaryFile() as log, ChildProcess(command, Path(log.name)) as process:
        yield process
