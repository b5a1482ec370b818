"""Defines model directories whose configuration files change the meaning of tokenizer.json."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import layouts
from layouts import FLAG_NAMES, Json

# Tokens that no base tokenizer declares. Only "the" is in a vocabulary.
NEW_TOKENS = ["<think>", "</think>", "<|im_end|>", "<|endoftext|>", "[PAD]", "two words", "the"]
INFILLING_TOKENS = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>", "<FILL_ME>"]
CLASS_NAMES = {
    "llama2": ["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer"],
    "llama3": ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", "Qwen2TokenizerFast"],
}
GENERIC_CLASS_NAMES = [
    *("PreTrainedTokenizerFast", "PreTrainedTokenizer", "TokenizersBackend"),
    *("BloomTokenizerFast", "LLaMATokenizer"),
]


@dataclass
class Directory:
    """A base tokenizer.json with `changes` applied, and the other JSON files of its directory."""

    base_name: str
    changes: Json = field(default_factory=dict)
    files: dict[str, Json] = field(default_factory=dict)
    num_filler_tokens: int = 0  # Enlarges the vocabulary with tokens that no text produces.

    def dump_files(self) -> dict[str, str]:
        """Returns the text of each file other than tokenizer.json, with its key order intact."""
        files = {"config.json": {"model_type": "llama"}} | self.files
        return {name: layouts.dump_compact_json(value) for name, value in files.items()}

    def write_files(self, base_configs: dict[str, Json], output_directory: Path) -> None:
        config = layouts.apply_changes(base_configs[self.base_name], self.changes)
        vocab = config["model"]["vocab"]
        for index in range(self.num_filler_tokens):
            vocab[f"<filler_{index}>"] = len(vocab)
        files = self.dump_files() | {"tokenizer.json": json.dumps(config)}
        for name, text in files.items():
            (output_directory / name).write_text(text, encoding="utf-8")


def build_token(content: str, flags: str = "") -> Json:
    return {"content": content} | {name: name in flags.split() for name in FLAG_NAMES}


def build_added_tokens_decoder(base_config: Json, new_tokens: list[Json]) -> Json:
    """Lists the added tokens of `base_config`, and then `new_tokens` with the next ids."""
    decoder = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in base_config["added_tokens"]
    }
    next_id = max(len(base_config["model"]["vocab"]), *(int(key) + 1 for key in decoder))
    return decoder | {str(next_id + index): token for index, token in enumerate(new_tokens)}


def build_directory(base_name: str, model_type: str, **tokenizer_config: Any) -> Directory:
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": tokenizer_config}
    return Directory(base_name, files=files)


def build_class_directories(llama3: Json) -> dict[str, Directory]:
    """Covers the selection of the tokenizer class, and each class's options."""
    llama = {"base_name": "llama2", "tokenizer_class": "LlamaTokenizer"}
    gpt2 = {"base_name": "llama3", "tokenizer_class": "GPT2Tokenizer"}
    directories = {
        "llama_class": build_directory(model_type="llama", legacy=False, **llama),
        "llama_class_legacy": build_directory(model_type="llama", legacy=True, **llama),
        "llama_class_no_prefix": build_directory(
            model_type="llama", add_prefix_space=False, **llama
        ),
        "llama_class_trust_remote_code": build_directory(
            model_type="llama", trust_remote_code=True, **llama
        ),
        "mistral_overrides_class": build_directory(model_type="mistral", **llama),
        "phi3_overrides_class": build_directory(model_type="phi3", **llama),
        "auto_map_keeps_class": build_directory(
            model_type="mistral", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]}, **llama
        ),
        "code_llama_class": build_directory(
            "llama2", "llama", tokenizer_class="CodeLlamaTokenizer"
        ),
        "gpt2_class": build_directory(model_type="smollm3", add_prefix_space=True, **gpt2),
        "granite_overrides_class": build_directory(model_type="granite", **gpt2),
        "qwen2_overrides_class": build_directory(model_type="qwen2", **gpt2),
        "qwen3_keeps_class": build_directory(model_type="qwen3", **gpt2),
        "qwen3_default_class": Directory("llama3", files={"config.json": {"model_type": "qwen3"}}),
        "class_in_model_config": Directory(
            "llama3",
            files={"config.json": {"model_type": "llama", "tokenizer_class": "GPTNeoXTokenizer"}},
        ),
        "class_drops_unlisted_tokens": build_directory(
            model_type="llama",
            added_tokens_decoder=dict(list(build_added_tokens_decoder(llama3, []).items())[:2]),
            **gpt2,
        ),
    }
    for version in ("4.50.0", "5.0.0"):
        directory = build_directory("llama3", "mistral", fix_mistral_regex=True)
        directory.files["config.json"]["transformers_version"] = version
        directory.changes = {"/added_tokens": [], "/post_processor": None}
        directory.num_filler_tokens = 100_000
        directories[f"fix_mistral_regex_{version}"] = directory
    return directories


