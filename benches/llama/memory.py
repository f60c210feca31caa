"""Measures what the weight cache is for, beside llama.cpp, and prints Markdown tables. It needs Linux.

pip install . gguf llama-cpp-python
python3 benches/llama/memory.py [--threads N] [--limiter COMMAND] [TASK ...]

start    the time from starting the program to its first token, with the 4B file in the page cache
share    the memory that two processes hold between them
speed    prefill and decoding with the cache and without it
page     a mixture of experts of 6 GB, under a limit of 3 GB and with nothing in the page cache

The copies go to a folder beside the random files, which is removed afterwards.
"""

import argparse
import dataclasses
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from engines import Linattn, LlamaCpp
from random_gguf import HOME, SHAPES, random_gguf

ENGINES = ["linattn", "llama.cpp", "llama.cpp --no-repack"]
NO_CACHE = {"LINATTN_WEIGHT_CACHE_GB": "0"}
LIMITER = "systemd-run --user --scope --quiet -p MemoryMax=3G -p MemorySwapMax=0"
PROMPT_TOKENS, GENERATED_TOKENS, TURNS = 256, 32, 3
COLUMNS = ["load, s", "prefill, tokens/s", "decode, tokens/s"]


def work(name: str, path: Path, threads: int) -> None:
    """In a process of its own: prints the figures of COLUMNS, and then stays until its input ends."""
    ids, times = (
        np.random.default_rng(0).integers(20000, size=(1, PROMPT_TOKENS + GENERATED_TOKENS)),
        [time.monotonic()],
    )
    engine = Linattn(path, threads) if name == "linattn" else LlamaCpp(path, threads, repacks=name == "llama.cpp")
    engine.start(1, 512)
    times.append(time.monotonic())
    engine.advance(ids[:, :PROMPT_TOKENS])
    times.append(time.monotonic())
    for at in range(PROMPT_TOKENS, ids.size):
        engine.advance(ids[:, at : at + 1])
    load, prefill, decode = np.diff([*times, time.monotonic()])
    print(json.dumps([load, PROMPT_TOKENS / prefill, GENERATED_TOKENS / decode]), flush=True)
    sys.stdin.read()


class Bench:
    def __init__(self, threads: int, program: Path, limiter: str, cache: Path) -> None:
        self.threads, self.program, self.limiter, self.cache = threads, program, shlex.split(limiter), cache
        os.environ["LINATTN_WEIGHT_CACHE"] = str(cache)

    def worker(self, name: str, path: Path) -> list[str]:
        return [sys.executable, __file__, "--threads", str(self.threads), "--work", name, str(path)]

    def figures(self, command: Sequence[str], settings: dict[str, str]) -> list[float] | None:
        """None if the process fails, as when the system kills it for its memory."""
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=os.environ | settings)
        return None if done.returncode else list(json.loads(done.stdout))

    def start(self) -> None:
        path = random_gguf("qwen-4b", "q4_k_m", chat=True)
        command = [str(self.program), "generate", str(path), "--prompt=Hi", "--max-tokens=1"]
        command.append(f"--threads={self.threads}")

        def seconds(settings: dict[str, str]) -> float:
            started = time.monotonic()
            subprocess.run(command, input=b"", capture_output=True, env=os.environ | settings, check=True)
            return time.monotonic() - started

        seconds(NO_CACHE)
        header("start", "first token, s")
        row("without the cache", [statistics.median(seconds(NO_CACHE) for _ in range(TURNS))])
        row("the first, which writes the copy", [seconds({})])
        row("later ones", [statistics.median(seconds({}) for _ in range(TURNS))])

    def share(self) -> None:
        path = random_gguf("qwen-0.8b", "q4_k_m")
        header("two processes", "memory, in sizes of the file")
        for name in ENGINES:
            pair = [
                subprocess.Popen(self.worker(name, path), stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in "ab"
            ]
            assert all(process.stdout and process.stdout.readline() for process in pair), "a process failed"
            reports = [Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in pair]
            row(
                name,
                [sum(int(report.split("\nPss:")[1].split()[0]) for report in reports) * 1024 / path.stat().st_size],
            )
            for process in pair:
                process.communicate()

    def speed(self) -> None:
        header("file", *COLUMNS)
        for shape in ("qwen-0.8b", "qwen-a3b-tenth"):
            command = self.worker("linattn", random_gguf(shape, "q4_k_m"))
            turns = [[self.figures(command, settings) for settings in (NO_CACHE, {})] for _ in range(TURNS)]
            for kind, medians in zip(("without", "with"), np.median(np.array(turns), axis=0), strict=True):
                row(f"{shape}, {kind} the cache", medians)

    def page(self) -> None:
        SHAPES["qwen-a3b-6gb"] = dataclasses.replace(SHAPES["qwen-a3b-tenth"], layers=12)
        path = random_gguf("qwen-a3b-6gb", "q4_k_m")
        subprocess.run([*self.limiter, "true"], check=True)
        header("under the limit", *COLUMNS)
        for name, which in [("linattn", ", first start"), *((name, "") for name in ENGINES)]:
            # Pages that are cached already would not count towards the limit.
            for file in [path, *self.cache.iterdir()]:
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            row(name + which, self.figures([*self.limiter, *self.worker(name, path)], {}))


def header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n|---|{'--:|' * (len(names) - 1)}")


def row(name: str, figures: Sequence[float] | None) -> None:
    cells = ["failed"] if figures is None else [f"{figure:.2f}" for figure in figures]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["start", "share", "speed", "page"], metavar="TASK")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[2] / "target/release/linattn")
    parser.add_argument("--limiter", default=LIMITER, help="runs a command under the limit; default: %(default)s")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(args.work[0], Path(args.work[1]), args.threads)
    HOME.mkdir(parents=True, exist_ok=True)
    for task in args.tasks:
        with tempfile.TemporaryDirectory(dir=HOME) as cache:
            getattr(Bench(args.threads, args.program, args.limiter, Path(cache)), task)()


if __name__ == "__main__":
    main()
