"""`--kv-events-zmq`: the live stream, replays, snapshots, cache keys, and the access rule."""

import json
import random
import time

import msgpack
import zmq

from deploy.fleet.launcher import add_default_flags
from tests.support.kv_events import (
    TOKENS_PER_BLOCK,
    BlockIndex,
    compute_block_hashes,
    connect_socket,
    read_replay,
)
from tests.support.random_adapter import write_random_adapter
from tests.support.system_test_case import TIMEOUT_SECONDS, SystemTestCase

EPHEMERAL_ENDPOINT = "tcp://127.0.0.1:*"
REPLAY_FLAGS = ("--kv-events-replay", EPHEMERAL_ENDPOINT)


class KvEventsTestCase(SystemTestCase):
    def setUp(self):
        super().setUp()
        self.rng = random.Random(0)

    def start_publisher(self, *flags):
        defaults = {"--kv-events-zmq": EPHEMERAL_ENDPOINT, "--kv-events-hash": "sha256_cbor"}
        self.server = self.start_server(
            "--served-model-name", "tiny", *add_default_flags(flags, defaults)
        )
        self.inference = self.server.create_inference_stub()

    def connect(self, *arguments):
        return self.enterContext(connect_socket(*arguments))

    def subscribe(self):
        """Returns the first message, which shows that the subscription is active."""
        self.socket = self.connect(zmq.SUB, self.server.kv_events_endpoint)
        self.index = BlockIndex()
        return self.receive_message()

    def receive_message(self):
        frames = self.socket.recv_multipart()
        self.index.apply_message(frames)
        return frames

    def receive_until(self, predicate):
        deadline, messages = time.monotonic() + TIMEOUT_SECONDS, []
        while not predicate():
            self.assertLess(time.monotonic(), deadline)
            messages.append(self.receive_message())
        return messages

    def generate_prompt(self, block_count):
        """The last block is partial."""
        return self.rng.choices(range(500), k=block_count * TOKENS_PER_BLOCK + 5)

    def cache_prompt(self, prompt, stub=None, **fields):
        (stub or self.inference).Generate(prompt_token_ids=prompt, max_tokens=1, **fields)
        return set(compute_block_hashes(prompt))

    def receive_until_barrier(self, stub=None):
        """Caches a new block, and receives every event up to its own. Returns the other events."""
        barrier_hashes = self.cache_prompt(self.generate_prompt(1), stub)
        self.receive_until(lambda: barrier_hashes <= self.index.get_hashes())
        events, self.index.events = self.index.events[:-1], []
        return events

    def request_replay(self, sequence_number):
        with connect_socket(zmq.DEALER, self.server.kv_replay_endpoint) as socket:
            socket.send_multipart([b"", sequence_number.to_bytes(8)])
            return read_replay(socket)


def build_index(messages):
    index = BlockIndex()
    for frames in messages:
        index.apply_message(frames)
    return index


