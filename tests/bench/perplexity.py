"""Prints a model's perplexity on text files, and how each set of `caravan serve` flags changes it.

Further flags, written as --flag=value, go to every server.
"""

import argparse
import math
import shlex
import statistics
from pathlib import Path
from typing import Any

from serving import connect_to_new_server, protos

DEFAULT_COMPARISONS = ("--kv-cache-dtype=int8", "--weight-dtype=int8", "--weight-dtype=int4")


def split_into_chunks(stub: Any, text: str, arguments: argparse.Namespace) -> list[list[int]]:
    token_ids = stub.Tokenize(protos.TokenizeRequest(text=text)).token_ids
    chunks = [
        token_ids[offset : offset + arguments.context]
        for offset in range(0, len(token_ids), arguments.context)
    ]
    if arguments.llama_perplexity:
        plain_request = protos.TokenizeRequest(text=text, add_special_tokens=False)
        has_bos_token = stub.Tokenize(plain_request).token_ids[:1] != token_ids[:1]
        chunks = [
            [token_ids[0] if has_bos_token else chunk[0], *chunk[1:]]
            for chunk in chunks
            if len(chunk) == arguments.context
        ]
    return chunks[: arguments.chunks]


def measure_logprobs(text: str, flags: list[str], arguments: argparse.Namespace) -> list[float]:
    num_unscored_entries = arguments.context // 2 if arguments.llama_perplexity else 0
    logprobs: list[float] = []
    with connect_to_new_server(*flags) as stub:
        for chunk in split_into_chunks(stub, text, arguments):
            request = protos.GenerateRequest(
                prompt_token_ids=chunk, max_tokens=1, prompt_logprobs=0
            )
            entries = stub.Generate(request).prompt_logprobs
            logprobs += (entry.logprob for entry in entries[num_unscored_entries:])
    if len(logprobs) < 2:
        raise SystemExit(f"the text is too short: {len(logprobs)} tokens were scored")
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", help="a directory or a Hugging Face repository id")
    parser.add_argument(
        "--compare",
        action="append",
        metavar="FLAGS",
        help="as in --compare=--weight-dtype=int4; repeat it for each server to compare",
    )
    parser.add_argument("--context", type=int, default=2048, help="tokens per chunk")
    parser.add_argument("--chunks", type=int, help="score only this many chunks")
    parser.add_argument(
        "--llama-perplexity",
        action="store_true",
        help="score the tokens that llama.cpp's tool does: the second half of each full chunk",
    )
    arguments, serve_flags = parser.parse_known_args()
    if arguments.model:
        serve_flags += ["--model", arguments.model]
    text = "".join(path.read_text() for path in arguments.files)
    baseline_logprobs = measure_logprobs(text, serve_flags, arguments)
    baseline_perplexity = math.exp(-statistics.fmean(baseline_logprobs))
    print(f"baseline: {baseline_perplexity:.4f} over {len(baseline_logprobs)} tokens", flush=True)
    for flags in arguments.compare or DEFAULT_COMPARISONS:
        logprobs = measure_logprobs(text, serve_flags + shlex.split(flags), arguments)
        perplexity = math.exp(-statistics.fmean(logprobs))
        ratio = perplexity / baseline_perplexity
        differences = [new - old for new, old in zip(logprobs, baseline_logprobs, strict=True)]
        standard_error = ratio * statistics.stdev(differences) / math.sqrt(len(differences))
        print(
            f"{flags}: {perplexity:.4f} ({ratio - 1:+.2%}, standard error {standard_error:.2%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
