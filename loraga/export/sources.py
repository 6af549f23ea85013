"""Opens whatever holds factors as an `Adapter`, together with the base that it belongs to."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from loraga import console
from loraga.adapter.files import LORA_CONFIG, MANIFEST, RECORD, Adapter, Init, module_shapes
from loraga.base.checkpoint import Checkpoint
from loraga.base.hub import locate, portable_name
from loraga.base.identity import checkpoint_digests, checkpoint_fingerprint
from loraga.errors import InputError, abbreviate
from loraga.export.stock import read_stock_adapter
from loraga.spec.names import FUSED
from loraga.spec.tensors import linear_modules
from loraga.storage import read_json


def open_source(args: argparse.Namespace, *, float_base: bool = False) -> tuple[Adapter, Checkpoint]:
    """The base is quantized as it was in training, unless the `float_base` is asked for."""
    adapter = open_adapter(args.adapter.expanduser(), args.init)
    if broken := [name for name, factor in adapter.factors.items() if not np.isfinite(factor).all()]:
        raise InputError(
            f"{args.adapter} has NaN or infinite values in {abbreviate(broken)}, so its training diverged. "
            "Use an earlier checkpoint."
        )
    spec = adapter.spec
    name = args.base or spec.base_name or _configured_base(args.adapter.expanduser())
    if name is None:
        raise InputError(f"{args.adapter} doesn't record where its base model is. Name it with --base.")
    key = "--base" if args.base else "the recorded base (name another place with --base)"
    revision = spec.base_revision if name == spec.base_name else None
    algorithm = None if float_base else spec.base_quantization.algorithm
    base = Checkpoint(locate(name, key=key, revision=revision), algorithm=algorithm)
    if float_base and not spec.base_quantization:
        raise InputError(
            f"--float_base is for an adapter of a quantized base, and {args.adapter} isn't one. Remove it."
        )
    if float_base and base.quantization:
        raise InputError(
            f"--float_base: {name} is stored in NF4. Name the float model that it was made from in --base."
        )

    shapes = linear_modules(base.architecture) | linear_modules(base.architecture, FUSED)
    if foreign := [module for module, shape in module_shapes(adapter.factors).items() if shapes.get(module) != shape]:
        raise InputError(f"{name} is not this adapter's base: it has no layers that fit {abbreviate(foreign)}")
    fingerprint = checkpoint_fingerprint(base)
    digest = checkpoint_digests(base, fingerprint).rounded
    found = replace(spec, base_fingerprint=fingerprint, base_digest=digest)
    if spec.base_fingerprint is None:
        console.warn(f"{args.adapter} has no fingerprint of its base, so only the shapes of {name} were checked")
    elif float_base and spec.base_quantization.is_stored_in_nf4:
        console.warn(f"{args.adapter} has the fingerprint of an NF4 model, so only the shapes of {name} were checked")
    elif not spec.has_same_base(found):
        raise InputError(
            f"{name} is not this adapter's base: its weights have another fingerprint. Give --base the model "
            f"that the adapter was made for{f', {spec.base_name}' * bool(spec.base_name)}."
        )
    return replace(adapter, spec=replace(found, base_name=portable_name(name), base_revision=revision)), base


def _configured_base(folder: Path) -> str | None:
    path = folder / LORA_CONFIG
    return read_json(path).get("base_model_name_or_path") if path.is_file() else None


def tokenizer_folder(adapter: Adapter, base: Checkpoint) -> Path:
    name = adapter.record.get("prompting", {}).get("tokenizer")
    is_the_bases = name in (None, adapter.spec.base_name)  # It is then at the base's revision.
    return base.folder if is_the_bases else locate(name, weights=False, key="the recorded tokenizer")


def open_adapter(folder: Path, init_path: Path | None, key: str = "--adapter") -> Adapter:
    if (folder / RECORD).exists():
        return Adapter.load(folder)
    if (folder / MANIFEST).exists():
        init = Init.load(folder)
        return Adapter(init.spec, init.factors, init.factors if init.spec.method == "lora_ga" else None)
    if (folder / LORA_CONFIG).exists():
        return read_stock_adapter(folder, init_path)
    if (folder / "adapter" / RECORD).exists():  # a finished run's output_dir
        return Adapter.load(folder / "adapter")
    if not folder.is_dir():
        raise InputError(f"{key}: the folder {folder} does not exist")
    raise InputError(
        f"{key}: {folder} holds no {RECORD}, {MANIFEST} or {LORA_CONFIG}. Name an init, checkpoint or adapter."
    )
