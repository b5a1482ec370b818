"""Measures the overhead of monitoring a server that runs the `batch` workload.

Usage: monitoring_overhead.py BINARY NUM_PAIRS [flags of serve]

Runs alternate between no monitoring and full monitoring: four KV event subscribers, one
`caravan stats` and one metrics scrape a second. Each run prints a JSON line.
"""

import contextlib
import json
import re
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from local_server import Server, run_process, run_server

SCRAPE_INTERVAL_SECONDS = 1
SUBSCRIBE_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def monitor_server(binary: Path, server: Server) -> Iterator[None]:
    stop_event = threading.Event()

    def scrape_metrics() -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.addheaders = [("Accept-Encoding", "gzip")]  # Prometheus sends this header.
        while not stop_event.wait(SCRAPE_INTERVAL_SECONDS):
            opener.open(f"http://{server.metrics_address}/metrics").read()

    with contextlib.ExitStack() as stack:
        for subcommand in ["events"] * 4 + ["stats"]:
            command = (binary, subcommand, "--address", server.control_address)
            subscriber = stack.enter_context(run_process(*command))
            # A subscriber prints its first output once it has subscribed.
            subscriber.wait_for_log(".", SUBSCRIBE_TIMEOUT_SECONDS)
        threading.Thread(target=scrape_metrics).start()
        stack.callback(stop_event.set)
        yield


def read_cpu_seconds_by_thread(process_id: int) -> dict[str, float]:
    cpu_seconds = {}
    for task in Path(f"/proc/{process_id}/task").iterdir():
        with contextlib.suppress(OSError):  # A gRPC thread may exit at any time.
            cpu_seconds[task.name] = int((task / "schedstat").read_text().split()[0]) / 1e9
    return cpu_seconds


def run_workload(binary: Path, server: Server, num_model_threads: int) -> dict[str, float]:
    initial_seconds = read_cpu_seconds_by_thread(server.popen.pid)
    command = [binary, "bench", "--workload", "batch", "--json", "--address", server.client_address]
    report = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    final_seconds = read_cpu_seconds_by_thread(server.popen.pid)
    # The `num_model_threads` threads with the highest CPU time are the model's.
    cpu_seconds = sorted(
        (seconds - initial_seconds.get(thread, 0) for thread, seconds in final_seconds.items()),
        reverse=True,
    )
    metrics = report["workloads"][0]["servers"][0]["median"]
    return {
        "tokens_per_second": metrics["output_tokens_per_second"],
        "model_cpu_seconds": sum(cpu_seconds[:num_model_threads]),
        "other_cpu_seconds": sum(cpu_seconds[num_model_threads:]),
    }


def main() -> None:
    binary, pair_count, flags = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    with run_server(binary, flags) as server:
        thread_match = re.search(r"(\d+) threads", server.read_log())
        num_model_threads = int(thread_match[1]) if thread_match else 1
        for run_index in range(2 * pair_count):
            is_monitored = run_index % 4 in (0, 3)  # An ABBA order cancels a linear drift.
            with monitor_server(binary, server) if is_monitored else contextlib.nullcontext():
                metrics = run_workload(binary, server, num_model_threads)
            print(json.dumps({"monitored": is_monitored, **metrics}), flush=True)


if __name__ == "__main__":
    main()
