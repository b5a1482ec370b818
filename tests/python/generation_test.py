"""The requests and results of `generate`, `chat` and their asynchronous forms."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
from caravan import (
    CaravanError,
    GuidedDecodingParams,
    InvalidRequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from caravan.v1 import inference_pb2, inference_pb2_grpc

from deploy.fleet.fleet import REPOSITORY_ROOT
from tests.support.llm_test_case import (
    LONG_RUNNING_PARAMS,
    LlmTestCase,
    create_params,
    wait_for_active_requests,
)

MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"z": {"const": 1}, "a": {"type": "boolean"}},
    "required": ["z", "a"],
    "additionalProperties": False,
}


def get_token_ids(results):
    return [[output.token_ids for output in result.outputs] for result in results]


class GenerationTest(LlmTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.llm = cls.enterClassContext(cls.create_llm())

    def test_every_sampling_field_gives_the_result_of_the_generated_stub(self):
        sampling = {
            "temperature": 0.9,
            "top_k": 50,
            "top_p": 0.9,
            "min_p": 0.01,
            "seed": 2**63 + 1,
            "repetition_penalty": 1.5,
            "presence_penalty": 0.5,
            "frequency_penalty": 0.25,
            "logit_bias": {97: 3.0},
        }
        fields = {"n": 2, "max_tokens": 30, "min_tokens": 3, "stop_token_ids": [98], "logprobs": 1}
        with grpc.insecure_channel(self.llm.address) as channel:
            expected = inference_pb2_grpc.InferenceStub(channel).Generate(
                inference_pb2.GenerateRequest(prompt="abc", sampling=sampling, **fields)
            )
        result = self.llm.generate("abc", SamplingParams(**sampling, **fields))
        for output, expected_output in zip(result.outputs, expected.outputs, strict=True):
            self.assertEqual(output.text, expected_output.text)
            self.assertEqual(output.token_ids, list(expected_output.token_ids))
            expected_sum = sum(entry.logprob for entry in expected_output.logprobs)
            self.assertAlmostEqual(output.cumulative_logprob, expected_sum)

    def test_results_are_in_the_order_of_the_prompts_in_every_form(self):
        token_ids = self.llm.tokenize("abc")
        prompts = ["abc", token_ids, {"prompt_token_ids": token_ids}, {"prompt": "abc"}]
        all_params = [create_params(max_tokens) for max_tokens in (40, 3, 20, 1)]
        results = self.llm.generate(iter(prompts), all_params)
        self.assertEqual([result.prompt for result in results], ["abc", None, None, "abc"])
        for result, params in zip(results, all_params, strict=True):
            self.assertEqual(result.prompt_token_ids, token_ids)
            self.assertTrue(result.finished)
            [output] = result.outputs
            self.assertEqual(output.token_ids, results[0].outputs[0].token_ids[: params.max_tokens])
            self.assertEqual((output.length, output.finish_reason), (params.max_tokens, "length"))
        self.assertEqual(pickle.loads(pickle.dumps(results)), results)
        self.assertEqual(self.llm.generate([]), [])
        self.assertEqual(self.llm.detokenize(token_ids, skip_special_tokens=True), "abc")

    def test_single_prompt_has_the_shapes_of_tensorrt_llm_and_vllm(self):
        params = SamplingParams(ignore_eos=True)
        result = self.llm.generate(inputs="a", sampling_params=params)
        self.assertEqual(result.outputs[0].length, 32)
        self.assertIs(result[0], result)
        self.assertEqual((len(result), list(result)), (1, [result]))
        self.assertEqual(self.llm.generate(prompts=[5, 6]).prompt_token_ids, [5, 6])

    def test_logprobs_are_ranked_dicts_by_token_id(self):
        result = self.llm.generate([97, 98, 99], create_params(2, logprobs=3, prompt_logprobs=0))
        first, second, third = result.prompt_logprobs
        self.assertEqual((first, list(second), list(third)), (None, [98], [99]))
        self.assertEqual((second[98].decoded_token, second[98].rank), ("b", None))
        [output] = result.outputs
        for token_id, logprobs in zip(output.token_ids, output.logprobs, strict=True):
            self.assertEqual([entry.rank for entry in logprobs.values()], [1, 2, 3])
            self.assertEqual(logprobs[token_id].rank, 1)

    def test_stop_and_bad_words_accept_a_string(self):
        bias = {120: 100, 121: 50}
        output = self.llm.generate("a", create_params(logit_bias=bias, stop="xxx")).outputs[0]
        self.assertEqual((output.token_ids, output.finish_reason), ([120] * 3, "stop"))
        for name in ("bad", "bad_words"):
            params = create_params(4, logit_bias=bias, **{name: "xx"})
            self.assertEqual(self.llm.generate("a", params).outputs[0].text, "xyxy")

    def test_constraints_have_both_names_and_keep_the_order_of_keys(self):
        choice_result, json_result = self.llm.generate(
            ["a", "a"],
            [
                SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"])),
                SamplingParams(max_tokens=200, guided_decoding=GuidedDecodingParams(json=SCHEMA)),
            ],
        )
        self.assertIn(choice_result.outputs[0].text, ["yes", "no"])
        self.assertEqual(list(json.loads(json_result.outputs[0].text)), ["z", "a"])

    def test_chat_applies_the_template_to_one_or_several_conversations(self):
        [result] = self.llm.chat(MESSAGES, create_params())
        self.assertEqual(self.llm.detokenize(result.prompt_token_ids), "user: Hi\nassistant: ")
        self.assertEqual(self.llm.tokenize(MESSAGES), result.prompt_token_ids)
        parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        results = self.llm.chat([MESSAGES, parts], create_params())
        results.append(self.llm.chat_async(MESSAGES, create_params()).result())
        self.assertEqual(get_token_ids(results), get_token_ids([result] * 3))
        [result] = self.llm.chat(MESSAGES, create_params(), add_generation_prompt=False)
        self.assertEqual(self.llm.detokenize(result.prompt_token_ids), "user: Hi\n")

    def test_extra_fields_reach_the_server(self):
        prompt = "a shared prefix of more than two blocks of tokens"
        results = [
            self.llm.generate(prompt, create_params(1), cache_salt=salt, request_id=salt)
            for salt in ("a", "b", "a")
        ]
        self.assertEqual([result.request_id for result in results], ["a", "b", "a"])
        self.assertEqual([result.num_cached_tokens > 0 for result in results], [False, False, True])

    def test_errors_name_their_cause(self):
        image = [{"role": "user", "content": [{"type": "image_url"}]}]
        for expected_pattern, call in [
            ("top_p", lambda: self.llm.generate("a", SamplingParams(top_p=2))),
            ("max_tokens", lambda: self.llm.generate("a", SamplingParams(max_tokens="many"))),
            ("multi_modal_data", lambda: self.llm.generate({"multi_modal_data": {}})),
            ("trace_headers", lambda: self.llm.generate_async("a", trace_headers={})),
            ("1 entries for 2", lambda: self.llm.generate(["a", "b"], [SamplingParams()])),
            ("synonyms", lambda: self.llm.generate("a", SamplingParams(bad="a", bad_words="b"))),
            ("image_url", lambda: self.llm.chat(image)),
            ("missing", lambda: self.llm.generate("a", lora_request="missing")),
            ("prompt", lambda: list(self.llm.generate_async("", streaming=True))),
        ]:
            with self.assertRaisesRegex(InvalidRequestError, expected_pattern):
                call()
        with self.assertRaisesRegex(TypeError, "use_beam_search"):
            SamplingParams(use_beam_search=True)
        with self.assertRaisesRegex(TypeError, "not bytes"):
            self.llm.generate(b"a")

    def test_updates_are_cumulative_and_their_diffs_add_up(self):
        params = create_params(40, n=2, seed=1, logprobs=1, prompt_logprobs=1)
        expected = self.llm.generate("abc", params, request_id="id")
        request = self.llm.generate_async("abc", params, streaming=True, request_id="id")
        updates = list(request)
        self.assertEqual([update.finished for update in updates].index(True), len(updates) - 1)
        self.assertEqual(updates[-1], expected)
        self.assertEqual(request.result(), expected)
        for index, expected_output in enumerate(expected.outputs):
            text, token_ids, logprobs = "", [], []
            for output in (update.outputs[index] for update in updates):
                text += output.text_diff
                token_ids += output.token_ids_diff
                logprobs += output.logprobs_diff
                self.assertEqual((output.text, output.token_ids), (text, token_ids))
            self.assertEqual(logprobs, expected_output.logprobs)

    def test_any_thread_and_event_loop_gets_the_blocking_results(self):
        prompts, params = ["a", "b", "c"], create_params()
        expected = get_token_ids(self.llm.generate(prompts, params))

        async def read_last_update(prompt):
            request = self.llm.generate_async(prompt, params, streaming=True)
            return [update async for update in request][-1]

        async def generate_all():
            results = await asyncio.gather(*(self.llm.generate_async(p, params) for p in prompts))
            return results + await asyncio.gather(*map(read_last_update, prompts))

        with ThreadPoolExecutor(4) as executor:
            for results in executor.map(lambda _: asyncio.run(generate_all()), range(8)):
                self.assertEqual(get_token_ids(results), expected * 2)

    def test_tool_call_keeps_the_order_of_keys_and_can_be_sent_back(self):
        llm = self.start_llm(chat_template=REPOSITORY_ROOT / "examples/chatml_tools.jinja")
        tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
        tool_choice = {"type": "function", "function": {"name": "f"}}
        params = SamplingParams(max_tokens=300)
        [result] = llm.chat(MESSAGES, params, tools=tools, tool_choice=tool_choice)
        self.assertEqual(result.outputs[0].finish_reason, "tool_calls")
        [call] = result.outputs[0].tool_calls
        self.assertEqual(list(json.loads(call["function"]["arguments"])), ["z", "a"])
        messages = [
            *MESSAGES,
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "the result", "tool_call_id": call["id"]},
        ]
        prompt = llm.detokenize(llm.tokenize(messages, tools=tools))
        self.assertRegex(prompt, r'(?s)"arguments": {"z": 1.*the result')


class CancellationTest(LlmTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.llm = cls.enterClassContext(cls.create_llm(max_batch_size=1))

    def tearDown(self):
        wait_for_active_requests(self.llm, 0)

    def test_timeout_leaves_the_request_running_and_abort_ends_it(self):
        request = self.llm.generate_async("a", LONG_RUNNING_PARAMS, streaming=True)
        first_update = next(request)
        with self.assertRaises(TimeoutError):
            request.result(timeout=0.01)
        self.assertFalse(request.finished)
        request.abort()
        result = request.result()
        self.assertTrue(request.aborted() and request.finished and result.finished)
        self.assertEqual(result.outputs[-1].finish_reason, "cancelled")
        self.assertTrue(result.outputs[0].text.startswith(first_update.outputs[0].text))
        self.assertFalse(first_update.finished)

    def test_leaving_a_loop_cancels_its_request(self):
        for _ in self.llm.generate_async("a", LONG_RUNNING_PARAMS, streaming=True):
            break

    def test_task_cancellation_cancels_its_request(self):
        request = self.llm.generate_async("a", LONG_RUNNING_PARAMS)
        wait_for_active_requests(self.llm, 1)
        with self.assertRaises(TimeoutError):
            asyncio.run(asyncio.wait_for(request.aresult(), 0.01))
        self.assertTrue(request.aborted())

    def test_invalid_prompt_cancels_the_others_and_has_its_index(self):
        with self.assertRaises(InvalidRequestError) as context:
            self.llm.generate(["a", "b", [10**6]], LONG_RUNNING_PARAMS)
        self.assertEqual(context.exception.__notes__, ["The request has index 2 of 3."])


class QuotaTest(LlmTestCase):
    def test_more_prompts_than_each_limit_have_their_unlimited_results(self):
        prompts, params = [str(index) for index in range(150)], create_params(4)
        expected = get_token_ids(self.start_llm().generate(prompts, params))
        for flags in ({"max_open_requests": 1}, {"max_open_size": "512KiB"}):
            llm = self.start_llm(**flags)
            self.assertEqual(get_token_ids(llm.generate(prompts, params)), expected)
            requests = [llm.generate_async(prompt, params, streaming=True) for prompt in prompts]
            self.assertEqual(get_token_ids(request.result() for request in requests), expected)

    def test_request_that_can_never_fit_raises_the_servers_error(self):
        llm = self.start_llm(max_open_size="1MiB")
        with self.assertRaisesRegex(CaravanError, "--max-open-size") as context:
            llm.generate(["a", "b" * 100_000], create_params())
        self.assertEqual(context.exception.code, grpc.StatusCode.RESOURCE_EXHAUSTED)
