"""The operators whose state adds each k ⊗ v as it is."""

from typing import Any

import torch
from torch import Tensor

from ._common import (
    LinearResult,
    LinearStart,
    Result,
    gated,
    linear,
    offsets,
    only_hints,
    per_head,
    per_key,
    refuse,
    shaped,
    v_first,
)


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: LinearStart = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> LinearResult:
    """Causal linear attention with no feature map.

    With `normalize`, a state is a pair: [N, H, K, V], and the sum of the keys as [N, 1, H, K].
    """
    only_hints(kwargs, cu_seqlens)
    return linear((q, k, v), scale, initial_state, output_final_state, cu_seqlens, normalize=normalize)


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: LinearStart = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> LinearResult:
    """As `chunk_linear_attn`, but not normalised unless asked."""
    only_hints(kwargs, cu_seqlens)
    return linear(
        (q, k, v), scale, initial_state, output_final_state, cu_seqlens, normalize=normalize, reverse=reverse, out=out
    )


def _head_decay(g: Tensor | None, g_gamma: Tensor | None, v: Tensor) -> Tensor | None:
    if g_gamma is None:
        return None if g is None else per_head("g", g, v)
    fixed = shaped("g_gamma", g_gamma, v.shape[2:3]).float().expand(v.shape[:3])
    return fixed if g is None else per_head("g", g, v) + fixed


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Linear attention with a log decay for each head: `g` as [B, T, H], or `g_gamma` as [H]."""
    only_hints(kwargs, cu_seqlens)
    if g is not None and g_gamma is not None:
        raise ValueError("pass only one of `g` and `g_gamma`")
    decay, cu_seqlens = _head_decay(g, g_gamma, v), offsets(cu_seqlens, cu_seqlens_cpu)
    return gated(
        (q, k, v), scale, initial_state, output_final_state, cu_seqlens, decay=decay, state_v_first=state_v_first
    )


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_simple_gla`. Given both `g` and `g_gamma`, it applies both."""
    state_v_first = v_first(state_v_first, kwargs)
    only_hints(kwargs, cu_seqlens)
    return gated(
        (q, k, v),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        decay=_head_decay(g, g_gamma, v),
        state_v_first=state_v_first,
        reverse=reverse,
        out=out,
    )


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
    **kwargs: Any,
) -> Result:
    """Linear attention with a log decay for each key channel: `g` is [B, T, H, K]."""
    refuse(return_intermediate_states=return_intermediate_states)
    only_hints(kwargs, cu_seqlens)
    decay, cu_seqlens = per_key("g", g, k, v), offsets(cu_seqlens, cu_seqlens_cpu)
    return gated(
        (q, k, v), scale, initial_state, output_final_state, cu_seqlens, decay=decay, state_v_first=state_v_first
    )


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_gla`, whose `g` is `gk` here."""
    refuse(gv=gv)
    state_v_first = v_first(state_v_first, kwargs)
    only_hints(kwargs, cu_seqlens)
    return gated(
        (q, k, v),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        decay=None if gk is None else per_key("gk", gk, k, v),
        state_v_first=state_v_first,
        reverse=reverse,
        out=out,
    )


def _retention_decay(v: Tensor) -> Tensor:
    return torch.log1p(-(2.0 ** (-5.0 - torch.arange(v.shape[2], dtype=torch.float32))))


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """RetNet's attention, in which head h keeps 1 - 2^(-5 - h) of its state at each token."""
    only_hints(kwargs, cu_seqlens)
    decay = _retention_decay(v)
    return chunk_simple_gla(q, k, v, None, decay, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens)


def fused_recurrent_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_retention`."""
    decay, state_v_first = _retention_decay(v), v_first(state_v_first, kwargs)
    return fused_recurrent_simple_gla(
        q,
        k,
        v,
        None,
        decay,
        scale,
        initial_state,
        output_final_state,
        reverse,
        state_v_first,
        cu_seqlens,
        out,
        **kwargs,
    )
