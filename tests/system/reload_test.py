"""Reloading keys and certificates with SIGHUP."""

import re
import shutil
import signal

from grpc import StatusCode

from tests.support.system_test_case import LONG_RUNNING_REQUEST, SystemTestCase, wait_until
from tests.support.tls_test_case import TlsTestCase

RELOAD_SUCCEEDED = "^Reloaded the credentials"
RELOAD_FAILED = "^Cannot reload the credentials.*"


def reload_credentials(server):
    """Sends SIGHUP, and returns the message that reports the result."""

    def list_results():
        return re.findall(r"(?:Reloaded|Cannot reload) the credentials.*\n", server.read_log())

    previous_count = len(list_results())
    server.popen.send_signal(signal.SIGHUP)
    return wait_until(lambda: list_results()[previous_count:])[0]


def count_cached_tokens(client):
    return client.Generate(prompt_token_ids=[1] * 40, max_tokens=1).usage.cached_tokens


class KeyReloadTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        self.keys_path = self.write_file("keys", "one\ntwo\nalice old\n")
        self.control_keys_path = self.write_file("control-keys", "operator\nrouter\n")
        self.server = self.start_server(
            *("--api-keys-file", self.keys_path, "--control-keys-file", self.control_keys_path),
            *("--max-batch-size", 2),
        )

    def test_tenants_keep_their_identities_and_a_removed_key_is_rejected(self):
        clients = {
            key: self.server.create_inference_stub(key) for key in ("one", "two", "old", "new")
        }
        self.assertEqual([count_cached_tokens(clients[key]) for key in ("one", "old")], [0, 0])
        self.keys_path.write_text("alice new\ntwo\none\n")
        self.assertRegex(reload_credentials(self.server), RELOAD_SUCCEEDED)
        cached_counts = [count_cached_tokens(clients[key]) for key in ("two", "one", "new")]
        self.assertEqual(cached_counts, [0, 39, 39])
        with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
            clients["old"].GetModelInfo()
        self.assertEqual(self.server.get_metric("caravan_tenant_prompt_tokens_total", "alice"), 80)

    def test_open_generation_finishes_after_its_key_is_removed(self):
        with self.server.suspend_engine_thread():
            client = self.server.create_inference_stub("old")
            stream = client.GenerateStream(prompt="a", max_tokens=20, ignore_eos=True)
            wait_until(lambda: self.server.get_metric("caravan_open_bytes"))
            self.keys_path.write_text("one\n")
            self.assertRegex(reload_credentials(self.server), RELOAD_SUCCEEDED)
        self.assertEqual(list(stream)[-1].usage.output_tokens, 20)

    def test_subscription_ends_only_if_its_key_is_removed(self):
        retained_subscription, revoked_subscription = (
            self.server.create_control_stub(key).SubscribeKvEvents()
            for key in ("operator", "router")
        )
        for subscription in (retained_subscription, revoked_subscription):
            next(subscription)
        self.control_keys_path.write_text("operator\n")
        self.assertRegex(reload_credentials(self.server), RELOAD_SUCCEEDED)
        count_cached_tokens(self.server.create_inference_stub("one"))
        self.assertIn("stored", str(next(retained_subscription)))
        with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
            for batch in revoked_subscription:
                self.assertNotIn("stored", str(batch))

    def test_invalid_file_keeps_all_previous_keys_and_is_logged(self):
        self.control_keys_path.write_text("operator\nadded\n")
        for contents, expected_pattern in [
            ("", "keys has no keys"),
            ("one\nSECRET a b\n", "keys, line 2: "),
            ("operator\n", "a key is in both --api-keys-file and --control-keys-file"),
            (None, "keys.*No such file"),
        ]:
            if contents is None:
                self.keys_path.unlink()
            else:
                self.keys_path.write_text(contents)
            self.assertRegex(reload_credentials(self.server), RELOAD_FAILED + expected_pattern)
            self.server.create_inference_stub("two").GetModelInfo()
            self.server.create_control_stub("router").ClearKvCache()
            with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
                self.server.create_control_stub("added").ClearKvCache()
        self.assertNotIn("SECRET", self.server.read_log())


class CertificateReloadTest(TlsTestCase):
    def test_new_connections_get_the_new_certificate_and_open_streams_continue(self):
        server = self.start_server(*self.tls_flags, "--max-batch-size", 2)
        old_credentials = self.create_credentials()
        old_client = server.create_inference_stub(credentials=old_credentials)
        stream = old_client.GenerateStream(**LONG_RUNNING_REQUEST)
        self.addCleanup(stream.cancel)
        next(stream)

        new_identity = self.create_identity("new")
        shutil.copy(new_identity.certificate_path, self.server_identity.certificate_path)
        self.assertRegex(reload_credentials(server), RELOAD_FAILED + "is not the key of")
        self.assertEqual(server.check_health(credentials=old_credentials), [True, True])

        shutil.copy(new_identity.key_path, self.server_identity.key_path)
        self.assertRegex(reload_credentials(server), RELOAD_SUCCEEDED)
        self.assertEqual(server.check_health(credentials=self.create_credentials()), [True, True])
        with self.assert_rpc_error(StatusCode.UNAVAILABLE):
            server.create_inference_stub(credentials=old_credentials).GetModelInfo()
        old_client.GetModelInfo()
        self.assertEqual(server.get_metric("caravan_finished_requests_total"), 0)
        next(stream)

    def test_removed_ca_is_rejected_on_existing_connections_too(self):
        removed_ca, retained_ca, added_ca = map(self.create_identity, ("ca-1", "ca-2", "ca-3"))
        intermediate_ca = self.create_identity("intermediate", retained_ca)

        def write_ca_file(*authorities):
            pems = [authority.certificate_path.read_bytes() for authority in authorities]
            return self.write_file("ca.pem", b"".join(pems))

        def connect_with_certificate_from(issuer):
            identity = self.create_identity("client", issuer)
            if issuer == intermediate_ca:
                with identity.certificate_path.open("ab") as chain_file:
                    chain_file.write(issuer.certificate_path.read_bytes())
            return server.create_inference_stub(credentials=self.create_credentials(identity))

        ca_path = write_ca_file(removed_ca, retained_ca)
        server = self.start_server(*self.tls_flags, "--client-ca", ca_path)
        self.assertEqual(server.control_address, "")
        clients = list(
            map(connect_with_certificate_from, (removed_ca, retained_ca, intermediate_ca))
        )
        self.assertEqual(list(map(count_cached_tokens, clients)), [0, 0, 0])

        write_ca_file(retained_ca, added_ca)
        for _ in range(2):
            self.assertRegex(reload_credentials(server), RELOAD_SUCCEEDED)
            with self.assert_rpc_error(StatusCode.UNAUTHENTICATED, "no longer trusted"):
                clients[0].GetModelInfo()
            self.assertEqual(list(map(count_cached_tokens, clients[1:])), [39, 39])
        connect_with_certificate_from(added_ca).GetModelInfo()
        with self.assert_rpc_error(StatusCode.UNAVAILABLE):
            connect_with_certificate_from(removed_ca).GetModelInfo()
