"""A model class for EleutherAI's lm-evaluation-harness. Importing this module registers it as "linattn".

`python -m linattn.lm_eval` is the harness's own command, with the class registered.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

# The harness registers its own classes only if none is there yet.
import lm_eval.models  # noqa: F401
import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from . import LanguageModel, load

# Tokens whose logits are held at a time.
_PIECE = 64


@register_model("linattn")
class LinattnLM(TemplateLM):
    """Takes the arguments of `linattn.load`, with the model as `pretrained`, and a `max_length` for the context."""

    def __init__(self, pretrained: str, max_length: int | None = None, **options: Any) -> None:
        super().__init__()
        # The harness passes these to every class. A batch's size changes no result here.
        for unused in ("batch_size", "max_batch_size", "device"):
            options.pop(unused, None)
        self.model: LanguageModel = load(pretrained, **options)
        self.max_length = int(max_length or self.model.context_length or 2**31)
        self.tokenizer_name = str(pretrained).replace("/", "__")

    tokenizer_name = ""

    @property
    def eot_token_id(self) -> int:
        return self.model.end_token_ids[0]

    @property
    def prefix_token_id(self) -> int:
        opening = self.model._weights.text().opening_token_id()
        return self.eot_token_id if opening is None else opening

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.model.encode(string, start=add_special_tokens is not False, special=True)

    def chat_template(self, chat_template: bool | str = False) -> str:
        return ""

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        prompt = self.model.apply_chat_template(chat_history, add_generation_prompt=add_generation_prompt)
        if add_generation_prompt:
            return prompt
        # The last message is to be continued, so its end marker goes.
        last = chat_history[-1]["content"].strip()
        return prompt[: prompt.rindex(last) + len(last)]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        by_context: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (_key, context, continuation) in enumerate(requests):
            by_context[tuple(context[-max(1, self.max_length + 1 - len(continuation)) :])].append(index)
        results = [(0.0, True)] * len(requests)
        for context, indices in by_context.items():
            state = self.model.new_state()
            self.model.advance(np.array(context[:-1], np.int64), state, output="hidden", inplace=True)
            for index in indices:
                key, _context, continuation = requests[index]
                results[index] = self._score(state, [context[-1], *continuation])
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[index])
        return results

    def _score(self, state: Any, ids: list[int]) -> tuple[float, bool]:
        """The log-likelihood of all but the first of `ids`, and whether each was the likeliest."""
        total, is_greedy = 0.0, True
        for start in range(0, len(ids) - 1, _PIECE):
            piece = np.array(ids[start : start + _PIECE + 1])
            logits, state = self.model.advance(piece[:-1], state)
            logits -= logits.max(-1, keepdims=True)
            total += float((logits[np.arange(len(logits)), piece[1:]] - np.log(np.exp(logits).sum(-1))).sum())
            is_greedy &= bool((logits.argmax(-1) == piece[1:]).all())
        return total, is_greedy

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            windows = utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
            total = 0.0
            for context, scored in map(utils.make_disjoint_window, windows):
                # The last token is only predicted, so it may lie past the context length.
                ids, state = context + scored, self.model.new_state()
                each, _ = self.model.advance(ids[:-1], state, output="log_likelihoods", inplace=True)
                [logits], _ = self.model.advance(np.zeros((1, 0), np.int64), [state], output="last_logits")
                total += float(each[len(context) :].sum(dtype=np.float64))
                total += float(logits[ids[-1]] - np.logaddexp.reduce(logits.astype(np.float64)))
            totals.append(total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        by_settings: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_settings[repr(request.args[1])].append(index)
        texts = [""] * len(requests)
        for indices in by_settings.values():
            settings = requests[indices[0]].args[1]
            until = settings.get("until") or []
            completions = self.model.complete(
                [requests[index].args[0] for index in indices],
                max_tokens=settings.get("max_gen_toks", settings.get("max_new_tokens", 256)),
                temperature=settings.get("temperature", 1.0) if settings.get("do_sample") else 0.0,
                top_k=settings.get("top_k"),
                top_p=settings.get("top_p"),
                repetition_penalty=settings.get("repetition_penalty"),
                stop=[stop for stop in ([until] if isinstance(until, str) else until) if stop],
                special=True,
            )
            for index, completion in zip(indices, completions, strict=True):
                texts[index] = completion.text
                self.cache_hook.add_partial("generate_until", requests[index].args, completion.text)
        return texts


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
