"""Authentication with API keys, and the format of a key file."""

import os
import socket

from grpc import StatusCode

from deploy.fleet.fleet import Fleet
from tests.support.file_encodings import BYTE_ORDER_MARK, encode_windows_text
from tests.support.system_test_case import (
    BINARY,
    GENERATE_XX_COMMAND,
    TIMEOUT_SECONDS,
    SystemTestCase,
    run_caravan,
)


class AuthenticationTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        self.api_keys_path = self.write_file("keys", "alice first-key\nsecond-key\n")
        self.control_keys_path = self.write_file("control-keys", "control-key\n")
        self.server = self.start_server(
            "--api-keys-file", self.api_keys_path, "--control-keys-file", self.control_keys_path
        )

    def test_every_method_except_health_checks_requires_a_key_of_its_port(self):
        server = self.server
        for create_stub, other_port_key in [
            (server.create_inference_stub, "control-key"),
            (server.create_control_stub, "first-key"),
            (server.create_trtllm_stub, "first-key"),
        ]:
            for key in [None, "", "alice", "first-keys", "FIRST-KEY", other_port_key]:
                stub = create_stub(key)
                for method_name in set(stub.service.methods_by_name) - {"HealthCheck"}:
                    with (
                        self.subTest(method_name, key=key),
                        self.assert_rpc_error(StatusCode.UNAUTHENTICATED),
                    ):
                        next(stub.call_method(method_name))
        rejected_count = server.get_metric("caravan_refused_calls_total", "unauthenticated")
        self.assertEqual(rejected_count, 19 * 6)  # Methods times invalid keys.
        self.assertEqual(server.check_health(), [True, True])
        self.assertEqual(server.create_trtllm_stub().HealthCheck().status, "OK")
        for key in ["first-key", "second-key"]:
            self.assertEqual(server.create_inference_stub(key).GetModelInfo().vocab_size, 503)
        self.assertEqual(server.create_control_stub("control-key").ClearKvCache().dropped_blocks, 0)

    def test_key_of_a_malformed_message_does_not_authenticate_the_next_call(self):
        client = self.server.create_inference_stub("first-key")
        for malformed_message in [b"\xff\xff", b"\x0a\x01\xff"]:
            with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT):
                client.send_bytes("Generate", malformed_message)
            with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
                self.server.create_inference_stub().Generate(prompt="a")

    def test_each_client_command_sends_its_key(self):
        client_flags = ("--address", self.server.client_address)
        control_flags = ("--address", self.server.control_address)
        for command, key_path in [
            ((*GENERATE_XX_COMMAND, *client_flags), self.api_keys_path),
            (("bench", "--workload", "solo", *client_flags), self.api_keys_path),
            (("stats", "--once", *control_flags), self.control_keys_path),
        ]:
            self.assertIn("--api-key-file", run_caravan(*command).stderr)
            run_caravan(*command, "--api-key-file", key_path).check_returncode()
        environment = os.environ | {"CARAVAN_API_KEY": "second-key\r"}
        result = run_caravan(*GENERATE_XX_COMMAND, *client_flags, env=environment)
        self.assertEqual(result.stdout, "xx\n")

        subscriber = self.start_process(
            BINARY, "events", *control_flags, "--api-key-file", self.control_keys_path
        )
        self.assertRegex(
            subscriber.wait_for_log(r"[^\n]*\n", TIMEOUT_SECONDS)[0], "created|cleared"
        )


class ControlPortTest(SystemTestCase):
    def test_control_port_is_closed_if_only_the_client_port_has_credentials(self):
        port = self.enterContext(Fleet(self.temp_directory)).reserve_port()
        flags = (
            *("--api-keys-file", self.write_file("keys", "a-key")),
            *("--control-listen", f"127.0.0.1:{port}"),
        )
        server = self.start_server(*flags)
        self.assertRegex(
            server.read_log(), "control port is closed.*--control-keys-file.*--trusted-network"
        )
        with self.assertRaises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))

        control = self.start_server(*flags, "--trusted-network").create_control_stub()
        self.assertEqual(control.ClearKvCache().dropped_blocks, 0)


class KeyFileTest(SystemTestCase):
    def test_key_in_both_files_or_empty_path_is_rejected(self):
        path = self.write_file("keys", "first-key\nsecond-key\n")
        self.assert_startup_fails(
            "a key is in both", "--api-keys-file", path, "--control-keys-file", path
        )
        self.assert_startup_fails("--api-keys-file: File does not exist", "--api-keys-file", "")

    def test_line_endings_comments_and_byte_order_marks_do_not_change_the_keys(self):
        for contents in [
            encode_windows_text("one\ntwo"),
            "one\rtwo\r",
            "\n# The tenants\n\t alice \tone \n#three\ntwo\n\n",
            f"{BYTE_ORDER_MARK}one\n{BYTE_ORDER_MARK}two\n",
        ]:
            path = self.write_file("my keys", contents)
            server = self.start_server("--api-keys-file", path)
            for key in ["one", "two"]:
                self.assertEqual(server.create_inference_stub(key).GetModelInfo().vocab_size, 503)
            for key in ["", "#three", "three"]:
                with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
                    server.create_inference_stub(key).GetModelInfo()
            flags = ("--address", server.client_address, "--api-key-file", path, "--max-tokens", 1)
            run_caravan("generate", "a", *flags).check_returncode()

    def test_malformed_file_is_rejected_without_printing_its_contents(self):
        for contents, expected_pattern in [
            (b"", "has no keys"),
            (b"\r\n# SECRET\r\n", "has no keys"),
            ("SECRET\r\n".encode("utf-16"), "is not encoded as UTF-8"),
            (b"one\n\nSECRET # mine\n", "line 3: expected KEY or TENANT KEY"),
            (b'"SECRET"', "line 1: "),
            (b"SECRET,two", "line 1: "),
        ]:
            path = self.write_file("keys", contents)
            stderr = self.assert_startup_fails(expected_pattern, "--api-keys-file", path)
            self.assertNotIn("SECRET", stderr)
