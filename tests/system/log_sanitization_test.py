"""The log, the metrics and error messages contain no secrets and escape untrusted text."""

import contextlib
import re

import grpc

from deploy.fleet.http_client import fetch_text
from tests.support.system_test_case import SystemTestCase


class LogSanitizationTest(SystemTestCase):
    def test_no_prompt_output_salt_or_key_appears_in_the_log_or_the_metrics(self):
        keys_path = self.write_file("keys", "SECRET-key")
        server = self.start_server("--api-keys-file", keys_path, "--trusted-network")
        fields = {"prompt": "SECRET prompt", "cache_salt": "SECRET salt", "stop": ["SECRET stop"]}
        client = server.create_inference_stub("SECRET-key")
        response = client.Generate(**fields, max_tokens=8, sampling={"logit_bias": {ord("Q"): 100}})
        self.assertEqual(response.outputs[0].text, "Q" * 8)

        diagnostics = ""
        for send_invalid_request in [
            lambda: client.Generate(**fields, n=-1),
            lambda: client.Generate(**fields, bad_words=["SECRET" * 1000]),
            lambda: client.Generate(prompt="SECRET " * 5000),
            lambda: server.create_inference_stub("SECRET-wrong").Generate(**fields),
            lambda: client.send_bytes("Generate", b"\x0a\x07SECRET\xff"),
        ]:
            with self.assertRaises(grpc.RpcError) as context:
                send_invalid_request()
            diagnostics += context.exception.details()
        diagnostics += fetch_text(server.metrics_address, "/metrics")
        diagnostics += str(server.create_control_stub().GetServerState())
        server.popen.terminate()
        server.wait_for_exit()
        diagnostics += server.read_log()
        self.assertIn("caravan_requests_total", diagnostics)
        self.assertNotRegex(diagnostics, "SECRET|QQQ")

    def test_model_name_is_escaped_in_log_lines_labels_and_errors(self):
        name = 'a"} 1\nforged \x1b[2J{}%s\\ é'
        escaped_name = 'a"} 1\\nforged \\x1b[2J{}%s\\ é'
        self.model_directory = self.model_directory.rename(self.temp_directory / name)
        server = self.start_server()
        client = server.create_inference_stub()
        self.assertIn(escaped_name, server.read_log())
        self.assertEqual(server.get_metric("caravan_max_batch_size", 'a\\"} 1\\nforged'), 128)
        self.assertEqual(client.GetModelInfo().model, str(self.model_directory))
        with contextlib.suppress(grpc.RpcError):
            client.send_bytes("Generate", b"\x0a\x01\xff")
        for line in server.read_log().splitlines():
            self.assertRegex(line, r"^\d{4}-\d\d-\d\d ")

        (self.model_directory / "config.json").unlink()
        self.assert_startup_fails(f"caravan: .*{re.escape(escaped_name)} has no config.json")
