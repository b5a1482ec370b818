"""Runs two prompts that share a prefix in a private server, and prints its KV cache events."""

from caravan import LLM, SamplingParams

prefix = (
    "A paged KV cache stores the keys and values of each sequence in blocks of a fixed size. "
    "When two requests start with the same tokens, they share the blocks of that prefix, "
    "so the server computes it once and needs"
)

llm = LLM(model="HuggingFaceTB/SmolLM2-360M-Instruct", enable_block_reuse=True)
params = SamplingParams(temperature=0.001, top_p=0.001, max_tokens=5)
for output in llm.generate([prefix, prefix + " more"], params):
    print(output.prompt, output.outputs[0].text)
print(llm.get_kv_cache_events(2))
