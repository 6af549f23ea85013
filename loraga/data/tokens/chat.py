"""Finds a chat template and renders conversations with it."""

import datetime
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from loraga.base.hub import is_hub_id, locate
from loraga.data.examples.messages import Conversation, Message
from loraga.data.files.opening import as_text
from loraga.data.tokens.sandbox import BoundedTemplate
from loraga.data.tokens.vocabulary import read_settings
from loraga.errors import InputError
from loraga.storage import read_json, reading

# Jinja text, several such texts by name, or PaddleNLP's {"system": ..., "conversation": [user's part, answer's part]}.
Source = str | dict[str, Any]

JINJA_FILE, TOOL_USE_FILE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
_CHATML = Path(__file__).with_name("chatml.jinja")
_MAX_BYTES = 2**20


def choose_template(setting: str | None, model_name: str, own_folder: Path) -> Source | None:
    """What the `chat_template` key means: unset or the model's name, "none", "chatml", a path or another model."""
    if setting is not None and setting.lower() == "none":
        return None
    if setting is not None and setting.lower() == "chatml":
        return _read_template(_CHATML)
    path = own_folder if setting in (None, model_name) else Path(str(setting)).expanduser()
    if not path.exists():
        if len(path.parts) != 2 or path.suffix.isalpha() or path.suffix == ".j2" or not is_hub_id(str(setting)):
            choices = "a file, a folder, a model's id, chatml or none"
            raise InputError(f"chat_template: {setting} does not exist. Give {choices}.")
        path = locate(str(setting), weights=False, key="chat_template")
    source = _in_folder(path) if path.is_dir() else _read_template(path)
    if not source and setting is not None:
        raise InputError(f"chat_template: {setting} has no chat template")
    return source or None


def _in_folder(folder: Path) -> Source | None:
    """Transformers' order. It has no use for chat_template.json, which is PaddleNLP's, so that comes last."""
    if (folder / JINJA_FILE).is_file():
        default = _read_template(folder / JINJA_FILE)
        has_more = (folder / TOOL_USE_FILE).is_file()
        return {"default": default, "tool_use": _read_template(folder / TOOL_USE_FILE)} if has_more else default
    stock = folder / "chat_template.json"
    return _by_name(read_settings(folder).get("chat_template")) or (_read_template(stock) if stock.is_file() else None)


def _read_template(path: Path) -> Source | None:
    with reading(path):
        if not path.is_file() or (path.suffix != ".json" and path.stat().st_size > _MAX_BYTES):
            raise InputError(f"chat_template: {path} must be a regular file of at most 1 MiB")
        if path.suffix == ".json":
            content = read_json(path)
            return _by_name(content.get("chat_template", content))
        with path.open("rb") as file, as_text(file, path) as text:
            return text.read()


def _by_name(template: Any) -> Source | None:
    if not isinstance(template, list):
        return template
    return {entry.get("name", ""): entry.get("template") for entry in template if isinstance(entry, dict)}


def jinja_texts(source: Source) -> dict[str, str]:
    """The "default" template as Jinja text, and the one for "tool_use" if that is another."""
    if isinstance(source, dict) and "conversation" in source:
        return {"default": _from_paddlenlp(source)}
    named = source if isinstance(source, dict) else {"default": source}
    if not isinstance(named.get("default"), str):
        raise InputError("chat_template must be Jinja text, or have a conversation of two parts")
    return {name: named[name] for name in ("default", "tool_use") if isinstance(named.get(name), str)}


def _from_paddlenlp(source: dict[str, Any]) -> str:
    parts = source["conversation"]
    if not isinstance(parts, list) or len(parts) != 2:
        raise InputError("chat_template must be Jinja text, or have a conversation of two parts")
    # The empty expressions keep Jinja from trimming the line breaks at a part's ends.
    system, user, bot = ("{{ '' }}" + str(part) + "{{ '' }}" for part in (source.get("system") or "", *parts))
    return (
        "{% if messages and messages[0].role == 'system' %}{% set system = messages[0].content %}{% endif %}"
        + system
        + "{% set rounds = namespace(done=0) %}{% for message in messages %}"
        "{% set index, is_first, is_training = rounds.done, rounds.done == 0, true %}"
        "{% if message.role == 'user' %}{% set user = message.content %}"
        + user
        + "{% elif message.role == 'assistant' %}{% set bot = message.content %}"
        + bot
        + "{% set rounds.done = index + 1 %}{% endif %}{% endfor %}"
    )


def prints_date(source: Source | None) -> bool:
    return "strftime_now" in str(source)


class ChatTemplate:
    def __init__(self, source: Source, special_tokens: dict[str, str], date: str | None = None) -> None:
        """`date` is the day that the template takes for today, so that a resumed run can see its old tokens."""
        self.source, self.date = source, date or datetime.date.today().isoformat()
        names = special_tokens | {"strftime_now": datetime.datetime.fromisoformat(self.date).strftime}
        self.texts = jinja_texts(source)
        self._templates = {name: BoundedTemplate(text, names) for name, text in self.texts.items()}

    def render(self, conversation: Conversation, *, open_answer: bool = False) -> str:
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        messages = [_with_result(message) for message in conversation.messages]
        variables = {"messages": messages, "tools": conversation.tools, "documents": None, **conversation.options}
        return self._templates[name].render(variables | {"add_generation_prompt": open_answer})


def _with_result(message: Message) -> Message:
    """A tool's result becomes a mapping again only here, so that a message's content is text everywhere else."""
    if message.get("is_json"):
        with suppress(ValueError):  # It has been cut, or added to.
            return message | {"content": json.loads(message["content"])}
    return message
