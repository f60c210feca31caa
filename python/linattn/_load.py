"""Opens a model of either kind."""

import os
from pathlib import Path
from typing import Any

from ._language import LanguageModel
from ._model import Model, PathLike
from ._source import Source, Weights


def _absolute(path: PathLike | None) -> str | None:
    return None if path is None else str(Path(path).absolute())


def load(model: PathLike, *, config: PathLike | None = None, prefix: str = "", tokenizer: PathLike | None = None) -> Any:
    """Loads a `Model` or, if the config names one of flash-linear-attention's types, a `LanguageModel`.

    Args:
        model: A folder with `config.json` and safetensors weights, or either file. A string like "owner/name"
            that is no path here is fetched from the Hugging Face hub.
        config: A file to use in place of the folder's `config.json`.
        prefix: Takes only the tensors whose names start with this.
        tokenizer: A `tokenizer.json`, or a folder or GGUF file whose tokenizer replaces the model's own.
    """
    may_be_name = isinstance(model, str) and not os.path.lexists(model)
    where = os.fspath(model if may_be_name else Path(model).absolute())
    weights = Weights(Source(where, _absolute(config), prefix, tokenizer=_absolute(tokenizer)))
    return LanguageModel(weights) if weights.native.is_language() else Model(weights)
