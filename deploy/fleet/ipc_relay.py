"""Relays a loopback port to a Unix socket, for vllm-router, which accepts only tcp:// endpoints."""

import contextlib
import os
import socket
import socketserver
import threading
from pathlib import Path

from deploy.fleet.launcher import LOOPBACK_HOST

RECEIVE_BUFFER_BYTES = 1 << 18


def find_peer_uid(connection: socket.socket) -> int | None:
    """Returns the user who owns the other end of a loopback connection, if it is established."""
    expected_addresses = [
        f"{int.from_bytes(socket.inet_aton(host), 'little'):08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    ]
    for line in Path("/proc/net/tcp").read_text().splitlines():
        _, local_address, remote_address, state, _, _, _, uid, *_ = line.split()
        # The kernel lists a closed socket as root's, so only the state ESTABLISHED counts.
        if [local_address, remote_address] == expected_addresses and state == "01":
            return int(uid)
    return None


def copy_stream(source: socket.socket, destination: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(RECEIVE_BUFFER_BYTES):
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


class IpcRelay(socketserver.ThreadingTCPServer):
    """Serves only this user's processes, as the Unix socket at `path` does."""

    daemon_threads = True

    def __init__(self, path: str) -> None:
        super().__init__((LOOPBACK_HOST, 0), socketserver.BaseRequestHandler)
        self.endpoint = f"tcp://{LOOPBACK_HOST}:{self.server_address[1]}"
        self._path = path
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        """Runs on a thread of its own. The connection is closed when it returns."""
        assert isinstance(request, socket.socket)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as worker:
            if find_peer_uid(request) != os.geteuid():
                return
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            worker.connect(self._path)
            thread = threading.Thread(target=copy_stream, args=(request, worker), daemon=True)
            thread.start()
            copy_stream(worker, request)
            thread.join()


def convert_to_tcp(endpoint: str) -> str:
    """Starts a relay if `endpoint` is ipc://PATH, and returns a tcp:// endpoint."""
    path = endpoint.removeprefix("ipc://")
    return endpoint if path == endpoint else IpcRelay(path).endpoint
