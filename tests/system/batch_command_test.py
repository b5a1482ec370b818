"""`caravan batch`: its results, its errors, and resuming after each kind of interruption."""

import json
import os

from tests.support.chat_template import write_chat_template
from tests.support.file_encodings import encode_windows_text
from tests.support.system_test_case import BINARY, SystemTestCase, run_command, wait_until

PARTIAL_FAILURE_STATUS = 2
# Requests of different lengths finish out of order.
PROMPTS = [
    {"custom_id": f"r{index}", "prompt": f"{index} é", "max_tokens": 1 + index * 7 % 20, "seed": 1}
    for index in range(60)
]


def format_json_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def get_choices(results):
    return [(result["custom_id"], result["response"]["body"]["choices"]) for result in results]


class BatchCommandTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        write_chat_template(self.model_directory)
        self.input_path = self.write_file("input.jsonl", format_json_lines(PROMPTS))
        self.output_path = self.temp_directory / "output.jsonl"

    def build_batch_command(self, *flags):
        paths = ("--input", self.input_path, "--output", self.output_path)
        return [BINARY, "batch", *paths, *self.build_serve_flags(*flags)]

    def run_batch(self, *flags, expected_status=0, command_prefix=(), **options):
        """Returns the standard error."""
        result = run_command(*command_prefix, *self.build_batch_command(*flags), **options)
        self.assertEqual(result.returncode, expected_status, result.stderr)
        return result.stderr

    def read_results(self):
        return [json.loads(line) for line in self.output_path.read_bytes().splitlines()]

    def assert_resume_equals_one_run(self):
        complete_lines = self.output_path.read_bytes().rpartition(b"\n")[0]
        self.assertIn("Resuming", self.run_batch())
        self.assertTrue(self.output_path.read_bytes().startswith(complete_lines))
        resumed_choices = get_choices(self.read_results())
        self.output_path.unlink()
        self.run_batch()
        self.assertEqual(resumed_choices, get_choices(self.read_results()))

    def test_results_are_in_input_order_and_equal_solo_runs(self):
        self.assertIn("60/60 lines", self.run_batch("--max-batch-size", 8))
        results = self.read_results()
        self.assertEqual([result["line"] for result in results], list(range(1, 61)))
        stub = self.start_server().create_inference_stub()
        for prompt, (custom_id, choices) in zip(PROMPTS, get_choices(results), strict=True):
            response = stub.Generate(
                prompt=prompt["prompt"], max_tokens=prompt["max_tokens"], sampling={"seed": 1}
            )
            self.assertEqual(custom_id, prompt["custom_id"])
            self.assertEqual(choices[0]["text"], response.outputs[0].text)

    def test_openai_format_runs_both_endpoints(self):
        schema = {"type": "object", "properties": {"z": {"const": 1}, "a": {"const": 2}}}
        schema["required"] = ["z", "a"]
        chat_body = {
            "model": "name",
            "messages": [{"role": "user", "content": "a"}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "s", "schema": schema},
            },
        }
        completion_body = {"prompt": ["a", "b"], "max_tokens": 2, "logit_bias": {"120": 100}}
        lines = [
            {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat_body},
            {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": completion_body},
        ]
        self.input_path.write_bytes(encode_windows_text(format_json_lines(lines)))
        self.run_batch("--served-model-name", "name")
        results = self.read_results()
        for result in results:
            self.assertEqual((result["response"]["status_code"], result["error"]), (200, None))
        (_, chat_choices), (_, completion_choices) = get_choices(results)
        self.assertEqual(chat_choices[0]["message"]["content"], '{"z": 1, "a": 2}')
        self.assertEqual([choice["text"] for choice in completion_choices], ["xx", "xx"])

    def test_invalid_lines_are_reported_by_number_and_valid_lines_run(self):
        lines = [
            b'{"custom_id": "a", "prompt": "a"}',
            b"",
            b'{"prompt": "\x1b',
            b'{"prompt": "a", "max_token": 1}',
            b'"caf\xe9"',
            b'"' + b"a" * (5 << 20) + b'"',
            b'{"prompt": "a", "model": "other"}',
            b'{"custom_id": "a", "prompt": "b"}',
        ]
        self.input_path.write_bytes(b"\n".join(lines))
        log = self.run_batch("--max-tokens", 2, expected_status=PARTIAL_FAILURE_STATUS)
        for pattern in [
            "line 3: not valid JSON",
            "line 4: .*max_token",
            "line 5: .*not UTF-8",
            "line 6: .*limit of 4194304 bytes",
            "line 7: .*other",
            'line 8: custom_id "a" is also on line 1',
            "5 of 7 requests failed",
        ]:
            self.assertRegex(log, pattern)
        statuses = {item["line"]: item["response"]["status_code"] for item in self.read_results()}
        self.assertEqual(statuses, {1: 200, 3: 400, 4: 400, 5: 400, 6: 400, 7: 404, 8: 200})

        output = self.output_path.read_bytes()
        log = self.run_batch("--max-tokens", 2, expected_status=PARTIAL_FAILURE_STATUS)
        self.assertIn("5 of 7 requests failed", log)
        self.assertNotIn("Loaded", log)
        self.assertEqual(self.output_path.read_bytes(), output)

    def test_second_process_is_rejected_and_sigkill_loses_no_line(self):
        # The process cannot finish, because this pipe stays open and lacks the last lines.
        pipe_path = self.temp_directory / "pipe"
        os.mkfifo(pipe_path)
        pipe = self.enterContext(open(pipe_path, "r+b", buffering=0))
        pipe.write(format_json_lines(PROMPTS[:40]).encode())
        command = self.build_batch_command("--max-batch-size", 2)
        command[command.index(self.input_path)] = pipe_path
        process = self.start_process(*command)
        wait_until(lambda: self.output_path.exists() and self.output_path.stat().st_size > 2000)
        self.assertIn("another process is writing", self.run_batch(expected_status=1))
        process.kill()
        self.assert_resume_equals_one_run()

    def test_write_error_leaves_only_complete_lines(self):
        log = self.run_batch(expected_status=1, command_prefix=("prlimit", "--fsize=5000"))
        result_count = len(self.read_results())
        self.assertRegex(log, f"cannot write .* resume after {result_count} results")
        self.assert_resume_equals_one_run()

    def test_incomplete_last_line_is_replaced(self):
        self.run_batch()
        os.truncate(self.output_path, self.output_path.stat().st_size - 1000)
        self.assert_resume_equals_one_run()

    def test_other_input_or_settings_do_not_change_the_output(self):
        self.run_batch()
        output = self.output_path.read_bytes()
        for flags in [self.missing_model_flags, ("--weight-dtype", "int8"), ("--max-tokens", 3)]:
            self.assertIn("another value of --model", self.run_batch(*flags, expected_status=1))
        self.input_path.write_text(format_json_lines([*PROMPTS[:9], "changed", *PROMPTS[10:]]))
        self.assertIn("different input than line 10", self.run_batch(expected_status=1))
        self.assertEqual(self.output_path.read_bytes(), output)

    def test_input_and_output_may_be_pipes(self):
        self.input_path, self.output_path = "/dev/stdin", "/dev/stdout"
        result = run_command(*self.build_batch_command("--max-tokens", 1), input='"a"\n"b"\n')
        results = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
        self.assertEqual([item["custom_id"] for item in results], ["line-1", "line-2"])
