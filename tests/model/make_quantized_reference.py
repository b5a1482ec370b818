"""Generates tests/data/quantized: small checkpoints, and transformers' log-probabilities.

Requires torch, transformers and llmcompressor. The expected values come from an unquantized model
that has the checkpoint's dequantized weights.
"""

import copy
import json
import random
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from quantized_formats import MAX_FP8, Fp8Format, IntegerFormat, ModuleFormat
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "data/quantized"
NUM_TOKENS = 200

BASE_CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class Variant:
    config: dict[str, Any] = field(default_factory=dict)
    # llmcompressor's config groups, or else a config and the format of each pattern of modules.
    config_groups: list[Any] = field(default_factory=list)
    quantization_config: dict[str, Any] = field(default_factory=dict)
    formats: dict[str, ModuleFormat] = field(default_factory=dict)
    # As AutoGPTQ did: the config is in quantize_config.json, and each module has a bias of zeros.
    is_legacy: bool = False
    # The patterns of the modules whose inputs a CPU may round to int8, and a GPU to fp8.
    int8_inputs: str = "$^"
    fp8_inputs: str = "$^"


def build_group(preset: str, targets: list[str], **weights: Any) -> Any:
    scheme = preset_name_to_scheme(preset, targets)
    scheme.weights = scheme.weights.model_copy(update=weights)
    return scheme


def build_gptq_config(bits: int, group_size: int, **fields: Any) -> dict[str, Any]:
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, **fields}


# With six heads, two shards cut the inputs of o_proj inside a group.
VARIANTS = {
    "awq_qwen2": Variant(
        {"model_type": "qwen2", "num_attention_heads": 6},
        quantization_config={
            "quant_method": "awq",
            "bits": 4,
            "group_size": 32,
            "version": "gemm",
            "zero_point": True,
            "modules_to_not_convert": ["down_proj"],
        },
        formats={"(?<!down)_proj": IntegerFormat("awq")},
        int8_inputs="(?<!down)_proj",
    ),
    "gptq_act_order": Variant(
        # This vocabulary is large enough for a byte-level tokenizer.
        {"model_type": "mistral", "num_attention_heads": 6, "vocab_size": 264},
        quantization_config={"bits": 4, "group_size": 32, "desc_act": True, "sym": False},
        formats={"_proj": IntegerFormat("gptq", has_act_order=True)},
        is_legacy=True,
        int8_inputs="_proj",
    ),
    "gptq_phi3": Variant(
        {"model_type": "phi3"},
        quantization_config=build_gptq_config(4, 64, sym=True),
        formats={"_proj": IntegerFormat("gptq", group_size=64, is_symmetric=True)},
        int8_inputs="_proj",
    ),
    "gptq_v2_dynamic": Variant(
        {"tie_word_embeddings": False},
        quantization_config=build_gptq_config(
            8,
            -1,
            sym=False,
            lm_head=True,
            checkpoint_format="gptq_v2",
            dynamic={
                "-:.*k_proj": {},
                "+:.*up_proj": {"bits": 4, "group_size": 32},
                "+:.*mlp": {"bits": 4, "group_size": 64},
            },
        ),
        formats={
            "up_proj": IntegerFormat("gptq_v2"),
            "mlp": IntegerFormat("gptq_v2", group_size=64),
            "[qvo]_proj|lm_head": IntegerFormat("gptq_v2", num_bits=8, group_size=-1),
        },
        int8_inputs="mlp",
    ),
    "fp8_tensor": Variant(
        quantization_config={"quant_method": "fp8", "activation_scheme": "static"},
        formats={"_proj": Fp8Format()},
        fp8_inputs="_proj",
    ),
    "fp8_block": Variant(
        {"model_type": "qwen3", "intermediate_size": 144, "num_attention_heads": 2},
        quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        formats={"_proj": Fp8Format(block_size=128)},
        fp8_inputs="(?<!down)_proj",
    ),
    "llmcompressor_w4a16": Variant(
        config_groups=[build_group("W4A16", ["Linear"], group_size=32)], int8_inputs="_proj"
    ),
    "llmcompressor_w8a8": Variant(
        config_groups=[build_group("W8A8", ["Linear"])], int8_inputs="_proj"
    ),
    "llmcompressor_fp8": Variant(
        config_groups=[
            build_group("FP8_DYNAMIC", ["re:.*self_attn.*_proj"]),
            build_group("FP8_BLOCK", ["re:.*mlp.*_proj"], block_structure=[32, 32]),
        ],
        fp8_inputs="self_attn",
    ),
    "llmcompressor_mixed": Variant(
        {"model_type": "qwen3", "num_attention_heads": 6, "tie_word_embeddings": False},
        config_groups=[
            build_group("W4A16_ASYM", ["Linear"], group_size=32),
            build_group("W8A16", ["re:.*o_proj"], symmetric=False, strategy="group", group_size=32),
            build_group(
                "W8A16", ["Embedding", "re:.*down_proj"], strategy="channel", group_size=None
            ),
        ],
        int8_inputs="([qkv]|gate|up)_proj",
    ),
}


