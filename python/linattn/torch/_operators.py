"""Our attention operators as `torch.ops.linattn.*`, so that a compiled, exported or traced graph can hold them.

Outside a graph the same code is called directly, which saves each decoding step the dispatcher's time.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _operators
from ._openmp import parked_threads


def is_recording() -> bool:
    """Whether this call becomes part of a graph, and so may not depend on the values in a tensor."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def _gated(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None,
    beta: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    qk_l2norm: bool,
) -> tuple[Tensor, Tensor]:
    with parked_threads(math.prod(v.shape)):
        return _operators.gated_attention(
            q, k, v, decay=decay, beta=beta, scale=scale, qk_l2norm=qk_l2norm, state=state, cu_seqlens=cu_seqlens
        )


def _dplr(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    decay: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    with parked_threads(math.prod(v.shape)):
        return _operators.dplr_attention(q, k, v, a, b, decay=decay, scale=scale, state=state, cu_seqlens=cu_seqlens)


def _linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv: Tensor | None,
    z: Tensor | None,
    key_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    mode: str,
    feature_map: str,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    start = None if kv is None or z is None else _operators.LinearState(kv, z)
    options: dict[str, Any] = {"mode": mode, "feature_map": feature_map, "eps": eps}
    with parked_threads(math.prod(v.shape)):
        out, state = _operators.linear_attention(
            q, k, v, state=start, key_mask=key_mask, cu_seqlens=cu_seqlens, inplace=True, **options
        )
    sums, normalizer = state.sums()
    return out, torch.from_numpy(sums), torch.from_numpy(normalizer)


def _empty_results(q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, key_dim = q.shape
    value_heads, value_dim = v.shape[2:]
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    out = q.new_empty(batch, tokens, torch.sym_max(heads, value_heads), value_dim)
    return out, q.new_empty(sequences, value_heads, key_dim, value_dim, dtype=torch.float32)


def _gated_shapes(
    q: Tensor, k: Tensor, v: Tensor, decay: object, beta: object, state: object, cu_seqlens: Tensor | None, *_: object
) -> tuple[Tensor, Tensor]:
    return _empty_results(q, v, cu_seqlens)


def _linear_shapes(
    q: Tensor, k: Tensor, v: Tensor, kv: object, z: object, key_mask: object, cu_seqlens: Tensor | None, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    out, sums = _empty_results(q, v, cu_seqlens)
    return out, sums, sums.new_empty(sums.shape[:3])


torch.library.custom_op("linattn::gated_attention", _gated, mutates_args=()).register_fake(_gated_shapes)
torch.library.custom_op("linattn::dplr_attention", _dplr, mutates_args=()).register_fake(_gated_shapes)
torch.library.custom_op("linattn::linear_attention", _linear, mutates_args=()).register_fake(_linear_shapes)


def _call(operator: Callable[..., Any], direct: Callable[..., Any], *arguments: object) -> Any:
    if not is_recording():
        return direct(*arguments)
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments):
        raise ValueError("linattn does not compute gradients: call it under torch.no_grad() or torch.inference_mode()")
    return operator(*arguments)


def gated_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `linattn.gated_attention`."""
    arguments = q, k, v, decay, beta, state, cu_seqlens, scale, qk_l2norm
    results: tuple[Tensor, Tensor] = _call(torch.ops.linattn.gated_attention, _gated, *arguments)
    return results


def dplr_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    decay: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """As `linattn.dplr_attention`."""
    arguments = q, k, v, a, b, state, cu_seqlens, decay, scale
    results: tuple[Tensor, Tensor] = _call(torch.ops.linattn.dplr_attention, _dplr, *arguments)
    return results


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    eps: float,
    mode: str = "causal",
    feature_map: str = "elu",
    sums: tuple[Tensor, Tensor] | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `linattn.linear_attention`, but the state goes in and follows the output as its two sums."""
    arguments = q, k, v, *(sums or (None, None)), key_mask, cu_seqlens, mode, feature_map, eps
    results: tuple[Tensor, Tensor, Tensor] = _call(torch.ops.linattn.linear_attention, _linear, *arguments)
    return results
