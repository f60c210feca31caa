"""Language models: token ids or text in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from ._arrays import Integers, integers, same_kind
from ._engine import count
from ._model import BaseModel, State, States, natives, one_token_each, ragged, to_advance

if TYPE_CHECKING:
    from collections.abc import Sequence

    from typing_extensions import Unpack

Ids: TypeAlias = "Integers | Sequence[Sequence[int]]"
Output: TypeAlias = Literal["logits", "last_logits", "hidden", "log_likelihoods"]


@dataclass(frozen=True)
class Score:
    """How well a model predicts a document. The log-likelihood is in nats, and `tokens` counts those scored."""

    log_likelihood: float
    tokens: int
    bytes: int
    perplexity: float
    bits_per_byte: float


class _StreamOptions(TypedDict, total=False):
    state: State | None
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None


class LanguageModel(BaseModel):
    """A checkpoint of flash-linear-attention, from `load`.

    Results are float32: tensors if the ids are, and otherwise NumPy arrays. The methods that take or give text
    need a tokenizer: the one in a GGUF file, a `tokenizer.json` beside the weights, or the one given to `load`.
    """

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self._native.vocab_size()

    @property
    def context_length(self) -> int | None:
        """The most tokens that a stream may have, or None if its state has a fixed size."""
        return self._native.context_length()

    @property
    def start_token_ids(self) -> list[int]:
        """What goes before every document and new stream: as a rule one token, or none."""
        return self._weights.text().start_token_ids()

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens at which a generation stops."""
        return self._weights.text().end_token_ids()

    def forward(
        self,
        ids: Ids,
        lengths: Integers | None = None,
        *,
        cu_seqlens: Integers | None = None,
        output: Output = "logits",
    ) -> Any:
        """Runs each sequence from its start.

        Args:
            ids: [tokens] or [batch, tokens].
            lengths: [batch]. What follows a sequence's end is not read, and comes out as zeros.
            cu_seqlens: Offsets from 0 to `tokens`, which divide one row of ids into sequences.
            output: "logits" as [..., tokens, vocab_size]; "last_logits" as [sequences, vocab_size], or
                [vocab_size] for a lone sequence; "hidden", after the final norm, as [..., tokens, d_model]; or
                "log_likelihoods" as [..., tokens].
        """
        return same_kind(self._native.run_ids(integers("ids", ids), ragged(lengths, cu_seqlens), None, output), ids)

    def log_likelihoods(self, ids: Ids, lengths: Integers | None = None, *, cu_seqlens: Integers | None = None) -> Any:
        """ln p(id | the ids before it), in the shape of `ids`, with 0 for each sequence's first.

        It never holds all the logits at once.
        """
        return self.forward(ids, lengths, cu_seqlens=cu_seqlens, output="log_likelihoods")

    def advance(
        self,
        ids: Ids,
        state: States,
        lengths: Integers | None = None,
        *,
        cu_seqlens: Integers | None = None,
        output: Output = "logits",
        inplace: bool = False,
    ) -> tuple[Any, States]:
        """Continues a stream, or a list with one for each sequence. The other arguments are those of `forward`.

        Returns the output and the new states. With `inplace`, those are the given ones, changed.
        """
        state, changed = to_advance(state, inplace)
        y = self._native.run_ids(integers("ids", ids), ragged(lengths, cu_seqlens), changed, output)
        return same_kind(y, ids), state

    def step(self, ids: int | Integers, state: States, *, inplace: bool = False) -> tuple[Any, States]:
        """`advance` by one token. An id and a stream give logits as [vocab_size]; lists, as [streams, vocab_size]."""
        state, changed = to_advance(state, inplace)
        tokens = one_token_each("ids", integers("ids", ids), state, ())
        return same_kind(self._native.run_ids(tokens, (None, None), changed, "last_logits"), ids), state

    def encode(self, text: str, *, start: bool = True, special: bool = False) -> list[int]:
        """The ids of a text.

        Args:
            text: By default a whole document.
            start: Puts the model's start token first, if it has one.
            special: Reads the spelling of a special token, such as `<|im_end|>`, as that token and not as text.
        """
        return self._weights.text().encode(text, start, special)

    def decode(self, ids: Integers) -> str:
        """The text of `ids`, which is [tokens]."""
        array = integers("ids", ids)
        if array.ndim != 1:
            raise ValueError(f"ids: expected shape [tokens], found {list(array.shape)}")
        known = [
            count(f"the token id at position {at}", id, self.vocab_size - 1) for at, id in enumerate(array.tolist())
        ]
        return self._weights.text().decode(known)

    def score(self, documents: Iterable[str]) -> list[Score]:
        """Scores each document from its start. They are batched, whatever their lengths."""
        if isinstance(documents, str):
            raise TypeError("documents must be a list of strings, not one string")
        return [Score(*fields) for fields in self._weights.text().score(list(documents))]

    def read(self, text: str, state: State | None = None) -> State:
        """A new stream that has read `text`, after whatever `state` had."""
        [new], [changed] = to_advance([self.new_state() if state is None else state], inplace=state is None)
        self._weights.text().read(text, changed)
        return new

    def stream(
        self,
        prompt: str = "",
        *,
        state: State | None = None,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Continues `prompt` in pieces of whole characters, until the end token or `max_tokens`.

        Args:
            prompt: Read first, and not repeated in the result.
            state: What came before the prompt, as from `read`. It is left unchanged.
            max_tokens: The most tokens to draw.
            temperature: Divides the logits. With 0, the likeliest token is taken.
            top_k: Draws from only this many of the likeliest tokens.
            top_p: Draws from only the likeliest tokens that together have this probability.
            seed: By default a fresh one.
        """
        top_k = None if top_k is None else count("top_k", top_k)
        seed = None if seed is None else count("seed", seed, 2**64 - 1)
        options = (temperature, top_k, top_p, seed, count("max_tokens", max_tokens))
        [start] = natives([self.new_state() if state is None else state])
        return self._weights.text().generate(prompt, start, options)

    def generate(self, prompt: str = "", **options: Unpack[_StreamOptions]) -> str:
        """The whole text that `stream` gives for the same arguments."""
        return "".join(self.stream(prompt, **options))
