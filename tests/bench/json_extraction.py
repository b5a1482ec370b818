"""Prints the speed of JSON extraction with `response_format` on an OpenAI-compatible server.

Without --url it starts Caravan, to which further flags go. Requires jsonschema.
"""

import argparse
import contextlib
import time
from pathlib import Path

from extraction_task import PERSON_SCHEMA, generate_extraction_prompt
from local_server import REPOSITORY_ROOT, run_server

from tests.support.schema_sampling import build_schema_request, send_requests, validate_outputs


def measure_extraction(base_url: str, model: str, num_clients: int, num_requests: int) -> None:
    warm_up_body, *bodies = (
        build_schema_request(
            generate_extraction_prompt(seed),
            PERSON_SCHEMA,
            model=model,
            temperature=0,
            max_tokens=256,
        )
        for seed in range(1 + num_requests)
    )
    send_requests(base_url, [warm_up_body], num_clients=1)
    start_time = time.monotonic()
    responses = send_requests(base_url, bodies, num_clients)
    elapsed_seconds = time.monotonic() - start_time
    num_valid_outputs = validate_outputs(bodies, responses)
    token_count = sum(response["usage"]["completion_tokens"] for response in responses)
    print(
        f"{num_valid_outputs} of {num_requests} records in {elapsed_seconds:.1f} s: "
        f"{num_valid_outputs / elapsed_seconds:.3f} records/s, "
        f"{token_count / elapsed_seconds:.1f} output tokens/s, "
        f"{token_count / num_requests:.1f} output tokens per record"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a running server, such as http://127.0.0.1:8080")
    parser.add_argument("--binary", type=Path, default=REPOSITORY_ROOT / "build/caravan")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=48)
    arguments, serve_flags = parser.parse_known_args()
    if arguments.url and serve_flags:
        parser.error(f"with --url, these flags have no effect: {' '.join(serve_flags)}")
    with contextlib.ExitStack() as stack:
        base_url = arguments.url
        if base_url is None:
            serve_flags += ["--model", arguments.model, "--http-listen=127.0.0.1:0"]
            server = stack.enter_context(run_server(arguments.binary, serve_flags))
            base_url = f"http://{server.http_address}"
        measure_extraction(base_url, arguments.model, arguments.clients, arguments.requests)


if __name__ == "__main__":
    main()