class LiveStreamTest(KvEventsTestCase):
    def test_full_blocks_are_stored_in_vllm_format_then_removed_and_cleared(self):
        self.start_publisher("--kv-cache-blocks", 8)
        self.subscribe()
        prompt = self.generate_prompt(3)
        hashes = compute_block_hashes(prompt)
        self.cache_prompt(prompt[:40])
        self.cache_prompt(prompt)
        topic, _, payload = self.receive_until(lambda: hashes[2] in self.index.get_hashes())[-1]
        self.assertEqual(topic, b"kv@tiny")
        timestamp, events, rank = msgpack.unpackb(payload)
        self.assertAlmostEqual(timestamp, time.time(), delta=TIMEOUT_SECONDS)
        expected_event = {
            "type": "BlockStored",
            "block_hashes": hashes[2:],
            "parent_block_hash": hashes[1],
            "token_ids": prompt[32:48],
            "block_size": TOKENS_PER_BLOCK,
            "medium": "GPU",
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        } | dict.fromkeys(["lora_id", "lora_name", "extra_keys"])
        self.assertEqual((events, rank), ([expected_event], 0))
        self.assertEqual(self.index.get_hashes(), set(hashes))

        evicting_hashes = self.cache_prompt(self.generate_prompt(7))
        self.receive_until(lambda: self.index.get_hashes() == evicting_hashes)
        self.server.create_control_stub().ClearKvCache()
        self.receive_until(lambda: not self.index.blocks)
        self.assertEqual(self.index.events[-1], {"type": "AllBlocksCleared"})
        self.assertEqual(msgpack.unpackb(self.receive_message()[2])[1], [], "not a heartbeat")

    def test_default_hashes_are_those_of_the_control_port(self):
        self.server = self.start_server("--kv-events-zmq", EPHEMERAL_ENDPOINT)
        self.cache_prompt(self.generate_prompt(3), self.server.create_inference_stub())
        self.subscribe()
        self.receive_until(lambda: self.index.blocks)
        stream = self.server.create_control_stub().SubscribeKvEvents()
        self.addCleanup(stream.cancel)
        expected_hashes = [block.block_hash for block in next(stream).events[-1].stored.blocks]
        self.assertEqual(self.index.events[-1]["block_hashes"], expected_hashes)

    def test_late_subscriber_gets_a_checkpoint_if_it_cannot_request_one_and_a_clear_on_exit(self):
        self.start_publisher("--kv-events-topic", "custom")
        hashes = self.cache_prompt(self.generate_prompt(3))
        self.assertEqual(self.subscribe()[0], b"custom")
        self.receive_until(lambda: self.index.get_hashes() == hashes)
        self.server.wait_for_metric("caravan_kv_event_checkpoints_total", 1)
        self.assertEqual(self.server.stop(), 0)
        self.receive_until(lambda: not self.index.blocks)

    def test_index_matches_the_cache_while_tenants_share_prefixes_and_blocks_change_tiers(self):
        keys_flags = ("--api-keys-file", self.write_file("keys", "alice a\nbob b"))
        pool_flags = ("--kv-cache-blocks", 12, "--host-cache-size", "256KiB")
        self.start_publisher(*keys_flags, *pool_flags, "--trusted-network")
        stubs = [self.server.create_inference_stub(key) for key in "ab"]
        self.subscribe()
        prompts = [self.generate_prompt(4) for _ in range(6)]
        event_kinds = set()
        for _ in range(10):
            for _ in range(10):
                prompt = self.rng.choice(prompts)[: self.rng.randrange(1, 70)]
                self.cache_prompt(prompt, self.rng.choice(stubs))
            barrier_hashes = self.cache_prompt(self.generate_prompt(1), stubs[0])
            expected_blocks = self.fetch_cached_blocks()
            self.assertLessEqual(barrier_hashes, {value for value, _ in expected_blocks})
            self.receive_until(lambda blocks=expected_blocks: self.index.blocks == blocks)
            event_kinds |= {(event["type"], event.get("medium")) for event in self.index.events}
        for medium in ("GPU", "CPU"):
            self.assertLessEqual({("BlockStored", medium), ("BlockRemoved", medium)}, event_kinds)

    def fetch_cached_blocks(self):
        """Reads the control port's snapshot, which is one batch for a cache of this size."""
        stream = self.server.create_control_stub().SubscribeKvEvents()
        prefixes_by_hash, blocks = {0: []}, set()
        for event in next(stream).events:
            prefix = prefixes_by_hash[event.stored.parent_hash]
            for block in event.stored.blocks:
                prefix = prefixes_by_hash[block.block_hash] = [*prefix, *block.token_ids]
                blocks.add((compute_block_hashes(prefix)[-1], ("GPU", "CPU")[block.cache_level]))
        stream.cancel()
        return blocks


