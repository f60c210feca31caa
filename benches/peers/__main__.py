"""Times linattn, ONNX Runtime, PyTorch and ggml in turns, once their answers agree, and prints a Markdown table.

pip install . onnx onnxruntime torch transformers kornia
python3 benches/peers [--threads N] [--sweep] [--json FILE] [NAME | KIND:BxTxHxD ...]

The share of peak needs `cargo build --release`. ggml joins if GGML_LIB_DIR names a folder with its libraries.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import with_ggml
import with_linattn
import with_onnx
import with_torch
from timing import seconds
from workloads import WORKLOADS, Workload, make_inputs

import linattn

PROGRAM = Path(__file__).parents[2] / "target/release/linattn"
CONTENDERS = {"ONNX Runtime": with_onnx, "PyTorch": with_torch, "ggml": with_ggml, "linattn": with_linattn}


def measure(workload: Workload, threads: int, rounds: int) -> dict[str, float]:
    inputs = make_inputs(workload)
    names = ["ggml", "linattn"] if workload.kind == "rwkv7" else list(CONTENDERS)
    runs = {name: run for name in names if (run := CONTENDERS[name].prepare(workload, inputs, threads))}
    expected = np.ravel(next(iter(runs.values()))()).copy()
    for name, run in runs.items():
        error = np.abs(np.ravel(run()) - expected).max() / np.abs(expected).max()
        if not error < 1e-4:
            sys.exit(f"{workload}: {name} is off by {error:.1e}")
    return seconds(runs, rounds)


def fma_peak(threads: int) -> float:
    arguments = f"bench --json --shape projection:1x1x1 --threads {threads} --backend {linattn.backend()}"
    return float(json.loads(subprocess.check_output([PROGRAM, *arguments.split()]))["fma_peak_gflops"]) * 1e9


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--threads", type=int, default=linattn.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sweep", action="store_true", help="vary one size of each workload at a time")
    parser.add_argument("--json", type=Path, help="save the seconds here")
    args = parser.parse_args()
    chosen = {name: WORKLOADS.get(name) or Workload.parse(name) for name in args.names or WORKLOADS}
    if args.sweep:
        chosen = {str(near): near for workload in chosen.values() for near in workload.neighbours()}

    peak, results = max(fma_peak(args.threads) for _ in range(args.rounds)), {}
    print(f"{linattn.backend()}, threads {args.threads}, FMA peak {peak / 1e9:.0f} GFLOP/s. Times are in ms.\n")
    print("| workload |", " | ".join(CONTENDERS), "| over the fastest peer | of peak |")
    print("|---|" + "--:|" * (len(CONTENDERS) + 2))
    for name, workload in chosen.items():
        if workload.kind == "rwkv7" and (not os.environ.get("GGML_LIB_DIR") or workload.head_dim % 64):
            print(f"| {name} | skipped: only ggml has this operator, for heads of 64, 128 and so on |")
            continue
        results[name] = times = measure(workload, args.threads, args.rounds)
        cells = " | ".join(milliseconds(times[who]) if who in times else "not run" for who in CONTENDERS)
        ratio = min(taken for who, taken in times.items() if who != "linattn") / times["linattn"]
        print(f"| {name} | {cells} | {ratio:.2f}× | {workload.flops / times['linattn'] / peak:.0%} |", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
