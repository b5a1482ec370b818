"""Validation of the listen addresses."""

from tests.support.system_test_case import (
    BINARY,
    GENERATE_XX_COMMAND,
    SystemTestCase,
    check_output,
    run_command,
)


class ListenAddressTest(SystemTestCase):
    def test_non_loopback_address_requires_keys_or_trusted_network(self):
        # No port opens, whatever the outcome.
        self.model_directory = self.temp_directory / "missing"
        client_key_flags = ("--api-keys-file", self.write_file("keys", "first-key\nsecond-key\n"))
        control_key_flags = ("--control-keys-file", self.write_file("control", "control-key\n"))
        for listen_flag, key_flags, other_port_key_flags in [
            ("--listen", client_key_flags, control_key_flags),
            ("--control-listen", control_key_flags, client_key_flags),
        ]:
            expected_pattern = f"no authentication; set .*{key_flags[0]}.*--trusted-network"
            for address in ["0.0.0.0:0", "[::]:0", "0:0"]:
                self.assert_startup_fails(
                    expected_pattern, listen_flag, address, *other_port_key_flags
                )
            stderr = self.assert_access_check_passes(listen_flag, "0.0.0.0:0", *key_flags)
            self.assertIn("in plaintext", stderr)
            self.assert_access_check_passes(listen_flag, "0.0.0.0:0", "--trusted-network")
            for address in ["localhost:0", "127.0.0.2:0", "[::1]:0"]:
                self.assert_access_check_passes(listen_flag, address)
            for address in ["50051", ":50051", "127.0.0.1:99999"]:
                self.assert_startup_fails("not a host:port", listen_flag, address)

    def test_second_server_cannot_bind_a_port_in_use(self):
        server = self.start_server()
        for flag, address in [
            ("--listen", server.client_address),
            ("--listen", server.client_address.replace("127.0.0.1", "localhost")),
            ("--control-listen", server.control_address),
            ("--metrics-listen", server.metrics_address),
        ]:
            self.assert_startup_fails(f"cannot listen on {address}: .*in use", flag, address)

    def test_every_port_serves_on_a_unix_socket_and_removes_it_at_exit(self):
        names = ("listen", "control-listen", "metrics-listen", "http-listen")
        paths = {name: self.temp_directory / name for name in names}
        server = self.start_server(*(f"--{name}=unix:{path}" for name, path in paths.items()))
        text = check_output(BINARY, *GENERATE_XX_COMMAND, "--address", server.client_address)
        self.assertEqual(text.strip(), "xx")
        check_output(BINARY, "stats", "--once", "--address", server.control_address)
        for name, route, expected_text in [
            ("metrics-listen", "metrics", "caravan_requests_total"),
            ("http-listen", "v1/models", "max_model_len"),
        ]:
            curl_flags = ("--noproxy", "*", "--unix-socket", paths[name])
            body = check_output("curl", *curl_flags, f"http://localhost/{route}")
            self.assertIn(expected_text, body)
        self.assertEqual(server.stop(), 0)
        self.assertEqual([path for path in paths.values() if path.exists()], [])

    def test_only_a_stale_unix_socket_is_replaced(self):
        file = self.write_file("file", "contents")
        self.assert_startup_fails("in use", f"--listen=unix:{file}")
        self.assertEqual(file.read_text(), "contents")
        flag = f"--listen=unix:{self.temp_directory}/socket"
        server = self.start_server(flag)
        self.assert_startup_fails("in use", flag)
        self.assertEqual(server.check_health(), [True, True])
        server.kill()
        self.assertEqual(self.start_server(flag).check_health(), [True, True])

    def test_error_names_the_unusable_metrics_address(self):
        server = self.start_server()
        for address in (server.metrics_address, "127.0.0.1", "127.0.0.1:99999"):
            result = run_command(*self.build_serve_command("--metrics-listen", address))
            self.assertEqual(result.returncode, 1)
            self.assertIn(f"--metrics-listen: cannot listen on {address}:", result.stderr)
