"""`caravan stats` and `caravan events`."""

import json

from tests.support.system_test_case import (
    BINARY,
    TIMEOUT_SECONDS,
    SystemTestCase,
    check_output,
    parse_json_lines,
    run_caravan,
)

POOL_FLAGS = ("--kv-cache-blocks", 80, "--tokens-per-block", 32)


def run_generate(server, *arguments):
    check_output(BINARY, "generate", "--address", server.client_address, "--json", *arguments)


class MonitorCommandsTest(SystemTestCase):
    def test_events_resyncs_after_a_server_restart_and_reports_it(self):
        server = self.start_server(*POOL_FLAGS)
        command = (BINARY, "events", "--address", server.control_address)
        text_monitor = self.start_process(*command)
        json_monitor = self.start_process(*command, "--json")
        text_monitor.wait_for_log("created  80 blocks of 32 tokens.*cleared", TIMEOUT_SECONDS)
        run_generate(server, "x" * 70, "--max-tokens", 1)
        text_monitor.wait_for_log("stored   2 blocks", TIMEOUT_SECONDS)
        json_monitor.wait_for_log(r"stored.*\n", TIMEOUT_SECONDS)
        last_event = parse_json_lines(json_monitor.read_log())[-1]["events"][-1]
        self.assertEqual(last_event["stored"]["blocks"][1]["token_ids"], [ord("x")] * 32)

        server.stop(TIMEOUT_SECONDS)
        server = self.start_server(*POOL_FLAGS, "--control-listen", server.control_address)
        run_generate(server, "y" * 100, "--max-tokens", 1)
        text_monitor.wait_for_log(
            "waiting to resubscribe.*resyncing from a snapshot.*cleared.*stored   3",
            TIMEOUT_SECONDS,
        )

    def test_stats_writes_no_escape_codes_to_a_file_and_exits_with_its_server(self):
        server = self.start_server(*POOL_FLAGS)
        run_generate(server, "x", "--ignore-eos", "--max-tokens", 5)
        command = (BINARY, "stats", "--address", server.control_address)
        monitor = self.start_process(*command)
        monitor.wait_for_log("After iteration 5.*Bottleneck: none", TIMEOUT_SECONDS)
        stats = json.loads(check_output(*command, "--once", "--json"))
        self.assertEqual(int(stats["totals"]["generated_tokens"]), 5)

        server.stop(TIMEOUT_SECONDS)
        self.assertEqual(monitor.popen.wait(TIMEOUT_SECONDS), 1)
        self.assertIn("lost the connection", monitor.read_log())
        self.assertNotIn("\x1b", monitor.read_log())

    def test_client_port_address_is_rejected(self):
        server = self.start_server(*POOL_FLAGS)
        for subcommand in ("stats", "events"):
            result = run_caravan(subcommand, "--address", server.client_address)
            self.assertEqual(result.returncode, 1)
            self.assertIn("is not a control port", result.stderr)

    def test_closed_control_port_error_names_the_required_flag(self):
        address = f"unix:{self.temp_directory}/missing"
        for subcommand in ("stats", "events"):
            result = run_caravan(subcommand, "--address", address)
            self.assertEqual(result.returncode, 1)
            self.assertIn("control port stays closed without --control-keys-file", result.stderr)
