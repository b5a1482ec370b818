"""Routing by ZeroMQ events, by the real vllm-router."""

import json

from deploy.fleet.http_client import send_request
from tests.support.block_load_test_case import NO_LOAD_TIMEOUT_FLAGS
from tests.support.chat_template import write_chat_template
from tests.support.fleet_test_case import (
    NUM_POOL_BLOCKS,
    NUM_PREFIX_BLOCKS,
    NUM_PREFIXES_PER_WORKER,
    FleetTestCase,
    RoutingScenario,
)
from tests.support.kv_events import TOKENS_PER_BLOCK
from tests.support.metrics import scrape_metric
from tests.support.system_test_case import TIMEOUT_SECONDS

HEADERS = {"Authorization": "Bearer key"}


class RoutingTest(FleetTestCase, RoutingScenario):
    def start_fleet(self, *flags):
        write_chat_template(self.model_directory)
        self.start_workers(
            *("--api-keys-file", self.write_file("keys", "alice key"), "--trusted-network"),
            # A prefix is one event.
            *("--kv-cache-blocks", NUM_POOL_BLOCKS, "--max-num-tokens", 2048),
            *flags,
        )
        self.start_router()

    def send_completion(self, address, **fields):
        """Returns the cached token count."""
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        with send_request(address, path, {"max_tokens": 1, **fields}, HEADERS) as response:
            payload = response.read()
        self.assertEqual(response.status, 200, payload)
        return json.loads(payload)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def get_router_metric(self, name, *label_filters):
        return sum(scrape_metric(self.router.metrics_address, name, *label_filters))

    def count_stored_events(self):
        return self.get_router_metric("vllm_router_kv_events_total", '"stored"', 'status="ok"')

    def cache_requests(self, worker, requests):
        target_count = self.count_stored_events() + len(requests)
        for fields in requests:
            self.send_completion(worker.http_address, **fields)
        self.fleet.wait_until(lambda: self.count_stored_events() >= target_count, "the events")

    def cache_prefixes(self, worker, prefixes):
        self.cache_requests(worker, [{"prompt": [*prefix, 0]} for prefix in prefixes])

    def route_prefix(self, prefix):
        return self.send_completion(self.router.address, prompt=[*prefix, 1])

    def wait_for_recovery(self, block_counts):
        num_prefixes = sum(filter(None, block_counts)) // NUM_PREFIX_BLOCKS
        self.fleet.wait_until(
            lambda: (
                self.router.count_healthy_workers() == 2
                and self.count_stored_events() >= num_prefixes
            ),
            "the replays",
        )
        # A request that hits no block may go to either worker, once its circuit breaker allows it.
        for worker in self.workers:
            self.fleet.wait_until(lambda worker=worker: self.is_selected(worker), "both workers")

    def is_selected(self, worker):
        def count_requests():
            return scrape_metric(worker.metrics_address, "caravan_prompt_tokens_total")

        earlier_count = count_requests()
        self.route_prefix([])
        return count_requests() != earlier_count

    def is_index_current(self, worker):
        """True if the router finds a new prefix of `worker`, and so has all earlier events."""
        hit_metric = ("vllm_router_kv_index_requests_total", '"hit"')
        earlier_count = self.get_router_metric(*hit_metric)
        prefix = self.generate_prefix(1)
        self.cache_prefixes(worker, [prefix])
        self.route_prefix(prefix)
        return self.get_router_metric(*hit_metric) > earlier_count

    def test_prefix_is_routed_to_its_worker_through_an_eviction_and_restarts(self):
        # A restarted router's replay is then older than the buffer.
        self.start_fleet("--event-buffer-size", 4 * NUM_PREFIX_BLOCKS)
        self.check_routing_through_an_eviction_and_a_restart_of_each_side()
        checkpoint_metric = (self.workers[1].metrics_address, "caravan_kv_event_checkpoints_total")
        self.assertGreater(sum(scrape_metric(*checkpoint_metric)), 0)

    def test_prefix_on_disk_is_routed_to_its_restarted_worker(self):
        self.start_fleet("--disk-cache-dir", self.temp_directory / "cache", *NO_LOAD_TIMEOUT_FLAGS)
        worker = self.workers[1]
        # The router credits a block on disk with 0.3 of one on the device, against the load.
        block_count = 3 * NUM_PREFIX_BLOCKS
        prefixes = [self.generate_prefix(block_count) for _ in range(40)]
        self.cache_prefixes(worker, prefixes)
        worker.stop(TIMEOUT_SECONDS)
        worker.start()
        worker.wait_until_listening(TIMEOUT_SECONDS)
        self.wait_for_recovery([None, None])
        self.fleet.wait_until(lambda: self.is_index_current(worker), "the worker's events")
        # On a busy machine, the router occasionally selects the other worker for a few requests
        # after the restart. Random routing would pass with probability 1/11,000.
        cached_token_counts = [self.route_prefix(prefix) for prefix in prefixes]
        self.assertGreaterEqual(cached_token_counts.count(block_count * TOKENS_PER_BLOCK), 32)

    def test_text_and_chat_with_a_response_format_are_routed_to_their_worker(self):
        self.start_fleet()
        all_requests = []
        for worker in self.workers:
            requests = []
            for _ in range(NUM_PREFIXES_PER_WORKER):
                texts = [self.rng.randbytes(40).hex() for _ in range(2)]
                messages = [{"role": "user", "content": texts[0]}]
                requests += [{"messages": messages, "response_format": {"type": "json_object"}}]
                requests += [{"prompt": texts[1]}]
            self.cache_requests(worker, requests)
            all_requests += requests
        for fields in all_requests:
            num_cached_tokens = self.send_completion(self.router.address, **fields)
            self.assertGreaterEqual(num_cached_tokens, 2 * TOKENS_PER_BLOCK, fields)
