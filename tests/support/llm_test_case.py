"""The fixture of the Python package's tests: a tiny random model with a chat template."""

import logging
import tempfile
import unittest
from pathlib import Path

from caravan import LLM, SamplingParams

from tests.support.chat_template import write_chat_template
from tests.support.system_test_case import BINARY, check_output, wait_until

DEFAULT_LLM_FLAGS = {"device": "cpu", "threads": 1, "tokens_per_block": 16, "kv_cache_blocks": 256}

# With max_batch_size=1, a request takes over 100,000 steps, so it stays open until cancelled.
LONG_RUNNING_PARAMS = SamplingParams(n=128, max_tokens=None, ignore_eos=True)

# With a handler, the server's start-up lines are not printed.
logging.getLogger("caravan").addHandler(logging.NullHandler())


def create_params(max_tokens=8, **fields):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **fields)


def wait_for_active_requests(client, expected_count):
    wait_until(lambda: len(client.get_server_state().requests) == expected_count)


class LlmTestCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.temp_directory = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.model_directory = cls.temp_directory / "model"
        check_output(BINARY, "random-model", "--shape", "tiny", cls.model_directory)
        write_chat_template(cls.model_directory)

    @classmethod
    def create_llm(cls, **flags):
        return LLM(cls.model_directory, **{**DEFAULT_LLM_FLAGS, **flags})

    def start_llm(self, **flags):
        return self.enterContext(self.create_llm(**flags))
