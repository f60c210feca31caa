"""Lets contenders take turns."""

import statistics
import time

from workloads import Run


def seconds(runs: dict[str, Run], rounds: int) -> dict[str, float]:
    """The median, over rounds, of each contender's fastest call in the round."""
    best: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.1)  # The last contender's threads may still be spinning.
            calls: list[float] = []
            total = 0.0
            while len(calls) < 2 or total < 0.1:
                started = time.perf_counter()
                run()
                calls.append(time.perf_counter() - started)
                total += calls[-1]
            best[name].append(min(calls))
    return {name: statistics.median(times) for name, times in best.items()}
