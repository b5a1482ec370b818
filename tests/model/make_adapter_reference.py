"""Generates tests/data/adapters: adapters that peft saved, with peft's log-probabilities.

Requires torch, transformers, peft and the caravan binary. Each adapter's base model is a fixture
of make_reference.py, so rerun this script after that one.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
NUM_TOKENS = 200
# An adapter moves the log-probabilities by at least this many times the error of bf16.
MIN_EFFECT_RATIO = 10


@dataclass
class AdapterVariant:
    base_fixture: str
    dtype: torch.dtype
    config: dict[str, Any]


VARIANTS = {
    "all_linear": AdapterVariant(
        "qwen2_twelve_heads", torch.bfloat16, {"r": 4, "target_modules": "all-linear"}
    ),
    "fused": AdapterVariant(
        "phi3_window",
        torch.float16,
        {"r": 3, "lora_alpha": 5, "target_modules": ["qkv_proj", "gate_up_proj"]},
    ),
    "lm_head": AdapterVariant(
        "granite",
        torch.bfloat16,
        {"r": 5, "target_modules": r"lm_head|.*\.1\.(self_attn\.o|mlp\.down)_proj"},
    ),
    "patterns": AdapterVariant(
        "biases",
        torch.float32,
        {
            "r": 2,
            "lora_alpha": 3,
            "use_rslora": True,
            "target_modules": ["q_proj", "v_proj", "up_proj", "model.layers.0.mlp.gate_proj"],
            "layers_to_transform": [1],
            "rank_pattern": {"v_proj": 18, "(q|v)_proj": 4},
            "alpha_pattern": {r"1\.mlp\..*": 1.5},
        },
    ),
}


def compute_logprobs(model: Any, token_ids: list[int]) -> torch.Tensor:
    input_ids = torch.tensor(token_ids)
    with torch.inference_mode():
        logits = model(input_ids[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, input_ids[1:, None])[:, 0]


def save_adapter(model_directory: Path, variant: AdapterVariant, output_directory: Path) -> None:
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **variant.config)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_directory), config)
    config.base_model_name_or_path = variant.base_fixture
    model.to(variant.dtype).save_pretrained(output_directory, save_embedding_layers=False)
    (output_directory / "README.md").unlink()


def write_reference(
    model_directory: Path, token_ids: list[int], base_fixture: str, adapter_directory: Path
) -> None:
    logprobs = {}
    for dtype in (torch.bfloat16, torch.float32):
        model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype)
        base_logprobs = compute_logprobs(model, token_ids)
        adapted_model = peft.PeftModel.from_pretrained(model, adapter_directory)
        logprobs[dtype] = compute_logprobs(adapted_model, token_ids)
    expected_logprobs = logprobs[torch.float32]
    bf16_error = (logprobs[torch.bfloat16] - expected_logprobs).abs().mean().item()
    effect = (base_logprobs - expected_logprobs).abs().mean().item()
    print(f"{adapter_directory.name}: bf16 mean error {bf16_error:.4f}, mean effect {effect:.4f}")
    if effect < MIN_EFFECT_RATIO * bf16_error:
        raise ValueError(f"{adapter_directory.name} changes the log-probabilities too little")
    reference = {
        "base_fixture": base_fixture,
        "tokens": token_ids,
        "logprobs": [round(logprob, 5) for logprob in expected_logprobs.tolist()],
        "bf16_mean_error": round(bf16_error, 6),
    }
    (adapter_directory / "reference.json").write_text(json.dumps(reference) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_binary = REPOSITORY_ROOT / "build/caravan"
    parser.add_argument("--caravan", type=Path, default=default_binary, help="path of the binary")
    binary = parser.parse_args().caravan.resolve()
    data_directory = REPOSITORY_ROOT / "tests/data"
    for name, variant in VARIANTS.items():
        base = json.loads((data_directory / f"reference/{variant.base_fixture}.json").read_text())
        adapter_directory = data_directory / "adapters" / name
        shutil.rmtree(adapter_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory() as temp_directory:
            config_path = Path(temp_directory, "config.json")
            model_directory = Path(temp_directory, "model")
            config_path.write_text(json.dumps(base["config"]))
            flags = [f"--{key}={base[key]}" for key in ("dtype", "shards", "seed")]
            command = [binary, "random-model", "--config", config_path, *flags, model_directory]
            subprocess.run(command, check=True)
            save_adapter(model_directory, variant, adapter_directory)
            token_ids = base["tokens"][-NUM_TOKENS:]
            write_reference(model_directory, token_ids, variant.base_fixture, adapter_directory)


if __name__ == "__main__":
    main()
