"""The arguments and the life cycle of the private server of `LLM`."""

import contextlib
import os
import select
import signal
import stat
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from caravan import LLM, CaravanError, KvCacheConfig, ServerStartError, ServerUnavailableError

from tests.support.llm_test_case import (
    DEFAULT_LLM_FLAGS,
    LONG_RUNNING_PARAMS,
    LlmTestCase,
    create_params,
    wait_for_active_requests,
)
from tests.support.system_test_case import TIMEOUT_SECONDS, wait_until

SCRIPT_PREAMBLE = """
import os, signal, sys
from caravan import *
from tests.support.llm_test_case import *
signal.signal(signal.SIGINT, signal.default_int_handler)
flags = {flags!r}
"""


def get_socket_directory(address):
    return Path(address.removeprefix("unix:")).parent


class ArgumentsTest(LlmTestCase):
    def test_keyword_arguments_are_flags(self):
        llm = self.start_llm(
            tensor_parallel_size=2,
            threads=2,
            max_seq_len=100,
            deterministic=False,
            revision=None,
            enable_prefix_caching=False,
            http_allow_host=["a.test", "b.test"],
            http_listen="127.0.0.1:0",
        )
        settings = llm.get_server_state().settings
        self.assertEqual((settings.max_seq_len, settings.block_reuse), (100, False))
        self.assertRegex(llm.http_address, r"^127\.0\.0\.1:[1-9]")
        self.assertEqual(llm.generate("a", create_params(2)).outputs[0].length, 2)

    def test_kv_cache_config_sets_its_flags(self):
        config = KvCacheConfig(
            enable_block_reuse=True,
            max_tokens=1000,
            host_cache_size=1 << 20,
            max_attention_window=[64, 64],
            dtype="int8",
            event_buffer_max_size=7,
        )
        llm = self.start_llm(kv_cache_config=config, tokens_per_block=None, kv_cache_blocks=None)
        settings = llm.get_server_state().settings
        self.assertEqual((settings.kv_cache_blocks, settings.tokens_per_block), (32, 32))
        self.assertEqual(settings.host_cache_blocks, (1 << 20) // settings.kv_block_bytes)
        self.assertEqual((settings.max_attention_window, settings.kv_cache_dtype), (64, "int8"))
        self.assertEqual((settings.event_buffer_size, settings.block_reuse), (7, True))

    def test_start_errors_name_their_cause_and_leave_no_files(self):
        socket_root = self.temp_directory / "sockets"
        socket_root.mkdir()
        self.enterContext(mock.patch("tempfile.tempdir", str(socket_root)))
        for expected_pattern, flags in [
            ("flag of vLLM; Caravan's equivalent is --max-seq-len", {"max_model_len": 10}),
            ("unknown flag --missing", {"missing": False}),
            ("--max-batch-size", {"max_batch_size": 0}),
            ("memory-fraction", {"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}),
            ("both", {"enable_block_reuse": True, "enable_prefix_caching": False}),
            ("same for all layers", {"kv_cache_config": {"max_attention_window": [32, 64]}}),
            ("api_keys_file.*Client", {"api_keys_file": "keys"}),
        ]:
            with self.assertRaisesRegex(ServerStartError, expected_pattern):
                self.create_llm(**flags)
        with self.assertRaisesRegex(ServerStartError, "neither a directory"):
            LLM(self.temp_directory / "missing")
        self.assertEqual(list(socket_root.iterdir()), [])

    def test_server_log_goes_to_the_logger(self):
        with self.assertLogs("caravan") as logs:
            self.start_llm().generate("a", request_id="logged-id")
            wait_until(lambda: any("request_id=logged-id" in line for line in logs.output))


class LifeCycleTest(LlmTestCase):
    def start_script(self, code):
        flags = {"model": str(self.model_directory), "max_batch_size": 1, **DEFAULT_LLM_FLAGS}
        process = subprocess.Popen(
            [sys.executable, "-uc", SCRIPT_PREAMBLE.format(flags=flags) + textwrap.dedent(code)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env={**os.environ, "TMPDIR": str(self.temp_directory)},
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def assert_script_succeeds(self, process, expected_output=""):
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
        self.assertEqual((process.returncode, output, errors), (0, expected_output, ""))

    @contextlib.contextmanager
    def assert_process_exits(self, pid):
        pidfd = os.pidfd_open(pid)
        self.addCleanup(os.close, pidfd)
        yield
        has_exited = select.select([pidfd], [], [], TIMEOUT_SECONDS)[0]
        if not has_exited:
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        self.assertTrue(has_exited)

    def test_server_has_only_unix_sockets_in_a_private_directory(self):
        long_directory = self.temp_directory / ("d" * 100)
        long_directory.mkdir()
        with mock.patch("tempfile.tempdir", str(long_directory)):
            llm = self.start_llm()
        addresses = (llm.address, llm.control_address, llm.metrics_address)
        [directory] = {get_socket_directory(address) for address in addresses}
        self.assertEqual(stat.S_IMODE(directory.stat().st_mode), 0o700)
        process_directory = Path(f"/proc/{llm.server_pid}")
        targets = [os.readlink(path) for path in (process_directory / "fd").iterdir()]
        socket_inodes = {target[8:-1] for target in targets if target.startswith("socket:")}
        unix_lines = (process_directory / "net/unix").read_text().splitlines()
        self.assertGreaterEqual(len(socket_inodes), len(addresses))
        self.assertLessEqual(socket_inodes, {line.split()[6] for line in unix_lines})
        llm.shutdown()
        self.assertFalse(directory.exists())

    def test_server_outlives_the_thread_that_started_it(self):
        with ThreadPoolExecutor(1) as executor:
            llm = self.enterContext(executor.submit(self.create_llm).result())
        self.assertEqual(llm.get_stats(0.2), [])
        self.assertEqual(llm.generate("a", create_params(3)).outputs[0].length, 3)

    def test_server_stops_when_the_last_reference_is_dropped(self):
        llm = self.create_llm()
        with self.assert_process_exits(llm.server_pid):
            request = llm.generate_async("a", create_params(3))
            del llm
            self.assertEqual(request.result().outputs[0].length, 3)
            del request

    def test_shutdown_fails_open_and_later_requests(self):
        llm = self.start_llm(max_batch_size=1)
        request = llm.generate_async("a", LONG_RUNNING_PARAMS)
        wait_for_active_requests(llm, 1)
        with self.assert_process_exits(llm.server_pid):
            llm.shutdown()
        for call in (request.result, llm.get_model_info):
            with self.assertRaisesRegex(CaravanError, "shut down"):
                call()

    def test_death_of_the_server_is_reported_with_its_signal(self):
        llm = self.start_llm()
        with self.assert_process_exits(llm.server_pid):
            os.kill(llm.server_pid, signal.SIGKILL)
        with self.assertRaisesRegex(ServerUnavailableError, "signal 9"):
            llm.generate("a")

    def test_busy_server_exits_when_python_is_killed_and_its_fork_is_not(self):
        process = self.start_script("""
            llm = LLM(**flags, shutdown_grace=1000)
            request = llm.generate_async("a", LONG_RUNNING_PARAMS)
            wait_for_active_requests(llm, 1)
            if os.fork() > 0:
                print(llm.server_pid, llm.address)
            sys.stdin.read()
            os._exit(0)
        """)
        server_pid, address = process.stdout.readline().split()
        with self.assert_process_exits(int(server_pid)):
            process.kill()
        self.assertEqual(list(get_socket_directory(address).iterdir()), [])

    def test_loading_server_exits_when_python_is_killed(self):
        blocked_directory = self.temp_directory / "blocked"
        blocked_directory.mkdir()
        os.mkfifo(blocked_directory / "config.json")
        process = self.start_script(f"LLM({str(blocked_directory)!r})")
        children_file = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        with self.assert_process_exits(int(wait_until(children_file.read_text))):
            process.kill()

    def test_exit_with_an_open_request_is_silent(self):
        process = self.start_script("""
            llm = LLM(**flags)
            request = llm.generate_async("a", LONG_RUNNING_PARAMS, streaming=True)
            next(request)
            print(llm.server_pid)
            sys.stdin.read()
        """)
        with self.assert_process_exits(int(process.stdout.readline())):
            self.assert_script_succeeds(process)

    def test_forked_child_gets_an_error_and_its_exit_does_not_stop_the_server(self):
        process = self.start_script("""
            llm = LLM(**flags)
            if os.fork() == 0:
                try:
                    llm.generate("a")
                except CaravanError as error:
                    print("spawn" in str(error))
                llm.shutdown()
                os._exit(0)
            os.wait()
            print(llm.generate("a", create_params(3)).outputs[0].length)
        """)
        self.assertEqual(process.communicate(timeout=TIMEOUT_SECONDS)[0], "True\n3\n")

    def test_ctrl_c_cancels_the_requests_and_leaves_the_llm_usable(self):
        process = self.start_script("""
            import threading
            llm = LLM(**flags, max_open_requests=8)

            def interrupt_process_group(request_count):
                wait_for_active_requests(llm, request_count)
                os.killpg(0, signal.SIGINT)

            for request_count, call in [
                (8, lambda: llm.generate(["a"] * 50, LONG_RUNNING_PARAMS)),
                (1, lambda: llm.generate_async("a", LONG_RUNNING_PARAMS).result()),
            ]:
                threading.Thread(target=interrupt_process_group, args=[request_count]).start()
                try:
                    call()
                except KeyboardInterrupt:
                    wait_for_active_requests(llm, 0)
                    print(llm.generate("a", create_params(3)).outputs[0].length)
        """)
        self.assert_script_succeeds(process, "3\n3\n")
