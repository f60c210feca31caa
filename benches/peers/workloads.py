"""The shapes that are timed, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

EPS = 1e-6
Array = NDArray[Any]
Inputs = dict[str, Array]
Run = Callable[[], Array]


@dataclass(frozen=True)
class Workload:
    kind: str
    batch: int
    tokens: int
    heads: int
    head_dim: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.batch}x{self.tokens}x{self.heads}x{self.head_dim}"

    @classmethod
    def parse(cls, text: str) -> "Workload":
        kind, shape = text.split(":")
        return cls(kind, *map(int, shape.split("x")))

    def neighbours(self) -> list["Workload"]:
        """The shapes that differ in one size, and whose tensors have at most 256 MB."""
        sizes = {
            "head_dim": (8, 24, 63, 80, 112, 256),
            "heads": (1, 3, 32),
            "tokens": (1, 7, 65, 1000),
            "batch": (1, 64),
        }
        changes: list[dict[str, Any]] = [{name: size} for name, values in sizes.items() for size in values]
        varied = (replace(self, **change) for change in changes)
        return [w for w in varied if w != self and w.batch * w.tokens * w.width <= 2**26]

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def flops(self) -> float:
        """The fewest FLOPs that the recurrence needs; chunking earns no credit for extra work."""
        passes = {"gated_delta": 3, "rwkv7": 4}.get(self.kind, 2)
        per_token = 2 * passes * self.heads * self.head_dim**2
        if self.kind == "layer":
            per_token += 8 * self.width**2
        return per_token * self.batch * self.tokens


WORKLOADS = {
    "layer-small": Workload("layer", 32, 256, 4, 32),
    "layer-base": Workload("layer", 8, 1024, 8, 64),
    "layer-long": Workload("layer", 1, 16384, 4, 64),
    "causal": Workload("causal", 4, 2048, 8, 64),
    "bidirectional": Workload("bidirectional", 2, 4800, 8, 32),
    "gated": Workload("gated", 1, 2048, 8, 128),
    "gated-delta": Workload("gated_delta", 1, 2048, 16, 128),
    "gated-delta-step": Workload("gated_delta", 8, 1, 16, 128),
    "rwkv7": Workload("rwkv7", 1, 2048, 16, 64),
}


def make_inputs(w: Workload) -> Inputs:
    rng = np.random.default_rng(0)
    shape = (w.batch, w.tokens, w.heads, w.head_dim)

    def normal(*dims: int) -> Array:
        return rng.standard_normal(dims, dtype=np.float32)

    if w.kind == "layer":
        weights = {n: normal(w.width, w.width) / w.width**0.5 for n in ("wq", "wk", "wv", "wo")}
        return {"x": normal(w.batch, w.tokens, w.width), **weights}
    t = {n: normal(*shape) for n in "qkv"}
    if w.kind == "gated":
        t["decay"] = -np.logaddexp(0, normal(*shape)) / 16
    if w.kind == "gated_delta":
        for n in "qk":
            t[n] /= np.linalg.norm(t[n], axis=-1, keepdims=True)
        t["decay"] = -np.logaddexp(0, normal(*shape[:3])) / 4
        t["beta"] = 1 / (1 + np.exp(-normal(*shape[:3])))
    if w.kind == "rwkv7":
        t["decay"] = -np.exp(np.float32(-0.5)) / (1 + np.exp(-normal(*shape)))
        t["a"] = -t["k"] / np.linalg.norm(t["k"], axis=-1, keepdims=True)
        t["b"] = -t["a"] / (1 + np.exp(-normal(*shape)))
    if "decay" in t:
        t["state"] = normal(w.batch, w.heads, w.head_dim, w.head_dim) / 8
    return t
