"""A loopback TCP proxy that makes one side appear suspended, even in the middle of a message."""

import contextlib
import select
import socket
import threading


class FreezingProxy:
    """Forwards one connection to `server_address`, until the client has sent `num_bytes`.

    With `counts_download`, the limit applies to the bytes that the server sends instead.

    The proxy then neither reads nor writes, and keeps both sockets open until `close`.
    """

    def __init__(self, server_address, num_bytes, counts_download=False):
        host, port = server_address.rsplit(":", 1)
        self.is_frozen = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._counts_download = counts_download
        self._server = socket.create_connection((host, int(port)))
        self._sockets = [self._listener, self._server]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._thread = threading.Thread(target=self._relay_data, args=(num_bytes,), daemon=True)
        self._thread.start()

    def close(self):
        for open_socket in self._sockets:
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for open_socket in self._sockets:
            open_socket.close()

    def _relay_data(self, remaining_bytes):
        with contextlib.suppress(OSError):
            client, _ = self._listener.accept()
            self._sockets.append(client)
            while remaining_bytes > 0:
                source = select.select([self._server, client], [], [])[0][0]
                is_upload = source is client
                is_counted = is_upload != self._counts_download
                data = source.recv(min(remaining_bytes, 1 << 18) if is_counted else 1 << 18)
                if not data:
                    return
                (self._server if is_upload else client).sendall(data)
                remaining_bytes -= len(data) if is_counted else 0
            self.is_frozen.set()
