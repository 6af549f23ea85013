"""One writer for each export format. Each fills an empty folder."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from loraga import console
from loraga.adapter.files import Adapter, Tensors, module_shapes, write_lora_folder
from loraga.export.sources import tokenizer_folder
from loraga.export.update import Rounding, Update, merged_blocks, unfused
from loraga.model.architecture import Architecture
from loraga.model.checkpoint import Checkpoint
from loraga.model.fusion import GATE_UP, QKV
from loraga.model.names import hugging_face_name, is_transposed
from loraga.storage import read_json, write_json, writing
from loraga.tensor_file import Shape, TensorFiles, stream_tensors, write_tensors

_FLOAT32 = np.dtype("float32")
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
_TOKENIZER_FILES = ("*token*", "*.model", "vocab.*", "merges.txt", "chat_template.*")
_LITTLE_SURVIVED = 0.9

Contents = dict[str, tuple[Shape, np.dtype]]


def write_peft(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> None:
    factors, lora_rank, lora_alpha = unfused(adapter, base).plain()
    rslora = adapter.spec.rslora
    if base.architecture.experts:
        # For Transformers 5, PEFT stacks the experts' factors and joins gate and up. It needs all three of every
        # expert for that, and doubles both rank and alpha, which keeps the scale only without rsLoRA.
        factors = _zeros_for_the_rest(factors, base.architecture, lora_rank)
        lora_alpha, rslora = adapter.spec.scaling * lora_rank, False
    tensors = {
        f"base_model.model.{hugging_face_name(n)}.weight": f.T.astype(dtype or _FLOAT32) for n, f in factors.items()
    }
    write_tensors(folder / "adapter_model.safetensors", tensors, "pt")
    modules = [hugging_face_name(name) for name in module_shapes(factors)]
    kinds = {name.rsplit(".", 1)[1] for name in modules}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.spec.base_name,
        "r": lora_rank,
        "lora_alpha": int(lora_alpha) if float(lora_alpha).is_integer() else lora_alpha,
        "use_rslora": rslora,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(kinds if len(modules) == len(_modules_of(kinds, base.architecture)) else modules),
    }
    write_json(folder / "adapter_config.json", config)


def _modules_of(kinds: set[str], architecture: Architecture) -> dict[str, Shape]:
    modules = architecture.linear_modules(fuse_qkv=False, fuse_ffn=False)
    return {name: shape for name, shape in modules.items() if name.rsplit(".", 1)[1] in kinds}


def _zeros_for_the_rest(factors: Tensors, architecture: Architecture, lora_rank: int) -> dict[str, np.ndarray]:
    """`factors`, with zeros for the other modules of the same kinds. Those of the MLP count as one kind."""
    kinds, joined = {name.split(".")[-2] for name in factors}, set(architecture.family.mlp)
    zeros = {}
    for name, (rows, columns) in _modules_of(kinds | joined if kinds & joined else kinds, architecture).items():
        zeros[f"{name}.lora_A"], zeros[f"{name}.lora_B"] = np.zeros((rows, lora_rank)), np.zeros((lora_rank, columns))
    return zeros | dict(factors)


def write_paddlenlp(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> None:
    """Fused factors stay so only where the base's config.json makes PaddleNLP build fused layers."""
    config = base.architecture.config if base.architecture.family.keeps_fusion else {}
    keys = {QKV: "fuse_attention_qkv", GATE_UP: "fuse_attention_ffn"}
    adapter = unfused(adapter, base, tuple(kind for kind, key in keys.items() if not config.get(key)))
    record = {key: value for key, value in adapter.record.items() if key == "prompting"}
    dtype = dtype or _FLOAT32
    replace(adapter, record=record).write(folder, base.architecture.layers, dtype.name, store_as=dtype)


def write_merged(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> None:
    """The base's own names, shards and dtypes. Only a base in pickles changes, to safetensors."""
    update, rounding, stored = Update(adapter, base), Rounding(), base.stored
    names = {stored_name: name for name, stored_name in base.stored_names.items()}
    contents = {name: (stored[name].shape, dtype or stored[name].dtype) for name in stored}

    def produce(stored_name: str) -> Iterator[np.ndarray]:
        pair = update.pair(names[stored_name]) if stored_name in names else None
        if pair and base.is_hugging_face and is_transposed(names[stored_name], stored[stored_name].shape):
            pair = (pair[1].T, pair[0].T)
        return merged_blocks(stored[stored_name], pair, contents[stored_name][1], rounding)

    files = {name: stored.path(name).name for name in stored} if isinstance(stored, TensorFiles) else _shards(contents)
    _write_model(folder, contents, files, produce, "pt" if base.is_hugging_face else "np")
    _copy_small_files(adapter, base, folder)
    if dtype:
        config = base.architecture.config
        keys = [key for key in ("torch_dtype", "dtype") if key in config] or ["dtype"]
        write_json(folder / "config.json", config | dict.fromkeys(keys, dtype.name))
    _report(rounding, contents, "update")


def write_offset_base(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> None:
    """`W − s·A₀·B₀` and the rank-r factors in one folder, unfused, as PaddleNLP loads a model by default."""
    if any(f".{kind}." in name for kind in (QKV, GATE_UP) for name in adapter.factors):
        console.warn("the fused layers are split, so each part will train its own copy of A from here on")
    adapter = unfused(adapter, base)
    architecture, spec, dtype = base.architecture, adapter.spec, dtype or _FLOAT32
    contents = {name: (shape, dtype) for name, shape in architecture.shapes().items()}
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
    write_json(folder / "config.json", architecture.paddlenlp_config() | {"dtype": dtype.name})
    options = {"r": spec.lora_rank, "lora_alpha": spec.lora_alpha, "rslora": spec.rslora, "dtype": dtype.name}
    write_lora_folder(folder, {n: f.astype(dtype) for n, f in adapter.factors.items()}, architecture.layers, options)
    _report(rounding, contents, "offset")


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
) -> None:
    with console.progress("Writing weights", len(contents), "tensor") as bar:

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
    tokenizer = [path for pattern in _TOKENIZER_FILES for path in tokenizer_folder(adapter, base).glob(pattern)]
    for path in {path.name: path for path in (*base.folder.iterdir(), *tokenizer)}.values():
        if path.is_file() and not path.name.startswith(".") and not path.name.endswith(_WEIGHT_SUFFIXES):
            with writing(folder / path.name):
                shutil.copyfile(path, folder / path.name)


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


def _report(rounding: Rounding, contents: Contents, what: str) -> None:
    dtype = max(contents.values(), key=lambda entry: _size(*entry))[1]
    if dtype.itemsize < 4 and rounding.update:
        console.say(f"{rounding.survived:.1%} of the {what} survived rounding to {dtype.name}.")
        if rounding.survived < _LITTLE_SURVIVED:
            console.warn(
                f"rounding to {dtype.name} lost much of the {what}. Use --dtype float32, or an adapter format."
            )
