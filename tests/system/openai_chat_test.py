"""/v1/chat/completions through the official `openai` client."""

import json
import re
from typing import Literal

import openai
import pydantic

from tests.support.openai_test_case import MODEL_NAME, OpenAiTestCase, fetch_json

# The server selects its parsers from the markers in the template.
CHAT_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant: "
    "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
)

# These tokens replace the last merges of the vocabulary, so a bias can force a whole output.
REASONING_TOKEN_ID, TOOL_CALL_TOKEN_ID = 500, 501
SCRIPTED_TOKENS = {
    REASONING_TOKEN_ID: "<think>Plan.</think>Answer.",
    TOOL_CALL_TOKEN_ID: '<tool_call>{"name":"Weather","arguments":{"city":"Oslo"}}</tool_call>',
}

MESSAGES = [{"role": "user", "content": "Hello"}]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}

# Each entry is the fields of a request, and the `param` of its error.
INVALID_CASES = [
    ({"messages": []}, "messages"),
    ({"messages": [{"content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [IMAGE_PART]}]}, "messages[0].content[0].type"),
    ({"messages": [{**MESSAGES[0], "audio": {"id": "a"}}]}, "messages[0].audio"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"max_completion_tokens": 2, "max_tokens": 3}, "max_completion_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
    ({"tool_choice": "any"}, "tool_choice"),
    ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}, "tool_choice.type"),
    ({"functions": [{"name": "a"}]}, "functions"),
    ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"prediction": {"type": "content", "content": "a"}}, "prediction"),
    ({"service_tier": "flex"}, "service_tier"),
    ({"store": True}, "store"),
    ({"web_search_options": {}}, "web_search_options"),
]


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Alarm(pydantic.BaseModel):
    volume: Literal[1, 2]
    enabled: bool


