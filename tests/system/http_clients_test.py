"""The example and `caravan bench` as clients of the HTTP port."""

import json
import sys

from deploy.fleet.fleet import REPOSITORY_ROOT
from tests.support.chat_template import write_chat_template
from tests.support.system_test_case import BINARY, SystemTestCase, check_output


class HttpClientsTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        write_chat_template(self.model_directory)
        self.server = self.start_server("--http-listen", "127.0.0.1:0")
        self.url = f"http://{self.server.http_address}"

    def test_openai_example_prints_a_parsed_review(self):
        example_path = REPOSITORY_ROOT / "examples/openai_client.py"
        self.assertRegex(
            check_output(sys.executable, example_path, f"{self.url}/v1"),
            r"\n\{'sentiment': '(positive|negative)', 'cheap': (True|False)\}\n$",
        )

    def test_bench_reads_the_vocabulary_size(self):
        check_output(BINARY, "bench", "--address", self.url, "--workload", "solo")
        self.server.wait_for_metric("caravan_prompt_tokens_total", 2 * 128)

    def test_bench_runs_more_clients_than_the_soft_file_descriptor_limit(self):
        prompts_path = self.write_file("prompts", '{"prompt_token_ids": [1]}\n' * 1000)
        flags = ("--prompts", prompts_path, "--max-tokens", 3, "--clients", 1000, "--json")
        report = check_output(
            "prlimit", "--nofile=256:", BINARY, "bench", "--address", self.url, *flags
        )
        (run,) = json.loads(report)["workloads"][0]["servers"][0]["runs"]
        self.assertEqual(run["output_tokens"], 3000)
