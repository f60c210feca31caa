"""Where a model came from. That is all that its pickle holds, so each process loads the weights itself, once."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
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


class Fingerprints(NamedTuple):
    weights: str
    #: None if the model has none that loads, and in a pickle of version 1.
    tokenizer: str | None = None


class Weights:
    """A loaded model, which every `Model` of this process from the same source shares."""

    def __init__(self, source: Source) -> None:
        # A name may move on to another commit, which the tokenizer and other processes must not follow.
        self.source = source._replace(model=_linattn.pin(source.model))
        path = _linattn.locate(self.source.model, False)
        self.native = _linattn.Model(path, source.config, source.prefix, source.precision, source.quantize)
        self._text: _linattn.TextModel | None = None

    def text(self) -> _linattn.TextModel:
        """The model with its tokenizer, which is read when it is first needed."""
        if self._text is None:
            path = _linattn.locate(self.source.model, self.source.tokenizer is None)
            self._text = _linattn.TextModel(self.native, path, self.source.tokenizer)
        return self._text

    def generator(self, options: Mapping[str, object]) -> _linattn.TextModel:
        """`text`, drafting as the options say."""
        return self.text().with_draft(str(options.get("draft", "auto")))

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        """It loads the tokenizer, so that this process too keeps to the one that it names."""
        with contextlib.suppress(OSError, ValueError):
            return Fingerprints(self.native.fingerprint(), self.text().fingerprint())
        return Fingerprints(self.native.fingerprint())

    def files(self) -> list[str]:
        """Those that it was read from, or that lie beside them and are of their kinds."""
        named = [Path(path) for path in (self.source.model, self.source.config, self.source.tokenizer) if path]
        beside = [file for path in named for end in ("json", "safetensors") for file in path.glob(f"*.{end}")]
        return [str(path) for path in named + beside]


_known: WeakValueDictionary[tuple[Source, Fingerprints], Weights] = WeakValueDictionary()
# A worker drops its `Model` after each task, so something else must keep the weights for the next.
_kept: deque[Weights] = deque(maxlen=8)
_loading = threading.Lock()


def _unlock() -> None:
    global _loading
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


def remember(weights: Weights) -> Fingerprints:
    """Lets `recall` find `weights` for as long as they are in use."""
    _known.setdefault((weights.source, weights.fingerprints), weights)
    return weights.fingerprints


def recall(source: Source, expected: Fingerprints) -> Weights:
    """The weights that a pickle stands for."""
    with _loading:
        weights = _known.get((source, expected))
        if weights is None:
            weights = Weights(source)
            if weights.native.fingerprint() != expected.weights:
                raise ValueError(f"{source.model} is not the model that was pickled: its weights or config differ")
            if expected.tokenizer is not None and weights.text().fingerprint() != expected.tokenizer:
                why = "its tokenizer, chat template or generation config differs"
                raise ValueError(f"{source.model} is not the model that was pickled: {why}")
            _known[source, expected] = weights
            _kept.append(weights)
        return weights
