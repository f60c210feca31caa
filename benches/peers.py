"""Times one layer in linattn and in PyTorch, taking turns, and checks that they agree.

pip install numpy safetensors torch
cargo build --release && python3 benches/peers.py
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional

PROGRAM = Path(__file__).parent.parent / "target/release/linattn"
BATCH, TOKENS, WIDTH, HEADS = 8, 1024, 512, 8
ROUNDS = 15


def torch_layer(x: torch.Tensor, weights: dict[str, torch.Tensor], chunk: int) -> torch.Tensor:
    """Chunked causal attention. A column of ones beside the values sums the normaliser."""
    q, k, v = (functional.linear(x, weights[f"{n}_proj.weight"]).unflatten(-1, (HEADS, -1)) for n in "qkv")
    mapped = (functional.elu(q) + 1, functional.elu(k) + 1, functional.pad(v, (0, 1), value=1.0))
    state = x.new_zeros(BATCH, HEADS, q.shape[-1], v.shape[-1] + 1)
    parts = []
    for queries, keys, values in zip(*(t.transpose(1, 2).split(chunk, 2) for t in mapped), strict=True):
        sums = queries @ state + (queries @ keys.mT).tril_() @ values
        state += keys.mT @ values
        parts.append((sums[..., :-1] / (sums[..., -1:] + 1e-6)).transpose(1, 2))
    return functional.linear(torch.cat(parts, 1).flatten(2), weights["o_proj.weight"])


def time_torch(x: torch.Tensor, weights: dict[str, torch.Tensor], chunk: int) -> float:
    started = time.perf_counter()
    torch_layer(x, weights, chunk)
    return (time.perf_counter() - started) * 1e3


def time_linattn(folder: str, backend: str, expected: torch.Tensor) -> float:
    command = [str(PROGRAM), "run", ".", "--input", "x.npy", "--output", "y.npy", "--backend", backend]
    report = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    if not (torch.from_numpy(np.load(Path(folder, "y.npy"))) - expected).abs().max() <= 1e-4 * expected.abs().max():
        sys.exit(f"{backend} differs from PyTorch")
    return float(re.findall(r"([\d.]+) ms in the model", report)[0])


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(BATCH, TOKENS, WIDTH)
    weights = {f"{n}_proj.weight": torch.randn(WIDTH, WIDTH) / WIDTH**0.5 for n in "qkvo"}
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": "linattn", "d_model": WIDTH, "n_heads": HEADS}
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(weights, f"{folder}/model.safetensors")
        np.save(f"{folder}/x.npy", x.numpy())

        contenders: dict[str, Callable[[], float]] = {}
        for backend in json.loads(subprocess.check_output([PROGRAM, "info", "--json"]))["backends"]:
            contenders[f"linattn, {backend}"] = partial(time_linattn, folder, backend, torch_layer(x, weights, 64))
        for chunk in (32, 64):
            contenders[f"PyTorch {torch.__version__}, chunks of {chunk}"] = partial(time_torch, x, weights, chunk)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, run in contenders.items():
                time.sleep(0.1)  # The last contender's threads may still be spinning.
                times[name].append(run())

    print("| layer | best ms | median ms |\n|---|--:|--:|")
    for name, milliseconds in times.items():
        print(f"| {name} | {min(milliseconds):.0f} | {statistics.median(milliseconds):.0f} |")


if __name__ == "__main__":
    main()
