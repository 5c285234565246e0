"""Conversations, and which of their tokens the assistant wrote."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mechfourier.core.errors import InputError
from mechfourier.data.messages import brief
from mechfourier.data.prefix_tree import shared_length
from mechfourier.data.tokenizing import chat_text, offsets_of, tokens_over

Turn = Mapping[str, Any]
_MARK = "\ue000"  # A character for private use, which no template treats specially.


@dataclass(frozen=True, init=False, repr=False)
class Chats:
    """Conversations for a chat model. They are put through its template, and scored on the assistant's tokens.

    A plain list of conversations, or a table with the column `messages`, is taken for `Chats` with no options. One
    that is longer than `max_tokens` is split between exchanges, and each piece starts with any system message.

    Args:
        conversations: Each is a list of messages, such as `{"role": "user", "content": "Hello"}`. It may also be a
            mapping that holds those as `messages`, beside `tools` or `chat_template_kwargs` of its own.
        **options: What the template is given, such as `enable_thinking=False`, or another `chat_template`.

    Attributes:
        messages: Each conversation's messages.
        options: What the template is given for each.
    """

    messages: list[list[Turn]]
    options: list[dict[str, Any]]

    def __init__(self, conversations: Iterable[Any], **options: Any) -> None:
        if hasattr(conversations, "to_dict") and hasattr(conversations, "columns"):
            conversations = conversations.to_dict("records")
        rows = [row if isinstance(row, Mapping) else {"messages": row} for row in conversations]
        if rows and "role" in rows[0]:  # The messages of one conversation.
            rows = [{"messages": rows}]
        messages = [_checked_turns(row.get("messages"), number) for number, row in enumerate(rows)]
        vars(self).update(messages=messages, options=[_own_options(row) | options for row in rows])

    def __len__(self) -> int:
        return len(self.messages)

    def __repr__(self) -> str:
        return f"Chats({len(self):,})"


def exchanges(turns: list[Turn]) -> tuple[list[Turn], list[list[Turn]]]:
    """The system messages that open a conversation, and each question with all that answers it."""
    roles = [turn["role"] for turn in turns]
    first = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), 0)
    starts = [at for at in range(first + 1, len(turns)) if roles[at - 1 : at + 1] == ["assistant", "user"]]
    return turns[:first], [turns[start:stop] for start, stop in pairwise([first, *starts, len(turns)])]


def chat_tokens(tokenizer: Any, turns: list[Turn], options: Mapping[str, Any]) -> tuple[list[int], list[bool]]:
    """A conversation's tokens, and which of them the assistant wrote, with the one that ends each of its turns."""
    text = chat_text(tokenizer, turns, **options)
    ids, offsets = offsets_of(tokenizer, text, "Finding the assistant's tokens")
    closing = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    written: set[int] = set()
    for at, turn in enumerate(turns):
        if turn["role"] != "assistant" or not (turn.get("content") or turn.get("tool_calls")):
            continue
        # Few templates say where a turn is, so it is found by what changes when it says something else.
        other = chat_text(
            tokenizer, [*turns[:at], {"role": "assistant", "content": _MARK}, *turns[at + 1 :]], **options
        )
        start = shared_length([text, other])
        own = tokens_over(offsets, range(start, len(text) - shared_length([text[start:][::-1], other[::-1]])))
        if own:
            ended = own[-1] + 1 < len(ids) and ids[own[-1] + 1] in closing
            written.update(range(own[0], own[-1] + 1 + ended))
    return ids, [index in written for index in range(len(ids))]


def _checked_turns(given: Any, row: int) -> list[Turn]:
    turns = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(turns, Sequence) or not turns or not all(isinstance(t, Mapping) and "role" in t for t in turns):
        raise InputError(f"Chat {row} is {brief(given)}, but must be a list of messages, each with a role and content.")
    # A table fills in the keys that other messages have, and templates would take those for tool calls.
    return [{key: value for key, value in turn.items() if value is not None or key == "content"} for turn in turns]


def _own_options(row: Mapping[str, Any]) -> dict[str, Any]:
    own, tools = row.get("chat_template_kwargs"), row.get("tools")
    options = dict(own) if isinstance(own, Mapping) else {}
    if isinstance(tools, list | np.ndarray) and len(tools):
        options["tools"] = list(tools)
    return options
