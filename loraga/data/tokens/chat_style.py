"""What a chat template does with answers, reasoning and tool calls, found by rendering made-up conversations."""

import itertools
import json
import os
import re
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from loraga.data.examples.messages import REASONING_KEYS, Conversation, Message
from loraga.data.tokens.chat import ChatTemplate
from loraga.data.tokens.sandbox import RefusedError
from loraga.data.tokens.tokenizer import Tokenizer, any_of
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
        """
        in_history = self._render([_USER, _ASSISTANT, _USER]).rpartition(_ANSWER)[2]
        tokens = self._added.findall(self.after_answer)
        tokens = self._added.findall(os.path.commonprefix([self.after_answer, in_history])) or tokens
        return next((token for token in tokens if token in self._stops), tokens[0] if tokens else None)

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
        """The tokens that end an answer or a tool call."""
        _, is_written, tail = self._after_call(self.call_form)
        tokens = self._added.findall(tail) if is_written else []
        ends = [token for token in tokens if token == self.end_token or token in self._stops][:1]
        ends = ends or [token for token in tokens[-1:] if self._delimits_turns(token)]
        return list(dict.fromkeys(filter(None, [self.end_token, *ends])))

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The tokens that open or end a turn. Tags around reasoning belong to a turn's text."""
        rounds = [_USER, _ASSISTANT, _USER]
        text = self._render(rounds, head=[_SYSTEM], open_answer=True) + self._render(rounds, open_answer=True)
        tail = self._after_call(self.call_form, {"role": "tool", "name": "find", "content": _RESULT})
        around_result = self._added.findall(tail[2]) if tail[1] else []
        tokens = {token for token in around_result if self._delimits_turns(token)}
        tokens |= {*self._added.findall(text), *self.end_tokens, *self._stops}
        tokens |= {self._tokenizer.special_tokens.get("bos_token", "")}
        added = tokens.intersection(self._tokenizer.added_tokens)
        return {token for token in added if not re.search("think|reason", token, re.IGNORECASE)}

    def _delimits_turns(self, token: str) -> bool:
        """Whether a token near a tool call opens or ends a turn. Tags such as </tool_call> belong to a turn's text."""
        return self._tokenizer.added_tokens[token] and "tool" not in token