class CacheKeyTest(KvEventsTestCase):
    def test_salted_blocks_and_blocks_with_extended_rope_are_omitted(self):
        config = json.loads((self.model_directory / "config.json").read_text())
        config["max_position_embeddings"] = 64
        config["rope_scaling"] = {"rope_type": "dynamic", "factor": 4.0}
        self.write_file("model/config.json", json.dumps(config))
        self.start_publisher("--max-seq-len", 256, *REPLAY_FLAGS)
        self.subscribe()
        prompt = self.generate_prompt(5)
        self.cache_prompt(prompt[:20], cache_salt="secret")
        self.cache_prompt(prompt[:40], cache_salt="secret")
        self.cache_prompt(prompt)
        self.assertEqual(self.receive_until_barrier(), [])

    def test_adapters_and_included_salts_are_named_but_tenants_are_not(self):
        adapter = write_random_adapter(self.model_directory, self.temp_directory / "lora", 8, 0)
        self.start_publisher(
            *("--api-keys-file", self.write_file("keys", "alice SECRET"), "--trusted-network"),
            *("--kv-events-include-salts", f"--lora=sql={adapter}", *REPLAY_FLAGS),
        )
        self.inference = self.server.create_inference_stub("SECRET")
        self.subscribe()
        prompt = self.generate_prompt(2)
        for adapter_name, salt in [("", ""), ("", "a"), ("", "b"), ("sql", ""), ("sql", "a")]:
            self.cache_prompt(prompt, adapter=adapter_name, cache_salt=salt)
        events = self.receive_until_barrier()
        adapter_id = self.server.create_control_stub().ListAdapters().adapters[0].id
        self.assertEqual(
            [(event["lora_name"], event["lora_id"], event["extra_keys"]) for event in events],
            [
                (None, None, None),
                (None, None, [["a"], None]),
                (None, None, [["b"], None]),
                ("sql", adapter_id, [["sql"], ["sql"]]),
                ("sql", adapter_id, [["sql", "a"], ["sql"]]),
            ],
        )
        self.assertNotRegex(
            b"".join(frames[2] for frames in self.request_replay(0)), b"alice|SECRET"
        )


class RecoveryTest(KvEventsTestCase):
    def test_replay_repeats_the_live_batches_and_ignores_malformed_requests(self):
        self.start_publisher(*REPLAY_FLAGS)
        self.subscribe()
        for _ in range(3):
            self.cache_prompt(self.generate_prompt(2))
        live_messages = self.receive_until(lambda: len(self.index.blocks) == 6)
        first_number = int.from_bytes(live_messages[0][1])
        self.assertEqual(self.request_replay(first_number)[: len(live_messages)], live_messages)
        all_messages = self.request_replay(0)
        self.assertEqual(all_messages[0][1], bytes(8))
        self.assertEqual(build_index(all_messages).blocks, self.index.blocks)

        socket = self.connect(zmq.DEALER, self.server.kv_replay_endpoint)
        invalid_requests = [[b""], [bytes(8)], [b"", b"1"], [b"x", bytes(8)], [b"", bytes(8), b""]]
        for frames in [*invalid_requests, [b"", (1 << 40).to_bytes(8)]]:
            socket.send_multipart(frames)
        self.assertEqual(read_replay(socket), [])
        self.assertEqual(self.server.get_metric("caravan_kv_event_requests_total", "invalid"), 5)
        self.assertEqual(self.server.get_metric("caravan_kv_event_checkpoints_total"), 0)

    def test_replay_older_than_the_buffer_starts_with_a_checkpoint_of_the_live_stream(self):
        self.start_publisher("--event-buffer-size", 8, *REPLAY_FLAGS)
        self.subscribe()
        hashes = set().union(*(self.cache_prompt(self.generate_prompt(5)) for _ in range(40)))
        # A publisher that fell behind the event log has already published the checkpoint.
        live_messages = self.receive_until(lambda: self.index.get_hashes() == hashes)
        messages = self.request_replay(0)
        index = build_index(messages)
        self.assertEqual(index.events[0], {"type": "AllBlocksCleared"})
        self.assertEqual(index.get_hashes(), hashes)
        self.assertGreater(len(messages), 1)
        live_messages += self.receive_until(
            lambda: self.index.sequence_number == index.sequence_number
        )
        self.assertEqual(live_messages[-len(messages) :], messages)
        self.assertEqual(self.request_replay(0)[0], messages[0], "the checkpoint was not shared")

    def test_peers_that_do_not_read_delay_no_one_and_a_slow_replay_is_complete(self):
        # A Unix socket's buffer is small enough for this replay to fill it and libzmq's queue.
        self.start_publisher("--kv-events-replay", f"ipc://{self.temp_directory}/replay")
        self.connect(zmq.SUB, self.server.kv_events_endpoint, 1)
        for _ in range(700):
            self.cache_prompt(self.generate_prompt(8))
        slow_socket = self.connect(zmq.DEALER, self.server.kv_replay_endpoint, 1)
        slow_socket.send_multipart([b"", bytes(8)])
        self.server.wait_for_metric("caravan_kv_event_requests_total", 1, "replay")
        messages = self.request_replay(0)
        slow_messages = read_replay(slow_socket)
        self.assertGreater(len(slow_messages), 600)
        self.assertEqual(slow_messages, messages[: len(slow_messages)])

    def test_snapshot_joins_the_live_stream_and_a_restart_changes_the_publisher_id(self):
        self.start_publisher("--event-buffer-size", 8, "--kv-events-snapshot", EPHEMERAL_ENDPOINT)
        hashes = set().union(*(self.cache_prompt(self.generate_prompt(5)) for _ in range(4)))
        socket = self.connect(zmq.SUB, self.server.kv_events_endpoint)
        live_frames = socket.recv_multipart()
        with connect_socket(zmq.REQ, self.server.kv_snapshot_endpoint) as snapshot_socket:
            snapshot_socket.send(b"snapshot")
            cut, publisher_id, *payloads = snapshot_socket.recv_multipart()
        # llm-d reads the id from the last bytes of a batch of four elements.
        self.assertEqual(live_frames[2][:1] + live_frames[2][-18:], b"\x94\xc4\x10" + publisher_id)
        while live_frames[1] != cut:
            live_frames = socket.recv_multipart()
        self.socket, self.index = socket, BlockIndex()
        for payload in payloads:
            self.index.apply_payload(payload)
        hashes |= self.cache_prompt(self.generate_prompt(2))
        self.receive_until(lambda: self.index.get_hashes() == hashes)

        self.server.kill()
        self.server.start()
        self.server.wait_until_listening(TIMEOUT_SECONDS)
        self.assertNotEqual(msgpack.unpackb(self.subscribe()[2])[3], publisher_id)


