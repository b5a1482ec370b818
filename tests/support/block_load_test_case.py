"""A system test fixture for requests whose blocks may come from the disk or a peer."""

import random

from tests.support.kv_events import TOKENS_PER_BLOCK
from tests.support.openai_test_case import OpenAiTestCase

NUM_PROMPT_BLOCKS = 8
# A load then never ends merely because the machine is busy.
NO_LOAD_TIMEOUT_FLAGS = ("--kv-load-timeout", 1000)


def generate_prompt(seed, block_count=NUM_PROMPT_BLOCKS):
    """The last block is partial, and a short output does not fill it."""
    return random.Random(seed).choices(range(256), k=block_count * TOKENS_PER_BLOCK + 3)


def run_prompt(stub, prompt, **fields):
    """Returns the number of cached blocks, and the output with its log-probabilities."""
    response = stub.Generate(
        prompt_token_ids=prompt, max_tokens=4, ignore_eos=True, logprobs=2, **fields
    )
    return response.usage.cached_tokens // TOKENS_PER_BLOCK, list(response.outputs)


class BlockLoadTestCase(OpenAiTestCase):
    def setUp(self):
        super().setUp()
        self.prompt = generate_prompt(0)
        self.reference_stub = self.start_server("--no-block-reuse").create_inference_stub()

    def count_cached_blocks(self, server, prompt=None, api_key=None, **fields):
        """Runs a prompt, and asserts that its output has the same bits as without a cache."""
        prompt = prompt or self.prompt
        block_count, outputs = run_prompt(server.create_inference_stub(api_key), prompt, **fields)
        self.assertEqual(outputs, run_prompt(self.reference_stub, prompt)[1])
        return block_count
