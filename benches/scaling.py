"""Measures the memory and time of `linattn run` as its input grows. Linux only; needs 6 GB of disk.

cargo build --release && python3 benches/scaling.py
"""

import math
import os
import random
import re
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = Path(__file__).parent.parent / "target/release/linattn"
WIDTH = 512
SHAPES = [(8, 1024, WIDTH), (80, 1024, WIDTH), (1, 131072, WIDTH), (1, 1048576, WIDTH)]
MEMORY_LIMIT_MB = 200


def write_input(path: Path, shape: tuple[int, ...]) -> None:
    header = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode() + b"\n"
    generator = random.Random(0)
    block = struct.pack(f"<{64 * WIDTH}f", *(generator.gauss(0, 1) for _ in range(64 * WIDTH)))
    with path.open("wb") as file:
        file.write(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header)
        for _ in range(4 * math.prod(shape) // len(block)):
            file.write(block)
        os.fsync(file.fileno())


def measure(folder: Path) -> tuple[float, float, float]:
    """Seconds in the model, seconds in all, and peak resident megabytes."""
    started = time.perf_counter()
    command = [str(PROGRAM), "run", "--input", "x.npy", "--output", "y.npy"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        found = re.search(r"([\d.]+) ms in the model", process.communicate()[0])
    if status or not found:
        sys.exit("linattn failed")
    return float(found[1]) / 1e3, seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    print("| input | file MB | peak MB | model s | µs/token | in all s | µs/token |\n|---|--:|--:|--:|--:|--:|--:|")
    peaks = []
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            write_input(Path(folder, "x.npy"), shape)
            model, total, memory = zip(*(measure(Path(folder)) for _ in range(3)), strict=True)
        peaks.append(max(memory))
        times = " | ".join(f"{min(s):.2f} | {min(s) * 1e6 / (shape[0] * shape[1]):.1f}" for s in (model, total))
        print(f"| {list(shape)} | {4 * math.prod(shape) / 1e6:.0f} | {peaks[-1]:.0f} | {times} |", flush=True)
    return int(max(peaks) >= MEMORY_LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
