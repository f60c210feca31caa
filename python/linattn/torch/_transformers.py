"""transformers' gated delta, KDA and Mamba-2 layers, which are known by the functions that they call.

A layer runs a copy of its own `forward`, and so keeps its handling of caches and masks. Only those functions change.
transformers' own hook for them, `kernelize`, exists only if the `kernels` package was there when it was imported.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _recurrences
from ._rebind import global_values, rebind

_RECURRENCES: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _recurrences.delta_rule,
    "torch_recurrent_gated_delta_rule": _recurrences.delta_rule,
    "chunk_kimi_delta_attention": _recurrences.delta_rule,
    "recurrent_kimi_delta_attention": _recurrences.delta_rule,
    "mamba2_chunk_scan": _recurrences.mamba2_scan,
    "mamba2_selective_state_update": _recurrences.mamba2_step,
}


def _plain(function: Any) -> Any:
    """With `kernels` installed, a function that it can replace is an `nn.Module` that closes over the real one."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


def _callees(function: Any) -> dict[str, Callable[..., Any]]:
    """The functions of transformers' models that `function` names. Others of the same names may do something else."""
    values = {name: _plain(value) for name, value in global_values(function).items()}
    return {
        name: value
        for name, value in values.items()
        if inspect.isfunction(value) and str(value.__module__).startswith("transformers.models.")
    }


def _reachable(function: Any) -> dict[str, Callable[..., Any]]:
    """Its callees, theirs, and so on."""
    found: dict[str, Callable[..., Any]] = {}
    pending = [function]
    while pending:
        new = {name: callee for name, callee in _callees(pending.pop()).items() if name not in found}
        found |= new
        pending += new.values()
    return found


def _rebound(function: Callable[..., Any]) -> Callable[..., Any]:
    replacements: dict[str, object] = {}
    for name, callee in _callees(function).items():
        if name in _RECURRENCES:
            replacements[name] = _RECURRENCES[name]
        elif name == "causal_conv1d_fn":
            replacements[name] = functools.partial(_recurrences.convolution, callee)
        elif _reachable(callee).keys() & {*_RECURRENCES, "causal_conv1d_fn"}:
            replacements[name] = _rebound(callee)
    return rebind(function, replacements)


def knows(layer_type: type[nn.Module]) -> bool:
    return not _reachable(vars(layer_type).get("forward")).keys().isdisjoint(_RECURRENCES)


def objection(layer: nn.Module) -> str | None:
    for name, theirs in _reachable(type(layer).forward).items():
        if name in _RECURRENCES:
            known = {*inspect.signature(_RECURRENCES[name]).parameters, "kwargs"}
            if unknown := sorted(inspect.signature(theirs).parameters.keys() - known):
                return f"in this version of transformers, {name} takes `{unknown[0]}`, which linattn does not know"
    return None if all(weight.is_cpu for weight in layer.parameters()) else "it is not on the CPU"


@functools.cache
def replacement(layer_type: type[nn.Module]) -> Callable[..., Any]:
    return _rebound(layer_type.forward)
