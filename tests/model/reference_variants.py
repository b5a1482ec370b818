"""The random models for which make_reference.py generates fixtures."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Variant:
    config: dict[str, Any]
    dtype: str = "bf16"
    num_shards: int = 1
    sliding_window: int | None = None
    # If set, the tokens after the first `prompt_length` are decoded one at a time.
    prompt_length: int | None = None


def build_config(
    hidden_size: int, intermediate_size: int, num_heads: int, **fields: Any
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": 503,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": 2,
        "num_attention_heads": num_heads,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        **fields,
    }


# This original context is short enough that the prompt exercises all three frequency bands:
# unscaled, interpolated and fully scaled.
LLAMA3_ROPE_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def build_scaled_config(**rope_scaling: Any) -> dict[str, Any]:
    return build_config(
        128, 256, 2, rope_theta=10000.0, max_position_embeddings=96, rope_scaling=rope_scaling
    )


def build_head_config(head_dim: int) -> dict[str, Any]:
    return build_config(128, 256, 4, num_key_value_heads=2, head_dim=head_dim, rope_theta=10000.0)


def build_phi3_config(hidden_size: int, **fields: Any) -> dict[str, Any]:
    return build_config(
        hidden_size, 264, 4, model_type="phi3", rope_theta=10000.0, pad_token_id=None, **fields
    )


def build_longrope_factors(pair_count: int) -> dict[str, list[float]]:
    return {
        "short_factor": [1 + pair / 32 for pair in range(pair_count)],
        "long_factor": [1.25 + pair / 4 for pair in range(pair_count)],
    }


# A variant's index is its seed, so append new variants at the end.
# The suffix v4 or v5 is the transformers version whose config layout the variant uses.
VARIANTS = {
    "mha_without_theta": Variant(build_config(128, 256, 2, rope_scaling=None), dtype="fp16"),
    "group3_tied": Variant(
        build_config(
            384, 512, 6, num_key_value_heads=2, tie_word_embeddings=True, rope_theta=100000
        )
    ),
    "group4_head128_sharded": Variant(
        build_config(512, 640, 4, num_key_value_heads=1, rope_theta=500000.0), num_shards=3
    ),
    "group8_wide_heads": Variant(
        build_config(192, 320, 16, num_key_value_heads=2, head_dim=64, rope_theta=10000.0),
        dtype="fp32",
    ),
    "mha_head128_tied_sharded": Variant(
        build_config(
            256, 384, 2, num_key_value_heads=2, tie_word_embeddings=True, rope_theta=10000.0
        ),
        dtype="fp32",
        num_shards=2,
    ),
    "uneven_sizes": Variant(
        build_config(
            200, 328, 5, num_key_value_heads=1, head_dim=64, vocab_size=1001, rope_theta=10000.0
        ),
        dtype="fp16",
        num_shards=2,
    ),
    "large_epsilon_several_end_tokens": Variant(
        build_config(
            72,
            136,
            3,
            num_key_value_heads=1,
            head_dim=128,
            num_hidden_layers=3,
            rms_norm_eps=0.05,
            eos_token_id=[7, 300, 502],
            rope_theta=10000.0,
        )
    ),
    "plain_rope_v5": Variant(
        build_config(
            256,
            384,
            4,
            num_key_value_heads=2,
            dtype="bfloat16",
            rope_parameters={"rope_type": "default", "rope_theta": 250000.0},
        )
    ),
    "linear_rope_v4": Variant(
        build_config(
            128, 256, 2, rope_theta=10000.0, rope_scaling={"type": "linear", "factor": 4.0}
        )
    ),
    "linear_rope_v5": Variant(
        build_config(
            128,
            256,
            2,
            dtype="bfloat16",
            rope_parameters={"rope_type": "linear", "factor": 2.5, "rope_theta": 50000.0},
        )
    ),
    "llama3_rope_v4": Variant(
        build_config(
            256,
            384,
            2,
            num_key_value_heads=1,
            rope_theta=500000.0,
            rope_scaling=LLAMA3_ROPE_SCALING,
        )
    ),
    "llama3_rope_v5": Variant(
        build_config(
            256,
            384,
            4,
            num_key_value_heads=1,
            tie_word_embeddings=True,
            dtype="bfloat16",
            rope_parameters={**LLAMA3_ROPE_SCALING, "rope_theta": 500000.0},
        )
    ),
    "window_37": Variant(
        build_config(256, 384, 4, num_key_value_heads=2, rope_theta=10000.0), sliding_window=37
    ),
    "window_128": Variant(
        build_config(256, 384, 2, num_key_value_heads=2, rope_theta=10000.0), sliding_window=128
    ),
    "mistral": Variant(
        build_config(
            256,
            384,
            4,
            model_type="mistral",
            num_key_value_heads=1,
            sliding_window=50,
            rope_theta=1e6,
        )
    ),
    # Qwen configs set sliding_window but disable it with use_sliding_window.
    "qwen2": Variant(
        build_config(
            448,
            384,
            7,
            model_type="qwen2",
            num_key_value_heads=1,
            tie_word_embeddings=True,
            sliding_window=50,
            use_sliding_window=False,
            rope_theta=1e6,
        )
    ),
    "qwen3": Variant(
        build_config(
            200,
            384,
            4,
            model_type="qwen3",
            num_key_value_heads=2,
            rms_norm_eps=1e-6,
            rope_theta=1e6,
        )
    ),
    # The next two variants support tensor-parallel sizes 2, 3 and 4: the first partitions its KV
    # heads, and the second replicates its KV head.
    "qwen3_twelve_kv_heads": Variant(
        build_config(
            136, 200, 12, model_type="qwen3", num_key_value_heads=12, head_dim=64, rope_theta=1e6
        )
    ),
    "qwen2_twelve_heads": Variant(
        build_config(
            136,
            200,
            12,
            model_type="qwen2",
            num_key_value_heads=1,
            head_dim=64,
            tie_word_embeddings=True,
            rope_theta=1e6,
        )
    ),
    "biases": Variant(
        build_config(128, 264, 2, attention_bias=True, mlp_bias=True, rope_theta=10000.0)
    ),
    "qwen3_attention_bias_head80": Variant(
        build_config(
            128,
            256,
            4,
            model_type="qwen3",
            num_key_value_heads=2,
            head_dim=80,
            attention_bias=True,
            rope_theta=1e6,
        )
    ),
    "head16": Variant(build_head_config(16)),
    "head48": Variant(build_head_config(48)),
    "head96": Variant(build_head_config(96)),
    "head160": Variant(build_head_config(160)),
    "head256": Variant(build_head_config(256)),
    "yarn": Variant(
        build_scaled_config(type="yarn", factor=4.0, original_max_position_embeddings=96)
    ),
    "yarn_all_parameters": Variant(
        build_scaled_config(
            rope_type="yarn",
            factor=8.0,
            original_max_position_embeddings=64,
            beta_fast=8,
            beta_slow=0.5,
            mscale=1.5,
            mscale_all_dim=0.5,
            truncate=False,
        )
    ),
    "dynamic_prefill": Variant(build_scaled_config(type="dynamic", factor=4.0)),
    "dynamic_decode_from_short_prompt": Variant(
        build_scaled_config(type="dynamic", factor=4.0), prompt_length=50
    ),
    "dynamic_decode_from_long_prompt": Variant(
        build_scaled_config(type="dynamic", factor=4.0), prompt_length=200
    ),
    "longrope_attention_factor": Variant(
        build_scaled_config(
            rope_type="longrope",
            factor=4.0,
            attention_factor=0.8,
            original_max_position_embeddings=96,
            **build_longrope_factors(32),
        )
    ),
    "phi3_window": Variant(build_phi3_config(384, sliding_window=47)),
    "phi3_longrope_short_sequence": Variant(
        build_phi3_config(
            256,
            max_position_embeddings=4096,
            original_max_position_embeddings=301,
            rope_scaling={"type": "longrope", **build_longrope_factors(32)},
        )
    ),
    "phi4_longrope": Variant(
        build_phi3_config(
            256,
            num_key_value_heads=2,
            tie_word_embeddings=True,
            partial_rotary_factor=0.75,
            original_max_position_embeddings=96,
            rope_scaling={"type": "longrope", **build_longrope_factors(24)},
        )
    ),
    "granite": Variant(
        build_config(
            256,
            384,
            4,
            model_type="granite",
            num_key_value_heads=2,
            attention_bias=True,
            mlp_bias=True,
            tie_word_embeddings=True,
            rms_norm_eps=0.02,
            attention_multiplier=0.09,
            embedding_multiplier=3.0,
            residual_multiplier=0.22,
            logits_scaling=1.5,
            rope_theta=10000.0,
        )
    ),
    "smollm3": Variant(
        build_config(
            128,
            256,
            2,
            model_type="smollm3",
            num_hidden_layers=4,
            num_key_value_heads=2,
            pad_token_id=None,
        )
    ),
    "smollm3_window": Variant(
        build_config(
            128,
            256,
            2,
            model_type="smollm3",
            num_key_value_heads=1,
            no_rope_layers=[0, 1],
            use_sliding_window=True,
            sliding_window=33,
            pad_token_id=None,
            rope_theta=5e6,
        )
    ),
    "qwen2_partial_window": Variant(
        build_config(
            128,
            256,
            2,
            model_type="qwen2",
            num_hidden_layers=3,
            num_key_value_heads=1,
            use_sliding_window=True,
            sliding_window=40,
            max_window_layers=1,
            rope_theta=1e6,
        )
    ),
    "ministral": Variant(
        build_config(
            128,
            256,
            2,
            model_type="mistral",
            num_key_value_heads=2,
            head_dim=64,
            sliding_window=70,
            layer_types=["sliding_attention", "full_attention"],
            rope_theta=1e6,
        )
    ),
}
