"""Selecting, loading and unloading LoRA adapters."""

from caravan import InvalidRequestError, LoRARequest

from tests.support.llm_test_case import LlmTestCase, create_params
from tests.support.random_adapter import write_random_adapter


class AdaptersTest(LlmTestCase):
    def test_adapters_from_flags_requests_and_calls_are_equivalent(self):
        first_path, second_path = (
            write_random_adapter(self.model_directory, self.temp_directory / str(seed), 8, seed)
            for seed in (1, 2)
        )
        llm = self.start_llm(lora={"first": first_path, "second": second_path}, lora_memory="8MiB")
        llm.load_adapter("called", second_path)
        requested = LoRARequest("requested", 1, str(first_path))
        adapters = [None, "first", "second", "called", requested, requested]
        results = llm.generate(["abc"] * 6, create_params(logprobs=0), lora_request=adapters)
        base, first, second, *others = (result.outputs[0].cumulative_logprob for result in results)
        self.assertEqual(len({base, first, second}), 3)
        self.assertEqual(others, [second, first, first])

        with self.assertRaisesRegex(InvalidRequestError, "requested"):
            llm.generate("abc", lora_request=LoRARequest("requested", 2, str(second_path)))
        llm.unload_adapter("requested")
        names = [adapter.name for adapter in llm.list_adapters()]
        self.assertEqual(names, ["called", "first", "second"])
        result = llm.generate_async("abc", create_params(logprobs=0), requested).result()
        self.assertEqual(result.outputs[0].cumulative_logprob, first)
