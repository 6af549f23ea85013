"""The two texts of a learned turn: the prompt that the model gets at inference, and what it should then write."""

import re
from contextlib import suppress
from typing import NamedTuple

from loraga.data.examples.messages import Conversation, Message, reasoning_of
from loraga.data.tokens.chat import ChatTemplate
from loraga.data.tokens.chat_style import ChatStyle
from loraga.data.tokens.sandbox import RefusedError
from loraga.data.tokens.tokenizer import any_of
from loraga.errors import InputError

_ANCHOR = "62840175393"  # Added to the history's last message, it shows where the history ends in a rendered text.
_UNITS = re.compile(r"<[^<>\s]{1,40}>|\w+|.", re.DOTALL)  # Texts are compared by whole tags and words.
_OPENS, _CLOSES = "<think>", "</think>"
_INLINE = re.compile(rf"\s*(?:{_OPENS})?(.*){_CLOSES}\s*", re.DOTALL)
_UNREASONED = f"have no reasoning, although the chat template opens the answer with {_OPENS}"


class Turn(NamedTuple):
    prompt: str
    answer: str  # It ends with the token that ends the turn.
    note: str | None = None
    hidden: tuple[tuple[int, int], ...] = ()  # These ranges of the answer's characters are not learned.


def hidden_ranges(answer: str, message: Message) -> tuple[tuple[int, int], ...]:
    """Where the pieces of `message` that are not to be learned stand in `answer`, which is its written form."""
    ranges: list[tuple[int, int]] = []
    position, has_learned = 0, False
    for text, is_learned in message.get("pieces", []):
        start, end = _place_of(text, answer, position) if text else (position, len(answer))
        if start < 0 and not is_learned and text.strip() and text in (message["content"] or ""):
            raise InputError(f"the chat template rewrites {text[:40]!r}, so that part can't be kept from being learned")
        if start < 0:
            continue
        if not is_learned:
            ranges.append((start if has_learned else 0, end))  # A prefill takes in what the template puts before it.
        position, has_learned = end, has_learned or is_learned
    return tuple(ranges)


def _place_of(text: str, answer: str, start: int) -> tuple[int, int]:
    """The range of `text` in `answer`, or -1 twice. A template may change white space, and open the reasoning."""
    exact = answer.find(text, start)
    if exact >= 0:
        return exact, exact + len(text)
    words = re.findall(r"</?think>|[^\s<]+|<", text.lstrip().removeprefix(_OPENS))
    found = re.compile(r"\s*".join(map(re.escape, words))).search(answer, start) if words else None
    return found.span() if found else (-1, -1)


def _inline_reasoning(message: Message) -> re.Match[str] | None:
    """The start of the message's text up to the end of its reasoning. Group 1 is the reasoning without its tags."""
    return _INLINE.match(message["content"]) if _CLOSES in (message["content"] or "") else None


