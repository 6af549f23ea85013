"""From a command line to a checked config."""

import difflib
import re
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from loraga.config import foreign_keys, paddlenlp_keys
from loraga.config.files import parse_yaml, read_config_file
from loraga.config.rl import GRPOConfig, PPOConfig
from loraga.config.schema import Config, RunConfig, TrainerKeys
from loraga.errors import InputError, raise_problems

_FILE_KEYS = ("dataset_name_or_path", "eval_dataset_name_or_path", "reward")  # These take one value, or several.
_NUMBER = re.compile(r"\s*[-+]?(\d{1,30}\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_LIST_KEYS = (
    "target_modules",
    "critic_target_modules",
    "stop_tokens",
    "reward_weights",
    "report_to",
    "amp_custom_black_list",
    "amp_custom_white_list",
)


def load_config(argv: Sequence[str], schema: type[Config]) -> Config:
    """The config that `--config FILE --key value ...` describes."""
    return check_config(read_arguments(argv, schema), schema)


def load_training_keys(argv: Sequence[str], defaults: Mapping[str, Any]) -> RunConfig:
    """The keys that all training commands share. Those of GRPO and PPO are accepted and left out."""
    values = dict(defaults) | read_arguments(argv, PPOConfig)
    rl_keys = PPOConfig.model_fields.keys() - RunConfig.model_fields.keys()
    return check_config({key: value for key, value in values.items() if key not in rl_keys}, RunConfig)


def read_arguments(argv: Sequence[str], schema: type[RunConfig]) -> dict[str, Any]:
    """The file's keys, overridden by the flags. They are not checked yet."""
    flags = _split_flags(argv)
    values: dict[str, Any] = {}
    if "config" in flags:
        files = flags.pop("config")
        if len(files) != 1:
            raise InputError("--config takes one file")
        values = read_config_file(Path(files[0]).expanduser())
    for pair in ({"loraga_init_samples", "loraga_init_iters"}, {"lora_init", "loraga"}):
        if pair & set(flags):  # Both keys set the same thing, so a flag for either overrides both.
            values = {key: value for key, value in values.items() if key not in pair}
    values |= {key: _flag_value(key, words, schema) for key, words in flags.items()}
    unset = {key for key in flags if values[key] is None and key in schema.model_fields}
    return {key: value for key, value in values.items() if key not in unset}


def check_config(given: dict[str, Any], schema: type[Config]) -> Config:
    """Raise one error that lists every problem in `given`, or return it as a config."""
    given = {key: _unquoted(key, value, schema) for key, value in given.items()}
    values, problems = paddlenlp_keys.translate(given)
    try:
        config = schema.model_validate(values)
        problems += config.conflicts()
    except ValidationError as error:
        first_per_key = {str(entry["loc"][0]): entry for entry in reversed(error.errors())}
        problems += [_describe(key, entry, values, schema) for key, entry in reversed(first_per_key.items())]
    raise_problems(problems, "invalid config")
    return config


def _unquoted(key: str, value: Any, schema: type[RunConfig]) -> Any:
    """Templates and other tools write numbers in quotes. Where the key takes no such text, it means the number."""
    field, texts = schema.model_fields.get(key), value if isinstance(value, list) else [value]
    if field is None or not texts or not all(isinstance(text, str) and _NUMBER.fullmatch(text) for text in texts):
        return value
    annotation: Any = field.annotation
    try:
        return TypeAdapter(annotation).validate_python(value, strict=True)
    except ValidationError:
        numbers = [int(text) if text.strip().lstrip("+-").isdecimal() else float(text) for text in texts]
        return numbers if isinstance(value, list) else numbers[0]


def _describe(key: str, error: Mapping[str, Any], values: dict[str, Any], schema: type[RunConfig]) -> str:
    if error["type"] == "missing":
        return f"{key} is required: {schema.model_fields[key].description}"
    if error["type"] == "extra_forbidden":
        if key in PPOConfig.model_fields:
            return f"{key} is a key of {'trainer.grpo and ' * (key in GRPOConfig.model_fields)}trainer.ppo only"
        if key in foreign_keys.ADVICE:
            return f"{key} is a key of another tool. {foreign_keys.ADVICE[key]}"
        known = [*schema.model_fields, *paddlenlp_keys.KNOWN]
        (nearest,) = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)
        return f"unknown key {key}. The nearest known key is {nearest}."
    if key == "learning_rate" and error["type"] == "float_type":
        return f"{key} is {textwrap.shorten(repr(values[key]), 80) or '...'}: it should be a valid number, or auto"
    reason = error["msg"].replace("Input", "it").removeprefix("Value error, ")
    return f"{key} is {textwrap.shorten(repr(values[key]), 80) or '...'}: {reason}"


def _split_flags(argv: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    words = None
    for word in argv:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            words = flags[key.replace("-", "_")] = [value] if equals else []
        elif words is not None:
            words.append(word)
        else:
            raise InputError(f"unexpected argument {word}. Use --config FILE and --key value.")
    return flags


def _flag_value(key: str, words: list[str], schema: type[RunConfig]) -> Any:
    """A flag's words as YAML would read them, except that a key which takes text gets them as typed."""
    if not words:
        return True
    if len(words) > 1:
        if key in schema.model_fields and key not in (*_LIST_KEYS, *_FILE_KEYS):
            raise InputError(f"--{key} takes one value but got {len(words)}. Quote a value that has spaces.")
        return words
    (word,) = words
    try:
        parsed = None if word == "None" and key != "chat_template" else parse_yaml(word) if word else word
    except (yaml.YAMLError, ValueError, RecursionError):
        parsed = word
    if isinstance(parsed, dict) or (isinstance(parsed, list) and any(isinstance(x, list | dict) for x in parsed)):
        parsed = word  # No key takes a nested value, and one made of YAML's aliases can be huge.
    if key in _FILE_KEYS and isinstance(parsed, list) and not Path(word).exists():
        return parsed
    if key in _LIST_KEYS:
        return parsed if isinstance(parsed, list) else [word]
    if key in schema.model_fields and not (parsed is None and word in ("null", "None")):
        annotation: Any = schema.model_fields[key].annotation
        try:
            return TypeAdapter(annotation).validate_python(word, strict=True)
        except ValidationError:
            if annotation in (bool, bool | None) and word in ("0", "1"):
                return word == "1"
    return parsed


def help_text(command: str, summary: str, schema: type[RunConfig]) -> str:
    width = max(shutil.get_terminal_size().columns, 80)
    lines = [
        f"usage: {command} --config FILE [--key value ...]",
        "",
        summary,
        "",
        "FILE is JSON or YAML with the keys below. `defaults: OTHER` in it inherits from another file.",
        "",
    ]
    fields = schema.model_fields
    for key in sorted(fields, key=lambda key: key in TrainerKeys.model_fields):
        field = fields[key]
        default = "" if field.is_required() or field.default in (None, []) else f" [{field.default}]"
        text = f"{field.description}{default}"
        lines += textwrap.wrap(text, width, initial_indent=f"  --{key:<30}", subsequent_indent=" " * 34)
    return "\n".join(lines)
