"""Kimi's delta attention: the delta rule with a decay for each key channel."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from ._common import Result, delta_beta, gated, offsets, only_hints, per_key, refuse, shaped, v_first


def _decay(g: Tensor, is_raw: bool, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    if not is_raw:
        if a_log is not None or dt_bias is not None:
            raise ValueError("`A_log` and `dt_bias` need `use_gate_in_kernel`")
        return g
    heads, key_dim = g.shape[2:]
    raw = g.float()
    if dt_bias is not None:
        raw = raw + shaped("dt_bias", dt_bias.flatten(), (heads * key_dim,)).float().view(heads, key_dim)
    rate = 1.0 if a_log is None else shaped("A_log", a_log.flatten(), (heads,)).float().exp()[:, None]
    return -rate * softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """`g` is the log decay as [B, T, HV, K], `beta` is [B, T, HV], and v may have a multiple of k's heads.

    With `use_gate_in_kernel` the log decay is -exp(A_log)·softplus(g + dt_bias) or, given a `lower_bound`,
    lower_bound·sigmoid(exp(A_log)·(g + dt_bias)). `kwargs` may hold `A_log` as [HV] and `dt_bias` as [HV·K].
    """
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("`safe_gate` with `use_gate_in_kernel` needs `lower_bound`")
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    state_v_first = v_first(state_v_first, kwargs)
    only_hints(kwargs, cu_seqlens)
    return gated(
        (q, k, v),
        scale,
        initial_state,
        output_final_state,
        offsets(cu_seqlens, cu_seqlens_cpu),
        decay=_decay(per_key("g", g, k, v), use_gate_in_kernel, a_log, dt_bias, lower_bound),
        beta=delta_beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        qk_l2norm=use_qk_l2norm_in_kernel,
        state_v_first=state_v_first,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_kda`, but the output has v's type."""
    state_v_first = v_first(state_v_first, kwargs)
    only_hints(kwargs, cu_seqlens)
    o, state = gated(
        (q, k, v),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        decay=_decay(per_key("g", g, k, v), use_gate_in_kernel, A_log, dt_bias, lower_bound),
        beta=delta_beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        qk_l2norm=use_qk_l2norm_in_kernel,
        state_v_first=state_v_first,
    )
    return o.to(v.dtype), state