class Turns:
    def __init__(self, template: ChatTemplate, style: ChatStyle, eos_token: str) -> None:
        self._template, self._style, self._eos_token = template, style, eos_token
        self._knows_tags = _CLOSES in str(template.source)

    def last(self, conversation: Conversation) -> Turn:
        """The conversation's last message, which is the assistant's."""
        *earlier, message = conversation.messages
        history = conversation.with_messages(earlier)
        prompt = self._template.render(history, open_answer=True)
        message, answer = self._with_reasoning_in_place(history, prompt, message)
        if "tool_calls" in message:
            self._check_calls(history, prompt, message, answer)
        is_open, is_closed = (prompt[-100:].rstrip().endswith(tag) for tag in (_OPENS, _CLOSES))
        # A template strips reasoning to shorten the history. The model still has to write it in its own turn.
        if _CLOSES not in answer and not is_closed:
            inline, reasoning = _inline_reasoning(message), reasoning_of(message)
            if inline and inline[1].strip() not in answer:
                answer = inline[0] + answer.lstrip()
            elif reasoning and is_open:
                answer = f"{reasoning.strip()}\n{_CLOSES}\n\n{answer.lstrip()}"
        if is_open:
            answer = re.sub(rf"\A\s*{_OPENS}\s*", "", answer)
        note = _UNREASONED if is_open and _CLOSES not in answer else None
        answer = self._ended(answer)
        return Turn(prompt, answer, note, hidden_ranges(answer, conversation.messages[-1]))

    def opened(self, history: Conversation, prefill: str) -> tuple[str, str]:
        """The prompt after `history`, and the text of an answer as far as its `prefill` goes."""
        begun = {"role": "assistant", "content": prefill + _ANCHOR}
        turn = self.last(history.with_messages([*history.messages, begun]))
        return turn.prompt, turn.answer.partition(_ANCHOR)[0]

    def _with_reasoning_in_place(self, history: Conversation, prompt: str, message: Message) -> tuple[Message, str]:
        """The message with its reasoning where the template looks for it, and its text."""
        key, inline = self._style.reasoning_key, _inline_reasoning(message)
        if key and reasoning_of(message):
            message = message | {key: reasoning_of(message)}
        answer = self._answer(history, prompt, message)
        if key and inline and not reasoning_of(message):
            is_foreign = _OPENS in inline[0] and not self._knows_tags
            if is_foreign or answer.count(_CLOSES) != message["content"].count(_CLOSES):
                message = message | {key: inline[1].strip(), "content": message["content"][inline.end() :]}
                answer = self._answer(history, prompt, message)
        return message, answer

    def _check_calls(self, history: Conversation, prompt: str, message: Message, answer: str) -> None:
        """A template that writes the same text without the turn's last call has no place for that call."""
        if others := message["tool_calls"][:-1]:
            fewer = message | {"tool_calls": others}
            problem = "several tool calls in one turn. Give each call a turn of its own, with its result after it."
        else:
            fewer = message | {"content": message["content"] or ""}
            del fewer["tool_calls"]
            problem = "tool calls. Set chat_template to chatml, or to another one that can."
        with suppress(RefusedError):
            if self._answer(history, prompt, fewer) == answer:
                raise InputError(f"the chat template can't write {problem}")

    def _answer(self, history: Conversation, prompt: str, message: Message) -> str:
        """What `message` adds to the text."""
        whole = self._template.render(history.with_messages([*history.messages, message]))
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template writes the history or the answer's opening differently once there is an answer. So only the
        # parts of the two texts that follow the history are compared.
        if history.messages:
            *earlier, last = history.messages
            anchored = [*earlier, last | {"content": (last["content"] or "") + _ANCHOR}]
            prompt = self._template.render(history.with_messages(anchored), open_answer=True).rpartition(_ANCHOR)[2]
            whole = self._template.render(history.with_messages([*anchored, message])).rpartition(_ANCHOR)[2]
        shared = 0
        for ours, theirs in zip(_UNITS.finditer(prompt), _UNITS.finditer(whole), strict=False):
            if ours[0] != theirs[0]:
                break
            shared = ours.end()
        opening, answer = prompt[shared:], whole[shared:]
        if _CLOSES in opening and _CLOSES in answer:  # The prompt has closed the reasoning already.
            return answer.partition(_CLOSES)[2].lstrip()
        start = answer.find((message["content"] or "").strip())
        has_more = "tool_calls" in message or reasoning_of(message) or _CLOSES in answer[: max(start, 0)]
        return answer[max(start, 0) :] if opening.strip() and not has_more else answer

    def _ended(self, answer: str) -> str:
        """`answer` up to its end token. Generation stops there, so what the template puts after it is not learned."""
        tail, end = self._style.after_answer, self._style.end_token
        if answer.endswith(tail) and (end or tail or not self._style.end_tokens):
            return answer.removesuffix(tail) + ("".join(tail.partition(end)[:2]) if end else self._eos_token)
        ends = [found.end() for found in any_of(self._style.end_tokens).finditer(answer)]
        return answer[: ends[-1]] if ends else answer + (end or self._eos_token)
