"""Times a decoding step on a busy machine and with more threads than cores, and measures an idle program's CPU time.

python3 benches/threads.py MODEL...    # any model that takes token ids; needs the Python package
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import linattn

CORES = len(os.sched_getaffinity(0))
ROUNDS, SECONDS = 5, 0.6
# Threads, and competing programs that never sleep.
SETTINGS = [(1, 0), (CORES, 0), (CORES, 1), (CORES, CORES), (8 * CORES, 0), (8 * CORES, 1)]


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def step_seconds(model: Any) -> list[float]:
    state, seconds, end = model.new_state(), [], time.perf_counter() + SECONDS
    while (started := time.perf_counter()) < end:
        model.advance(np.array([1]), state, output="last_logits", inplace=True)
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


def main() -> None:
    for path in sys.argv[1:]:
        model, seen = linattn.load(path), {setting: list[float]() for setting in SETTINGS}
        for _ in range(ROUNDS):
            for threads, loops in SETTINGS:
                linattn.set_num_threads(threads)
                with busy_loops(loops):
                    seen[threads, loops] += step_seconds(model)
        print(f"{path}\n\n| threads | busy loops | mean ms | slowest ms |\n|--:|--:|--:|--:|")
        for (threads, loops), seconds in seen.items():
            print(f"| {threads} | {loops} | {statistics.mean(seconds) * 1e3:.2f} | {max(seconds) * 1e3:.1f} |")
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(2)
        print(f"\nidle for 2 s: {(time.process_time() - before) * 1e3:.2f} ms of CPU\n", flush=True)


if __name__ == "__main__":
    main()
