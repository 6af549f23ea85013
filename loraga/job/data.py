"""Opens data and a model's way of tokenizing it, as the config's keys say. It needs neither weights nor Paddle."""

import copy
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from loraga.adapter.files import trained_prompting
from loraga.adapter.token_rows import grown_vocab_size
from loraga.base.hub import locate
from loraga.config.dpo import DPOConfig
from loraga.config.schema import RunConfig
from loraga.data.dataset import Dataset
from loraga.data.examples.columns import Fields
from loraga.data.files.readers import GivenRows, Source
from loraga.data.files.sources import Sources, find_each_source, find_files, find_sources, missing_shards
from loraga.data.mixing import shares_of, source_names
from loraga.data.mixture import MixedSource, Mixture, names_in
from loraga.data.tokens.chat import ChatTemplate, choose_template, prints_date
from loraga.data.tokens.encoder import Encoder
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.errors import InputError, abbreviate
from loraga.job.earlier import EarlierResults
from loraga.spec.architecture import Architecture

HELD_OUT = "held_out.jsonl"
_TOKENIZING_KEYS = set(
    """
    src_field tgt_field text_field prompt_template split_special_tokens new_special_tokens max_length src_length
    eval_split
    """.split()  # noqa: SIM905
)


def open_data(
    source: str | os.PathLike | Iterable[Any],
    config: RunConfig,
    architecture: Architecture,
    *,
    needs_answers: bool = True,
) -> "RunData":
    """`source` is anything that `dataset_name_or_path` takes, or else the rows: dicts, or a `datasets.Dataset`."""
    rows = None
    if isinstance(source, str | os.PathLike):
        config = config.with_keys(dataset_name_or_path=os.fspath(source))
    elif isinstance(source, list | tuple) and source and all(isinstance(name, str | os.PathLike) for name in source):
        config = config.with_keys(dataset_name_or_path=[os.fspath(name) for name in source])
    elif isinstance(source, Iterable):
        rows = GivenRows(source)
    else:
        raise InputError(f"the data must be a path or a list of rows, not {source!r}")
    data = RunData(config, rows, needs_answers=needs_answers)
    data.open(architecture)
    return data


def open_encoder(config: RunConfig, earlier: EarlierResults | None = None) -> Encoder:
    """The model's tokenizer, with the config's templates and lengths."""
    key = "tokenizer_name_or_path" if config.tokenizer_name_or_path else "model_name_or_path"
    name = getattr(config, key)
    revision = config.revision if name == config.model_name_or_path else None
    tokenizer = Tokenizer(locate(name, weights=False, key=key, revision=revision), config.new_special_tokens)
    trained = trained_prompting(Path(config.chat_template).expanduser()) if config.chat_template else None
    source = trained.chat_template if trained else None
    if trained is None:
        source = choose_template(config.chat_template, config.model_name_or_path, tokenizer.folder)
    earlier = earlier or EarlierResults(config)
    date = earlier.template_date() if prints_date(source) else None
    template = ChatTemplate(source, tokenizer.special_tokens, date) if source else None
    lengths = config.src_length, config.max_length
    return Encoder(tokenizer, template, config.prompt_template, *lengths, config.split_special_tokens)


def _listed(setting: str | list[str]) -> list[str]:
    return [setting] if isinstance(setting, str) else setting


def find_entries(config: RunConfig, *, has_rows: bool = False) -> list[Sources]:
    """The files of each source of a mix, or else all files as one entry. If a script `has_rows`, there are none."""
    name = [] if has_rows else config.dataset_name_or_path
    if name is None:
        raise InputError(f"dataset_name_or_path is required: {config.meaning('dataset_name_or_path')}")
    hub_keys: list[Any] = [config.dataset_config_name, config.dataset_split, config.eval_dataset_split]
    if config.dataset_weights and not has_rows:
        return find_each_source(_listed(name), *hub_keys)
    return [find_sources(name, *hub_keys)]


