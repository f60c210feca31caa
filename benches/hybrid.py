"""Times a model of Qwen3.5-0.8B's shape, with random bf16 weights, beside transformers in f32, and measures its memory.

    python3 benches/hybrid.py FOLDER

It writes the checkpoint into FOLDER unless it is there. `linattn bench FOLDER` then gives the shares of the
hardware's limits.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from language_models import measure

import linattn

SIZES = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
# Six softmax layers keep a key and a value of 256 floats for each of two heads.
CACHE_BYTES_PER_TOKEN = 6 * 2 * 2 * 256 * 4
PROMPT, STEPS = 512, 16


def write_checkpoint(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SIZES)).bfloat16().save_pretrained(folder)


def rates(advance: Callable[[Any, Any], tuple[Any, Any]], state: Any) -> tuple[float, float, Any]:
    """The tokens a second of a prompt and of the steps after it, and the last logits."""
    ids = np.random.default_rng(0).integers(SIZES["vocab_size"], size=PROMPT + STEPS)
    started = time.perf_counter()
    logits, state = advance(ids[:PROMPT], state)
    middle = time.perf_counter()
    for token in ids[PROMPT:]:
        logits, state = advance(token[None], state)
    return PROMPT / (middle - started), STEPS / (time.perf_counter() - middle), logits


def compare(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    ours = linattn.load(folder)
    assert isinstance(ours, linattn.LanguageModel)

    def with_transformers(ids: Any, cache: Any) -> tuple[Any, Any]:
        result = theirs(torch.from_numpy(ids)[None], past_key_values=cache, use_cache=True, logits_to_keep=1)
        return result.logits.numpy().ravel(), result.past_key_values

    def with_linattn(ids: Any, state: Any) -> tuple[Any, Any]:
        return ours.advance(ids, state, output="last_logits", inplace=True)

    turns = [(rates(with_transformers, None), rates(with_linattn, ours.new_state())) for _ in range(4)][1:]
    expected, got = (result[2] for result in turns[0])
    assert np.abs(got - expected).max() < 1e-3 * np.abs(expected).max()
    print("| tokens/s | transformers | linattn | ratio |\n|---|--:|--:|--:|")
    for index, task in enumerate(["prefill", "decoding"]):
        slow, fast = (statistics.median(turn[who][index] for turn in turns) for who in (0, 1))
        print(f"| {task} | {slow:.1f} | {fast:.1f} | {fast / slow:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    # Each step has a fresh process.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        if not (folder / "config.json").exists():
            pool.apply(write_checkpoint, (folder,))
        weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        for tokens in (500, 5000):
            _, peak = pool.apply(measure, (folder, tokens))
            ratio = peak / (weights + tokens * CACHE_BYTES_PER_TOKEN)
            print(f"{tokens:,} tokens: a peak of {peak / 1e6:.0f} MB, {ratio:.2f}× the weights and the cache")
    compare(folder)


if __name__ == "__main__":
    main()
