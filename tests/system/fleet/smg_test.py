"""Cache-aware routing over trtllm.TrtllmService, by the real Shepherd Model Gateway (SMG)."""

import json
import os
import sys

import grpc
import openai
from smg_grpc_proto.generated import trtllm_service_pb2, trtllm_service_pb2_grpc

from deploy.fleet.http_client import fetch_text, send_request
from deploy.fleet.launcher import LOOPBACK_HOST, ChildProcess
from tests.support.chat_template import PLAIN_CHAT_TEMPLATE
from tests.support.fleet_test_case import NUM_POOL_BLOCKS, FleetTestCase, RoutingScenario
from tests.support.kv_events import TOKENS_PER_BLOCK
from tests.support.metrics import scrape_metric
from tests.support.system_test_case import TIMEOUT_SECONDS

MODEL_NAME = "tiny"


class SmgTest(FleetTestCase, RoutingScenario):
    def setUp(self):
        super().setUp()
        tokenizer_config = json.dumps({"chat_template": PLAIN_CHAT_TEMPLATE})
        self.write_file("model/tokenizer_config.json", tokenizer_config)
        self.start_workers("--kv-cache-blocks", NUM_POOL_BLOCKS, "--served-model-name", MODEL_NAME)
        port, metrics_port = self.fleet.reserve_port(), self.fleet.reserve_port()
        self.address = f"{LOOPBACK_HOST}:{port}"
        self.metrics_address = f"{LOOPBACK_HOST}:{metrics_port}"
        command = [sys.executable, "-m", "smg.launch_router", "--policy=cache_aware"]
        command += [f"--host={LOOPBACK_HOST}", f"--port={port}"]
        command += [f"--prometheus-host={LOOPBACK_HOST}", f"--prometheus-port={metrics_port}"]
        command += ["--health-check-interval-secs=1", "--cb-timeout-duration-secs=1"]
        # By default SMG diverts one cache hit in eight to a worker with far fewer blocks.
        command += ["--worker-warmup-divert-every=0", "--tokenizer-path=/from-a-worker"]
        command += ["--worker-urls", *(f"grpc://{w.control_address}" for w in self.workers)]
        environment = os.environ | {"HF_ENDPOINT": "none"}
        self.router = ChildProcess(command, self.temp_directory / "smg.log", environment)
        self.router.start()
        self.addCleanup(self.router.kill)
        self.wait_for_recovery([0, 0])

    def get_router_metric(self, name, worker, label_filter=""):
        worker_filter = f'"grpc://{worker.control_address}"'
        return sum(scrape_metric(self.metrics_address, name, worker_filter, label_filter))

    def wait_for_recovery(self, block_counts):
        def has_recovered():
            readiness = json.loads(fetch_text(self.address, "/readiness") or "{}")
            return readiness.get("healthy_workers") == 2 and all(
                block_count in (None, self.get_router_metric("smg_kv_index_blocks", worker))
                for worker, block_count in zip(self.workers, block_counts, strict=True)
            )

        self.fleet.wait_until(has_recovered, f"indexes of {block_counts} blocks")

    def cache_prefixes(self, worker, prefixes):
        def count_stored_blocks():
            return self.get_router_metric("smg_kv_event_blocks_total", worker, 'op="stored"')

        target_count = count_stored_blocks() + sum(map(len, prefixes)) // TOKENS_PER_BLOCK
        with grpc.insecure_channel(worker.control_address) as channel:
            stub = trtllm_service_pb2_grpc.TrtllmServiceStub(channel)
            for prefix in prefixes:
                request = trtllm_service_pb2.GenerateRequest(
                    tokenized={"input_token_ids": [*prefix, 0]}, max_tokens=1
                )
                list(stub.Generate(request, wait_for_ready=True, timeout=TIMEOUT_SECONDS))
        self.fleet.wait_until(
            lambda: count_stored_blocks() >= target_count, f"{target_count} stored blocks"
        )

    def route_prefix(self, prefix):
        body = {
            "model": MODEL_NAME,
            "input_ids": [*prefix, 1],
            "sampling_params": {"max_new_tokens": 1},
        }
        with send_request(self.address, "/generate", body) as response:
            payload = response.read()
        self.assertEqual(response.status, 200, payload)
        return int(json.loads(payload)[0]["meta_info"]["cached_tokens"])

    def test_prefix_is_routed_to_its_worker_through_an_eviction_and_restarts(self):
        self.check_routing_through_an_eviction_and_a_restart_of_each_side()

    def test_openai_client_gets_the_same_chat_completion_streamed_and_unary(self):
        url = f"http://{self.address}/v1"
        client = self.enterContext(openai.OpenAI(base_url=url, api_key="unused", max_retries=0))
        request = {
            "model": MODEL_NAME,
            "messages": [{"role": "user", "content": "Hello"}],
            "temperature": 0,
            "max_tokens": 20,
        }
        completion = client.chat.completions.create(**request)
        stream = client.chat.completions.create(**request, stream=True)
        choices = [chunk.choices[0] for chunk in stream]
        streamed_text = "".join(choice.delta.content or "" for choice in choices)
        self.assertEqual(streamed_text, completion.choices[0].message.content)
        self.assertNotEqual(streamed_text, "")
        self.assertEqual(choices[-1].finish_reason, "length")
        self.assertEqual(completion.usage.completion_tokens, 20)

        schema = {"name": "answer", "schema": {"enum": [7]}}
        constrained = client.chat.completions.create(
            **request, response_format={"type": "json_schema", "json_schema": schema}
        )
        self.assertEqual(constrained.choices[0].message.content, "7")
