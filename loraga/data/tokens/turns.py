"""The two texts of a learned turn: the prompt that the model gets at inference, and what it should then write.

What a chat template does with answers, reasoning and tool calls is found by rendering made-up conversations.
"""

import itertools
import json
import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from loraga.data.examples.messages import REASONING_KEYS, Conversation, Message, reasoning_of
from loraga.data.tokens.chat import ChatTemplate, RefusedError
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.data.tokens.vocabularies import any_of
from loraga.errors import InputError

# These texts have only digits, so they can be found again whatever a template does to them.
_QUESTION, _ANSWER, _THOUGHT, _ARGUMENT, _RESULT = (f"40517{number}86239" for number in range(5))
_SYSTEM: Message = {"role": "system", "content": "Be brief."}
_USER: Message = {"role": "user", "content": _QUESTION}
_ASSISTANT: Message = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": _PARAMETERS}}]
_CALLS = [{"type": "function", "function": {"name": "find", "arguments": {"x": _ARGUMENT}}}]
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_TOOL_RESULT: Message = {"role": "tool", "name": "find", "content": _RESULT}

_ANCHOR = "62840175393"  # Added to the history's last message, it shows where the history ends in a rendered text.
_UNITS = re.compile(r"<[^<>\s]{1,40}>|\w+|.", re.DOTALL)  # Texts are compared by whole tags and words.


class Tags(NamedTuple):
    """What opens and what closes a turn's reasoning."""

    opens: str
    closes: str

    def reasoning_in(self, text: str) -> re.Match[str] | None:
        """The start of `text` up to the end of its reasoning. Group 1 is the reasoning without its tags."""
        if self.closes not in text:
            return None
        return re.match(rf"\s*(?:{re.escape(self.opens)})?(.*){re.escape(self.closes)}\s*", text, re.DOTALL)


# A row may use the first pair under any template. The second is Gemma 4's.
_THINK, _CHANNEL = Tags("<think>", "</think>"), Tags("<|channel>thought", "<channel|>")


@dataclass(frozen=True)
class CallForm:
    """The form in which a template needs a turn that calls tools."""

    needs_ids: bool = False
    needs_null_content: bool = False
    needs_json_text: bool = False

    def applied(self, messages: list[Message]) -> list[Message]:
        if self == CallForm():
            return messages
        result, ids, waiting = [], (f"call{number:05}" for number in itertools.count()), deque[str]()
        for message in messages:
            if "tool_calls" in message:
                calls = [self._call(call, next(ids)) for call in message["tool_calls"]]
                waiting = deque(call.get("id", "") for call in calls)
                content = message["content"] or (None if self.needs_null_content else "")
                message = message | {"tool_calls": calls, "content": content}
            elif message["role"] == "tool" and self.needs_ids and waiting:
                message = {"tool_call_id": waiting.popleft()} | message
            result.append(message)
        return result

    def _call(self, call: dict[str, Any], spare_id: str) -> dict[str, Any]:
        if self.needs_json_text:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            call = call | {"function": call["function"] | {"arguments": arguments}}
        return {"id": spare_id} | call if self.needs_ids else call


