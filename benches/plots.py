"""Draws the plots of PERF.md into docs/plots. Linux only.

cargo build --release && python3 benches/plots.py
"""

import json
import multiprocessing
import subprocess
import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

ROOT = Path(__file__).parent.parent
COLOURS = {"linattn": "#c2410c", "PyTorch": "#047857"}
HEADS, HEAD_SIZE = 8, 64


def save(figure: Any, name: str) -> None:
    (ROOT / "docs/plots").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs/plots" / name, dpi=90, metadata={"Software": None})


def chunk_sizes() -> None:
    sizes, kinds, heads = [1, 4, 8, 16, 32, 64, 128], ["causal", "gated", "gated_delta"], [32, 64, 128]
    shapes = [f"--shape={kind}:2x1024x8x{head}" for kind in kinds for head in heads]
    command = [str(ROOT / "target/release/linattn"), "bench", "--json", "--rounds=1", *shapes]
    # The sizes take turns, so that a slow spell of the machine is not blamed on one of them.
    reports = [json.loads(subprocess.check_output([*command, f"--chunk-size={size}"])) for size in sizes * 7]
    turns = np.array([[row["gflops"] for row in report["workloads"]] for report in reports])
    rates = np.median(turns.reshape(-1, len(sizes), len(kinds), len(heads)), axis=0)
    figure, panels = plt.subplots(1, 3, figsize=(9, 3.2), sharey=True, layout="constrained")
    for index, (axes, kind) in enumerate(zip(panels, kinds, strict=True)):
        axes.semilogx(sizes, rates[:, index], "o-", label=[f"heads of {head}" for head in heads])
        axes.set_xticks(sizes, map(str, sizes))
        axes.set(title=kind, xlabel="chunk size")
        axes.minorticks_off()
    panels[0].set(ylabel="GFLOP/s", ylim=(0, rates.max() * 1.1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(heads))
    save(figure, "chunk-size.png")


def kilobytes(field: str) -> int:
    return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line)


def attend(softmax: bool, tokens: int) -> tuple[float, float]:
    """The milliseconds of causal attention, and the peak megabytes that it adds to its input."""
    import torch

    import linattn

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> float:
        started = time.perf_counter()
        if softmax:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            linattn.linear_attention(q, k, v)
        return time.perf_counter() - started

    inputs = torch.randn(3, 1, tokens, HEADS, HEAD_SIZE)
    run(*inputs[:, :, :64])  # Loads the code and starts the threads.
    before = kilobytes("VmRSS")
    seconds = run(*inputs)
    added = kilobytes("VmHWM") - before
    return min(seconds, *(run(*inputs) for _ in range(2 if tokens > 8192 else 20))) * 1e3, added / 1e3


def lengths() -> None:
    tokens = [256, 1024, 4096, 16384, 32768]
    figure, (times, memory) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for softmax, who, label in [(False, "linattn", "linattn"), (True, "PyTorch", "PyTorch's softmax attention")]:
        # Each measurement has a fresh process.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            results = np.array([pool.apply(attend, (softmax, count)) for count in tokens])
        print(label, dict(zip(tokens, results.round(1).tolist(), strict=True)))
        for axes, values in zip((times, memory), results.T, strict=True):
            axes.loglog(tokens, values, "o-", color=COLOURS[who], label=label)
    times.set(xlabel="tokens", ylabel="ms")
    memory.set(xlabel="tokens", ylabel="peak MB beyond the input")
    times.legend()
    save(figure, "length.png")


if __name__ == "__main__":
    chunk_sizes()
    lengths()
