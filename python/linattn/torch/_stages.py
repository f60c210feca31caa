"""Finds the first layer at which an exported model leaves the PyTorch model that it came from.

PyTorch's side is watched only at modules that own weights, so it does not matter how they are nested. On linattn's
side, each stage is a small model of its own.
"""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._load import load
from ._names import Config, Named, mixer_of

_ENDS = ("input", "positions", "pooling", "d_out")
# Which mixers each of these fields is for.
_FLA = ("gla", "delta_net", "gated_deltanet")
_MIXER_FIELDS = {"rope": ("linear", "softmax"), "conv_size": _FLA, "output_gate": _FLA}
_MIXER_FIELDS |= dict.fromkeys(("feature_map", "normalize", "eps"), ("linear",))


class Example(NamedTuple):
    x: Tensor
    lengths: Tensor | None

    def arguments(self) -> tuple[Tensor, ...]:
        """Copies, since a model may change its input in place."""
        return tuple(tensor.clone() for tensor in self if tensor is not None)


def write(folder: Path, config: Config, tensors: Mapping[str, Tensor]) -> None:
    # Only exporting needs this library.
    from safetensors.torch import save

    # It refuses tensors that share memory, as tied weights do.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(save(copies))
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def run(folder: Path, x: Tensor, lengths: Tensor | None) -> Tensor:
    y: Tensor = load(folder).forward(x, lengths)
    return y


def error(ours: Tensor, theirs: Tensor, lengths: Tensor | None) -> float:
    """The largest difference as a share of PyTorch's largest value, apart from padding. NaN counts as infinite."""
    if lengths is not None and ours.ndim == 3:
        real = torch.arange(ours.shape[1]) < lengths[:, None]
        ours, theirs = ours[real], theirs[real]
    difference = (ours - theirs).abs().max()
    return 0.0 if difference == 0 else float((difference / theirs.abs().max()).nan_to_num(torch.inf, torch.inf))


class _Stage(NamedTuple):
    name: str
    output: Tensor
    #: The module in whose "input" or "output" PyTorch has the same values, if there is one.
    seen_at: tuple[str, str] | None


