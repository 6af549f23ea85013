"""Scores a completion by the run's rewards: built-in ones, and the user's functions."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from loraga.data.tokens.stored import Prompt
from loraga.errors import InputError
from loraga.estimate.code import digest_of_global
from loraga.rewards import exact_match, final_number, result_in

_BUILT_IN = {function.__name__: function for function in (exact_match, final_number)}
_USUAL = ("prompt", "completion", "answer")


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
        parameters = inspect.signature(self._function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._usual = [key for key in _USUAL if takes_any or key in [p.name for p in named]]
        self.columns = [p.name for p in named if p.name not in _USUAL]  # It takes a row's values of these names.
        self._needed = [p.name for p in named if p.name in self.columns and p.default is p.empty]
        if "completion" not in self._usual:
            raise InputError(f"the reward {name} must take the keyword completion")

    def check(self, prompt: Prompt) -> None:
        """Refuse a row that this reward can't score."""
        if lacking := [name for name in self._needed if name not in (prompt.for_reward or {})]:
            raise InputError(
                f"the reward {self._name} takes {lacking[0]}, but {prompt.place} has no column or nested key of that "
                "name. If only some rows have it, give that parameter a default."
            )
        if self._function in _BUILT_IN.values() and prompt.answer is None:
            raise InputError(f"{prompt.place} has no answer, which the reward {self._name} needs. Check tgt_field.")
        if self._function is final_number and not result_in(str(prompt.answer)):
            raise InputError(f"{prompt.place}: the answer holds no number, which the reward {self._name} needs")

    def __call__(self, prompt: Prompt, completion: str) -> float:
        where = f"for {prompt.place} and the completion {completion[:200]!r}"
        values = {"prompt": prompt.text, "completion": completion, "answer": prompt.answer} | (prompt.for_reward or {})
        try:
            value = self._function(**{key: values[key] for key in (*self._usual, *self.columns) if key in values})
        except (Exception, SystemExit) as error:
            raise InputError(f"the reward {self._name} raised {type(error).__name__}: {error}, {where}") from error
        try:
            is_finite = math.isfinite(value)
        except (TypeError, ValueError, OverflowError):
            is_finite = False
        if not is_finite:
            raise InputError(f"the reward {self._name} gave {value!r:.80}, not a finite number, {where}")
        return float(value)


class Rewards:
    """A run's rewards. It trains on their weighted sum."""

    def __init__(self, names: Sequence[str], weights: Sequence[float] | None) -> None:
        self._rewards = [Reward(name) for name in names]
        self.weights = list(weights or [1.0] * len(names))
        self.columns = tuple(dict.fromkeys(name for reward in self._rewards for name in reward.columns))
        self.code_digest = " ".join(filter(None, (reward.code_digest for reward in self._rewards))) or None
        short = [name.rpartition(":" if ":" in name else ".")[2] for name in names]
        self._labels = [name if short.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(short, 1)]

    def check(self, prompts: Iterable[Prompt]) -> None:
        for prompt in prompts:
            for reward in self._rewards:
                reward.check(prompt)

    def __call__(self, prompt: Prompt, completion: str) -> list[float]:
        """Each reward's own score."""
        return [reward(prompt, completion) for reward in self._rewards]

    def metrics(self, means: Iterable[float]) -> dict[str, float]:
        """From each reward's mean score, `reward` and, if there are several, `reward/NAME` for each."""
        own = {f"reward/{label}": float(mean) for label, mean in zip(self._labels, means, strict=True)}
        total = sum(weight * mean for weight, mean in zip(self.weights, own.values(), strict=True))
        return {"reward": total} | (own if len(own) > 1 else {})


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
