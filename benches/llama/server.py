"""Times `linattn serve` and llama-server on the same GGUF file, through OpenAI's client.

cargo build --release; pip install gguf llama-cpp-python openai
python3 benches/llama/server.py PATH/TO/llama-server [--threads N] [--model FILE.gguf] [--only-agent]

Each server is started for each task with room for it, and otherwise with its default settings.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
from openai.types.chat import ChatCompletionMessageParam
from random_gguf import random_gguf

LINATTN = Path(__file__).parents[2] / "target/release/linattn"
CLIENTS, QUESTION, ANSWER = 16, 40, 64
CONVERSATION = 8000
CALLS, RESULT, TOOL_SECONDS = 20, 200, 0.5
WORDS = ["state", "head", "token", "the", "of", "a", "reads", "keeps", "and", "every"]

# Random weights never call by themselves. Under "required", llama-server lets them talk first, so it gets a grammar.
CALL = '<tool_call>\n{"name": "read", "arguments": {"page": "next"}}\n</tool_call>'
PAGE = {"properties": {"page": {"const": "next"}}, "required": ["page"], "additionalProperties": False}
READ = {"type": "function", "function": {"name": "read", "parameters": PAGE}}
THEIR_FORCE, OUR_FORCE = {"grammar": f"root ::= {json.dumps(CALL)}"}, {"tools": [READ], "tool_choice": READ}


def text(characters: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=characters))[:characters]


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    http = openai.DefaultHttpxClient(trust_env=False)
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http)
            while server.poll() is None:
                with contextlib.suppress(openai.APIError):
                    ask(client, [{"role": "user", "content": "Hello"}], 2)
                    break
            else:
                raise SystemExit(f"{' '.join(command)} ended with status {server.returncode}")
            yield client
        finally:
            server.terminate()


def ask(client: openai.OpenAI, messages: list[ChatCompletionMessageParam], limit: int) -> tuple[str, float, int]:
    """The reply, the seconds to its first piece, and its number of tokens."""
    started, pieces, tokens = time.perf_counter(), [], 0
    stream = client.chat.completions.create(
        model="any", messages=messages, max_tokens=limit, seed=1, stream=True, stream_options={"include_usage": True}
    )
    for chunk in stream:
        pieces += [(choice.delta.content, time.perf_counter()) for choice in chunk.choices if choice.delta.content]
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return "".join(piece for piece, _ in pieces), pieces[0][1] - started, tokens


def crowd(client: openai.OpenAI, turn: int) -> float:
    """Generated tokens a second, from the first request to the last reply."""
    questions = [text(QUESTION, turn * CLIENTS + each) for each in range(CLIENTS)]
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = pool.map(lambda question: ask(client, [{"role": "user", "content": question}], ANSWER), questions)
        return sum(tokens for _, _, tokens in replies) / (time.perf_counter() - started)


def conversation(client: openai.OpenAI) -> list[float]:
    """Seconds to the first token of a long turn, and of a short one after it."""
    messages: list[ChatCompletionMessageParam] = []
    waits = []
    for characters in (CONVERSATION, QUESTION):
        messages.append({"role": "user", "content": text(characters, characters)})
        reply, wait, _ = ask(client, messages, 4)
        messages.append({"role": "assistant", "content": reply})
        waits.append(wait)
    return waits


def agent(client: openai.OpenAI, force: dict[str, Any]) -> tuple[int, int, float]:
    """Of a run in which `force` makes the model call each time: its new tokens, those not cached, and its seconds."""
    messages: Any = [{"role": "system", "content": text(CONVERSATION, 0)}, {"role": "user", "content": "Begin."}]
    started, prompt_tokens, uncached = time.perf_counter(), 0, 0
    for call in range(CALLS):
        reply = client.chat.completions.create(model="any", messages=messages, seed=call, extra_body=force)
        message, usage = reply.choices[0].message, reply.usage
        assert usage and usage.prompt_tokens_details, reply
        prompt_tokens = usage.prompt_tokens
        uncached += prompt_tokens - (usage.prompt_tokens_details.cached_tokens or 0)
        time.sleep(TOOL_SECONDS)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id if message.tool_calls else "1"}
        messages += [message.model_dump(exclude_none=True), result | {"content": text(RESULT, call)}]
    return prompt_tokens, uncached, time.perf_counter() - started - CALLS * TOOL_SECONDS


def tokens_read(client: openai.OpenAI) -> int:
    """All that linattn has read of prompts, with what it read ahead while it was idle."""
    metrics = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    return int(metrics.split("\nlinattn_read_tokens_total ")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_server")
    parser.add_argument("--model", help="by default random weights like Qwen3.5-0.8B's in Q4_K_M, with a token a byte")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--linattn", default=LINATTN)
    parser.add_argument("--only-agent", action="store_true")
    args = parser.parse_args()
    model = args.model or str(random_gguf("qwen-0.8b", "q4_k_m", chat=True))

    def commands(streams: int, context: int) -> list[list[str]]:
        theirs = [args.llama_server, "--model", model, "--parallel", streams, "--ctx-size", streams * context]
        # Random weights repeat themselves, which would flatter drafts.
        ours = [args.linattn, "serve", model, "--streams", streams, "--context", context, "--draft", "off"]
        return [[*map(str, command), "--threads", args.threads] for command in (theirs, ours)]

    print("| | llama-server | linattn |\n|---|--:|--:|")
    theirs_alone, ours_alone = commands(1, 2 * CONVERSATION + CALLS * RESULT)
    with serving(theirs_alone) as client:
        runs = [agent(client, THEIR_FORCE)]
    with serving(ours_alone) as client:
        before = tokens_read(client)
        runs.append(agent(client, OUR_FORCE))
        read = tokens_read(client) - before
    print(
        f"| agent, {CALLS} calls: tokens not cached, of those new |",
        *(f"{own} of {new} ({own / new:.3f}) |" for new, own, _ in runs),
    )
    print(f"| the same, with what was read ahead | | {read} ({read / runs[1][0]:.3f}) |")
    print("| the same, seconds |", *(f"{seconds:.1f} |" for _, _, seconds in runs), flush=True)
    if args.only_agent:
        return
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(serving(command)) for command in commands(CLIENTS, 512)]
        turns = [[crowd(client, turn) for client in clients] for turn in range(3)]
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    print(f"| {CLIENTS} clients, tokens/s | {theirs:.1f} | {ours:.1f} ({ours / theirs:.2f}×) |", flush=True)
    waits = []
    for command in commands(1, CONVERSATION + 512):
        with serving(command) as client:
            waits.append(conversation(client))
    print(f"| first token after {CONVERSATION} tokens |", *(f"{first:.1f} s |" for first, _ in waits))
    print("| first token of the next turn |", *(f"{then:.2f} s ({then / first:.1%}) |" for first, then in waits))


if __name__ == "__main__":
    main()
