"""Trains tokenizers with the Llama 2 and Llama 3 pipelines, and defines variants of them."""

import copy
import json
from random import Random
from typing import Any

import texts
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

Json = dict[str, Any]

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Separates words at a change of case, as the tokenizers of Phi-4-mini and Mistral NeMo do.
CASED_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLIT_BEHAVIORS = ("Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous")
FLAG_NAMES = ("single_word", "lstrip", "rstrip", "normalized", "special")


def dump_compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def convert_to_json(tokenizer: Tokenizer) -> Json:
    return json.loads(tokenizer.to_str())


def train_bpe(
    tokenizer: Tokenizer, vocab_size: int, alphabet: list[str], special_tokens: list[str]
) -> Json:
    rng = Random(0)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        special_tokens=special_tokens,
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        (texts.generate_text(rng, [], 12) for _ in range(20_000)), trainer
    )
    return convert_to_json(tokenizer)


def build_bos_processor(tokenizer: Tokenizer, token: str) -> Any:
    return processors.TemplateProcessing(
        single=f"{token} $A",
        pair=f"{token} $A {token}:1 $B:1",
        special_tokens=[(token, tokenizer.token_to_id(token))],
    )


def train_llama3(vocab_size: int) -> Json:
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    config = train_bpe(tokenizer, vocab_size, pre_tokenizers.ByteLevel.alphabet(), [])
    # Leaves two tokens unreachable by merges, so that only ignore_merges can produce them.
    config["model"]["merges"] = [
        merge for merge in config["model"]["merges"] if "".join(merge) not in ("Ġcamel", "Ġwater")
    ]
    tokenizer = Tokenizer.from_str(json.dumps(config))
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"])
    tokenizer.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=False),
            build_bos_processor(tokenizer, "<|begin_of_text|>"),
        ]
    )
    return convert_to_json(tokenizer)


def train_llama2(vocab_size: int) -> Json:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    special_tokens = ["<unk>", "<s>", "</s>"]
    alphabet = sorted({*map(chr, range(0x21, 0x7F)), *"".join(texts.WORDS), "▁"})
    config = train_bpe(
        tokenizer, vocab_size, alphabet, special_tokens + [f"<0x{b:02X}>" for b in range(256)]
    )
    config["added_tokens"] = config["added_tokens"][: len(special_tokens)]
    tokenizer = Tokenizer.from_str(json.dumps(config))
    tokenizer.post_processor = build_bos_processor(tokenizer, "<s>")
    config = convert_to_json(tokenizer)
    config["model"]["merges"] = [" ".join(merge) for merge in config["model"]["merges"]]
    return config


def build_flagged_tokens(config: Json) -> list[Json]:
    """Returns the added tokens of `config`, followed by new tokens that cover every flag."""
    flags_by_content = {
        "[L]": "lstrip special",
        "[R]": "rstrip special",
        "[LR]": "lstrip rstrip normalized",
        "[L][R]": "",
        "dune": "single_word",
        "dunes": "single_word normalized lstrip",
        "two words": "normalized",
        "[N]": "normalized special",
        "é☃": "",
        "\t\t": "",
        "the": "single_word rstrip",
    }
    tokens: list[Json] = list(config["added_tokens"])
    vocab = config["model"]["vocab"]
    for content, flags in flags_by_content.items():
        next_id = max(len(vocab), *(token["id"] + 1 for token in tokens))
        token = {"id": vocab.get(content, next_id), "content": content}
        tokens.append(token | {name: name in flags.split() for name in FLAG_NAMES})
    return tokens


def build_metaspace(scheme: str, split: bool, replacement: str = "▁") -> Json:
    return {
        "type": "Metaspace",
        "replacement": replacement,
        "prepend_scheme": scheme,
        "split": split,
    }


def build_digits_byte_level(individual_digits: bool, add_prefix_space: bool) -> Json:
    digits = {"type": "Digits", "individual_digits": individual_digits}
    byte_level = {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True}
    return build_pre_tokenizer_sequence(digits, byte_level)


