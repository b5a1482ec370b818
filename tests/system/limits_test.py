"""Each row of the limits table in docs/security.md, at the limit and just above it."""

import contextlib
import json
import socket

import grpc
from grpc import StatusCode

from tests.support.system_test_case import LONG_RUNNING_REQUEST, SystemTestCase, wait_until

MIB = 1 << 20


def try_rpc(send_request):
    """Returns whether `send_request` completes without a gRPC error."""
    with contextlib.suppress(grpc.RpcError):
        send_request()
        return True
    return False


class RequestSizeTest(SystemTestCase):
    def test_field_is_accepted_at_its_limit_and_rejected_above_it(self):
        client = self.start_server().create_inference_stub()
        for field_name, limit, build_value in [
            ("stop", 64, lambda count: ["a"] * count),
            ("stop", 1024, lambda size: ["a" * size]),
            ("stop_token_ids", 1024, lambda count: [1] * count),
            ("bad_words", 1024, lambda count: ["a"] * count),
            ("bad_words", 1024, lambda size: ["a" * size]),
            ("cache_salt", 1024, lambda size: "a" * size),
            ("retention", 64, lambda count: {"ranges": [{"token_end": 0}] * count}),
            ("n", 128, int),
            ("logprobs", 20, int),
            ("prompt_logprobs", 20, int),
        ]:
            client.Generate(prompt="a b", max_tokens=1, **{field_name: build_value(limit)})
            with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, rf"^{field_name}.* {limit} \("):
                client.Generate(prompt="a b", max_tokens=1, **{field_name: build_value(limit + 1)})
        with self.assert_invalid_argument("logit_bias has 1025 entries.* 1024 "):
            client.Generate(prompt="a", sampling={"logit_bias": dict.fromkeys(range(1025), 1)})

    def test_oversized_texts_and_messages_are_rejected(self):
        server = self.start_server()
        client = server.create_inference_stub()
        self.assertEqual(len(client.Tokenize(text="\1\n" * MIB).token_ids), 2 * MIB)
        with self.assert_invalid_argument("text has 2097153 bytes.* 2097152"):
            client.Tokenize(text="a" * (2 * MIB + 1))
        with self.assert_invalid_argument("prompt has 2097153 bytes.* 2097152"):
            client.Generate(prompt="a" * (2 * MIB + 1))
        with self.assert_invalid_argument("2048 tokens, but the context has a capacity of 2048"):
            client.Generate(prompt_token_ids=[1] * 2048)
        with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "larger than max.* 4194304"):
            client.Generate(prompt="a" * 4 * MIB)
        self.assertEqual(len(client.Detokenize(token_ids=[97] * (MIB // 2)).text), MIB // 2)
        with self.assert_invalid_argument("token_ids has 524289 entries"):
            client.Detokenize(token_ids=[97] * (MIB // 2 + 1))
        with self.assert_invalid_argument("request_id has 1025 bytes"):
            next(server.create_trtllm_stub().Generate(request_id="a" * 1025))

    def test_compressed_message_is_rejected_without_decompression(self):
        server = self.start_server()
        client = server.create_inference_stub()
        initial_peak_mib = server.get_memory_mib("VmHWM")
        with self.assert_rpc_error(StatusCode.UNIMPLEMENTED, "gzip"):
            client.send_bytes("Generate", bytes(64 * MIB), compression=grpc.Compression.Gzip)
        self.assertLess(server.get_memory_mib("VmHWM"), initial_peak_mib + 32)

    def assert_invalid_argument(self, expected_pattern):
        return self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, expected_pattern)


class QuotaTest(SystemTestCase):
    def test_exhausted_quota_rejects_immediately_and_cancellation_restores_it(self):
        server = self.start_server("--max-open-requests", 5, "--max-batch-size", 1)
        client = server.create_inference_stub()
        with server.suspend_engine_thread():  # Proves that the rejection does not wait for a step.
            streams = self.exhaust_quota(
                client, 5, LONG_RUNNING_REQUEST, "5 requests .* --max-open-requests"
            )
        self.assertEqual(server.get_metric("caravan_refused_calls_total", "over_limit"), 1)
        self.assertEqual(server.check_health(), [True, True])
        for stream in streams:
            stream.cancel()
        server.wait_for_metric("caravan_finished_requests_total", 5, "cancelled")
        self.assertEqual(client.Generate(prompt="a", max_tokens=1).usage.output_tokens, 1)

    def test_router_health_check_does_not_use_the_tenants_memory(self):
        trtllm_client = self.start_server("--max-total-open-size", "1KiB").create_trtllm_stub()
        with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "--max-total-open-size of 1024"):
            trtllm_client.GetModelInfo()
        self.assertEqual(trtllm_client.HealthCheck().status, "OK")

    def test_quota_is_released_before_the_client_receives_the_response(self):
        client = self.start_server("--max-open-requests", 1).create_inference_stub()
        for _ in range(200):
            self.assertEqual(client.Generate(prompt="a", max_tokens=1).usage.output_tokens, 1)

    def test_unread_responses_count_against_max_open_size(self):
        tokenizer = json.loads((self.model_directory / "tokenizer.json").read_text())
        long_token = tokenizer["added_tokens"][-1]
        tokenizer["model"]["vocab"].pop(long_token["content"], None)
        long_token["content"] = "x" * 1000
        self.write_file("model/tokenizer.json", json.dumps(tokenizer))
        server = self.start_server("--max-open-size", "64MiB", "--stall-timeout", 1000)
        client = server.create_inference_stub(small_window=True)
        calls = [
            client.Detokenize(as_stream=True, token_ids=[long_token["id"]] * 10_000)
            for _ in range(100)
        ]
        # At most six 10 MB responses fit.
        wait_until(lambda: server.get_metric("caravan_refused_calls_total", "over_limit") >= 94)
        wait_until(lambda: server.get_metric("caravan_open_bytes") >= 10_000_000)
        rejected_call = wait_until(lambda: [call for call in calls if call.done()])[-1]
        self.assertIn("--max-open-size", rejected_call.details())
        for call in calls:
            call.cancel()
        wait_until(lambda: try_rpc(client.GetModelInfo))

    def test_waiting_request_stores_its_prompt_once_for_all_sequences(self):
        server = self.start_server("--max-open-requests", 200, "--max-batch-size", 1)
        initial_mib = server.get_memory_mib()
        request = {"prompt_token_ids": [1] * 2000, "n": 128}
        with server.suspend_engine_thread():
            streams = self.exhaust_quota(server.create_inference_stub(), 200, request)
        server.wait_for_metric("caravan_requests_total", len(streams))
        # One copy for each sequence would take 195 MiB.
        self.assertLess(server.get_memory_mib(), initial_mib + 100)


class UnreadOutputTest(SystemTestCase):
    def test_stalled_reader_is_cancelled_and_its_blocks_are_freed(self):
        server = self.start_server("--stall-timeout", 0.2, "--max-batch-size", 1)
        client = server.create_inference_stub(small_window=True)
        stream = client.GenerateStream(**LONG_RUNNING_REQUEST, logprobs=20)
        server.wait_for_metric("caravan_finished_requests_total", 1, "cancelled")
        server.wait_for_metric("caravan_running_sequences", 0)
        stats = server.create_control_stub().GetServerState().stats
        self.assertEqual(stats.kv_cache.device.used_blocks, 0)
        self.assertEqual(server.get_metric("caravan_refused_calls_total", "stalled"), 1)
        with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "--stall-timeout"):
            list(stream)

    def test_stall_timeout_does_not_apply_while_the_client_waits_for_output(self):
        server = self.start_server("--stall-timeout", 0.05)
        with server.suspend_engine_thread(), self.assert_rpc_error(StatusCode.DEADLINE_EXCEEDED):
            server.create_inference_stub().Generate(prompt="a", timeout=0.5)

    def test_response_exceeding_the_buffer_limit_is_rejected(self):
        server = self.start_server("--kv-cache-blocks", 4096, "--max-attention-window", 16)
        with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "unread output exceeds 4000000"):
            server.create_inference_stub().Generate(**LONG_RUNNING_REQUEST, logprobs=20)


class ConnectionLimitTest(SystemTestCase):
    def test_subscriber_above_the_limit_is_rejected_until_another_cancels(self):
        server = self.start_server()
        control = server.create_control_stub()
        streams = [control.SubscribeKvEvents() for _ in range(128)]
        streams += [control.StreamIterationStats() for _ in range(128)]
        for stream in streams:
            next(stream)
        with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "256 subscribers"):
            next(server.create_trtllm_stub().SubscribeKvEvents())
        streams.pop().cancel()
        wait_until(lambda: try_rpc(lambda: next(control.SubscribeKvEvents())))

    def test_control_port_stays_reachable_at_the_connection_limit_and_client_port_recovers(self):
        server = self.start_server(command_prefix=("prlimit", "--nofile=100:100"))
        host, port = server.client_address.split(":")
        with contextlib.ExitStack() as stack:
            connections = [
                stack.enter_context(socket.create_connection((host, int(port)))) for _ in range(120)
            ]
            self.assertEqual(connections[-1].recv(1), b"")
            self.assertEqual(server.create_control_stub().ClearKvCache().dropped_blocks, 0)
        wait_until(lambda: try_rpc(server.create_inference_stub().GetModelInfo))
