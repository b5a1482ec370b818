"""The server's resident memory stays within the limits that it charges to tenants."""

import contextlib
import json
import socket
import struct

import grpc
from grpc import StatusCode

from tests.support.freezing_proxy import FreezingProxy
from tests.support.grpc_stub import Stub
from tests.support.system_test_case import LONG_RUNNING_REQUEST, SystemTestCase, wait_until

MIB = 1 << 20
SMALL_REQUEST = {"prompt": "a", "max_tokens": 1}

# Thread stacks, malloc arenas and code that the first requests touch.
FIXED_GROWTH_MIB = 12


def encode_http2_frame(frame_type, flags, stream_id, payload):
    return len(payload).to_bytes(3) + struct.pack(">BBI", frame_type, flags, stream_id) + payload


def encode_unauthenticated_calls(call_count):
    """Returns the start of an HTTP/2 connection, with the headers of `call_count` calls."""
    settings_type, headers_type, end_stream_and_headers = 4, 1, 5
    headers = {
        b":method": b"POST",
        b":scheme": b"http",
        b":authority": b"localhost",
        b":path": b"/caravan.v1.Inference/Generate",
        b"content-type": b"application/grpc",
        b"te": b"trailers",
    }
    header_block = b"".join(
        bytes([0, len(name)]) + name + bytes([len(value)]) + value
        for name, value in headers.items()
    )
    frames = [encode_http2_frame(settings_type, 0, 0, b"")] + [
        encode_http2_frame(headers_type, end_stream_and_headers, 2 * index + 1, header_block)
        for index in range(call_count)
    ]
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(frames)


