"""Chooses the modules that get an adapter."""

import re
from collections.abc import Sequence

from loraga.errors import raise_problems
from loraga.spec.fusion import GATE_UP
from loraga.spec.names import hugging_face_name
from loraga.tensor_file import Shape


def match_targets(
    modules: dict[str, Shape], patterns: str | Sequence[str], key: str = "target_modules"
) -> dict[str, Shape]:
    """The `modules` that `target_modules` selects.

    A pattern is a regular expression that matches a whole single-model name, or its end from a dot on.
    So `q_proj`, `layers.0.mlp.up_proj` and `.*_proj` all work, as do Hugging Face's names.
    """
    chosen: set[str] = set()
    problems = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            expression = re.compile(".*" if pattern == "all-linear" else rf"(?:.*\.)?(?:{pattern})")
        except re.error as error:
            problems.append(f"{key}: {pattern!r} is not a valid pattern ({error.msg})")
            continue
        found = {name for name in modules if any(map(expression.fullmatch, _spellings(name)))}
        if not found:
            kinds = ", ".join(dict.fromkeys(name.rsplit(".", 1)[1] for name in modules))
            problems.append(
                f"{key}: {pattern!r} matches nothing. This model has {kinds}, with names such as {next(iter(modules))}."
            )
        chosen |= found
    raise_problems(problems)
    return {name: shape for name, shape in modules.items() if name in chosen}


def _spellings(module: str) -> tuple[str, ...]:
    """Our name, and the names that Transformers gives the same module."""
    theirs = hugging_face_name(module)
    return module, theirs, theirs.replace(GATE_UP, "gate_up_proj")
