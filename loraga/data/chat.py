"""Chat templates: Hugging Face's Jinja ones, and PaddleNLP's with one piece for each part of a round."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loraga.data.examples import Message
from loraga.data.text import open_text
from loraga.data.tokenizer import Tokenizer
from loraga.errors import InputError
from loraga.storage import read_json

# Jinja text, or PaddleNLP's {"system": ..., "conversation": [user's part, assistant's part]}.
Source = str | dict[str, Any]


def choose_template(setting: str | None, model_name: str, tokenizer: Tokenizer) -> Source | None:
    """The `chat_template` key as PaddleNLP reads it: unset or the model's name, "none", a folder or a file."""
    if setting is not None and setting.lower() == "none":
        return None
    own = setting is None or setting == model_name
    path = tokenizer.folder if own else Path(str(setting)).expanduser()
    if not path.exists():
        raise InputError(f"chat_template: {setting} does not exist. Give a file, a folder or none.")
    if not path.is_dir():
        return _read(path)
    files = [file for file in (path / "chat_template.jinja", path / "chat_template.json") if file.is_file()]
    source = _read(files[0]) if files else _default(Tokenizer(path).settings.get("chat_template"))
    if source is None and setting is not None:
        raise InputError(f"chat_template: {setting} has no chat template")
    return source


def _read(path: Path) -> Source | None:
    if path.suffix == ".json":
        content = read_json(path)
        return _default(content.get("chat_template", content))
    with open_text(path) as file:
        return file.read()


def _default(template: Any) -> Source | None:
    if isinstance(template, list):  # several, by name
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


class ChatTemplate:
    def __init__(self, source: Source, special_tokens: dict[str, str]) -> None:
        self.source = source
        if isinstance(source, dict) and len(source.get("conversation") or []) != 2:
            raise InputError("chat_template must be Jinja text, or have a conversation of two parts")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=isinstance(source, dict),
            extensions=["jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        # Some templates print today's date. A fixed one keeps a run's tokens the same when it resumes.
        names = special_tokens | {"raise_exception": _raise, "strftime_now": datetime(2024, 7, 26).strftime}
        pieces = [source] if isinstance(source, str) else [source.get("system") or "", *source["conversation"]]
        try:
            self._pieces = [environment.from_string(_without_marks(piece), globals=names) for piece in pieces]
        except jinja2.TemplateError as error:
            raise InputError(f"chat_template is not a valid Jinja template: {error}") from error

    def render(self, messages: Sequence[Message], *, open_answer: bool = False) -> str:
        try:
            if isinstance(self.source, str):
                return self._pieces[0].render(messages=messages, add_generation_prompt=open_answer)
            return self._render_rounds(messages)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses this row: {error}") from error

    def _render_rounds(self, messages: Sequence[Message]) -> str:
        system, user, assistant = self._pieces
        context = {"system": messages[0]["content"]} if messages and messages[0]["role"] == "system" else {}
        text, index = system.render(context), 0
        for message in messages:
            place = {"index": index, "is_first": index == 0, "is_training": True}
            if message["role"] == "user":
                text += user.render(context, user=message["content"], **place)
            elif message["role"] == "assistant":
                text += assistant.render(context, bot=message["content"], **place)
                index += 1
        return text


def _without_marks(template: str) -> str:
    """Drops Transformers' marks around the assistant's text, which is found by rendering prefixes here."""
    template = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", template)
    return re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", template)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