class MemoryTest(SystemTestCase):
    def start_two_tenant_server(self, *flags, **options):
        """Also sets self.client, whose tenant exceeds its limit."""
        keys_file = self.write_file("keys", "large\nsmall")
        self.server = self.start_server(
            "--api-keys-file", keys_file, "--trusted-network", *flags, **options
        )
        self.client = self.server.create_inference_stub("large", small_window=True)
        self.small_client = self.server.create_inference_stub("small")
        self.small_client.Generate(**SMALL_REQUEST)

    @contextlib.contextmanager
    def assert_peak_growth_below(self, limit_mib):
        initial_mib = self.server.get_memory_mib()
        yield
        growth_mib = self.server.get_memory_mib("VmHWM") - initial_mib
        self.assertLess(growth_mib, 1.1 * limit_mib + FIXED_GROWTH_MIB)

    def open_streams(self, stream_count, **request):
        streams = [self.client.GenerateStream(**request) for _ in range(stream_count)]
        for stream in streams:
            self.addCleanup(stream.cancel)
        return streams

    def queue_until_rejected(self, stream_count, expected_pattern, **request):
        """Sends requests that wait behind a running request, and asserts that some are rejected."""
        next(self.open_streams(1, **LONG_RUNNING_REQUEST, max_tokens=2000, priority=1)[0])
        initial_count = self.server.get_metric("caravan_requests_total")
        streams = self.open_streams(stream_count, **request)

        def count_accepted_requests():
            return self.server.get_metric("caravan_requests_total") - initial_count

        wait_until(
            lambda: count_accepted_requests() + sum(call.done() for call in streams) >= stream_count
        )
        rejected_streams = [stream for stream in streams if stream.done()]
        self.assertGreater(count_accepted_requests(), 0)
        self.assertGreater(len(rejected_streams), 0)
        for stream in rejected_streams:
            self.assertEqual(stream.code(), StatusCode.RESOURCE_EXHAUSTED, stream.details())
            self.assertRegex(stream.details(), expected_pattern)

    def assert_small_tenant_is_served(self):
        self.assertEqual(self.small_client.Generate(**SMALL_REQUEST).usage.output_tokens, 1)

    def test_default_total_limit_fits_an_address_space_limit(self):
        self.start_two_tenant_server(
            "--max-batch-size", 1, command_prefix=("prlimit", f"--as={2560 * MIB}")
        )
        self.assertLess(self.server.get_metric("caravan_max_open_bytes"), 1024 * MIB)
        bad_words = [f"{index:04}".ljust(1024, "~") for index in range(1024)]
        self.queue_until_rejected(112, "--max-total-open-size", prompt="a", bad_words=bad_words)
        self.assert_small_tenant_is_served()

    def test_waiting_prompts_stay_within_max_open_size(self):
        config = json.loads((self.model_directory / "config.json").read_text())
        self.write_file(
            "model/config.json", json.dumps(config | {"max_position_embeddings": 2**17})
        )
        self.start_two_tenant_server(
            "--max-open-size", "64MiB", "--max-batch-size", 1, "--kv-cache-blocks", 8192
        )
        with self.assert_peak_growth_below(64):
            self.queue_until_rejected(500, "--max-open-size", prompt="~" * 130_000)
        self.assert_small_tenant_is_served()

    def test_unread_streams_stay_within_max_open_size(self):
        self.start_two_tenant_server("--max-open-size", "16MiB")
        with self.assert_peak_growth_below(16):
            request = LONG_RUNNING_REQUEST | {"logprobs": 20, "max_tokens": 200}
            streams = self.open_streams(40, **request)
            self.server.wait_for_metric("caravan_refused_calls_total", 40, "over_limit")
        with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "--max-open-size"):
            list(streams[0])
        self.assert_small_tenant_is_served()

    def test_retained_output_of_a_router_stream_stays_within_max_open_size(self):
        self.start_two_tenant_server("--max-open-size", "16MiB")
        stream = self.server.create_trtllm_stub().Generate(
            tokenized={"input_token_ids": [1]},
            max_tokens=2000,
            streaming=True,
            ignore_eos=True,
            sampling_config={"num_return_sequences": 16},
            output_config={"logprobs": 20},
        )
        with (
            self.assert_peak_growth_below(16),
            self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "--max-open-size"),
        ):
            list(stream)

    def test_running_stream_continues_while_waiting_requests_fill_max_open_size(self):
        self.start_two_tenant_server("--max-open-size", "8MiB", "--max-batch-size", 1)
        stream = self.server.create_inference_stub("large").GenerateStream(
            **LONG_RUNNING_REQUEST, priority=1, logprobs=0
        )
        self.addCleanup(stream.cancel)
        next(stream)
        self.open_streams(400, **LONG_RUNNING_REQUEST | {"n": 1})
        wait_until(lambda: self.server.get_metric("caravan_refused_calls_total", "over_limit"))
        while next(stream).usage.output_tokens < 20_000:
            pass

    def test_parsing_and_tokenization_are_charged_before_they_allocate(self):
        self.start_two_tenant_server("--max-open-size", "16MiB")
        two_million_empty_stop_strings = b"\x3a\x00" * (2 * MIB)
        with self.assert_peak_growth_below(16):
            with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "--max-open-size"):
                self.client.send_bytes("Generate", two_million_empty_stop_strings)
            with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "--max-open-size"):
                self.client.Tokenize(text="a" * 2 * MIB)

    def test_largest_text_is_tokenized_within_its_charge(self):
        self.start_two_tenant_server("--max-open-size", "192MiB")
        with self.assert_peak_growth_below(160):
            for character in "a ~":
                self.client.Tokenize(text=character * 2 * MIB)

    def test_oversized_message_is_rejected_before_it_has_arrived(self):
        self.start_two_tenant_server()
        with (
            self.assert_peak_growth_below(64),
            self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "larger than max"),
        ):
            self.client.send_bytes("Generate", bytes(512 * MIB))
        self.assert_small_tenant_is_served()

    def test_burst_of_large_messages_is_charged_while_it_arrives(self):
        self.start_two_tenant_server("--max-open-size", "64MiB")
        tokenized = {"input_token_ids": [1], "original_text": "a" * 3 * MIB}
        trtllm_client = self.server.create_trtllm_stub()
        # The margin covers the bytes that arrive between two polls. All messages total 900 MiB.
        with self.assert_peak_growth_below(2 * 64):
            calls = [trtllm_client.Generate(tokenized=tokenized, max_tokens=1) for _ in range(300)]
            for call in calls:
                with contextlib.suppress(grpc.RpcError):
                    list(call)
        rejected_calls = [call for call in calls if call.code() != StatusCode.OK]
        for call in rejected_calls:
            self.assertIn("--max-open-size", call.details())

    def start_incomplete_message(self, stack):
        """Sends 3 MiB of a message, and returns whether the server keeps it."""
        get_metric = self.server.get_metric
        expected_bytes = get_metric("caravan_open_bytes") + 2.5 * MIB
        initial_rejection_count = get_metric("caravan_refused_calls_total")

        def is_rejected():
            return get_metric("caravan_refused_calls_total") > initial_rejection_count

        proxy = FreezingProxy(self.server.client_address, 3 * MIB)
        stack.callback(proxy.close)
        stub = Stub(proxy.address, "caravan.v1.Inference", "large")
        stack.callback(stub.GenerateStream(prompt="a" * (4 * MIB - 8)).cancel)
        wait_until(lambda: is_rejected() or get_metric("caravan_open_bytes") > expected_bytes)
        return not is_rejected()

    def test_incomplete_messages_are_charged_until_their_connections_close(self):
        self.start_two_tenant_server("--max-open-size", "32MiB", "--stall-timeout", 1000)
        with contextlib.ExitStack() as stack, self.assert_peak_growth_below(32):
            self.assertFalse(all(self.start_incomplete_message(stack) for _ in range(13)))
            self.assertGreater(self.server.get_metric("caravan_open_bytes"), 24 * MIB)
            self.assert_small_tenant_is_served()
        self.server.wait_for_metric("caravan_open_bytes", 0)

    def test_rejected_calls_do_not_accumulate_while_their_client_reads_nothing(self):
        self.start_two_tenant_server()
        host, port = self.server.client_address.split(":")
        with (
            socket.create_connection((host, int(port)), timeout=2) as connection,
            self.assert_peak_growth_below(64),
            contextlib.suppress(TimeoutError),  # The server stops reading.
        ):
            calls = encode_unauthenticated_calls(100_000)
            for offset in range(0, len(calls), 1 << 16):
                connection.sendall(calls[offset : offset + (1 << 16)])
        rejection_count = self.server.get_metric("caravan_refused_calls_total", "unauthenticated")
        self.assertGreater(rejection_count, 10_000)
        self.assert_small_tenant_is_served()

    def test_slow_subscribers_share_one_snapshot(self):
        self.start_two_tenant_server("--kv-cache-blocks", 50_000, "--tokens-per-block", 16)
        for first_token in range(200):
            self.client.Generate(prompt_token_ids=[first_token] + [1] * 2000, max_tokens=1)
        control = self.server.create_control_stub(small_window=True)
        next(control.SubscribeKvEvents())
        # Each subscription stores one serialized batch. Copying the 25,000 blocks would add 3 MiB.
        with self.assert_peak_growth_below(40):
            subscriptions = [control.SubscribeKvEvents() for _ in range(40)]
            for subscription in subscriptions:
                self.addCleanup(subscription.cancel)
                next(subscription)

    def test_every_kind_of_call_releases_its_charge(self):
        self.start_two_tenant_server()
        self.client.Generate(prompt="a b", n=3, max_tokens=9, prompt_logprobs=2, stop=["a"])
        self.client.Detokenize(token_ids=self.client.Tokenize(text="a b" * 9999).token_ids)
        with contextlib.suppress(grpc.RpcError):
            self.client.Generate(prompt="a", n=0)
        list(self.server.create_trtllm_stub().GetTokenizer())
        control = self.server.create_control_stub()
        streams = [control.SubscribeKvEvents(), *self.open_streams(1, **LONG_RUNNING_REQUEST)]
        for stream in streams:
            next(stream)
        self.assertGreater(self.server.get_metric("caravan_open_bytes"), 0)
        for stream in streams:
            stream.cancel()
        self.server.wait_for_metric("caravan_open_bytes", 0)
