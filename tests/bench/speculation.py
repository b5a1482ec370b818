"""Compares the decode speed of running OpenAI servers, such as with and without speculation.

The servers alternate on each group of concurrent prompts. Ratios are to the first server.
"""

import argparse
import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

NUM_PASSAGE_CHARACTERS = 1200
PASSAGE_TEMPLATES = {
    "copy": "Repeat this text exactly:\n\n{}",
    "edit": "Fix any spelling mistakes in this text, and write all of it out again:\n\n{}",
}


@dataclass(frozen=True)
class Reply:
    text: str
    num_tokens: int
    first_token_seconds: float
    decode_seconds: float


def stream_reply(address: str, arguments: argparse.Namespace, prompt: str) -> Reply:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": arguments.max_tokens,
        "temperature": arguments.temperature,
        "seed": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(
        f"{address}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    text, num_tokens, token_times = "", 0, []
    start_time = time.perf_counter()
    with urllib.request.urlopen(request, timeout=600) as response:
        for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
            for choice in event["choices"]:
                if choice["delta"].get("content"):
                    text += choice["delta"]["content"]
                    token_times.append(time.perf_counter())
            num_tokens = (event.get("usage") or {}).get("completion_tokens", num_tokens)
    return Reply(
        text, num_tokens, token_times[0] - start_time, time.perf_counter() - token_times[0]
    )


def compute_decode_speed(replies: list[Reply]) -> float:
    """Returns a stream's tokens per second after its first token."""
    num_tokens = sum(reply.num_tokens - 1 for reply in replies)
    return num_tokens / sum(reply.decode_seconds for reply in replies)


def read_prompts(arguments: argparse.Namespace) -> list[str]:
    texts = [path.read_text() for path in arguments.files]
    if arguments.task == "chat":
        return [line for text in texts for line in text.splitlines()]
    return [
        PASSAGE_TEMPLATES[arguments.task].format(text[:NUM_PASSAGE_CHARACTERS]) for text in texts
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        default=[Path(__file__).with_name("chat_prompts.txt")],
        help="for chat, a prompt on each line; otherwise a passage in each file",
    )
    parser.add_argument("--address", action="append", required=True, dest="addresses")
    parser.add_argument("--task", choices=["chat", *PASSAGE_TEMPLATES], default="chat")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--groups", type=int, help="[enough to send each prompt]")
    arguments = parser.parse_args()

    prompts = read_prompts(arguments)
    replies: dict[str, list[Reply]] = {address: [] for address in arguments.addresses}
    with ThreadPoolExecutor(arguments.clients) as executor:
        for group in range(arguments.groups or -(-len(prompts) // arguments.clients)):
            indices = range(group * arguments.clients, (group + 1) * arguments.clients)
            for address, server_replies in replies.items():
                server_replies += executor.map(
                    partial(stream_reply, address, arguments),
                    [prompts[index % len(prompts)] for index in indices],
                )

    baseline = replies[arguments.addresses[0]]
    for address, server_replies in replies.items():
        speed = compute_decode_speed(server_replies)
        first_token_seconds = statistics.median(r.first_token_seconds for r in server_replies)
        num_equal = sum(a.text == b.text for a, b in zip(server_replies, baseline, strict=True))
        print(
            f"{address}: {speed:.2f} tokens/s per stream, "
            f"ratio {speed / compute_decode_speed(baseline):.3f}; "
            f"first token {1000 * first_token_seconds:.0f} ms; "
            f"{num_equal} of {len(baseline)} replies equal"
        )


if __name__ == "__main__":
    main()
