"""`--disk-cache-dir`: restarts, keys, damage, limits, events and crashes."""

import contextlib
import os
import random
import shutil
import stat
import threading
import time

import grpc

from tests.support.block_load_test_case import (
    NO_LOAD_TIMEOUT_FLAGS,
    NUM_PROMPT_BLOCKS,
    BlockLoadTestCase,
    generate_prompt,
    run_prompt,
)
from tests.support.random_adapter import write_random_adapter
from tests.support.system_test_case import BINARY, TIMEOUT_SECONDS, check_output, wait_until

WRITTEN_METRIC = "caravan_kv_disk_written_blocks_total"
DISK_LEVEL = 2


class DiskCacheTest(BlockLoadTestCase):
    def setUp(self):
        super().setUp()
        self.cache_directory = self.temp_directory / "cache"

    def start_disk_server(self, *flags, **options):
        disk_flags = ("--disk-cache-dir", self.cache_directory, *NO_LOAD_TIMEOUT_FLAGS)
        return self.start_server(*disk_flags, *flags, **options)

    def list_block_files(self):
        """The most recently used file is last."""
        return sorted(self.cache_directory.glob("*/*.kv"), key=os.path.getmtime)

    def write_prompt(self, *flags, api_key=None, **fields):
        server = self.start_disk_server(*flags)
        run_prompt(server.create_inference_stub(api_key), self.prompt, **fields)
        server.wait_for_metric(WRITTEN_METRIC, NUM_PROMPT_BLOCKS)
        server.kill()

    def test_blocks_survive_a_restart_in_private_files_and_are_reported_at_their_level(self):
        self.write_prompt()
        paths = [self.cache_directory, *self.cache_directory.rglob("*")]
        self.assertEqual({stat.S_IMODE(path.stat().st_mode) for path in paths}, {0o600, 0o700})
        server = self.start_disk_server()
        stream = server.create_control_stub().SubscribeKvEvents()
        self.addCleanup(stream.cancel)
        created_event, _, stored_event = next(stream).events
        self.assertEqual(len(created_event.created.num_blocks_per_cache_level), DISK_LEVEL + 1)
        levels = [block.cache_level for block in stored_event.stored.blocks]
        self.assertEqual(levels, [DISK_LEVEL] * NUM_PROMPT_BLOCKS)

        self.assertEqual(self.count_cached_blocks(server), NUM_PROMPT_BLOCKS)
        changes = [event.updated.cache_level for event in next(stream).events]
        self.assertEqual(
            [(change.old_value, change.new_value) for change in changes],
            [(DISK_LEVEL, 0)] * NUM_PROMPT_BLOCKS,
        )
        server.wait_for_metric("caravan_kv_loaded_blocks_total", NUM_PROMPT_BLOCKS, "disk")
        self.assertEqual(server.get_metric(WRITTEN_METRIC), 0)
        stats = check_output(BINARY, "stats", "--once", "--address", server.control_address)
        self.assertRegex(stats, r"Disk tier .* 8 of \d+; 0 written, 8 loaded")

    def test_every_setting_that_changes_the_bytes_is_a_miss(self):
        self.write_prompt()
        other_model = self.temp_directory / "other"
        check_output(BINARY, "random-model", "--shape", "tiny", "--seed", 5, other_model)
        for flags in [
            ("--model", other_model),
            ("--weight-dtype", "int8"),
            ("--kv-cache-dtype", "int8"),
            ("--max-attention-window", 32),
            ("--tokens-per-block", 32),
            ("--tensor-parallel-size", 2, "--threads", 2),
        ]:
            stub = self.start_disk_server(*flags).create_inference_stub()
            self.assertEqual(run_prompt(stub, self.prompt)[0], 0, flags)
        copied_model = shutil.copytree(self.model_directory, self.temp_directory / "copy")
        flags = ("--model", copied_model, "--threads", 2, "--max-num-tokens", 7)
        server = self.start_disk_server(*flags, "--max-seq-len", 200)
        self.assertEqual(self.count_cached_blocks(server), NUM_PROMPT_BLOCKS)

    def test_tenants_salts_and_adapters_share_no_blocks_and_a_clear_deletes_the_files(self):
        adapter_directory = self.temp_directory / "adapter"
        write_random_adapter(self.model_directory, adapter_directory, rank=4, seed=1)
        flags = ["--api-keys-file", self.write_file("keys", "alice KEY-A\nbob KEY-B\n")]
        flags += ["--trusted-network", "--lora", f"sql={adapter_directory}"]
        self.write_prompt(*flags, api_key="KEY-A", adapter="sql", cache_salt="a")
        server = self.start_disk_server(*flags)
        for api_key, adapter, salt, expected_count in [
            ("KEY-B", "sql", "a", 0),
            ("KEY-A", "", "a", 0),
            ("KEY-A", "sql", "b", 0),
            ("KEY-A", "sql", "a", NUM_PROMPT_BLOCKS),
        ]:
            stub = server.create_inference_stub(api_key)
            block_count, _ = run_prompt(stub, self.prompt, adapter=adapter, cache_salt=salt)
            self.assertEqual(block_count, expected_count)
        server.wait_for_metric(WRITTEN_METRIC, 3 * NUM_PROMPT_BLOCKS)
        server.create_control_stub().ClearKvCache(tenant="client alice")
        self.assertEqual(len(self.list_block_files()), NUM_PROMPT_BLOCKS)
        server.create_control_stub().ClearKvCache()
        self.assertEqual(self.list_block_files(), [])

    def test_damaged_file_is_a_miss_and_is_written_again(self):
        def flip_bit(path, offset):
            contents = bytearray(path.read_bytes())
            contents[offset] ^= 1
            path.write_bytes(contents)

        def replace_with_another_file(path):
            shutil.copyfile(next(file for file in self.list_block_files() if file != path), path)

        self.write_prompt()
        for damage_file in [
            lambda path: flip_bit(path, -1),
            lambda path: flip_bit(path, 120),
            lambda path: os.truncate(path, 1000),
            lambda path: path.chmod(0o666),
            lambda path: path.unlink(),
            replace_with_another_file,
        ]:
            for is_before_start in (True, False):
                server = None if is_before_start else self.start_disk_server()
                damage_file(self.list_block_files()[-1])
                server = server or self.start_disk_server()
                self.assertLess(self.count_cached_blocks(server), NUM_PROMPT_BLOCKS)
                self.assertEqual(server.stop(TIMEOUT_SECONDS), 0)
                self.assertEqual(len(self.list_block_files()), NUM_PROMPT_BLOCKS)
        self.assertEqual(self.count_cached_blocks(self.start_disk_server()), NUM_PROMPT_BLOCKS)

    def test_size_limit_covers_the_files_of_other_models_and_spares_unrelated_files(self):
        self.write_prompt("--weight-dtype", "int8")
        unrelated_path = self.list_block_files()[0].parent.with_name("notes.kv")
        unrelated_path.touch()
        max_bytes = 20 * self.list_block_files()[0].stat().st_size
        server = self.start_disk_server("--disk-cache-size", max_bytes)
        for seed in range(1, 5):
            self.count_cached_blocks(server, generate_prompt(seed))
            server.wait_for_metric(WRITTEN_METRIC, seed * NUM_PROMPT_BLOCKS)
            self.assertLessEqual(sum(map(os.path.getsize, self.list_block_files())), max_bytes)
        self.assertEqual(len(list(self.cache_directory.iterdir())), 2)
        self.assertTrue(unrelated_path.exists())
        server = self.start_disk_server()
        self.assertEqual(self.count_cached_blocks(server, generate_prompt(4)), NUM_PROMPT_BLOCKS)
        self.assertEqual(self.count_cached_blocks(server, generate_prompt(1)), 0)

    def test_write_errors_are_counted_and_leave_no_file(self):
        server = self.start_disk_server(command_prefix=["prlimit", "--fsize=8000"])
        self.assertEqual(self.count_cached_blocks(server), 0)
        server.wait_for_metric("caravan_kv_disk_write_errors_total", NUM_PROMPT_BLOCKS)
        server.wait_for_log("Cannot write to the disk cache: .*File too large", TIMEOUT_SECONDS)
        self.assertEqual(self.list_block_files(), [])

    def test_two_servers_share_a_directory_that_is_deleted_while_they_run(self):
        flags = ("--kv-cache-blocks", NUM_PROMPT_BLOCKS + 1, "--disk-cache-size", "1MiB")
        servers = [self.start_disk_server(*flags) for _ in range(2)]
        rng = random.Random(0)
        for index in range(60):
            if index == 20:
                shutil.rmtree(self.cache_directory, ignore_errors=True)
            self.count_cached_blocks(rng.choice(servers), generate_prompt(rng.randrange(4)))
        self.assertGreater(servers[0].get_metric("caravan_kv_loaded_blocks_total"), 0)
        wait_until(self.list_block_files)

    def test_invalid_settings_are_rejected_by_name(self):
        flags = ("--disk-cache-dir", self.cache_directory)
        self.assert_startup_fails("--disk-cache-size is 100, but", *flags, "--disk-cache-size", 100)
        self.assert_startup_fails("--disk-cache-dir", "--disk-cache-size", "1GiB")
        self.assert_startup_fails("--no-block-reuse", *flags, "--no-block-reuse")
        file_path = self.write_file("file", "")
        self.assert_startup_fails("--disk-cache-dir: cannot create", "--disk-cache-dir", file_path)
        next(self.cache_directory.iterdir()).chmod(0o777)
        self.assert_startup_fails("--disk-cache-dir: .* with mode 700", *flags)

    def test_sigkill_during_writes_changes_no_output(self):
        """CARAVAN_TEST_KILLS selects a longer run."""
        rng, num_loaded_blocks, prompts = random.Random(0), 0, []
        kill_count = int(os.environ.get("CARAVAN_TEST_KILLS", "10"))
        for _ in range(kill_count):
            server = self.start_disk_server("--disk-cache-size", "32MiB")
            num_loaded_blocks += sum(self.count_cached_blocks(server, text) for text in prompts)
            prompts = [generate_prompt(rng.random(), block_count=30) for _ in range(3)]
            stub = server.create_inference_stub()
            earlier_files = set(self.cache_directory.glob("*/*.kv"))
            client = threading.Thread(target=run_until_killed, args=(stub, prompts))
            client.start()
            num_new_files, deadline = rng.randrange(1, 60), time.monotonic() + TIMEOUT_SECONDS
            while len(set(self.cache_directory.glob("*/*.kv")) - earlier_files) < num_new_files:
                self.assertLess(time.monotonic(), deadline)
            server.kill()
            client.join()
        self.assertGreater(num_loaded_blocks, kill_count)


def run_until_killed(stub, prompts):
    with contextlib.suppress(grpc.RpcError):
        for prompt in prompts:
            run_prompt(stub, prompt)
