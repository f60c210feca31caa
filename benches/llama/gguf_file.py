"""Writes random tensors into a GGUF file. Their blocks are drawn from a small pool that ggml's own quantiser made."""

import ctypes
import functools
import importlib.resources
import os
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray


@functools.cache
def pool(kind: Type, fan_in: int) -> NDArray[np.uint8]:
    """[blocks, bytes] of normal weights with variance 1 / fan_in."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    x = np.random.default_rng(fan_in).standard_normal((1024, 256), np.float32) / np.float32(fan_in**0.5)
    packed = np.empty((x.size // block, size), np.uint8)
    library = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or str(importlib.resources.files("llama_cpp") / "lib"))
    quantise = ctypes.CDLL(str(library / "libggml-base.so")).ggml_quantize_chunk
    pointer, long = ctypes.c_void_p, ctypes.c_int64
    quantise(kind.value, pointer(x.ctypes.data), pointer(packed.ctypes.data), long(0), long(1024), long(256), None)
    return packed.reshape(-1, size * max(1, 32 // block))


class File:
    def __init__(self, path: Path, architecture: str, storage: str) -> None:
        self.out, self.storage, self.rng = gguf.GGUFWriter(path, architecture), storage, np.random.default_rng(0)

    def type_of(self, name: str) -> Type:
        """The mix of types that llama.cpp's quantiser gives a file of this name."""
        if self.storage in ("bf16", "f16", "q8_0"):
            return Type[self.storage.upper()]
        if name in ("token_embd", "output"):
            return Type.Q6_K
        if self.storage != "q4_k_m":
            return Type[self.storage.upper()]
        _, layer, role = name.split(".", 2)
        if role in ("ffn_down", "ffn_down_exps", "attn_v") and int(layer) // 4 % 2 == int(layer) % 2:
            return Type.Q6_K
        return Type.Q5_K if role == "attn_qkv" else Type.Q4_K

    def matrix(self, name: str, *shape: int) -> None:
        kind = self.type_of(name)
        if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = Type.Q8_0
        blocks = pool(kind, shape[-1])
        drawn = self.rng.integers(len(blocks), size=np.prod(shape) // max(32, gguf.GGML_QUANT_SIZES[kind][0]))
        self.out.add_tensor(name + ".weight", blocks[drawn].reshape(*shape[:-1], -1), raw_dtype=kind)

    def floats(self, name: str, low: float, high: float, *shape: int) -> None:
        self.out.add_tensor(name, self.rng.uniform(low, high, shape).astype(np.float32))

    def norm(self, name: str, *shape: int) -> None:
        self.floats(name + ".weight", 0.8, 1.2, *shape)

    def mlp(self, at: str, suffix: str, width: int, ffn: int, *experts: int) -> None:
        self.matrix(f"{at}ffn_gate{suffix}", *experts, ffn, width)
        self.matrix(f"{at}ffn_up{suffix}", *experts, ffn, width)
        self.matrix(f"{at}ffn_down{suffix}", *experts, width, ffn)

    def attention(self, at: str, width: int, queries: int, keys: int) -> None:
        self.matrix(at + "attn_q", queries, width)
        self.matrix(at + "attn_k", keys, width)
        self.matrix(at + "attn_v", keys, width)
        self.matrix(at + "attn_output", width, queries)