class OpenAiChatTest(OpenAiTestCase):
    def setUp(self):
        super().setUp()
        self.add_scripted_tokens()
        template_path = self.write_file("template.jinja", CHAT_TEMPLATE)
        self.server = self.start_http_server("--chat-template", template_path)
        self.completions = self.create_client(self.server).chat.completions

    def add_scripted_tokens(self):
        path = self.model_directory / "tokenizer.json"
        tokenizer = json.loads(path.read_text())
        model = tokenizer["model"]
        del model["merges"][-len(SCRIPTED_TOKENS) :]
        model["vocab"] = {
            SCRIPTED_TOKENS.get(token_id, text): token_id
            for text, token_id in model["vocab"].items()
        }
        path.write_text(json.dumps(tokenizer))

    def create_completion(self, messages=MESSAGES, **fields):
        return self.completions.create(model=MODEL_NAME, messages=messages, extra_body=fields)

    def create_streamed_and_unary_choices(self, **fields):
        """Returns the choices of a stream as the client accumulates them, and of a unary call."""
        arguments = {"model": MODEL_NAME, "messages": MESSAGES, "extra_body": fields}
        with self.completions.stream(**arguments) as stream:
            streamed_completion = stream.until_done().current_completion_snapshot
        return streamed_completion.choices, self.completions.create(**arguments).choices

    def render_prompt(self, **fields):
        token_ids = fetch_json(self.server, "/tokenize", fields)[1]["tokens"]
        self.assertEqual(
            self.create_completion(**fields, max_tokens=1, return_token_ids=True).prompt_token_ids,
            token_ids,
        )
        return fetch_json(self.server, "/detokenize", {"tokens": token_ids})[1]["prompt"]

    def test_chat_has_the_same_tokens_and_logprobs_over_grpc_http_and_sse(self):
        sampling = {"temperature": 1, "seed": 5, "logit_bias": {195: 3, REASONING_TOKEN_ID: -100}}
        fields = {"n": 2, "max_tokens": 30, "ignore_eos": True}
        response = self.server.create_inference_stub().Generate(
            messages=MESSAGES, sampling=sampling, logprobs=2, include_logprob_text=True, **fields
        )
        expected_choices = [
            (
                output.text,
                [
                    [(e.text, list(e.bytes), e.logprob) for e in (t, *t.top)]
                    for t in output.logprobs
                ],
            )
            for output in response.outputs
        ]
        for choices in self.create_streamed_and_unary_choices(
            logprobs=True, top_logprobs=2, **fields, **sampling
        ):
            for choice, (text, expected_logprobs) in zip(choices, expected_choices, strict=True):
                self.assertEqual((choice.message.role, choice.message.content), ("assistant", text))
                self.assertEqual(choice.finish_reason, "length")
                entries = [(token, *token.top_logprobs) for token in choice.logprobs.content]
                self.assertEqual(
                    [[(e.token, e.bytes, e.logprob) for e in r] for r in entries], expected_logprobs
                )

    def test_response_and_chunks_match_the_clients_schemas(self):
        fields = {"max_completion_tokens": 3, "ignore_eos": True, "logprobs": True}
        completion = self.create_completion(**fields)
        type(completion).model_validate(completion.to_dict(), strict=True)
        self.assertEqual(completion.usage.completion_tokens, 3)
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        chunks = list(
            self.completions.create(
                model=MODEL_NAME, messages=MESSAGES, extra_body=fields, stream=True
            )
        )
        for chunk in chunks:
            type(chunk).model_validate(chunk.to_dict(), strict=True)
        self.assertEqual(chunks[-1].usage.total_tokens, completion.usage.total_tokens)

    def test_content_parts_developer_role_and_template_options_reach_the_prompt(self):
        parts = [{"type": "text", "text": text} for text in ("One", "Two")]
        messages = [{"role": "developer", "content": "Rule"}, {"role": "user", "content": parts}]
        history = "system: Rule\nuser: One\nTwo\n"
        for fields, expected_prompt in [
            ({}, history + "assistant: <think></think>"),
            ({"chat_template_kwargs": {"enable_thinking": True}}, history + "assistant: "),
            ({"reasoning_effort": "medium"}, history + "assistant: "),
            ({"add_generation_prompt": False}, history),
            ({"continue_final_message": True}, history.rstrip()),
        ]:
            self.assertEqual(self.render_prompt(messages=messages, **fields), expected_prompt)

    def test_reasoning_is_separate_from_the_content(self):
        fields = {"max_tokens": 1, "logit_bias": {REASONING_TOKEN_ID: 100}}
        fields |= {"chat_template_kwargs": {"enable_thinking": True}}
        for [choice] in self.create_streamed_and_unary_choices(**fields):
            message = choice.message
            self.assertEqual((message.reasoning, message.content), ("Plan.", "Answer."))
            self.assertEqual(message.reasoning_content, "Plan.")
        prompt = self.render_prompt(messages=[*MESSAGES, message.model_dump(), *MESSAGES])
        self.assertIn("assistant: <think>Plan.</think>Answer.", prompt)
        message = self.create_completion(**fields, include_reasoning=False).choices[0].message
        self.assertNotIn("reasoning", message.to_dict())

    def test_automatic_tool_calls_are_parsed_and_can_be_sent_back(self):
        tools = [{"type": "function", "function": {"name": "Weather"}}]
        fields = {"tools": tools, "max_tokens": 2, "logit_bias": {TOOL_CALL_TOKEN_ID: 100}}
        for [choice] in self.create_streamed_and_unary_choices(**fields):
            calls = choice.message.tool_calls
            self.assertEqual([call.function.name for call in calls], ["Weather"] * 2)
            self.assertEqual(json.loads(calls[1].function.arguments), {"city": "Oslo"})
            self.assertNotEqual(calls[0].id, calls[1].id)
            results = [{"role": "tool", "tool_call_id": c.id, "content": "Rain"} for c in calls]
            messages = [*MESSAGES, choice.message.model_dump(), *results]
            prompt = self.render_prompt(messages=messages, tools=tools)
            self.assertIn('"arguments": {"city": "Oslo"}}</tool_call>\ntool: Rain', prompt)

        [choice] = self.create_completion(**fields, parallel_tool_calls=False).choices
        self.assertEqual((len(choice.message.tool_calls), choice.message.content), (1, None))
        self.assertEqual(choice.finish_reason, "tool_calls")
        [choice] = self.create_completion(**fields, tool_choice="none").choices
        self.assertIsNone(choice.message.tool_calls)

    def test_required_and_named_tool_choices_are_enforced(self):
        tools = [openai.pydantic_function_tool(model) for model in (Weather, Alarm)]
        named_choice = {"type": "function", "function": {"name": "Alarm"}}
        for tool_choice, expected_types in [
            ("required", {Weather, Alarm}),
            (named_choice, {Alarm}),
        ]:
            choices = self.completions.parse(
                **{"model": MODEL_NAME, "messages": MESSAGES, "n": 16, "seed": 1},
                **{"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False},
            ).choices
            self.assertEqual({choice.finish_reason for choice in choices}, {"tool_calls"})
            calls = [call for choice in choices for call in choice.message.tool_calls]
            self.assertEqual(len(calls), 16)
            self.assertEqual({type(c.function.parsed_arguments) for c in calls}, expected_types)

    def test_response_format_is_enforced_in_the_order_of_the_schema(self):
        completion = self.completions.parse(
            model=MODEL_NAME, messages=MESSAGES, response_format=Alarm, n=4
        )
        for choice in completion.choices:
            self.assertIsInstance(choice.message.parsed, Alarm)
            self.assertEqual(list(json.loads(choice.message.content)), ["volume", "enabled"])
        completion = self.create_completion(
            response_format={"type": "json_object"}, logit_bias={ord("}"): 100}
        )
        self.assertEqual(json.loads(completion.choices[0].message.content), {})

    def test_structured_outputs_and_guided_fields_are_enforced(self):
        for kind, value, expected_pattern in [
            ("json", {"enum": [7, 8]}, "7|8"),
            ("json", '{"const": true}', "true"),
            ("regex", "[0-9]{3}", "[0-9]{3}"),
            ("choice", ["yes", "no"], "yes|no"),
            ("grammar", 'root ::= "a" [xy]', "a[xy]"),
        ]:
            for fields in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
                for [choice] in self.create_streamed_and_unary_choices(**fields):
                    self.assertRegex(choice.message.content, f"^({expected_pattern})$")

    def test_invalid_or_unsupported_field_is_rejected_by_name(self):
        for fields, param in INVALID_CASES:
            with self.subTest(param), self.assert_api_error(400, re.escape(param), param):
                self.create_completion(**fields)
        schema = {"name": "list", "schema": {"type": "array", "uniqueItems": True}}
        with self.assert_api_error(400, "^response_format.*uniqueItems"):
            self.create_completion(response_format={"type": "json_schema", "json_schema": schema})
