"""Runs two workers, a router and Prometheus on loopback until Ctrl-C or until one of them exits."""

import argparse
import json
import secrets
import shlex
import signal
import sys
from pathlib import Path

from deploy.fleet.fleet import REPOSITORY_ROOT, Fleet, Router
from deploy.fleet.launcher import ProcessError

POOL_SIZE_FLAGS = ("--kv-cache-blocks", "--kv-cache-size", "--kv-cache-memory-fraction")


def parse_flags() -> tuple[argparse.Namespace, list[str]]:
    """Returns the fleet's flags, and the unrecognized flags, which are passed to the workers."""
    parser = argparse.ArgumentParser(
        prog="./run fleet",
        description=__doc__,
        epilog="Other flags, such as --model, are passed to each worker's `caravan serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("--port", type=int, default=30000, help="OpenAI API port [%(default)s]")
    parser.add_argument(
        "--prometheus-port", type=int, default=9090, help="Prometheus port [%(default)s]"
    )
    parser.add_argument(
        "--policy",
        default="kv_aware",
        type=lambda name: "kv_aware" if name == "cache_aware" else name,
        help="vllm-router's policy; kv_aware, or cache_aware, routes by KV events [%(default)s]",
    )
    parser.add_argument(
        "--disaggregate",
        action="store_true",
        help="Compute prompts on the first worker, and outputs on the second",
    )
    parser.add_argument("--api-keys-file", help="Keys that clients must send")
    parser.add_argument(
        "--control-keys-file",
        help="Keys of the workers' control ports [a new key, if --api-keys-file is given]",
    )
    flags, worker_flags = parser.parse_known_args()
    if not any(flag.startswith(POOL_SIZE_FLAGS) for flag in worker_flags):
        # Half of the default fraction, so the two pools together equal one server's default.
        worker_flags += ["--kv-cache-memory-fraction", "0.25"]
    return flags, worker_flags


def create_control_keys_file(output_directory: Path) -> Path:
    """Creates a file with one random key, which only the current user can read."""
    path = output_directory / "control-keys"
    path.unlink(missing_ok=True)
    path.touch(mode=0o600, exist_ok=False)
    path.write_text(f"router {secrets.token_hex(32)}\n")
    return path


def build_key_flags(flags: argparse.Namespace) -> list[str]:
    """Returns the workers' flags for the keys files."""
    paths = {"--api-keys-file": flags.api_keys_file, "--control-keys-file": flags.control_keys_file}
    key_flags = [f"{flag}={path}" for flag, path in paths.items() if path is not None]
    # Allows the KV events beside the keys. Their sockets are in a private directory.
    return [*key_flags, "--trusted-network"] if key_flags else []


def format_curl_command(router: Router, requires_key: bool) -> str:
    body = {
        "model": router.model_name,
        "messages": [{"role": "user", "content": "What is a caravan?"}],
        "max_tokens": 60,
    }
    url = f"http://{router.address}/v1/chat/completions"
    command = ["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    key_arguments = ' -H "Authorization: Bearer $CARAVAN_API_KEY"' if requires_key else ""
    return shlex.join(command) + key_arguments


def run_fleet(fleet: Fleet, flags: argparse.Namespace, worker_flags: list[str]) -> None:
    router_port = fleet.reserve_port(flags.port)
    prometheus_port = fleet.reserve_port(flags.prometheus_port)
    print("Starting; a model is downloaded on first use.", end=" ")
    print(f"The logs are in {fleet.output_directory}", flush=True)
    if flags.api_keys_file is not None and flags.control_keys_file is None:
        flags.control_keys_file = create_control_keys_file(fleet.output_directory)
    peer_flags = ["--kv-peer-key-file", flags.control_keys_file] if flags.control_keys_file else []
    workers = fleet.start_workers(
        REPOSITORY_ROOT / "build/caravan",
        [*worker_flags, *build_key_flags(flags)],
        decode_flags=peer_flags if flags.disaggregate else None,
    )
    router = fleet.start_router(workers, ["--policy", flags.policy], router_port)
    prometheus_address = fleet.start_prometheus(workers, router, prometheus_port)

    print(f"\nOpenAI API  http://{router.address}/v1\nPrometheus  http://{prometheus_address}")
    for worker_number, worker in enumerate(workers, 1):
        addresses = f"clients {worker.client_address}, control {worker.control_address}"
        print(f"Worker {worker_number}    {addresses}, HTTP {worker.http_address}")
    curl_command = format_curl_command(router, requires_key=flags.api_keys_file is not None)
    print(f"\n{curl_command}\n\nCtrl-C stops all processes.", flush=True)
    fleet.wait_until(lambda: False, "Ctrl-C", poll_interval_seconds=0.5)


def main() -> None:
    flags, worker_flags = parse_flags()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        with Fleet(REPOSITORY_ROOT / "build/fleet") as fleet:
            run_fleet(fleet, flags, worker_flags)
    except KeyboardInterrupt:
        print("\nStopped.")
    except ProcessError as error:
        sys.exit(f"fleet: {error}")


if __name__ == "__main__":
    main()
