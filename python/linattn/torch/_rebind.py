"""Copies of functions that see other globals, so that a library's code can call ours without being changed."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any


def uses(function: Callable[..., Any], name: str) -> bool:
    """Whether `function`, under its decorators, refers to the global `name`."""
    inner = inspect.unwrap(function)
    return inspect.isfunction(inner) and name in inner.__code__.co_names and name in inner.__globals__


def rebind(function: Any, replacements: Mapping[str, object]) -> Callable[..., Any]:
    """A copy of `function`, with its decorators, for which some globals are replaced."""
    inner = getattr(function, "__wrapped__", None)
    scope, closure = function.__globals__, function.__closure__
    if inner is None:
        # Given a module's name, torch.compile would look the globals up in that module.
        scope = {name: value for name, value in {**scope, **replacements}.items() if name != "__name__"}
    else:
        rebound = CellType(rebind(inner, replacements))
        closure = tuple(rebound if cell.cell_contents is inner else cell for cell in closure)
    # torch.compile keeps its results on the code object, so the copy needs its own.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy
