"""KV events and iteration stats, in TensorRT-LLM's formats and as streams."""

import asyncio

from caravan import KvCacheConfig

from tests.support.llm_test_case import LlmTestCase, create_params
from tests.support.system_test_case import TIMEOUT_SECONDS

TWO_BLOCK_PROMPT = list(range(32))


def get_event_types(events):
    return [event["data"]["type"] for event in events]


def list_stored_blocks(events):
    return [block for event in events for block in event["data"].get("blocks", [])]


class MonitoringTest(LlmTestCase):
    def test_each_kv_event_is_returned_once(self):
        llm = self.start_llm(enable_block_reuse=True)
        llm.generate(TWO_BLOCK_PROMPT, create_params(1))
        events = llm.get_kv_cache_events(TIMEOUT_SECONDS)
        created, stored = events
        self.assertEqual([event["event_id"] for event in events], [0, 1])
        self.assertEqual(created["data"]["type"], "created")
        self.assertEqual(created["data"]["num_blocks_per_cache_level"][0], 256)
        self.assertIsNone(stored["data"]["parent_hash"])
        blocks = stored["data"]["blocks"]
        token_ids = [token["token_id"] for block in blocks for token in block["tokens"]]
        self.assertEqual(token_ids, TWO_BLOCK_PROMPT)
        self.assertEqual(llm.get_kv_cache_events(0.05), [])

        llm.generate(
            TWO_BLOCK_PROMPT + [0], create_params(1), retention={"ranges": [{"priority": 80}]}
        )
        self.assertTrue(llm.reset_prefix_cache())
        updated, _, cleared = llm.get_kv_cache_events(TIMEOUT_SECONDS)
        expected_change = {"type": "event_diff", "old_value": 35, "new_value": 80}
        self.assertEqual(updated["data"]["priority"], expected_change)
        self.assertIsNone(updated["data"]["cache_level"])
        self.assertEqual(cleared["data"], {"type": "cleared"})

    def test_dropped_events_are_replaced_by_a_snapshot(self):
        llm = self.start_llm(kv_cache_config=KvCacheConfig(event_buffer_max_size=1))
        for first_token_id in range(5):
            llm.generate([first_token_id] * 32, create_params(1))
        events = llm.get_kv_cache_events(TIMEOUT_SECONDS)
        snapshot = events[get_event_types(events).index("cleared") :]
        self.assertEqual(len(list_stored_blocks(snapshot)), 10)

    def test_each_iteration_is_returned_once(self):
        llm = self.start_llm(speculation="off")
        llm.generate(TWO_BLOCK_PROMPT, create_params(5))
        records = llm.get_stats(TIMEOUT_SECONDS)
        self.assertEqual([record["iter"] for record in records], list(range(1, len(records) + 1)))
        self.assertEqual(sum(record["numCompletedRequests"] for record in records), 1)
        batches = [record["inflightBatchingStats"] for record in records]
        self.assertEqual(sum(batch["numCtxTokens"] for batch in batches), 32)
        self.assertEqual(sum(batch["numGenRequests"] for batch in batches), 4)
        self.assertEqual(records[-1]["kvCacheStats"]["maxNumBlocks"], 256)
        self.assertEqual(llm.get_stats(0.05), [])

    def test_asynchronous_iterators_and_streams(self):
        llm = self.start_llm()
        event_stream, stats_stream = llm.stream_kv_events(), llm.stream_stats()
        self.assertTrue(next(event_stream).events[0].HasField("created"))
        self.assertEqual(next(stats_stream).iteration, 0)

        async def generate_and_monitor():
            await llm.generate_async(TWO_BLOCK_PROMPT, create_params(1))
            self.assertEqual(len((await anext(event_stream)).events[0].stored.blocks), 2)
            self.assertEqual((await anext(stats_stream)).context_tokens, 32)
            event, record = await asyncio.gather(
                anext(llm.get_kv_cache_events_async(TIMEOUT_SECONDS)),
                anext(llm.get_stats_async(TIMEOUT_SECONDS)),
            )
            self.assertEqual((event["event_id"], record["iter"]), (0, 1))

        asyncio.run(generate_and_monitor())
        event_stream.close()
        self.assertEqual(list(event_stream), [])