class ChatStyle:
    """What was found out about one template. A template that can't write a question and its answer is refused."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._added = any_of(tokenizer.added_tokens)
        self.tags = _CHANNEL if _CHANNEL.closes in str(template.source) else _THINK
        self._stops = {tokenizer.spelling(token) for token in tokenizer.stop_ids()}
        self._head = [] if self._render([_USER, _ASSISTANT], head=[]) else [_SYSTEM]
        try:
            text = template.render(Conversation([*self._head, _USER, _ASSISTANT]))
        except RefusedError as error:
            raise InputError(f"the chat template fails on a question and its answer: {error.__cause__}") from error
        if lost := [role for role, said in (("user", _QUESTION), ("assistant", _ANSWER)) if said not in text]:
            raise InputError(
                f"the chat template leaves out the text of the {' and the '.join(lost)}. It gets `messages`, "
                "each with a `role` and a `content`."
            )
        self.after_answer = text.rpartition(_ANSWER)[2]
        self.end_token = self._find_end_token()
        self.leaves_turns_open = self.end_token is not None and self.end_token not in self.after_answer

    def _render(self, messages: list[Message], head: list[Message] | None = None, **options: Any) -> str:
        """The text, or an empty one if the template refuses these messages."""
        conversation = Conversation([*(self._head if head is None else head), *messages], options.pop("tools", None))
        try:
            return self._template.render(conversation, **options)
        except RefusedError:
            return ""

    def _find_end_token(self) -> str | None:
        """The token that ends an answer.

        Some templates add a further token after the last turn, so the tokens that also follow an earlier answer are
        preferred. GPT-OSS's ends the last answer with another token than earlier ones, and then that token counts.
        GLM's writes no end at all, and its model stops at the token that opens the next turn.
        """
        in_history = self._render([_USER, _ASSISTANT, _USER]).rpartition(_ANSWER)[2]
        tokens = self._added.findall(self.after_answer)
        if not tokens:
            following = self._added.match(in_history.removeprefix(self.after_answer))
            return following[0] if following and following[0] in self._stops else None
        tokens = self._added.findall(os.path.commonprefix([self.after_answer, in_history])) or tokens
        return next((token for token in tokens if token in self._stops), tokens[0])

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key under which the template looks for a turn's reasoning."""
        return next((k for k in REASONING_KEYS if _THOUGHT in self._render([_USER, _ASSISTANT | {k: _THOUGHT}])), None)

    @cached_property
    def call_form(self) -> CallForm:
        """The plainest form in which the template writes a tool call."""
        forms = (CallForm(*switches) for switches in itertools.product([False, True], repeat=3))
        return next((form for form in forms if self._after_call(form)[1]), CallForm())

    @cached_property
    def takes_mappings(self) -> bool:
        """Whether it writes a tool's result that is a mapping as JSON. Others would write it as Python prints it."""
        result = {"role": "tool", "name": "find", "content": json.dumps({"y": _RESULT}), "is_json": True}
        messages = self.call_form.applied([_USER, _CALL, result])
        return f'{{"y":"{_RESULT}"}}' in "".join(self._render(messages, tools=_TOOLS).split())

    def _after_call(self, form: CallForm, *more: Message) -> tuple[str, str, str]:
        return self._render(form.applied([_USER, _CALL, *more]), tools=_TOOLS).rpartition(_ARGUMENT)

    @cached_property
    def end_tokens(self) -> list[str]:
        """The tokens that end an answer and a tool call, in this order. They may be the same one."""
        _, is_written, tail = self._after_call(self.call_form, *[_TOOL_RESULT] * self.leaves_turns_open)
        tokens = self._added.findall(tail.partition(_RESULT)[0]) if is_written else []
        ends = [token for token in tokens if token == self.end_token or token in self._stops][:1]
        # Gemma 4 hands over to the tool with the tag that opens its response.
        ends = ends or [token for token in tokens[-1:] if self._delimits_turns(token) or "response" in token]
        return list(dict.fromkeys(filter(None, [self.end_token, *ends])))

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The tokens that open or end a turn. Tags around reasoning belong to a turn's text."""
        rounds = [_USER, _ASSISTANT, _USER]
        text = self._render(rounds, head=[_SYSTEM], open_answer=True) + self._render(rounds, open_answer=True)
        tail = self._after_call(self.call_form, _TOOL_RESULT)
        around_result = self._added.findall(tail[2]) if tail[1] else []
        tokens = {token for token in around_result if self._delimits_turns(token)}
        tokens |= {*self._added.findall(text), *self.end_tokens, *self._stops}
        tokens |= {self._tokenizer.special_tokens.get("bos_token", "")}
        added = tokens.intersection(self._tokenizer.added_tokens)
        added -= set(self._added.findall("".join(self.tags)))
        return {token for token in added if not re.search("think|reason", token, re.IGNORECASE)}

    def _delimits_turns(self, token: str) -> bool:
        """Whether a token near a tool call opens or ends a turn. Tags such as </tool_call> belong to a turn's text."""
        return self._tokenizer.added_tokens[token] and "tool" not in token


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
    words = re.findall(r"</?think>|[^\s<]+|<", text.lstrip().removeprefix(_THINK.opens))
    found = re.compile(r"\s*".join(map(re.escape, words))).search(answer, start) if words else None
    return found.span() if found else (-1, -1)


