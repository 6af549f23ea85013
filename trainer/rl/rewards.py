"""Scores a completion: by exact match, by its final number, or by the user's function."""

import math
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from loraga.data.prompts import Prompt
from loraga.errors import InputError
from loraga.estimate.code import digest_of_global
from trainer.rl.numbers import are_equal, final_expression


def exact_match(*, prompt: str, completion: str, answer: str) -> float:
    return float(completion.strip() == answer.strip())


def final_number(*, prompt: str, completion: str, answer: str) -> float:
    found, wanted = final_expression(completion), final_expression(answer)
    return float(found is not None and wanted is not None and are_equal(wanted, found))


_BUILT_IN = {function.__name__: function for function in (exact_match, final_number)}


class Reward:
    def __init__(self, name: str) -> None:
        self._name = name
        self._function: Callable[..., Any]
        self.code_digest: str | None = None  # A built-in reward is known by its name.
        if name in _BUILT_IN:
            self._function = _BUILT_IN[name]
        else:
            module, attribute = _imported(name)
            self._function, self.code_digest = getattr(module, attribute), digest_of_global(module, attribute)

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Refuse a row that a built-in reward can't score."""
        if self._function not in _BUILT_IN.values():
            return
        for prompt in prompts:
            if prompt.answer is None:
                raise InputError(f"{prompt.place} has no answer, which the reward {self._name} needs. Check tgt_field.")
            if self._function is final_number and final_expression(prompt.answer) is None:
                raise InputError(f"{prompt.place}: the answer holds no number, which the reward {self._name} needs")

    def __call__(self, prompt: Prompt, completion: str) -> float:
        where = f"for {prompt.place} and the completion {completion[:200]!r}"
        try:
            value = self._function(prompt=prompt.text, completion=completion, answer=prompt.answer)
        except (Exception, SystemExit) as error:
            raise InputError(f"the reward {self._name} raised {type(error).__name__}: {error}, {where}") from error
        try:
            is_finite = math.isfinite(value)
        except (TypeError, ValueError, OverflowError):
            is_finite = False
        if not is_finite:
            raise InputError(f"the reward {self._name} gave {value!r:.80}, not a finite number, {where}")
        return float(value)


def _imported(name: str) -> tuple[ModuleType, str]:
    """The module and the function's name in it, for `module:function`, `module.function` or `file.py:function`."""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source:
        raise InputError(f"reward is {name!r}, but must be {', '.join(_BUILT_IN)}, module:function or file.py:function")
    # Console scripts and launched ranks don't look in the working folder, where `python -m` does.
    sys.path.append(str(Path(source).expanduser().resolve().parent if source.endswith(".py") else Path.cwd()))
    try:
        module = _module_in(Path(source).expanduser()) if source.endswith(".py") else import_module(source)
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"reward: could not load {source}: {type(error).__name__}: {error}") from error
    if not callable(getattr(module, attribute, None)):
        raise InputError(f"reward: {source} has no function {attribute}")
    return module, attribute


def _module_in(path: Path) -> ModuleType:
    """It is registered, so that the reward can hand its own functions to `multiprocessing`."""
    spec = spec_from_file_location(f"_reward_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
