"""Models of vectors, and the streams that every kind of model has."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import NDArray

from . import _linattn
from ._arrays import Array, Integers, counts, float32, same_type
from ._pickles import PICKLE_VERSION, check_pickle_version
from ._source import Source, Weights, recall, remember

PathLike: TypeAlias = str | os.PathLike[str]
Ragged: TypeAlias = tuple[NDArray[np.int64] | None, NDArray[np.int64] | None]


@final
class State:
    """What a model remembers of one stream. It can be copied and pickled.

    It comes from a model's `new_state` or `load_state`. Its size is fixed, unless the model has softmax layers. Their
    keys and values grow with the stream, and copies share them.
    """

    __slots__ = ("_model", "_native")

    def __init__(self, model: BaseModel, native: _linattn.State) -> None:
        self._model, self._native = model, native

    @property
    def tokens(self) -> int:
        """How many tokens the stream has had."""
        return self._native.tokens()

    def copy(self) -> State:
        """An independent stream with the same past."""
        return State(self._model, self._native.copy())

    __copy__ = copy

    def __getstate__(self) -> tuple[Any, ...]:
        return PICKLE_VERSION, self._model, self._model._native.states_to_bytes([self._native])

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        check_pickle_version(pickled[0])
        _, self._model, data = pickled
        [self._native] = self._model._native.states_from_bytes(data)

    def __repr__(self) -> str:
        return f"<linattn.State after {self.tokens} tokens>"


States = TypeVar("States", State, Sequence[State])


def natives(states: State | Sequence[State]) -> list[_linattn.State]:
    if isinstance(states, State):
        return [states._native]
    if not isinstance(states, Sequence) or not all(isinstance(state, State) for state in states):
        raise TypeError("expected a State or a list of them, from new_state or load_state")
    return [state._native for state in states]


def to_advance(states: States, inplace: bool) -> tuple[States, list[_linattn.State]]:
    """The states that a call changes and returns."""
    given = natives(states)
    if inplace:
        return states, given
    if isinstance(states, State):
        copy = states.copy()
        return copy, [copy._native]
    copies = [state.copy() for state in states]
    return copies, natives(copies)


def ragged(lengths: Integers | None, cu_seqlens: Integers | None) -> Ragged:
    return counts("lengths", lengths), counts("cu_seqlens", cu_seqlens)


def one_token_each(name: str, x: NDArray[Any], states: State | Sequence[State], row: tuple[int, ...]) -> NDArray[Any]:
    """A step's input with an axis of one token."""
    streams = () if isinstance(states, State) else (len(states),)
    if x.shape != streams + row:
        raise ValueError(f"{name}: expected shape {list(streams + row)}, found {list(x.shape)}")
    return x.reshape(*streams, 1, *row)


class BaseModel:
    """What `Model` and `LanguageModel` share. A model never changes, so many threads can use one."""

    def __init__(self, weights: Weights) -> None:
        self._source = weights.source
        # An unpickled model has only a fingerprint until it is used, so a scheduler that passes it on loads nothing.
        self._loaded: Weights | str = weights

    @property
    def _weights(self) -> Weights:
        loaded = self._loaded
        if isinstance(loaded, str):
            self._loaded = loaded = recall(self._source, loaded)
        return loaded

    @property
    def _native(self) -> _linattn.Model:
        return self._weights.native

    @property
    def precision(self) -> str:
        """The arithmetic that it runs in: "exact" or "fast"."""
        return self._native.precision()

    @property
    def d_model(self) -> int:
        """The width of a token's vector."""
        return self._native.d_model()

    def new_state(self) -> State:
        """A stream that has not begun. A bidirectional model has none."""
        return State(self, self._native.new_state())

    def save_state(self, state: State, path: PathLike) -> None:
        """Saves a stream. An existing file is replaced atomically, or left as it was."""
        self.save_states([state], path)

    def save_states(self, states: Sequence[State], path: PathLike) -> None:
        """Saves many streams in one file."""
        self._native.save_states(natives(states), path)

    def load_state(self, path: PathLike) -> State:
        """Loads a file of one stream, which a model with the same config and weights has saved."""
        return State(self, self._native.load_state(path))

    def load_states(self, path: PathLike) -> list[State]:
        """Loads every stream of a file."""
        return [State(self, state) for state in self._native.load_states(path)]

    def __getstate__(self) -> tuple[Any, ...]:
        loaded = self._loaded
        return PICKLE_VERSION, tuple(self._source), loaded if isinstance(loaded, str) else remember(loaded)

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        check_pickle_version(pickled[0])
        self._source, self._loaded = Source(*pickled[1]), pickled[2]

    def __deepcopy__(self, memo: object) -> BaseModel:
        return self

    def __repr__(self) -> str:
        return f"<linattn.{type(self).__name__} from {self._source.model!r}>"


class Model(BaseModel):
    """An attention layer or a stack of blocks, from `load`. Results have the shape, kind and type of `x`."""

    def forward(self, x: Array, lengths: Integers | None = None, *, cu_seqlens: Integers | None = None) -> Array:
        """Runs each sequence from its start.

        Args:
            x: [tokens, d_model] or [batch, tokens, d_model].
            lengths: [batch]. What follows a sequence's end is not read, and comes out as zeros.
            cu_seqlens: Offsets from 0 to `tokens`, which divide one row of tokens into sequences.
        """
        y: Array = same_type(self._native.run(float32("x", x), ragged(lengths, cu_seqlens), None), x)
        return y

    def advance(
        self,
        x: Array,
        state: States,
        lengths: Integers | None = None,
        *,
        cu_seqlens: Integers | None = None,
        inplace: bool = False,
    ) -> tuple[Array, States]:
        """Continues a stream, or a list with one for each sequence. The other arguments are those of `forward`.

        Returns the output and the new states. With `inplace`, those are the given ones, changed.
        """
        state, changed = to_advance(state, inplace)
        return same_type(self._native.run(float32("x", x), ragged(lengths, cu_seqlens), changed), x), state

    def step(self, x: Array, state: States, *, inplace: bool = False) -> tuple[Array, States]:
        """`advance` by one token: `x` is [d_model] for one stream, and [streams, d_model] for a list."""
        state, changed = to_advance(state, inplace)
        native, tokens = self._native, float32("x", x)
        y = native.run(one_token_each("x", tokens, state, (native.d_model(),)), (None, None), changed)
        return same_type(y.reshape(tokens.shape), x), state
