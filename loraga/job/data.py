"""A run's data and the way it is tokenized, from the config. It needs neither weights nor Paddle."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from loraga.base.hub import locate
from loraga.config.schema import RunConfig
from loraga.data.chat import ChatTemplate, choose_template, prints_date
from loraga.data.columns import Fields
from loraga.data.dataset import DataFile, Once, every_time
from loraga.data.earlier_rules import EARLIER_DATE, EarlierEncoder
from loraga.data.encoder import Encoder
from loraga.data.loading import Reading
from loraga.data.sources import find_files, find_sources, missing_shards
from loraga.data.tokenizer import Tokenizer
from loraga.errors import InputError, abbreviate
from loraga.job.earlier import continued_record
from loraga.spec.architecture import Architecture
from loraga.storage import read_json

HELD_OUT = "held_out.jsonl"


class RunData:
    """The files are found at once, and read when they are first needed."""

    def __init__(self, config: RunConfig, *, needs_answers: bool = True, once: Once = every_time) -> None:
        if config.dataset_name_or_path is None:
            raise InputError(f"dataset_name_or_path is required: {config.meaning('dataset_name_or_path')}")
        self._config, self._once = config, once
        self._fields = Fields(config.src_field, config.tgt_field, needs_answers, config.text_field)
        self._sources = sources = find_sources(config.dataset_name_or_path)
        self._held_out_files = [] if config.eval_split else sources.held_out
        if config.eval_dataset_name_or_path:
            self._held_out_files = find_files(config.eval_dataset_name_or_path, "eval_dataset_name_or_path")
        self.has_held_out = bool(self._held_out_files or config.eval_split)
        if config.do_predict and not sources.test and not self.has_held_out:
            raise InputError("do_predict needs rows to answer: a test.* file, eval_split or eval_dataset_name_or_path")

    def open(self, architecture: Architecture) -> None:
        """Read the training data for this model."""
        self._architecture = architecture
        self.encoder = self._encoder()
        self.train = self._read(self._sources.train, self.encoder)
        self.split_off: DataFile | None = None
        if self._config.eval_split:
            self.train, self.split_off = self.train.hold_out(self._config.eval_split, self._config.seed)
        self._notes = list(filter(None, map(missing_shards, (self._sources.train, self._held_out_files))))
        self._try_guessed_held_out()

    def _try_guessed_held_out(self) -> None:
        """A file such as eval.json may hold anything. If it was only found by its name, an error in it is a warning."""
        is_asked_for = self._config.eval_dataset_name_or_path or self._config.do_eval is not None
        if is_asked_for or all(path.name.startswith("dev.") for path in self._held_out_files):
            return
        try:
            self.has_held_out = len(self.held_out) > 0
        except InputError as error:
            self._notes.append(f"this run doesn't evaluate, as what looked like held-out data can't be read: {error}")
            self.has_held_out = False

    @cached_property
    def held_out(self) -> DataFile:
        # An earlier run's held_out.jsonl has conversations, whatever columns the training data has.
        is_own = [path.name for path in self._held_out_files] == [HELD_OUT]
        return self.split_off or self._read(
            self._held_out_files, self.encoder, replace(self._fields, if_present=is_own)
        )

    @cached_property
    def test(self) -> DataFile:
        """The rows that `do_predict` answers. They need no answers of their own."""
        if not self._sources.test:
            return self.held_out
        fields = replace(self._fields, needs_answer=False, if_present=True)
        return self._read(self._sources.test, self.encoder, fields, keeps_blank_rows=True)

    @cached_property
    def train_by_earlier_rules(self) -> DataFile:
        encoder = EarlierEncoder.like(self.encoder, self._config.chat_template, self._config.model_name_or_path)
        return self._read(self._sources.train, encoder)

    def notes(self) -> list[str]:
        """What the run doesn't use."""
        config, sources, notes = self._config, self._sources, list(self._notes)
        used = {path.resolve() for path in (*self._held_out_files, *(sources.test if config.do_predict else ()))}
        if unused := [p for p in (*sources.held_out, *sources.test, *sources.others) if p.resolve() not in used]:
            notes.append(
                f"this run doesn't use {abbreviate(unused, 8)}. "
                "To use a file, list it in dataset_name_or_path or eval_dataset_name_or_path."
            )
        if config.prompt_template and self.encoder.chat_template:
            notes.append("prompt_template is not used, because there is a chat template. Set chat_template to none.")
        return notes

    def _read(
        self, paths: Sequence[Path], encoder: Encoder, fields: Fields | None = None, *, keeps_blank_rows: bool = False
    ) -> DataFile:
        return DataFile(
            paths,
            fields or self._fields,
            encoder,
            self._architecture.vocab_size,
            reading=Reading(self._config.dataset_encoding, keeps_blank_rows, isinstance(encoder, EarlierEncoder)),
            context_length=self._architecture.context_length,
            once=self._once,
        )

    def _encoder(self) -> Encoder:
        config = self._config
        key = "tokenizer_name_or_path" if config.tokenizer_name_or_path else "model_name_or_path"
        name = getattr(config, key)
        revision = config.revision if name == config.model_name_or_path else None
        tokenizer = Tokenizer(locate(name, weights=False, key=key, revision=revision))
        source = choose_template(config.chat_template, config.model_name_or_path, tokenizer.folder)
        date = self._once("date", lambda: _date_of_run(config)) if prints_date(source) else None
        template = ChatTemplate(source, tokenizer.special_tokens, date) if source else None
        lengths = config.src_length, config.max_length
        return Encoder(tokenizer, template, config.prompt_template, *lengths, config.split_special_tokens)


def _date_of_run(config: RunConfig) -> str:
    """The date that the chat template prints: the one in the results that this run continues, or else today's."""
    path = continued_record(config, if_interrupted=True)
    stored = read_json(path).get("prompting", {}).get("date", EARLIER_DATE) if path else None
    return stored or datetime.date.today().isoformat()
