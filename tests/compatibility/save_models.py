"""Saves one small model in each checkpoint layout, with the importable version of transformers.

Usage: python -m tests.compatibility.save_models OUTPUT_DIRECTORY

Each function in SAVE_FUNCTIONS writes the subdirectory with its name.
"""

import json
import sys
from pathlib import Path

# Trainer imports the optional datasets package if it is installed. The release that lm-eval
# installs fails to import with the huggingface_hub release that transformers 4 requires.
if __name__ == "__main__":
    sys.modules["datasets"] = None

import huggingface_hub
import peft
import safetensors.torch
import tokenizers
import torch
import transformers

TEXT = """\
A caravan of 40 camels left the well at 5:30, before dawn.
The guide didn't need a map:   he knew the route by the stars.

def count_days(litres: float, people: int) -> int:
\treturn int(litres // (4.5 * people))  # naïve, 砂漠 🐪
"""
SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
VOCAB_SIZE = 336
SHARD_SIZE = "300KB"

SAVE_FUNCTIONS = {}


def register_case(function):
    """Registers `function(model, tokenizer, directory)`. The tokenizer is already saved."""
    SAVE_FUNCTIONS[function.__name__.removeprefix("save_")] = function
    return function


def build_model(seed=0, **config_fields):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=512,
        initializer_range=0.1,
        **config_fields,
    )
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def build_byte_level_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 1)]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL_TOKENS)


def build_byte_fallback_tokenizer(**options):
    """Returns a LlamaTokenizer in the layout of Llama 2."""
    tokens = [*SPECIAL_TOKENS.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("i", "n"), ("▁", "u")]
    tokens += [*"▁abcdefghijklmnopqrstuvwxyz", *(left + right for left, right in merges)]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    if transformers.__version__.startswith("4."):
        return transformers.LlamaTokenizerFast(tokenizer_object=backend, **options)
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, **options)


def update_json_file(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def save_tensors(config, tensors, path, metadata=None):
    """Writes config.json with transformers, and the weights with safetensors."""
    config.save_pretrained(path.parent)
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, path, metadata)


def attach_lora_adapter(model):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@register_case
def save_fp32(model, tokenizer, directory):
    model.save_pretrained(directory)


@register_case
def save_bf16(model, tokenizer, directory):
    model.bfloat16().save_pretrained(directory)


@register_case
def save_fp16(model, tokenizer, directory):
    model.half().save_pretrained(directory)


@register_case
def save_fp64(model, tokenizer, directory):
    model.double().save_pretrained(directory)


@register_case
def save_mixed_dtypes(model, tokenizer, directory):
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
    for index, parameter in enumerate(model.parameters()):
        parameter.data = parameter.data.to(dtypes[index % len(dtypes)])
    model.save_pretrained(directory)


@register_case
def save_sharded(model, tokenizer, directory):
    model.save_pretrained(directory, max_shard_size=SHARD_SIZE)


@register_case
def save_sharded_by_huggingface_hub(model, tokenizer, directory):
    model.config.save_pretrained(directory)
    huggingface_hub.save_torch_model(model, directory, max_shard_size=SHARD_SIZE)


@register_case
def save_single_file_over_shards(model, tokenizer, directory):
    build_model(seed=1).save_pretrained(directory, max_shard_size=SHARD_SIZE)
    model.save_pretrained(directory)


@register_case
def save_shards_over_single_file(model, tokenizer, directory):
    build_model(seed=1).save_pretrained(directory)
    model.save_pretrained(directory, max_shard_size=SHARD_SIZE)


@register_case
def save_shards_beside_unindexed_files(model, tokenizer, directory):
    model.save_pretrained(directory, max_shard_size=SHARD_SIZE)
    for name in ["model-00001-of-00099.safetensors", "consolidated.safetensors"]:
        safetensors.torch.save_model(build_model(seed=1), directory / name)
    (directory / "params.json").write_text("{}")


@register_case
def save_shard_overriding_index(model, tokenizer, directory):
    model.save_pretrained(directory, max_shard_size=SHARD_SIZE)
    last_shard_path = max(directory.glob("*.safetensors"))
    new_tensors = {
        name: tensor
        for name, tensor in build_model(seed=1).state_dict().items()
        if "layers.0." in name
    }
    save_tensors(
        model.config, safetensors.torch.load_file(last_shard_path) | new_tensors, last_shard_path
    )


@register_case
def save_variant(model, tokenizer, directory):
    model.half().save_pretrained(directory, variant="fp16")


@register_case
def save_sharded_variant(model, tokenizer, directory):
    model.half().save_pretrained(directory, variant="fp16", max_shard_size=SHARD_SIZE)


@register_case
def save_default_beside_variant(model, tokenizer, directory):
    build_model(seed=1).save_pretrained(directory, variant="ema")
    model.save_pretrained(directory)


@register_case
def save_transformers_weights_key(model, tokenizer, directory):
    build_model(seed=1).save_pretrained(directory)
    safetensors.torch.save_model(model, directory / "final.safetensors")
    update_json_file(directory / "config.json", transformers_weights="final.safetensors")


