"""Load time and peak memory of two language models of about 340M parameters, with random bf16 weights.

    python benches/language_models.py FOLDER

It writes the checkpoints into FOLDER/gla and FOLDER/gated_deltanet unless they are there, and prints
a Markdown table. `linattn bench FOLDER/gla` then gives the speeds.
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

Shapes = dict[str, tuple[int, ...]]

HEADS = 4
TAPS = 4


def write_checkpoint(folder: Path, fields: dict[str, object], attention: Shapes, width: int, layers: int) -> None:
    """Writes a model whose attention layers have these config fields and tensors."""
    vocab, wide = width * 125 // 4, width * 11 // 4
    block = {f"attn.{name}": shape for name, shape in attention.items()}
    block |= {"attn_norm.weight": (width,), "mlp_norm.weight": (width,), "mlp.down_proj.weight": (width, wide)}
    block |= {f"mlp.{name}_proj.weight": (wide, width) for name in ("gate", "up")}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= {
        "model.embeddings.weight": (vocab, width),
        "model.norm.weight": (width,),
        "lm_head.weight": (vocab, width),
    }

    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        if "norm" in name:
            values[:] = 1 + values / 10
        elif name.endswith("dt_bias"):
            # With fla's initial values, a head forgets over tens to thousands of tokens.
            values -= 4.6
        elif len(shape) > 1:
            values /= shape[-1] ** 0.5
        tensors[name] = values.astype(ml_dtypes.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    sizes = {"hidden_size": width, "intermediate_size": wide, "num_hidden_layers": layers, "vocab_size": vocab}
    (folder / "config.json").write_text(json.dumps(fields | sizes | {"num_heads": HEADS}, indent=2))


def write_gla(folder: Path, width: int = 1024, layers: int = 21) -> None:
    """By default, 336M parameters."""
    attention: Shapes = {f"{name}_proj.weight": (width // 2, width) for name in "qk"}
    attention |= {f"{name}_proj.weight": (width, width) for name in "vgo"}
    attention |= {
        "gk_proj.0.weight": (16, width),
        "gk_proj.1.weight": (width // 2, 16),
        "gk_proj.1.bias": (width // 2,),
    }
    attention["g_norm_swish_gate.weight"] = (width // HEADS,)
    write_checkpoint(folder, {"model_type": "gla"}, attention, width, layers)


def write_gated_deltanet(folder: Path, width: int = 1024, layers: int = 20) -> None:
    """By default, 344M parameters."""
    attention: Shapes = {f"{name}_proj.weight": (width, width) for name in "qkvgo"}
    attention |= {f"{name}_conv1d.weight": (width, 1, TAPS) for name in "qkv"}
    attention |= {f"{name}_proj.weight": (HEADS, width) for name in "ab"}
    attention |= {"A_log": (HEADS,), "dt_bias": (HEADS,), "o_norm.weight": (width // HEADS,)}
    fields = {"model_type": "gated_deltanet", "head_dim": width // HEADS, "expand_v": 1, "conv_size": TAPS}
    write_checkpoint(folder, fields, attention, width, layers)


def measure(folder: Path, tokens: int) -> tuple[float, int]:
    """The seconds that loading takes, and this process's peak resident bytes. It needs Linux."""
    import linattn

    ids = np.random.default_rng(0).integers(json.loads((folder / "config.json").read_text())["vocab_size"], size=tokens)
    started = time.perf_counter()
    model = linattn.load(folder)
    seconds = time.perf_counter() - started
    assert isinstance(model, linattn.LanguageModel)
    assert np.isfinite(model.log_likelihoods(ids)).all()
    # Unlike getrusage, this does not count the parent's memory from before exec.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return seconds, int(peak.split()[1]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=1024, help="of new checkpoints; a multiple of 8")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 10000])
    args = parser.parse_args()

    print("| model | weights | load time |", " | ".join(f"peak at {count:,} tokens" for count in args.tokens), "|")
    print("|---|" + "--:|" * (2 + len(args.tokens)))
    for name, write in (("gla", write_gla), ("gated_deltanet", write_gated_deltanet)):
        folder = args.folder / name
        if not (folder / "config.json").exists():
            write(folder, args.width)
        weights = (folder / "model.safetensors").stat().st_size
        # Each measurement has a fresh process.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            results = [pool.apply(measure, (folder, count)) for count in args.tokens]
        peaks = " | ".join(f"{peak / 1e6:.0f} MB ({peak / weights:.2f}×)" for _, peak in results)
        print(f"| {name} | {weights / 1e6:.0f} MB | {min(seconds for seconds, _ in results):.2f} s | {peaks} |")


if __name__ == "__main__":
    main()
