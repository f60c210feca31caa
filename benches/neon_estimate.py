"""Estimates with llvm-mca how near NEON's inner loops come to the peak of some Arm cores.

    cargo rustc --release -p linattn-kernels --target aarch64-unknown-linux-gnu -- \\
        --emit asm=neon.s -C codegen-units=1 -C symbol-mangling-version=v0
    python3 benches/neon_estimate.py neon.s [--llvm-suffix=-19]

It assumes that every load hits the nearest cache. The peak is the same model's rate for the loop's own kind of product.
"""

import argparse
import re
import subprocess
from pathlib import Path

CPUS = ["neoverse-v2", "apple-m2"]
# The operands of each instruction that multiplies. A loop is judged by the first of them that it has.
PRODUCTS = {
    "smmla": "v30.16b, v31.16b",
    "sdot": "v30.16b, v31.4b[0]",
    "bfmmla": "v30.8h, v31.8h",
    "fmla": "v30.4s, v31.s[0]",
}
# A name for each loop, and what the name of its function matches.
LOOPS = {
    "projection": r"<[\w:]*Neon, 5, 4, [\w:]*Projection<f32, f32>",
    "projection, bf16 weights": r"<[\w:]*Neon, 5, 4, [\w:]*Projection<f32, u32>",
    "attention's output": r"Neon, 4, 4, [\w:]*chunked::Output",
    "attention's scores": r"Neon, 4, 4, [\w:]*chunked::Scores",
    "attention's update": r"Neon, 4, 4, [\w:]*attention::chunked::Carry",
    "gated attention's update": r"Neon, 4, 4, [\w:]*gated::chunked::Carry",
    "the delta rule's solve": r"Neon, 4, 4, [\w:]*Solve",
    "projection, bfmmla": r"<[\w:]*Pairs<[\w:]*Neon>, 4, 4, [\w:]*Projection<u32, u32>",
    **{
        f"{name}, {instruction}": rf"Arm<{features}>, [\w:]*{layout}, 4>"
        for name, layout in {
            "Q8_0": "Quants<8, 0>",
            "Q4_K": "Multiplied<4, 1, 1>",
            "Q3_K": "Folded<.*6, 2, 0>>",
        }.items()
        for instruction, features in {"sdot": "true", "smmla": "true, true"}.items()
    },
}


def kind_of(loop: list[str]) -> str | None:
    return next((kind for kind in PRODUCTS if any(line.split()[0] == kind for line in loop)), None)


def products(loop: list[str]) -> int:
    kind = kind_of(loop)
    return sum(line.split()[0] == kind for line in loop)


def inner_loops(function: str) -> list[list[str]]:
    """The runs of instructions from a label to a branch back to it, which have products and no such run inside."""
    lines = [line.strip() for line in function.splitlines() if line.strip()]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    spans = [(labels[line.split()[-1]], at + 1) for at, line in enumerate(lines) if line.split()[-1] in labels]
    spans = [(start, end) for start, end in spans if products(lines[start:end])]
    inner = [own for own in spans if not any(own[0] <= a and b <= own[1] and (a, b) != own for a, b in spans)]
    return [[line for line in lines[start:end] if not line.startswith((".", "//"))] for start, end in inner]


def products_per_cycle(loop: list[str], cpu: str, suffix: str) -> float:
    command = [f"llvm-mca{suffix}", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=200"]
    report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
    return 200 * products(loop) / int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("assembly", type=Path)
    parser.add_argument("--llvm-suffix", default="")
    args = parser.parse_args()

    found = re.findall(r"^(_R\w+):\n(.*?)^\.Lfunc_end", args.assembly.read_text(), re.MULTILINE | re.DOTALL)
    symbols = "\n".join(symbol for symbol, _ in found)
    names = subprocess.check_output([f"llvm-cxxfilt{args.llvm_suffix}"], input=symbols, text=True).splitlines()
    print("| loop | instructions | products |", " | ".join(CPUS), "|\n|---|" + "--:|" * (2 + len(CPUS)))
    for label, pattern in LOOPS.items():
        bodies = (body for name, (_, body) in zip(names, found, strict=True) if re.search(pattern, name))
        loop = max((loop for body in bodies for loop in inner_loops(body)), key=products)
        kind, suffix = kind_of(loop) or "", args.llvm_suffix
        ideal = [f"{kind} v{sum}.4s, {PRODUCTS[kind]}" for sum in range(30)]
        shares = (products_per_cycle(loop, cpu, suffix) / products_per_cycle(ideal, cpu, suffix) for cpu in CPUS)
        print(f"| {label} | {len(loop)} | {products(loop)} |", " | ".join(f"{share:.0%}" for share in shares), "|")


if __name__ == "__main__":
    main()
