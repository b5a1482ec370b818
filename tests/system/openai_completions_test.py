"""/v1/completions and the other routes without a chat, through the official `openai` client."""

import json

import openai

from deploy.fleet.http_client import send_request
from tests.support.openai_test_case import MODEL_NAME, OpenAiTestCase, fetch_json

PROMPT_IDS = [72, 105, 33, 65]

# Each entry is the fields that both protocols have at the top level, and the sampling fields.
PARITY_CASES = [
    ({}, {"temperature": 0}),
    ({"n": 3}, {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 7}),
    ({}, {"temperature": 1, "seed": 2**64 - 1, "repetition_penalty": 50}),
    ({}, {"temperature": 0, "presence_penalty": -2, "logit_bias": {97: 3}}),
    ({}, {"temperature": 0, "frequency_penalty": 2, "logit_bias": {97: 9}}),
    ({"min_tokens": 3, "stop_token_ids": [97]}, {"temperature": 0, "logit_bias": {97: 100}}),
    ({"stop": ["aaa"]}, {"temperature": 0, "logit_bias": {97: 100}}),
    ({"bad_words": ["aa"]}, {"temperature": 0, "logit_bias": {97: 100}}),
    ({"ignore_eos": True}, {"temperature": 0, "logit_bias": {502: 100}}),
]

# Each entry is the fields of a request, and the `param` of its error.
INVALID_CASES = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt[1]"),
    ({"prompt": [[1], [503]]}, "prompt[1]"),
    ({"prompt": ["a"] * 257}, "prompt"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"top_p": 1e300}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"n": 2**32 + 1}, "n"),
    ({"logprobs": 21, "echo": True}, "logprobs"),
    ({"logprobs": 1, "echo": True, "prompt_logprobs": -1}, "prompt_logprobs"),
    ({"logit_bias": {"x": 1}}, "logit_bias.x"),
    ({"logit_bias": {"1": 101}}, "logit_bias[1]"),
    ({"stop": ["a", None]}, "stop[1]"),
    ({"priority": 0.5}, "priority"),
    ({"priority": 2**23 + 1}, "priority"),
    ({"suffix": "a"}, "suffix"),
    ({"best_of": 2}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"skip_special_tokens": False}, "skip_special_tokens"),
    ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    ({"temprature": 0}, "temprature"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"stream_options": {"unknown": 1}}, "stream_options.unknown"),
    ({"messages": [{"role": "user", "content": "a"}]}, "messages"),
    ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "guided_regex"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
]


def merge_choices(responses):
    """Returns each choice's text, finish reason, token ids and log-probability lists."""
    merged = {}
    for choice in (choice for response in responses for choice in response.choices):
        members = {"text": choice.text, "token_ids": choice.token_ids}
        members |= {"finish_reason": choice.finish_reason or "", **choice.logprobs.to_dict()}
        previous = merged.get(choice.index)
        merged[choice.index] = {
            name: previous[name] + value if previous else value for name, value in members.items()
        }
    return [merged[index] for index in range(len(merged))]


