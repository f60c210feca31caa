"""Gives the tensors of a PyTorch model the names of the model format."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]
Config: TypeAlias = Mapping[str, Any]

# What DataParallel, torch.compile, checkpointing and FSDP put into names. The loader ignores them too.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_module)\.")


class Named(NamedTuple):
    #: Its name in the PyTorch model.
    source: str
    tensor: Tensor


def mixer_of(config: Config, layer: int) -> str:
    mixer = config.get("mixer") or "linear"
    return mixer if isinstance(mixer, str) else str(mixer[layer])


def head_widths(config: Config) -> tuple[int, int]:
    """Of all the heads of the keys together, and of the values."""
    head_dim = config.get("head_dim") or config["d_model"] // config["n_heads"]
    return config["n_heads"] * head_dim, config["n_heads"] * (config.get("value_dim") or head_dim)


def _mixer_modules(config: Config, mixer: str) -> list[str]:
    modules = [f"{letter}_proj" for letter in "qkvo"]
    own = {
        "gla": ["gk_proj.0", "gk_proj.1", "g_norm"],
        "delta_net": ["b_proj", "o_norm"],
        "gated_deltanet": ["a_proj", "b_proj", "o_norm"],
    }
    if mixer in own:
        modules += own[mixer]
        modules += [f"{letter}_conv1d" for letter in "qkv" if config.get("conv_size")]
        modules += ["g_proj"] if config.get("output_gate") else []
    return modules


def _modules(config: Config) -> Iterator[str]:
    if config.get("input"):
        yield "input_proj" if config["input"]["kind"] == "linear" else "embedding"
    if (config.get("positions") or {}).get("kind") == "learned":
        yield "positions"
    if (block := config.get("block")) is None:
        yield from _mixer_modules(config, "linear")
    else:
        mlp = {"none": [], "swiglu": ["gate", "up", "down"]}.get(block.get("mlp", "none"), ["up", "down"])
        for layer in range(config.get("n_layers") or 1):
            modules = ["attn_norm", *(f"attn.{name}" for name in _mixer_modules(config, mixer_of(config, layer)))]
            modules += ["mlp_norm", *(f"mlp.{name}_proj" for name in mlp)] if mlp else []
            yield from (f"layers.{layer}.{module}" for module in modules)
        if block.get("final_norm"):
            yield "norm"
    if config.get("d_out"):
        yield "head"


def _required(config: Config) -> list[str]:
    """The names of the tensors that a checked config needs. The loader has the last word on them."""
    layers = [layer for layer in range(config.get("n_layers") or 1) if mixer_of(config, layer) == "gated_deltanet"]
    decays = [f"layers.{layer}.attn.{name}" for layer in layers for name in ("A_log", "dt_bias")]
    return [f"{module}.weight" for module in _modules(config)] + decays


def _renamer(rename: Rename) -> Callable[[str], str | None]:
    if callable(rename):
        return rename
    if not rename:
        return lambda name: name
    # Whole parts of a dotted name, and the longest key where several begin.
    keys = "|".join(re.escape(key) for key in sorted(rename, key=len, reverse=True))
    pattern = re.compile(rf"(?<![^.])(?:{keys})(?![^.])")

    def apply(name: str) -> str | None:
        if any(rename[key] is None for key in pattern.findall(name)):
            return None
        return ".".join(filter(None, pattern.sub(lambda match: rename[match[0]] or "", name).split(".")))

    return apply


def _as_stored(config: Config, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Undoes the usual ways in which models differ from the format in more than a name."""
    if name == "positions.weight" and tensor.ndim == 3:
        return {name: tensor.squeeze(0) if len(tensor) == 1 else tensor.squeeze(1)}
    if name.split(".")[-2:-1] == ["qkv_proj"]:
        keys, values = head_widths(config)
        if (rows := 2 * keys + values) != len(tensor):
            raise ValueError(f"{name} has {len(tensor)} rows, but the config's q, k and v have {rows} together")
        parts = zip("qkv", tensor.split([keys, keys, values]), strict=True)
        return {name.replace("qkv_proj", f"{letter}_proj"): part for letter, part in parts}
    return {name.replace(".g_norm_swish_gate.", ".g_norm."): tensor}


def _nearest(name: str, candidates: list[str]) -> str:
    same_kind = [other for other in candidates if other.endswith(".bias") == name.endswith(".bias")]
    nearest = difflib.get_close_matches(name, same_kind, n=3, cutoff=0)
    return f"; nearest: {', '.join(nearest)}" if nearest else ""


def match(model: nn.Module, config: Config, rename: Rename, spare_buffers: bool) -> dict[str, Named]:
    """The tensors of `model` by their new names. With `spare_buffers`, a buffer that has no place is left out."""
    required, renamed, found = _required(config), _renamer(rename), dict[str, Named]()
    known = required + [f"{module}.bias" for module in _modules(config)]
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    for source, tensor in model.state_dict().items():
        if (new := renamed(_WRAPPERS.sub("", source))) is None:
            continue
        for name, part in _as_stored(config, new, tensor).items():
            if name in found:
                raise ValueError(f"both {found[name].source} and {source} would be called {name}")
            found[name] = Named(source, part)

    missing, unknown = [name for name in required if name not in found], sorted(found.keys() - set(known))
    extra = [name for name in unknown if not (spare_buffers and found[name].source in buffers)]
    if missing or extra:
        vacant = missing + [name.replace(".weight", ".bias") for name in missing if name.endswith(".weight")]
        shown = {name: name if found[name].source == name else f"{found[name].source} (as {name})" for name in extra}
        faults = [f"the config has no use for {shown[name]}{_nearest(name, vacant)}" for name in extra]
        faults += [f"the model has no {name}{_nearest(name, unknown)}" for name in missing]
        lines = faults[:20] + ([f"and {len(faults) - 20} more"] if len(faults) > 20 else [])
        raise ValueError("\n  ".join(["the model's tensors do not match the config; use `rename`:", *lines]))
    return {name: named for name, named in found.items() if name not in unknown}