def build_token_directories(llama2: Json, llama3: Json) -> dict[str, Directory]:
    """Covers each source of added and special tokens."""
    thinking_tokens = [build_token("<think>"), build_token("</think>")]
    return {
        "added_tokens_decoder": build_directory(
            "llama3",
            "qwen3",
            added_tokens_decoder=build_added_tokens_decoder(llama3, thinking_tokens),
            eos_token="<|eot_id|>",
        ),
        "redeclared_flags": build_directory(
            "llama2",
            "phi3",
            added_tokens_decoder=build_added_tokens_decoder(llama2, [])
            | {"2": build_token("</s>", "rstrip")},
        ),
        "new_special_tokens": build_directory(
            "llama3",
            "llama",
            pad_token="[PAD]",
            eos_token=build_token("<|im_end|>", "lstrip") | {"__type": "AddedToken"},
            think_token="<think>",
            end_think_token="</think>",
            additional_special_tokens=["two words", "the"],
        ),
        "extra_overrides_additional": build_directory(
            "llama3",
            "llama",
            additional_special_tokens=["two words"],
            extra_special_tokens={"start": "<think>", "end": "</think>"},
        ),
        "legacy_files": Directory(
            "llama2",
            files={
                "tokenizer_config.json": {"eos_token": "</s>"},
                "special_tokens_map.json": {
                    "eos_token": "<|im_end|>",
                    "additional_special_tokens": ["[PAD]"],
                },
                "added_tokens.json": {"<think>": 801, "<|im_end|>": 800},
            },
        ),
        "padding_token": Directory("llama3", changes={"/padding": build_padding("[PAD]")}),
        "split_special_tokens": build_directory("llama3", "llama", split_special_tokens=True),
        "ignored_options": build_directory(
            "llama3",
            "llama",
            add_bos_token=False,
            add_eos_token=True,
            add_prefix_space=True,
            clean_up_tokenization_spaces=True,
            model_max_length=4,
            eos_token="<|eot_id|>",
        ),
    }


def build_padding(pad_token: str) -> Json:
    return {
        "strategy": "BatchLongest",
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": pad_token,
    }


def build_directories(base_configs: dict[str, Json]) -> dict[str, Directory]:
    """Returns a directory for each layout of layouts.py, and for each configuration above."""
    directories = {
        name: Directory(base_name, changes)
        for name, (base_name, changes) in layouts.build_layouts(**base_configs).items()
    }
    directories |= build_class_directories(base_configs["llama3"])
    return directories | build_token_directories(**base_configs)


class DirectoryGenerator:
    """Generates a seeded random combination of the files and keys that transformers reads."""

    def __init__(self, seed: int, base_configs: dict[str, Json]) -> None:
        self.rng = Random(seed)
        self.base_name = self.rng.choice(sorted(base_configs))
        self.base_config = base_configs[self.base_name]
        self.contents = NEW_TOKENS + [
            token["content"] for token in self.base_config["added_tokens"]
        ]

    def sample_members(self, members: Json, probability: float = 0.3) -> Json:
        """Returns a random subset of `members`, in random order."""
        keys = self.rng.sample(sorted(members), len(members))
        return {key: members[key] for key in keys if self.rng.random() < probability}

    def sample_contents(self) -> list[str]:
        return self.rng.sample(self.contents, self.rng.randint(0, 3))

    def generate_token(self, content: str) -> Json:
        flags = {name: self.rng.random() < 0.4 for name in FLAG_NAMES}
        return {"content": content} | self.sample_members(flags, 0.8)

    def generate_special_tokens(self, object_members: Json) -> Json:
        """Returns the keys that tokenizer_config.json and special_tokens_map.json share."""
        members: Json = {}
        for role in ("bos", "eos", "unk", "pad", "mask", "image", "audio"):
            content = self.rng.choice(self.contents)
            if role == "bos":
                content = content.replace(
                    " ", "_"
                )  # A template cannot contain a token with a space.
            token_object = self.generate_token(content) | object_members
            members[f"{role}_token"] = self.rng.choice([content, content, token_object, None])
        members["additional_special_tokens"] = self.sample_contents()
        named_tokens = dict(zip(("video", "tool", "user"), self.sample_contents(), strict=False))
        members["extra_special_tokens"] = self.rng.choice([self.sample_contents(), named_tokens])
        return members

    def generate_tokenizer_config(self) -> Json:
        options = ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token")
        options += ("split_special_tokens", "clean_up_tokenization_spaces", "trust_remote_code")
        members = {name: self.rng.random() < 0.5 for name in options}
        config = self.sample_members(
            members | self.generate_special_tokens({"__type": "AddedToken"})
        )
        class_names = CLASS_NAMES[self.base_name] * 3 + GENERIC_CLASS_NAMES
        new_tokens = [self.generate_token(content) for content in self.sample_contents()]
        return config | self.sample_members(
            {
                "tokenizer_class": self.rng.choice(class_names),
                "added_tokens_decoder": build_added_tokens_decoder(self.base_config, new_tokens),
            },
            0.6,
        )

    def generate_directory(self) -> Directory:
        model_types = ["llama", "llama", "llama", "smollm3", "mistral", "phi3", "granite"]
        if self.base_name == "llama3":
            model_types += ["qwen2", "qwen3", "qwen3"]
        num_base_tokens = len(self.base_config["model"]["vocab"]) + 3
        legacy_files = {
            "special_tokens_map.json": self.sample_members(self.generate_special_tokens({})),
            "added_tokens.json": {
                content: num_base_tokens + index
                for index, content in enumerate(self.sample_contents())
            },
        }
        files = self.sample_members(legacy_files, 0.5) | {
            "config.json": {"model_type": self.rng.choice(model_types)},
            "tokenizer_config.json": self.generate_tokenizer_config(),
        }
        changes = {"/post_processor": None, "/padding": build_padding("[PAD]")}
        return Directory(self.base_name, self.sample_members(changes, 0.2), files)
