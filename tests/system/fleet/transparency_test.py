"""Through the router, a request gets the response that it gets from a worker, and needs a key."""

import json
import os
import re
import shutil
import socket
from pathlib import Path
from unittest import mock

from deploy.fleet.fleet import REPOSITORY_ROOT
from deploy.fleet.http_client import send_request
from deploy.fleet.ipc_relay import IpcRelay
from tests.support.chat_template import write_chat_template
from tests.support.fleet_test_case import FleetTestCase
from tests.support.metrics import scrape_metric
from tests.support.system_test_case import BINARY, TIMEOUT_SECONDS, check_output

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
BOS_TOKEN_ID = 1
# The members of a response that depend on the time or the cache.
VARIABLE_MEMBER_PATTERN = re.compile(r'"(created|cached_tokens)":\d+')


class FleetFixture(FleetTestCase):
    """A fleet with keys, whose model has Llama 2's tokenizer."""

    def setUp(self):
        super().setUp()
        config = json.loads((self.model_directory / "config.json").read_text())
        config_path = self.write_file(
            "config.json", json.dumps(config | {"vocab_size": 800, "eos_token_id": 2})
        )
        self.model_directory = self.temp_directory / "llama2"
        check_output(BINARY, "random-model", "--config", config_path, self.model_directory)
        shutil.copy(
            REPOSITORY_ROOT / "tests/data/tokenizers/llama2/tokenizer.json", self.model_directory
        )
        (self.model_directory / "tokenizer_config.json").unlink()
        write_chat_template(self.model_directory)
        self.keys_path = self.write_file("keys", "alice SECRET-1\nbob SECRET-2\n")
        self.start_workers("--api-keys-file", self.keys_path, "--trusted-network")
        self.start_router()


