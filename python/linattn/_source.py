"""Where a model came from. That is all that its pickle holds, so each process loads the weights itself, once."""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import NamedTuple
from weakref import WeakValueDictionary

from . import _linattn


class Source(NamedTuple):
    #: An absolute path, or a name on the Hugging Face hub.
    model: str
    config: str | None
    prefix: str
    # Fields that were added later need defaults, since older pickles lack them.
    tokenizer: str | None = None
    precision: str | None = None
    quantize: str | None = None


class Weights:
    """A loaded model, which every `Model` of this process from the same source shares."""

    def __init__(self, source: Source) -> None:
        self.source = source
        path = _linattn.locate(source.model, False)
        self.native = _linattn.Model(path, source.config, source.prefix, source.precision, source.quantize)
        self._text: _linattn.TextModel | None = None

    def text(self) -> _linattn.TextModel:
        """The model with its tokenizer, which is read when it is first needed."""
        if self._text is None:
            path = _linattn.locate(self.source.model, self.source.tokenizer is None)
            self._text = _linattn.TextModel(self.native, path, self.source.tokenizer)
        return self._text


_known: WeakValueDictionary[tuple[Source, str], Weights] = WeakValueDictionary()
# A worker drops its `Model` after each task, so something else must keep the weights for the next.
_kept: deque[Weights] = deque(maxlen=8)
_loading = threading.Lock()


def _unlock() -> None:
    global _loading
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


def remember(weights: Weights) -> str:
    """Lets `recall` find `weights` for as long as they are in use, and gives their fingerprint."""
    fingerprint = weights.native.fingerprint()
    _known.setdefault((weights.source, fingerprint), weights)
    return fingerprint


def recall(source: Source, fingerprint: str) -> Weights:
    """The weights that a pickle stands for."""
    with _loading:
        weights = _known.get((source, fingerprint))
        if weights is None:
            weights = Weights(source)
            if remember(weights) != fingerprint:
                raise ValueError(f"{source.model} is not the model that was pickled: its weights or config differ")
            _kept.append(weights)
        return weights