def build_random_model(config: dict[str, Any]) -> Any:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
            continue
        gain = 2.5 if re.search("embed_tokens|lm_head", name) else 1.25
        parameter.data.normal_(std=gain / parameter.shape[1] ** 0.5)
    return model.eval()


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def pack_checkpoint(model: Any, variant: Variant, directory: Path) -> dict[str, torch.Tensor]:
    """Writes the checkpoint, and returns its dequantized weights."""
    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    dequantized_weights = {}
    for name, module in model.named_modules():
        formats = [value for pattern, value in variant.formats.items() if re.search(pattern, name)]
        if not formats or not isinstance(module, torch.nn.Linear):
            continue
        weights = tensors.pop(f"{name}.weight").float()
        module_tensors, dequantized_weights[f"{name}.weight"] = formats[0].quantize_weights(weights)
        if variant.is_legacy:
            module_tensors["bias"] = torch.zeros(len(weights), dtype=torch.float16)
        tensors |= {f"{name}.{key}": value.contiguous() for key, value in module_tensors.items()}
    save_file(tensors, directory / "model.safetensors")
    config = model.config.to_diff_dict()
    if variant.is_legacy:
        write_json(directory / "quantize_config.json", variant.quantization_config)
    else:
        config["quantization_config"] = variant.quantization_config
    write_json(directory / "config.json", config)
    return dequantized_weights


def compress_checkpoint(model: Any, variant: Variant, directory: Path) -> dict[str, torch.Tensor]:
    """Writes the checkpoint with llmcompressor, and returns its dequantized weights."""
    groups = {f"group_{index}": group for index, group in enumerate(variant.config_groups)}
    with tempfile.TemporaryDirectory() as temp_directory:
        model.save_pretrained(temp_directory)
        recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head"])
        compressed_model = oneshot(model=temp_directory, recipe=recipe, processor=object())
        compressed_model.save_pretrained(Path(temp_directory, "output"), save_compressed=True)
        for name in ("config.json", "model.safetensors"):
            shutil.copyfile(Path(temp_directory, "output", name), directory / name)
    # transformers cannot load packed embeddings, so compressed-tensors decompresses each module.
    tensors = load_file(directory / "model.safetensors")
    dequantized_weights = {}
    for name, module in compressed_model.named_modules():
        if (scheme := getattr(module, "quantization_scheme", None)) is None:
            continue
        state = {
            key.removeprefix(f"{name}."): value.float() if key.endswith("_scale") else value
            for key, value in tensors.items()
            if key.startswith(f"{name}.")
        }
        compressor = BaseCompressor.get_value_from_registry(CompressionFormat(scheme.format).value)
        dequantized_weights[f"{name}.weight"] = compressor.decompress(state, scheme)["weight"]
    return dequantized_weights


def round_to_int8(inputs: torch.Tensor) -> torch.Tensor:
    scales = inputs.abs().amax(-1, keepdim=True) / 127
    return (inputs / scales).round() * scales


def round_to_fp8(inputs: torch.Tensor) -> torch.Tensor:
    scales = inputs.abs().amax(-1, keepdim=True) / MAX_FP8
    return (inputs / scales).to(torch.float8_e4m3fn).float() * scales


def compute_logprobs(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        logits: torch.Tensor = model(tokens[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def compute_mean_error(
    model: Any,
    tokens: torch.Tensor,
    pattern: str = "$^",
    round_inputs: Callable[[torch.Tensor], torch.Tensor] = round_to_int8,
) -> float:
    """The error of a bf16 run that also rounds the inputs of the modules that match `pattern`."""
    bf16_model = copy.deepcopy(model)
    for parameter in bf16_model.parameters():  # The RoPE frequencies are buffers, and stay in fp32.
        parameter.data = parameter.data.bfloat16()
    for name, module in bf16_model.named_modules():
        if isinstance(module, torch.nn.Linear) and re.search(pattern, name):
            module.register_forward_pre_hook(
                lambda _, inputs: round_inputs(inputs[0].float()).bfloat16()
            )
    errors = compute_logprobs(bf16_model, tokens) - compute_logprobs(model, tokens)
    return round(errors.abs().mean().item(), 6)


def compute_checksum(weights: torch.Tensor) -> int:
    """Depends on every bit and on the order, but not on the sign of a zero."""
    bits = (weights.flatten() + 0.0).view(torch.int32).long()
    return int((bits * (2 * torch.arange(len(bits)) + 1) % 2**32).sum() % 2**32)


def write_variant(name: str, variant: Variant) -> None:
    directory = OUTPUT_DIRECTORY / name
    directory.mkdir(parents=True, exist_ok=True)
    generator = random.Random(name)
    torch.manual_seed(generator.getrandbits(32))
    model = build_random_model(BASE_CONFIG | variant.config)
    write_checkpoint = compress_checkpoint if variant.config_groups else pack_checkpoint
    dequantized_weights = write_checkpoint(model, variant, directory)
    model.float().load_state_dict(dequantized_weights, strict=False)
    tokens = torch.tensor(generator.choices(range(model.config.vocab_size), k=NUM_TOKENS))
    errors = {
        "bf16_mean_error": compute_mean_error(model, tokens),
        "int8_inputs_mean_error": compute_mean_error(model, tokens, variant.int8_inputs),
        "fp8_inputs_mean_error": compute_mean_error(
            model, tokens, variant.fp8_inputs, round_to_fp8
        ),
    }
    logprobs = [round(logprob, 5) for logprob in compute_logprobs(model, tokens).tolist()]
    checksums = {
        key.removesuffix(".weight"): [*weights.shape, compute_checksum(weights)]
        for key, weights in dequantized_weights.items()
    }
    reference = {**errors, "modules": checksums, "tokens": tokens.tolist(), "logprobs": logprobs}
    (directory / "reference.json").write_text(json.dumps(reference) + "\n")
    print(f"{name}: {errors}")


def main() -> None:
    for name, variant in VARIANTS.items():
        write_variant(name, variant)


if __name__ == "__main__":
    main()
