"""Samples outputs for generated JSON schemas, validates them, and compares them with solo runs.

Requires jsonschema. Further flags go to `caravan serve`.
"""

import argparse
from pathlib import Path

from local_server import REPOSITORY_ROOT, run_server

from tests.support.random_schemas import generate_schema
from tests.support.schema_sampling import build_schema_request, send_requests, validate_outputs

SOLO_FLAGS = ("--max-batch-size=1", "--speculation=off")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=REPOSITORY_ROOT / "build/caravan")
    parser.add_argument("--schemas", type=int, default=100)
    parser.add_argument("--samples", type=int, default=10, help="outputs for each schema")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--clients", type=int, default=48)
    arguments, serve_flags = parser.parse_known_args()
    bodies = [
        build_schema_request(
            f"Write example number {schema_index} of a short JSON value.",
            schema,
            seed=arguments.samples * schema_index + sample_index,
            temperature=1,
            max_tokens=arguments.max_tokens,
            logprobs=True,
        )
        for schema_index, schema in enumerate(map(generate_schema, range(arguments.schemas)))
        for sample_index in range(arguments.samples)
    ]
    serve_flags.append("--http-listen=127.0.0.1:0")

    with run_server(arguments.binary, serve_flags) as server:
        responses = send_requests(f"http://{server.http_address}", bodies, arguments.clients)
    num_valid_outputs = validate_outputs(bodies, responses)
    print(f"{num_valid_outputs} of {len(bodies)} outputs are valid; the rest ended for length")

    with run_server(arguments.binary, [*serve_flags, *SOLO_FLAGS]) as server:
        solo_responses = send_requests(f"http://{server.http_address}", bodies, num_clients=1)
    num_equal_outputs = sum(
        response["choices"] == solo_response["choices"]
        for response, solo_response in zip(responses, solo_responses, strict=True)
    )
    print(f"{num_equal_outputs} of {len(bodies)} equal their solo runs in text and logprobs")
    raise SystemExit(num_equal_outputs != len(bodies))


if __name__ == "__main__":
    main()
