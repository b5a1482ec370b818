"""Model downloads, against a mock of the Hugging Face hub."""

import http.server
import os
import ssl

from tests.support.mock_hub import REPO_ID, HubTestCase, MockHub
from tests.support.system_test_case import check_output


class HubTest(HubTestCase):
    def test_revision_flag_selects_a_branch_tag_or_commit_online_and_offline(self):
        commit = self.push_model(10)
        self.push_model(11, "v1.0")
        self.push_model(12, "refs/pr/1")
        self.push_model(13, "main")
        for offline_value in ["0", "1"]:
            os.environ["HF_HUB_OFFLINE"] = offline_value
            self.hub.requests.clear()
            for eos_token_id, revision in enumerate([commit, "v1.0", "refs/pr/1"], start=10):
                self.assert_serves_commit(eos_token_id, "--revision", revision)
        self.assertEqual(self.hub.requests, [])
        self.assert_startup_fails('revision "main" is not cached', "--model", REPO_ID)
        self.assert_startup_fails("--revision applies only to a repository", "--revision", "v1.0")

    def test_rate_limited_request_is_retried(self):
        self.push_model(10, "main")
        self.hub.queued_responses.append((429, {"Retry-After": 1}))
        self.assert_serves_commit(10)
        self.assertEqual(self.hub.queued_responses, [])

    def test_ssl_cert_file_selects_the_trusted_certificates(self):
        certificate_path = self.temp_directory / "hub.pem"
        check_output(
            *["openssl", "req", "-x509", "-newkey", "ed25519", "-noenc", "-subj", "/CN=hub"],
            *["-addext", "subjectAltName=IP:127.0.0.1"],
            *["-keyout", certificate_path, "-out", certificate_path],
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate_path)
        self.hub = MockHub()
        self.hub.socket = context.wrap_socket(self.hub.socket, server_side=True)
        self.start_http_server(self.hub)
        self.push_model(10, "main")
        os.environ["HF_ENDPOINT"] = self.hub.endpoint.replace("http:", "https:")

        process = self.start_process(*self.build_serve_command("--model", REPO_ID))
        process.wait_for_log("certificate")
        process.kill()
        os.environ["SSL_CERT_FILE"] = str(certificate_path)
        self.assert_serves_commit(10)

    def test_token_is_not_forwarded_on_a_cross_host_redirect(self):
        received_authorizations = []

        class NotFoundHandler(http.server.BaseHTTPRequestHandler):
            def do_HEAD(self):
                received_authorizations.append(self.headers["Authorization"])
                self.send_error(404)

        other_server = http.server.HTTPServer(("127.0.0.2", 0), NotFoundHandler)
        self.start_http_server(other_server)
        location = f"http://127.0.0.2:{other_server.server_port}/config.json"
        self.hub.queued_responses.append((302, {"Location": location}))
        os.environ["HF_TOKEN"] = "SECRET"
        stderr = self.assert_startup_fails("no such model.*token in HF_TOKEN", "--model", REPO_ID)
        self.assertEqual(received_authorizations, [None])
        self.assertNotIn("SECRET", stderr)