class RunData:
    """The training, held-out and test data. The files are found at once, and read when they are first needed."""

    def __init__(
        self,
        config: RunConfig,
        rows: GivenRows | None = None,
        *,
        needs_answers: bool = True,
        for_reward: tuple[str, ...] = (),
        limit: int | None = None,
    ) -> None:
        """`rows` take the place of `dataset_name_or_path`. With a `limit`, only so many rows of a source are read."""
        self._config, self._rows, self._limit = config, rows, limit
        columns = config.src_field, config.tgt_field, needs_answers, config.text_field
        self._fields = Fields(*columns, for_reward=for_reward, encoding=config.dataset_encoding)
        if isinstance(config, DPOConfig):
            self._fields = replace(self._fields, pairs=True, rejected=config.rejected_field)
        self._is_mixed = bool(config.dataset_weights and not rows)
        if self._is_mixed:
            self._fields = replace(self._fields, if_present=True)  # A named column may be that of one source alone.
        self._entries = find_entries(config, has_rows=bool(rows))
        self._sources = sources = Sources.joined(self._entries)
        self._held_out_files = [] if config.eval_split else sources.held_out
        if config.eval_dataset_name_or_path:
            self._held_out_files = find_files(config.eval_dataset_name_or_path, "eval_dataset_name_or_path")
        self.has_held_out = bool(self._held_out_files or config.eval_split)
        # A glob such as data/*.jsonl matches the held-out file too. If that is all it names, it was meant so.
        held_out = {path.resolve() for path in self._held_out_files}
        self._files_of_entries = [
            [path for path in entry.train if path.resolve() not in held_out] or entry.train for entry in self._entries
        ]
        self._train_files = [path for files in self._files_of_entries for path in files]
        if config.do_predict and not sources.test and not self.has_held_out:
            raise InputError("do_predict needs rows to answer: a test.* file, eval_split or eval_dataset_name_or_path")

    def open(self, architecture: Architecture, earlier: EarlierResults | None = None) -> None:
        """Read the training data for this model."""
        self._architecture = architecture
        self.encoder = open_encoder(self._config, earlier)
        if self._is_mixed:
            self.train: Dataset = self._read_mix(self._files_of_entries)
            self._check_named_columns()
        else:
            self.train = self._read([self._rows] if self._rows else self._train_files)
        self.split_off: Dataset | None = None
        if self._config.eval_split and self.train.is_partial:  # Which rows are held out depends on all of them.
            self.has_held_out = False
        elif self._config.eval_split:
            self.train, self.split_off = self.train.hold_out(self._config.eval_split, self._config.seed)

    @cached_property
    def held_out(self) -> Dataset:
        # An earlier run's held_out.jsonl has conversations in UTF-8, whatever the training data has.
        if [path.name for path in self._held_out_files] == [HELD_OUT]:
            return self._read(self._held_out_files, replace(self._fields, if_present=True, encoding=None))
        try:
            return self.split_off or self._read_held_out()
        except InputError as error:
            if self._config.eval_dataset_name_or_path:
                raise
            raise InputError(f"{error} (That is the held-out data. To do without it, set do_eval: false.)") from error

    @cached_property
    def test(self) -> Dataset:
        """The rows that `do_predict` answers. They need no answers of their own."""
        if not self._sources.test:
            return self.held_out
        fields = replace(self._fields, needs_answer=False, if_present=True, keeps_blank_rows=True)
        return self._read(self._sources.test, fields)

    def other_text(self) -> Dataset:
        """The rows on which `eval_drift` is measured. They are not the task's, so its column names don't apply."""
        files = find_files(self._config.drift_dataset_name_or_path or [], "drift_dataset_name_or_path")
        return self._read(files, Fields(encoding=self._config.dataset_encoding))

    @property
    def source_digest(self) -> str:
        """It covers the training data as its files hold it, and the keys by which it becomes tokens."""
        keys = self._config.model_dump(include=_TOKENIZING_KEYS, exclude_unset=True)
        described = repr([self.train.source_digest, sorted(keys.items()), self.encoder.record()["chat_template"]])
        return hashlib.sha256(described.encode(errors="backslashreplace")).hexdigest()[:16]

    def notes(self) -> list[str]:
        """What the run doesn't use, and which held-out rows it trains on."""
        config, sources = self._config, self._sources
        groups = [entry.train for entry in self._entries] + [self._held_out_files]
        notes = list(filter(None, map(missing_shards, groups)))
        left_out = [path for path in sources.train if path not in self._train_files]
        if left_out:
            notes.append(f"this run doesn't train on {abbreviate(left_out)}, which is held out.")
        used = {path.resolve() for path in (*self._held_out_files, *(sources.test if config.do_predict else ()))}
        unused = [path for path in (*sources.held_out, *sources.test, *sources.others) if path.resolve() not in used]
        if unused:
            notes.append(
                f"this run doesn't use {abbreviate(unused, 8)}. "
                "To use a file, list it in dataset_name_or_path or eval_dataset_name_or_path."
            )
        if config.prompt_template and self.encoder.chat_template:
            notes.append("prompt_template is not used, because there is a chat template. Set chat_template to none.")
        if self.has_held_out and config.do_eval is not False:
            notes += self.held_out.overlap_with(self.train)
            if self._is_mixed and not config.eval_dataset_name_or_path:
                unscored = [name for name in names_in(self.train) if name not in names_in(self.held_out)]
                cause = "too few rows for eval_split" if config.eval_split else "no held-out file of its own"
                notes += [f"the held-out scores leave out {name}, which has {cause}." for name in unscored]
        return notes

    def each_source(self) -> Iterator[tuple[str | None, "RunData"]]:
        """For a mix: a heading for each source, and this data with only that source to train on. Else just this."""
        if not isinstance(self.train, Mixture):
            yield None, self
            return
        for source in self.train.sources:
            alone = copy.copy(self)
            alone.train = source.data
            yield f"The source {source.name} gives {100 * source.share:.3g}% of the rows drawn.", alone

    def _read_held_out(self) -> Dataset:
        named = self._config.eval_dataset_name_or_path
        if not self._is_mixed or len(_listed(named or [])) == 1:
            return self._read(self._held_out_files)
        if not named:
            return self._read_mix([entry.held_out for entry in self._entries])
        # Nothing says which source such an entry belongs to. So it has a name of its own, and all rows count alike.
        parts = [self._read(find_files(entry, "eval_dataset_name_or_path")) for entry in named]
        return Mixture([MixedSource(name, 0.0, part) for name, part in zip(source_names(named), parts, strict=True)])

    def _read_mix(self, files_of_entries: Sequence[Sequence[Path]]) -> Mixture:
        """An entry without files is left out."""
        names = source_names(_listed(self._config.dataset_name_or_path or []))
        entries = zip(names, shares_of(self._config.dataset_weights or []), files_of_entries, strict=True)
        return Mixture([MixedSource(name, share, self._read(files)) for name, share, files in entries if files])

    def _check_named_columns(self) -> None:
        """A source that lacks a named column has its format detected. If all lack it, the name is a mistake."""
        assert isinstance(self.train, Mixture)
        for key in ("src_field", "tgt_field", "text_field", "rejected_field"):
            column = getattr(self._config, key, None)
            has_column = Fields(text=column).names_all_columns
            lacking = [source.name for source in self.train.sources if column and not has_column(source.data.columns)]
            if len(lacking) == len(self.train.sources):
                raise InputError(f"{key}: no source in dataset_name_or_path has a column {column!r} that can be read")
            if lacking:
                self.train.column_hints.append(f"{key} doesn't apply to {abbreviate(lacking)}, for want of {column!r}.")

    def _read(self, sources: Sequence[Source], fields: Fields | None = None) -> Dataset:
        vocab_size = grown_vocab_size(self._architecture, self.encoder.tokenizer)
        context = self._architecture.context_length
        fields = fields or self._fields
        return Dataset(
            sources, fields, self.encoder, vocab_size, context_length=context, may_cache=True, limit=self._limit
        )
