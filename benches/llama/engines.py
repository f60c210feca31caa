"""llama.cpp and linattn behind the same few calls."""

from pathlib import Path
from typing import Any

import llama_cpp as ll
import numpy as np
from llama_cpp._logger import set_verbose
from numpy.typing import NDArray

import linattn

Array = NDArray[Any]

# llama.cpp's default number of tokens in a call.
BATCH = 512


class LlamaCpp:
    """With its default settings, through its C interface. Unless it `repacks`, all weights stay in their file."""

    def __init__(self, path: Path, threads: int, *, repacks: bool = True) -> None:
        set_verbose(False)
        ll.llama_backend_init()
        options = ll.llama_model_default_params()
        options.use_extra_bufts = repacks
        self.model = ll.llama_model_load_from_file(bytes(path), options)
        self.vocab = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self.model))
        self.threads, self.batch, self.position = threads, ll.llama_batch_init(BATCH, 0, 1), 0
        self.context: Any = None

    def start(self, streams: int, room: int) -> None:
        """Begins new streams, with room for so many tokens in each."""
        if self.context:
            ll.llama_free(self.context)
        options = ll.llama_context_default_params()
        options.n_ctx, options.n_seq_max = streams * room, streams
        options.n_threads = options.n_threads_batch = self.threads
        self.context, self.position = ll.llama_init_from_model(self.model, options), 0

    def reset(self) -> None:
        ll.llama_memory_clear(ll.llama_get_memory(self.context), False)
        self.position = 0

    def advance(self, ids: Array, every: bool = False) -> Array:
        """The logits after each row of `ids`, or after every token. They last until the next call."""
        batch, tokens = self.batch, ids.shape[1]
        batch.n_tokens = ids.size
        for i, token in enumerate(ids.ravel().tolist()):
            stream, t = divmod(i, tokens)
            batch.token[i], batch.pos[i], batch.logits[i] = token, self.position + t, every or t == tokens - 1
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
        assert ll.llama_decode(self.context, batch) == 0
        self.position += tokens
        return np.ctypeslib.as_array(ll.llama_get_logits(self.context), (ids.size if every else len(ids), self.vocab))

    def score(self, ids: Array) -> None:
        self.advance(ids, every=True)

    def close(self) -> None:
        ll.llama_free(self.context)
        ll.llama_model_free(self.model)


class Linattn:
    def __init__(self, path: Path, threads: int) -> None:
        linattn.set_num_threads(threads)
        model = linattn.load(path, precision="fast")
        assert isinstance(model, linattn.LanguageModel)
        self.model = model

    def start(self, streams: int, room: int) -> None:
        self.states = [self.model.new_state() for _ in range(streams)]

    def reset(self) -> None:
        self.start(len(self.states), 0)

    def advance(self, ids: Array, every: bool = False) -> Array:
        logits, _ = self.model.advance(ids, self.states, output="logits" if every else "last_logits", inplace=True)
        return np.reshape(logits, (-1, self.model.vocab_size))

    def score(self, ids: Array) -> None:
        self.model.log_likelihoods(ids)

    def close(self) -> None:
        del self.model, self.states


Engine = LlamaCpp | Linattn
