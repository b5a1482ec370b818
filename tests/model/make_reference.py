"""Generates the fixtures in tests/data/reference: prompt log-probabilities from transformers.

Requires torch, transformers and the caravan binary. Rerun this script whenever the weights that
`caravan random-model` writes change.
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from reference_variants import VARIANTS, Variant
from transformers import AutoModelForCausalLM, AutoTokenizer, MistralForCausalLM

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_RANDOM_PROMPT_TOKENS = 301

PROMPT_TEXT = '''\
The caravan left the last well an hour before dawn. Forty camels carried salt, and three more \
carried water for the nine days that lay between the mines and the river. The guide walked in \
front and never looked at a map. He knew the route by the colour of the sand and by the stars, \
and he set the pace by the slowest animal, because a caravan that spreads out is soon lost.

On the fourth evening a young trader asked why they did not travel faster. "We could," said the \
guide, "but then we would arrive with half of the salt." The trader thought about this, opened \
his notebook, and worked out how much water they would need on the way back.

```python
def days_of_water(litres: float, people: int, litres_per_day: float = 4.5) -> int:
    """Return the number of whole days for which the water will last."""
    if people <= 0:
        raise ValueError("people must be positive")
    return int(litres // (people * litres_per_day))


for people in range(10, 20, 2):
    print(f"{people} people: {days_of_water(600, people)} days")
```

With 600 litres and 14 people, the water lasts for nine days, which leaves nothing to spare.
'''


def compute_logprobs(
    model_name: str, token_ids: list[int], dtype: torch.dtype, variant: Variant
) -> torch.Tensor:
    # transformers implements a Llama with a sliding window as a Mistral.
    model_class = MistralForCausalLM if variant.sliding_window else AutoModelForCausalLM
    options = {"sliding_window": variant.sliding_window} if variant.sliding_window else {}
    model, loading_info = model_class.from_pretrained(
        model_name, dtype=dtype, output_loading_info=True, **options
    )
    if any(loading_info.values()):
        raise ValueError(f"the weights of {model_name} do not match its config: {loading_info}")
    input_ids = torch.tensor(token_ids)
    prompt_length = variant.prompt_length or len(token_ids)
    with torch.inference_mode():
        outputs = [model(input_ids[None, :prompt_length], use_cache=True)]
        for token_id in input_ids[prompt_length:]:
            cache = outputs[-1].past_key_values
            outputs.append(model(token_id[None, None], past_key_values=cache, use_cache=True))
    logits = torch.cat([output.logits[0] for output in outputs])[:-1]
    return logits.float().log_softmax(-1).gather(1, input_ids[1:, None])[:, 0]


def compute_reference(model_name: str, token_ids: list[int], variant: Variant) -> dict[str, Any]:
    fp32_logprobs = compute_logprobs(model_name, token_ids, torch.float32, variant)
    bf16_logprobs = compute_logprobs(model_name, token_ids, torch.bfloat16, variant)
    return {
        **({"window": variant.sliding_window} if variant.sliding_window else {}),
        **({"prompt_length": variant.prompt_length} if variant.prompt_length else {}),
        "tokens": token_ids,
        "logprobs": [round(logprob, 5) for logprob in fp32_logprobs.tolist()],
        "bf16_mean_error": round((fp32_logprobs - bf16_logprobs).abs().mean().item(), 6),
    }


def build_default_model_fixture() -> dict[str, Any]:
    token_ids = AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode(PROMPT_TEXT)
    return {"model": DEFAULT_MODEL, **compute_reference(DEFAULT_MODEL, token_ids, Variant({}))}


def build_random_model_fixture(binary: Path, variant: Variant, seed: int) -> dict[str, Any]:
    options = {"dtype": variant.dtype, "shards": variant.num_shards, "seed": seed}
    flags = [f"--{name}={value}" for name, value in options.items()]
    vocabulary = range(variant.config["vocab_size"])
    token_ids = random.Random(seed).choices(vocabulary, k=NUM_RANDOM_PROMPT_TOKENS - 1)
    # Every prompt includes the last token id, which lies in the kernels' final, partial tile.
    token_ids.append(vocabulary[-1])
    with tempfile.TemporaryDirectory() as temp_directory:
        config_path = Path(temp_directory, "config.json")
        model_directory = Path(temp_directory, "model")
        config_path.write_text(json.dumps(variant.config))
        command = [binary, "random-model", "--config", config_path, *flags, model_directory]
        subprocess.run(command, check=True)
        reference = compute_reference(str(model_directory), token_ids, variant)
    return {"config": variant.config, **options, **reference}


def write_fixture(name: str, fixture: dict[str, Any]) -> None:
    lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in fixture.items())
    (REPOSITORY_ROOT / "tests/data/reference" / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
    print(f"{name}: bf16 mean error {fixture['bf16_mean_error']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_binary = REPOSITORY_ROOT / "build/caravan"
    parser.add_argument("--caravan", type=Path, default=default_binary, help="path of the binary")
    binary = parser.parse_args().caravan.resolve()
    for seed, (name, variant) in enumerate(VARIANTS.items(), start=1):
        write_fixture(name, build_random_model_fixture(binary, variant, seed))
    write_fixture("default_model", build_default_model_fixture())


if __name__ == "__main__":
    main()
