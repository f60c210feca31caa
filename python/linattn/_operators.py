"""The attention operators and the norms."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _linattn
from ._arrays import AnyArray, Array, Integers, counts, float32, floats, in_place, mask, same_kind, same_type
from ._pickles import PICKLE_VERSION, check_pickle_version


class LinearState:
    """What `linear_attention` remembers of each sequence. It can be copied and pickled."""

    __slots__ = ("_native",)

    def __init__(self, kv: AnyArray, z: AnyArray) -> None:
        """Starts from sums made elsewhere: `kv` is [sequences, value heads, K, V], and `z` lacks the last axis."""
        sums, normalizer = float32("kv", kv), float32("z", z)
        if sums.ndim != 4 or normalizer.shape != sums.shape[:3]:
            raise ValueError(f"kv and z must be [N, H, K, V] and [N, H, K], not {sums.shape} and {normalizer.shape}")
        joined = np.concatenate([sums, normalizer[..., None]], -1)
        self._native = _linattn.LinearStates(np.stack([joined, np.zeros_like(joined)], 1), [0] * len(sums))

    @classmethod
    def _wrap(cls, native: _linattn.LinearStates) -> LinearState:
        state = cls.__new__(cls)
        state._native = native
        return state

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(sequences, value heads, K, V)."""
        return self._native.shape()

    def sums(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Copies of Σ φ(k) ⊗ v as [sequences, value heads, K, V], and of Σ φ(k) as [sequences, value heads, K]."""
        joined = self._native.to_array().sum(1)
        return joined[..., :-1].copy(), joined[..., -1].copy()

    def copy(self) -> LinearState:
        """An independent state."""
        return self._wrap(self._native.copy())

    __copy__ = copy

    def __getstate__(self) -> tuple[Any, ...]:
        return PICKLE_VERSION, self._native.to_array(), self._native.tokens()

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        check_pickle_version(pickled[0])
        self._native = _linattn.LinearStates(*pickled[1:])

    def __repr__(self) -> str:
        return f"<linattn.LinearState of shape {self.shape}>"


def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mode: Literal["causal", "strict", "bidirectional"] = "causal",
    feature_map: Literal["elu", "relu", "identity"] = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    state: LinearState | None = None,
    key_mask: AnyArray | None = None,
    cu_seqlens: Integers | None = None,
    inplace: bool = False,
) -> tuple[Array, LinearState]:
    """Computes φ(q)·S / (φ(q)·z + eps), with S = Σ φ(k) ⊗ v and z = Σ φ(k) over the keys that a token sees.

    Args:
        q: [batch, tokens, heads, K].
        k: [batch, keys, heads, K]. Keys and tokens may differ in number only in bidirectional mode.
        v: [batch, keys, heads, V]. Either q or v may have a multiple of k's heads.
        mode: A token sees the keys up to its own, those before its own, or all.
        feature_map: φ. "elu" is ELU + 1.
        normalize: Whether to divide.
        eps: Added to the divisor.
        state: What earlier calls have seen.
        key_mask: [batch, keys], true for real keys.
        cu_seqlens: Offsets from 0 to `tokens`, which divide a batch of one into sequences.
        inplace: Changes `state` and returns it, and so saves a copy.

    Returns:
        The output as [batch, tokens, the most heads, V], of q's kind and type, and the new state.
    """
    if state is not None and not isinstance(state, LinearState):
        raise TypeError(f"state must be a LinearState, not {type(state).__name__}")
    out, native = _linattn.linear_attention(
        (floats("q", q), floats("k", k), floats("v", v), counts("cu_seqlens", cu_seqlens)),
        (mode, feature_map, normalize, eps),
        None if key_mask is None else mask("key_mask", key_mask),
        None if state is None else state._native if inplace else state._native.copy(),
    )
    return same_type(out, q), state if inplace and state is not None else LinearState._wrap(native)


def gated_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    decay: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    state: Array | None = None,
    cu_seqlens: Integers | None = None,
    inplace: bool = False,
) -> tuple[Array, Array]:
    """For each token: S ← exp(decay)·S, then S ← S + k ⊗ u, and the output is scale·Sᵀq.

    u is v or, with `beta`, the delta rule's beta·(v - Sᵀk).

    Args:
        q: [batch, tokens, heads, K].
        k: [batch, tokens, heads, K].
        v: [batch, tokens, heads, V]. Either q or v may have a multiple of k's heads.
        decay: Logarithms, as [batch, tokens, value heads] or [batch, tokens, value heads, K].
        beta: [batch, tokens, value heads] or [batch, tokens, 1].
        scale: By default 1/√K.
        qk_l2norm: First divides q and k by √(Σx² + 1e-6).
        state: [sequences, value heads, K, V]. By default zeros.
        cu_seqlens: Offsets from 0 to `tokens`, which divide a batch of one into sequences.
        inplace: Changes `state`, which must be contiguous float32, and returns it.

    Returns:
        The output as [batch, tokens, the most heads, V], of q's kind and type, and the new state as float32.
    """
    return _gated((q, k, v), (scale, qk_l2norm), (decay, beta), None, state, cu_seqlens, inplace)


def dplr_attention(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    *,
    decay: Array | None = None,
    scale: float | None = None,
    state: Array | None = None,
    cu_seqlens: Integers | None = None,
    inplace: bool = False,
) -> tuple[Array, Array]:
    """For each token: S ← exp(decay)·S + b ⊗ Sᵀa + k ⊗ v, and the output is scale·Sᵀq.

    The transition is a diagonal plus a low-rank matrix (DPLR), as in RWKV-7. `a` and `b` are
    [batch, tokens, value heads, K], and q may not have more heads than v. The rest is as in `gated_attention`.
    """
    return _gated((q, k, v), (scale, False), (decay, None), (a, b), state, cu_seqlens, inplace)


def _gated(
    qkv: tuple[Array, Array, Array],
    options: tuple[float | None, bool],
    gates: tuple[Array | None, Array | None],
    rank_one: tuple[Array, Array] | None,
    state: Array | None,
    cu_seqlens: Integers | None,
    inplace: bool,
) -> tuple[Array, Array]:
    (q, k, v), (decay, beta) = qkv, gates
    out, new_state = _linattn.gated_attention(
        (floats("q", q), floats("k", k), floats("v", v), counts("cu_seqlens", cu_seqlens)),
        options,
        (None if decay is None else floats("decay", decay), None if beta is None else floats("beta", beta)),
        None if rank_one is None else (floats("a", rank_one[0]), floats("b", rank_one[1])),
        None if state is None else in_place("state", state) if inplace else float32("state", state),
        inplace,
    )
    return same_type(out, q), state if inplace and state is not None else same_kind(new_state, q)


def rms_norm(x: Array, weight: Array, eps: float = 1e-6) -> Array:
    """x / √(mean(x²) + eps) · weight. `x` and the result are [..., width], and `weight` is [width]."""
    y: Array = same_type(_linattn.norm(floats("x", x), float32("weight", weight), None, eps, False), x)
    return y


def layer_norm(x: Array, weight: Array, bias: Array | None = None, eps: float = 1e-5) -> Array:
    """(x - mean(x)) / √(variance(x) + eps) · weight + bias. `x` and the result are [..., width], the others [width]."""
    shift = None if bias is None else float32("bias", bias)
    y: Array = same_type(_linattn.norm(floats("x", x), float32("weight", weight), shift, eps, True), x)
    return y
