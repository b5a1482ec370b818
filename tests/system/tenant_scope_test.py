"""Operations on the control port that apply to one tenant."""

from grpc import StatusCode

from tests.support.system_test_case import SystemTestCase


class TenantScopeTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        keys_file = self.write_file("keys", "alice key-a\nalice key-a2\nbob key-b")
        self.server = self.start_server("--control-keys-file", keys_file, "--max-batch-size", 1)

    def test_abort_cancels_only_the_requests_of_its_tenant(self):
        request = {"tokenized": {"input_token_ids": [1]}, "max_tokens": 2000, "ignore_eos": True}
        stream = self.server.create_trtllm_stub("key-a").Generate(
            **request, streaming=True, sampling_config={"num_return_sequences": 128}, request_id="r"
        )
        next(stream)
        self.assertFalse(self.server.create_trtllm_stub("key-b").Abort(request_id="r").success)
        self.assertEqual(self.server.get_metric("caravan_finished_requests_total"), 0)
        self.assertTrue(self.server.create_trtllm_stub("key-a2").Abort(request_id="r").success)
        with self.assert_rpc_error(StatusCode.CANCELLED):
            list(stream)

    def test_router_events_and_cache_clearing_cover_one_tenant(self):
        def cache_block(key, token_id):
            stub = self.server.create_trtllm_stub(key)
            [response] = stub.Generate(tokenized={"input_token_ids": [token_id] * 17}, max_tokens=1)
            return response.complete.cached_tokens

        cache_block("key-a", 1)
        cache_block("key-b", 2)
        subscription = self.server.create_trtllm_stub("key-b").SubscribeKvEvents()
        self.addCleanup(subscription.cancel)
        subscription.initial_metadata()
        cache_block("key-a", 3)
        cache_block("key-b", 4)
        first_token_ids = (
            block.token_ids[0]
            for batch in subscription
            for event in batch.events
            for block in event.stored.blocks
        )
        self.assertEqual([next(first_token_ids), next(first_token_ids)], [2, 4])

        self.server.create_control_stub("key-a").ClearKvCache(tenant="control alice")
        self.assertEqual([cache_block("key-a", 1), cache_block("key-b", 2)], [0, 16])