class TransparencyTest(FleetTestCase):
    """The tests share one fleet, since starting it takes longer than all of them."""

    @classmethod
    def setUpClass(cls):
        cls.fixture = FleetFixture()
        cls.addClassCleanup(cls.fixture.doCleanups)
        cls.fixture.setUp()

    def setUp(self):
        self.router, self.workers = self.fixture.router, self.fixture.workers

    def tearDown(self):
        """No client's request may open a circuit breaker, which would affect every tenant."""
        outcomes = (self.router.metrics_address, "vllm_router_cb_outcomes_total")
        self.assertEqual(sum(scrape_metric(*outcomes, '"failure"')), 0)

    def fetch(self, path, body, key="SECRET-1", address=None):
        headers = {"X-Request-Id": "request-1"}
        if key is not None:
            headers["Authorization"] = f"Bearer {key}"
        with send_request(address or self.router.address, path, body, headers) as response:
            return response.status, response.read().decode()

    def assert_same_response(self, path, body, expected_status=200):
        """Returns the text of the router's response."""
        status, text = self.fetch(path, body)
        direct_status, direct_text = self.fetch(path, body, address=self.workers[0].http_address)
        self.assertEqual((status, direct_status), (expected_status, expected_status), text)
        self.assertEqual(
            VARIABLE_MEMBER_PATTERN.sub("", text), VARIABLE_MEMBER_PATTERN.sub("", direct_text)
        )
        return text

    def fetch_choice(self, path, body):
        text = self.assert_same_response(path, body | {"return_token_ids": True})
        return json.loads(text)["choices"][0]

    def test_seed_determines_a_sampled_chat(self):
        choices = [
            self.fetch_choice(CHAT_PATH, CHAT | {"temperature": 1, "seed": seed})
            for seed in (7, 7, 7, 8)
        ]
        self.assertEqual([choice == choices[0] for choice in choices], [True, True, True, False])

    def test_logit_bias_bans_the_greedy_token(self):
        for path, body in [(CHAT_PATH, CHAT), (COMPLETIONS_PATH, {"prompt": "Hello"})]:
            greedy_body = body | {"temperature": 0}
            token_id = self.fetch_choice(path, greedy_body)["token_ids"][0]
            choice = self.fetch_choice(path, greedy_body | {"logit_bias": {token_id: -100}})
            self.assertNotIn(token_id, choice["token_ids"])

    def test_salts_and_tenants_share_no_blocks(self):
        body = {"prompt": list(range(100, 164)), "max_tokens": 1}

        def count_cached_tokens(fields, key="SECRET-1", address=None):
            text = self.fetch(COMPLETIONS_PATH, body | fields, key, address)[1]
            return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]

        for worker in self.workers:
            for fields in ({}, {"cache_salt": "a"}):
                count_cached_tokens(fields, address=worker.http_address)
        self.assertEqual(count_cached_tokens({"cache_salt": "a"}), 63)
        self.assertEqual(count_cached_tokens({"cache_salt": "b"}), 0)
        self.assertEqual(count_cached_tokens({}), 63)
        self.assertEqual(count_cached_tokens({}, key="SECRET-2"), 0)

    def test_completion_starts_with_bos_as_its_rendering_does(self):
        body = {"prompt": "Hello world", "temperature": 0}
        token_ids = self.fetch_choice(COMPLETIONS_PATH, body)["prompt_token_ids"]
        self.assertEqual(token_ids[0], BOS_TOKEN_ID)
        text = self.assert_same_response(
            f"{COMPLETIONS_PATH}/render", {"prompt": ["Hello world", [5, 6]]}
        )
        self.assertEqual(json.loads(text), [{"token_ids": token_ids}, {"token_ids": [5, 6]}])

    def test_logprobs_scoring_and_token_id_prompts_work(self):
        body = {"prompt": "Hello world", "temperature": 0, "max_tokens": 3}
        choice = self.fetch_choice(COMPLETIONS_PATH, body | {"logprobs": 1})
        self.assertEqual(len(choice["logprobs"]["top_logprobs"]), 3)
        choice = self.fetch_choice(
            COMPLETIONS_PATH, body | {"logprobs": 1, "echo": True, "max_tokens": 0}
        )
        self.assertEqual(len(choice["logprobs"]["token_logprobs"]), len(choice["prompt_token_ids"]))
        choice = self.fetch_choice(COMPLETIONS_PATH, body | {"prompt": [5, 6, 7]})
        self.assertEqual(choice["prompt_token_ids"], [5, 6, 7])

    def test_bench_runs(self):
        key_path = self.fixture.write_file("bench-key", "SECRET-1")
        output = check_output(
            *(BINARY, "bench", "--address", f"http://{self.router.address}", "--workload", "solo"),
            *("--openai-api-key-file", key_path),
        )
        self.assertIn("solo", output)

    def test_other_fields_are_applied_and_invalid_ones_get_the_worker_error(self):
        call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
        banning_fields = {"structured_outputs": {"choice": ["e"]}, "bad_words": ["e"]}
        for fields, expected_status in [
            ({"n": 2, "min_tokens": 4, "stop": ["e"], "stop_token_ids": [9], "top_k": 5}, 200),
            ({"bad_words": ["a"], "repetition_penalty": 1.3, "min_p": 0.1, "priority": -1}, 200),
            ({"logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1}, 200),
            ({"structured_outputs": {"choice": ["yes", "no"]}}, 200),
            ({"no_stop_trim": False, "separate_reasoning": True, "stream_reasoning": True}, 200),
            ({"model": "missing"}, 404),
            (banning_fields, 422),
            (banning_fields | {"stream": True}, 422),
            ({"unknown_field": 1}, 400),
            ({"structured_outputs": {"choice": ["a"], "unknown_field": 1}}, 400),
            ({"messages": [{"role": "user", "content": 5}]}, 400),
            ({"messages": [{"role": "user", "content": [image]}]}, None),
            # The template cannot render the call, which the router must not drop.
            ({"messages": [{"role": "assistant", "content": "a", "tool_calls": [call]}]}, 400),
        ]:
            with self.subTest(fields):
                body = CHAT | {"seed": 1} | fields
                if expected_status is None:
                    self.assertEqual(self.fetch(CHAT_PATH, body)[0], 400)
                else:
                    self.assert_same_response(CHAT_PATH, body, expected_status)
        stream_fields = {"stream": True, "stream_options": {"include_usage": True}}
        text = self.assert_same_response(
            CHAT_PATH, CHAT | stream_fields | {"max_tokens": 1, "seed": 1}
        )
        self.assertTrue(text.endswith("data: [DONE]\n\n"), text)
        self.assert_same_response("/v1/models", None)
        self.assert_same_response("/tokenize", {"prompt": "Hello"})

    def test_request_without_a_valid_key_is_rejected(self):
        for key in [None, "", "alice", "secret-1"]:
            for path, body in [
                (CHAT_PATH, CHAT),
                (COMPLETIONS_PATH, {"prompt": "a"}),
                ("/tokenize", {"prompt": "a"}),
                ("/v1/models", None),
            ]:
                self.assertEqual(self.fetch(path, body, key)[0], 401, (path, key))
        self.assertEqual(self.fetch("/health", None, key=None)[0], 200)
        command_line = Path(f"/proc/{self.router.popen.pid}/cmdline").read_text()
        self.assertNotIn("SECRET", self.router.read_log() + command_line)

    def test_administrative_routes_are_closed_to_every_key(self):
        worker_url = f"http://{self.workers[0].http_address}"
        for key in [None, "SECRET-1"]:
            for path, body in [
                ("/workers", None),
                ("/flush_cache", {}),
                (f"/remove_worker?url={worker_url}", {}),
                ("/workers/..%2Fv1%2Fmodels", None),
            ]:
                status, text = self.fetch(path, body, key)
                self.assertEqual((status, json.loads(text)["error"]["code"]), (404, None), path)
        # A local process can reach vllm-router's own port, but must not divert requests.
        private_address = re.findall(r"Starting server on (\S+)", self.router.read_log())[0]
        add_path = f"/add_worker?url=http://{self.router.address}"
        status, text = self.fetch(add_path, {}, address=private_address)
        self.assertEqual((status, "has no address" in text), (400, True), text)
        self.assertEqual(self.router.count_healthy_workers(), 2)

    def test_event_relay_serves_only_its_own_user(self):
        relay = self.enterContext(
            IpcRelay(self.workers[0].kv_events_endpoint.removeprefix("ipc://"))
        )
        self.addCleanup(relay.shutdown)
        # A ZeroMQ socket's greeting starts with 0xFF.
        for relay_uid, expected_bytes in [(os.geteuid(), b"\xff"), (os.geteuid() + 1, b"")]:
            with (
                mock.patch("os.geteuid", return_value=relay_uid),
                socket.create_connection(relay.server_address, TIMEOUT_SECONDS) as connection,
            ):
                self.assertEqual(connection.recv(1), expected_bytes)

    def test_manifests_give_both_keys_files_to_the_workers_and_none_to_the_router(self):
        for path, num_workers in [
            ("compose.yaml", 1),
            ("kubernetes/workers.yaml", 1),
            ("kubernetes/router.yaml", 0),
        ]:
            text = (REPOSITORY_ROOT / "deploy" / path).read_text()
            flags = re.findall(r"- (--[\w-]+-keys-file)=", text)
            self.assertEqual(flags, ["--api-keys-file", "--control-keys-file"] * num_workers, path)
