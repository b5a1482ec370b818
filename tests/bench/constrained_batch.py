"""Prints the speed of `caravan batch` with every request constrained, and with none.

Both runs generate the same number of tokens for the same prompts. The times include loading the
model and compiling the grammar. Requires jsonschema. Further flags go to `caravan batch`.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from extraction_task import PERSON_SCHEMA, generate_extraction_prompt
from local_server import REPOSITORY_ROOT

from tests.support.schema_sampling import build_schema_request

# Too many records for max_tokens, so that every output ends for length.
RECORDS_SCHEMA = {"type": "array", "items": PERSON_SCHEMA, "minItems": 20}


def measure_batch_speed(command: list[str], bodies: list[dict[str, Any]]) -> float:
    """Returns output tokens/s."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.jsonl"), Path(directory, "output.jsonl")
        lines = [
            {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body}
            for index, body in enumerate(bodies)
        ]
        input_path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        start_time = time.monotonic()
        result = subprocess.run(
            [*command, "--input", input_path, "--output", output_path],
            capture_output=True,
            text=True,
        )
        elapsed_seconds = time.monotonic() - start_time
        if result.returncode != 0:
            raise SystemExit(result.stderr)
        token_count = sum(
            json.loads(line)["response"]["body"]["usage"]["completion_tokens"]
            for line in output_path.read_text().split("\n")
            if line
        )
    assert token_count == sum(body["max_tokens"] for body in bodies), token_count
    return token_count / elapsed_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=REPOSITORY_ROOT / "build/caravan")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--runs", type=int, default=3)
    arguments, batch_flags = parser.parse_known_args()
    constrained_bodies = [
        build_schema_request(
            generate_extraction_prompt(seed),
            RECORDS_SCHEMA,
            temperature=0,
            max_tokens=arguments.max_tokens,
            ignore_eos=True,
        )
        for seed in range(arguments.requests)
    ]
    unconstrained_bodies = [
        body | {"response_format": {"type": "text"}} for body in constrained_bodies
    ]
    command = [str(arguments.binary), "batch", *batch_flags]
    runs = [
        [
            measure_batch_speed(command, bodies)
            for bodies in (unconstrained_bodies, constrained_bodies)
        ]
        for _ in range(arguments.runs)
    ]
    unconstrained_speed, constrained_speed = map(statistics.median, zip(*runs, strict=True))
    print(
        f"output tokens/s: {unconstrained_speed:.0f} unconstrained, {constrained_speed:.0f} "
        f"constrained; ratio {constrained_speed / unconstrained_speed:.2f}"
    )


if __name__ == "__main__":
    main()
