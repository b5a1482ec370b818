"""Writes a PEFT LoRA adapter with random weights for a Llama model, without torch or peft."""

import json
import random
import struct
from pathlib import Path

# The high byte of a bf16, for magnitudes from 2^-7 to 2^-5 and both signs.
HIGH_BYTE_TABLE = bytes([0x3C, 0xBC] * 128)


def write_random_adapter(model_directory: Path, directory: Path, rank: int, seed: int) -> Path:
    """Adapts every linear layer except the LM head, and returns `directory`."""
    model = json.loads((model_directory / "config.json").read_text())
    hidden_size, intermediate_size = model["hidden_size"], model["intermediate_size"]
    head_size = model.get("head_dim") or hidden_size // model["num_attention_heads"]
    query_size = model["num_attention_heads"] * head_size
    kv_size = model["num_key_value_heads"] * head_size
    inputs_and_outputs = {
        "self_attn.q_proj": (hidden_size, query_size),
        "self_attn.k_proj": (hidden_size, kv_size),
        "self_attn.v_proj": (hidden_size, kv_size),
        "self_attn.o_proj": (query_size, hidden_size),
        "mlp.gate_proj": (hidden_size, intermediate_size),
        "mlp.up_proj": (hidden_size, intermediate_size),
        "mlp.down_proj": (intermediate_size, hidden_size),
    }
    header, num_bytes = {}, 0
    for layer_index in range(model["num_hidden_layers"]):
        for module, (num_inputs, num_outputs) in inputs_and_outputs.items():
            for matrix, shape in (("A", (rank, num_inputs)), ("B", (num_outputs, rank))):
                name = f"base_model.model.model.layers.{layer_index}.{module}.lora_{matrix}.weight"
                offsets = (num_bytes, num_bytes := num_bytes + 2 * shape[0] * shape[1])
                header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    data = bytearray(random.Random(seed).randbytes(num_bytes))
    data[1::2] = data[1::2].translate(HIGH_BYTE_TABLE)
    header_bytes = json.dumps(header).encode()
    directory.mkdir(parents=True)
    (directory / "adapter_model.safetensors").write_bytes(
        struct.pack("<Q", len(header_bytes)) + header_bytes + data
    )
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (directory / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return directory
