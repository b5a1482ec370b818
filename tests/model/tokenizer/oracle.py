"""Checks Caravan's tokenizer against AutoTokenizer of transformers 5.

    oracle.py compare DRIVER [--strings N] [--model DIRECTORY]...   generated strings
    oracle.py directories DRIVER [--count N]                        generated configuration files
    oracle.py sweep DRIVER                                          every code point
    oracle.py fixtures                                              rewrites tests/data/tokenizers

DRIVER is the executable of the CMake target tokenizer_driver. Without --model, `compare` uses
SmolLM2's tokenizer from the hub and every directory in directories.py. Requires tokenizers 0.23,
since 1.0 cannot train.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

import layouts
import texts
from directories import (
    INFILLING_TOKENS,
    NEW_TOKENS,
    Directory,
    DirectoryGenerator,
    build_directories,
)
from huggingface_hub import hf_hub_download
from layouts import Json, dump_compact_json
from transformers import AutoTokenizer, logging

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURE_DIRECTORY = Path(__file__).parents[2] / "data" / "tokenizers"
FIXTURE_VOCAB_SIZE = 800
NUM_CASES_PER_DIRECTORY = 16
NUM_RANDOM_FIXTURE_DIRECTORIES = 40
FILL_MARKER = INFILLING_TOKENS[-1]


class Oracle:
    """Computes the expected outputs for a model directory with transformers."""

    def __init__(self, model_directory: Path) -> None:
        self.model_directory = model_directory
        self.tokenizer = AutoTokenizer.from_pretrained(model_directory)
        self.normalizer = self.tokenizer.backend_tokenizer.normalizer
        added_ids = self.tokenizer.added_tokens_decoder.keys()
        self.vocab_size = max([*self.tokenizer.get_vocab().values(), *added_ids]) + 1

    def get_properties(self) -> Json:
        """The Python counterpart of GetOracleProperties in oracle_case.h."""
        return {"eos_token_id": self.tokenizer.eos_token_id, "vocab_size": self.vocab_size}

    def run_case(self, case: Json) -> Json:
        """The Python counterpart of RunOracleCase in oracle_case.h."""
        add_special_tokens = case["add_special_tokens"]
        token_ids = self.tokenizer.encode(case["text"], add_special_tokens=add_special_tokens)
        if FILL_MARKER in case["text"]:
            # CodeLlamaTokenizer does not restore its normalizer after infilling.
            self.tokenizer.backend_tokenizer.normalizer = self.normalizer
        decoded_texts = [
            self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
            for ids in (token_ids, case["ids"])
            for skip_special_tokens in (False, True)
        ]
        return {"tokens": token_ids, "texts": decoded_texts}

    def generate_cases(self, seed: str, case_count: int, max_fragments: int) -> list[Json]:
        """The first case has every added token, including tokens the tokenizer may drop."""
        rng = Random(seed)
        added_tokens = self.tokenizer.added_tokens_decoder
        tokenizer_json = json.loads((self.model_directory / "tokenizer.json").read_bytes())
        contents = [token.content for token in added_tokens.values()]
        contents += [token["content"] for token in tokenizer_json["added_tokens"]]
        contents = list(dict.fromkeys(contents + NEW_TOKENS))
        input_texts = ["".join(f"a{content}b {content} " for content in contents)]
        input_texts[0] = input_texts[0].replace(FILL_MARKER, "", 1)
        while len(input_texts) < case_count:
            text = texts.generate_text(rng, contents, max_fragments)
            if text.count(FILL_MARKER) <= 1:
                input_texts.append(text)
        # range(300) covers the single-byte tokens. The 3 ids from vocab_size on have no token.
        id_ranges = [range(300), range(self.vocab_size + 3)] * 2 + [list(added_tokens) or [0]]
        return [
            {
                "text": text,
                "add_special_tokens": rng.random() < 0.5,
                "ids": [
                    rng.choice(rng.choice(id_ranges)) for _ in range(rng.randint(0, max_fragments))
                ],
            }
            for text in input_texts
        ]

    def find_mismatches(self, driver: Path, cases: list[Json]) -> list[int]:
        """Returns the indices of the cases for which the two tokenizers' outputs differ."""
        input_lines = "".join(dump_compact_json(case) + "\n" for case in cases).encode()
        output = subprocess.check_output([driver, self.model_directory], input=input_lines)
        properties, *output_lines = output.splitlines()
        if json.loads(properties) != self.get_properties():
            print(f"  expected {self.get_properties()}, not {properties.decode()}")
            return list(range(len(cases)))
        return [
            index
            for index, (case, line) in enumerate(zip(cases, output_lines, strict=True))
            if json.loads(line) != self.run_case(case)
        ]


def train_base_tokenizers(vocab_size: int) -> dict[str, Json]:
    return {"llama2": layouts.train_llama2(vocab_size), "llama3": layouts.train_llama3(vocab_size)}


def load_oracles(
    directories: dict[str, Directory], base_configs: dict[str, Json]
) -> Iterator[tuple[str, Oracle]]:
    """Writes each directory to a temporary path, which exists until the next iteration."""
    for name, directory in directories.items():
        with tempfile.TemporaryDirectory() as temp_directory:
            directory.write_files(base_configs, Path(temp_directory))
            yield name, Oracle(Path(temp_directory))


def generate_directories(
    directory_count: int, base_configs: dict[str, Json]
) -> dict[str, Directory]:
    return {
        f"random_{seed}": DirectoryGenerator(seed, base_configs).generate_directory()
        for seed in range(directory_count)
    }


