"""Measures what writing to the disk cache costs the `batch` workload.

Two servers run the same requests in alternating time slices, so a change in the machine's speed
affects both. Kernel threads write the files back during either's slices, so their time is printed
separately.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from local_server import REPOSITORY_ROOT, Server, run_server

SLICE_SECONDS = 0.25
KERNEL_THREAD_PARENT_PID = 2


def get_kernel_thread_seconds() -> float:
    tick_count = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # The process has exited.
            fields = path.read_text().rpartition(")")[2].split()
            if int(fields[1]) == KERNEL_THREAD_PARENT_PID:
                tick_count += int(fields[12])
    return tick_count / os.sysconf("SC_CLK_TCK")


def run_in_slices(binary: Path, servers: list[Server], seed: int) -> list[float]:
    """Returns the seconds for which each server ran until its client finished."""
    for server in servers:
        server.popen.send_signal(signal.SIGSTOP)
    command = [str(binary), "bench", "--workload=batch", "--runs=1", f"--seed={seed}"]
    clients = [
        subprocess.Popen(
            [*command, f"--address={server.client_address}"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for server in servers
    ]
    seconds = [0.0] * len(servers)
    while any(client.returncode is None for client in clients):
        for index, (server, client) in enumerate(zip(servers, clients, strict=True)):
            start_time = time.perf_counter()
            server.popen.send_signal(signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                client.wait(SLICE_SECONDS)
            server.popen.send_signal(signal.SIGSTOP)
            seconds[index] += time.perf_counter() - start_time
    for server, client in zip(servers, clients, strict=True):
        server.popen.send_signal(signal.SIGCONT)
        if client.returncode != 0:
            raise RuntimeError(f"caravan bench exited with status {client.returncode}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the servers.")
    parser.add_argument("--binary", type=Path, default=REPOSITORY_ROOT / "build/caravan")
    parser.add_argument("--runs", type=int, default=3)
    args, server_flags = parser.parse_known_args()
    flags = ["--speculation=off", "--kv-cache-size=1GiB", *server_flags]
    for seed in range(args.runs):
        with (
            tempfile.TemporaryDirectory(dir=REPOSITORY_ROOT / "build") as directory,
            run_server(args.binary, flags) as plain_server,
            run_server(args.binary, [*flags, "--disk-cache-dir", directory]) as disk_server,
        ):
            os.sync()
            earlier_kernel_seconds = get_kernel_thread_seconds()
            seconds = run_in_slices(args.binary, [plain_server, disk_server], seed)
            os.sync()
            print(
                f"{seconds[0]:.1f} s without and {seconds[1]:.1f} s with the disk cache "
                f"({seconds[1] / seconds[0] - 1:+.1%}), for "
                f"{len(list(Path(directory).glob('*/*.kv')))} blocks; kernel threads took "
                f"{get_kernel_thread_seconds() - earlier_kernel_seconds:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
