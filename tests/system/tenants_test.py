"""Isolation and fairness between tenants."""

from grpc import StatusCode

from deploy.fleet.http_client import fetch_text
from tests.support.system_test_case import (
    LONG_RUNNING_REQUEST,
    TIMEOUT_SECONDS,
    SystemTestCase,
    check_output,
)

PROMPT = list(range(100))


class TenantsTest(SystemTestCase):
    def test_prefix_cache_is_isolated_by_key_and_salt(self):
        keys_path = self.write_file("keys", "ab\na\nabc\n")
        server = self.start_server("--api-keys-file", keys_path, "--trusted-network")
        control = server.create_control_stub()

        def get_computed_token_count():
            return control.GetServerState().stats.totals.computed_tokens

        for expected_cached_tokens in [0, 99]:
            for key, salt in [("ab", "c"), ("a", "bc"), ("abc", ""), ("a", ""), ("a", "c")]:
                initial_count = get_computed_token_count()
                response = server.create_inference_stub(key).Generate(
                    prompt_token_ids=PROMPT, max_tokens=1, cache_salt=salt
                )
                self.assertEqual(response.usage.cached_tokens, expected_cached_tokens, (key, salt))
                # Another tenant's blocks save no computation, so timing does not reveal them.
                computed_count = get_computed_token_count() - initial_count
                self.assertEqual(computed_count, len(PROMPT) - expected_cached_tokens)

        trtllm_client = server.create_trtllm_stub()
        [response] = trtllm_client.Generate(tokenized={"input_token_ids": PROMPT}, max_tokens=1)
        completion = response.complete
        self.assertEqual((completion.prompt_tokens, completion.cached_tokens), (100, 0))

    def test_keys_of_one_named_tenant_share_its_cache_and_quota(self):
        keys_path = self.write_file("keys", "alice one\nbob two\nalice three\n")
        server = self.start_server(
            "--api-keys-file", keys_path, "--max-open-requests", 1, "--max-batch-size", 1
        )
        clients = [server.create_inference_stub(key) for key in ("one", "two", "three")]
        responses = [client.Generate(prompt_token_ids=PROMPT, max_tokens=1) for client in clients]
        self.assertEqual([response.usage.cached_tokens for response in responses], [0, 0, 99])

        self.exhaust_quota(clients[0], 1, LONG_RUNNING_REQUEST)
        with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED):
            clients[2].Generate(prompt="a", max_tokens=1)
        self.assertEqual(clients[1].Generate(prompt="a", max_tokens=1).usage.output_tokens, 1)

    def test_tenant_id_is_the_same_after_a_restart_with_swapped_lines(self):
        def get_tenant_id(keys_text):
            keys_path = self.write_file("keys", keys_text)
            server = self.start_server(
                "--api-keys-file", keys_path, "--trusted-network", "--max-batch-size", 1
            )
            stream = server.create_inference_stub("SECRET-1").GenerateStream(**LONG_RUNNING_REQUEST)
            next(stream)
            [request] = server.create_control_stub().GetServerState().requests
            stream.cancel()
            server.wait_for_log("Request finished", TIMEOUT_SECONDS)
            self.assertNotIn("SECRET", server.read_log())
            return request.tenant

        tenant_id = get_tenant_id("SECRET-1\nSECRET-2\n")
        self.assertRegex(tenant_id, "key:[0-9a-f]{16}$")
        self.assertEqual(get_tenant_id("SECRET-2\nSECRET-1\n"), tenant_id)

    def test_tokens_are_counted_by_tenant_name(self):
        keys_path = self.write_file(
            "keys", "alice SECRET-1\nalice SECRET-2\na\\b} SECRET-3\nSECRET-4"
        )
        server = self.start_server("--api-keys-file", keys_path)
        for key_number in range(1, 5):
            server.create_inference_stub(f"SECRET-{key_number}").Generate(
                prompt_token_ids=PROMPT, max_tokens=key_number, ignore_eos=True
            )
        for label, expected_counts in [
            ("alice", [200, 99, 3]),
            (r"a\\b}", [100, 0, 3]),
            ("(all others)", [100, 0, 4]),
        ]:
            counts = [
                server.get_metric(f"caravan_tenant_{kind}_tokens_total", f'tenant="{label}"')
                for kind in ("prompt", "cached_prompt", "generated")
            ]
            self.assertEqual(counts, expected_counts, label)
        exposition = fetch_text(server.metrics_address, "/metrics")
        check_output("promtool", "check", "metrics", input=exposition)
        self.assertNotRegex(exposition, "SECRET|key:")

    def test_tenant_at_its_quota_with_maximum_priority_does_not_starve_another(self):
        flags = (
            *("--api-keys-file", self.write_file("keys", "heavy\nlight\n")),
            *("--max-batch-size", 4, "--max-open-requests", 50, "--kv-cache-blocks", 1024),
        )
        for policy in ["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"]:
            server = self.start_server(*flags, "--scheduler-policy", policy)
            heavy_streams = self.exhaust_quota(
                server.create_inference_stub("heavy"), 50, LONG_RUNNING_REQUEST | {"priority": 1}
            )
            server.wait_for_metric("caravan_running_sequences", 4)
            for _ in range(3):
                light_client = server.create_inference_stub("light")
                response = light_client.Generate(prompt="a", max_tokens=5, priority=0)
                self.assertEqual(response.usage.output_tokens, 5)
            self.assertEqual(server.get_metric("caravan_finished_requests_total"), 3)
            for stream in heavy_streams:
                stream.cancel()