def build_pre_tokenizer_sequence(*steps: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": list(steps)}


def build_split(pattern: Json, behavior: str, invert: bool) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def build_split_layouts() -> dict[str, tuple[str, Json]]:
    """Replaces the first pre-tokenizer of the Llama 3 pipeline."""
    steps = {
        "phi4": build_split({"Regex": LLAMA3_PATTERN}, "Removed", True),
        "cased_pattern": build_split({"Regex": CASED_PATTERN}, "Removed", True),
        "symbol_pattern": build_split({"Regex": r"\p{P}+|\p{S}+"}, "Isolated", False),
        "literal_pattern": build_split({"String": "."}, "MergedWithPrevious", False),
        "punctuation": {"type": "Punctuation", "behavior": "Contiguous"},
    }
    for behavior in SPLIT_BEHAVIORS:
        for invert in (False, True):
            # The pattern has adjacent matches, gaps, and empty matches.
            split = build_split({"Regex": r"[aeh]|\s|(?=\d)|$"}, behavior, invert)
            steps[f"split_{behavior}{'_inverted' if invert else ''}"] = split
    # add_prefix_space makes every split point visible in the token ids.
    prefix_change = {"/pre_tokenizer/pretokenizers/1/add_prefix_space": True}
    return {
        name: ("llama3", {"/pre_tokenizer/pretokenizers/0": step} | prefix_change)
        for name, step in steps.items()
    }


def build_layouts(llama2: Json, llama3: Json) -> dict[str, tuple[str, Json]]:
    """Maps each layout name to its base tokenizer and the argument of `apply_changes`."""
    suffix_template = [
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
    ]
    layouts: dict[str, tuple[str, Json]] = {
        "llama3": ("llama3", {}),
        "smollm2": (
            "llama3",
            {
                "/pre_tokenizer": build_digits_byte_level(True, False),
                "/post_processor": None,
                "/model/ignore_merges": False,
            },
        ),
        "byte_level_flags": (
            "llama3",
            {
                "/pre_tokenizer": build_digits_byte_level(False, True),
                "/added_tokens": build_flagged_tokens(llama3),
            },
        ),
        "qwen": (
            "llama3",
            {
                "/normalizer": {"type": "NFC"},
                "/pre_tokenizer/pretokenizers/0/pattern/Regex": LLAMA3_PATTERN.replace("{1,3}", ""),
                "/post_processor": {
                    "type": "ByteLevel",
                    "add_prefix_space": False,
                    "trim_offsets": False,
                    "use_regex": False,
                },
                "/model/ignore_merges": False,
                "/model/continuing_subword_prefix": "",
                "/model/end_of_word_suffix": "",
            },
        ),
        "sparse_pattern": ("llama3", {"/pre_tokenizer/pretokenizers/0/pattern/Regex": r"\d*|e"}),
        "llama2": ("llama2", {}),
        "llama2_flags": (
            "llama2",
            {
                "/added_tokens": build_flagged_tokens(llama2),
                "/post_processor/single": suffix_template,
            },
        ),
        "missing_byte_token": ("llama2", {"/model/vocab/<0xF0>": None}),
        "unfused_unknown": ("llama2", {"/model/byte_fallback": False, "/model/fuse_unk": False}),
        "no_unknown": ("llama2", {"/model/byte_fallback": False, "/model/unk_token": None}),
    }
    for scheme in ("first", "always", "never"):
        unsplit_changes = {"/normalizer": None, "/pre_tokenizer": build_metaspace(scheme, False)}
        split_changes = {
            "/normalizer": None,
            "/pre_tokenizer": build_metaspace(scheme, True),
            "/decoder": build_metaspace(scheme, True),
            "/added_tokens": build_flagged_tokens(llama2),
        }
        layouts[f"metaspace_{scheme}"] = ("llama2", unsplit_changes)
        layouts[f"metaspace_{scheme}_split"] = ("llama2", split_changes)
    return layouts | build_split_layouts()


def apply_changes(config: Json, changes: Json) -> Json:
    """Sets the value at each JSON pointer; None removes the member."""
    config = copy.deepcopy(config)
    for pointer, value in changes.items():
        *path, key = pointer.split("/")[1:]
        parent: Any = config
        for segment in path:
            parent = parent[int(segment) if isinstance(parent, list) else segment]
        if value is None:
            del parent[key]
        else:
            parent[int(key) if isinstance(parent, list) else key] = value
    return config
