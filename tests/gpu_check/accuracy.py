"""Checks a server's log-probabilities: against transformers, and across batches."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from package import CheckError, GenerationOutput, Package, read_config
from transformers import AutoModelForCausalLM

# As in the C++ tests: the maximum ratio to the error of transformers' own bf16 run.
MAX_ERROR_RATIO = 1.5


def write_two_layer_model(package: Package, model_directory: Path) -> Path:
    """Writes a two-layer model with the same matrix shapes, which transformers runs quickly."""
    config_path = package.temp_directory / f"{model_directory.name}.json"
    config_path.write_text(json.dumps({**read_config(model_directory), "num_hidden_layers": 2}))
    return package.write_model(f"{model_directory.name} in two layers", "--config", config_path)


def make_random_prompt(model_directory: Path, prompt_length: int) -> list[int]:
    return random.Random(prompt_length).choices(
        range(read_config(model_directory)["vocab_size"]), k=prompt_length
    )


def compute_reference_logprobs(
    model_directory: Path, token_ids: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    reference_model: Any = AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype)
    with torch.inference_mode():
        logits: torch.Tensor = reference_model.to(token_ids.device)(token_ids[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, token_ids[1:, None])[:, 0].cpu()


def compare_with_transformers(package: Package, model_directory: Path, *flags: str) -> str:
    prompt = make_random_prompt(model_directory, 300 if package.is_emulated else 1500)
    with package.start_server(model_directory, "--kv-cache-blocks=512", *flags) as server:
        output = package.generate_tokens(server.client_address, prompt, 256)
    token_ids = torch.tensor(
        prompt + output.tokens, device="cpu" if package.is_emulated else "cuda"
    )
    fp32_logprobs = compute_reference_logprobs(model_directory, token_ids, torch.float32)
    errors = (torch.tensor(output.prompt_logprobs + output.logprobs) - fp32_logprobs).abs()
    bf16_errors = (
        compute_reference_logprobs(model_directory, token_ids, torch.bfloat16) - fp32_logprobs
    ).abs()

    phases = {"prefill": slice(len(prompt) - 1), "decode": slice(len(prompt) - 1, None)}
    ratios = {
        name: (errors[phase].mean() / bf16_errors[phase].mean()).item()
        for name, phase in phases.items()
    }
    summary = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    summary += " times the mean error of transformers in bf16"
    if not all(ratio <= MAX_ERROR_RATIO for ratio in ratios.values()):
        raise CheckError(f"{summary}; MAX_ERROR_RATIO is {MAX_ERROR_RATIO}")
    return summary


def check_batch_invariance(package: Package, model_directory: Path, *model_flags: str) -> str:
    """A long prompt's attention is unsplit in one chunk, and uses split-KV in small chunks."""
    prompt_lengths = [300, 1, 9] if package.is_emulated else [4000, *range(1, 600, 15)]
    prompts = [
        make_random_prompt(model_directory, prompt_length) for prompt_length in prompt_lengths
    ]
    num_tokens = 20 if package.is_emulated else 200

    def generate_all_outputs(num_clients: int, *flags: str) -> list[GenerationOutput]:
        with (
            package.start_server(
                model_directory, "--deterministic", "--kv-cache-blocks=2048", *model_flags, *flags
            ) as server,
            ThreadPoolExecutor(num_clients) as executor,
        ):
            address = server.client_address
            return list(
                executor.map(
                    lambda token_ids: package.generate_tokens(address, token_ids, num_tokens),
                    prompts,
                )
            )

    expected = generate_all_outputs(1)
    for flags in ([], ["--max-num-tokens=77", "--tokens-per-block=48"]):
        actual = generate_all_outputs(len(prompts), *flags)
        mismatched_lengths = [
            prompt_length
            for prompt_length, expected_output, actual_output in zip(
                prompt_lengths, expected, actual, strict=True
            )
            if expected_output != actual_output
        ]
        if mismatched_lengths:
            raise CheckError(
                f"with flags {flags}, outputs differ for prompt lengths {mismatched_lengths}"
            )
    return f"{len(prompts)} requests are bitwise identical alone, batched and in small chunks"
