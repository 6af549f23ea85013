"""Loads a model and its data for a `Trainer`, and asks the model questions. docs/python-api.md is the manual."""

import inspect
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from loraga import console
from loraga.adapter.live import apply, give_rows, set_factors
from loraga.adapter.merged import adapter_updates, row_parameters, whole_rows
from loraga.adapter.model import AdaptedModel
from loraga.adapter.token_rows import (
    HEAD_ROWS,
    entry_size,
    grown_vocab_size,
    name_tokens,
    starting_rows,
    unlearned_labels,
)
from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.base.hub import locate, portable_name
from loraga.compat.distributed import setup_distributed
from loraga.compat.patching import do_nothing
from loraga.config.loading import check_config
from loraga.config.method import LoRAGAConfig
from loraga.config.schema import MAX_NEW_TOKENS, RunConfig
from loraga.data.batches.rows import IGNORE, Row
from loraga.data.tokens.encoder import MAX_TOKENS
from loraga.errors import InputError, raise_problems
from loraga.factors.methods import standard_factors
from loraga.job.data import open_data, open_encoder
from loraga.job.devices import with_device_defaults
from loraga.job.loading import load_planned_model
from loraga.job.model_plan import ModelPlan, identify
from loraga.job.starting_adapter import StartingAdapter
from loraga.launch.degrees import launched_processes
from loraga.model.decoder import WholeDecoder
from loraga.model.linear import MAIN
from loraga.model.token_rows import NO_ADAPTER
from loraga.parallel.layout import Layout
from loraga.parallel.placement import find_targets
from loraga.rollout.answers import Tally, answer_all
from loraga.rollout.decoding import Decoding
from loraga.rollout.engine import LocalEngine
from loraga.rollout.interface import Completion, EngineModel, Request, Sampling

_PROMPT_KEYS = {
    "tokenizer_name_or_path",
    "chat_template",
    "prompt_template",
    "split_special_tokens",
    "new_special_tokens",
}
# Rows of tokens learn at the Trainer's rate, times this, times the size of their entries. At a rate of 2e-4, a step is
# then what the commands take after 25 steps.
_ROW_RATE_FACTOR = 100
_DEGREE_KEYS = [f"{kind}_parallel_degree" for kind in ("pipeline", "tensor", "data", "sharding")]
# Each of these keys sets a field of `LoRAGAConfig`.
_INIT_KEYS = {"lora_init": "method"} | {
    f"loraga_{name}": name for name in LoRAGAConfig.__annotations__ if name != "method"
}
_MODEL_KEYS = _PROMPT_KEYS.union(
    _INIT_KEYS,
    _DEGREE_KEYS,
    ("revision", "fuse_attention_qkv", "fuse_attention_ffn", "weight_quantize_algo", "target_modules"),
    ("init_adapter_path",),
    ("lora_rank", "lora_alpha", "rslora", "lora_dropout", "lora_plus_scale", "seed", "disable_tqdm", "verbose"),
    ("device", "bf16", "fp16", "fp16_opt_level", "use_flash_attention", "recompute"),
)
_DATA_KEYS = {
    *("dataset_config_name", "dataset_split", "eval_dataset_split", "eval_dataset_name_or_path", "eval_split"),
    *("dataset_encoding", "src_field", "tgt_field", "text_field", "max_length", "src_length", "seed", "disable_tqdm"),
}


