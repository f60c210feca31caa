"""Inputs, and answers in float64 that share nothing with the engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
CASES = ROOT / os.environ.get("LINATTN_CASES", "../shared/cases")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def qkv(batch=2, tokens=37, heads=3, key_dim=24, value_dim=20):
    widths = (key_dim, key_dim, value_dim)
    return [normal(batch, tokens, heads, width, seed=seed) / 4 for seed, width in enumerate(widths)]


def log_decay(*shape):
    return -np.abs(normal(*shape, seed=3)) / 4


def unit_interval(*shape):
    return np.random.default_rng(4).random(shape, np.float32)


def as_float64(x):
    return x.double().numpy() if hasattr(x, "double") else np.asarray(x).astype(np.float64)


def assert_close(got, expected, tolerance=1e-5):
    got, expected = as_float64(got), as_float64(expected)
    assert got.shape == expected.shape
    assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()


def linear_oracle(q, k, v, mode="causal", feature_map="elu", normalize=True, eps=1e-6, key_mask=None):
    maps = {"elu": lambda x: np.where(x > 0, x + 1, np.exp(x)), "relu": lambda x: x.clip(0), "identity": lambda x: x}
    q, k, v = map(as_float64, (q, k, v))
    scores = np.einsum("bthk,bshk->bhts", maps[feature_map](q), maps[feature_map](k))
    if mode != "bidirectional":
        scores = np.tril(scores, -1 if mode == "strict" else 0)
    if key_mask is not None:
        scores = scores * key_mask[:, None, None]
    if normalize:
        scores = scores / (scores.sum(-1, keepdims=True) + eps)
    return np.einsum("bhts,bshv->bthv", scores, v)


def gated_oracle(q, k, v, decay=None, beta=None, scale=None, qk_l2norm=False, state=None, a=None, b=None):
    q, k, v = map(as_float64, (q, k, v))
    if qk_l2norm:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat(v.shape[2] // x.shape[2], 2) for x in (q, k))
    batch, tokens, heads, key_dim = k.shape
    state = np.zeros((batch, heads, key_dim, v.shape[-1])) if state is None else as_float64(state)
    out = np.empty_like(v)
    for t in range(tokens):
        moved = 0 if a is None else np.einsum("bhj,bhk,bhkv->bhjv", as_float64(b[:, t]), as_float64(a[:, t]), state)
        if decay is not None:
            state = state * np.exp(as_float64(decay[:, t])).reshape(batch, heads, -1, 1)
        state = state + moved
        update = v[:, t]
        if beta is not None:
            update = as_float64(beta[:, t])[..., None] * (update - np.einsum("bhkv,bhk->bhv", state, k[:, t]))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        out[:, t] = np.einsum("bhkv,bhk->bhv", state, q[:, t])
    return out * (key_dim**-0.5 if scale is None else scale), state


def layer_weights(seed=0):
    return {f"{name}_proj.weight": normal(32, 32, seed=4 * seed + at) / 6 for at, name in enumerate("qkvo")}


def write_layer(folder, seed=0, **config):
    """One attention layer of width 32 with 4 heads."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "linattn", "d_model": 32, "n_heads": 4, **config}))
    save_file(layer_weights(seed), folder / "model.safetensors")
    return folder


def run_python(code, *arguments, cwd=None, **environment):
    """What a fresh interpreter prints. It can import this module."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
