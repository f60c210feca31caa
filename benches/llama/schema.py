"""Times a step of generation with and without a JSON schema, through the server, with a vocabulary of 248,320.

cargo build --release; pip install gguf llama-cpp-python openai
python3 benches/llama/schema.py [PROGRAM ...] [--threads N] [--model FILE.gguf]
"""

import argparse
import os
import statistics
import time
from typing import Any

import openai
from random_gguf import random_gguf
from server import LINATTN, serving

TOKENS, ROUNDS = 96, 5


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# Neither can end within TOKENS. The first allows nearly every token, and the second goes through every kind of state.
PERSON = record(name={"type": "string", "maxLength": 12}, age={"type": "integer", "minimum": 0, "maximum": 120})
SCHEMAS = {
    "no schema": None,
    "a long string": record(text={"type": "string", "minLength": 1000}),
    "a list of records": {"type": "array", "items": PERSON, "minItems": 100},
}


def step_seconds(client: openai.OpenAI, schema: dict[str, Any] | None) -> float:
    """The mean time between two tokens."""
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}
    chunks = client.completions.create(
        model="any", prompt="Hello", max_tokens=TOKENS, seed=1, stream=True, extra_body=wanted if schema else {}
    )
    # The first chunk comes before any token, and the last may only give the reason for the end.
    times = [time.perf_counter() for _ in chunks][1:-1]
    return (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs="*", default=[str(LINATTN)], help="builds of linattn to compare")
    parser.add_argument("--model", help="by default random weights like Qwen3.5-0.8B's in Q4_K_M")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    args = parser.parse_args()
    model = args.model or str(random_gguf("qwen-0.8b", "q4_k_m", chat=True))
    print("| program |", *(f"{name} |" for name in SCHEMAS), "\n|---|" + "--:|" * len(SCHEMAS))
    for program in args.programs:
        flags = ["--threads", args.threads, "--cache-size", "0", "--draft", "off"]
        with serving([program, "serve", model, *flags]) as client:
            rounds = [[step_seconds(client, schema) for schema in SCHEMAS.values()] for _ in range(ROUNDS)]
        free, *bound = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {program} | {free * 1e3:.2f} ms |", *(f"{own * 1e3:.2f} ms ({own / free - 1:+.1%}) |" for own in bound)
        )


if __name__ == "__main__":
    main()
