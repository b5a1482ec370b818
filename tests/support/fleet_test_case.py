"""A system test fixture for two real workers and a real router.

Prefixes are cached by requests that bypass the router, so only KV events add them to its index.
The cached token count of a routed response then identifies the worker that served it.
"""

import random

from deploy.fleet.fleet import Fleet
from tests.support.kv_events import TOKENS_PER_BLOCK
from tests.support.system_test_case import BINARY, TIMEOUT_SECONDS, SystemTestCase

NUM_POOL_BLOCKS = 96
NUM_PREFIX_BLOCKS = 4
NUM_PREFIXES_PER_WORKER = 6  # Random routing would pass with probability 1/4096.


class FleetTestCase(SystemTestCase):
    def start_workers(self, *flags, decode_flags=None):
        self.rng = random.Random(0)
        self.fleet = self.enterContext(Fleet(self.temp_directory, TIMEOUT_SECONDS))
        self.workers = self.fleet.start_workers(
            BINARY, self.build_serve_flags(*flags), decode_flags
        )

    def start_router(self, *flags):
        self.router = self.fleet.start_router(self.workers, flags, self.fleet.reserve_port())

    def generate_prefix(self, block_count):
        return self.rng.choices(range(256), k=block_count * TOKENS_PER_BLOCK)


class RoutingScenario:
    """A FleetTestCase with this mixin implements the three functions that depend on its router."""

    def cache_prefixes(self, worker, prefixes):
        """Caches prefixes that `worker` lacks, and waits until the router has their events."""
        raise NotImplementedError

    def route_prefix(self, prefix):
        """Sends a routed request that fills no further block. Returns its cached token count."""
        raise NotImplementedError

    def wait_for_recovery(self, block_counts):
        """Waits until the router uses both workers, whose caches have `block_counts` blocks."""
        raise NotImplementedError

    def cache_new_prefixes(self, worker):
        prefixes = [self.generate_prefix(NUM_PREFIX_BLOCKS) for _ in range(NUM_PREFIXES_PER_WORKER)]
        self.cache_prefixes(worker, prefixes)
        return prefixes

    def assert_cache_hits(self, prefixes, expected_block_count=NUM_PREFIX_BLOCKS):
        block_counts = [self.route_prefix(prefix) // TOKENS_PER_BLOCK for prefix in prefixes]
        self.assertEqual(block_counts, [expected_block_count] * len(prefixes))

    def assert_removed_from_index(self, prefixes, other_worker):
        """Caches half of each prefix on `other_worker`. A stale entry would be a longer match."""
        block_count = NUM_PREFIX_BLOCKS // 2
        token_count = block_count * TOKENS_PER_BLOCK
        self.cache_prefixes(other_worker, [prefix[:token_count] for prefix in prefixes])
        self.assert_cache_hits(prefixes, block_count)

    def check_routing_through_an_eviction_and_a_restart_of_each_side(self):
        first_worker, second_worker = self.workers
        first_prefixes, second_prefixes = map(self.cache_new_prefixes, self.workers)
        self.assert_cache_hits(first_prefixes + second_prefixes)

        self.router.kill()
        self.router.start()
        self.wait_for_recovery([NUM_PREFIXES_PER_WORKER * NUM_PREFIX_BLOCKS] * 2)
        self.assert_cache_hits(first_prefixes + second_prefixes)

        self.cache_prefixes(first_worker, [self.generate_prefix(NUM_POOL_BLOCKS - 1)])
        self.assert_removed_from_index(first_prefixes, second_worker)

        failover_prefixes = self.cache_new_prefixes(first_worker)
        lost_prefixes = self.cache_new_prefixes(first_worker)
        first_worker.kill()
        self.assert_cache_hits(second_prefixes)
        self.assert_cache_hits(failover_prefixes, expected_block_count=0)

        first_worker.start()
        first_worker.wait_until_listening(TIMEOUT_SECONDS)
        self.wait_for_recovery([0, None])
        self.assert_cache_hits(self.cache_new_prefixes(first_worker))
        self.assert_removed_from_index(lost_prefixes, second_worker)
