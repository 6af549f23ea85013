"""Runs a Jinja template as Transformers does, but ends one that runs away."""

import json
import re
import time
from collections.abc import Callable, Sized
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from loraga.data.files.opening import MAX_ROW_CHARACTERS
from loraga.errors import InputError

_SECONDS = 3  # One rendering may take this much processor time.
_MAX_SIZE = 4 * MAX_ROW_CHARACTERS
_TOO_LARGE = f"it makes a value of over {_MAX_SIZE} characters or entries"


class BoundedTemplate:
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
