"""`--kv-peer` and `--kv-transfer-address`, without a router."""

import hashlib
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

from grpc import StatusCode

from deploy.fleet.launcher import reserve_port
from tests.support.block_load_test_case import (
    NO_LOAD_TIMEOUT_FLAGS,
    NUM_PROMPT_BLOCKS,
    BlockLoadTestCase,
    generate_prompt,
    run_prompt,
)
from tests.support.freezing_proxy import FreezingProxy
from tests.support.kv_events import TOKENS_PER_BLOCK
from tests.support.openai_test_case import fetch_json
from tests.support.system_test_case import TIMEOUT_SECONDS

COMPLETIONS_PATH = "/v1/completions"


def compute_root_digest(salt, prompt):
    tokens = prompt[:TOKENS_PER_BLOCK]
    data = struct.pack(f"<32xI{len(salt)}s{len(tokens)}i", len(salt), salt, *tokens)
    return hashlib.sha256(data).digest()


class KvTransferTest(BlockLoadTestCase):
    def start_prefill_server(self, *flags):
        self.peer = f"127.0.0.1:{self.enterContext(reserve_port()).getsockname()[1]}"
        return self.start_http_server(
            "--control-listen", self.peer, "--kv-transfer-address", self.peer, *flags
        )

    def start_decode_server(self, *flags, peer=None):
        return self.start_http_server("--kv-peer", peer or self.peer, *flags)

    def start_proxy(self, server, block_count):
        """Returns a proxy to the control port of `server` that freezes after `block_count`."""
        block_bytes = server.create_control_stub().GetServerState().settings.kv_block_bytes
        num_bytes = int((block_count + 0.5) * block_bytes)
        proxy = FreezingProxy(self.peer, num_bytes, counts_download=True)
        self.addCleanup(proxy.close)
        return proxy

    def test_relayed_params_load_the_prompt_while_the_prefill_engine_is_busy(self):
        prefill = self.start_prefill_server()
        decode = self.start_decode_server(*NO_LOAD_TIMEOUT_FLAGS)
        body = {"prompt": self.prompt, "temperature": 0, "logprobs": 2, "max_tokens": 5}
        prefill_fields = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        params = fetch_json(prefill, COMPLETIONS_PATH, body | prefill_fields)[1][
            "kv_transfer_params"
        ]
        with prefill.suspend_engine_thread():
            response = fetch_json(decode, COMPLETIONS_PATH, body | {"kv_transfer_params": params})[
                1
            ]
        cached_token_count = response["usage"]["prompt_tokens_details"]["cached_tokens"]
        self.assertEqual(cached_token_count, NUM_PROMPT_BLOCKS * TOKENS_PER_BLOCK)
        self.assertEqual(
            response["choices"], fetch_json(prefill, COMPLETIONS_PATH, body)[1]["choices"]
        )
        decode.wait_for_metric("caravan_kv_loaded_blocks_total", NUM_PROMPT_BLOCKS, "peer")

    def test_invalid_params_and_peers_that_are_not_allowed_are_rejected(self):
        prefill = self.start_prefill_server()
        decode = self.start_decode_server()
        remote_fields = {"do_remote_prefill": True, "remote_host": "127.0.0.1"}
        for server, fields, expected_pattern in [
            (decode, {"do_remote_decode": True}, "do_remote_decode .* --kv-transfer-address"),
            (decode, remote_fields, "remote_port is"),
            (decode, remote_fields | {"remote_port": 1}, "^kv_transfer_params is not .* --kv-peer"),
            (prefill, {"remote_block_ids": [1]}, "remote_block_ids"),
        ]:
            body = {"prompt": "a", "kv_transfer_params": fields}
            status, response = fetch_json(server, COMPLETIONS_PATH, body)
            self.assertEqual(status, 400)
            self.assertRegex(response["error"]["message"], expected_pattern)
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, "kv_peer is not"):
            run_prompt(prefill.create_inference_stub(), self.prompt, kv_peer=self.peer)
        for flag in ("--kv-peer", "--kv-transfer-address"):
            self.assert_startup_fails(f"{flag} is .* must be HOST:PORT", flag, "localhost")
        keys_flags = ("--api-keys-file", self.write_file("keys", "KEY-A"))
        self.assert_startup_fails(
            "needs the control port", *keys_flags, "--kv-transfer-address", self.peer
        )

    def test_peer_with_other_bytes_or_without_the_prompt_is_a_miss(self):
        for flags, expected_pattern in [
            (("--weight-dtype", "int8"), "fingerprints differ"),
            ((), "block 2 of 8 is not in memory"),
        ]:
            prefill = self.start_prefill_server(*flags)
            run_prompt(prefill.create_inference_stub(), self.prompt[: 2 * TOKENS_PER_BLOCK + 1])
            decode = self.start_decode_server(*NO_LOAD_TIMEOUT_FLAGS)
            self.assertEqual(self.count_cached_blocks(decode, kv_peer=self.peer), 0 if flags else 2)
            decode.wait_for_log(expected_pattern, TIMEOUT_SECONDS)
            decode.wait_for_metric("caravan_kv_failed_loads_total", 1, "peer")

    def test_transfer_needs_a_control_key_and_covers_only_its_tenant(self):
        client_flags = ("--api-keys-file", self.write_file("keys", "alice KEY-A\nbob KEY-B\n"))
        control_flags = ("--control-keys-file", self.write_file("control-keys", "peer KEY-P"))
        prefill = self.start_prefill_server(*client_flags, *control_flags, *self.tls_flags)
        credentials = self.create_credentials()
        run_prompt(prefill.create_inference_stub("KEY-A", credentials=credentials), self.prompt)
        key_path = self.write_file("peer-key", "KEY-A")
        decode = self.start_decode_server(
            *(*client_flags, *NO_LOAD_TIMEOUT_FLAGS, "--kv-peer-key-file", key_path),
            *("--kv-peer-ca", self.server_identity.certificate_path),
        )
        self.count_cached_blocks(decode, generate_prompt(1), "KEY-A", kv_peer=self.peer)
        self.assertEqual(prefill.get_metric("caravan_refused_calls_total", "unauthenticated"), 1)
        key_path.write_text("KEY-P")
        decode.popen.send_signal(signal.SIGHUP)
        decode.wait_for_log("Reloaded the credentials", TIMEOUT_SECONDS)
        for api_key, expected_count in [("KEY-B", 0), ("KEY-A", NUM_PROMPT_BLOCKS)]:
            block_count = self.count_cached_blocks(decode, api_key=api_key, kv_peer=self.peer)
            self.assertEqual(block_count, expected_count)

        control = prefill.create_control_stub("KEY-P", credentials=credentials)
        settings = control.GetServerState().settings
        request = {
            "kv_fingerprint": settings.kv_fingerprint,
            "block_digests": [compute_root_digest(b"client alice\xff", self.prompt)],
        }
        (chunk,) = control.ReadKvBlocks(tenant="client alice", **request)
        self.assertEqual(len(chunk.data), settings.kv_block_bytes)
        with self.assert_rpc_error(StatusCode.NOT_FOUND):
            list(control.ReadKvBlocks(tenant="client bob", **request))
        for digests in ([], [b"short"]):
            with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, "block_digests"):
                list(control.ReadKvBlocks(**request | {"block_digests": digests}))

    def test_stalled_transfer_delays_no_other_request_and_survives_the_death_of_its_peer(self):
        prefill = self.start_prefill_server()
        run_prompt(prefill.create_inference_stub(), self.prompt)
        proxy = self.start_proxy(prefill, block_count=3)
        decode = self.start_decode_server(
            "--max-batch-size", 1, *NO_LOAD_TIMEOUT_FLAGS, peer=proxy.address
        )
        with ThreadPoolExecutor() as executor:
            block_count = executor.submit(self.count_cached_blocks, decode, kv_peer=proxy.address)
            self.assertTrue(proxy.is_frozen.wait(TIMEOUT_SECONDS))
            self.count_cached_blocks(decode, generate_prompt(1))
            self.assertEqual(decode.get_metric("caravan_waiting_sequences", "blocks_loading"), 1)
            (request,) = decode.create_control_stub().GetServerState().requests
            self.assertRegex(str(request), "STAGE_LOADING\n.*WAIT_REASON_BLOCKS_LOADING")
            prefill.kill()
            proxy.close()
            self.assertLessEqual(block_count.result(), 3)
        decode.wait_for_metric("caravan_kv_failed_loads_total", 1, "peer")

    def test_stalled_transfer_times_out_by_default(self):
        prefill = self.start_prefill_server()
        run_prompt(prefill.create_inference_stub(), self.prompt)
        proxy = self.start_proxy(prefill, block_count=3)
        decode = self.start_decode_server(peer=proxy.address)
        self.assertLessEqual(self.count_cached_blocks(decode, kv_peer=proxy.address), 3)
        decode.wait_for_metric("caravan_kv_timed_out_loads_total", 1, "peer")
