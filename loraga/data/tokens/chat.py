"""Finds a chat template, and renders conversations with it as Transformers does. One that runs away is ended."""

import datetime
import json
import re
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from loraga.base.hub import is_hub_id, locate
from loraga.data.examples.messages import Conversation, Message
from loraga.data.files.opening import MAX_ROW_CHARACTERS, as_text
from loraga.data.tokens.tokenizer import read_settings
from loraga.errors import InputError
from loraga.storage import read_json, reading

# Jinja text, several such texts by name, or PaddleNLP's {"system": ..., "conversation": [user's part, answer's part]}.
Source = str | dict[str, Any]

JINJA_FILE, TOOL_USE_FILE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
_CHATML = Path(__file__).with_name("chatml.jinja")
_MAX_BYTES = 2**20

_SECONDS = 3  # One rendering may take this much processor time.
_MAX_SIZE = 4 * MAX_ROW_CHARACTERS
_TOO_LARGE = f"it makes a value of over {_MAX_SIZE} characters or entries"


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
    """The order of Transformers' tokenizers. They ignore chat_template.json, which is PaddleNLP's or a processor's."""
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
    named: dict[str, Any] = source if isinstance(source, dict) else {"default": source}
    parts = named.get("conversation")
    if isinstance(parts, list) and len(parts) == 2:
        return {"default": _from_paddlenlp(named.get("system") or "", *parts)}
    if not isinstance(named.get("default"), str):
        raise InputError("chat_template must be Jinja text, or have a conversation of two parts")
    return {name: named[name] for name in ("default", "tool_use") if isinstance(named.get(name), str)}


def _from_paddlenlp(*parts: object) -> str:
    # The empty expressions keep Jinja from trimming the line breaks at a part's ends.
    system, user, bot = ("{{ '' }}" + str(part) + "{{ '' }}" for part in parts)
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
        self._templates = {name: _BoundedTemplate(text, names) for name, text in self.texts.items()}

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


class _BoundedTemplate:
    def __init__(self, source: str, names: dict[str, Any]) -> None:
        """`names` are the variables and functions that every rendering has."""
        environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters |= {"tojson": _to_json, "_checked": jinja2.pass_context(lambda _, x: self._checked(x))}
        environment.filters |= {name: _with_small_numbers(environment.filters[name]) for name in ("center", "indent")}
        # Transformers' marks around the assistant's text are dropped, since that is found by rendering each turn here.
        source = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", source)
        source = re.sub(r"({%[-+]?\s*)endgeneration(\s*[-+]?%})", r"\1endif\2", source)
        try:
            tree = _Checks().visit(environment.parse(source))
            self._template = environment.from_string(tree, globals=names | {"raise_exception": _raise})
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"chat_template is not a valid Jinja template: {error}") from error
        self._template.globals = dict(self._template.globals)  # Each rendering copies them, and a ChainMap is slow.

    def render(self, variables: dict[str, Any]) -> str:
        self._deadline, self._checks = time.thread_time() + _SECONDS, 0
        parts, size = [], 0
        try:
            for part in self._template.generate(variables):
                parts.append(part)
                size += len(part)
                if size > _MAX_SIZE:
                    raise _RunawayError(_TOO_LARGE)
        except (_RunawayError, RecursionError, MemoryError) as error:
            cause = "it calls itself without end" if isinstance(error, RecursionError) else str(error) or _TOO_LARGE
            raise InputError(f"the chat template runs away: {cause}") from error
        except Exception as error:  # A template is the user's code, and can raise anything.
            raise RefusedError(f"the chat template refuses this row: {error}") from error
        return "".join(parts)

    def _checked(self, value: object) -> object:
        self._checks += 1
        if self._checks % 64 == 0 and time.thread_time() > self._deadline:
            raise _RunawayError(f"it takes over {_SECONDS} seconds for one conversation")
        if isinstance(value, str | list | tuple) and len(value) > _MAX_SIZE:
            raise _RunawayError(_TOO_LARGE)
        return value


class RefusedError(InputError):
    """The template raised an error for this conversation. It may take others."""


class _RunawayError(Exception):
    pass


class _Checks(NodeTransformer):
    """Puts a check into each pass of a loop or macro, and on each value that is joined or assigned."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For | nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(self._checked(nodes.Const(None)), lineno=node.lineno))
        if isinstance(node, nodes.For) and node.test:
            node.test = self._checked(node.test)
        if isinstance(node, nodes.Assign):
            node.node = self._checked(node.node)
        if isinstance(node, nodes.Call):
            node.args = [self._checked(argument) for argument in node.args]
        return node

    @staticmethod
    def _checked(node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, "_checked", [], [], None, None, lineno=node.lineno or 1)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, Sized) else abs(side) for side in (left, right)]
        if operator == "**":
            is_huge = sizes[0] > _MAX_SIZE or (sizes[0] > 1 and sizes[1] > 64)
        else:
            repeats = isinstance(left, Sized) or isinstance(right, Sized)
            is_huge = sizes[0] * sizes[1] > (_MAX_SIZE if repeats else 1e300)
        if is_huge:
            raise _RunawayError(_TOO_LARGE)
        return super().call_binop(context, operator, left, right)


def _with_small_numbers(function: Callable[..., str]) -> Callable[..., str]:
    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> str:
        if any(isinstance(value, int) and value > _MAX_SIZE for value in (*args[1:], *kwargs.values())):
            raise _RunawayError(_TOO_LARGE)
        return function(*args, **kwargs)

    return checked


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
