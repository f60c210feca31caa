"""How far each engine's predictions on quantised GGUF files are from those of the float model.

python3 benches/llama/divergence.py FLOAT_MODEL TEXT FILE.gguf ...

It prints the mean KL divergence in nats, over the first 2,048 tokens of the text in runs of 512.
"""

import argparse
from pathlib import Path

import numpy as np
from engines import BATCH, Array, Engine, Linattn, LlamaCpp

import linattn


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def divergence(engine: Engine, runs: Array, expected: list[Array]) -> float:
    means = []
    for run, p in zip(runs, expected, strict=True):
        engine.start(1, BATCH)
        means.append((np.exp(p) * (p - log_softmax(engine.advance(run[None], every=True)))).sum(-1).mean())
    engine.close()
    return float(np.mean(means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()

    model, threads = linattn.load(args.model, precision="exact"), linattn.get_num_threads()
    assert isinstance(model, linattn.LanguageModel)
    runs = np.reshape(model.encode(args.text.read_text("utf-8"))[: 4 * BATCH], (4, BATCH))
    expected = [log_softmax(np.asarray(model.forward(run))) for run in runs]
    print("| file | llama.cpp | linattn | ratio |\n|---|--:|--:|--:|")
    for path in args.files:
        theirs, ours = (divergence(engine(path, threads), runs, expected) for engine in (LlamaCpp, Linattn))
        print(f"| {path.name} | {theirs:.4f} | {ours:.4f} | {ours / theirs:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
