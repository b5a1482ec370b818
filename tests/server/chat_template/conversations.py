"""Generates the arguments of apply_chat_template."""

from collections.abc import Callable
from random import Random
from typing import Any

Json = Any

FRAGMENTS = [
    *["Hello", "What is the weather in Paris?", "42", "a_b", "x < y && y > z", "it's", '"quoted"'],
    *[" ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "\u3000", "\u2028", "\x1f", "\x7f", "\\n"],
    *["héllo", "e\u0301", "Straße", "你好", "🙂", "\u200d", "{{ 1 }}", "{% if %}", "%s {}", "'\""],
    *["/think", "/no_think", "<think>", "</think>", '{"key": [1, 2.5]}', "<tool_call>"],
]
NUMBERS = [0, 1, -7, 2**63, 2.5, 1.0, -0.0, 1e-5, 1e16, 123456789.125, 1e100]
NAMES = ["city", "unit", "query", "type", "items", "description", "Zone", "größe", "max-count"]
SCALAR_TYPES = ["string", "string", "integer", "number", "boolean"]
KWARGS = [
    {"enable_thinking": False},
    {"enable_thinking": True},
    {"thinking": True},
    {"reasoning_effort": "low"},
    {"tools_in_user_message": False},
    {"date_string": "1 Jan 2030"},
    {"builtin_tools": ["code_interpreter", "brave_search"]},
    {"documents": [{"doc_id": 1, "title": "Title", "text": "Text"}]},
]


class ConversationGenerator:
    def __init__(self, seed: int, transform_text: Callable[[str], str] = str):
        """`transform_text` is applied to each free-form string."""
        self.random = Random(seed)
        self.transform_text = transform_text

    def generate_text(self) -> str:
        num_fragments = self.random.choice([0, 1, 1, 2, 3, 6])
        return self.transform_text("".join(self.random.choices(FRAGMENTS, k=num_fragments)))

    def generate_names(self) -> list[str]:
        return self.random.sample(NAMES, self.random.randrange(4))

    def generate_value(self, depth: int = 0) -> Json:
        kind = self.random.randrange(6 if depth < 2 else 4)
        if kind < 2:
            return self.generate_text()
        if kind < 4:
            return self.random.choice([*NUMBERS, True, False, None])
        if kind == 4:
            return [self.generate_value(depth + 1) for _ in range(self.random.randrange(3))]
        return {name: self.generate_value(depth + 1) for name in self.generate_names()}

    def generate_object_schema(self, depth: int) -> Json:
        names = self.generate_names()
        properties = {name: self.generate_schema(depth + 1) for name in names}
        return {"type": "object", "properties": properties, "required": names[:2]}

    def generate_schema(self, depth: int) -> Json:
        kind = self.random.randrange(8 if depth < 3 else 6)
        schema: Json = {"type": self.random.choice(SCALAR_TYPES)}
        if kind == 4:
            schema = {"type": "string", "enum": [self.generate_text(), "celsius"]}
        elif kind == 5:
            schema["default"] = self.generate_value(depth=2)
        elif kind == 6:
            schema = {"type": "array", "items": self.generate_schema(depth + 1)}
        elif kind == 7:
            schema = self.generate_object_schema(depth)
        return schema | {"description": self.generate_text()}

    def generate_tool(self, index: int) -> Json:
        function = {
            "name": f"function_{index}",
            "description": self.generate_text(),
            "parameters": self.generate_object_schema(depth=0),
        }
        return {"type": "function", "function": function}

    def generate_tool_turns(self, tools: list[Json]) -> list[Json]:
        calls, results = [], []
        for _ in range(self.random.choice([1, 1, 1, 2])):
            call_id = f"{self.random.randrange(10**9):09}"
            name = self.random.choice(tools)["function"]["name"]
            arguments = {key: self.generate_value() for key in self.generate_names()}
            function = {"name": name, "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
            content = self.generate_text()
            results.append(
                {"role": "tool", "tool_call_id": call_id, "name": name, "content": content}
            )
        content = self.random.choice(["", "", None, self.generate_text()])
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def generate_assistant_message(self) -> Json:
        message = {"role": "assistant", "content": self.generate_text()}
        kind = self.random.randrange(5)
        if kind == 0:
            message["reasoning_content"] = self.generate_text()
        elif kind == 1:
            message["content"] = f"<think>\n{self.generate_text()}\n</think>\n\n" + "Answer"
        return message

    def generate_case(self, has_tools: bool) -> Json:
        num_tools = self.random.randint(1, 3) if has_tools else 0
        tools = [self.generate_tool(index) for index in range(num_tools)]
        messages = []
        if self.random.random() < 0.5:
            messages.append({"role": "system", "content": self.generate_text()})
        for _ in range(self.random.randint(1, 4)):
            messages.append({"role": "user", "content": self.generate_text()})
            if tools and self.random.random() < 0.6:
                messages += self.generate_tool_turns(tools)
            messages.append(self.generate_assistant_message())
        case = {"messages": messages, "tools": tools or None, "kwargs": {}}
        if self.random.random() < 0.4:
            case["kwargs"] = self.random.choice(KWARGS)
        ending = self.random.randrange(8)
        if ending == 0:
            case["continue_final_message"] = True
        elif ending > 1:
            messages.pop()
            case["add_generation_prompt"] = True
        return case
