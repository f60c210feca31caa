"""A CPU inference engine for linear attention.

Functions take NumPy arrays or PyTorch CPU tensors of float32, float16, bfloat16 or float64, compute in float32
without the GIL, and return the kind and type that they were given.

`linattn.fla` has flash-linear-attention's operators, and `linattn.torch` speeds up existing PyTorch models.
Both need PyTorch, and are imported when first used.

`linattn.jobs` has the batch jobs, for lists, tables and files, and `linattn.dask` runs them over a Dask DataFrame.
"""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _linattn
from ._chat import Reply, ToolCall
from ._engine import backend, backends, get_num_threads, set_backend, set_num_threads, set_tuning
from ._generation import Completion
from ._language import LanguageModel, Score, TokenScores
from ._load import load
from ._model import Model, State
from ._operators import LinearState, dplr_attention, gated_attention, layer_norm, linear_attention, rms_norm

__version__ = _linattn.VERSION

__all__ = [
    "Completion",
    "LanguageModel",
    "LinearState",
    "Model",
    "Reply",
    "Score",
    "State",
    "TokenScores",
    "ToolCall",
    "backend",
    "backends",
    "dplr_attention",
    "gated_attention",
    "get_num_threads",
    "layer_norm",
    "linear_attention",
    "load",
    "rms_norm",
    "set_backend",
    "set_num_threads",
    "set_tuning",
]

# Pickles name classes by module, and private modules may move.
for _class in (Completion, LanguageModel, LinearState, Model, Reply, Score, State, TokenScores, ToolCall):
    _class.__module__ = __name__

if _TYPE_CHECKING:
    from . import dask as dask
    from . import fla as fla
    from . import jobs as jobs
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name in ("dask", "fla", "jobs", "torch"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
