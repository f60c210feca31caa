"""The Gated DeltaNet layers of transformers' Qwen3.5 and Qwen3-Next.

A layer keeps its own `forward`, and with it the handling of caches and masks. Only the functions that it calls change.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ._operators import gated_attention
from ._rebind import rebind, uses

CLASSES = {
    "transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet",
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeGatedDeltaNet",
    "transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet",
}
_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **model_kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    # transformers refuses this on a CPU too: its convolution would run across the sequences' ends.
    if cu_seqlens is not None:
        raise ValueError("packed sequences are not supported: pad them instead")
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    out, state = gated_attention(q, k, v, decay=g, beta=beta, qk_l2norm=use_qk_l2norm_in_kernel, state=initial_state)
    return out, state if output_final_state else None


def _convolution(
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


@functools.cache
def _rebound(forward: Callable[..., Any]) -> Callable[..., Any]:
    library = sys.modules[forward.__module__]
    replacements: dict[str, object] = dict.fromkeys(_RULES, _delta_rule)
    if uses(forward, "causal_conv1d_forward") and uses(library.causal_conv1d_forward, "causal_conv1d_fn"):
        convolution = functools.partial(_convolution, library.causal_conv1d_fn)
        replacements["causal_conv1d_forward"] = rebind(library.causal_conv1d_forward, {"causal_conv1d_fn": convolution})
    return rebind(forward, replacements)


def objection(layer: nn.Module) -> str | None:
    if not all(uses(type(layer).forward, rule) for rule in _RULES):
        return "this version of transformers calls the delta rule in a way that linattn does not know"
    return None if all(weight.is_cpu for weight in layer.parameters()) else "it is not on the CPU"


def replacement(layer_type: type[nn.Module]) -> Callable[..., Any]:
    return _rebound(layer_type.forward)
