"""Samples schema-constrained outputs from an OpenAI-compatible server, and validates them."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import jsonschema

TIMEOUT_SECONDS = 1800


def build_schema_request(prompt, schema, **fields):
    """Returns the body of a chat completion. `fields` are further fields of the body."""
    return {
        "messages": [{"role": "user", "content": prompt}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "output", "schema": schema},
        },
        **fields,
    }


def send_request(base_url, body):
    request = urllib.request.Request(
        f"{base_url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{error.read().decode()} for the request {json.dumps(body)}") from error


def send_requests(base_url, bodies, num_clients):
    """Returns the responses in the order of `bodies`."""
    with ThreadPoolExecutor(num_clients) as executor:
        return list(executor.map(lambda body: send_request(base_url, body), bodies))


def validate_outputs(bodies, responses):
    """Returns the number of outputs that did not end for length. Raises if one is invalid."""
    num_complete_outputs = 0
    for body, response in zip(bodies, responses, strict=True):
        validator = jsonschema.Draft202012Validator(
            body["response_format"]["json_schema"]["schema"],
            format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER,
        )
        for choice in response["choices"]:
            if choice["finish_reason"] != "length":
                validator.validate(json.loads(choice["message"]["content"]))
                num_complete_outputs += 1
    return num_complete_outputs
