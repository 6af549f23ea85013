"""`loraga chat` holds a conversation. Only the answers go to the standard output, so that it also works in a pipe."""

import argparse
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from loraga import console, usage
from loraga.data.examples.messages import Message
from loraga.data.tokens.encoder import MAX_TOKENS
from loraga.errors import InputError
from loraga.generate import Answerer
from loraga.launch.exits import exit_status
from loraga.rollout.interface import Request

_NO_TEMPLATE = (
    "this model has no chat template, so it continues your messages as plain text. For a conversation, use an "
    "instruction-tuned model, or train with chat_template set. --chat_template names a template that the model knows."
)


def main(argv: Sequence[str] | None = None) -> int:
    args = usage.parse("chat", argv)
    return exit_status(lambda: _converse(args))


def _converse(args: argparse.Namespace) -> None:
    answerer = Answerer(args)
    if not answerer.encoder.chat_template and not answerer.encoder.prompt_template and not args.chat_template:
        console.warn(_NO_TEMPLATE)
    chat, is_typed = Chat(answerer, args.system, args.seed), sys.stdin.isatty()
    for message in _messages(is_typed):
        if message.strip() == "/exit":
            return
        if message.strip() == "/reset":
            chat.history.clear()
            continue
        try:
            chat.answer(message)
        except (InputError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            console.warn(str(error) or "the answer was stopped")  # Someone at a terminal can go on.


def _messages(is_typed: bool) -> Iterator[str]:
    """The lines of the standard input that are not blank."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  (With it, `input` has line editing.)
        print("/reset forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            line = input("\n> " if is_typed else "").rstrip("\r")
            if line.strip():
                yield line
    if is_typed:
        print()


class Chat:
    def __init__(self, answerer: Answerer, system: str | None, seed: int) -> None:
        self._encoder, self._sampling, self._seed = answerer.encoder, answerer.sampling, seed
        self._context = answerer.base.architecture.context_length or MAX_TOKENS
        self._system = [{"role": "system", "content": system}] if system else []
        self._engine = answerer.load_engine()
        self._warned: set[str] = set()
        self.history: list[Message] = []  # The user's and the assistant's messages alternate.

    def answer(self, text: str) -> None:
        """Print the answer as it is generated. If it is interrupted, the history keeps what was shown."""
        question = {"role": "user", "content": text}
        prompt = self._fitted_prompt(question)
        room = min(self._sampling.max_new_tokens, self._context - len(prompt))
        sampling = replace(self._sampling, max_new_tokens=room)
        tokens: list[int] = []
        shown = ""

        def show(*new_tokens: int) -> None:
            nonlocal shown
            tokens.extend(new_tokens)
            decoded = self._encoder.tokenizer.decode_answer(tokens, sampling.stop_ids)
            if new_tokens:  # Until a character's last byte has come, the others decode as the replacement character.
                decoded = decoded.rstrip("\N{REPLACEMENT CHARACTER}")
            added = decoded[len(shown) :]
            shown += added
            print(added, end="", flush=True)

        self._seed += 1  # A question that is asked again gets a new draw.
        try:
            self._engine.sample([Request(tuple(prompt), self._seed)], sampling, on_token=show)
            show()
        finally:
            print(flush=True)
            self.history += [question, {"role": "assistant", "content": shown}]
        if tokens[-1] not in sampling.stop_ids:
            limit = "--max_new_tokens" if room == self._sampling.max_new_tokens else "the model's context"
            console.warn(f"the answer was cut off by {limit}, after {room} tokens")

    def _fitted_prompt(self, question: Message) -> list[int]:
        """The prompt's tokens. The oldest turns are forgotten as far as the answer needs room in the context."""
        longest = self._context - min(self._sampling.max_new_tokens, self._context // 2)
        notes: list[str] = []
        for start in range(0, len(self.history) + 1, 2):
            prompt, _, _ = self._encoder.split({"messages": [*self._system, *self.history[start:], question]}, notes)
            if len(prompt) <= longest:
                break
        if len(prompt) >= self._context:
            raise InputError(f"this prompt has {len(prompt)} tokens, and the model takes {self._context}. Shorten it.")
        if start:
            console.warn(f"the {start} oldest messages are forgotten, to fit the model's {self._context} tokens")
            del self.history[:start]
        console.warn(*(f"the messages {note}" for note in sorted(set(notes) - self._warned)))
        self._warned.update(notes)
        return prompt
