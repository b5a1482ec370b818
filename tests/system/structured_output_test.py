"""Constrained decoding in the real binary. A random model explores each grammar at random."""

import re
from pathlib import Path

from grpc import StatusCode

from tests.support.chat_template import write_chat_template
from tests.support.random_schemas import generate_schema
from tests.support.schema_sampling import build_schema_request, send_requests, validate_outputs
from tests.support.system_test_case import SystemTestCase, wait_until

NUM_SCHEMAS = 40
NUM_SAMPLES_PER_SCHEMA = 3
# Each token of the random model is one byte. The bias makes the model close its strings.
QUOTE_BIAS = {str(ord('"')): 3}
# Compiling this regex takes many seconds.
EXPENSIVE_REGEX = "".join(f"(.{index}|[a-z]){{1,100}}" for index in range(2000))


def count_threads(server, name):
    name_paths = Path(f"/proc/{server.popen.pid}/task").glob("*/comm")
    return sum(path.read_text() == f"{name}\n" for path in name_paths)


class StructuredOutputTest(SystemTestCase):
    def start_http_server(self, *flags):
        write_chat_template(self.model_directory)
        return f"http://{self.start_server('--http-listen=127.0.0.1:0', *flags).http_address}"

    def test_sampled_outputs_validate_and_equal_their_solo_runs(self):
        bodies = [
            build_schema_request(
                "JSON:",
                generate_schema(schema_seed),
                seed=seed,
                max_tokens=200,
                logit_bias=QUOTE_BIAS,
                logprobs=True,
            )
            for schema_seed in range(NUM_SCHEMAS)
            for seed in range(NUM_SAMPLES_PER_SCHEMA)
        ]
        responses = send_requests(self.start_http_server("--kv-cache-blocks=32"), bodies, 16)
        self.assertGreater(validate_outputs(bodies, responses), 0.8 * len(bodies))
        solo_responses = send_requests(self.start_http_server("--speculation=off"), bodies, 1)
        for response, solo_response in zip(responses, solo_responses, strict=True):
            self.assertEqual(response["choices"], solo_response["choices"])

    def test_every_kind_of_constraint_applies_to_every_sequence(self):
        stub = self.start_server().create_inference_stub()
        for constraint, pattern in (
            ({"regex": r"[A-C]{2}-\d+\.é"}, r"[A-C]{2}-\d+\.é"),
            ({"choices": ["yes", "no", "not sure"]}, "yes|no|not sure"),
            ({"grammar": 'root ::= "<" root ">" | [0-9]'}, r"<*\d>*"),
            ({"json_schema": '{"type": "array", "items": {"const": 1}}'}, r"\[(1(, 1)*)?\]"),
        ):
            response = stub.Generate(prompt="a", n=8, constraint=constraint, sampling={"seed": 1})
            self.assertEqual(len(response.outputs), 8)
            for output in response.outputs:
                self.assertTrue(re.fullmatch(pattern, output.text), output.text)

    def test_an_unenforceable_keyword_is_rejected_with_its_path(self):
        stub = self.start_server().create_inference_stub()
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, "json_schema: #/items/not cannot"):
            stub.Generate(prompt="a", constraint={"json_schema": '{"items": {"not": {}}}'})

    def test_a_tenants_compilations_do_not_block_another_tenant(self):
        keys = {name: name * 32 for name in "ab"}
        keys_path = self.write_file(
            "keys", "".join(f"{name} {key}\n" for name, key in keys.items())
        )
        server = self.start_server("--api-keys-file", keys_path)
        streams = [
            server.create_inference_stub(keys["a"]).GenerateStream(
                prompt="a", constraint={"regex": EXPENSIVE_REGEX + suffix}
            )
            for suffix in "wxyz"
        ]
        wait_until(lambda: count_threads(server, "grammar") >= 2)
        response = server.create_inference_stub(keys["b"]).Generate(
            prompt="a", constraint={"regex": "[a-z]{20}"}
        )
        self.assertRegex(response.outputs[0].text, "^[a-z]{20}$")
        self.assertFalse(all(stream.done() for stream in streams))
        for stream in streams:
            stream.cancel()
