"""Times the drawing of a token from Qwen3.5's vocabulary, as a share of a decoding step of the 0.8B model.

pip install . gguf llama-cpp-python
python3 benches/llama/sampling.py

A model that is little but its vocabulary generates with each setting, and takes the same steps without sampling. The
difference includes turning the token into text. Random weights give a flat distribution, which is the slowest kind.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from random_gguf import random_gguf

import linattn

TOKENS, TURNS = 50, 21
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.7},
    "top-p": {"top_p": 0.8},
    "min-p": {"min_p": 0.05},
    "top-k, top-p and a penalty": {"top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    "top-p with 20 log-probabilities": {"top_p": 0.8, "logprobs": 20},
}


def load(shape: str) -> linattn.LanguageModel:
    model = linattn.load(random_gguf(shape, "q4_k_m", chat=True))
    assert isinstance(model, linattn.LanguageModel)
    return model


def take_steps(model: linattn.LanguageModel) -> None:
    states, ids = [model.new_state()], np.zeros((1, 1), np.int64)
    for _ in range(TOKENS):
        model.advance(ids, states, output="last_logits", inplace=True)


def generate(model: linattn.LanguageModel, options: dict[str, Any]) -> None:
    [completion] = model.complete(["a"], max_tokens=TOKENS, seed=1, draft="off", **options)
    assert len(completion.ids) == TOKENS


def seconds_per_token(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return (time.perf_counter() - started) / TOKENS


def main() -> None:
    whole, small = load("qwen-0.8b"), load("qwen-vocabulary")
    step = min(seconds_per_token(lambda: take_steps(whole)) for _ in range(3))
    print(f"A step takes {step * 1e3:.1f} ms.\n\n| sampling | µs | share of a step |\n|---|--:|--:|")
    for name, options in SETTINGS.items():
        runs = functools.partial(generate, small, options), functools.partial(take_steps, small)
        cost = statistics.median(seconds_per_token(runs[0]) - seconds_per_token(runs[1]) for _ in range(TURNS))
        print(f"| {name} | {cost * 1e6:.0f} | {cost / step:.1%} |")


if __name__ == "__main__":
    main()