class EndpointTest(KvEventsTestCase):
    def test_exposed_endpoint_or_credentials_require_trusted_network(self):
        keys_path = self.write_file("keys", "a-key")
        local_flags = ("--kv-events-zmq", EPHEMERAL_ENDPOINT)
        for flags, expected_pattern in [
            (("--kv-events-zmq", "tcp://*:5557"), "--kv-events-zmq: .* not a loopback address"),
            ((*local_flags, "--kv-events-replay", "tcp://[::]:0"), "--kv-events-replay: "),
            ((*local_flags, "--kv-events-snapshot", "tcp://0.0.0.0:0"), "--kv-events-snapshot: "),
            ((*local_flags, "--api-keys-file", keys_path), "would bypass"),
            (("--kv-events-zmq", "ipc://events", "--control-keys-file", keys_path), "would bypass"),
        ]:
            with self.subTest(flags):
                pattern = f"{expected_pattern}.*--trusted-network"
                self.assert_startup_fails(pattern, *flags, *self.missing_model_flags)
                self.assert_access_check_passes(*flags, "--trusted-network")

    def test_invalid_flags_are_rejected_by_name(self):
        for flags, expected_pattern in [
            (("--kv-events-zmq", "127.0.0.1:5557"), "neither tcp://HOST:PORT nor ipc://PATH"),
            (("--kv-events-zmq", "tcp://127.0.0.1"), "--kv-events-zmq: .*not a host:port"),
            (("--kv-events-zmq", "ipc://@events"), "abstract"),
            (("--kv-events-zmq", ""), "--kv-events-zmq: the value is empty"),
            (REPLAY_FLAGS, "--kv-events-replay requires --kv-events-zmq"),
            (("--kv-events-config", "{}"), "--kv-events-zmq"),
        ]:
            with self.subTest(flags):
                self.assert_startup_fails(expected_pattern, *flags, *self.missing_model_flags)

    def test_ipc_endpoint_replaces_only_the_socket_of_a_dead_server(self):
        endpoint = f"ipc://{self.temp_directory}/events"
        self.server = self.start_server("--kv-events-zmq", endpoint)
        file_path = self.write_file("file", "contents")
        for used_endpoint in (endpoint, f"ipc://{file_path}"):
            self.assert_startup_fails(
                "--kv-events-zmq: .* in use", "--kv-events-zmq", used_endpoint
            )
        self.assertEqual(file_path.read_text(), "contents")
        self.server.kill()
        self.server = self.start_server("--kv-events-zmq", endpoint)
        self.subscribe()