def _stages(config: Config, tensors: Mapping[str, Tensor], example: Example, folder: Path) -> Iterator[_Stage]:
    width, block, layers = config["d_model"], config.get("block"), config.get("n_layers") or 1
    lengths = example.lengths

    def small_model(x: Tensor, fields: Config, weights: Mapping[str, Tensor]) -> Tensor:
        write(folder, {**fields, "format_version": 2, "n_layers": 1}, weights)
        return run(folder, x, lengths)

    def under(*modules: str) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] in modules}

    def without_layers(x: Tensor, fields: Config, *modules: str) -> Tensor:
        """Every model has a layer, but this one adds zero."""
        zeros = {f"layers.0.attn.{letter}_proj.weight": torch.zeros(1, width) for letter in "qkv"}
        zeros |= {"layers.0.attn.o_proj.weight": torch.zeros(width, 1), "layers.0.attn_norm.weight": torch.ones(width)}
        base = {"model_type": "linattn", "d_model": width, "n_heads": 1, "head_dim": 1, "block": {}}
        return small_model(x, base | dict(fields), zeros | under(*modules))

    is_pre = block is not None and block.get("placement", "pre") == "pre"
    has_norm = block is not None and block.get("final_norm", False)
    at_head = ("head", "input") if config.get("d_out") else None
    after_norm = None if config.get("pooling") else at_head
    after_layers = ("norm", "input") if has_norm else after_norm
    first = "q_proj" if block is None else "layers.0.attn_norm" if is_pre else "layers.0.attn.q_proj"

    x = example.x
    if config.get("input"):
        module = "input_proj" if config["input"]["kind"] == "linear" else "embedding"
        x = without_layers(x, {"input": config["input"]}, module)
        yield _Stage(module, x, (module, "output"))
    if config.get("positions"):
        x = without_layers(x, {"positions": config["positions"]}, "positions")
    yield _Stage("positions" if config.get("positions") else "the input of the first layer", x, (first, "input"))

    stack = {field: value for field, value in config.items() if field not in _ENDS}
    if block is None:
        x = small_model(x, stack, under(*(f"{letter}_proj" for letter in "qkvo")))
        yield _Stage("the attention layer", x, ("o_proj", "output"))
    else:
        for layer in range(layers):
            at, mixer = f"layers.{layer}.", mixer_of(config, layer)
            fields = {field: value for field, value in stack.items() if mixer in _MIXER_FIELDS.get(field, (mixer,))}
            fields |= {"mixer": mixer, "block": {**block, "final_norm": False}}
            own = {name.replace(at, "layers.0."): tensor for name, tensor in tensors.items() if name.startswith(at)}
            following = (f"layers.{layer + 1}.attn_norm", "input") if layer + 1 < layers else after_layers
            last = "attn" if block.get("mlp", "none") == "none" else "mlp"
            if last == "mlp":
                weights = {name: tensor for name, tensor in own.items() if name.startswith("layers.0.attn")}
                y = small_model(x, fields | {"block": fields["block"] | {"mlp": "none"}}, weights)
                yield _Stage(f"{at}attn", y, (f"{at}mlp_norm", "input") if is_pre else (f"{at}attn_norm", "output"))
            x = small_model(x, fields, own)
            yield _Stage(f"{at}{last}", x, following if is_pre else (f"{at}{last}_norm", "output"))
        if has_norm:
            x = without_layers(x, {"block": {**block, "placement": "pre", "mlp": "none"}}, "norm")
            yield _Stage("norm", x, ("norm", "output"))
    if config.get("pooling"):
        x = without_layers(x, {"pooling": config["pooling"]})
        yield _Stage("pooling", x, at_head)
    if config.get("d_out"):
        # A pooled row becomes a sequence of one token.
        tokens = x.unsqueeze(-2) if config.get("pooling") else x
        lengths = None
        y = without_layers(tokens, {"d_out": config["d_out"]}, "head")
        yield _Stage("head", y.reshape(*x.shape[:-1], -1), ("head", "output"))


def _watch(model: nn.Module, owners: Mapping[str, str], example: Example) -> dict[tuple[str, str], Tensor]:
    """What goes into and comes out of each of `owners` when it is first called."""
    seen: dict[tuple[str, str], Tensor] = {}

    def keep(module: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for side, value in (("input", inputs[0] if inputs else None), ("output", output)):
            if isinstance(value, Tensor):
                seen.setdefault((module, side), value.clone())

    for module, source in owners.items():
        owner = model.get_submodule(source)
        # A module with children does more than apply this weight.
        if next(owner.children(), None) is None:
            owner.register_forward_hook(partial(keep, module))
    model(*example.arguments())
    return seen


def first_difference(
    model: nn.Module, config: Config, named: Mapping[str, Named], example: Example, tolerance: float, folder: Path
) -> str:
    """Where two models, whose outputs differ, first do. It leaves hooks on `model`, and files in `folder`."""
    weights = {name: each.source for name, each in named.items() if name.endswith(".weight")}
    owners = {name.removesuffix(".weight"): source.rpartition(".")[0] for name, source in weights.items()}
    seen, suspects = _watch(model, owners, example), []
    for stage in _stages(config, {name: each.tensor for name, each in named.items()}, example, folder):
        suspects.append(stage.name)
        theirs = seen.get(stage.seen_at) if stage.seen_at else None
        if stage.seen_at is None or theirs is None or theirs.shape != stage.output.shape:
            continue
        if (found := error(stage.output, theirs, example.lengths)) > tolerance:
            module, side = stage.seen_at
            return f"{' or '.join(suspects)} (by {found:.1e} in the {side} of PyTorch's {owners[module]})"
        suspects = []
    return " or ".join(suspects) or "what PyTorch's model does after its last layer"
