"""Conversations, as OpenAI's `messages`, ShareGPT's `conversations` and Alpaca's `history` hold them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lora_ens.errors import LoraEnsError

COLUMNS = ("messages", "conversations", "conversation")
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_ROLES = {
    SYSTEM: SYSTEM,
    "developer": SYSTEM,
    USER: USER,
    "human": USER,
    ASSISTANT: ASSISTANT,
    "gpt": ASSISTANT,
}


class Turn(NamedTuple):
    role: str
    content: Any  # text, once it has been checked


def listed_in(cell: Any) -> list[Any] | None:
    """The list that a cell holds. A CSV has it as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return None
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else None


def turns_of(messages: Sequence[Any], where: str) -> list[Turn]:
    turns = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping):
            raise LoraEnsError(f"{where}'s message {number} must be an object with a role and a content.")
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if str(role).lower() not in _ROLES or message.get("tool_calls") or message.get("function_call"):
            raise LoraEnsError(
                f"{where}'s message {number} has the role {str(role)[:40]!r} or a tool call. Only text from "
                "the system, the user and the assistant is read."
            )
        if isinstance(content, list | np.ndarray):
            if not all(isinstance(own, Mapping) and isinstance(own.get("text"), str) for own in content):
                raise LoraEnsError(f"{where}'s message {number} holds something other than text.")
            content = "".join(own["text"] for own in content)
        turns.append(Turn(_ROLES[str(role).lower()], content))
    return turns


def history_of(cell: Any) -> list[Turn]:
    """Alpaca's pairs of earlier prompts and answers. A column of that name may also hold anything else."""
    pairs = [listed_in(own) or () for own in listed_in(cell) or ()]
    if any(len(own) != 2 for own in pairs):
        return []
    return [Turn(role, content) for own in pairs for role, content in zip((USER, ASSISTANT), own)]
