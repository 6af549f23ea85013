"""One writer for each export format. Each fills an empty folder."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from loraga import console
from loraga.adapter.files import Adapter, write_lora_folder
from loraga.base.checkpoint import Checkpoint
from loraga.errors import InputError
from loraga.export.peft import write_peft
from loraga.export.prompting import add_prompting_to_adapter, write_prompting
from loraga.export.quantized import trained_values
from loraga.export.update import Rounding, Update, joined_pair, merged_blocks, unfused
from loraga.families import stock_config
from loraga.spec.architecture import Architecture
from loraga.spec.names import GATE_UP, QKV, UNFUSED
from loraga.storage import read_json, write_json, writing
from loraga.tensor_file import BFLOAT16, Shape, TensorFiles, stream_tensors

_FLOAT16, _FLOAT32 = np.dtype("float16"), np.dtype("float32")
_SHARD_BYTES = 5 * 10**9
_WEIGHT_SUFFIXES = (
    ".safetensors",
    ".pdparams",
    ".bin",
    ".pt",
    ".pth",
    ".h5",
    ".msgpack",
    ".gguf",
    ".onnx",
    ".index.json",
)
_DTYPE_KEYS = ("torch_dtype", "dtype")
LEAST_KEPT = 0.9  # A merge should keep this share of the update.
# These models' activations outgrow float16, so a merge in that dtype would be run in it and give NaN.
_BEYOND_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "gpt_oss")

Contents = dict[str, tuple[Shape, np.dtype]]


def write_paddlenlp(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> None:
    """Fused factors are split, except where the base's config.json makes PaddleNLP build fused layers."""
    architecture = base.architecture
    _stock_config(architecture, "paddlenlp")
    fusion = architecture.fusion if architecture.model_type == "qwen2" else UNFUSED  # Its Llama ignores the keys.
    adapter = unfused(adapter, base, tuple(kind for kind, kept in zip((QKV, GATE_UP), fusion, strict=True) if not kept))
    record = {key: value for key, value in adapter.record.items() if key == "prompting"}
    dtype = dtype or _FLOAT32
    adapter = replace(adapter, record=record)
    adapter.write(folder, len(architecture.layers), dtype.name, store_as=dtype, as_difference=True)
    add_prompting_to_adapter(adapter, base, folder)
    _adapt_tokenizer(folder)


def _stock_config(architecture: Architecture, format_name: str) -> dict[str, Any]:
    try:
        return stock_config(architecture)
    except InputError as error:
        raise InputError(f"--format {format_name} can't hold this model: {error}. Use peft or merged.") from error


def write_merged(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> None:
    """The base's own names and shards. Pickles become safetensors, and quantized weights become floats."""
    if dtype is None:
        dtype = _write_narrowest(adapter, base, folder)
    else:
        _report_rounding(write_merged_weights(adapter, base, folder, dtype)[1], dtype, "update")
    _copy_small_files(adapter, base, folder)
    config = {key: value for key, value in base.architecture.config.items() if key != "quantization_config"}
    write_json(folder / "config.json", _with_dtype(config, dtype))
    for scheme_name in sorted({scheme.name for scheme in base.schemes.values()}):
        console.say(f"The base's {scheme_name} weights are written dequantized, as {dtype.name}.")


def _write_narrowest(adapter: Adapter, base: Checkpoint, folder: Path) -> np.dtype:
    """Write the tensors in the narrowest dtype that holds the base and keeps enough of the update, and return it.

    What a dtype keeps is known only once every weight has been merged, so each is tried in turn.
    """
    linear = [base.places[name].name for name, entry in base.table.items() if entry.role == "linear"]
    own = min((base.stored[name].dtype for name in linear), key=lambda dtype: dtype.itemsize)
    candidates = [own]
    if own == BFLOAT16 and base.architecture.model_type not in _BEYOND_FLOAT16:
        candidates.append(_FLOAT16)  # It has three more bits of precision.
    if own.itemsize < _FLOAT32.itemsize:
        candidates.append(_FLOAT32)

    for dtype in candidates:
        _, rounding = write_merged_weights(adapter, base, folder, dtype, keep_wider=True)
        if rounding.survived >= LEAST_KEPT or dtype == candidates[-1]:
            break
        if rounding.has_overflowed:
            console.say(f"Some weights are too large for {dtype.name}.")
        else:
            console.say(f"{dtype.name} would keep only {rounding.survived:.1%} of the update.")
        for path in folder.glob("model*.safetensors*"):
            path.unlink()
    _report_rounding(rounding, dtype, "update")
    if dtype == own:
        console.say(f"The merge is in {dtype.name}, as the base is.")
    else:
        console.say(
            f"The merge is in {dtype.name}, the narrowest dtype that suits this model and keeps {LEAST_KEPT:.0%} of "
            f"the update. Run it in that dtype, as with `vllm serve --dtype {dtype.name}`."
        )
    return dtype


def write_merged_weights(
    adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype, *, keep_wider: bool = False, quiet: bool = False
) -> tuple[Contents, Rounding]:
    """Write the tensors alone. It returns their shapes and dtypes, and what rounding did to the update.

    With `keep_wider`, a tensor that the base stores in more bits than `dtype` has, such as a router, stays as it is.
    """
    update, rounding, stored = Update(adapter, base), Rounding(), base.stored
    contents = {}
    for name, tensor in stored.items():
        is_kept = tensor.dtype.kind in "iu" or (keep_wider and tensor.dtype.itemsize > dtype.itemsize)
        contents[name] = (tensor.shape, tensor.dtype if is_kept else dtype)
    parts: dict[tuple[str, int | None], list[str]] = {}
    for name, place in base.places.items():
        parts.setdefault((place.name, place.expert), []).append(name)

    def merged(stored_name: str, expert: int | None) -> Iterator[np.ndarray]:
        names = parts.get((stored_name, expert), [])
        matrix = trained_values(base, stored_name, expert, names)
        pairs = [(base.places[name], pair) for name in names if (pair := update.pair(name))]
        pair = joined_pair(pairs) if pairs else None
        if pair and pairs[0][0].transposed:
            pair = (pair[1].T, pair[0].T)
        return merged_blocks(matrix, pair, contents[stored_name][1], rounding)

    def produce(stored_name: str) -> Iterator[np.ndarray]:
        for expert in range(stored[stored_name].shape[0]) if (stored_name, 0) in parts else [None]:
            yield from merged(stored_name, expert)

    files = _shards(contents)
    if isinstance(base.in_files, TensorFiles) and not stored.packed:
        files = {name: base.in_files.path(name).name for name in stored}
    _write_model(folder, contents, files, produce, "pt" if base.is_hugging_face else "np", quiet=quiet)
    return contents, rounding


def _with_dtype(config: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """Transformers takes the dtype of a multimodal model's parts from their own sections."""
    sections = {key: value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)}
    changed = {key: value | {k: dtype.name for k in _DTYPE_KEYS if k in value} for key, value in sections.items()}
    return config | changed | dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or ["dtype"], dtype.name)


