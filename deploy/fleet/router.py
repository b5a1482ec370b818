"""Runs vllm-router for Caravan workers, behind nginx. Other flags go to `vllm-router`.

vllm-router lets any client add and remove workers, so it listens on loopback, and nginx forwards
only the paths of the workers' own API. Neither holds a key: the workers check each client's.
"""

import argparse
import json
import os
import shutil
import signal
import string
import subprocess
import sys
import tempfile
import urllib.parse
from pathlib import Path

from deploy.fleet.ipc_relay import convert_to_tcp
from deploy.fleet.launcher import LOOPBACK_HOST, reserve_port

DEFAULT_ROUTER_FLAGS = (
    # With the default intervals, a restarted worker gets no requests for a minute or more.
    "--worker-startup-check-interval=1",
    "--health-check-interval-secs=1",
    "--cb-timeout-duration-secs=1",
    # nginx repeats a failed request, and the circuit breaker then selects another worker.
    "--disable-retries",
    "--cb-failure-threshold=2",
)
NUM_REQUEST_ATTEMPTS = 8


def parse_flags() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="router", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--worker",
        action="append",
        required=True,
        type=parse_worker,
        metavar="URL,EVENTS,REPLAY",
        help="A worker's --http-listen URL, --kv-events-zmq and --kv-events-replay; repeatable",
    )
    parser.add_argument(
        "--prefill-worker",
        action="append",
        default=[],
        type=parse_worker,
        metavar="URL,EVENTS,REPLAY",
        help="Compute prompts on this worker, and only outputs on each --worker; repeatable",
    )
    parser.add_argument("--model", required=True, help="The workers' served model name")
    parser.add_argument("--tokens-per-block", type=int, default=32, help="As on the workers [32]")
    parser.add_argument("--policy", default="kv_aware", help="The routing policy [%(default)s]")
    parser.add_argument("--host", default=LOOPBACK_HOST, help="The API's host [%(default)s]")
    parser.add_argument("--port", type=int, default=30000, help="The API's port [%(default)s]")
    return parser.parse_known_args()


def parse_worker(text: str) -> list[str]:
    fields = text.split(",")
    if len(fields) != 3 or not fields[0].startswith("http://"):
        raise argparse.ArgumentTypeError(f"expected http://HOST:PORT,EVENTS,REPLAY, got {text!r}")
    return fields


def build_router_command(flags: argparse.Namespace, port: int) -> list[str]:
    urls = [url for url, _, _ in flags.prefill_worker or flags.worker]
    # vllm-router forwards a chat's JSON unchanged only if it has encoders for images; otherwise it
    # drops the members that it cannot parse. A worker takes that role, and rejects the images.
    # Listing the workers as consumers makes the router refuse to add any other worker.
    encoder_config = {
        "encoder_urls": urls,
        "consumer_zmq_addrs": {url: f"tcp://{urllib.parse.urlsplit(url).netloc}" for url in urls},
    }
    command = [sys.executable, "-P", "-m", "vllm_router.launch_router", *DEFAULT_ROUTER_FLAGS]
    command += [f"--host={LOOPBACK_HOST}", f"--port={port}", f"--policy={flags.policy}"]
    command += [f"--epd-config={json.dumps(encoder_config)}"]
    if not flags.prefill_worker:
        event_flags = build_event_flags(flags, flags.worker, "--kv-event-source")
        return [*command, "--worker-urls", *urls, *event_flags]
    command += ["--vllm-pd-disaggregation", "--decode-policy=least_load"]
    command += [f"--prefill={url}" for url, _, _ in flags.prefill_worker]
    command += [f"--decode={url}" for url, _, _ in flags.worker]
    return [*command, *build_event_flags(flags, flags.prefill_worker, "--pd-kv-events")]


def build_event_flags(
    flags: argparse.Namespace, workers: list[list[str]], source_flag: str
) -> list[str]:
    if flags.policy != "kv_aware":
        return []
    event_flags = [f"--kv-event-model={flags.model}"]
    event_flags += [f"--kv-event-block-size={flags.tokens_per_block}"]
    for url, events_endpoint, replay_endpoint in workers:
        event_flags += [f"{source_flag}={url}={convert_to_tcp(events_endpoint)}"]
        event_flags += [f"--kv-event-replay-source={url}={convert_to_tcp(replay_endpoint)}"]
        event_flags += [f"--kv-event-topic={url}=kv@{flags.model}"]
    return event_flags


def build_upstream_settings(flags: argparse.Namespace, router_port: int) -> dict[str, str]:
    """Returns the values of nginx.conf's names for the servers that it forwards to."""
    router_servers = f"server {LOOPBACK_HOST}:{router_port} max_fails=0; " * NUM_REQUEST_ATTEMPTS
    if not flags.prefill_worker:
        return {
            "router_servers": router_servers,
            "query_servers": router_servers,
            "health_path": "/readiness",
        }
    addresses = [urllib.parse.urlsplit(url).netloc for url, _, _ in flags.worker]
    backup_servers = "".join(f"server {address} max_fails=0 backup; " for address in addresses)
    return {
        "router_servers": router_servers + backup_servers,
        "query_servers": "".join(f"server {address} max_fails=0; " for address in addresses),
        "health_path": "/health",
    }


def build_nginx_command(flags: argparse.Namespace, router_port: int, directory: Path) -> list[str]:
    """Writes nginx's configuration to `directory`, which also receives its temporary files."""
    nginx = shutil.which("nginx", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin")
    if nginx is None:
        sys.exit("router: nginx was not found")
    template = string.Template(Path(__file__).with_name("nginx.conf").read_text())
    config = template.safe_substitute(
        # As root, nginx would switch to a user that cannot write to `directory`.
        user_directive="user root;" if os.geteuid() == 0 else "",
        listen_address=f"{flags.host}:{flags.port}",
        **build_upstream_settings(flags, router_port),
    )
    (directory / "nginx.conf").write_text(config)
    return [nginx, "-e", "stderr", "-p", str(directory), "-c", "nginx.conf"]


def start_process(command: list[str], parent_death_signal: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(["setpriv", "--pdeathsig", parent_death_signal, *command])


def main() -> None:
    flags, router_flags = parse_flags()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with reserve_port() as reservation, tempfile.TemporaryDirectory() as directory:
        router_port = reservation.getsockname()[1]
        # SIGKILL would leave nginx's worker process running.
        nginx = start_process(build_nginx_command(flags, router_port, Path(directory)), "TERM")
        router = start_process([*build_router_command(flags, router_port), *router_flags], "KILL")
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            sys.exit(f"router: {'vllm-router' if nginx.poll() is None else 'nginx'} has exited")
        except KeyboardInterrupt:
            pass
        finally:
            nginx.send_signal(signal.SIGQUIT)  # Finishes the open requests.
            nginx.wait()
            router.kill()
            router.wait()


if __name__ == "__main__":
    main()
