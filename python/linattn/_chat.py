"""Conversations with tools: messages in; thinking, text and calls out."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _linattn
from ._generation import Messages, Options, native_options
from ._model import BaseModel

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool. `arguments` is None if the model did not finish them."""

    id: str
    name: str
    arguments: dict[str, Any] | None


@dataclass(frozen=True)
class Reply:
    """What the assistant said, and why it ended: "stop", "tool_calls" or "length".

    `message` has all of it in OpenAI's form, to add to the conversation.
    """

    thinking: str
    text: str
    calls: list[ToolCall]
    finish_reason: str
    message: dict[str, Any]


def _call(call: Mapping[str, Any]) -> ToolCall:
    try:
        arguments = json.loads(call["function"]["arguments"])
    except ValueError:
        arguments = None
    return ToolCall(call["id"], call["function"]["name"], arguments)


class ChatModel(BaseModel):
    """The part of `LanguageModel` that holds conversations."""

    def chat(
        self,
        messages: Messages,
        tools: Messages | None = None,
        schema: Mapping[str, Any] | None = None,
        *,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        thinking_budget_tokens: int | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """The assistant's next message.

        Args:
            messages: As in OpenAI's chat completions.
            tools: Functions that the model may call, each with a `name` and a JSON schema as its `parameters`.
            schema: A JSON schema that the text keeps to, unless the model calls a tool instead.
            tool_choice: "auto", "none", "required", or a function with a `name`.
            parallel_tool_calls: With False, the reply ends after its first call.
            enable_thinking: By default the template decides, except that a schema turns thinking off.
            reasoning_effort: For a template that reads it. "none" turns thinking off.
            thinking_budget_tokens: Closes the thinking after this many tokens.
            continue_final_message: The model goes on with the last message.
            chat_template_kwargs: More variables for the template.
            options: As for `stream`, except that `max_tokens` has no default limit.
        """
        chat = {
            "messages": messages,
            "tools": tools or [],
            "schema": schema,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "enable_thinking": enable_thinking,
            "reasoning_effort": reasoning_effort,
            "thinking_budget_tokens": thinking_budget_tokens,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs or {},
        }
        if options.get("special"):
            raise ValueError("special does not apply to a conversation: what a message spells stays text")
        options.setdefault("max_tokens", sys.maxsize)
        text, finish_reason = _linattn.chat(self._weights.generator(options), json.dumps(chat), native_options(options))
        message = json.loads(text)
        calls = [_call(call) for call in message.get("tool_calls", [])]
        return Reply(message.get("reasoning_content", ""), message["content"], calls, finish_reason, message)