@register_case
def save_without_metadata_or_generation_config(model, tokenizer, directory):
    save_tensors(model.config, model.state_dict(), directory / "model.safetensors")


@register_case
def save_rotary_buffers_and_custom_metadata(model, tokenizer, directory):
    buffers = {"model.layers.0.self_attn.rotary_emb.inv_freq": model.model.rotary_emb.inv_freq}
    metadata = {"format": "mlx", "step": "100"}
    save_tensors(
        model.config, model.state_dict() | buffers, directory / "model.safetensors", metadata
    )


@register_case
def save_tied_embeddings_only(model, tokenizer, directory):
    build_model(tie_word_embeddings=True).save_pretrained(directory)


@register_case
def save_tied_lm_head_only(model, tokenizer, directory):
    tied_model = build_model(tie_word_embeddings=True)
    tied_model.config.save_pretrained(directory)
    safetensors.torch.save_model(tied_model, directory / "model.safetensors")
    assert "lm_head.weight" in safetensors.torch.load_file(directory / "model.safetensors")


@register_case
def save_tied_with_both_copies(model, tokenizer, directory):
    tied_model = build_model(tie_word_embeddings=True)
    save_tensors(tied_model.config, tied_model.state_dict(), directory / "model.safetensors")


@register_case
def save_tied_config_with_different_lm_head(model, tokenizer, directory):
    model.save_pretrained(directory)
    update_json_file(directory / "config.json", tie_word_embeddings=True)


@register_case
def save_base_model_without_prefix(model, tokenizer, directory):
    build_model(tie_word_embeddings=True).model.save_pretrained(directory)


@register_case
def save_wrapper_with_extra_prefix(model, tokenizer, directory):
    wrapper = torch.nn.ModuleDict({"model": model})
    save_tensors(model.config, wrapper.state_dict(), directory / "model.safetensors")


@register_case
def save_padded_embeddings(model, tokenizer, directory):
    model.resize_token_embeddings(VOCAB_SIZE + 1, pad_to_multiple_of=64, mean_resizing=False)
    model.save_pretrained(directory)


@register_case
def save_added_tokens_with_tied_resized_embeddings(model, tokenizer, directory):
    tokenizer.add_tokens(["<think>", "camels", tokenizers.AddedToken("dawn", lstrip=True)])
    tokenizer.save_pretrained(directory)
    tied_model = build_model(tie_word_embeddings=True)
    tied_model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tied_model.save_pretrained(directory)


@register_case
def save_new_eos_token_only_in_tokenizer(model, tokenizer, directory):
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = "{{ messages[0].content }}<|im_end|>"
    tokenizer.save_pretrained(directory)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(directory)


@register_case
def save_pad_token_without_resizing(model, tokenizer, directory):
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)


@register_case
def save_added_token_only_in_tokenizer_config(model, tokenizer, directory):
    added_tokens = {str(VOCAB_SIZE): {"content": "<think>", "special": False}}
    update_json_file(directory / "tokenizer_config.json", added_tokens_decoder=added_tokens)
    model.resize_token_embeddings(VOCAB_SIZE + 1, mean_resizing=False)
    model.save_pretrained(directory)


@register_case
def save_several_eos_tokens(model, tokenizer, directory):
    model.generation_config.eos_token_id = [2, 70, 300]
    model.save_pretrained(directory)


@register_case
def save_legacy_llama_tokenizer(model, tokenizer, directory):
    build_byte_fallback_tokenizer(legacy=True).save_pretrained(directory)
    model.save_pretrained(directory)


@register_case
def save_llama_tokenizer_with_added_eos(model, tokenizer, directory):
    build_byte_fallback_tokenizer(legacy=False, add_eos_token=True).save_pretrained(directory)
    model.save_pretrained(directory)


@register_case
def save_merged_lora_adapter(model, tokenizer, directory):
    attach_lora_adapter(model).merge_and_unload().save_pretrained(directory)


@register_case
def save_trainer_checkpoint(model, tokenizer, directory):
    """Includes the optimizer, scheduler and RNG states, and a stale PyTorch state dict."""
    output_directory = directory.with_name("trainer_output")
    arguments = transformers.TrainingArguments(
        output_directory, max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    token_ids = tokenizer.encode(TEXT)
    dataset = [{"input_ids": token_ids, "labels": token_ids}]
    tokenizer.pad_token = tokenizer.eos_token
    transformers.Trainer(
        model, arguments, train_dataset=dataset, processing_class=tokenizer
    ).train()
    directory.rename(output_directory / "initial")
    (output_directory / "checkpoint-1").rename(directory)
    torch.save(build_model(seed=1).state_dict(), directory / "pytorch_model.bin")


def save_all_cases(output_directory):
    for name, save_function in SAVE_FUNCTIONS.items():
        tokenizer = build_byte_level_tokenizer()
        tokenizer.save_pretrained(output_directory / name)
        save_function(build_model(), tokenizer, output_directory / name)
    (output_directory / "version").write_text(transformers.__version__)


if __name__ == "__main__":
    save_all_cases(Path(sys.argv[1]))