def load_default_oracles() -> Iterator[tuple[str, Oracle]]:
    file_names = ("config.json", "tokenizer.json", "tokenizer_config.json")
    paths = [Path(hf_hub_download(DEFAULT_MODEL, name)) for name in file_names]
    yield DEFAULT_MODEL, Oracle(paths[0].parent)
    base_configs = train_base_tokenizers(8000)
    yield from load_oracles(build_directories(base_configs), base_configs)


def compare_strings(driver: Path, oracles: Iterator[tuple[str, Oracle]], case_count: int) -> bool:
    """Returns whether every case matches."""
    all_match = True
    for name, oracle in oracles:
        cases = oracle.generate_cases(name, case_count, max_fragments=16)
        mismatches = oracle.find_mismatches(driver, cases)
        print(f"{name}: {len(mismatches)} of {case_count} differ", flush=True)
        for index in mismatches[:3]:
            print(f"  {cases[index]!a}")
        all_match &= not mismatches
    return all_match


def find_mismatched_code_points(driver: Path, oracle: Oracle, template: str) -> list[int]:
    """Substitutes each code point for "?" in `template`: first in groups of 64, then singly."""

    def filter_mismatches(groups: list[list[int]]) -> list[int]:
        inputs = [
            "".join(template.replace("?", chr(code_point)) for code_point in group)
            for group in groups
        ]
        cases = [{"text": text, "add_special_tokens": False, "ids": []} for text in inputs]
        mismatches = oracle.find_mismatches(driver, cases)
        return [code_point for index in mismatches for code_point in groups[index]]

    code_points = [*range(0xD800), *range(0xE000, 0x110000)]
    offsets = range(0, len(code_points), 64)
    candidates = filter_mismatches([code_points[offset : offset + 64] for offset in offsets])
    return filter_mismatches([[code_point] for code_point in candidates])


def sweep_code_points(driver: Path) -> bool:
    """Returns whether every code point matches."""
    templates = {
        "llama3": "a?1?!?\t\t?'?a",
        "smollm2": "a?1?!?\t\t?'?a",
        "byte_level_flags": "[R]? dune? ",
        "cased_pattern": "a?A?a!?",
        "symbol_pattern": "!?+?",
        "punctuation": "!?1",
    }
    base_configs = train_base_tokenizers(FIXTURE_VOCAB_SIZE)
    all_directories = build_directories(base_configs)
    directories = {name: all_directories[name] for name in templates}
    for directory in directories.values():
        config = layouts.apply_changes(base_configs[directory.base_name], directory.changes)
        # Prefixing each pre-token with "~" makes every split point visible in the token ids.
        steps = [config["pre_tokenizer"], layouts.build_metaspace("always", False, "~")]
        directory.changes["/pre_tokenizer"] = layouts.build_pre_tokenizer_sequence(*steps)
    all_match = True
    for name, oracle in load_oracles(directories, base_configs):
        mismatches = find_mismatched_code_points(driver, oracle, templates[name])
        examples = [f"U+{code_point:04X}" for code_point in mismatches[:20]]
        print(f"{name}: {len(mismatches)} code points differ", *examples, flush=True)
        all_match &= not mismatches
    return all_match


def write_json_lines(file_name: str, records: list[Json]) -> None:
    contents = "".join(dump_compact_json(record) + "\n" for record in records)
    (FIXTURE_DIRECTORY / file_name).write_text(contents, encoding="utf-8")


def write_fixtures() -> None:
    base_configs = train_base_tokenizers(FIXTURE_VOCAB_SIZE)
    for name, config in base_configs.items():
        write_json_lines(f"{name}/tokenizer.json", [config])
    random_directories = generate_directories(NUM_RANDOM_FIXTURE_DIRECTORIES, base_configs)
    directories = build_directories(base_configs) | random_directories
    records = []
    for name, oracle in load_oracles(directories, base_configs):
        directory = directories[name]
        records.append(
            {
                "directory": name,
                "base": directory.base_name,
                "changes": directory.changes,
                "files": directory.dump_files(),
                "num_filler_tokens": directory.num_filler_tokens,
                "properties": oracle.get_properties(),
            }
        )
        case_count = 1 if name in random_directories else NUM_CASES_PER_DIRECTORY
        for case in oracle.generate_cases(name, case_count, max_fragments=10):
            records.append({"input": case, "expected": oracle.run_case(case)})
    write_json_lines("cases.jsonl", records)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    compare_parser = commands.add_parser("compare")
    compare_parser.add_argument("driver", type=Path)
    compare_parser.add_argument("--strings", type=int, default=100_000)
    compare_parser.add_argument("--model", type=Path, action="append", default=[])
    directories_parser = commands.add_parser("directories")
    directories_parser.add_argument("driver", type=Path)
    directories_parser.add_argument("--count", type=int, default=2000)
    commands.add_parser("sweep").add_argument("driver", type=Path)
    commands.add_parser("fixtures")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    all_match = True
    if arguments.command == "compare":
        oracles = ((str(path), Oracle(path)) for path in arguments.model)
        all_match = compare_strings(
            arguments.driver,
            oracles if arguments.model else load_default_oracles(),
            arguments.strings,
        )
    elif arguments.command == "directories":
        base_configs = train_base_tokenizers(FIXTURE_VOCAB_SIZE)
        directories = generate_directories(arguments.count, base_configs)
        all_match = compare_strings(
            arguments.driver, load_oracles(directories, base_configs), NUM_CASES_PER_DIRECTORY
        )
    elif arguments.command == "sweep":
        all_match = sweep_code_points(arguments.driver)
    else:
        write_fixtures()
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
