"""What a switched layer of transformers calls in place of the library's functions, whose arguments these share.

Layers pass on all of the model's keyword arguments, so those that no function names are passed over here too.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from ._operators import gated_attention


def _refuse_packing(model_kwargs: dict[str, object]) -> None:
    # transformers refuses this on a CPU too: its convolution would run across the sequences' ends.
    if model_kwargs.get("cu_seqlens") is not None or model_kwargs.get("seq_idx") is not None:
        raise ValueError("packed sequences are not supported: pad them instead")


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    chunk_size: int | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **model_kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, or KDA if `g` has a decay for each key channel."""
    _refuse_packing(model_kwargs)
    q, k, v = map(_dense_rows, (query, key, value))
    out, state = gated_attention(q, k, v, decay=g, beta=beta, qk_l2norm=use_qk_l2norm_in_kernel, state=initial_state)
    return out, state if output_final_state else None


def mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **model_kwargs: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Gated attention with C for queries, B for keys, dt·x for values and dt·A for each head's log decay.

    x is [batch, tokens, heads, V], B and C are [batch, tokens, groups, K], and a state is [batch, heads, V, K].
    """
    _refuse_packing(model_kwargs)
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias.float()
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    x = hidden_states.float()
    q, k, v = map(_dense_rows, (C.float(), B, x * dt[..., None]))
    start = None if initial_states is None else initial_states.mT.contiguous()
    out, state = gated_attention(q, k, v, decay=dt * A.float(), scale=1.0, state=start)
    if D is not None:
        out = out.addcmul(x, D.float()[:, None])
    # The cache keeps the strides of this view, so decoding steps have nothing to transpose.
    return (out, state.mT) if return_final_states else out


def mamba2_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **model_kwargs: object,
) -> Tensor:
    """One token of the scan, which changes `state`. dt, A, D and dt_bias come with each head's value repeated."""
    _refuse_packing(model_kwargs)
    out, new_state = mamba2_scan(
        hidden_states[:, None],
        dt[:, None, :, 0],
        A[:, 0, 0],
        B[:, None],
        C[:, None],
        D=None if D is None else D[:, 0],
        dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state,
        dt_softplus=dt_softplus,
        dt_limit=(-math.inf, math.inf),
        return_final_states=True,
    )
    state.copy_(new_state)
    return (out[:, 0] if z is None else out[:, 0] * functional.silu(z)).to(hidden_states.dtype)


def convolution(
    original: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """The causal convolution of [batch, channels, tokens], with channels last in memory.

    The projection before it and our operator after it both have that layout, and conv1d would transpose twice.
    """
    if options.get("activation") != "silu" or options.get("dilation", 1) != 1 or options.get("seq_idx") is not None:
        return original(x, weight, bias, **options)
    image = x.to(weight.dtype).mT.contiguous()[:, None].permute(0, 3, 1, 2)
    y = functional.conv2d(image, weight[:, None, None], bias, padding=(0, weight.shape[-1] - 1), groups=len(weight))
    return functional.silu(y, inplace=True)[:, :, 0, : x.shape[-1]].to(x.dtype)
