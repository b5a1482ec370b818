"""Idle, frozen and excess connections, and keepalive pings."""

import signal
import socket
from pathlib import Path

from grpc import StatusCode

from deploy.fleet.http_client import fetch_text, send_request
from tests.support.grpc_stub import Stub
from tests.support.system_test_case import (
    BINARY,
    LONG_RUNNING_REQUEST,
    TIMEOUT_SECONDS,
    SystemTestCase,
    wait_until,
)

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
EMPTY_SETTINGS_FRAME = bytes.fromhex("000000 04 00 00000000")
PING_FRAME = bytes.fromhex("000008 06 00 00000000") + bytes(8)
PING_ACK_HEADER = bytes.fromhex("000008 06 01 00000000")


def count_established_connections(address):
    """Counts the connections that the server at `address` has not closed."""
    local_port_suffix = f":{int(address.split(':')[1]):04X}"
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return sum(fields[1].endswith(local_port_suffix) and fields[3] == "01" for fields in sockets)


class ConnectionsTest(SystemTestCase):
    def open_connection(self, address):
        host, port = address.split(":")
        return self.enterContext(socket.create_connection((host, int(port)), TIMEOUT_SECONDS))

    def test_idle_connections_and_incomplete_requests_do_not_block_a_scrape(self):
        address = self.start_server().metrics_address
        connections = [self.open_connection(address) for _ in range(300)]
        for connection in connections[-10:]:
            connection.sendall(b"GET /metrics HTTP/1.1\r\n")
        self.assertIn("caravan_requests_total", fetch_text(address, "/metrics"))
        # The scrape did not wait for these connections to time out.
        for connection in connections[-10:]:
            connection.sendall(b"\r\n")
            self.assertEqual(connection.recv(15), b"HTTP/1.1 200 OK")
        with send_request(address, "/other") as response:
            self.assertEqual(response.status, 404)

    def test_client_may_ping_at_any_rate(self):
        connection = self.open_connection(self.start_server().client_address)
        connection.sendall(HTTP2_PREFACE + EMPTY_SETTINGS_FRAME)
        with connection.makefile("rb") as stream:
            for _ in range(20):
                connection.sendall(PING_FRAME)
                header = None
                while header != PING_ACK_HEADER:
                    header = stream.read(len(PING_ACK_HEADER))
                    self.assertTrue(header, "the server closed the connection")
                    stream.read(int.from_bytes(header[:3]))

    def test_suspended_clients_are_disconnected_and_an_idle_subscriber_is_not(self):
        server = self.start_server("--stall-timeout", 1, "--max-batch-size", 1)
        subscribers = [
            self.start_process(BINARY, "stats", "--json", "--address", server.control_address)
            for _ in range(2)
        ]
        for subscriber in subscribers:
            subscriber.wait_for_log("iteration", TIMEOUT_SECONDS)
        self.addCleanup(subscribers[0].kill)
        subscribers[0].popen.send_signal(signal.SIGSTOP)
        # The server is idle, so only the unacknowledged ping reveals the suspended subscriber.
        wait_until(lambda: count_established_connections(server.control_address) == 1)

        # 256,000 steps, so that the request cannot end before the ping timeout.
        generate_flags = ("--json", "-n", 128, "--max-tokens", 2000, "--ignore-eos")
        client = self.start_process(
            BINARY, "generate", "a", "--address", server.client_address, *generate_flags
        )
        client.wait_for_log("token_ids", TIMEOUT_SECONDS)
        self.addCleanup(client.kill)
        client.popen.send_signal(signal.SIGSTOP)
        server.wait_for_metric("caravan_finished_requests_total", 1, "cancelled")
        wait_until(lambda: count_established_connections(server.client_address) == 0)
        self.assertIsNone(subscribers[1].get_failure())

    def test_oversized_health_check_without_a_key_closes_only_its_connection(self):
        keys_path = self.write_file("keys", "one\n")
        server = self.start_server("--api-keys-file", keys_path, "--max-batch-size", 1)
        stream = server.create_inference_stub("one").GenerateStream(**LONG_RUNNING_REQUEST)
        self.addCleanup(stream.cancel)
        next(stream)
        # gRPC's own size check would return RESOURCE_EXHAUSTED, after buffering the message.
        with self.assert_rpc_error(StatusCode.UNAVAILABLE):
            Stub(server.client_address, "grpc.health.v1.Health").send_bytes("Check", bytes(1 << 28))
        self.assertEqual(server.get_metric("caravan_finished_requests_total"), 0)

    def test_excess_connections_do_not_block_or_disconnect_another_tenant(self):
        keys_path = self.write_file("keys", "alice one\nbob two\n")
        server = self.start_server(
            *("--api-keys-file", keys_path, "--max-batch-size", 2),
            command_prefix=("prlimit", "--nofile=200:200"),
        )
        stream = server.create_inference_stub("one").GenerateStream(**LONG_RUNNING_REQUEST)
        self.addCleanup(stream.cancel)
        next(stream)

        for _ in range(300):
            # The server's first frame shows that it has accepted the connection.
            self.assertTrue(self.open_connection(server.client_address).recv(1))
        excess_clients = []
        for _ in range(300):
            excess_clients.append(server.create_inference_stub("two"))
            excess_clients[-1].GetModelInfo()
        server.create_inference_stub("one").GetModelInfo()
        self.assertEqual(server.get_metric("caravan_finished_requests_total"), 0)