class OpenAiCompletionsTest(OpenAiTestCase):
    def setUp(self):
        super().setUp()
        self.server = self.start_http_server()
        self.client = self.create_client(self.server)
        self.stub = self.server.create_inference_stub()

    def test_request_has_the_same_tokens_and_logprobs_over_grpc_http_and_sse(self):
        for fields, sampling in PARITY_CASES:
            with self.subTest(**fields, **sampling):
                request = {"prompt": "Hello there", "max_tokens": 24, "logprobs": 2, **fields}
                outputs = self.stub.Generate(**request, sampling=sampling).outputs
                request |= {**sampling, "return_token_ids": True}
                choices = merge_choices([self.complete_text(self.client, **request)])
                self.assertEqual(
                    [(c["text"], c["token_ids"], c["token_logprobs"]) for c in choices],
                    [(o.text, o.token_ids, [e.logprob for e in o.logprobs]) for o in outputs],
                )
                self.assertEqual(
                    [choice["finish_reason"] for choice in choices],
                    [{1: "stop", 2: "length"}[output.finish_reason] for output in outputs],
                )
                stream = self.complete_text(self.client, stream=True, **request)
                self.assertEqual(merge_choices(stream), choices)

    def test_defaults_are_16_tokens_and_temperature_1_unless_the_model_has_its_own(self):
        def get_token_ids(client, **fields):
            fields |= {"ignore_eos": True, "return_token_ids": True}
            return self.complete_text(client, **fields).choices[0].token_ids

        self.assertNotEqual(get_token_ids(self.client), get_token_ids(self.client))
        self.assertNotEqual(
            get_token_ids(self.client, seed=-1), get_token_ids(self.client, seed=-1)
        )
        sampled_ids = get_token_ids(self.client, seed=1, temperature=1, max_tokens=16)
        self.assertEqual(get_token_ids(self.client, seed=1), sampled_ids)

        (self.model_directory / "generation_config.json").write_text('{"top_k": 1}')
        client = self.create_client(self.start_http_server())
        self.assertEqual(get_token_ids(client), get_token_ids(self.client, temperature=0))
        self.assertEqual(get_token_ids(client, seed=1, top_k=0), sampled_ids)

    def test_list_of_prompts_has_each_prompts_solo_choices_in_order(self):
        fields = {"n": 2, "seed": 3, "logprobs": 1, "echo": True, "return_token_ids": True}
        for prompts in (["one", "two é"], [[1], PROMPT_IDS, [4, 5]]):
            solo_responses = [self.complete_text(self.client, prompt=p, **fields) for p in prompts]
            expected_choices = [c for r in solo_responses for c in merge_choices([r])]
            response = self.complete_text(self.client, prompt=prompts, **fields)
            self.assertEqual(merge_choices([response]), expected_choices)
            self.assertEqual(
                response.usage.total_tokens, sum(r.usage.total_tokens for r in solo_responses)
            )
            stream = self.complete_text(self.client, stream=True, prompt=prompts, **fields)
            self.assertEqual(merge_choices(stream), expected_choices)

    def test_echo_scores_the_prompt_as_grpc_does(self):
        entries = self.stub.Generate(
            prompt_token_ids=PROMPT_IDS, max_tokens=1, prompt_logprobs=1
        ).prompt_logprobs
        for max_tokens in (0, 1):
            response = self.complete_text(
                self.client,
                prompt=[PROMPT_IDS],
                **{"echo": True, "logprobs": 1, "max_tokens": max_tokens, "logit_bias": {97: 100}},
            )
            [choice] = response.choices
            expected_text = "Hi!A" + "a" * max_tokens
            self.assertEqual((choice.text, choice.finish_reason), (expected_text, "length"))
            self.assertEqual(response.usage.completion_tokens, max_tokens)
            logprobs = choice.logprobs
            self.assertEqual(logprobs.tokens, list(expected_text))
            self.assertEqual(logprobs.text_offset, list(range(len(expected_text))))
            self.assertEqual(logprobs.token_logprobs[:4], [None, *(e.logprob for e in entries)])
            self.assertIsNone(logprobs.top_logprobs[0])
            for entry, token, top in zip(entries, "i!A", logprobs.top_logprobs[1:4], strict=True):
                self.assertEqual(top[token], entry.logprob)
                self.assertEqual(max(top.values()), entry.top[0].logprob)

        [choice] = self.complete_text(self.client, prompt="a\n", echo=True, max_tokens=0).choices
        self.assertEqual((choice.text, choice.logprobs), ("a\n", None))
        [choice] = self.complete_text(self.client, prompt=PROMPT_IDS, prompt_logprobs=1).choices
        self.assertEqual(choice.prompt_logprobs[1]["105"]["logprob"], entries[0].logprob)
        self.assertEqual(choice.prompt_logprobs[1][str(entries[0].top[0].token_id)]["rank"], 1)

    def test_partial_character_has_a_distinct_token_name(self):
        fields = {"prompt": "é!", "echo": True, "max_tokens": 0, "logprobs": 0}
        logprobs = self.complete_text(self.client, **fields).choices[0].logprobs
        self.assertEqual(logprobs.tokens, [r"bytes:\xc3", r"bytes:\xa9", "!"])
        self.assertEqual(logprobs.text_offset, [0, 1, 1])
        response = self.complete_text(self.client, return_tokens_as_token_ids=True, **fields)
        self.assertEqual(response.choices[0].logprobs.tokens[0], "token_id:195")

    def test_large_response_is_complete(self):
        fields = {"n": 16, "max_tokens": 100, "logprobs": 20, "ignore_eos": True}
        choices = self.complete_text(self.client, **fields).choices
        self.assertEqual([len(choice.logprobs.top_logprobs) for choice in choices], [100] * 16)

    def test_stream_has_one_line_for_each_event_and_ends_with_usage_and_done(self):
        prompt = '"\\\r\n\x00\x1c\x85\u2028😀'
        body = {"prompt": prompt, "echo": True, "stream": True, "max_tokens": 3, "min_tokens": 3}
        for is_continuous in (False, True):
            options = {"include_usage": True, "continuous_usage_stats": is_continuous}
            with send_request(
                self.server.http_address, "/v1/completions", {**body, "stream_options": options}
            ) as response:
                self.assertRegex(response.headers["Content-Type"], "^text/event-stream")
                lines = response.read().decode().splitlines()
            self.assertEqual(set(lines[1::2]), {""})
            self.assertEqual(lines[-2], "data: [DONE]")
            *events, usage_event = [
                json.loads(line.removeprefix("data: ")) for line in lines[:-2:2]
            ]
            self.assertEqual(events[0]["choices"][0]["text"], prompt)
            self.assertEqual(usage_event["choices"], [])
            self.assertEqual(usage_event["usage"]["completion_tokens"], 3)
            self.assertEqual(events[-1]["usage"], usage_event["usage"] if is_continuous else None)

    def test_cached_tokens_are_shared_with_grpc_unless_the_salt_differs(self):
        def count_cached_tokens(**fields):
            usage = self.complete_text(self.client, prompt=list(range(40)), **fields).usage
            return usage.prompt_tokens_details.cached_tokens

        self.stub.Generate(prompt_token_ids=range(40), max_tokens=1)
        self.assertEqual(count_cached_tokens(), 39)
        self.assertEqual([count_cached_tokens(cache_salt="salt") for _ in range(2)], [0, 39])

    def test_invalid_or_unsupported_field_is_rejected_by_name(self):
        for fields, param in INVALID_CASES:
            with self.subTest(param), self.assert_api_error(400, param.split("[")[0], param):
                self.complete_text(self.client, **fields)
        invalid_count = self.server.get_metric("caravan_refused_calls_total", "invalid")
        self.assertEqual(invalid_count, len(INVALID_CASES))

        with self.assertRaises(openai.BadRequestError) as context:
            self.complete_text(self.client, stream=True, prompt=[1] * 2048)
        self.assertEqual(context.exception.code, "context_length_exceeded")
        with self.assert_api_error(404, f'"other".*"{MODEL_NAME}"', "model"):
            self.client.completions.create(model="other", prompt="a")

    def test_default_values_and_nulls_are_accepted(self):
        fields = {"best_of": 1, "suffix": "", "use_beam_search": False, "length_penalty": 1.0}
        fields |= {"skip_special_tokens": True, "user": "u", "stop": None, "unknown": None}
        fields |= {"priority": 0, "max_tokens": 2.0, "logit_bias": {"97": 100}}
        self.assertEqual(self.complete_text(self.client, **fields).choices[0].text, "aa")

    def test_models_tokenize_detokenize_and_health(self):
        [model] = self.client.models.list()
        self.assertEqual((model.id, model.max_model_len, model.vocab_size), (MODEL_NAME, 2048, 503))
        self.assertEqual(self.client.models.retrieve(MODEL_NAME), model)
        with self.assert_api_error(404, "other"):
            self.client.models.retrieve("other")
        self.assertEqual(fetch_json(self.server, "/health"), (200, None))

        self.assertEqual(
            fetch_json(self.server, "/tokenize", {"prompt": "Hi", "return_token_strs": True})[1],
            {"count": 2, "max_model_len": 2048, "tokens": [72, 105], "token_strs": ["H", "i"]},
        )
        response = fetch_json(self.server, "/detokenize", {"model": MODEL_NAME, "tokens": [72, 10]})
        self.assertEqual(response, (200, {"prompt": "H\n"}))
        status, body = fetch_json(self.server, "/detokenize", {"tokens": [503]})
        self.assertEqual((status, body["error"]["param"]), (400, "tokens"))

    def test_chat_without_a_template_names_the_flag(self):
        with self.assert_api_error(400, "--chat-template"):
            self.client.chat.completions.create(
                model=MODEL_NAME, messages=[{"role": "user", "content": "a"}]
            )
