"""A minimal HTTP client for local servers. It ignores the proxy environment variables."""

import contextlib
import http.client
import json
from collections.abc import Iterator

TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def send_request(
    address: str, path: str, body: object = None, headers: dict[str, str] | None = None
) -> Iterator[http.client.HTTPResponse]:
    """Sends a GET, or a POST of `body` as JSON if `body` is not None."""
    method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
    headers = {"Content-Type": "application/json", "Connection": "close", **(headers or {})}
    connection = http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)
    with contextlib.closing(connection):
        connection.request(method, path, payload, headers)
        with connection.getresponse() as response:
            yield response


def fetch_text(address: str, path: str) -> str:
    """Returns the response body, or "" if the connection fails or the status is not 200."""
    with contextlib.suppress(ConnectionError), send_request(address, path) as response:
        if response.status == http.HTTPStatus.OK:
            return response.read().decode()
    return ""
