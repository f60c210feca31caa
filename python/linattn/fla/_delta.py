"""The operators that follow the delta rule."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from ._common import Result, delta_beta, gated, offsets, only_hints, per_head, per_key, refuse, shaped, v_first


def _decay(g: Tensor | None, v: Tensor, is_raw: bool, a_log: Tensor | None, dt_bias: Tensor | None) -> Tensor | None:
    if not is_raw:
        if a_log is not None or dt_bias is not None:
            raise ValueError("`A_log` and `dt_bias` need `use_gate_in_kernel`")
        return None if g is None else per_head("g", g, v)
    if g is None or a_log is None:
        raise ValueError("`use_gate_in_kernel` needs `g` and `A_log`")
    bias = 0 if dt_bias is None else shaped("dt_bias", dt_bias, v.shape[2:3]).float()
    return -shaped("A_log", a_log, v.shape[2:3]).float().exp() * softplus(per_head("g", g, v).float() + bias)


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """The delta rule, with `beta` as [B, T, H]."""
    only_hints(kwargs, cu_seqlens)
    cu_seqlens = offsets(cu_seqlens, cu_seqlens_cpu)
    return fused_recurrent_delta_rule(
        q, k, v, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_delta_rule`, with a `beta` of 1 by default."""
    only_hints(kwargs, cu_seqlens)
    return gated(
        (q, k, v),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        beta=delta_beta(beta, v),
        qk_l2norm=use_qk_l2norm_in_kernel,
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """The delta rule with a log decay. `g` and `beta` are [B, T, HV], and v may have a multiple of k's heads.

    `kwargs` may hold `use_gate_in_kernel`, with `A_log` and `dt_bias` as [HV].
    """
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    gate = kwargs.pop("use_gate_in_kernel", False), kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    state_v_first = v_first(state_v_first, kwargs)
    only_hints(kwargs, cu_seqlens)
    return gated(
        (q, k, v),
        scale,
        initial_state,
        output_final_state,
        offsets(cu_seqlens, cu_seqlens_cpu),
        decay=_decay(g, v, *gate),
        beta=delta_beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        qk_l2norm=use_qk_l2norm_in_kernel,
        state_v_first=state_v_first,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_gated_delta_rule`, and with a log decay for each key channel in `gk`, as [B, T, HV, K]."""
    refuse(gv=gv)
    state_v_first = v_first(state_v_first, kwargs)
    only_hints(kwargs, cu_seqlens)
    decay = _decay(g, v, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        decay = per_key("gk", gk, k, v) if decay is None else per_key("gk", gk, k, v).float() + decay[..., None]
    o, state = gated(
        (q, k, v),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        decay=decay,
        beta=delta_beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        qk_l2norm=use_qk_l2norm_in_kernel,
        state_v_first=state_v_first,
    )
    return o.to(v.dtype), state
