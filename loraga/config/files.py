"""Reads a JSON or YAML config file and the files that it inherits from."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from loraga.errors import InputError

MAX_BYTES = 1 << 20
MAX_FILES = 32
MAX_NESTING = 8
_OWN_FOLDER = "${config_dir}/"  # A value that begins so is a path from the folder of the file that holds it.


class _Loader(yaml.SafeLoader):
    """YAML that reads `1e-4` as a number and refuses repeated keys."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > MAX_NESTING:
            raise RecursionError
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise ValueError("a key is a list or a mapping. A config has flat keys.")
        return _unique([(str(key.value), self.construct_object(value, deep=True)) for key, value in node.value])


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
# A date is text here: it may well be the name of a folder.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key} is set twice. Keep one.")
        values[key] = value
    return values


def parse_value(text: str) -> Any:
    """The scalar or flat list that `text` is in YAML, or else the text itself."""
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
    return text if value is None or _is_nested(value) else value


def _is_nested(value: Any) -> bool:
    """No key takes a nested value, and one made of YAML's aliases can be huge."""
    return any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value]))


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError("a config may hold at most 1 MiB")
        text = raw.decode(json.detect_encoding(raw))
        is_json = path.suffix.lower() == ".json"
        values = json.loads(text, object_pairs_hook=_unique) if is_json else yaml.load(text, _Loader)
    except OSError as error:
        hint = " `loraga recipe` copies the package's own configs there." if path.parent.name == "configs" else ""
        raise InputError(f"could not read the config {path}: {error.strerror}.{hint}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested over {MAX_NESTING} levels deep. A config has flat keys.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and their values, such as `lora_rank: 8`")
    for key, value in values.items():
        if _is_nested(value):
            raise InputError(f"{path}: {key} is nested. A config has flat keys, each with a value or a list.")
    return {key: _with_folder(value, path.parent) for key, value in values.items()}


def _with_folder(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_with_folder(item, folder) for item in value]
    if isinstance(value, str) and value.startswith(_OWN_FOLDER):
        return str(folder.absolute() / value.removeprefix(_OWN_FOLDER))
    return value


def config_chain(path: Path) -> dict[Path, dict[str, Any]]:
    """The keys of `path`, those of the file that its `defaults` key names, and so on."""
    chain = {path: _read(path)}
    while (name := chain[path].pop("defaults", None)) is not None:
        if not isinstance(name, str):
            raise InputError(f"{path}: defaults must be the name of one file")
        path = path.parent / Path(name).expanduser()
        if path.resolve() in [earlier.resolve() for earlier in chain]:
            raise InputError(f"defaults form a circle: {' -> '.join(map(str, [*chain, path]))}")
        if len(chain) == MAX_FILES:
            raise InputError(f"{next(iter(chain))}: defaults may chain at most {MAX_FILES} files")
        chain[path] = _read(path)
    return chain


def read_config_file(path: Path) -> dict[str, Any]:
    """The keys of `path`, over those that it inherits."""
    return {key: value for values in reversed(config_chain(path).values()) for key, value in values.items()}
