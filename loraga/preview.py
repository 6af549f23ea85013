"""`loraga preview` shows rows as the model will see them. It doesn't import Paddle."""

import sys
from collections.abc import Sequence
from statistics import median

from loraga import console
from loraga.base.hub import locate
from loraga.config.dpo import DPOConfig
from loraga.config.loading import read_arguments
from loraga.config.rl import PPOConfig, RolloutConfig
from loraga.config.schema import RunConfig
from loraga.data.dataset import Dataset
from loraga.data.tokens.encoder import pieces_of
from loraga.errors import InputError
from loraga.families import open_architecture
from loraga.job.any_config import check_any_config
from loraga.job.data import RunData
from loraga.job.starting_adapter import StartingAdapter
from loraga.launch.exits import config_command

_OPEN, _CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_CHECKED = 1000  # rows that are drawn for the lengths and the warnings
_READ = 10_000  # No more rows of a source than this are read, unless more are to be shown.


def main(argv: Sequence[str] | None = None) -> int:
    return config_command("loraga.preview", argv, _preview)


def _preview(argv: list[str]) -> None:
    values = read_arguments(argv, PPOConfig)
    count = values.pop("rows", 3)
    if type(count) is not int or count < 1:
        raise InputError("--rows must be a whole number above 0")
    config, _ = StartingAdapter.open(check_any_config(values))
    limit = max(count, _READ)
    data = RunData(config, needs_answers=not isinstance(config, RolloutConfig), limit=limit)
    data.open(open_architecture(locate(config.model_name_or_path, weights=False, revision=config.revision)))
    console.warn(*data.notes())
    console.hint(*data.train.column_hints)
    evaluates = data.has_held_out and config.do_eval is not False
    if data.train.is_partial or (evaluates and data.held_out.is_partial):
        split = " eval_split is not applied here, since it draws from all rows." if config.eval_split else ""
        console.hint(f"this preview reads only the first {limit} rows of a source. A run checks them all.{split}")
    if evaluates:
        console.say(f"{_count(data.held_out)} rows are held out: {data.held_out.name}.")
    for heading, source in data.each_source():
        if heading:
            console.say(f"\n=== {heading}")
        if isinstance(config, RolloutConfig):
            _show_prompts(source, config, count)
        else:
            _show_rows(source, config, count)


def _count(data: Dataset) -> str:
    return f"over {len(data)}" if data.is_partial else str(len(data))


def _show_rows(data: RunData, config: RunConfig, count: int) -> None:
    verb, noun = ("compares", "pairs") if isinstance(config, DPOConfig) else ("learns", "rows")
    console.say(f"The model {verb} what stands between {_OPEN} and {_CLOSE}.")
    for index in range(min(count, len(data.train))):
        place, (rows, notes) = data.train.example(index)[0], data.train.rows_of(index)
        for number, row in enumerate(rows, 1):
            part = f", part {number} of {len(rows)}" if len(rows) > 1 else ""
            console.say(f"\n--- {place}{part}: {row.size + len(row.parts)} tokens, {row.label_count} learned")
            pieces = pieces_of(row, data.encoder.tokenizer)
            console.say("".join(f"{_OPEN}{text}{_CLOSE}" if is_learned else text for text, is_learned in pieces))
        if not rows:
            console.say(f"\n--- {place}: such rows {notes[0]}")
    sample, notes = data.train.sample(_CHECKED, config.seed)
    sizes = [row.size + len(row.parts) for row in sample.rows]
    console.say(
        f"\n{data.train.name} has {_count(data.train)} {noun} to train on. Of {len(sizes)} that were drawn, the "
        f"median has {median(sizes):g} tokens and the longest {max(sizes)}, and {sample.label_count / sum(sizes):.0%} "
        "of the tokens are learned."
    )
    console.warn(*notes)


def _show_prompts(data: RunData, config: RolloutConfig, count: int) -> None:
    prompts, notes = data.train.prompts(config.longest_prompt, hide_progress=config.disable_tqdm)
    console.say("The model continues each of these prompts, and learns from what it writes.")
    for index in range(min(count, len(prompts))):
        prompt = prompts[index]
        answer = "" if prompt.answer is None else f", and the answer {prompt.answer!r}"
        console.say(f"\n--- {prompt.place}: {len(prompt.tokens)} tokens{answer}")
        console.say(data.encoder.tokenizer.decode(prompt.tokens))
    console.warn(*notes)


if __name__ == "__main__":
    sys.exit(main())
