"""Compares `LLM.generate` with `caravan bench` on the same prompts and the same server.

Usage: PYTHONPATH=build/python build/fleet-venv/bin/python tests/bench/python_overhead.py
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time

from caravan import LLM, SamplingParams

VOCABULARY = "the a river city old small over under walks builds sees red stone market and then"


def measure_bench_rate(llm: LLM, prompts: list[str], max_tokens: int) -> float:
    """Returns output tokens per second, with every request open at once."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
        file.flush()
        flags = [
            f"--prompts={file.name}",
            f"--max-tokens={max_tokens}",
            f"--clients={len(prompts)}",
        ]
        command = ["caravan", "bench", f"--address={llm.address}", "--runs=1", "--json", *flags]
        report = json.loads(subprocess.check_output([sys.executable, "-m", *command]))
    [run] = report["workloads"][0]["servers"][0]["runs"]
    assert run["valid"], run
    return float(run["output_tokens_per_second"])


def measure_python_rate(llm: LLM, prompts: list[str], max_tokens: int) -> float:
    start_time = time.perf_counter()
    results = llm.generate(prompts, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
    elapsed_seconds = time.perf_counter() - start_time
    return sum(result.outputs[0].length for result in results) / elapsed_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--prompt-words", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=6)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()

    generator = random.Random(0)
    prompts = [
        " ".join(generator.choices(VOCABULARY.split(), k=arguments.prompt_words))
        for _ in range(arguments.prompts)
    ]
    clients = [("caravan bench", measure_bench_rate), ("LLM.generate", measure_python_rate)]
    rates: dict[str, list[float]] = {name: [] for name, _ in clients}
    with LLM(arguments.model) as llm:
        llm.generate(prompts[:128], SamplingParams(max_tokens=arguments.max_tokens))  # Warm-up.
        for _ in range(arguments.runs):
            for name, measure_rate in clients:
                llm.reset_prefix_cache()
                rates[name].append(measure_rate(llm, prompts, arguments.max_tokens))
                print(f"{name}: {rates[name][-1]:.1f} output tokens/s", flush=True)
            clients.reverse()
    bench_rate, python_rate = map(statistics.median, rates.values())
    print(f"Medians: {bench_rate:.1f} and {python_rate:.1f} output tokens/s")
    # The runs of a pair are consecutive, so a drift in the machine's speed affects both.
    ratios = sorted(python / bench for bench, python in zip(*rates.values(), strict=True))
    print(f"Median ratio: {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})")


if __name__ == "__main__":
    main()
