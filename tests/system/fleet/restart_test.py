"""A rolling restart of two real workers behind the real router, under load."""

import concurrent.futures
import json
import os
import threading

from deploy.fleet.http_client import send_request
from tests.support.chat_template import write_chat_template
from tests.support.fleet_test_case import FleetTestCase
from tests.support.metrics import scrape_metric
from tests.support.system_test_case import TIMEOUT_SECONDS

HEADERS = {"Authorization": "Bearer client-key"}
NUM_CLIENTS = 8
NUM_OUTPUT_TOKENS = 200
NUM_ROUNDS = int(os.environ.get("CARAVAN_RESTART_ROUNDS", "1"))


def count_accepted_requests(worker):
    """Returns 0 while the worker is down."""
    return sum(scrape_metric(worker.metrics_address, "caravan_requests_total"))


class RestartTest(FleetTestCase):
    def setUp(self):
        super().setUp()
        write_chat_template(self.model_directory)
        self.start_workers(
            "--api-keys-file", self.write_file("keys", "client-key"), "--trusted-network"
        )
        self.start_router()
        self.stop_event = threading.Event()

    def request_completion(self, is_streamed):
        """Streams a chat, or requests a completion. Asserts its length, and returns its text."""
        path = "/v1/chat/completions" if is_streamed else "/v1/completions"
        messages = [{"role": "user", "content": "Hello"}]
        body = {
            **({"messages": messages} if is_streamed else {"prompt": "Hello"}),
            "temperature": 0,
            "max_tokens": NUM_OUTPUT_TOKENS,
            "ignore_eos": True,
            "stream": is_streamed,
        }
        with send_request(self.router.address, path, body, HEADERS) as response:
            payload = response.read().decode()
        self.assertEqual(response.status, 200, payload)
        messages = [payload]
        if is_streamed:
            events = [line for line in payload.split("\n") if line.startswith("data: {")]
            messages = [event.removeprefix("data: ") for event in events]
        choices = [json.loads(message)["choices"][0] for message in messages]
        self.assertEqual(choices[-1]["finish_reason"], "length", payload)
        return "".join(
            choice["delta"].get("content") or "" if is_streamed else choice["text"]
            for choice in choices
        )

    def run_client(self, is_streamed):
        """Returns the number of requests sent."""
        expected_text, request_count = self.request_completion(is_streamed), 1
        while not self.stop_event.is_set():
            self.assertEqual(self.request_completion(is_streamed), expected_text)
            request_count += 1
        return request_count

    def wait_for_load(self, worker, client_futures):
        """Also returns if a client has failed, so that its exception is reported."""
        target_count = count_accepted_requests(worker) + 2 * NUM_CLIENTS
        self.fleet.wait_until(
            lambda: (
                count_accepted_requests(worker) >= target_count
                or any(future.done() for future in client_futures)
            ),
            f"{target_count} requests on {worker.control_address}",
        )

    def test_no_request_fails_or_is_truncated(self):
        with concurrent.futures.ThreadPoolExecutor(NUM_CLIENTS) as executor:
            client_futures = [
                executor.submit(self.run_client, is_streamed=index % 2 == 0)
                for index in range(NUM_CLIENTS)
            ]
            try:
                for worker in self.workers * NUM_ROUNDS:
                    self.wait_for_load(worker, client_futures)
                    self.assertEqual(worker.stop(TIMEOUT_SECONDS), 0)
                    worker.start()
                    self.wait_for_load(worker, client_futures)
            finally:
                self.stop_event.set()
        request_count = sum(future.result() for future in client_futures)
        print(f"\n{request_count} requests, {len(self.workers) * NUM_ROUNDS} restarts")
