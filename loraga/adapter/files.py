"""The `init/` and `adapter/` folders. docs/formats.md specifies them."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from loraga.config.method import lora_scaling
from loraga.errors import InputError
from loraga.spec.names import other_forms
from loraga.spec.quantization import Quantization
from loraga.storage import read_json, staged_folder, write_json, write_text
from loraga.tensor_file import Shape, TensorFiles, write_tensors

FORMAT_VERSION = 1
INIT_TENSORS, WHITENING, MANIFEST = "init.safetensors", "whitening.safetensors", "manifest.json"
WHITENING_PARTS = ("scale", "directions")  # A factor's whitening is stored as FACTOR.scale and so on.
BASE_CONFIG = "base_config"  # Under this key, a manifest or record holds the config.json that the run had.
RECORD, LORA_CONFIG = "loraga.json", "lora_config.json"
LORA_WEIGHTS = "lora_model_state.pdparams"  # Stock PaddleNLP saves whole factors here, unless they are unified.
ADAPTER_TENSORS, ADAPTER_INDEX = "peft_model-00001-of-00001.safetensors", "peft_model.safetensors.index.json"

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Spec:
    """What a set of factors means: the base that they belong to and how they are scaled."""

    base_name: str | None
    base_fingerprint: str | None
    method: str
    lora_rank: int
    lora_alpha: float
    rslora: bool
    base_revision: str | None = None  # If the run named a Hub revision, this is its commit.
    # The fingerprint and the digest are taken before this quantization, from the weights as they are stored.
    base_quantization: Quantization = field(default_factory=Quantization)
    # An older record of the same factors has no digest, so `==` leaves it out. `has_same_base` compares it.
    base_digest: str | None = field(default=None, compare=False)

    @property
    def scaling(self) -> float:
        return lora_scaling(self.lora_alpha, self.lora_rank, self.rslora)

    def has_same_base(self, other: "Spec") -> bool:
        """The digests of all the weights decide. If either is unknown, the fingerprints of a sample do."""
        if self.base_digest and other.base_digest:
            return self.base_digest == other.base_digest
        return self.base_fingerprint == other.base_fingerprint

    def record(self) -> dict[str, Any]:
        optional = {"digest": self.base_digest, "revision": self.base_revision, "quantization": self.base_quantization}
        given = {key: str(value) for key, value in optional.items() if value}
        return {
            "format_version": FORMAT_VERSION,
            "base": {"name": self.base_name, "fingerprint": self.base_fingerprint} | given,
            "settings": {
                "lora_init": self.method,
                "lora_rank": self.lora_rank,
                "lora_alpha": self.lora_alpha,
                "rslora": self.rslora,
            },
        }

    @classmethod
    def read(cls, path: Path) -> tuple["Spec", dict[str, Any]]:
        """The spec in a manifest or record, and the whole of that file."""
        record = read_json(path)
        if record.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{path} has format_version {record.get('format_version')}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade loraga."
            )
        try:
            base, settings = record["base"], record["settings"]
            spec = cls(
                base_name=base["name"],
                base_fingerprint=base["fingerprint"],
                method=settings["lora_init"],
                lora_rank=settings["lora_rank"],
                lora_alpha=settings["lora_alpha"],
                rslora=settings["rslora"],
                base_revision=base.get("revision"),
                base_quantization=Quantization.parse(base.get("quantization", "none")),
                base_digest=base.get("digest"),
            )
            return spec, record
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: it lacks {error}. Restore or remove it.") from error


def module_shapes(factors: Tensors) -> dict[str, Shape]:
    """[in, out] of each module that has factors."""
    names = [name.removesuffix(".lora_A") for name in factors if name.endswith(".lora_A")]
    return {name: (len(factors[f"{name}.lora_A"]), factors[f"{name}.lora_B"].shape[1]) for name in names}


def factors_digest(factors: Tensors) -> str:
    return hashlib.sha256(b"".join(factors[name].tobytes() for name in sorted(factors))).hexdigest()[:16]


def check_factors(factors: Tensors, lora_rank: int, source: Path) -> None:
    for name in factors:
        module, _, which = name.rpartition(".")
        if which not in ("lora_A", "lora_B"):
            raise InputError(
                f"{source} holds {name}, and only lora_A and lora_B are supported. Load it with LoRAModel."
            )
        if not all(f"{module}.{other}" in factors for other in ("lora_A", "lora_B")):
            raise InputError(f"{source} is damaged: {module} has only one factor")
        shape = factors[name].shape
        if len(shape) != 2 or shape[which == "lora_A"] != lora_rank:
            raise InputError(f"{source} is damaged: {name} is {shape}, which doesn't have rank {lora_rank}")


def check_whitening(stored: TensorFiles, modules: Mapping[str, Shape], source: Path) -> None:
    for module, shape in modules.items():
        for which, size in zip(("lora_A", "lora_B"), shape, strict=True):
            for name in (f"{module}.{which}.{part}" for part in WHITENING_PARTS):
                if name not in stored or stored.shape(name)[:-1] != (size,):
                    raise InputError(f"{source} is damaged: it lacks {name} with {size} rows. Restore or remove it.")


@dataclass(frozen=True, eq=False)
class Init:
    """The factors that an adapter starts from.

    `factors` maps names such as `llama.layers.0.self_attn.q_proj.lora_A` to whole float32 arrays.
    `manifest` is the content of manifest.json, and `path` the folder, for an init that is stored.
    `whitening` is what the init measured for the whitened optimizer, if it did.
    """

    spec: Spec
    factors: Tensors = field(repr=False)
    manifest: dict[str, Any] = field(default_factory=dict, repr=False)
    path: Path | None = None
    whitening: Tensors | None = field(default=None, repr=False)

    @classmethod
    def load(cls, path: str | Path) -> "Init":
        """Open an `init/` folder, or the one inside an output folder."""
        folder = Path(path).expanduser()
        if not (folder / MANIFEST).exists() and (folder / "init").is_dir():
            folder /= "init"
        spec, manifest = Spec.read(folder / MANIFEST)
        factors = TensorFiles(folder / INIT_TENSORS).verified()
        check_factors(factors, spec.lora_rank, folder / INIT_TENSORS)
        whitening = None
        if spec.method == "whitened" or (folder / WHITENING).exists():
            whitening = TensorFiles(folder / WHITENING).verified()
            check_whitening(whitening, module_shapes(factors), folder / WHITENING)
        return cls(spec, factors, manifest, folder, whitening)


def write_init(folder: Path, tensors: Tensors, manifest: dict[str, Any], pages: Mapping[str, str]) -> None:
    """`tensors` are the factors and any whitening. `pages` are further text files for the folder, by name."""
    factors = {name: tensors[name] for name in sorted(tensors) if name.endswith(("lora_A", "lora_B"))}
    with staged_folder(folder) as staging:
        write_tensors(staging / INIT_TENSORS, factors)
        if whitening := {name: tensors[name] for name in sorted(tensors) if name not in factors}:
            write_tensors(staging / WHITENING, whitening)
        write_json(staging / MANIFEST, manifest)
        for name, text in pages.items():
            write_text(staging / name, text)


@dataclass(frozen=True, eq=False)
class Adapter:
    """Rank-r factors that add `s·(A·B − A₀·B₀)` to the original base. `start` is LoRA-GA's A₀ and B₀."""

    spec: Spec
    factors: Tensors
    start: Tensors | None
    record: dict[str, Any] = field(default_factory=dict)
    trained: Tensors = field(default_factory=dict)  # A script may train whole tensors too, such as a task's head.

    @classmethod
    def load(cls, folder: Path) -> "Adapter":
        """Open an `adapter/` or `checkpoint-N/` that this package wrote."""
        spec, record = Spec.read(folder / RECORD)
        stored = TensorFiles.from_index(folder / ADAPTER_INDEX).verified()
        return cls.from_plain(spec, stored, folder, record)

    @classmethod
    def from_plain(cls, spec: Spec, plain: Tensors, source: Path, record: dict[str, Any]) -> "Adapter":
        """The inverse of `plain`."""
        doubled = spec.method == "lora_ga"
        check_factors(plain, spec.lora_rank * (1 + doubled), source)
        if not doubled:
            return cls(spec, {name: np.array(plain[name], np.float32) for name in plain}, None, record)
        factors, start = {}, {}
        is_difference = record.get("form") == "difference"
        for name in plain:
            is_a = name.endswith("lora_A")
            first, second = np.split(np.array(plain[name], np.float32), 2, axis=int(is_a))
            if is_a:
                factors[name], start[name] = first + second if is_difference else first, second
            else:
                factors[name], start[name] = first, first - second if is_difference else -second
        return cls(spec, factors, start, {key: record[key] for key in record if key != "form"})

    def as_init(self, manifest: dict[str, Any]) -> Init:
        """The init that this adapter started from. Only LoRA-GA needs A₀ and B₀, so other methods give A and B."""
        return Init(self.spec, self.start or self.factors, manifest)

    def plain(self, *, as_difference: bool = False) -> tuple[dict[str, np.ndarray], int, float]:
        """The factors, rank and alpha of the ordinary LoRA adapter that has the same effect.

        For LoRA-GA they are [A, A₀] and [B; −B₀] at rank 2r, with alpha raised to keep `s`. That holds every bit of
        the trained factors, but its two terms are large and cancel. The difference form, [A − A₀, A₀] and [B; B − B₀],
        has terms as small as the update, so a server may round each factor to 16 bits.
        """
        spec = self.spec
        if self.start is None:
            return dict(self.factors), spec.lora_rank, spec.lora_alpha
        joined = {}
        for name, factor in self.factors.items():
            start = self.start[name]
            if name.endswith("lora_A"):
                joined[name] = np.hstack([factor - start if as_difference else factor, start])
            else:
                joined[name] = np.vstack([factor, factor - start if as_difference else -start])
        return joined, 2 * spec.lora_rank, spec.lora_alpha * (math.sqrt(2) if spec.rslora else 2)

    def write(
        self, folder: Path, layers: int, dtype: str, store_as: npt.DTypeLike = np.float32, as_difference: bool = False
    ) -> None:
        """Write the plain form into the existing `folder`, for a model of `layers` layers in `dtype`."""
        factors, lora_rank, lora_alpha = self.plain(as_difference=as_difference)
        factors = {name: factor.astype(store_as, copy=False) for name, factor in factors.items()}
        options: dict[str, Any] = {"r": lora_rank, "lora_alpha": lora_alpha, "rslora": self.spec.rslora, "dtype": dtype}
        options["base_model_name_or_path"] = self.spec.base_name
        if self.trained:
            options["trainable_modules"] = [rf"(.*\.)?{re.escape(name)}" for name in self.trained]
        write_lora_folder(folder, factors | dict(self.trained), layers, options)
        record = self.record | self.spec.record()
        if as_difference and self.start is not None:
            record["form"] = "difference"
        write_json(folder / RECORD, record)


