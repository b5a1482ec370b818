"""Uses the `openai` client with `caravan serve --http-listen 127.0.0.1:8000`."""

import json
import os
import sys

import openai

REVIEW_SCHEMA = {
    "type": "object",
    "properties": {"sentiment": {"enum": ["positive", "negative"]}, "cheap": {"type": "boolean"}},
    "required": ["sentiment", "cheap"],
}


def main(base_url: str) -> None:
    # The client requires a key, even if the server does not.
    client = openai.OpenAI(base_url=base_url, api_key=os.environ.get("CARAVAN_API_KEY", "unused"))
    model = client.models.list().data[0].id

    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Name the three primary colors."}],
        max_completion_tokens=48,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()

    # Constrained decoding makes the output match the schema.
    completion = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Classify this review: Great tent, and cheap!"}],
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "review", "schema": REVIEW_SCHEMA},
        },
    )
    print(json.loads(completion.choices[0].message.content))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1")
