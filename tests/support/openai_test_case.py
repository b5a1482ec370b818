"""A system test fixture for the HTTP port, with the official `openai` client and raw requests."""

import contextlib
import json
import socket
import warnings

import openai

from deploy.fleet.http_client import send_request
from tests.support.grpc_stub import TIMEOUT_SECONDS
from tests.support.tls_test_case import TlsTestCase

MODEL_NAME = "test/tiny"

# With --max-batch-size 1, this request takes over 100,000 steps, so it stays open until cancelled.
LONG_COMPLETION = {"prompt": "a", "n": 128, "max_tokens": 2000, "ignore_eos": True}


def format_request(path, body, api_key=None):
    """Returns the bytes of a POST of `body` as JSON."""
    payload = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Authorization: Bearer {api_key}\r\n" if api_key else ""
    return f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload


def connect_to_port(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), TIMEOUT_SECONDS)


def fetch_json(server, path, body=None, headers=None):
    """Returns the status code, and the parsed body or None if the body is empty."""
    with send_request(server.http_address, path, body, headers) as response:
        return response.status, json.loads(response.read() or "null")


class OpenAiTestCase(TlsTestCase):
    def setUp(self):
        super().setUp()
        # The client marks /v1/completions as deprecated.
        self.enterContext(warnings.catch_warnings(action="ignore", category=DeprecationWarning))

    def start_http_server(self, *flags, **options):
        http_flags = ("--http-listen", "127.0.0.1:0", "--served-model-name", MODEL_NAME)
        return self.start_server(*http_flags, *flags, **options)

    def create_client(self, server, api_key="unused", tls_context=None):
        """The client neither retries nor uses a proxy."""
        client = openai.OpenAI(
            base_url=f"{'https' if tls_context else 'http'}://{server.http_address}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(verify=tls_context or False, trust_env=False),
        )
        return self.enterContext(client)

    def complete_text(self, client, stream=False, **fields):
        return client.completions.create(
            model=MODEL_NAME, prompt=fields.pop("prompt", "a"), stream=stream, extra_body=fields
        )

    def open_raw_request(self, server, path, body, api_key=None):
        """Sends a request, and returns its socket without reading the response."""
        connection = self.enterContext(connect_to_port(server.http_address))
        connection.sendall(format_request(path, body, api_key))
        return connection

    @contextlib.contextmanager
    def assert_api_error(self, expected_status, expected_pattern, expected_param=None):
        with self.assertRaises(openai.APIStatusError) as context:
            yield
        error = context.exception
        self.assertEqual(error.status_code, expected_status, error.body)
        self.assertEqual(set(error.body), {"message", "type", "param", "code"})
        self.assertRegex(error.body["message"], expected_pattern)
        if expected_param:
            self.assertEqual(error.param, expected_param)
