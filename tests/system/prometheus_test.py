"""The metrics, alert rules and dashboard, against a real Prometheus server."""

import json
import math
import re
import unittest
import urllib.parse
from collections import defaultdict

from grpc import StatusCode

from deploy.fleet.fleet import REPOSITORY_ROOT
from deploy.fleet.http_client import fetch_text
from tests.support.system_test_case import (
    BINARY,
    TIMEOUT_SECONDS,
    SystemTestCase,
    check_output,
    parse_json_lines,
    wait_until,
)

PROMETHEUS_DIRECTORY = REPOSITORY_ROOT / "deploy/prometheus"
ALERT_RULES_PATH = PROMETHEUS_DIRECTORY / "alerts.yml"
DASHBOARD_PATH = REPOSITORY_ROOT / "deploy/grafana/caravan.json"
NUM_KV_BLOCKS = 80
COMMON_LABELS = {"__name__", "instance", "job", "model", "version"}

# A key is a metric name and the value of its label that is not in COMMON_LABELS, if it has one.
# A value is the path of the corresponding field in IterationStats.
STATS_FIELD_BY_SERIES = {
    "caravan_requests_total": "totals.new_requests",
    "caravan_generated_tokens_total": "totals.generated_tokens",
    "caravan_computed_tokens_total": "totals.computed_tokens",
    "caravan_drafted_tokens_total": "totals.drafted_tokens",
    "caravan_accepted_tokens_total": "totals.accepted_tokens",
    "caravan_model_drafted_tokens_total": "totals.model_drafted_tokens",
    "caravan_model_accepted_tokens_total": "totals.model_accepted_tokens",
    "caravan_recomputed_tokens_total": "totals.recomputed_tokens",
    "caravan_pauses_total": "totals.pauses",
    "caravan_active_requests": "active_requests",
    "caravan_running_sequences": "running_sequences",
    "caravan_paused_sequences": "paused_sequences",
    "caravan_max_batch_size": "max_batch_size",
    "caravan_kv_reserved_blocks": "kv_cache.reserved_blocks",
    **{
        f"caravan_waiting_sequences {reason}": f"waiting_by_reason.{reason}"
        for reason in ("batch_full", "token_budget", "blocks_reserved", "blocks_in_use")
    },
    **{
        f"caravan_kv_{state}_blocks {tier}": f"kv_cache.{tier}.{state}_blocks"
        for state in ("max", "used", "cached")
        for tier in ("device", "host")
    },
    **{
        f"caravan_kv_{state}_blocks_total": f"kv_cache.{state}_blocks"
        for state in ("new", "reused", "missed", "offloaded", "onboarded")
    },
    "nv_trt_llm_kv_cache_block_metrics max": "kv_cache.device.max_blocks",
    "nv_trt_llm_kv_cache_block_metrics free": "kv_cache.device.free_blocks",
    "nv_trt_llm_kv_cache_block_metrics used": "kv_cache.device.used_blocks",
    "nv_trt_llm_kv_cache_block_metrics reused": "kv_cache.reused_blocks",
    "nv_trt_llm_kv_cache_block_metrics tokens_per": "kv_cache.tokens_per_block",
    "nv_trt_llm_request_metrics active": "active_requests",
    "nv_trt_llm_request_metrics max": "max_batch_size",
    "nv_trt_llm_request_metrics scheduled": "scheduled_sequences",
    "nv_trt_llm_request_metrics context": "context_sequences",
    "nv_trt_llm_request_metrics waiting": "waiting_sequences",
    "nv_trt_llm_inflight_batcher_metrics total_context_tokens": "context_tokens",
    "nv_trt_llm_inflight_batcher_metrics generation_requests": "generating_sequences",
    "nv_trt_llm_inflight_batcher_metrics paused_requests": "paused_sequences",
}


def get_stats_field(stats, field_path):
    value = stats
    for field_name in field_path.split("."):
        value = value[field_name]
    return float(value)


class AlertRulesTest(unittest.TestCase):
    def test_config_is_valid_and_every_alert_passes_its_rule_test(self):
        rule_tests_path = PROMETHEUS_DIRECTORY / "alerts_test.yml"
        check_output("promtool", "check", "config", PROMETHEUS_DIRECTORY / "prometheus.yml")
        check_output("promtool", "test", "rules", rule_tests_path)
        self.assertEqual(
            re.findall(r"alert: (\w+)", ALERT_RULES_PATH.read_text()),
            re.findall(r"alertname: (\w+)", rule_tests_path.read_text()),
        )


class PrometheusTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        self.server = self.start_server(
            "--kv-cache-blocks", NUM_KV_BLOCKS, "--tokens-per-block", 32
        )
        self.client_flags = ("--address", self.server.client_address)

    def test_counters_start_at_zero_and_the_exposition_passes_promtool(self):
        exposition = fetch_text(self.server.metrics_address, "/metrics")
        check_output("promtool", "check", "metrics", input=exposition)
        counter_pattern = r"^caravan_\w+_(?:total|bucket|count|sum)\{.*\} (\S+)$"
        self.assertEqual(set(re.findall(counter_pattern, exposition, re.MULTILINE)), {"0"})

    def test_lengths_latency_invalid_requests_and_open_bytes_are_recorded(self):
        server, client = self.server, self.server.create_inference_stub()
        client.Generate(prompt_token_ids=[1] * 30, max_tokens=3, n=2, ignore_eos=True)
        with self.assert_rpc_error(StatusCode.INVALID_ARGUMENT):
            client.Generate(prompt="a", n=129)
        self.assertEqual(server.get_metric("caravan_refused_calls_total", '"invalid"'), 1)
        self.assertEqual(server.get_metric("caravan_request_prompt_tokens_sum"), 30)
        self.assertEqual(server.get_metric("caravan_request_prompt_tokens_bucket", 'le="20"'), 0)
        self.assertEqual(server.get_metric("caravan_request_prompt_tokens_bucket", 'le="50"'), 1)
        self.assertEqual(server.get_metric("caravan_request_output_tokens_sum"), 6)
        self.assertGreater(
            server.get_metric("caravan_e2e_request_latency_seconds_sum"),
            server.get_metric("caravan_time_to_first_token_seconds_sum"),
        )

        server.wait_for_metric("caravan_open_bytes", 0)
        subscription = server.create_control_stub().SubscribeKvEvents()
        next(subscription)
        open_bytes = server.get_metric("caravan_open_bytes")
        self.assertTrue(0 < open_bytes < server.get_metric("caravan_max_open_bytes"), open_bytes)

    def test_metrics_under_load_match_the_stats_and_populate_the_dashboard(self):
        stats_monitor = self.start_process(
            BINARY, "stats", "--json", "--address", self.server.control_address
        )
        self.start_prometheus()
        wait_until(lambda: self.run_query("caravan_steps_total"))

        def run_load_and_count_busy_scrapes():
            check_output(BINARY, "bench", "--workload", "batch", *self.client_flags)
            scrapes = self.get_scrapes()
            return sum(scrape.get("caravan_active_requests", 0) > 0 for scrape in scrapes)

        wait_until(lambda: run_load_and_count_busy_scrapes() > 4)
        self.send_request_for_each_finish_reason()
        cancelled_query = 'caravan_finished_requests_total{reason="cancelled"} > 0'
        idle_query = "caravan_active_requests == 0"
        wait_until(lambda: self.run_query(f"{cancelled_query} and on () {idle_query}"))
        scrapes = [scrape for scrape in self.get_scrapes() if "caravan_steps_total" in scrape]
        self.check_busy_scrapes(scrapes, parse_json_lines(stats_monitor.read_log()))
        self.check_request_metrics(scrapes[-1])
        self.check_dashboard_and_alert_queries()

    def start_prometheus(self):
        config = (PROMETHEUS_DIRECTORY / "prometheus.yml").read_text()
        config = config.replace("127.0.0.1:9464", self.server.metrics_address)
        config = config.replace("alerts.yml", json.dumps(str(ALERT_RULES_PATH)))
        config = config.replace("scrape_interval: 5s", "scrape_interval: 200ms")
        prometheus = self.start_process(
            "prometheus",
            f"--config.file={self.write_file('prometheus.yml', config)}",
            f"--storage.tsdb.path={self.temp_directory}/data",
            "--web.listen-address=127.0.0.1:0",
        )
        address_pattern = r'"Listening on"[^\n]* address=(\S+)\s'
        self.prometheus_address = prometheus.wait_for_log(address_pattern, TIMEOUT_SECONDS)[1]
        prometheus.wait_for_log("ready to receive web requests", TIMEOUT_SECONDS)

    def run_query(self, expression):
        path = f"/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        return json.loads(fetch_text(self.prometheus_address, path))["data"]["result"]

    def get_scrapes(self):
        """Returns the stored scrapes in time order, each keyed like STATS_FIELD_BY_SERIES."""
        scrape_by_timestamp = defaultdict(dict)
        for series in self.run_query('{__name__=~"(caravan|nv_trt_llm)_.*"}[10m]'):
            labels = series["metric"]
            label_values = [labels[name] for name in labels.keys() - COMMON_LABELS]
            series_key = " ".join([labels["__name__"], *label_values])
            for timestamp, value in series["values"]:
                scrape_by_timestamp[timestamp][series_key] = float(value)
        return [scrape_by_timestamp[timestamp] for timestamp in sorted(scrape_by_timestamp)]

    def send_request_for_each_finish_reason(self):
        command = (BINARY, "generate", "--json", *self.client_flags)
        prompt = "x" * 100
        check_output(*command, prompt, "--logit-bias", "120=100", "--stop", "xxx")
        check_output(*command, prompt, "--ignore-eos", "--max-tokens", 2)
        cancelled_client = self.start_process(
            *command, "x", "-n", 128, "--ignore-eos", "--max-tokens", 2000
        )
        cancelled_client.wait_for_log("token_ids", TIMEOUT_SECONDS)
        cancelled_client.stop()

    def check_busy_scrapes(self, scrapes, stats_records):
        expected_values_by_step = defaultdict(list)
        for stats in stats_records:
            values = {
                series: get_stats_field(stats, field_path)
                for series, field_path in STATS_FIELD_BY_SERIES.items()
            }
            expected_values_by_step[get_stats_field(stats, "totals.steps")].append(values)
        # The stats stream may skip steps.
        busy_scrapes = [
            scrape
            for scrape in scrapes
            if scrape["caravan_active_requests"] > 0
            and scrape["caravan_steps_total"] in expected_values_by_step
        ]
        waiting_counts = [scrape["nv_trt_llm_request_metrics waiting"] for scrape in busy_scrapes]
        self.assertTrue(any(waiting_counts))
        for scrape in busy_scrapes:
            values = {series: scrape[series] for series in STATS_FIELD_BY_SERIES}
            self.assertIn(values, expected_values_by_step[scrape["caravan_steps_total"]])
            self.assertAlmostEqual(
                scrape["nv_trt_llm_kv_cache_block_metrics fraction"],
                scrape["caravan_kv_used_blocks device"] / NUM_KV_BLOCKS,
            )

    def check_request_metrics(self, scrape):
        request_count = scrape["caravan_requests_total"]
        sequence_count = request_count + 127  # The cancelled request has 128 sequences.
        expected = {
            "caravan_finished_requests_total stop": 1,
            "caravan_finished_requests_total cancelled": 1,
            "caravan_finished_requests_total error": 0,
            "caravan_finished_requests_total length": request_count - 2,
            "caravan_queue_time_seconds_count": request_count,
            "caravan_time_to_first_token_seconds_count": request_count,
            # Every token except the first of each sequence.
            "caravan_time_between_tokens_seconds_count": (
                scrape["caravan_generated_tokens_total"] - sequence_count
            ),
            "caravan_step_time_seconds_count": scrape["caravan_steps_total"],
            "caravan_e2e_request_latency_seconds_count": request_count - 1,
            "caravan_request_prompt_tokens_count": request_count - 1,
            "caravan_request_output_tokens_count": request_count - 1,
            "caravan_tenant_generated_tokens_total (all others)": (
                scrape["caravan_generated_tokens_total"]
            ),
            "nv_trt_llm_request_metrics scheduled": 0,
        }
        self.assertEqual({series: scrape[series] for series in expected}, expected)
        self.assertGreaterEqual(scrape["caravan_cached_prompt_tokens_total"], 96)
        self.assertGreater(scrape["nv_trt_llm_runtime_memory_metrics cpu"], 1 << 20)

    def check_dashboard_and_alert_queries(self):
        for panel in json.loads(DASHBOARD_PATH.read_text())["panels"]:
            for target in panel["targets"]:
                expression = target["expr"].replace("$instance", ".*")
                result = self.run_query(expression.replace("$__rate_interval", "10m"))
                values = [float(series["value"][1]) for series in result]
                self.assertTrue(values and all(map(math.isfinite, values)), expression)
        for selector in re.findall(r"caravan_\w+(?:\{.*?\})?", ALERT_RULES_PATH.read_text()):
            self.assertTrue(self.run_query(selector), selector)
