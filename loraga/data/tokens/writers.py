"""Writes a conversation as one sequence of tokens, with a chat template or without."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product

import numpy as np

from loraga.data.batches.rows import IGNORE, Row
from loraga.data.examples.messages import REASONING_KEYS, Conversation, Message, prefill_of, reasoning_of
from loraga.data.examples.values import folded, map_texts
from loraga.data.tokens.chat import ChatTemplate
from loraga.data.tokens.tokenizer import Tokenizer, text_keeper
from loraga.data.tokens.turns import ChatStyle, Tags, Turn, Turns, hidden_ranges
from loraga.errors import InputError

# Rendering each learned turn after its whole history takes quadratic time. So a conversation with more learned turns
# than this is first tried with only the previous round before each turn.
_EXACT_TURNS = 8
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", "pieces", "is_json", *REASONING_KEYS}


@dataclass
class Written:
    """`labels` are aligned with `ids`, not shifted. `notes` complete the sentence "3 of 10 rows ..."."""

    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, ids: list[int], *, learned: bool) -> None:
        self.ids += ids
        self.labels += ids if learned else [IGNORE] * len(ids)

    def as_row(self) -> Row:
        """The same as `Row.from_aligned` gives. Most rows end with a label, and those take a quicker way."""
        if len(self.ids) < 2 or self.labels[-1] == IGNORE:
            return Row.from_aligned(self.ids, self.labels)
        return Row(np.fromiter(self.ids, np.int32)[:-1], np.fromiter(self.labels, np.int32)[1:])

    def add_answer(self, tokenizer: Tokenizer, before: str, answer: str, hidden: Sequence[tuple[int, int]]) -> None:
        """Add a text that is learned but for its `hidden` ranges. No token reaches across the edge of one."""
        position = 0
        for start, end in (*hidden, (len(answer), len(answer))):
            self.add(tokenizer.encode_after(before + answer[:position], answer[position:start]), learned=True)
            if start < end:
                self.add(tokenizer.encode_after(before + answer[:start], answer[start:end]), learned=False)
            position = end


def _unread_keys(messages: list[Message], known: set[str]) -> list[str]:
    keys = {key for m in messages for key in m if key not in known and (key, m["role"]) != ("name", "tool")}
    return [f"have a message with the key {key!r}, which is not read" for key in sorted(keys)]


class PlainWriter:
    """The turns follow each other directly, and each answer gets the end token."""

    def __init__(self, tokenizer: Tokenizer, prompt_template: str | None, split_special_tokens: bool | None) -> None:
        self._tokenizer, self._prompt_template = tokenizer, prompt_template or "{src}"
        self._as_text = text_keeper(tokenizer.special_spellings if split_special_tokens else ())

    def prepared(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        messages = conversation.messages
        if conversation.tools or any("tool_calls" in m or m["role"] == "tool" for m in messages):
            raise InputError("rows with tools need a chat template. Set chat_template, for example to chatml.")
        notes = _unread_keys(messages, _KNOWN_KEYS)
        if any(map(reasoning_of, messages)):
            notes.append("lost their reasoning, which needs a chat_template or a place in the answer's text")
        return conversation.with_messages(map_texts(messages, self._as_text)), notes

    def prompt(self, conversation: Conversation, prefill: str) -> tuple[list[int], list[str]]:
        ids = self.sequence(conversation, []).ids
        return ids + self._tokenizer.encode_after(self._tokenizer.decode(ids), self._as_text(prefill)), []

    def sequence(self, conversation: Conversation, learned: list[int]) -> Written:
        tokenizer, written, wanted = self._tokenizer, Written(), set(learned)
        end = tokenizer.spelling(tokenizer.eos_id)
        before, waiting = "", ""  # These are the last text that has its tokens, and the text since then.

        def add_waiting() -> None:
            ids = tokenizer.encode_after(before, waiting) if written.ids else tokenizer.encode_start(waiting)
            written.add(ids, learned=False)

        for index, message in enumerate(conversation.messages):
            text = message["content"]
            if message["role"] != "assistant":
                waiting += self._prompt_template.replace("{src}", text) if message["role"] == "user" else text + "\n\n"
                continue
            add_waiting()
            text = text.rstrip().removesuffix(end) if end and text.rstrip().endswith(end) else text
            start, hidden = len(written.ids), hidden_ranges(text, message) if index in wanted else [(0, len(text))]
            written.add_answer(tokenizer, before + waiting, text, hidden)
            written.notes += [
                f"have the end token {tokenizer.spelling(token)} inside an answer, where generation will stop. "
                "split_special_tokens: true keeps it as text"
                for token in tokenizer.stop_ids().intersection(written.ids[start:-1])
            ]
            written.add([tokenizer.eos_id], learned=index in wanted)
            before, waiting = end, ""
        add_waiting()
        return written

    def document(self, text: str) -> list[int]:
        """The tokens of a plain text, with the end token."""
        tokenizer = self._tokenizer
        text, end = self._as_text(text), tokenizer.spelling(tokenizer.eos_id)
        ids = tokenizer.encode_start(text.rstrip() if end and text.rstrip().endswith(end) else text)
        return ids if tokenizer.eos_id in ids[-1:] else [*ids, tokenizer.eos_id]


class ChatWriter:
    """Each learned turn follows exactly the tokens that the template gives the model at inference."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, split_special_tokens: bool | None) -> None:
        self._tokenizer, self._template, self._splits = tokenizer, template, split_special_tokens
        self._style = ChatStyle(template, tokenizer)
        self._turns = Turns(template, self._style, tokenizer.spelling(tokenizer.eos_id))
        self._known_keys = _KNOWN_KEYS.union(re.findall(r"[.'\"](\w+)", " ".join(template.texts.values())))

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens with which the template ends an answer or a tool call."""
        return [token for token in map(self._tokenizer.token_id, self._style.end_tokens) if token is not None]

    @cached_property
    def _as_text(self) -> Callable[[str], str]:
        spellings = set() if self._splits is False else self._style.turn_tokens
        return text_keeper(spellings | self._tokenizer.special_spellings if self._splits else spellings)

    def prepared(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        """The conversation in the form that the template needs, with special tokens in its text kept as text."""
        messages, tools = map_texts([conversation.messages, conversation.tools], self._as_text)
        notes = _unread_keys(messages, self._known_keys)
        if self._splits is None and messages != conversation.messages:
            notes.append(
                "spell a token that opens or ends a turn, which stays text. To change that, set split_special_tokens"
            )
        if self._style.end_token is None:
            notes.append("end with the eos_token, as the chat template ends an answer with no token of this tokenizer")
        for index, message in enumerate(messages):
            if "is_json" in message and not self._style.takes_mappings:
                del message["is_json"]  # `map_texts` has made a copy.
            reasoning = reasoning_of(message)
            if reasoning:  # Transformers gives it under both of these keys.
                messages[index] = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        if any("tool_calls" in message for message in messages):
            messages = self._style.call_form.applied(messages)
        return Conversation(messages, tools, conversation.options), notes

    def prompt(self, conversation: Conversation, prefill: str) -> tuple[list[int], list[str]]:
        """The tokens up to the answer, with any `prefill` of it, and notes on what the template left out."""
        text, opening = self._template.render(conversation, open_answer=True), ""
        if prefill:
            text, opening = self._turns.opened(conversation, self._as_text(prefill))
        ids = self._tokenizer.encode(text) + self._tokenizer.encode_after(text, opening)
        return ids, _notes_on_lost_parts(conversation, text, {}, self._style.tags)

    def answer_text(self, conversation: Conversation) -> str:
        """What the model should write for the last message, after any prefill."""
        turn = self._turns.last(conversation)
        given = turn.hidden[0][1] if turn.hidden and prefill_of(conversation.messages[-1]) else 0
        ids = self._tokenizer.encode_after(turn.prompt + turn.answer[:given], turn.answer[given:])
        return self._tokenizer.decode(ids[:-1])

    def sequence(self, conversation: Conversation, learned: list[int]) -> Written | None:
        """The tokens of a conversation that ends with the last of the `learned` turns.

        It is None if a later turn's prompt doesn't begin with an earlier turn's prompt and answer.
        """
        last = self._turns.last(conversation)
        text = last.prompt + last.answer
        steps = self._steps(conversation, learned, last, nearby=len(learned) > _EXACT_TURNS)
        if steps and "".join(step.prompt + step.answer for step in steps) != text:
            steps = self._steps(conversation, learned, last, nearby=False)  # The template numbers its rounds, say.
        if steps is None:
            return None
        tokenizer, written, before, prompt_size = self._tokenizer, Written(), "", 0
        for step in steps:
            written.add(tokenizer.encode_after(before, step.prompt), learned=False)
            prompt_size = len(written.ids)
            written.add_answer(tokenizer, before + step.prompt, step.answer, step.hidden)
            before = step.prompt + step.answer
        if len(steps) > 1 and written.ids[:prompt_size] != tokenizer.encode(last.prompt):
            return None  # The texts agree, but an answer's first token merges with the text before it.
        written.notes += [step.note for step in steps if step.note]
        answers = {index: step.answer for index, step in zip(learned, steps, strict=True)}
        written.notes += _notes_on_lost_parts(conversation, text, answers, self._style.tags)
        return written

    def _steps(self, conversation: Conversation, learned: list[int], last: Turn, *, nearby: bool) -> list[Turn] | None:
        """The learned turns, each with only that part of its prompt which follows the turn before.

        With `nearby`, each is rendered after the system prompt and the previous round, without the rest of its history.
        """
        messages = conversation.messages

        def turn(kept: list[Message]) -> Turn:
            return self._turns.last(conversation.with_messages(kept))

        current = turn(messages[: learned[0] + 1]) if len(learned) > 1 else last
        steps, system = [current], messages[:1] if messages[0]["role"] == "system" else []
        questions: list[Message] = []  # These are the user's messages before the earlier turn.
        for start, (earlier, index) in zip([0, *learned], pairwise(learned), strict=False):
            if nearby:
                questions += [message for message in messages[start:earlier] if message["role"] == "user"]
                context = system + questions[-1:]
                previous, current = turn([*context, messages[earlier]]), turn(context + messages[earlier : index + 1])
            else:
                previous, current = current, last if index == learned[-1] else turn(messages[: index + 1])
            known = previous.prompt + previous.answer
            if not current.prompt.startswith(known):
                return None
            steps.append(current._replace(prompt=current.prompt[len(known) :]))
        return steps


def _notes_on_lost_parts(conversation: Conversation, text: str, answers: dict[int, str], tags: Tags) -> list[str]:
    """A note on each kind of part that the template left out of `text`. `answers` are the learned turns, by position.

    Reasoning in a turn that isn't learned doesn't count, since the template drops it at inference too.
    """
    whole, lost = _Rendered(text), []

    def expect(kind: str, where: _Rendered, *parts: str) -> None:
        if kind not in lost and not all(where.holds(part) for part in parts if part):
            lost.append(kind)

    for tool in conversation.tools or []:
        if isinstance(tool.get("function"), dict):
            expect("their list of tools", whole, str(tool["function"].get("name", "")))
    for index, message in enumerate(conversation.messages):
        where = _Rendered(answers[index]) if index in answers else whole
        thought, said = "", message["content"] or ""
        if message["role"] == "assistant":
            thought, _, said = said.rpartition(tags.closes if tags.closes in said else "</think>")
        expect(f"the text of a message from the {message['role']}", where, said)
        for call in message.get("tool_calls", []):
            arguments = call["function"]["arguments"]
            values = arguments.values() if isinstance(arguments, dict) else [arguments]
            expect("a tool call", where, call["function"]["name"], *(v for v in values if isinstance(v, str)))
        if index in answers:
            expect(
                "their reasoning", where, reasoning_of(message), thought.replace("<think>", "").replace(tags.opens, "")
            )
    return [f"lost {kind} in the chat template" for kind in lost]


class _Rendered:
    """A text from a template, which may have changed case and white space, or written a part as JSON."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = self._folded_position = 0  # Parts mostly come in order, so a search starts at the last find.

    @cached_property
    def _folded(self) -> str:
        return folded(self._text, "")

    def holds(self, part: str) -> bool:
        found = self._text.find(part, self._position)
        if found >= 0:
            self._position = found
            return True
        forms = [folded(form, "") for form in (part, json.dumps(part, ensure_ascii=False)[1:-1])]
        for start, form in product((self._folded_position, 0), forms):
            found = self._folded.find(form, start)
            if found >= 0:
                self._folded_position = found
                return True
        return False
