"""Models of the type "linattn", and the streams that every kind of model has."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import NDArray

from . import _linattn
from ._arrays import Array, Integers, counts, float32, integers, same_kind, same_type
from ._pickles import PICKLE_VERSION, check_pickle_version
from ._source import Fingerprints, Source, Weights, recall, remember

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

    @property
    def id(self) -> str | None:
        """The name that tells this stream from the others in a state file, if it has been given one.

        The streams that are saved in one file must all have different ids, or all have none.
        """
        return self._native.id()

    @id.setter
    def id(self, id: str) -> None:
        self._native.set_id(id)

    def copy(self) -> State:
        """An independent stream with the same past and the same id."""
        return State(self._model, self._native.copy())

    __copy__ = copy

    def __getstate__(self) -> tuple[Any, ...]:
        return PICKLE_VERSION, self._model, self._model._native.states_to_bytes([self._native])

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        check_pickle_version(pickled[0])
        _, self._model, data = pickled
        [self._native] = self._model._native.states_from_bytes(data)

    def __repr__(self) -> str:
        name = "" if self.id is None else f" {self.id!r}"
        return f"<linattn.State{name} after {self.tokens} tokens>"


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
        # An unpickled model has only fingerprints until it is used, so a scheduler that passes it on loads nothing.
        self._loaded: Weights | Fingerprints = weights

    @property
    def _weights(self) -> Weights:
        loaded = self._loaded
        if isinstance(loaded, Fingerprints):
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
        """The width of a token's vector inside the model."""
        return self._native.d_model()

    def new_state(self, id: str | None = None) -> State:
        """A stream that has not begun, perhaps with an `id`. A bidirectional model has no streams."""
        state = State(self, self._native.new_state())
        if id is not None:
            state.id = id
        return state

    def save_state(self, state: State, path: PathLike) -> None:
        """Saves a stream. An existing file is replaced atomically, or left as it was."""
        self.save_states([state], path)

    def save_states(self, states: Sequence[State], path: PathLike) -> None:
        """Saves many streams in one file, with their ids."""
        self._native.save_states(natives(states), path)

    def load_state(self, path: PathLike) -> State:
        """Loads a file of one stream, which a model with the same config and weights has saved."""
        return State(self, self._native.load_state(path))

    def load_states(self, path: PathLike) -> list[State]:
        """Loads every stream of a file."""
        return [State(self, state) for state in self._native.load_states(path)]

    def __getstate__(self) -> tuple[Any, ...]:
        loaded = self._loaded
        return PICKLE_VERSION, tuple(self._source), *(loaded if isinstance(loaded, Fingerprints) else remember(loaded))

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        check_pickle_version(pickled[0])
        self._source, self._loaded = Source(*pickled[1]), Fingerprints(*pickled[2:])

    def __deepcopy__(self, memo: object) -> BaseModel:
        return self

    def __repr__(self) -> str:
        return f"<linattn.{type(self).__name__} from {self._source.model!r}>"


class Model(BaseModel):
    """An attention layer or a stack of blocks, perhaps with an input layer, positions, pooling and a head. See `load`.

    Results have the kind and type of `x`, or are float32 if `x` holds token ids. They have a row of `output_width`
    for each token. With pooling they have one for each sequence: the result for all that its stream has had so far,
    or zeros if that is nothing.
    """

    @property
    def input_width(self) -> int:
        """The values that a token of input has: 1 for a token id."""
        return self._native.ends()[0]

    @property
    def vocab_size(self) -> int | None:
        """The number of token ids, or None if the model takes vectors."""
        return self._native.ends()[1]

    @property
    def output_width(self) -> int:
        """The values in a row of output."""
        return self._native.ends()[2]

    @property
    def is_pooled(self) -> bool:
        """Whether the output has a row for each sequence, and not for each token."""
        return self._native.ends()[3]

    def _run(self, x: Any, layout: Ragged, states: list[_linattn.State] | None) -> Any:
        if self.vocab_size is None:
            return same_type(self._native.run(float32("x", x), layout, states), x)
        return same_kind(self._native.run_embedded(integers("x", x), layout, states), x)

    def forward(self, x: Array, lengths: Integers | None = None, *, cu_seqlens: Integers | None = None) -> Array:
        """Runs each sequence from its start.

        Args:
            x: [tokens, input_width] or [batch, tokens, input_width]. Token ids have no last axis.
            lengths: [batch]. What follows a sequence's end is not read, and comes out as zeros.
            cu_seqlens: Offsets from 0 to `tokens`, which divide one row of tokens into sequences.
        """
        y: Array = self._run(x, ragged(lengths, cu_seqlens), None)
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
        return self._run(x, ragged(lengths, cu_seqlens), changed), state

    def step(self, x: Array, state: States, *, inplace: bool = False) -> tuple[Array, States]:
        """`advance` by one token: `x` is [input_width] or an id for one stream. For a list it has a row for each."""
        state, changed = to_advance(state, inplace)
        native = self._native
        inputs, vocab_size, outputs, _ = native.ends()
        shape = (outputs,) if isinstance(state, State) else (len(changed), outputs)
        if vocab_size is not None:
            y = native.run_embedded(one_token_each("x", integers("x", x), state, ()), (None, None), changed)
            return same_kind(y.reshape(shape), x), state
        y = native.run(one_token_each("x", float32("x", x), state, (inputs,)), (None, None), changed)
        return same_type(y.reshape(shape), x), state
