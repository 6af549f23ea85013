"""Finds the parts of a conversation that a chat template left out."""

import json
from collections.abc import Iterator
from functools import cached_property

from loraga.data.examples.messages import Conversation, reasoning_of


def lost_parts(conversation: Conversation, text: str, answers: dict[int, str]) -> list[str]:
    """The kinds of parts that `text` lacks. `answers` are the texts of the learned turns, by position.

    Reasoning in a turn that isn't learned doesn't count, since the template drops it at inference too.
    """
    lost: list[str] = []
    for kind, where, part in _parts(conversation, _Text(text), answers):
        if part and kind not in lost and not where.holds(part):
            lost.append(kind)
    return lost


def _parts(conversation: Conversation, whole: "_Text", answers: dict[int, str]) -> Iterator[tuple[str, "_Text", str]]:
    for tool in conversation.tools or []:
        if isinstance(function := tool.get("function"), dict):
            yield "their list of tools", whole, str(function.get("name", ""))
    for index, message in enumerate(conversation.messages):
        where, content = _Text(answers[index]) if index in answers else whole, message["content"] or ""
        thought, _, said = content.rpartition("</think>") if message["role"] == "assistant" else ("", "", content)
        yield f"the text of a message from the {message['role']}", where, said
        for call in message.get("tool_calls", []):
            arguments = call["function"]["arguments"]
            values = arguments.values() if isinstance(arguments, dict) else [arguments]
            for part in (call["function"]["name"], *(value for value in values if isinstance(value, str))):
                yield "a tool call", where, part
        if index in answers:
            yield "their reasoning", where, reasoning_of(message)
            yield "their reasoning", where, thought.replace("<think>", "")


class _Text:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0  # Parts mostly come in order, so each search starts at the last find.

    def holds(self, part: str) -> bool:
        """A template may change case and white space, or write the part as JSON."""
        forms = [_squeezed(form) for form in (part, json.dumps(part, ensure_ascii=False)[1:-1])]
        for start in (self._position, 0):
            for form in forms:
                if (found := self._plain.find(form, start)) >= 0:
                    self._position = found
                    return True
        return False

    @cached_property
    def _plain(self) -> str:
        return _squeezed(self._text)


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())
