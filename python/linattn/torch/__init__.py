"""Runs the attention layers of an existing PyTorch model on linattn's kernels, or exports the whole model."""

import warnings
from types import ModuleType
from typing import Any

from torch import nn

from . import _loftr, _transformers
from ._export import export

__all__ = ["Acceleration", "accelerate", "export"]

_NONE_KNOWN = (
    "the model has none that it knows, which are the gated delta, KDA and Mamba-2 layers of transformers 5.15 or later "
    "and kornia's LoFTR attention"
)
_FLA_LAYER = "fla's own layers need a GPU: save the model with save_pretrained, and run that folder with linattn.load"


def _family(layer: nn.Module) -> tuple[ModuleType, type[nn.Module]] | None:
    """The module of ours that can run `layer`, and the class that it knows. No library is imported."""
    for base in type(layer).__mro__:
        for family in (_transformers, _loftr):
            if family.knows(base):
                return family, base
    return None


class _Forward:
    """Stands in for one layer's `forward`. Unlike a closure, it follows the layer into a deep copy or a pickle."""

    def __init__(self, layer: nn.Module) -> None:
        found = _family(layer)
        assert found is not None
        self.layer, self.function = layer, found[0].replacement(type(layer))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.layer, *args, **kwargs)

    def __getstate__(self) -> dict[str, nn.Module]:
        return {"layer": self.layer}

    def __setstate__(self, state: dict[str, nn.Module]) -> None:
        _Forward.__init__(self, state["layer"])


def _is_switched(layer: nn.Module) -> bool:
    return isinstance(vars(layer).get("forward"), _Forward)


class Acceleration:
    """What `accelerate` did. As a context manager, it undoes that on leaving.

    Attributes:
        switched: The names of the layers that run on linattn, as `named_modules` gives them.
        skipped: For each layer of a known kind that does not, the reason.
    """

    def __init__(self, layers: dict[str, nn.Module], skipped: dict[str, str]) -> None:
        self._layers = layers
        self.switched: list[str] = list(layers)
        self.skipped: dict[str, str] = skipped

    def undo(self) -> None:
        """Gives the layers their own code back."""
        for layer in filter(_is_switched, self._layers.values()):
            del layer.forward

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Acceleration(switched={self.switched}, skipped={self.skipped})"


def accelerate(model: nn.Module) -> Acceleration:
    """Switches the layers of `model` that linattn knows to its kernels, in place and for this model alone.

    Those are transformers' gated delta, KDA and Mamba-2 layers, and kornia's LoFTR `LinearAttention`.
    They then run only on the CPU and without gradients. It warns if it switches nothing, or skips a layer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    layers, skipped = {}, {}
    for name, layer in model.named_modules():
        if any(base.__module__.startswith("fla.layers.") for base in type(layer).__mro__):
            skipped[name] = _FLA_LAYER
            continue
        if (found := _family(layer)) is None:
            continue
        family, base = found
        if type(layer).forward is not base.forward or ("forward" in vars(layer) and not _is_switched(layer)):
            skipped[name] = "its forward is not the library's own"
        elif reason := family.objection(layer):
            skipped[name] = reason
        else:
            layer.forward = _Forward(layer)
            layers[name] = layer
    if skipped or not layers:
        reasons = "; ".join(sorted(set(skipped.values()))) or _NONE_KNOWN
        warnings.warn(f"linattn switched {len(layers)} layers and skipped {len(skipped)}: {reasons}", stacklevel=2)
    return Acceleration(layers, skipped)