def write_lora_folder(folder: Path, factors: Tensors, layers: int, options: dict[str, Any]) -> None:
    """The files that PaddleNLP's `LoRAModel.from_pretrained` reads."""
    write_tensors(folder / ADAPTER_TENSORS, dict(sorted(factors.items())))
    index = {
        "metadata": {"total_size": sum(factor.nbytes for factor in factors.values())},
        "weight_map": dict.fromkeys(sorted(factors), ADAPTER_TENSORS),
    }
    write_json(folder / ADAPTER_INDEX, index)
    # The patterns also name each module's other form, fused or unfused. On a model with that form, PaddleNLP
    # then reports missing factors, where it would otherwise load the rest of the adapter without a word.
    modules = {form for name in module_shapes(factors) for form in (name, *other_forms(name))}
    patterns = _patterns(sorted(modules), layers)
    config = {"target_modules": patterns, "lora_dropout": 0.0, "loraga": False, "tensor_parallel_degree": -1}
    write_json(folder / LORA_CONFIG, config | options)


def is_wide_save(folder: Path) -> bool:
    """Whether stock PaddleNLP saved LoRA-GA's factors there together with their start."""
    path = folder / LORA_CONFIG
    return path.is_file() and read_json(path).get("settings", {}).get("lora_init") == "lora_ga"


def _patterns(modules: list[str], layers: int) -> list[str]:
    """Patterns for exactly `modules`. A Pipe model calls layer i just "i + 1", so they match that too."""
    patterns = []
    indices: dict[tuple[str, str], list[int]] = {}
    for name in modules:
        if parts := re.fullmatch(r"(\w+\.layers)\.(\d+)\.(.+)", name):
            indices.setdefault((parts[1], parts[3]), []).append(int(parts[2]))
        else:
            patterns.append(re.escape(name))
    for (prefix, module), chosen in indices.items():
        places = "|".join(rf"{re.escape(prefix)}\.{index}|{index + 1}" for index in sorted(chosen))
        patterns.append(rf"{'.*' if len(chosen) == layers else f'({places})'}\.{re.escape(module)}")
    return patterns