def load_model(name_or_path: str | os.PathLike, **keys: Any) -> AdaptedModel:
    """This process's part of a model, with a standard LoRA start or `init_adapter_path`.

    `keys` are the config's model and adapter keys.
    Under a launcher, make the `TrainingArguments` first, since they start fleet and so decide the layout.
    """
    setup_distributed()
    layout = Layout.current()
    if (launched_processes() or 1) != layout.world_size:
        raise InputError("make the TrainingArguments before load_model(). They start fleet, which splits the model.")
    with layout.all_or_raise():
        plan, start = _plan(name_or_path, keys, layout)
        config = plan.config
        encoder = open_encoder(config) if _PROMPT_KEYS & config.model_fields_set else None
        folder = locate(config.model_name_or_path, revision=config.revision)
        source = Checkpoint(folder, algorithm=config.weight_quantize_algo)
        spec = identify(source, config)
        base = converted(source, str(spec.base_fingerprint), hide_progress=config.disable_tqdm)
        start = start and start.on_base(spec)
        rows = start.adapter.rows.with_head(base) if start and start.adapter.rows else None
        if encoder:
            grown_vocab_size(plan.architecture, encoder.tokenizer)  # It refuses a model that can't grow.
            rows = starting_rows(base, encoder.tokenizer, (), rows)
    logger = logging.getLogger("PaddleNLP")
    logger.removeFilter(_is_worth_showing)  # An earlier call may have added it.
    if not config.verbose:
        logger.addFilter(_is_worth_showing)
    console.warn(*plan.architecture.notes, *(start.notes if start else ()))
    if layout.stages > 1:  # Packed micro-batches have another length in each step.
        strategy = fleet.fleet._user_defined_strategy
        strategy.pipeline_configs = {"p2p_cache_shape": False, "enable_partial_send_recv": False}
    model = load_planned_model(plan, base, spec, layout)
    if start:
        apply(model, start.adapter.as_init(), True, layout)  # A Trainer may yet turn on mixed precision.
    set_factors(
        model, start.adapter.factors if start else standard_factors(plan.targets, config.lora_rank, config.seed)
    )
    give_rows(model, rows)
    for placement, parameter in row_parameters(model):
        size = entry_size(base, is_head=placement.name == HEAD_ROWS)
        parameter.optimize_attr["learning_rate"] = _ROW_RATE_FACTOR * size
    given = {field: getattr(config, key) for key, field in _INIT_KEYS.items() if key in keys}
    model.init_keys = {field: value for field, value in given.items() if value not in (None, "auto")}
    if encoder:
        tokenizer = config.tokenizer_name_or_path and portable_name(config.tokenizer_name_or_path)
        model.prompting = encoder.record() | {"tokenizer": tokenizer}
    return model


def _plan(
    name_or_path: str | os.PathLike, keys: dict[str, Any], layout: Layout
) -> tuple[ModelPlan, StartingAdapter | None]:
    config = _config({"model_name_or_path": name_or_path, "lora_init": "standard"}, keys, _MODEL_KEYS, "load_model")
    degrees = (layout.stages, layout.tp_degree, layout.dp_degree, layout.sharding_degree)
    started = dict(zip(_DEGREE_KEYS, degrees, strict=True))
    for key in started.keys() & keys.keys():
        if getattr(config, key) != started[key]:
            raise InputError(
                f"{key} is {keys[key]}, but fleet runs with {started[key]}. Give it to TrainingArguments, and start "
                "the script with python -m paddle.distributed.launch."
            )
    device = paddle.get_device().partition(":")[0]
    if config.device not in (None, device):
        raise InputError(f"device is {config.device}, but Paddle is on {device}. Call paddle.set_device() first.")
    config, start = StartingAdapter.open(with_device_defaults(config.with_keys(**started), device))
    return ModelPlan.make(config, device, start), start


def _config(fixed: dict[str, Any], keys: dict[str, Any], allowed: set[str], function: str) -> RunConfig:
    """The checked config of `fixed` and `keys`. Any key that `function` would not use is refused."""
    values = {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in (fixed | keys).items()}
    misplaced = [key for key in keys if key in RunConfig.model_fields and key not in allowed]
    raise_problems([f"{function}() takes no {key}. {_place_of(key)}" for key in misplaced])
    config = check_config(values, RunConfig)
    # What is left are PaddleNLP's names for other keys, which a config may have.
    raise_problems([f"{function}() takes no {key}" for key in keys.keys() - allowed])
    return config


