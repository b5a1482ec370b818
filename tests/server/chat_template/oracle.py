"""Checks Caravan's chat templates against apply_chat_template of transformers 5.

    oracle.py templates DRIVER DIRECTORY [--count N]   each .jinja file, on generated conversations
    oracle.py model DRIVER DIRECTORY [--count N]       a model's own template and tokenizer
    oracle.py expressions DRIVER [--count N]           generated templates
    oracle.py fixtures                                 rewrites tests/data/chat_templates/*.jsonl

DRIVER is the executable of the CMake target chat_template_driver. Texts and token ids must be
equal, or both sides must reject the conversation. Special tokens in a conversation must stay text.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import expressions
from conversations import ConversationGenerator, Json
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast, logging

DATA_DIRECTORY = Path(__file__).parents[2] / "data"
FIXTURE_DIRECTORY = DATA_DIRECTORY / "chat_templates"
BASE_TOKENIZER_DIRECTORY = DATA_DIRECTORY / "tokenizers" / "llama3"
NUM_CASES_PER_FIXTURE_TEMPLATE = 6
SPECIAL_TOKEN_PATTERN = re.compile(r"<[|｜][\w▁]+[|｜]>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>")
ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>"]
NON_SPECIAL_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
EXPRESSION_CASE = {"messages": [{"role": "user", "content": ""}], "kwargs": expressions.VARIABLES}


def load_base_tokenizer() -> PreTrainedTokenizerBase:
    return PreTrainedTokenizerFast(
        tokenizer_file=str(BASE_TOKENIZER_DIRECTORY / "tokenizer.json"),
        bos_token="<|begin_of_text|>",
        eos_token="<|eot_id|>",
    )


def build_tokenizer(source: str) -> PreTrainedTokenizerBase:
    """Returns a small tokenizer that has the special tokens of the template `source`."""
    tokenizer = load_base_tokenizer()
    special_tokens = sorted({*SPECIAL_TOKEN_PATTERN.findall(source), *ROLE_TOKENS})
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    tokenizer.add_tokens(NON_SPECIAL_TOKENS)
    tokenizer.chat_template = source
    return tokenizer


def render_expected(tokenizer: PreTrainedTokenizerBase, case: Json) -> Json:
    arguments = {
        "tools": case.get("tools"),
        "add_generation_prompt": case.get("add_generation_prompt", False),
        "continue_final_message": case.get("continue_final_message", False),
        "chat_template": case.get("source"),
        **case["kwargs"],
    }
    try:
        text = tokenizer.apply_chat_template(case["messages"], tokenize=False, **arguments)
    except Exception as error:  # A template can raise any of Python's exceptions.
        return {"error": repr(error)}
    return {"text": text, "token_ids": tokenizer.encode(text, add_special_tokens=False)}


def run_driver(driver: Path, model_directory: Path, cases: list[Json]) -> list[Json]:
    lines = "".join(json.dumps(case) + "\n" for case in cases).encode()
    output = subprocess.check_output([driver, model_directory], input=lines)
    return [json.loads(line) for line in output.splitlines()]


def compare_cases(
    driver: Path, directory: Path, tokenizer: PreTrainedTokenizerBase, cases: list[Json]
) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case, actual in zip(cases, run_driver(driver, directory, cases), strict=True):
        expected = render_expected(tokenizer, case)
        if actual == expected:
            counts["equal"] += 1
        elif "error" in actual and "error" in expected:
            counts["rejected by both"] += 1
        else:
            counts["different"] += 1
            if "source" in case or counts["different"] == 1:
                print(f"  case: {case.get('source', case)!r}")
                for name, result in ("expected", expected), ("actual", actual):
                    print(f"  {name}: {result.get('text', result)!r}")
    return counts


def generate_cases(count: int, injected_text: str = "") -> list[Json]:
    generator = ConversationGenerator(0, lambda text: injected_text + text + injected_text)
    return [generator.generate_case(has_tools=index % 2 == 1) for index in range(count)]


def count_forgeries(
    driver: Path, directory: Path, tokenizer: PreTrainedTokenizerBase, count: int
) -> int:
    """Counts the conversations whose special token ids change when special tokens are injected."""
    tokens = {
        token_id: token.content
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special
    }

    def list_special_ids(injected_text: str) -> list[list[int]]:
        results = run_driver(driver, directory, generate_cases(count, injected_text))
        return [[i for i in result.get("token_ids", []) if i in tokens] for result in results]

    pairs = zip(list_special_ids("".join(tokens.values())), list_special_ids("x"), strict=True)
    # A template may remove a special token from a message, and continuation then fails.
    return sum(bool(actual) and actual != expected for actual, expected in pairs)


def compare_model(name: str, driver: Path, directory: Path, count: int) -> Counter[str]:
    tokenizer = AutoTokenizer.from_pretrained(directory)
    counts = compare_cases(driver, directory, tokenizer, generate_cases(count))
    counts += Counter(forged=count_forgeries(driver, directory, tokenizer, count // 5))
    print(f"{name}: {dict(counts)}", flush=True)
    return counts


def compare_templates(driver: Path, template_directory: Path, count: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    for path in sorted(template_directory.glob("*.jinja")):
        with tempfile.TemporaryDirectory() as directory:
            build_tokenizer(path.read_text()).save_pretrained(directory)
            counts += compare_model(path.stem, driver, Path(directory), count)
        counts["templates"] += 1
    return counts


def compare_expressions(driver: Path, count: int) -> Counter[str]:
    random = Random(0)
    cases = [
        {"source": expressions.generate_source(random), **EXPRESSION_CASE} for _ in range(count)
    ]
    return compare_cases(driver, BASE_TOKENIZER_DIRECTORY, load_base_tokenizer(), cases)


def write_json_lines(path: Path, values: list[Json]) -> None:
    path.write_text("".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values))


def write_fixtures() -> None:
    """To add a language case, append a line that has only "source". A null text means an error."""
    tokenizer = load_base_tokenizer()
    path = FIXTURE_DIRECTORY / "language_cases.jsonl"
    sources = [json.loads(line)["source"] for line in path.read_bytes().splitlines()]
    results = [
        render_expected(tokenizer, {"source": source, **EXPRESSION_CASE}) for source in sources
    ]
    pairs = zip(sources, results, strict=True)
    write_json_lines(
        path, [{"source": source, "text": result.get("text")} for source, result in pairs]
    )
    write_json_lines(FIXTURE_DIRECTORY / "language_variables.json", [expressions.VARIABLES])

    cases = []
    for seed, path in enumerate(sorted(FIXTURE_DIRECTORY.glob("*.jinja"))):
        tokenizer.chat_template = path.read_text()
        generator = ConversationGenerator(seed)
        for index in range(NUM_CASES_PER_FIXTURE_TEMPLATE):
            case = generator.generate_case(has_tools=index % 2 == 1)
            cases.append({"template": path.name, **case, **render_expected(tokenizer, case)})
    write_json_lines(FIXTURE_DIRECTORY / "conversations.jsonl", cases)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("command", choices=["templates", "model", "expressions", "fixtures"])
    parser.add_argument("driver", type=Path, nargs="?")
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    driver, directory, count = arguments.driver, arguments.directory, arguments.count
    if arguments.command == "fixtures":
        write_fixtures()
        return 0
    if driver is None or (directory is None and arguments.command != "expressions"):
        parser.error(f"{arguments.command} has too few arguments")
    if arguments.command == "templates":
        counts = compare_templates(driver, directory, count)
    elif arguments.command == "model":
        counts = compare_model(directory.name, driver, directory, count)
    else:
        counts = compare_expressions(driver, count)
    print(f"total: {dict(counts)}")
    return 1 if counts["different"] or counts["forged"] or not counts["equal"] else 0


if __name__ == "__main__":
    sys.exit(main())
