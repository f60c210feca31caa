"""The `LinearAttention` of kornia's LoFTR."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._operators import is_recording, linear_attention

_MODULE = "kornia.feature.loftr.loftr_module.linear_attention"


def _is_binary(mask: Tensor | None) -> bool:
    return mask is None or mask.dtype is torch.bool or (not is_recording() and bool(((mask == 0) | (mask == 1)).all()))


def knows(layer_type: type) -> bool:
    return (layer_type.__module__, layer_type.__qualname__) == (_MODULE, "LinearAttention")


def objection(layer: Any) -> str | None:
    return None if layer.feature_map is sys.modules[_MODULE].elu_feature_map else "it has another feature map"


def _forward(
    layer: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    q_mask: Tensor | None = None,
    kv_mask: Tensor | None = None,
) -> Any:
    # kornia multiplies by its masks, so they can be weights, which our operator lacks.
    if not (_is_binary(q_mask) and _is_binary(kv_mask)):
        return type(layer).forward(layer, queries, keys, values, q_mask, kv_mask)
    key_mask = None if kv_mask is None else kv_mask.bool().expand(keys.shape[:2])
    out, _, _ = linear_attention(queries, keys, values, mode="bidirectional", eps=layer.eps, key_mask=key_mask)
    return out if q_mask is None else out.masked_fill_(~q_mask.bool()[:, :, None, None], 0)


def replacement(layer_type: type) -> Callable[..., Any]:
    return _forward
