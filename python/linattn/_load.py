"""Opens a model of either kind."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal

from ._language import LanguageModel
from ._model import Model, PathLike
from ._source import Source, Weights


def _absolute(path: PathLike | None) -> str | None:
    return None if path is None else str(Path(path).absolute())


def load(
    model: PathLike,
    *,
    config: PathLike | None = None,
    prefix: str = "",
    tokenizer: PathLike | None = None,
    precision: Literal["exact", "fast"] | None = None,
    quantize: str | None = None,
) -> Any:
    """Loads a `LanguageModel` or, if the config's `model_type` is "linattn", a `Model`.

    Args:
        model: A GGUF file, a folder with `config.json` and safetensors weights, or either of those files. A string
            like "owner/name" or "owner/name:Q4_K_M" that is no path here is fetched from the Hugging Face hub.
        config: A file to use in place of the folder's `config.json`.
        prefix: Takes only the tensors whose names start with this.
        tokenizer: A `tokenizer.json`, or a folder or GGUF file whose tokenizer replaces the model's own.
        precision: "exact" is float32 throughout. With "fast", matrix products may round their inputs, and cached
            keys and values take 16 bits. The default is "fast" for quantised weights, and "exact" for floats.
        quantize: Rounds a float model's matrices as it loads: "q8_0", "q5_1", "q5_0", "q4_1" or "q4_0".
    """
    may_be_name = isinstance(model, str) and not os.path.lexists(model)
    where = os.fspath(model if may_be_name else Path(model).absolute())
    weights = Weights(Source(where, _absolute(config), prefix, _absolute(tokenizer), precision, quantize))
    for warning in weights.native.warnings():
        warnings.warn(f"{where}: {warning}", stacklevel=2)
    return LanguageModel(weights) if weights.native.is_language() else Model(weights)
