"""Between what users pass and the NumPy arrays that the native module reads.

PyTorch is never imported here: whoever has a tensor has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

AnyArray: TypeAlias = "NDArray[Any] | Tensor"
Array = TypeVar("Array", NDArray[Any], "Tensor")
Integers: TypeAlias = "AnyArray | Sequence[int]"

_F32 = np.dtype(np.float32)
_FLOATS = "float32, float16, bfloat16 or float64"


def is_tensor(x: object) -> TypeGuard[Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def _check_tensor(name: str, x: Tensor) -> None:
    torch = sys.modules["torch"]
    if not x.is_cpu:
        raise ValueError(f"{name} is on {x.device}, but linattn runs on the CPU")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor, but must be a plain one")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires gradients, which linattn does not compute: "
            "call it under torch.no_grad() or torch.inference_mode(), or detach the tensor"
        )


def _tensor_floats(name: str, x: Tensor) -> NDArray[Any]:
    torch = sys.modules["torch"]
    _check_tensor(name, x)
    if x.is_neg():
        x = x.resolve_neg()
    if x.dtype is torch.float32 or x.dtype is torch.float16:
        return x.numpy()
    if x.dtype is torch.bfloat16:
        return x.view(torch.uint16).numpy()
    if x.dtype is torch.float64:
        return x.float().numpy()
    raise TypeError(f"{name} is {x.dtype}, but must be {_FLOATS}")


def floats(name: str, x: object) -> NDArray[Any]:
    """`x` as float32, float16, or the bits of bfloat16 as uint16. Those three are not copied."""
    if type(x) is np.ndarray and x.dtype is _F32:
        return x
    if is_tensor(x):
        return _tensor_floats(name, x)
    if not isinstance(x, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array or a PyTorch tensor, not {type(x).__name__}")
    x = np.asarray(x)
    if x.dtype.type is np.float16:
        return x.astype(np.float16, copy=False)
    if x.dtype.type in (np.float32, np.float64):
        return x.astype(_F32, copy=False)
    if x.dtype.name == "bfloat16":
        return x.view(np.uint16)
    raise TypeError(f"{name} is {x.dtype}, but must be {_FLOATS}")


def float32(name: str, x: object) -> NDArray[np.float32]:
    """`x` as float32, copied only if it is another type."""
    array = floats(name, x)
    if array.dtype is _F32:
        return array
    if array.dtype == np.uint16:
        return np.asarray(array.astype(np.uint32) << 16).view(_F32)
    return array.astype(_F32, copy=False)


def in_place(name: str, x: Any) -> NDArray[np.float32]:
    """`x`'s own memory."""
    array = floats(name, x)
    if array.dtype != _F32 or x.itemsize != 4 or (isinstance(x, np.ndarray) and not x.dtype.isnative):
        raise TypeError(f"{name} is {x.dtype}, but must be float32 to be changed in place")
    return array


def _whole_numbers(name: str, x: Any, kinds: str, expected: str) -> NDArray[Any]:
    if is_tensor(x):
        _check_tensor(name, x)
        if x.is_floating_point():
            raise TypeError(f"{name} is {x.dtype}, but must hold {expected}")
        x = x.numpy()
    try:
        array = np.asarray(x)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length: pad them, or join them end to end") from None
    if array.dtype.kind not in kinds and array.size:
        raise TypeError(f"{name} is {array.dtype}, but must hold {expected}")
    return array


def integers(name: str, x: object) -> NDArray[np.int64]:
    return _whole_numbers(name, x, "iu", "integers").astype(np.int64, copy=False)


def counts(name: str, x: object) -> NDArray[np.int64] | None:
    return None if x is None else integers(name, x)


def mask(name: str, x: object) -> NDArray[np.bool_]:
    # Floats are refused because an additive mask has 0 where this one has True.
    return np.asarray(_whole_numbers(name, x, "biu", "booleans or integers") != 0)


def same_kind(y: NDArray[np.float32], given: object) -> Any:
    """`y` as a tensor if `given` is one."""
    return y if type(given) is np.ndarray or not is_tensor(given) else sys.modules["torch"].from_numpy(y)


def same_type(y: NDArray[np.float32], given: Any) -> Any:
    """`y` as the kind of array and the type of float that `given` is."""
    if isinstance(given, np.ndarray):
        return y if given.dtype is _F32 else y.astype(given.dtype, copy=False)
    tensor = same_kind(y, given)
    return tensor if tensor.dtype is given.dtype else tensor.to(given.dtype)
