"""A digest of the user's own code behind a reward or a loss, by which a stored init notices that it was edited.

It covers a function's syntax tree, and whatever that names in the user's files. So comments, docstrings, formatting,
paths, unrelated code and the versions of libraries make no difference. A global counts by the statements that set
it and not by its value, which may be a counter, a time or a host's name.
"""

import argparse
import ast
import hashlib
import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeGuard

import numpy as np

Namespace = dict[str, Any]

_PLAIN = (type(None), bool, int, float, complex, str, bytes, Enum, re.Pattern)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}
_FRAMEWORKS = {"paddle", "paddlenlp", "loraga"}


def digest_of_global(module: ModuleType, name: str) -> str:
    """The digest of the code behind `module.name`."""
    reader = _Reader([module.__name__])
    reader.add_global(vars(module), [name])
    return reader.digest()


def digest_of_callables(callables: Sequence[object]) -> str:
    """The digest of their code, and of the settings that they hold, such as a criterion's `gamma`."""
    reader = _Reader([getattr(value, "__module__", None) or "" for value in callables])
    for value in callables:
        reader.add_value(value)
    return reader.digest()


class _Reader:
    def __init__(self, own_modules: Sequence[str]) -> None:
        """The packages of `own_modules` are the user's, even if they are installed like libraries."""
        packages = {name.partition(".")[0] for name in own_modules}
        self._own_packages = packages - _FRAMEWORKS - sys.stdlib_module_names
        self._parts: list[str] = []
        self._seen: dict[object, object] = {}  # It keeps each object alive, so that no other takes its id.
        self._trees: dict[str, ast.Module] = {}

    def digest(self) -> str:
        return hashlib.sha256("\n".join(self._parts).encode(errors="backslashreplace")).hexdigest()[:16]

    def add_global(self, namespace: Namespace, path: Sequence[str]) -> None:
        """`path` is a name in a module's `namespace`, followed by the attributes that the code takes from it."""
        name, *attributes = path
        if name not in namespace or not self._is_new((id(namespace), *path), namespace):
            return
        value = namespace[name]
        if isinstance(value, ModuleType) or (attributes and _is_settings(value)):
            self._add_attribute(value, attributes)
            return
        tree = self._tree(namespace.get("__file__") or "")
        statements = _deciding(tree, name, _functions_writing(tree, name))
        if not statements:  # A notebook has no file to read.
            self._add_attribute(value, attributes)
        for statement in statements:
            if isinstance(statement, ast.ImportFrom):
                self._add_imported(statement, namespace, name, attributes)
            elif self._is_new(id(statement), statement):
                self._parts.append(ast.unparse(statement))
                self._add_names(statement, namespace, {})
        if isinstance(value, dict | list):  # A decorator may have registered functions in it.
            for member in value.values() if isinstance(value, dict) else value:
                if isinstance(member, FunctionType):
                    self.add_value(member)

    def add_value(self, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self._parts.append(repr(value))
        elif isinstance(value, set | frozenset):
            self._parts += sorted(repr(member) for member in value if isinstance(member, _PLAIN))
        elif not self._is_new(id(value), value):
            return
        elif isinstance(value, list | tuple | dict):
            for member in value.items() if isinstance(value, dict) else value:
                self.add_value(member)
        elif isinstance(value, np.ndarray | np.generic) or type(value).__name__ == "Tensor":  # A parameter is neither.
            array = np.array(value)
            self.add_value(array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest())
        elif isinstance(value, partial):
            self.add_value([value.func, value.args, value.keywords])
        elif isinstance(value, MethodType):
            self._add_method(value)
        elif isinstance(value, ModuleType):
            self._add_module(value.__name__, getattr(value, "__file__", None))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            self._add_function(value if self._is_own_function(value) else function)
        else:
            self._add_instance(value)

    def _add_instance(self, value: Any) -> None:
        kind = type(value)
        method = getattr(value, "forward", value.__call__) if callable(value) else None
        if isinstance(method, MethodType) and self._is_own_function(inspect.unwrap(method.__func__)):
            self._add_method(method)
            return
        self._parts.append(getattr(value, "__qualname__", kind.__qualname__))
        bases = " ".join(base.__module__ for base in kind.__mro__)
        holds_the_run = _is_settings(value) or "paddlenlp." in bases  # such as a Trainer or a model
        if "paddle.nn.layer.loss" in bases or (self._is_own_class(kind) and not holds_the_run):
            held = getattr(value, "__dict__", {})
            self.add_value({key: held[key] for key in sorted(held) if not key.startswith("_") and key != "training"})
            self._add_class(kind)

    def _add_class(self, kind: type) -> None:
        self._parts.append(kind.__qualname__)
        for base in filter(self._is_own_class, kind.__mro__):
            for name, member in sorted(vars(base).items()):
                if isinstance(member, FunctionType) or not name.startswith("_"):
                    self.add_value(member)

    def _add_method(self, method: MethodType) -> None:
        """The methods that it overrides count too, since it may call them through `super()`."""
        owner = method.__self__
        overridden = [vars(base).get(method.__name__) for base in type(owner).__mro__]
        for function in filter(None, [method.__func__, *overridden]):
            for layer in (function, inspect.unwrap(function)):
                if self._is_own_function(layer):
                    self._add_function(layer, owner)

    def _add_function(self, function: FunctionType, owner: object = None) -> None:
        if not self._is_own_function(function):
            self._parts.append(function.__qualname__)
            return
        if not self._is_new((id(function), id(owner)), (function, owner)):
            return
        code, held = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                held[name] = cell.cell_contents
        if owner is not None and code.co_argcount:
            held[code.co_varnames[0]] = owner
        self.add_value([function.__defaults__, function.__kwdefaults__])

        nodes = [node for node in ast.walk(self._tree(code.co_filename)) if _is_source_of(node, code)]
        for node in nodes:
            self._parts.append(ast.unparse(node))
            self._add_names(node, function.__globals__, held)
        if not nodes:  # It was typed at a prompt, or made by `exec`.
            self._add_bytecode(code, function.__globals__)
            self.add_value([held[name] for name in code.co_freevars if name in held])

    def _add_bytecode(self, code: CodeType, namespace: Namespace) -> None:
        self._parts += [code.co_code.hex(), *code.co_names]
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._add_bytecode(constant, namespace)
            else:
                self.add_value(constant)
        for name in code.co_names:
            self.add_global(namespace, [name])

    def _add_names(self, node: ast.AST, namespace: Namespace, held: Namespace) -> None:
        """Follow what `node` names. `held` are its `self` and the variables of its closure."""
        written = [path for child in ast.walk(node) if (path := _written_by(child))]
        for path, is_local in _paths_in(node, set()):
            is_state = any(path[: len(target)] == target for target in written)  # such as a counter or a cache
            if path[0] in held and not is_state:
                self._add_attribute(held[path[0]], path[1:])
            elif path[0] not in held and not is_local:
                self.add_global(namespace, path)
        for child in ast.walk(node):  # What a function imports may not be loaded yet, so its whole file counts.
            for module_name in _modules_imported_by(child, namespace):
                with suppress(ImportError, ValueError):
                    self._add_module(module_name, _origin(module_name))

    def _add_attribute(self, value: Any, attributes: Sequence[str]) -> None:
        """Of a module or an object, only the attribute that is used counts."""
        for index, name in enumerate(attributes):
            if isinstance(value, ModuleType):
                file = getattr(value, "__file__", None)  # A folder without `__init__.py` has none.
                if self._is_own(value.__name__, file) or (file is None and hasattr(value, "__path__")):
                    self.add_global(vars(value), attributes[index:])
                return
            if not (_is_settings(value) or self._is_own_class(type(value))):
                break
            described = inspect.getattr_static(value, name, None)
            if isinstance(described, property) and described.fget is not None:
                value = MethodType(described.fget, value)
                break
            value = None if name == "training" else getattr(value, name, None)
        self.add_value(value)

    def _add_imported(self, statement: ast.ImportFrom, namespace: Namespace, name: str, attributes: list[str]) -> None:
        original = next(alias.name for alias in statement.names if (alias.asname or alias.name) == name)
        module = sys.modules.get(next(_modules_imported_by(statement, namespace), ""))
        self._parts.append(original)
        self._add_attribute(module, [original, *attributes])

    def _add_module(self, name: str, file: str | None) -> None:
        if file and self._is_own(name, file) and self._is_new(file, file):
            self._parts.append(ast.unparse(self._tree(file)))

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self._seen
        self._seen.setdefault(key, value)
        return is_new

    def _is_own(self, module_name: str | None, file: str | None) -> bool:
        package = (module_name or "").partition(".")[0]
        if package == "__main__" or package in self._own_packages:
            return True
        if package in _FRAMEWORKS or not file or file in ("built-in", "frozen") or file.startswith("<frozen"):
            return False
        is_installed = bool({"site-packages", "dist-packages"} & set(Path(file).parts))
        return not is_installed and not Path(file).is_relative_to(sysconfig.get_path("stdlib"))

    def _is_own_function(self, value: object) -> TypeGuard[FunctionType]:
        return isinstance(value, FunctionType) and self._is_own(
            value.__globals__.get("__name__"), value.__code__.co_filename
        )

    def _is_own_class(self, kind: type) -> bool:
        return self._is_own(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", None))

    def _tree(self, file: str) -> ast.Module:
        """The syntax tree of a file or a notebook's cell, without docstrings. It is empty if there is no source."""
        if file not in self._trees:
            linecache.checkcache(file)
            tree = ast.parse("")
            with suppress(SyntaxError, ValueError):
                tree = ast.parse("".join(linecache.getlines(file)))
            for node in ast.walk(tree):
                if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
                    del node.body[0]
            self._trees[file] = tree
        return self._trees[file]


def _is_settings(value: object) -> bool:
    """Whether it is a bag of settings such as `args`, most of which have nothing to do with the code."""
    return isinstance(value, argparse.Namespace | SimpleNamespace) or (is_dataclass(value) and not callable(value))


def _is_source_of(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        first_line = min(part.lineno for part in (node, *node.decorator_list))
        return node.name == code.co_name and first_line == code.co_firstlineno
    return isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """All that is under `node`, but not inside a function or a class."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (ast.Lambda, *_DEFINITIONS)):
            yield from _top_level(child)


def _deciding(block: ast.AST, name: str, writers: set[str]) -> list[ast.AST]:
    """The statements that set a global or call one of its `writers`, and the conditions and loops around them."""
    found: list[ast.AST] = []
    for node in ast.iter_child_nodes(block):
        calls_writer = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in writers
        if calls_writer or name in _names_set_by(node):
            found.append(node)
        elif not isinstance(node, (ast.Lambda, *_DEFINITIONS)):
            found += _deciding(node, name, writers)
    if found and isinstance(block, ast.If | ast.While):
        found.append(block.test)
    elif found and isinstance(block, ast.For):
        found.append(block.iter)
    return found


def _functions_writing(tree: ast.Module, name: str) -> set[str]:
    """The module's functions that assign to a global or change it in place."""
    writers = set()
    for node in _top_level(tree):
        if isinstance(node, ast.FunctionDef) and any(_written_by(child)[:1] == [name] for child in ast.walk(node)):
            uses_global = any(path[0] == name and not is_local for path, is_local in _paths_in(node, set()))
            if uses_global:
                writers.add(node.name)
    return writers


def _names_set_by(node: ast.AST) -> set[str]:
    """The variables that a simple statement or a definition sets, or whose content it changes."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.ImportFrom):
        return {alias.asname or alias.name for alias in node.names}
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr):
        return {path[0] for child in ast.walk(node) if (path := _written_by(child))}
    return set()


def _written_by(node: ast.AST) -> list[str]:
    """The path that `node` assigns to or changes in place, if it does."""
    if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
        return _path(node.value)
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        return _path(node.value if isinstance(node, ast.Subscript) else node)
    return []


def _path(node: ast.AST) -> list[str]:
    """The names in `a.b.c`, or none for any other expression."""
    if isinstance(node, ast.Attribute):
        start = _path(node.value)
        return start and [*start, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _paths_in(node: ast.AST, local: set[str]) -> Iterator[tuple[list[str], bool]]:
    """Each path in `node`, and whether it starts at a variable of a function, which hides a global of that name."""
    if path := _path(node):
        yield path, path[0] in local
        return
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        inner = list(_top_level(node))
        local = local | {child.arg for child in inner if isinstance(child, ast.arg)}
        local |= {child.id for child in inner if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)}
        local -= {name for child in inner if isinstance(child, ast.Global) for name in child.names}
    for child in ast.iter_child_nodes(node):
        yield from _paths_in(child, local)


def _modules_imported_by(node: ast.AST, namespace: Namespace) -> Iterator[str]:
    """After `from a import b`, these are `a` and `a.b`, which may or may not be a module."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with suppress(ImportError):
            module = resolve_name("." * node.level + (node.module or ""), namespace.get("__package__"))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _origin(module_name: str) -> str | None:
    """The module's file. `find_spec` alone would import the packages that it lies in."""
    package, *inner = module_name.split(".")
    spec = find_spec(package)
    for name in inner:
        folders = spec.submodule_search_locations if spec else None
        spec = PathFinder.find_spec(name, list(folders or []))
    return spec.origin if spec else None
