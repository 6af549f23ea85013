"""The model families. Each public module here lists its `FAMILIES`, and is found without being registered.

docs/families.md shows how to add one.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from loraga.errors import InputError, raise_problems
from loraga.families._config import Config, Family
from loraga.families._stock import STOCK_CLASSES, honoured_settings
from loraga.spec.architecture import Architecture
from loraga.storage import read_json


@cache
def families() -> dict[str, Family]:
    """Every family by its `model_type`."""
    names = [module.name for module in iter_modules(__path__) if not module.name.startswith("_")]
    return {family.model_type: family for name in names for family in import_module(f"{__name__}.{name}").FAMILIES}


def open_architecture(folder: Path) -> Architecture:
    """The architecture in a folder's config.json, as Transformers 4 or 5 or PaddleNLP wrote it."""
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a model folder: it has no config.json")
    return read_architecture(read_json(path), str(path))


def read_architecture(stored: dict[str, Any], source: str) -> Architecture:
    """`source` says where the config came from, for messages."""
    family = families().get(str(stored.get("model_type")))
    if family is None:
        lacking = Config(stored, {}, "text_config").unknown_layer_types()
        because = f", nor are its {' and '.join(lacking)} layers" if lacking else ""
        raise InputError(
            f"{source}: model_type {stored.get('model_type')!r} is not supported{because}. "
            f"The supported ones are {', '.join(families())}."
        )
    config = Config(stored, family.defaults, family.section)
    architecture = family.read(config)
    raise_problems(config.problems(), source)
    return architecture


def config_changes(earlier: dict[str, Any] | None, architecture: Architecture) -> list[str]:
    """The keys that differ from an `earlier` config.json, if the model now computes another function."""
    now = architecture.config
    if earlier is None or earlier == now or read_architecture(earlier, "the stored config.json") == architecture:
        return []
    changed = [key for key in now | earlier if earlier.get(key) != now.get(key)]
    return [f"{key} in the model's config.json was {earlier.get(key)} and is now {now.get(key)}" for key in changed]


def stock_config(architecture: Architecture) -> dict[str, Any]:
    """The config.json from which PaddleNLP's own class builds this model, unfused. It raises if none does."""
    kind = architecture.model_type
    if kind not in STOCK_CLASSES:
        raise InputError(f"PaddleNLP has no class for {kind}")
    config = honoured_settings(architecture, families()[kind])
    if read_architecture(config, "config.json") != architecture:
        raise InputError(
            f"PaddleNLP's class for {kind} would compute another function, since it ignores some of this model's "
            "settings (rope scaling, head_dim, biases, windows, dense layers or a tied head)"
        )
    return config
