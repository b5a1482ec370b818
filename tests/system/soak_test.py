"""Overloads a server with clients that cancel, time out and stall at random.

There are ten clients for each open request that the quota allows. The test stops once
CARAVAN_SOAK_REQUESTS requests have been admitted, and prints its statistics.
"""

import asyncio
import collections
import contextlib
import os
import random
import time

import grpc
from grpc import StatusCode

from tests.support.system_test_case import SystemTestCase, wait_until

NUM_REQUESTS = int(os.environ.get("CARAVAN_SOAK_REQUESTS", "3000"))
API_KEYS = ["first", "second"]
MAX_OPEN_REQUESTS_PER_KEY = 32
NUM_CLIENTS_PER_KEY = 10 * MAX_OPEN_REQUESTS_PER_KEY
NUM_SUBSCRIBERS = 8
NUM_MEMORY_SAMPLES = 10
STALL_TIMEOUT_SECONDS = 0.5
CALL_MODE_WEIGHTS = {"unary": 400, "stream": 400, "cancel": 100, "deadline": 100, "stall": 2}

# The response is more than twice the flow-control window of a `small_window` client.
LARGE_REQUEST = {"prompt": "a", "n": 8, "max_tokens": 100, "logprobs": 20, "ignore_eos": True}

# `expected_tokens` is the result of `flatten_responses` for a solo run of `request`.
RequestCase = collections.namedtuple("RequestCase", ["request", "expected_tokens"])


def flatten_responses(responses):
    """Returns (output index, token id, log-probability) for each token, ordered by output."""
    outputs = [output for response in responses for output in response.outputs]
    outputs.sort(key=lambda output: output.index)
    return [
        (output.index, entry.token_id, entry.logprob)
        for output in outputs
        for entry in output.logprobs
    ]


def generate_request(rng):
    shared_prefix = random.Random(rng.randrange(8)).choices(range(256), k=rng.randrange(64))
    return {
        "prompt_token_ids": shared_prefix + rng.choices(range(256), k=rng.randint(1, 20)),
        "max_tokens": rng.choice([1, 2, 4, 8, 16, 40]),
        "n": rng.choice([1, 1, 1, 2]),
        "logprobs": 0,
        "priority": rng.random(),
        "sampling": {"temperature": rng.choice([0, 1]), "seed": rng.randrange(99)},
    }


def classify_error(error):
    if error.code() == StatusCode.DEADLINE_EXCEEDED:
        return "deadline_exceeded"
    assert error.code() == StatusCode.RESOURCE_EXHAUSTED, error
    if "--stall-timeout" in error.details():
        return "stalled"
    assert "--max-open-requests" in error.details(), error
    return "rejected"


