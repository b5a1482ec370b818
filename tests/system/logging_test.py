"""The log's levels and formats, and a server whose standard error is blocked, broken or closed."""

import contextlib
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import grpc
from grpc import StatusCode

from tests.support.grpc_stub import Stub
from tests.support.system_test_case import (
    TIMEOUT_SECONDS,
    SystemTestCase,
    run_command,
    wait_until,
)
from tests.support.tls_test_case import TlsTestCase

REQUEST = {"prompt": "a", "max_tokens": 1}
NON_UTF8_REQUEST_BYTES = b"\x0a\x01\xff"


def fill_pipe(write_descriptor):
    """Makes the next write to an empty pipe block."""
    os.write(write_descriptor, b"\n" * fcntl.fcntl(write_descriptor, fcntl.F_GETPIPE_SZ))


def list_listening_addresses(process_id):
    """Returns the loopback TCP addresses on which the process listens."""
    process_directory = Path(f"/proc/{process_id}")
    open_files = []
    for path in (process_directory / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            open_files.append(os.readlink(path))
    listen_state = "0A"
    rows = [line.split() for line in (process_directory / "net/tcp").read_text().splitlines()]
    return [
        f"127.0.0.1:{int(row[1].split(':')[1], 16)}"
        for row in rows
        if row[3] == listen_state and f"socket:[{row[9]}]" in open_files
    ]


class StandardErrorTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        read_descriptor, self.write_descriptor = os.pipe()
        self.log_reader = self.enterContext(os.fdopen(read_descriptor))
        self.addCleanup(os.close, self.write_descriptor)

    def spawn_server(self, *flags, command_prefix=()):
        """Starts a server whose standard error is the pipe, and sets `self.client_address`."""
        # The port stays reserved, because a socket that does not listen shares it.
        reservation = self.enterContext(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        self.client_address = f"127.0.0.1:{reservation.getsockname()[1]}"
        command = self.build_serve_command("--listen", self.client_address, *flags)
        process = subprocess.Popen([*command_prefix, *command], stderr=self.write_descriptor)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def connect_client(self, process, api_key=None):
        def is_listening():
            self.assertIsNone(process.poll())
            return self.client_address in list_listening_addresses(process.pid)

        wait_until(is_listening)
        return Stub(self.client_address, "caravan.v1.Inference", api_key)

    def assert_sigterm_exits_with_0(self, process):
        process.terminate()
        self.assertEqual(process.wait(TIMEOUT_SECONDS), 0)

    def test_blocked_pipe_does_not_block_startup_requests_reload_or_shutdown(self):
        fill_pipe(self.write_descriptor)
        process = self.spawn_server("--api-keys-file", self.write_file("keys", "valid-key"))
        client = self.connect_client(process, "valid-key")
        anonymous_client = self.connect_client(process)
        for _ in range(311):
            with self.assertRaises(grpc.RpcError):
                anonymous_client.send_bytes("Generate", NON_UTF8_REQUEST_BYTES)
        process.send_signal(signal.SIGHUP)
        self.assertEqual(client.Generate(**REQUEST).usage.output_tokens, 1)
        self.assert_sigterm_exits_with_0(process)

    def test_blocked_pipe_does_not_block_an_exit_with_an_error(self):
        fill_pipe(self.write_descriptor)
        self.assertEqual(self.spawn_server(*self.missing_model_flags).wait(TIMEOUT_SECONDS), 1)
        self.assertGreater(self.spawn_server("--threads", "nan").wait(TIMEOUT_SECONDS), 1)

    def test_each_request_is_logged_or_counted_as_dropped(self):
        fill_pipe(self.write_descriptor)
        process = self.spawn_server()
        client = self.connect_client(process)
        # Each byte of `request_id` is logged as six bytes, so the lines exceed the queue's 4 MiB.
        request_count = 800
        for _ in range(request_count):
            client.Generate(**REQUEST, request_id="\x01" * 1000)
        logged_count = dropped_count = 0
        while logged_count + dropped_count < request_count:
            line = self.log_reader.readline()
            logged_count += "request_id=" in line
            dropped_count += sum(map(int, re.findall(r"dropped_lines=(\d+)", line)))
        self.assertGreater(dropped_count, 0)
        self.assertEqual(logged_count + dropped_count, request_count)
        self.assert_sigterm_exits_with_0(process)

    def test_reader_exit_sighup_and_sigpipe_during_and_after_loading_are_not_fatal(self):
        # Reading a FIFO blocks the server until the writer closes it.
        config_path = self.temp_directory / "serve.toml"
        tokenizer_path = self.model_directory / "tokenizer.json"
        contents_by_path = {config_path: b"", tokenizer_path: tokenizer_path.read_bytes()}
        tokenizer_path.unlink()
        for path in contents_by_path:
            os.mkfifo(path)
        process = self.spawn_server("--config", config_path)
        self.log_reader.close()

        def send_signals():
            process.send_signal(signal.SIGHUP)
            process.send_signal(signal.SIGPIPE)

        for path, contents in contents_by_path.items():
            with path.open("wb") as fifo:
                send_signals()
                fifo.write(contents)
        client = self.connect_client(process)
        send_signals()
        self.assertEqual(client.Generate(**REQUEST).usage.output_tokens, 1)
        self.assert_sigterm_exits_with_0(process)

    def test_closed_descriptor_is_not_reused_for_a_socket(self):
        process = self.spawn_server(command_prefix=("sh", "-c", 'exec "$@" 2>&-', "sh"))
        self.assertEqual(self.connect_client(process).Generate(**REQUEST).usage.output_tokens, 1)
        self.assertEqual(os.readlink(f"/proc/{process.pid}/fd/2"), "/dev/null")
        self.assert_sigterm_exits_with_0(process)


class LogContentTest(TlsTestCase):
    def stop_and_read_log_lines(self, server):
        self.assertEqual(server.stop(TIMEOUT_SECONDS), 0)
        return server.read_log().splitlines()

    def test_calls_without_a_key_log_nothing(self):
        server = self.start_server("--api-keys-file", self.write_file("keys", "valid-key"))
        client = server.create_inference_stub()
        for _ in range(100):
            with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
                client.send_bytes("Generate", NON_UTF8_REQUEST_BYTES)
        lines = self.stop_and_read_log_lines(server)
        self.assertIn("Listening on", lines[-2])
        self.assertIn("Shutting down", lines[-1])

    def test_repeated_tls_handshake_failure_is_logged_once(self):
        server = self.start_server(*self.tls_flags)
        host, port = server.client_address.split(":")
        for _ in range(100):
            with socket.create_connection((host, port), TIMEOUT_SECONDS) as connection:
                connection.sendall(b"This is not a TLS record.")
                with contextlib.suppress(ConnectionResetError):
                    connection.makefile("rb").read()
        lines = self.stop_and_read_log_lines(server)
        self.assertEqual(sum("gRPC: " in line for line in lines), 1, lines)

    def test_json_format_applies_to_every_line_and_preserves_a_request_id(self):
        server = self.start_server("--log-format", "json")
        request_id = '","level":"error"}\n`model` \u2028 é'
        server.create_inference_stub().Generate(**REQUEST, request_id=request_id)
        records = [json.loads(line) for line in self.stop_and_read_log_lines(server)]
        [request_record] = [record for record in records if "request_id" in record]
        self.assertEqual(request_record["request_id"], request_id)
        self.assertEqual(request_record["level"], "info")
        self.assertEqual(request_record["output_tokens"], 1)
        messages = [record["message"] for record in records]
        self.assertIn(f"Listening on {server.client_address}", messages)

        command = self.build_serve_command("--log-format", "json", *self.missing_model_flags)
        error_record = json.loads(run_command(*command).stderr.splitlines()[-1])
        self.assertEqual(error_record["level"], "error")
        self.assertIn("neither a directory", error_record["message"])

    def test_error_level_logs_only_the_addresses(self):
        server = self.start_server("--log-level", "error")
        server.create_inference_stub().Generate(**REQUEST)
        messages = [line.split(" ", 3)[3] for line in self.stop_and_read_log_lines(server)]
        expected_messages = [
            f"Metrics on {server.metrics_address}",
            f"Control port on {server.control_address}",
            f"Listening on {server.client_address}",
        ]
        self.assertEqual(messages, expected_messages)
