"""The prompts, settings and results of generating text."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

from ._engine import count

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = "str | Messages | Mapping[str, Any]"

DEFAULT_TOKENS = 256


class Options(TypedDict, total=False):
    max_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    special: bool
    draft: Literal["off", "auto"] | int


@dataclass(frozen=True)
class Completion:
    """A generated text, and why it ended: "stop" or "length".

    If they were asked for, `logprobs` has a value for each of `ids`, and `top_logprobs` the likeliest ids in its place.
    """

    text: str
    ids: list[int]
    finish_reason: str
    prompt_tokens: int
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]


def native_options(options: Options, logprobs: int | None = None) -> dict[str, object]:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    top_k, seed, stop = options.get("top_k"), options.get("seed"), options.get("stop")
    return {
        **dict.fromkeys(Options.__annotations__),
        **options,
        "max_tokens": count("max_tokens", options.get("max_tokens", DEFAULT_TOKENS)),
        "top_k": None if top_k is None else count("top_k", top_k),
        "seed": None if seed is None else count("seed", seed, 2**64 - 1),
        "stop": [stop] if isinstance(stop, str) else list(stop or []),
        "special": options.get("special", False),
        "logprobs": None if logprobs is None else count("logprobs", logprobs),
    }


def is_one_prompt(prompts: object) -> bool:
    """A list of messages is one conversation."""
    if isinstance(prompts, list | tuple):
        return bool(prompts) and isinstance(prompts[0], Mapping) and "role" in prompts[0]
    return isinstance(prompts, str | Mapping)


def native_prompt(prompt: object) -> tuple[str, bool]:
    if not is_one_prompt(prompt):
        raise TypeError(f"a prompt must be a string or a list of messages, not {type(prompt).__name__}")
    return (prompt, False) if isinstance(prompt, str) else (json.dumps(prompt), True)
