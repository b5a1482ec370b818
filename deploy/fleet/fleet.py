"""The workers, router and Prometheus server of a single-machine fleet, all on loopback."""

import contextlib
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from deploy.fleet.http_client import fetch_text
from deploy.fleet.launcher import (
    LISTEN_FLAGS,
    LOOPBACK_HOST,
    ChildProcess,
    ProcessError,
    Server,
    reserve_port,
    wait_until,
)

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
NUM_WORKERS = 2


class Router(ChildProcess):
    """router.py, which runs vllm-router behind nginx.

    A worker that has `--kv-transfer-address` is a prefill worker.
    """

    def __init__(
        self,
        workers: Sequence[Server],
        flags: Sequence[str],
        log_path: Path,
        port: int,
        metrics_port: int,
    ) -> None:
        self.address = f"{LOOPBACK_HOST}:{port}"
        self.metrics_address = f"{LOOPBACK_HOST}:{metrics_port}"
        self.model_name, tokens_per_block = fetch_cache_config(workers[0])
        command = [sys.executable, "-P", "-m", "deploy.fleet.router", f"--port={port}"]
        command += [f"--prometheus-host={LOOPBACK_HOST}", f"--prometheus-port={metrics_port}"]
        command += [f"--model={self.model_name}", f"--tokens-per-block={tokens_per_block}"]
        for worker in workers:
            endpoints = f"{worker.kv_events_endpoint},{worker.kv_replay_endpoint}"
            is_prefill = any(flag.startswith("--kv-transfer-address") for flag in worker.command)
            role = "--prefill-worker" if is_prefill else "--worker"
            command += [f"{role}=http://{worker.http_address},{endpoints}"]
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "NO_PROXY": LOOPBACK_HOST}
        super().__init__([*command, *flags], log_path, environment)

    def count_healthy_workers(self) -> int:
        """Returns 0 until the router is ready to serve requests."""
        readiness = json.loads(fetch_text(self.address, "/readiness") or "{}")
        if "prefill" in readiness:
            return int(readiness["prefill"]["healthy"] + readiness["decode"]["healthy"])
        return int(readiness.get("healthy_workers", 0))


def fetch_cache_config(worker: Server) -> tuple[str, int]:
    """Returns the served model name and the block size from the metrics, which need no key."""
    pattern = r'{model=(".*"),version="1",kv_cache_block_type="tokens_per"} (\d+)$'
    match = re.search(pattern, fetch_text(worker.metrics_address, "/metrics"), re.MULTILINE)
    if match is None:
        raise ProcessError(f"cannot read the block size from {worker.metrics_address}/metrics")
    return json.loads(match[1], strict=False), int(match[2])


def partition_cpus(partition_count: int) -> list[list[int]]:
    """Partitions the affinity mask by physical core. With too few cores, partitions overlap."""
    cpus_by_core: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings_path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core_key = siblings_path.read_text() if siblings_path.exists() else str(cpu)
        cpus_by_core.setdefault(core_key, []).append(cpu)
    cores = list(cpus_by_core.values())
    cores_per_partition = max(len(cores) // partition_count, 1)
    offsets = (index * cores_per_partition % len(cores) for index in range(partition_count))
    return [
        [cpu for core in cores[offset : offset + cores_per_partition] for cpu in core]
        for offset in offsets
    ]


class Fleet(contextlib.ExitStack):
    """Starts processes, with their logs and data in `output_directory`, and stops them on exit."""

    def __init__(self, output_directory: Path, timeout_seconds: float = math.inf) -> None:
        super().__init__()
        output_directory.mkdir(parents=True, exist_ok=True)
        self.output_directory = output_directory
        self._timeout_seconds = timeout_seconds
        self._processes: list[ChildProcess] = []

    def reserve_port(self, port: int = 0) -> int:
        """Like launcher.reserve_port, until the fleet stops. Returns the port."""
        return int(self.enter_context(reserve_port(port)).getsockname()[1])

    def wait_until(
        self, predicate: Callable[[], object], description: str, poll_interval_seconds: float = 0.05
    ) -> None:
        """Raises ProcessError if any process exits or the timeout elapses first."""
        wait_until(
            predicate, description, self._timeout_seconds, self._processes, poll_interval_seconds
        )

    def start_workers(
        self,
        binary: Path,
        flags: Sequence[object],
        decode_flags: Sequence[object] | None = None,
    ) -> list[Server]:
        """Starts NUM_WORKERS servers, each pinned to its own partition of the cores.

        Unless `decode_flags` is None, the first is a prefill worker for the others.
        """
        # KV events contain prompts and require no key, so only this user may reach their sockets.
        socket_directory = self.enter_context(tempfile.TemporaryDirectory())
        workers = []
        prefill_address = ""
        for worker_number, cpus in enumerate(partition_cpus(NUM_WORKERS), 1):
            # Reserved ports keep a worker's addresses stable across restarts.
            addresses = {
                flag: f"{LOOPBACK_HOST}:{self.reserve_port()}"
                for flag in (*LISTEN_FLAGS, "--http-listen")
            }
            port_flags: list[object] = [f"{flag}={address}" for flag, address in addresses.items()]
            if decode_flags is not None and worker_number == 1:
                prefill_address = addresses["--control-listen"]
                port_flags += [f"--kv-transfer-address={prefill_address}"]
            elif decode_flags is not None:
                port_flags += [f"--kv-peer={prefill_address}", *decode_flags]
            port_flags += [
                f"--kv-events-{name}=ipc://{socket_directory}/{worker_number}-{name}"
                for name in ("zmq", "replay")
            ]
            worker = Server(
                binary,
                [*flags, *port_flags, "--kv-events-hash=sha256_cbor"],
                self.output_directory / f"worker-{worker_number}.log",
                command_prefix=["taskset", "--cpu-list", ",".join(map(str, cpus))],
            )
            self._start_process(worker)
            workers.append(worker)
        for worker in workers:
            worker.wait_until_listening(self._timeout_seconds)
        return workers

    def start_router(self, workers: Sequence[Server], flags: Sequence[str], port: int) -> Router:
        """`flags` are added to those of router.py."""
        log_path = self.output_directory / "router.log"
        router = Router(workers, flags, log_path, port, self.reserve_port())
        self._start_process(router)
        self.wait_until(lambda: router.count_healthy_workers() == len(workers), "the router")
        return router

    def start_prometheus(self, workers: Sequence[Server], router: Router, port: int) -> str:
        """Returns the address of the Prometheus server."""
        targets_by_job = {
            "caravan": [worker.metrics_address for worker in workers],
            "router": [router.metrics_address],
        }
        config = {
            "global": {"scrape_interval": "5s", "evaluation_interval": "15s"},
            "rule_files": [str(REPOSITORY_ROOT / "deploy/prometheus/alerts.yml")],
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": targets}]}
                for job, targets in targets_by_job.items()
            ],
        }
        config_path = self.output_directory / "prometheus.json"
        config_path.write_text(json.dumps(config, indent=2))
        address = f"{LOOPBACK_HOST}:{port}"
        command = [
            "prometheus",
            f"--config.file={config_path}",
            f"--storage.tsdb.path={self.output_directory / 'prometheus-data'}",
            f"--web.listen-address={address}",
        ]
        self._start_process(ChildProcess(command, self.output_directory / "prometheus.log"))
        self.wait_until(lambda: fetch_text(address, "/-/ready"), "Prometheus")
        return address

    def _start_process(self, process: ChildProcess) -> None:
        process.start()
        self._processes.append(process)
        self.callback(process.stop)