def _place_of(key: str) -> str:
    if key in _MODEL_KEYS or key in _DATA_KEYS:
        return f"Give it to {'load_model' if key in _MODEL_KEYS else 'load_data'}()."
    if key in ("sequence_parallel", "virtual_pp_degree", "use_expert_parallel"):
        return "Only the commands have it."
    return "What concerns training belongs to TrainingArguments."


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """PaddleNLP logs hundreds of lines of settings. Its warnings, the metrics and the user's own lines are kept."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "logging", "paddlenlp.utils.log"):
        frame = frame.f_back
    if record.levelno >= logging.WARNING or frame is None:
        return True
    is_asked_for = frame.f_code.co_name in ("on_log", "log_metrics", "print_trainable_parameters")
    return is_asked_for or not frame.f_globals.get("__name__", "").startswith("paddlenlp.")


def load_data(source: str | os.PathLike | Iterable[Any], model: AdaptedModel, **keys: Any) -> dict[str, Any]:
    """A `Trainer`'s `train_dataset`, `eval_dataset` and `data_collator`. `keys` are the config's data keys.

    `source` is a file, a folder or a Hub data set, or the rows themselves in any format that a file may have.
    """
    config = _config(_keys_of(model, "load_data").model_dump(exclude_unset=True), keys, _DATA_KEYS, "load_data")
    with Layout.current().all_or_raise():
        data = open_data(source, config, model.base.architecture)
        train, notes = data.train.tokenize(hide_progress=config.disable_tqdm)
        held_out, more = data.held_out.tokenize(hide_progress=config.disable_tqdm) if data.has_held_out else (None, [])
        unlearned = set(unlearned_labels(model.base, train)).difference(model.model.token_ids.get(MAIN, ()))
    console.warn(*data.notes(), *notes, *more)
    if unlearned:
        console.warn(
            f"the base model never learned {name_tokens(sorted(unlearned), data.encoder.tokenizer)}, and LoRA alone "
            "can't teach it to write that. To train those rows too, give load_model() new_special_tokens with them."
        )
    console.hint(*data.train.column_hints)
    return {"train_dataset": train, "eval_dataset": held_out, "data_collator": _collate}


def _keys_of(model: AdaptedModel, function: str) -> RunConfig:
    if not isinstance(model, AdaptedModel):
        raise InputError(f"{function}() takes a model from loraga.load_model(), not a {type(model).__name__}")
    return model.run_config


def _collate(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    sizes = np.array([row.size for row in rows])
    is_real = np.arange(sizes.max()) < sizes[:, None]
    ids, labels = np.zeros(is_real.shape, np.int64), np.full(is_real.shape, IGNORE)
    ids[is_real], labels[is_real] = (np.concatenate(parts) for parts in zip(*rows, strict=True))
    return {"input_ids": ids, "labels": labels, "attention_mask": is_real.astype(np.int64)}


def ask(
    model: AdaptedModel,
    question: str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]],
    *,
    max_new_tokens: int = MAX_NEW_TOKENS,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 42,
    src_field: str | None = None,
) -> Any:
    """The model's answer to a question, or a list of answers to a list of them. Call it on every rank.

    A question is the user's text, or a row of data such as `{"messages": [...]}`. It is prompted as in training.
    `src_field` names the column of such rows' prompts.
    """
    config, architecture = _keys_of(model, "ask"), model.base.architecture
    if max_new_tokens < 1 or min(seed, top_k) < 0 or not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise InputError("max_new_tokens must be above 0, top_p in (0, 1], and temperature, top_k and seed at least 0")
    if not temperature and (top_k > 1 or top_p < 1):
        raise InputError("top_k and top_p need a temperature above 0")
    is_single = isinstance(question, str | Mapping)
    questions: Iterable[Any] = [question] if is_single else question
    rows = [{"messages": [{"role": "user", "content": one}]} if isinstance(one, str) else one for one in questions]
    data = open_data(rows, config.with_keys(src_field=src_field), architecture, needs_answers=False)
    prompts, notes = data.train.prompts(MAX_TOKENS, keep_all=True, hide_progress=True)
    stop_ids = data.encoder.stop_ids(architecture.config)
    sampling = Sampling(max_new_tokens, temperature, stop_ids, top_k=top_k, top_p=top_p)

    tally = Tally()
    lines = answer_all(
        prompts, partial(_sample, model), sampling, data.encoder.tokenizer, seed, hide_progress=is_single
    )
    answers = [line["prediction"] for line in tally.counting(lines)]
    console.warn(*notes, *tally.warnings(max_new_tokens))
    return answers[0] if is_single else answers


@paddle.no_grad()
def _sample(
    model: AdaptedModel, requests: Sequence[Request], sampling: Sampling, tick: Callable[[], Any]
) -> list[Completion]:
    decoder, layout = model.model, Layout.current()
    if isinstance(decoder, WholeDecoder) and layout.tp_degree == 1:
        with ExitStack() as stack:
            stack.callback(decoder.train if decoder.training else decoder.eval)
            decoder.eval()
            return Decoding(decoder, requests, sampling).run(tick, do_nothing)

    # Decoding needs the whole model, so the first process loads one for the time being.
    is_disabled = any(layout.gather(any(target.layer.disable_lora for target in find_targets(model))))
    updates, completions = {} if is_disabled else dict(adapter_updates(model)), []
    rows = whole_rows(model, NO_ADAPTER if is_disabled else MAIN)
    with layout.all_or_raise():
        if layout.is_first:
            options = decoder.builder.options
            engine = LocalEngine(EngineModel(model.base, options.dtype, options.fusion, "attention" in options.kernels))
            engine.refit(updates, rows)
            completions = engine.sample(requests, sampling, tick)
    return layout.gather(completions, Completion)[0]
