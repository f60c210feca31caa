"""Copies of functions that see other globals, so that a library's code can call ours without being changed."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any


def _decorated(function: FunctionType) -> CellType | None:
    """If `function` is a decorator's wrapper, the cell that holds what it wraps. Not all of them set `__wrapped__`."""
    wrapped, cells = getattr(function, "__wrapped__", None), []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            inner = cell.cell_contents
            if inspect.isfunction(inner) and inner is not function and wrapped in (inner, None):
                cells.append(cell)
    return cells[0] if len(cells) == 1 else None


def global_values(function: object) -> dict[str, object]:
    """The globals that `function`, under its decorators, refers to. What is no Python function has none."""
    if not inspect.isfunction(function):
        return {}
    if (cell := _decorated(function)) is not None:
        return global_values(cell.cell_contents)
    return {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}


def rebind(function: Any, replacements: Mapping[str, object]) -> Callable[..., Any]:
    """A copy of `function`, with its decorators, for which some globals are replaced."""
    scope, closure, inner = function.__globals__, function.__closure__, _decorated(function)
    if inner is None:
        # Given a module's name, torch.compile would look the globals up in that module.
        scope = {name: value for name, value in {**scope, **replacements}.items() if name != "__name__"}
    else:
        rebound = CellType(rebind(inner.cell_contents, replacements))
        closure = tuple(rebound if cell is inner else cell for cell in closure)
    # torch.compile keeps its results on the code object, so the copy needs its own.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy
