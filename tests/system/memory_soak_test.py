"""Four tenants send the largest valid calls of every kind, while a fifth sends small requests.

The large calls are read, left unread, or frozen in the middle of their messages. The server has an
address-space limit. The test runs for CARAVAN_MEMORY_SOAK_SECONDS, with the seed
CARAVAN_MEMORY_SOAK_SEED, and prints its statistics.
"""

import collections
import concurrent.futures
import contextlib
import os
import random
import socket
import time

import grpc
from google.protobuf import message_factory
from grpc import StatusCode

from tests.support.chat_template import write_chat_template
from tests.support.freezing_proxy import FreezingProxy
from tests.support.grpc_stub import TIMEOUT_SECONDS, load_descriptor_pool, open_channel
from tests.support.openai_test_case import OpenAiTestCase, connect_to_port, format_request
from tests.system.soak_test import flatten_responses, generate_request

DURATION_SECONDS = float(os.environ.get("CARAVAN_MEMORY_SOAK_SECONDS", "20"))
SEED = int(os.environ.get("CARAVAN_MEMORY_SOAK_SEED", "0"))

MIB = 1 << 20
ADDRESS_SPACE_MIB = 3072
MAX_TENANT_MIB = 224
MAX_TOTAL_MIB = 512
LARGE_TENANTS = ["a", "b", "c", "d"]
MAX_OPEN_CALLS_PER_TENANT = 40
CALL_INTERVAL_SECONDS = 0.03
CALL_MODE_WEIGHTS = {"read": 3, "unread": 6, "frozen": 1}

# The 2 MiB prompt is INVALID_ARGUMENT once it is tokenized, since it exceeds the context.
EXPECTED_CODES = {
    StatusCode.OK,
    StatusCode.CANCELLED,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.INVALID_ARGUMENT,
}

# The status is empty if the response has not been read.
CODES_BY_HTTP_STATUS = {
    b"": StatusCode.CANCELLED,
    b"200": StatusCode.OK,
    b"400": StatusCode.INVALID_ARGUMENT,
    b"429": StatusCode.RESOURCE_EXHAUSTED,
}

CallCase = collections.namedtuple("CallCase", ["path", "payload"])


def build_call_case(method_name, **fields):
    method = load_descriptor_pool().FindMethodByName(method_name)
    request = message_factory.GetMessageClass(method.input_type)(**fields)
    path = f"/{method.containing_service.full_name}/{method.name}"
    return CallCase(path, request.SerializeToString())


def build_largest_calls(rng):
    def generate_strings(count):
        return [rng.randbytes(512).hex() for _ in range(count)]

    prompt = rng.choices(range(256), k=2000)
    common_lists = {"stop": generate_strings(64), "stop_token_ids": [300] * 1024}
    common_fields = {"ignore_eos": True, "request_id": "r" * 1024}
    bad_words = generate_strings(1024)
    sampling = {"repetition_penalty": 2, "logit_bias": dict.fromkeys(range(500), 1)}
    cases = [
        build_call_case(f"caravan.v1.Inference.{method_name}", **common_fields, **fields)
        for method_name in ["Generate", "GenerateStream"]
        for fields in [
            {"prompt": "a", "n": 128, "logprobs": 20},
            {"prompt_token_ids": prompt, "n": 128, "prompt_logprobs": 20, "sampling": sampling},
            {"prompt": "a", "n": 128, "bad_words": bad_words, **common_lists},
            {"prompt": "~" * 2 * MIB},
        ]
    ]
    cases += [
        build_call_case(
            "trtllm.TrtllmService.Generate",
            max_tokens=2000,
            streaming=streaming,
            sampling_config={"num_return_sequences": 128},
            output_config={"logprobs": 20, "prompt_logprobs": 20},
            **common_fields,
            **fields,
        )
        for streaming in [False, True]
        for fields in [
            {"tokenized": {"input_token_ids": prompt, "original_text": "a" * 3 * MIB}},
            {"tokenized": {"input_token_ids": [1]}, "bad": bad_words, **common_lists},
        ]
    ]
    return [
        *cases,
        build_call_case("caravan.v1.Inference.Tokenize", text="~" * 2 * MIB),
        build_call_case("caravan.v1.Inference.Detokenize", token_ids=[400] * (MIB // 2)),
        build_call_case("caravan.v1.Control.GetServerState"),
        build_call_case("caravan.v1.Control.SubscribeKvEvents"),
        build_call_case("caravan.v1.Control.StreamIterationStats", earlier_iterations=1024),
        build_call_case("trtllm.TrtllmService.SubscribeKvEvents"),
        build_call_case("trtllm.TrtllmService.GetTokenizer"),
    ]


def build_largest_http_requests(rng, api_key):
    strings = [rng.randbytes(512).hex() for _ in range(1024)]
    prompt = rng.choices(range(256), k=2000)
    messages = [{"role": "user", "content": "a"}]
    generations = [
        ("/v1/completions", {"prompt": "a", "logprobs": 20}),
        ("/v1/completions", {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1}),
        ("/v1/completions", {"prompt": [prompt] * 256, "echo": True}),
        ("/v1/completions", {"prompt": "a", "stop": strings[:64], "bad_words": strings}),
        ("/v1/completions", {"prompt": "~" * 2 * MIB}),
        ("/v1/chat/completions", {"messages": messages, "logprobs": True, "top_logprobs": 20}),
        ("/v1/chat/completions", {"messages": messages * 16384}),
        (
            "/v1/chat/completions",
            {"messages": messages, "chat_template_kwargs": {"a": [{}] * (MIB // 4)}},
        ),
    ]
    common_fields = {"n": 128, "max_tokens": 2000, "ignore_eos": True}
    cases = [
        (path, {**common_fields, "stream": stream, **fields})
        for stream in [False, True]
        for path, fields in generations
    ]
    cases += [
        ("/tokenize", {"prompt": "~" * 2 * MIB, "return_token_strs": True}),
        ("/detokenize", {"tokens": [400] * (MIB // 2)}),
    ]
    return [format_request(path, body, api_key) for path, body in cases]


class HttpCall:
    """Sends `request_bytes`, and has the two methods of a gRPC call that LargeTenant uses."""

    def __init__(self, address, request_bytes):
        self.connection = connect_to_port(address)
        self.connection.sendall(request_bytes)
        self.status_line = b""

    def start_reader(self, reader_pool):
        # The reader owns a duplicate, because another socket may reuse a descriptor after `cancel`.
        return reader_pool.submit(self._discard_response, self.connection.dup())

    def _discard_response(self, connection):
        with connection, contextlib.suppress(ConnectionError):
            while data := connection.recv(1 << 16):
                self.status_line = self.status_line or data[:12]

    def cancel(self):
        with self.connection, contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def code(self):
        return CODES_BY_HTTP_STATUS[self.status_line[9:]]


def discard_responses(call):
    try:
        collections.deque(call, maxlen=0)
    except grpc.RpcError as error:
        assert error.code() in EXPECTED_CODES, error


class LargeTenant:
    """Keeps MAX_OPEN_CALLS_PER_TENANT calls open, on the two gRPC ports and the HTTP port."""

    def __init__(self, name, server, cases, reader_pool):
        self.name = name
        self.server = server
        self.cases = cases
        self.reader_pool = reader_pool
        self.rng = random.Random(f"{SEED} {name}")
        self.http_requests = build_largest_http_requests(self.rng, f"client-{name}")
        self.channels = {
            address: open_channel(address, small_window=True)
            for address in (server.client_address, server.control_address)
        }
        self.open_calls = []  # Of (call, proxy or None).
        self.reader_futures = []
        self.code_counts = collections.Counter()

    def start_call(self):
        case = self.rng.choice(self.cases + self.http_requests)
        [mode] = self.rng.choices(list(CALL_MODE_WEIGHTS), list(CALL_MODE_WEIGHTS.values()))
        if isinstance(case, CallCase):
            self.start_grpc_call(case, mode)
        else:
            self.start_http_call(case, mode)

    def start_http_call(self, request_bytes, mode):
        if mode == "frozen":
            request_bytes = request_bytes[: self.rng.randrange(len(request_bytes))]
        call = HttpCall(self.server.http_address, request_bytes)
        if mode == "read":
            self.reader_futures.append(call.start_reader(self.reader_pool))
        self.open_calls.append((call, None))

    def start_grpc_call(self, case, mode):
        is_client_port = "Inference" in case.path
        address = self.server.client_address if is_client_port else self.server.control_address
        channel, proxy = self.channels[address], None
        if mode == "frozen":
            # The proxy freezes during the request, or during the responses.
            proxy = FreezingProxy(address, 500 + self.rng.randrange(2 * len(case.payload) + 1))
            channel = open_channel(proxy.address)
        key = f"{'client' if is_client_port else 'control'}-{self.name}"
        call = channel.unary_stream(case.path)(
            case.payload, timeout=TIMEOUT_SECONDS, metadata=[("authorization", f"Bearer {key}")]
        )
        if mode == "read":
            self.reader_futures.append(self.reader_pool.submit(discard_responses, call))
        self.open_calls.append((call, proxy))

    def close_call(self):
        call, proxy = self.open_calls.pop(self.rng.randrange(len(self.open_calls)))
        call.cancel()
        if proxy is None:
            self.code_counts[call.code()] += 1
        else:
            proxy.close()

    def run_until(self, end_time):
        try:
            while time.monotonic() < end_time:
                if len(self.open_calls) == MAX_OPEN_CALLS_PER_TENANT:
                    self.close_call()
                self.start_call()
                time.sleep(CALL_INTERVAL_SECONDS)
        finally:
            while self.open_calls:
                self.close_call()
        for future in self.reader_futures:
            future.result()
        return self.code_counts


class MemorySoakTest(OpenAiTestCase):
    def start_limited_server(self):
        client_keys, control_keys = (
            self.write_file(port, "".join(f"{name} {port}-{name}\n" for name in names))
            for port, names in [("client", [*LARGE_TENANTS, "small"]), ("control", LARGE_TENANTS)]
        )
        write_chat_template(self.model_directory)
        return self.start_http_server(
            *("--api-keys-file", client_keys, "--control-keys-file", control_keys),
            *("--max-open-size", f"{MAX_TENANT_MIB}MiB"),
            *("--max-total-open-size", f"{MAX_TOTAL_MIB}MiB"),
            *("--kv-cache-blocks", 2048, "--max-batch-size", 32),
            command_prefix=("prlimit", f"--as={ADDRESS_SPACE_MIB * MIB}"),
        )

    def generate_over_http(self, client, request):
        """Takes a gRPC request's fields, and returns a list like `flatten_responses`."""
        fields = {name: request[name] for name in ("max_tokens", "n", "logprobs")}
        fields |= {"prompt": request["prompt_token_ids"], **request["sampling"]}
        return [
            (choice.index, token_id, logprob)
            for choice in self.complete_text(client, return_token_ids=True, **fields).choices
            for token_id, logprob in zip(
                choice.token_ids, choice.logprobs.token_logprobs, strict=True
            )
        ]

    def test_memory_stays_within_the_limits_and_a_small_tenant_gets_its_solo_outputs(self):
        rng = random.Random(SEED)
        solo_server = self.start_server("--no-block-reuse", "--speculation", "off")
        solo_client = solo_server.create_inference_stub()
        small_cases = [
            (request, flatten_responses([solo_client.Generate(**request)]))
            for request in (generate_request(rng) for _ in range(50))
        ]

        server = self.start_limited_server()
        settings = server.create_control_stub("control-a").GetServerState().settings
        pool_mib = settings.kv_cache_blocks * settings.kv_block_bytes / MIB
        max_resident_mib = 1.1 * (server.get_memory_mib() + pool_mib + MAX_TOTAL_MIB)
        small_client = server.create_inference_stub("client-small")
        small_http_client = self.create_client(server, "client-small")
        cases = build_largest_calls(rng)
        small_request_count, peak_open_mib = 0, 0
        max_thread_count = len(LARGE_TENANTS) * (MAX_OPEN_CALLS_PER_TENANT + 2)
        with concurrent.futures.ThreadPoolExecutor(max_thread_count) as executor:
            tenants = [LargeTenant(name, server, cases, executor) for name in LARGE_TENANTS]
            end_time = time.monotonic() + DURATION_SECONDS
            tenant_futures = [executor.submit(tenant.run_until, end_time) for tenant in tenants]
            while time.monotonic() < end_time:
                calls = [
                    (small_client.GenerateStream(**request), expected_tokens)
                    for request, expected_tokens in rng.sample(small_cases, k=4)
                ]
                for call, expected_tokens in calls:
                    self.assertEqual(flatten_responses(call), expected_tokens)
                request, expected_tokens = rng.choice(small_cases)
                self.assertEqual(
                    self.generate_over_http(small_http_client, request), expected_tokens
                )
                small_request_count += len(calls) + 1
                peak_open_mib = max(peak_open_mib, server.get_metric("caravan_open_bytes") / MIB)
        code_counts = sum((future.result() for future in tenant_futures), collections.Counter())

        peak_resident_mib = server.get_memory_mib("VmHWM")
        print(f"\nLarge calls: { {code.name: count for code, count in code_counts.items()} }")
        print(f"{small_request_count} small requests; at most {peak_open_mib:.0f} MiB charged")
        print(f"At most {peak_resident_mib:.0f} MiB resident, of {max_resident_mib:.0f} allowed")
        self.assertLessEqual(set(code_counts), EXPECTED_CODES)
        self.assertGreater(server.get_metric("caravan_refused_calls_total", "over_limit"), 0)
        self.assertGreater(peak_open_mib, MAX_TOTAL_MIB / 4)
        self.assertLess(peak_resident_mib, max_resident_mib)
        server.wait_for_metric("caravan_open_bytes", 0)
        self.assertEqual(server.check_health(), [True, True])
