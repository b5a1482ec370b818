"""Request ids in responses, errors, the server's state and the log."""

import grpc
from grpc import StatusCode

from tests.support.system_test_case import (
    LONG_RUNNING_REQUEST,
    SystemTestCase,
    parse_json_lines,
    wait_until,
)

GENERATED_ID_PATTERN = "^[0-9a-f]{32}$"
SHORT_REQUEST = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
TRTLLM_REQUEST = {"tokenized": {"input_token_ids": [1, 2]}, "max_tokens": 2}


def add_request_id_header(stub, request_id):
    stub.metadata.append(("x-request-id", request_id))
    return stub


def list_log_entries(server):
    return [entry for entry in parse_json_lines(server.read_log()) if "request_id" in entry]


def wait_for_log_entry(server, request_id):
    [entry] = wait_until(
        lambda: [entry for entry in list_log_entries(server) if entry["request_id"] == request_id]
    )
    return entry


class RequestIdTest(SystemTestCase):
    def test_field_precedes_header_which_precedes_a_generated_id_on_both_protocols(self):
        server = self.start_server()
        for create_stub, method_name, request in [
            (server.create_inference_stub, "Generate", SHORT_REQUEST),
            (server.create_inference_stub, "GenerateStream", SHORT_REQUEST),
            (server.create_trtllm_stub, "Generate", TRTLLM_REQUEST | {"streaming": True}),
        ]:
            stub_with_header = add_request_id_header(create_stub(), "header")
            for stub, fields, expected_pattern in [
                (stub_with_header, {"request_id": "field"}, "^field$"),
                (stub_with_header, {}, "^header$"),
                (create_stub(), {}, GENERATED_ID_PATTERN),
            ]:
                call = stub.call_method(method_name, as_stream=True, **request, **fields)
                [request_id] = {response.request_id for response in call}
                self.assertRegex(request_id, expected_pattern)
                self.assertEqual(dict(call.initial_metadata())["x-request-id"], request_id)

    def test_generated_ids_are_distinct(self):
        client = self.start_server().create_inference_stub()
        self.assertEqual(len({client.Generate(**SHORT_REQUEST).request_id for _ in range(20)}), 20)

    def test_every_kind_of_error_has_the_id(self):
        keys_file = self.write_file("keys", "key")
        server = self.start_server("--api-keys-file", keys_file, "--max-open-requests", 1)
        client = server.create_inference_stub("key")
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, r" \(request_id: invalid\)$"):
            client.Generate(request_id="invalid")
        with self.assert_rpc_error(StatusCode.UNAUTHENTICATED, r" \(request_id: anonymous\)$"):
            add_request_id_header(server.create_inference_stub(), "anonymous").Generate()

        stream = client.GenerateStream(**LONG_RUNNING_REQUEST)
        self.addCleanup(stream.cancel)
        next(stream)
        with self.assertRaises(grpc.RpcError) as context:
            client.Generate(**SHORT_REQUEST, request_id="excess")
        self.assertRegex(context.exception.details(), r"--max-open-requests \(request_id: excess\)")
        self.assertEqual(dict(context.exception.trailing_metadata())["x-request-id"], "excess")

    def test_id_is_length_limited_and_escaped(self):
        server = self.start_server("--log-format", "json")
        client = server.create_inference_stub()
        request_id = 'é\n{"a": 1}\x1b[2J`max_open_bytes`'
        self.assertEqual(
            client.Generate(**SHORT_REQUEST, request_id=request_id).request_id, request_id
        )
        self.assertEqual(wait_for_log_entry(server, request_id)["outcome"], "length")
        encoded_pattern = r'request_id: %C3%A9%0A\{"a": 1\}%1B\[2J`max_open_bytes`\)$'
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, encoded_pattern):
            client.Generate(request_id=request_id)

        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, "exactly one of prompt"):
            client.Generate(request_id="\n" * 1024)
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, "^request_id has 1025 bytes"):
            client.Generate(**SHORT_REQUEST, request_id="a" * 1025)
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, "^x-request-id has 1025 bytes"):
            add_request_id_header(client, "a" * 1025).Generate(**SHORT_REQUEST)

    def test_server_state_has_the_id_and_tenant_and_filters_by_tenant(self):
        keys_file = self.write_file("keys", "alice key-a\nbob key-b")
        server = self.start_server("--api-keys-file", keys_file, "--trusted-network")
        for key in ["key-a", "key-b"]:
            stub = server.create_inference_stub(key)
            stream = stub.GenerateStream(**LONG_RUNNING_REQUEST, request_id=f"from {key}")
            self.addCleanup(stream.cancel)
            next(stream)

        def list_requests(**fields):
            state = server.create_control_stub().GetServerState(**fields)
            return [(request.external_request_id, request.tenant) for request in state.requests]

        expected_requests = [("from key-a", "client alice"), ("from key-b", "client bob")]
        self.assertEqual(list_requests(), expected_requests)
        self.assertEqual(list_requests(tenant="client bob"), expected_requests[1:])


