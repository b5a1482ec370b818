"""TLS and client certificates."""

import codecs

from grpc import StatusCode

from tests.support.system_test_case import (
    GENERATE_XX_COMMAND,
    run_caravan,
)
from tests.support.tls_test_case import Identity, TlsTestCase


class TlsTest(TlsTestCase):
    def test_both_ports_require_tls_and_pem_files_may_have_crlf_and_byte_order_mark(self):
        credentials = self.create_credentials()
        for path in self.server_identity:
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().strip().replace(b"\n", b"\r\n"))
        keys_path = self.write_file("keys", "a-key")
        server = self.start_server(
            *self.tls_flags, "--api-keys-file", keys_path, "--trusted-network"
        )
        self.assertEqual(server.check_health(credentials=credentials), [True, True])
        with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
            server.create_inference_stub(credentials=credentials).GetModelInfo()
        with self.assert_rpc_error(StatusCode.UNAVAILABLE):
            server.create_inference_stub("a-key").GetModelInfo()
        with self.assert_rpc_error(StatusCode.UNAVAILABLE):
            server.create_control_stub().ClearKvCache()

        client_flags = ("--address", server.client_address, "--api-key-file", keys_path)
        generate_command = (*GENERATE_XX_COMMAND, *client_flags)
        self.assertEqual(run_caravan(*generate_command, *self.trust_server_flags).stdout, "xx\n")
        bench_command = ("bench", "--workload", "solo", *client_flags)
        run_caravan(*bench_command, *self.trust_server_flags).check_returncode()
        unrelated_ca_path = self.create_identity("unrelated").certificate_path
        for invalid_flags in [(), ("--tls",), ("--tls-ca", unrelated_ca_path)]:
            self.assertIn("--tls flags", run_caravan(*generate_command, *invalid_flags).stderr)

    def test_each_port_accepts_only_its_ca_and_each_certificate_is_a_tenant(self):
        client_ca, control_ca = self.create_identity("clients"), self.create_identity("operators")
        first_client = self.create_identity("first", client_ca)
        second_client = self.create_identity("second", client_ca)
        operator = self.create_identity("operator", control_ca)
        ca_flags = (
            *("--client-ca", client_ca.certificate_path),
            *("--control-client-ca", control_ca.certificate_path),
        )
        server = self.start_server(*self.tls_flags, *ca_flags)

        def connect_as(identity):
            return server.create_inference_stub(credentials=self.create_credentials(identity))

        for untrusted_identity in [None, operator, self.create_identity("self-signed")]:
            with self.assert_rpc_error(StatusCode.UNAVAILABLE):
                connect_as(untrusted_identity).GetModelInfo()
        control = server.create_control_stub(credentials=self.create_credentials(first_client))
        with self.assert_rpc_error(StatusCode.UNAVAILABLE):
            control.ClearKvCache()

        for identity, expected_cached_tokens in [
            (first_client, 0),
            (second_client, 0),
            (first_client, 39),
            (self.create_identity("renewed", client_ca, "first", first_client.key_path), 39),
            (self.create_identity("same-subject", client_ca, "first"), 0),
            (self.create_identity("same-key", client_ca, key_path=first_client.key_path), 0),
        ]:
            response = connect_as(identity).Generate(prompt_token_ids=[1] * 40, max_tokens=1)
            self.assertEqual(response.usage.cached_tokens, expected_cached_tokens, identity)
        stats_command = ("stats", "--once", "--address", server.control_address)
        operator_flags = (*self.trust_server_flags, *operator.get_tls_flags())
        run_caravan(*stats_command, *operator_flags).check_returncode()

        wildcard_flags = ("--listen", "0.0.0.0:0", *self.tls_flags)
        self.assert_access_check_passes(*wildcard_flags, *ca_flags)
        self.assert_startup_fails(
            "has no authentication", *self.missing_model_flags, *wildcard_flags
        )

    def test_error_names_the_invalid_pem_file(self):
        certificate_path, key_path = self.server_identity
        other_key_path = self.create_identity("other").key_path
        truncated_path = self.write_file("chain.pem", (certificate_path.read_bytes() * 2)[:-100])
        for invalid_identity, expected_message in [
            (Identity(truncated_path, key_path), "chain.pem: certificate 2 is truncated"),
            (Identity(key_path, key_path), "server.key has no PEM certificate"),
            (Identity(certificate_path, certificate_path), "server.pem has no PEM private key"),
            (
                Identity(certificate_path, other_key_path),
                "other.key is not the key of the first certificate",
            ),
        ]:
            flags = invalid_identity.get_tls_flags()
            self.assert_startup_fails(expected_message, *flags)
            result = run_caravan(*GENERATE_XX_COMMAND, "--address", "127.0.0.1:0", *flags)
            self.assertIn(expected_message, result.stderr)
        self.assert_startup_fails("--tls-cert requires --tls-key", "--tls-cert", certificate_path)
        self.assert_startup_fails(
            "--client-ca requires --tls-cert", "--client-ca", certificate_path
        )
