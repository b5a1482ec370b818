"""NVIDIA Dynamo's real KV indexer follows the ZeroMQ events.

The indexer listens on every interface, so the test runs in a network namespace with only loopback.
"""

import json
import socket
import sys

from deploy.fleet.fleet import REPOSITORY_ROOT
from deploy.fleet.http_client import fetch_text, send_request
from tests.support.kv_events import TOKENS_PER_BLOCK
from tests.support.random_adapter import write_random_adapter
from tests.support.system_test_case import TIMEOUT_SECONDS, SystemTestCase, check_output, wait_until

INDEXER_ADDRESS = "127.0.0.1:8090"
NUM_POOL_BLOCKS = 8
PROMPT_LENGTH = 3 * TOKENS_PER_BLOCK


class DynamoTest(SystemTestCase):
    def test_indexer_follows_tiers_evictions_and_a_restart_of_each_side(self):
        script = f"from {__name__} import IndexerScenario as S; S('check_indexer').debug()"
        check_output(
            *("unshare", "--net", "--map-root-user", sys.executable, "-c", script),
            cwd=REPOSITORY_ROOT,
        )


class IndexerScenario(SystemTestCase):
    def call_indexer(self, path, **fields):
        body = {"model_name": "tiny", **fields}
        with send_request(INDEXER_ADDRESS, path, body) as response:
            payload = response.read()
        self.assertLess(response.status, 300, payload)
        return json.loads(payload)

    def register_worker(self):
        wait_until(lambda: fetch_text(INDEXER_ADDRESS, "/workers"))
        self.call_indexer(
            "/register",
            instance_id=1,
            endpoint=self.server.kv_events_endpoint,
            replay_endpoint=self.server.kv_replay_endpoint,
            block_size=TOKENS_PER_BLOCK,
        )

    def cache_prompt(self, first_token_id, length=PROMPT_LENGTH, **fields):
        prompt = list(range(first_token_id, first_token_id + length))
        stub = self.server.create_inference_stub()
        stub.Generate(prompt_token_ids=[*prompt, 0], max_tokens=1, **fields)
        return prompt

    def wait_for_match(self, prompt, num_device_tokens, num_tokens, **fields):
        def is_expected_match():
            instances = self.call_indexer("/query", token_ids=prompt, **fields)["instances"]
            match = instances.get("1", {"gpu": 0, "cpu": 0})
            return (match["gpu"], match["cpu"]) == (num_device_tokens, num_tokens)

        wait_until(is_expected_match)

    def check_indexer(self):
        self.assertEqual(socket.if_nameindex(), [(1, "lo")])
        check_output("ip", "link", "set", "lo", "up")
        adapter = write_random_adapter(self.model_directory, self.temp_directory / "lora", 8, 0)
        self.server = self.start_server(
            *("--kv-events-zmq=tcp://127.0.0.1:5557", "--kv-events-replay=tcp://127.0.0.1:5558"),
            *("--kv-cache-blocks", NUM_POOL_BLOCKS, "--host-cache-size=128KiB"),
            *("--event-buffer-size=16", f"--lora=sql={adapter}"),
        )
        prompt = self.cache_prompt(0)
        indexer = self.start_process(sys.executable, "-m", "dynamo.indexer", "--threads=1")
        self.register_worker()
        self.wait_for_match(prompt, PROMPT_LENGTH, PROMPT_LENGTH)

        # A prompt that fills the device's pool moves the earlier blocks to the host.
        pool_length = (NUM_POOL_BLOCKS - 1) * TOKENS_PER_BLOCK
        self.cache_prompt(1, pool_length)
        self.wait_for_match(prompt, 0, PROMPT_LENGTH)
        self.cache_prompt(0)
        self.wait_for_match(prompt, PROMPT_LENGTH, PROMPT_LENGTH)
        for first_token_id in range(2, 6):
            self.cache_prompt(first_token_id, pool_length)
        self.wait_for_match(prompt, 0, 0)

        self.cache_prompt(0, cache_salt="a")
        self.cache_prompt(0, adapter="sql")
        self.wait_for_match(prompt, PROMPT_LENGTH, PROMPT_LENGTH, lora_name="sql")
        self.wait_for_match(prompt, 0, 0)

        indexer.kill()
        indexer.start()
        self.register_worker()
        self.wait_for_match(prompt, PROMPT_LENGTH, PROMPT_LENGTH, lora_name="sql")
        self.assertGreater(self.server.get_metric("caravan_kv_event_checkpoints_total"), 0)

        # Dynamo requires a restarted worker to be registered again.
        self.server.kill()
        self.server.start()
        self.server.wait_until_listening(TIMEOUT_SECONDS)
        self.cache_prompt(0)
        self.call_indexer("/unregister", instance_id=1)
        self.register_worker()
        self.wait_for_match(prompt, PROMPT_LENGTH, PROMPT_LENGTH)
        self.wait_for_match(prompt, 0, 0, lora_name="sql")
        self.server.create_control_stub().ClearKvCache()
        self.wait_for_match(prompt, 0, 0)
        indexer.kill()
