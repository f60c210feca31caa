"""Times a whole layer with 8-bit weights beside its f32 form and ONNX Runtime's int8, and gives each one's error.

python3 benches/peers/quantized.py [--threads N] [layer:BxTxHxD]
"""

import argparse

import numpy as np
import with_linattn
import with_onnx
from timing import seconds
from workloads import WORKLOADS, Workload, make_inputs

import linattn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", nargs="?", type=Workload.parse, default=WORKLOADS["layer-base"])
    parser.add_argument("--threads", type=int, default=linattn.get_num_threads())
    args = parser.parse_args()

    given = args.workload, make_inputs(args.workload), args.threads
    runs = {
        "linattn, f32": with_linattn.prepare(*given),
        "linattn, q8_0": with_linattn.prepare(*given, quantize="q8_0"),
        "ONNX Runtime, int8": with_onnx.prepare(*given, int8=True),
    }
    expected, times = np.array(runs["linattn, f32"]()), seconds(runs, rounds=7)
    print(f"{linattn.backend()}, threads {args.threads}.\n")
    print("| | ms | over f32 | relative RMS error |\n|---|--:|--:|--:|")
    for name, run in runs.items():
        error = np.linalg.norm(run() - expected) / np.linalg.norm(expected)
        print(f"| {name} | {times[name] * 1e3:.1f} | {times['linattn, f32'] / times[name]:.2f}× | {error:.2%} |")


if __name__ == "__main__":
    main()
