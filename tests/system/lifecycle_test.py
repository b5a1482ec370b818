"""Each row of the lifecycle table in docs/security.md: startup, failures and shutdown."""

import json
import os
import signal
import struct
import subprocess
from pathlib import Path

from grpc import StatusCode

from tests.support.system_test_case import LONG_RUNNING_REQUEST, SystemTestCase, wait_until

REQUEST = {"prompt": "Hello", "max_tokens": 50, "ignore_eos": True}
BF16_NAN = b"\xc0\x7f"


def write_nan_to_embedding(weights_path, token_id):
    """Sets the first element of the token's embedding to NaN, in a bf16 safetensors file."""
    contents = bytearray(weights_path.read_bytes())
    [header_size] = struct.unpack_from("<Q", contents)
    data_offset = 8 + header_size
    embedding = json.loads(contents[8:data_offset])["model.embed_tokens.weight"]
    row_size_bytes = embedding["shape"][1] * len(BF16_NAN)
    offset = data_offset + embedding["data_offsets"][0] + token_id * row_size_bytes
    contents[offset : offset + len(BF16_NAN)] = BF16_NAN
    weights_path.write_bytes(contents)


class LifecycleTest(SystemTestCase):
    def test_sigterm_stops_admission_drains_open_requests_and_exits_with_0(self):
        server = self.start_server("--max-open-requests", 3, "--shutdown-grace", 1000)
        client, trtllm_client = server.create_inference_stub(), server.create_trtllm_stub()
        subscription = server.create_control_stub().SubscribeKvEvents()
        next(subscription)
        with server.suspend_engine_thread():
            streams = self.exhaust_quota(client, 3, REQUEST)
            server.popen.terminate()
            wait_until(lambda: server.check_health() == [False, False])
            self.assertEqual(trtllm_client.HealthCheck().status, "the server is shutting down")
            with self.assert_rpc_error(StatusCode.UNAVAILABLE, "shutting down"):
                client.Generate(**REQUEST)
            with self.assert_rpc_error(StatusCode.UNAVAILABLE, "shutting down"):
                next(trtllm_client.Generate(tokenized={"input_token_ids": [1]}, max_tokens=1))
        for stream in streams:
            self.assertEqual(list(stream)[-1].usage.output_tokens, 50)
        with self.assert_rpc_error(StatusCode.UNAVAILABLE):
            list(subscription)
        self.assertEqual(server.wait_for_exit(), 0)

    def test_grace_period_expiry_or_second_signal_aborts_open_requests(self):
        for grace_seconds, signal_numbers in [
            (0.1, [signal.SIGTERM]),
            (1000, [signal.SIGINT, signal.SIGTERM]),
        ]:
            server = self.start_server("--shutdown-grace", grace_seconds, "--max-batch-size", 1)
            stream = server.create_inference_stub().GenerateStream(**LONG_RUNNING_REQUEST)
            next(stream)
            for signal_number in signal_numbers:
                server.popen.send_signal(signal_number)
            with self.assert_rpc_error(StatusCode.UNAVAILABLE, "shutting down"):
                list(stream)
            self.assertEqual(server.wait_for_exit(), 0)

    def test_no_socket_is_open_during_model_loading_and_sigterm_exits_with_0(self):
        # Reading a FIFO blocks the loader until the writer closes it.
        tokenizer_path = self.model_directory / "tokenizer.json"
        tokenizer_path.unlink()
        os.mkfifo(tokenizer_path)
        with subprocess.Popen(self.build_serve_command()) as process, tokenizer_path.open("w"):
            descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
            open_files = [os.readlink(path) for path in descriptors if int(path.name) > 2]
            process.terminate()
            self.assertEqual(process.wait(), 0)
        self.assertNotIn("socket:", " ".join(open_files))

    def test_hung_engine_fails_health_checks_and_exits_with_1(self):
        server = self.start_server("--step-timeout", 0.2, "--shutdown-grace", 1000)
        client = server.create_inference_stub()
        with server.suspend_engine_thread():
            # An idle engine does not count as hung.
            with self.assert_rpc_error(StatusCode.DEADLINE_EXCEEDED):
                list(server.create_control_stub().SubscribeKvEvents(timeout=0.5))
            self.assertEqual(server.check_health(), [True, True])

            stream = client.GenerateStream(**REQUEST)
            wait_until(lambda: server.check_health() == [False, False])
            server.popen.terminate()  # Ends the grace period.
            with self.assert_rpc_error(StatusCode.UNAVAILABLE):
                list(stream)
        self.assertEqual(server.wait_for_exit(), 1)
        self.assertIn("--step-timeout of 0.2 s", server.read_log())

    def test_weights_or_pool_exceeding_memory_fail_startup_with_the_sizes(self):
        self.assert_startup_fails(
            r"the KV pool would take (1048576|1081344) MiB, but only \d+ MiB are available",
            *("--kv-cache-blocks", 1 << 26),
        )
        config = json.loads((self.model_directory / "config.json").read_text())
        config |= {"hidden_size": 1 << 16, "intermediate_size": 1 << 18, "num_hidden_layers": 1000}
        self.write_file("model/config.json", json.dumps(config))
        self.assert_startup_fails(r"weights take \d{8} MiB, but only \d+ MiB are available")

    def test_non_finite_logits_fail_only_their_request_and_corrupt_no_block(self):
        nan_token_id = 7
        write_nan_to_embedding(self.model_directory / "model.safetensors", nan_token_id)
        valid_request = {"prompt_token_ids": [1, 2, 3], "max_tokens": 20, "logprobs": 2}
        for kv_cache_dtype in ["bf16", "int8"]:
            server = self.start_server("--kv-cache-blocks", 4, "--kv-cache-dtype", kv_cache_dtype)
            client = server.create_inference_stub()
            solo_outputs = client.Generate(**valid_request).outputs
            for nan_token_count in [60, 10, 30]:
                concurrent_stream = client.GenerateStream(**valid_request)
                nan_prompt = [1, 2] + [nan_token_id] * nan_token_count
                with self.assert_rpc_error(StatusCode.INTERNAL, "not finite"):
                    client.Generate(prompt_token_ids=nan_prompt, max_tokens=1)
                deltas = [response.outputs[0] for response in concurrent_stream]
                token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
                self.assertEqual(token_ids, solo_outputs[0].token_ids)
                self.assertEqual(client.Generate(**valid_request).outputs, solo_outputs)
            self.assertEqual(server.check_health(), [True, True])
