"""The weight cache as a user sets it up. The library's own tests have its faults and its bound."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import linattn

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no weight cache")

# Four such matrices are just over 128 MiB.
WIDTH = 2912


def test_a_large_model_gets_a_copy_where_the_environment_says(tmp_path, monkeypatch, layer_folder):
    rng = np.random.default_rng(0)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "linattn", "d_model": WIDTH, "n_heads": 91}))
    weights = {f"{name}_proj.weight": rng.random((WIDTH, WIDTH), np.float32) / WIDTH for name in "qkvo"}
    save_file(weights, tmp_path / "model.safetensors")
    x = rng.random((3, WIDTH), np.float32)

    def copies():
        return [path.parent.relative_to(tmp_path).as_posix() for path in sorted(tmp_path.rglob("*.linattn-weights"))]

    monkeypatch.delenv("LINATTN_WEIGHT_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setenv("LINATTN_WEIGHT_CACHE_GB", "0.1")
    plain = linattn.load(tmp_path)
    expected, state = plain.advance(x, plain.new_state())
    monkeypatch.delenv("LINATTN_WEIGHT_CACHE_GB")
    linattn.load(layer_folder)
    assert copies() == []

    for _ in range(2):
        model = linattn.load(tmp_path)
        assert np.array_equal(model.forward(x), expected)
        # It has the same fingerprint.
        model.step(x[0], state)
    assert copies() == ["caches/linattn/weights"]

    monkeypatch.setenv("LINATTN_WEIGHT_CACHE", str(tmp_path / "named"))
    linattn.load(tmp_path)
    assert copies() == ["caches/linattn/weights", "named"]

    monkeypatch.setenv("LINATTN_WEIGHT_CACHE_GB", "ten")
    with pytest.raises(ValueError, match="LINATTN_WEIGHT_CACHE_GB must be a number"):
        linattn.load(tmp_path)