class Turns:
    def __init__(self, template: ChatTemplate, style: ChatStyle, eos_token: str) -> None:
        self._template, self._style, self._eos_token = template, style, eos_token
        self._tags, self._knows_think = style.tags, _THINK.closes in str(template.source)

    def _inline_reasoning(self, message: Message) -> re.Match[str] | None:
        return self._tags.reasoning_in(message["content"] or "") or _THINK.reasoning_in(message["content"] or "")

    def last(self, conversation: Conversation) -> Turn:
        """The conversation's last message, which is the assistant's."""
        *earlier, message = conversation.messages
        history = conversation.with_messages(earlier)
        prompt = self._template.render(history, open_answer=True)
        message, answer = self._with_reasoning_in_place(history, prompt, message)
        if "tool_calls" in message:
            self._check_calls(history, prompt, message, answer)
        opens, closes = self._tags
        is_open, is_closed = (prompt[-100:].rstrip().endswith(tag) for tag in (opens, closes))
        # A template strips reasoning to shorten the history. The model still has to write it in its own turn.
        if closes not in answer and not is_closed:
            inline, reasoning = self._inline_reasoning(message), reasoning_of(message)
            if inline and inline[1].strip() not in answer:
                answer = inline[0] + answer.lstrip()
            elif reasoning and is_open:
                answer = f"{reasoning.strip()}\n{closes}\n\n{answer.lstrip()}"
        if is_open:
            answer = re.sub(rf"\A\s*{re.escape(opens)}\s*", "", answer)
        note = None
        if is_open and closes not in answer:
            note = f"have no reasoning, although the chat template opens the answer with {opens}"
        answer = self._ended(answer, is_call="tool_calls" in message)
        return Turn(prompt, answer, note, hidden_ranges(answer, conversation.messages[-1]))

    def opened(self, history: Conversation, prefill: str) -> tuple[str, str]:
        """The prompt after `history`, and the text of an answer as far as its `prefill` goes."""
        begun = {"role": "assistant", "content": prefill + _ANCHOR}
        turn = self.last(history.with_messages([*history.messages, begun]))
        return turn.prompt, turn.answer.partition(_ANCHOR)[0]

    def _with_reasoning_in_place(self, history: Conversation, prompt: str, message: Message) -> tuple[Message, str]:
        """The message with its reasoning where the template looks for it, and its text."""
        key, inline = self._style.reasoning_key, self._inline_reasoning(message)
        if key and reasoning_of(message):
            message = message | {key: reasoning_of(message)}
        answer = self._answer(history, prompt, message)
        if key and inline and not reasoning_of(message):
            is_foreign, closes = _THINK.opens in inline[0] and not self._knows_think, self._tags.closes
            if is_foreign or answer.count(closes) != message["content"].count(closes):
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
        closes = self._tags.closes
        if closes in opening and closes in answer:  # The prompt has closed the reasoning already.
            return answer.partition(closes)[2].lstrip()
        start = answer.find((message["content"] or "").strip())
        has_more = "tool_calls" in message or reasoning_of(message) or closes in answer[: max(start, 0)]
        return answer[max(start, 0) :] if opening.strip() and not has_more else answer

    def _ended(self, answer: str, *, is_call: bool) -> str:
        """`answer` up to its end token. Generation stops there, so what the template puts after it is not learned."""
        if self._style.leaves_turns_open:
            return answer + self._style.end_tokens[-1 if is_call else 0]
        tail, end = self._style.after_answer, self._style.end_token
        if answer.endswith(tail) and (end or tail or not self._style.end_tokens):
            return answer.removesuffix(tail) + ("".join(tail.partition(end)[:2]) if end else self._eos_token)
        ends = [found.end() for found in any_of(self._style.end_tokens).finditer(answer)]
        return answer[: ends[-1]] if ends else answer + (end or self._eos_token)
