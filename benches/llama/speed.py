"""Times linattn and its peers in turns on the same GGUF file, once their logits agree, and prints a Markdown table.

pip install . gguf llama-cpp-python
python3 benches/llama/speed.py [--ik FOLDER] [--threads N] [--tasks TASK ...] [-- SHAPE:STORAGE | FILE.gguf ...]

FOLDER has ik_llama.cpp's llama-bench and llama-batched-bench. Each peer's figure is the better of those with and
without repacking its weights.

prefill       512 tokens of one stream, and the logits after the last
score         the log-likelihoods of 4 x 64 tokens; llama.cpp is timed for the logits alone
decode        one stream, token by token
decode-4      4 streams, token by token
decode-16     16 streams, token by token
deep-prefill  256 more tokens after 8192
deep-decode   token by token after 8192
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from engines import BATCH, Array, Engine, Linattn, LlamaCpp
from ik_llama import IkLlama
from random_gguf import SHAPES, random_gguf

import linattn

TASKS = ["prefill", "score", "decode", "decode-4", "decode-16", "deep-prefill", "deep-decode"]
FILES = ["qwen-0.8b:q4_k_m", "qwen-0.8b:iq4_xs", "qwen-0.8b:q3_k", "qwen-0.8b:q8_0", "qwen-0.8b:bf16"]
FILES += ["qwen-a3b-tenth:q4_k_m", "granite-350m:q8_0", "lfm2-1.2b:q4_k_m", "falcon-h1-1.5b:q4_k_m"]
FILES += ["mamba-790m:q8_0", "rwkv7-1.5b:q8_0", "kimi-linear-slice:q4_k_m"]
DEPTH = 8192
# Random weights magnify rounding to about 0.2. Unrelated logits differ by 1.4.
LOGIT_TOLERANCE = 0.4

# A timed call, and its number of tokens.
Call = tuple[Callable[[], object], int]
# Runs a task once, and gives its tokens a second.
Timer = Callable[[], float]


def ids(streams: int, tokens: int) -> Array:
    return np.random.default_rng(tokens).integers(20000, size=(streams, tokens))


def prepare(engine: Engine, task: str, is_deep: bool) -> Call:
    """`is_deep` says that the engine's stream is already long."""
    if task in ("prefill", "score"):
        x = ids(1, BATCH) if task == "prefill" else ids(4, 64)
        engine.start(len(x), BATCH)

        def run() -> None:
            engine.reset()
            (engine.advance if task == "prefill" else engine.score)(x)

        return run, x.size
    streams = int(task.removeprefix("decode-")) if task.startswith("decode-") else 1
    if not task.startswith("deep"):
        engine.start(streams, 256)
        engine.advance(ids(streams, 8))
    elif not is_deep:
        engine.start(1, DEPTH + 2048)
        for part in np.split(ids(1, DEPTH), DEPTH // BATCH, axis=1):
            engine.advance(part)
    if task == "deep-prefill":
        return lambda: engine.advance(ids(1, 256)), 256
    x = ids(streams, 16 if streams == 1 else 4)
    return lambda: [engine.advance(column) for column in np.split(x, x.shape[1], axis=1)], x.size


def timer(call: Callable[[], object], tokens: int) -> Timer:
    def rate() -> float:
        started = time.perf_counter()
        call()
        return tokens / (time.perf_counter() - started)

    rate()  # To warm up.
    return rate


def rates(timers: list[Timer], rounds: int) -> list[float]:
    """The median of some turns."""
    seen: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for rate, own in zip(timers, seen, strict=True):
            time.sleep(0.1)  # The other engine's threads may still be spinning.
            own.append(rate())
    return [statistics.median(own) for own in seen]


def difference(engines: list[Engine]) -> float:
    """The relative RMS difference of two engines' logits, after a prompt and after a step."""
    logits = []
    for engine in engines:
        engine.start(2, 256)
        logits.append(np.concatenate([np.array(engine.advance(ids(2, tokens))) for tokens in (70, 1)]))
    return float(np.linalg.norm(logits[1] - logits[0]) / np.linalg.norm(logits[0]))


def measure(name: str, tasks: list[str], args: argparse.Namespace) -> None:
    """Prints a row for each task."""
    path = Path(name) if name.endswith(".gguf") else random_gguf(*name.split(":"))
    engines: list[Engine] = [Linattn(path, args.threads)]
    engines += [LlamaCpp(path, args.threads, repacks=repacks) for repacks in (True, False)]
    if not (apart := difference(engines[:2])) < LOGIT_TOLERANCE:
        sys.exit(f"{name}: the logits differ by {apart:.2f}")
    # Of these families, it has only Qwen's.
    iks = [IkLlama(args.ik, path, args.threads, repacks) for repacks in (True, False) if args.ik and "qwen" in name]
    is_deep = False
    for task in tasks:
        timers = [timer(*prepare(engine, task, is_deep)) for engine in engines]
        timers += [own for ik in iks if (own := ik.timer(task, DEPTH))]
        ours, *theirs = rates(timers, args.rounds)
        is_deep, ik_rate = task.startswith("deep"), f"{max(theirs[2:]):.1f}" if theirs[2:] else "-"
        cells = [name, task, f"{max(theirs[:2]):.1f}", ik_rate, f"{ours:.1f}", f"{ours / max(theirs):.2f}×"]
        print("|", " | ".join(cells), "|", flush=True)
    for engine in engines:
        engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", default=FILES, metavar="FILE", help="shapes: " + ", ".join(SHAPES))
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS, help="by default, all for the first file and two for others"
    )
    parser.add_argument("--threads", type=int, default=linattn.get_num_threads())
    parser.add_argument("--ik", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print(f"{linattn.backend()}, threads {args.threads}, in tokens/s.\n")
    print("| file | task | llama.cpp | ik_llama.cpp | linattn | over the faster |\n|---|---|--:|--:|--:|--:|")
    for index, name in enumerate(args.files):
        measure(name, args.tasks or (["prefill", "decode"] if index else TASKS), args)


if __name__ == "__main__":
    main()
