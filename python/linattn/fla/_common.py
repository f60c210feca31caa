"""flash-linear-attention's conventions, in terms of our operators."""

import warnings
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._arrays import integers
from ..torch._operators import gated_attention, is_recording, linear_attention

Result: TypeAlias = tuple[Tensor, Tensor | None]
LinearStart: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None
LinearResult: TypeAlias = tuple[Tensor, Tensor | tuple[Tensor | None, Tensor] | None]

#: What fla adds to its normaliser, after scaling that.
_EPS = 1e-10

#: Arguments that only tell fla how to run its kernels.
_HINTS = ("chunk_indices", "chunk_size", "disable_recompute", "max_num_seqs", "safe_gate", "use_graph")
#: Arguments that would change the result, unless they are None or False.
_UNSUPPORTED = ("cp_context", "head_first", "return_intermediate_states")


def refuse(**arguments: object) -> None:
    """Fails if any of these, which default to None or False, was given."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"linattn.fla does not support `{name}`")


def only_hints(kwargs: dict[str, Any], cu_seqlens: Tensor | None) -> None:
    """Fails unless the result is the same without `kwargs`."""
    refuse(**{name: kwargs.get(name) for name in _UNSUPPORTED})
    offsets(cu_seqlens, kwargs.get("cu_seqlens_cpu"))
    if unknown := [f"`{name}`" for name in kwargs if name not in (*_HINTS, *_UNSUPPORTED, "cu_seqlens_cpu")]:
        raise TypeError(f"linattn.fla does not support {', '.join(unknown)}")


def v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    """`state_v_first`, which is taken out of `kwargs` if it is there under its old name."""
    if "transpose_state_layout" in kwargs:
        if state_v_first:
            raise ValueError("`transpose_state_layout` is the old name of `state_v_first`: pass only one")
        warnings.warn("`transpose_state_layout` is now `state_v_first`", DeprecationWarning, stacklevel=3)
        state_v_first = kwargs.pop("transpose_state_layout")
    return state_v_first


def offsets(cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None) -> Tensor | None:
    if cu_seqlens_cpu is None or (cu_seqlens is not None and is_recording()):
        return cu_seqlens
    if cu_seqlens is None or cu_seqlens.tolist() != cu_seqlens_cpu.tolist():
        raise ValueError("`cu_seqlens_cpu` must be a copy of `cu_seqlens`")
    return cu_seqlens


def shaped(name: str, gate: Tensor, shape: tuple[int, ...]) -> Tensor:
    if gate.shape != shape:
        raise ValueError(f"{name}: expected shape {list(shape)}, found {list(gate.shape)}")
    return gate


def per_head(name: str, gate: Tensor, v: Tensor) -> Tensor:
    return shaped(name, gate, v.shape[:3])


def per_key(name: str, gate: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return shaped(name, gate, (*v.shape[:3], k.shape[-1]))


def delta_beta(beta: Tensor | None, v: Tensor, use_sigmoid: bool = False, allow_neg_eigval: bool = False) -> Tensor:
    if allow_neg_eigval and not use_sigmoid:
        raise ValueError("`allow_neg_eigval` needs `use_beta_sigmoid_in_kernel`")
    beta = torch.ones(v.shape[:3]) if beta is None else per_head("beta", beta, v)
    return beta.float().sigmoid() * (2 if allow_neg_eigval else 1) if use_sigmoid else beta


@dataclass(frozen=True)
class Order:
    """Runs time backwards, if asked, by flipping what goes in and what comes out."""

    reverse: bool
    packing: Tensor | None

    def tokens(self, x: Tensor) -> Tensor:
        return x.flip(1) if self.reverse else x

    def states(self, x: Tensor) -> Tensor:
        # Flipping packed tokens also turns the order of their sequences round.
        return x.flip(0) if self.reverse and self.packing is not None else x

    def cu_seqlens(self) -> Tensor | None:
        if not self.reverse or self.packing is None:
            return self.packing
        given = self.packing if is_recording() else torch.tensor(integers("cu_seqlens", self.packing))
        # Both ends stay as given, so that wrong offsets are still refused.
        return given[:1] + given[-1:] - given.flip(0)


def gated(
    qkv: tuple[Tensor, Tensor, Tensor],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    *,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    qk_l2norm: bool = False,
    state_v_first: bool = False,
    reverse: bool = False,
    out: Tensor | None = None,
) -> Result:
    order = Order(reverse, cu_seqlens)

    def relaid(state: Tensor) -> Tensor:
        return order.states(state.mT.contiguous() if state_v_first else state)

    o, state = gated_attention(
        *map(order.tokens, qkv),
        decay=None if decay is None else order.tokens(decay),
        beta=None if beta is None else order.tokens(beta),
        scale=scale,
        qk_l2norm=qk_l2norm,
        state=None if initial_state is None else relaid(initial_state),
        cu_seqlens=order.cu_seqlens(),
    )
    o = order.tokens(o)
    return o if out is None else shaped("out", out, o.shape).copy_(o), relaid(state) if output_final_state else None


def linear(
    qkv: tuple[Tensor, Tensor, Tensor],
    scale: float | None,
    initial_state: LinearStart,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    *,
    normalize: bool,
    reverse: bool = False,
    out: Tensor | None = None,
) -> LinearResult:
    if not normalize:
        if isinstance(initial_state, tuple):
            raise TypeError("`initial_state` may be a pair only with `normalize=True`")
        return gated(qkv, scale, initial_state, output_final_state, cu_seqlens, reverse=reverse, out=out)
    if out is not None:
        raise ValueError("`out` cannot go with `normalize=True`")
    scale = qkv[1].shape[-1] ** -0.5 if scale is None else scale
    if not scale > 0:
        raise ValueError(f"`scale` must be positive with `normalize=True`, but is {scale}")

    order, start = Order(reverse, cu_seqlens), None
    kv, z = initial_state if isinstance(initial_state, tuple) else (initial_state, None)
    if kv is None and z is not None:
        kv = torch.zeros(len(z), *z.shape[2:], qkv[2].shape[-1])
    if kv is not None:
        z = torch.zeros(kv.shape[:3]) if z is None else shaped("z_state", z, (len(kv), 1, *kv.shape[1:3]))[:, 0]
        start = order.states(kv), order.states(z)
    o, kv, z = linear_attention(
        *map(order.tokens, qkv), feature_map="identity", eps=_EPS / scale, sums=start, cu_seqlens=order.cu_seqlens()
    )
    # fla gives z whether or not the final state is asked for.
    return order.tokens(o), (order.states(kv) if output_final_state else None, order.states(z)[:, None])