class LoadGenerator:
    def __init__(self, server, cases, large_case):
        self.server = server
        self.cases = cases
        self.large_case = large_case
        self.rng = random.Random(1)
        self.outcome_counts = collections.Counter()
        self.subscription_count = 0
        self.memory_samples_mib = []

    def count_admitted_requests(self):
        return self.outcome_counts.total() - self.outcome_counts["rejected"]

    async def send_request(self, client, small_window_client):
        case = self.rng.choice(self.cases)
        [mode] = self.rng.choices(list(CALL_MODE_WEIGHTS), list(CALL_MODE_WEIGHTS.values()))
        if mode == "unary":
            responses = [await client.Generate(**case.request)]
        else:
            if mode == "stall":
                client, case = small_window_client, self.large_case
            timeout_seconds = self.rng.uniform(0, 0.1) if mode == "deadline" else 300
            call = client.GenerateStream(**case.request, timeout=timeout_seconds)
            if mode == "cancel":
                asyncio.get_running_loop().call_later(self.rng.uniform(0, 0.1), call.cancel)
            if mode == "stall":
                await asyncio.sleep(6 * STALL_TIMEOUT_SECONDS)
            responses = [response async for response in call]
        assert flatten_responses(responses) == case.expected_tokens, case.request

    async def run_client(self, client, small_window_client):
        while self.count_admitted_requests() < NUM_REQUESTS:
            outcome = "finished"
            try:
                await self.send_request(client, small_window_client)
            except asyncio.CancelledError:
                outcome = "cancelled"
            except grpc.RpcError as error:
                outcome = classify_error(error)
            self.outcome_counts[outcome] += 1
            next_sample_fraction = (len(self.memory_samples_mib) + 1) / NUM_MEMORY_SAMPLES
            if self.count_admitted_requests() >= NUM_REQUESTS * next_sample_fraction:
                self.memory_samples_mib.append(self.server.get_memory_mib())
            if outcome == "rejected":
                await asyncio.sleep(self.rng.uniform(0, 0.6))

    async def run_subscriber(self, control):
        while self.count_admitted_requests() < NUM_REQUESTS:
            self.subscription_count += 1
            method_name = self.rng.choice(["SubscribeKvEvents", "StreamIterationStats"])
            call = control.call_method(method_name, timeout=6 * STALL_TIMEOUT_SECONDS)
            with contextlib.suppress(grpc.RpcError):
                for _ in range(self.rng.randrange(50)):
                    await call.read()
            await asyncio.sleep(self.rng.choice([0.1, 4 * STALL_TIMEOUT_SECONDS]))
            call.cancel()

    async def run_load(self):
        control = self.server.create_control_stub(grpc_module=grpc.aio, small_window=True)
        tasks = [self.run_subscriber(control) for _ in range(NUM_SUBSCRIBERS)]
        for key in API_KEYS:
            stubs = [
                self.server.create_inference_stub(key, grpc_module=grpc.aio, small_window=is_small)
                for is_small in (False, True)
            ]
            tasks += [self.run_client(*stubs) for _ in range(NUM_CLIENTS_PER_KEY)]
        await asyncio.gather(*tasks)


class SoakTest(SystemTestCase):
    def test_every_request_finishes_once_matches_its_solo_run_and_leaks_no_block(self):
        rng = random.Random(0)
        solo_server = self.start_server("--no-block-reuse", "--speculation", "off")
        solo_client = solo_server.create_inference_stub()
        large_case, *cases = (
            RequestCase(request, flatten_responses([solo_client.Generate(**request)]))
            for request in [LARGE_REQUEST, *(generate_request(rng) for _ in range(300))]
        )

        server = self.start_server(
            *("--api-keys-file", self.write_file("keys", "\n".join(API_KEYS))),
            "--trusted-network",
            *("--max-open-requests", MAX_OPEN_REQUESTS_PER_KEY),
            *("--stall-timeout", STALL_TIMEOUT_SECONDS),
            *("--max-batch-size", 16, "--kv-cache-blocks", 64, "--event-buffer-size", 1024),
        )
        load_generator, start_time = LoadGenerator(server, cases, large_case), time.monotonic()
        asyncio.run(load_generator.run_load())
        outcome_counts, elapsed_seconds = (
            load_generator.outcome_counts,
            time.monotonic() - start_time,
        )
        print(f"\n{outcome_counts.total()} requests in {elapsed_seconds:.0f} s:", end=" ")
        print(dict(outcome_counts))
        print(f"{load_generator.subscription_count} subscriptions; MiB resident:", end=" ")
        print(*map(round, load_generator.memory_samples_mib))

        control = server.create_control_stub()
        wait_until(lambda: control.GetServerState().stats.active_requests == 0)
        stats = control.GetServerState().stats
        accepted_count = server.get_metric("caravan_requests_total")
        print(f"The engine accepted {accepted_count:.0f} requests, in {stats.totals.steps} steps")
        self.assertEqual(stats.kv_cache.device.used_blocks, 0)
        self.assertEqual(server.get_metric("caravan_finished_requests_total"), accepted_count)
        self.assertEqual(server.get_metric("caravan_finished_requests_total", '"error"'), 0)
        self.assertLessEqual(outcome_counts["finished"], accepted_count)
        self.assertLessEqual(accepted_count, load_generator.count_admitted_requests())
        for outcome in ["finished", "cancelled", "deadline_exceeded", "rejected"]:
            self.assertGreater(outcome_counts[outcome], 0, outcome)
        if NUM_REQUESTS >= 100_000:  # A shorter run does not reach a steady state.
            self.assertGreater(outcome_counts["stalled"], 0)
            self.assertLess(
                load_generator.memory_samples_mib[-1], 1.1 * load_generator.memory_samples_mib[2]
            )
