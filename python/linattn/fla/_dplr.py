"""The delta rule with a diagonal-plus-low-rank transition, and RWKV-7, which is that rule under other names."""

from typing import Any

from torch import Tensor

from ..torch._operators import dplr_attention
from ._common import Order, Result, offsets, only_hints, per_key, refuse


def fused_recurrent_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """S ← exp(gk)·S + b ⊗ Sᵀa + k ⊗ v. `a`, `b` and `gk` are [B, T, H, K]."""
    only_hints(kwargs, cu_seqlens)
    order = Order(reverse, cu_seqlens)
    o, state = dplr_attention(
        *map(order.tokens, (q, k, v, a, b)),
        decay=order.tokens(per_key("gk", gk, k, v)),
        scale=scale,
        state=None if initial_state is None else order.states(initial_state),
        cu_seqlens=order.cu_seqlens(),
    )
    return order.tokens(o), order.states(state) if output_final_state else None


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
    **kwargs: Any,
) -> Result:
    """As `fused_recurrent_dplr_delta_rule`. `lower_bound` is only a promise about `gk`, which picks fla's kernel."""
    refuse(cp_context=cp_context)
    only_hints(kwargs, cu_seqlens)
    packing = offsets(cu_seqlens, cu_seqlens_cpu)
    return fused_recurrent_dplr_delta_rule(q, k, v, a, b, gk, scale, initial_state, output_final_state, False, packing)


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
    **kwargs: Any,
) -> Result:
    """`chunk_dplr_delta_rule` with the queries `r` and the log decay `w`."""
    kwargs |= {"cu_seqlens": cu_seqlens, "cu_seqlens_cpu": cu_seqlens_cpu, "cp_context": cp_context}
    return chunk_dplr_delta_rule(r, k, v, a, b, w, scale, initial_state, output_final_state, **kwargs)


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_rwkv7`, but with fla's other defaults: a scale of 1/√K, and a final state."""
    return chunk_rwkv7(r, w, k, v, a, b, scale, initial_state, output_final_state, cu_seqlens, **kwargs)
