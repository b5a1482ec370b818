"""A prefill worker and a decode worker behind the real router."""

import json
import os
import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

from deploy.fleet.http_client import send_request
from tests.support.block_load_test_case import (
    NO_LOAD_TIMEOUT_FLAGS,
    NUM_PROMPT_BLOCKS,
    generate_prompt,
)
from tests.support.chat_template import write_chat_template
from tests.support.fleet_test_case import FleetTestCase
from tests.support.metrics import scrape_metric
from tests.support.system_test_case import wait_until

COMPLETIONS_PATH = "/v1/completions"


def get_fp32_bits(text):
    """Log-probabilities are fp32. The router's JSON parser may change the last bit of a double."""
    return struct.pack("f", float(text))


def fetch_choices(address, path, body):
    """Returns the choices of the response, or of each of its events."""
    with send_request(address, path, body, {"Authorization": "Bearer KEY-A"}) as response:
        text = response.read().decode()
        assert response.status == 200, text
    if not body.get("stream"):
        return json.loads(text, parse_float=get_fp32_bits)["choices"]
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    return [token for event in events for token in event["choices"][0]["token_ids"]]


class DisaggregationTest(FleetTestCase):
    def setUp(self):
        super().setUp()
        write_chat_template(self.model_directory)
        self.single_worker = self.start_server("--http-listen", "127.0.0.1:0", "--no-block-reuse")
        control_keys_path = self.write_file("control-keys", "peer KEY-P")
        self.start_workers(
            *("--api-keys-file", self.write_file("keys", "alice KEY-A"), "--trusted-network"),
            *("--control-keys-file", control_keys_path, *NO_LOAD_TIMEOUT_FLAGS),
            decode_flags=("--kv-peer-key-file", control_keys_path),
        )
        self.prefill_worker, self.decode_worker = self.workers
        self.start_router()

    def assert_single_worker_output(self, body, path=COMPLETIONS_PATH):
        body = {"max_tokens": 8, "seed": 1, "return_token_ids": True} | body
        self.assertEqual(
            fetch_choices(self.router.address, path, body),
            fetch_choices(self.single_worker.http_address, path, body),
        )

    def get_decode_metric(self, name, label_filter=""):
        return sum(scrape_metric(self.decode_worker.metrics_address, name, label_filter))

    def count_loaded_blocks(self):
        return self.get_decode_metric("caravan_kv_loaded_blocks_total", "peer")

    def test_outputs_are_those_of_a_single_worker(self):
        cases = [
            {"logprobs": 2},
            {"n": 3, "temperature": 1, "repetition_penalty": 1.2},
            {"stream": True},
            {"cache_salt": "a", "temperature": 0},
            {"structured_outputs": {"regex": "a{0}"}},
        ]
        for seed, fields in enumerate(cases):
            self.assert_single_worker_output({"prompt": generate_prompt(seed)} | fields)
        self.assertEqual(self.count_loaded_blocks(), len(cases) * NUM_PROMPT_BLOCKS)
        for fields in [
            {"echo": True, "logprobs": 1, "max_tokens": 0},
            {"prompt_logprobs": 1, "logprobs": 1},
            {"prompt": [generate_prompt(8), generate_prompt(9)]},
        ]:
            self.assert_single_worker_output({"prompt": generate_prompt(7)} | fields)

        earlier_block_count = self.count_loaded_blocks()
        chat = {"messages": [{"role": "user", "content": "Hello " * 20}], "logprobs": True}
        self.assert_single_worker_output(
            chat | {"max_completion_tokens": 8}, "/v1/chat/completions"
        )
        self.assertGreater(self.count_loaded_blocks(), earlier_block_count)
        for path, body in [("/tokenize", {"prompt": "a"}), ("/v1/models", None), ("/health", None)]:
            with send_request(
                self.router.address, path, body, {"Authorization": "Bearer KEY-A"}
            ) as response:
                self.assertEqual(response.status, 200, path)

    def test_killing_the_prefill_worker_during_a_transfer_fails_no_request(self):
        stop_event = threading.Event()

        def send_requests(client_index):
            request_count = 0
            while not stop_event.is_set():
                prompt = generate_prompt(f"{client_index} {request_count}", block_count=40)
                self.assert_single_worker_output({"prompt": prompt, "logprobs": 1})
                request_count += 1

        def kill_prefill_worker_during_a_load():
            self.prefill_worker.popen.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, self.prefill_worker.popen.pid, os.WSTOPPED)
            if self.get_decode_metric("caravan_waiting_sequences", "blocks_loading") > 0:
                self.prefill_worker.kill()
                return True
            self.prefill_worker.popen.send_signal(signal.SIGCONT)
            return False

        def interrupt_a_load():
            """Returns false if the decode worker's socket already had all of the blocks."""
            wait_until(kill_prefill_worker_during_a_load)
            target_count = self.get_decode_metric("caravan_requests_total") + 8
            wait_until(lambda: self.get_decode_metric("caravan_requests_total") > target_count)
            self.prefill_worker.start()
            earlier_block_count = self.count_loaded_blocks()
            wait_until(lambda: self.count_loaded_blocks() > earlier_block_count)
            return self.get_decode_metric("caravan_kv_failed_loads_total", "peer") > 0

        with ThreadPoolExecutor() as executor:
            clients = [executor.submit(send_requests, index) for index in range(4)]
            try:
                wait_until(interrupt_a_load)
            finally:
                stop_event.set()
            for client in clients:
                client.result()