def write_offset_base(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> None:
    """`W − s·A₀·B₀` and the rank-r factors in one folder, unfused, as PaddleNLP loads a model by default."""
    config = _stock_config(base.architecture, "offset-base")
    if any(f".{kind}." in name for kind in (QKV, GATE_UP) for name in adapter.factors):
        console.warn("the fused layers are split, so each part will train its own copy of A from here on")
    adapter = unfused(adapter, base)
    architecture, spec, dtype = base.architecture, adapter.spec, dtype or _FLOAT32
    contents = {name: (entry.shape, dtype) for name, entry in base.table.items()}
    update, rounding = Update(adapter, base, offset=True), Rounding()
    _write_model(
        folder,
        contents,
        _shards(contents),
        lambda name: merged_blocks(base.read(name), update.pair(name), dtype, rounding),
        "np",
    )
    _copy_small_files(adapter, base, folder)
    _adapt_tokenizer(folder)
    write_json(folder / "config.json", config | {"dtype": dtype.name})
    options = {"r": spec.lora_rank, "lora_alpha": spec.lora_alpha, "rslora": spec.rslora, "dtype": dtype.name}
    write_lora_folder(
        folder, {n: f.astype(dtype) for n, f in adapter.factors.items()}, len(architecture.layers), options
    )
    _report_rounding(rounding, dtype, "offset")


WRITERS = {
    "peft": write_peft,
    "paddlenlp": write_paddlenlp,
    "merged": write_merged,
    "offset-base": write_offset_base,
}


def _size(shape: Shape, dtype: np.dtype) -> int:
    return int(np.prod(shape)) * dtype.itemsize


def _shards(contents: Contents) -> dict[str, str]:
    """The file of each tensor."""
    numbers, count, filled = {}, 1, 0
    for name, (shape, dtype) in contents.items():
        if filled and filled + _size(shape, dtype) > _SHARD_BYTES:
            count, filled = count + 1, 0
        numbers[name], filled = count, filled + _size(shape, dtype)
    return {name: f"model{f'-{number:05}-of-{count:05}' * (count > 1)}.safetensors" for name, number in numbers.items()}


def _write_model(
    folder: Path,
    contents: Contents,
    files: dict[str, str],
    produce: Callable[[str], Iterator[np.ndarray]],
    framework: str,
    *,
    quiet: bool = False,
) -> None:
    with console.progress("Writing weights", len(contents), "tensor", hidden=quiet) as bar:

        def counted(name: str) -> Iterator[np.ndarray]:
            bar.update()
            return produce(name)

        for file in sorted(set(files.values())):
            stream_tensors(
                folder / file,
                {n: entry for n, entry in contents.items() if files[n] == file},
                counted,
                framework,
            )
    if set(files.values()) != {"model.safetensors"}:
        total = sum(_size(*entry) for entry in contents.values())
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def _copy_small_files(adapter: Adapter, base: Checkpoint, folder: Path) -> None:
    """The configs, the tokenizer and the licence."""
    for path in base.folder.iterdir():
        if path.is_file() and not path.name.startswith(".") and not path.name.endswith(_WEIGHT_SUFFIXES):
            with writing(folder / path.name):
                shutil.copyfile(path, folder / path.name)
    write_prompting(adapter, base, folder)


def _adapt_tokenizer(folder: Path) -> None:
    """PaddleNLP's `AutoTokenizer` knows neither Transformers' class names nor its sentencepiece file's."""
    path = folder / "tokenizer_config.json"
    if (folder / "tokenizer.json").exists():
        config = read_json(path) if path.exists() else {}
        config |= {"tokenizer_class": "PretrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        write_json(path, config | {"pad_token": config.get("pad_token") or config.get("eos_token")})
    elif (folder / "tokenizer.model").exists():
        with writing(folder / "sentencepiece.bpe.model"):
            shutil.copyfile(folder / "tokenizer.model", folder / "sentencepiece.bpe.model")


def _report_rounding(rounding: Rounding, dtype: np.dtype, what: str) -> None:
    if rounding.has_overflowed:
        raise InputError(f"--dtype {dtype.name} can't hold this model's largest weights. Leave --dtype out.")
    if dtype.itemsize < _FLOAT32.itemsize and rounding.update:
        console.say(f"{rounding.survived:.1%} of the {what} survived rounding to {dtype.name}.")
        if rounding.survived < LEAST_KEPT:
            console.warn(f"--dtype {dtype.name} lost much of the {what}. Leave --dtype out to keep it.")
