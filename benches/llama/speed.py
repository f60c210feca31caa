"""Times linattn and llama.cpp in turns on the same GGUF file, once their logits agree, and prints a Markdown table.

pip install . gguf llama-cpp-python matplotlib
python3 benches/llama/speed.py [--threads N] [--tasks TASK ...] [--plot] [SHAPE:STORAGE | FILE.gguf ...]

prefill       512 tokens of one stream, and the logits after the last
score         the log-likelihoods of 4 x 64 tokens; llama.cpp is timed for the logits alone
decode        one stream, token by token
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

import matplotlib.pyplot as plt
import numpy as np
from engines import BATCH, Array, Engine, Linattn, LlamaCpp
from random_gguf import SHAPES, random_gguf

import linattn

TASKS = ["prefill", "score", "decode", "decode-16", "deep-prefill", "deep-decode"]
FILES = ["qwen-0.8b:q4_k_m", "qwen-0.8b:q4_0", "qwen-0.8b:q8_0", "qwen-0.8b:bf16", "qwen-a3b-tenth:q4_k_m"]
FILES += ["granite-350m:q8_0", "lfm2-1.2b:q4_k_m", "falcon-h1-1.5b:q4_k_m", "mamba-790m:q8_0", "rwkv7-1.5b:q8_0"]
FILES += ["kimi-linear-slice:q4_k_m"]
DEPTH = 8192
# Random weights magnify rounding to about 0.2. Unrelated logits differ by 1.4.
LOGIT_TOLERANCE = 0.4

# A timed call, and its number of tokens.
Call = tuple[Callable[[], object], int]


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
    streams = 16 if task == "decode-16" else 1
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


def rates(calls: list[Call], rounds: int = 3) -> list[float]:
    """Tokens a second: the median of some turns, after one to warm up."""
    seen: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for (call, tokens), own in zip(calls, seen, strict=True):
            time.sleep(0.1)  # The other engine's threads may still be spinning.
            started = time.perf_counter()
            call()
            own.append(tokens / (time.perf_counter() - started))
    return [statistics.median(own[1:]) for own in seen]


def difference(engines: list[Engine]) -> float:
    """The relative RMS difference of two engines' logits, after a prompt and after a step."""
    logits = []
    for engine in engines:
        engine.start(2, 256)
        logits.append(np.concatenate([np.array(engine.advance(ids(2, tokens))) for tokens in (70, 1)]))
    return float(np.linalg.norm(logits[1] - logits[0]) / np.linalg.norm(logits[0]))


def measure(name: str, tasks: list[str], threads: int) -> dict[str, float]:
    """Prints a row for each task, and returns the ratios."""
    path = Path(name) if name.endswith(".gguf") else random_gguf(*name.split(":"))
    engines: list[Engine] = [LlamaCpp(path, threads), Linattn(path, threads)]
    if not (apart := difference(engines)) < LOGIT_TOLERANCE:
        sys.exit(f"{name}: the logits differ by {apart:.2f}")
    ratios, is_deep = {}, False
    for task in tasks:
        theirs, ours = rates([prepare(engine, task, is_deep) for engine in engines])
        is_deep, ratios[f"{name} {task}"] = task.startswith("deep"), ours / theirs
        print(f"| {name} | {task} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f}× |", flush=True)
    for engine in engines:
        engine.close()
    return ratios


def plot(ratios: dict[str, float]) -> None:
    figure, axes = plt.subplots(figsize=(9, 1 + len(ratios) / 4), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#c2410c"), fmt=" %.2f×")
    axes.axvline(1, color="#6b7280")
    axes.invert_yaxis()
    axes.set_xlabel("linattn's speed over llama.cpp's")
    axes.margins(x=0.08)
    figure.savefig(Path(__file__).parents[2] / "docs/plots/llama-cpp.png", dpi=90, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", default=FILES, metavar="FILE", help="shapes: " + ", ".join(SHAPES))
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS, help="by default, all for the first file and two for others"
    )
    parser.add_argument("--threads", type=int, default=linattn.get_num_threads())
    parser.add_argument("--plot", action="store_true", help="draw the plot of PERF.md")
    args = parser.parse_args()

    print(f"{linattn.backend()}, threads {args.threads}, in tokens/s.\n")
    print("| file | task | llama.cpp | linattn | ratio |\n|---|---|--:|--:|--:|")
    ratios: dict[str, float] = {}
    for name in args.files:
        ratios |= measure(name, args.tasks or (["prefill", "decode"] if ratios else TASKS), args.threads)
    if args.plot:
        plot(ratios)


if __name__ == "__main__":
    main()