class RequestLogTest(SystemTestCase):
    def start_logging_server(self, *flags):
        keys_file = self.write_file("keys", "alice key\nbob other-key")
        return self.start_server("--api-keys-file", keys_file, "--log-format", "json", *flags)

    def test_finished_request_has_one_line_with_its_statistics_and_no_text(self):
        server = self.start_logging_server()
        client = server.create_inference_stub("key")
        request = SHORT_REQUEST | {"prompt": "secret\1" * 10, "stop": ["secret"]}
        client.Generate(**request, cache_salt="secret")
        response = client.Generate(**request, cache_salt="secret")
        entry = wait_for_log_entry(server, response.request_id)
        self.assertGreater(response.usage.cached_tokens, 0)
        expected_fields = {
            "tenant": "alice",
            "method": "/caravan.v1.Inference/Generate",
            "outcome": "length",
            "prompt_tokens": response.usage.prompt_tokens,
            "cached_tokens": response.usage.cached_tokens,
            "output_tokens": 2,
            "wait_reason": "none",
            "pauses": 0,
        }
        self.assertEqual({name: entry[name] for name in expected_fields}, expected_fields)
        for name in ["queue_seconds", "first_token_seconds", "total_seconds"]:
            self.assertAlmostEqual(entry[name], getattr(response.timing, name), places=5)
        self.assertEqual(server.stop(), 0)
        self.assertEqual(len(list_log_entries(server)), 2)
        self.assertNotIn("secret", server.read_log())

    def test_line_has_the_outcome_and_the_wait_reason(self):
        server = self.start_logging_server("--max-batch-size", 1, "--stall-timeout", 2)
        client = server.create_inference_stub("key")
        running_stream = client.GenerateStream(**LONG_RUNNING_REQUEST, request_id="running")
        next(running_stream)
        with self.assert_rpc_error(StatusCode.DEADLINE_EXCEEDED):
            client.Generate(**SHORT_REQUEST, priority=0, request_id="waiting", timeout=1)
        entry = wait_for_log_entry(server, "waiting")
        running_stream.cancel()
        self.assertEqual(entry["outcome"], "deadline_exceeded")
        self.assertEqual(entry["wait_reason"], "batch_full")
        self.assertEqual(entry["queue_seconds"], entry["total_seconds"])
        self.assertNotIn("first_token_seconds", entry)
        self.assertEqual(wait_for_log_entry(server, "running")["outcome"], "cancelled")

        unread_stream = server.create_inference_stub("key", small_window=True).GenerateStream(
            **LONG_RUNNING_REQUEST, logprobs=20, request_id="unread"
        )
        self.addCleanup(unread_stream.cancel)
        self.assertEqual(wait_for_log_entry(server, "unread")["outcome"], "stalled")

    def test_line_counts_the_pauses(self):
        server = self.start_logging_server("--max-batch-size", 2)
        client = server.create_inference_stub("key")
        stream = client.GenerateStream(**LONG_RUNNING_REQUEST, request_id="paused")
        server.wait_for_metric("caravan_running_sequences", 2)
        server.create_inference_stub("other-key").Generate(**SHORT_REQUEST)
        stream.cancel()
        pause_count = wait_for_log_entry(server, "paused")["pauses"]
        self.assertGreater(pause_count, 0)
        self.assertEqual(pause_count, server.get_metric("caravan_pauses_total"))

    def test_invalid_calls_are_counted_and_unauthenticated_calls_are_not_logged(self):
        server = self.start_logging_server()
        client = server.create_inference_stub("key")
        anonymous_client = server.create_inference_stub()
        invalid_utf8_prompt = b"\x0a\x01\xff"
        for _ in range(311):
            with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
                anonymous_client.send_bytes("Generate", invalid_utf8_prompt)
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, "^prompt .*UTF-8"):
            client.send_bytes("Generate", invalid_utf8_prompt)
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, "malformed"):
            client.send_bytes("Tokenize", b"\x0a\x05")
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT):
            client.Generate(**SHORT_REQUEST, n=0, request_id="invalid")

        self.assertEqual(wait_for_log_entry(server, "invalid")["outcome"], "invalid_argument")
        self.assertEqual(server.get_metric("caravan_refused_calls_total", "invalid"), 3)
        self.assertEqual(server.get_metric("caravan_refused_calls_total", "unauthenticated"), 311)
        self.assertLess(len(server.read_log().splitlines()), 20)

    def test_lines_about_rejected_requests_are_rate_limited(self):
        server = self.start_logging_server()
        client = server.create_inference_stub("key")
        calls = [client.GenerateStream() for _ in range(2000)]
        self.assertEqual({call.code() for call in calls}, {StatusCode.INVALID_ARGUMENT})
        wait_for_log_entry(server, client.Generate(**SHORT_REQUEST).request_id)
        self.assertLess(len(list_log_entries(server)), 1000)
