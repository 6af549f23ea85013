"""What an export takes from a quantized base, and what it says about that base."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from loraga import console
from loraga.adapter.files import Spec
from loraga.base.checkpoint import Checkpoint
from loraga.spec.quantization import INT8, NF4, Quantization
from loraga.storage import write_text

_DEFINITIONS = {
    NF4.name: "with its linear layers quantized to NF4, in blocks of 64 and without double quantization",
    INT8.name: "with its linear layers quantized to int8, with one scale for each output and float activations",
    None: "as it is stored, in bitsandbytes' NF4",
}
_IN_TRANSFORMERS = 'In Transformers, load it with `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")`.'


def trained_values(base: Checkpoint, stored_name: str, expert: int | None, names: Sequence[str]) -> np.ndarray:
    """A stored tensor, or one expert of it, with the values that training saw. `names` are the tensors in it."""
    tensor = base.stored[stored_name]
    if not isinstance(tensor, np.ndarray):
        values = tensor.matrix(expert or 0).values()
        return values.T if tensor.is_transposed else values
    matrix = tensor if expert is None else tensor[expert]
    if quantized := [name for name in names if name in base.schemes]:
        matrix = matrix.astype(np.float32)
        for name in quantized:
            place = base.places[name]
            (matrix.T if place.transposed else matrix)[:, place.columns] = base.read(name)
    return matrix


def describe_merge(spec: Spec, base: Checkpoint) -> None:
    if spec.base_quantization and not base.quantization:
        console.warn(
            "this is the adapter on the float weights, which is not the function that was trained: its base was "
            f"quantized to {spec.base_quantization}. Evaluate it before you rely on it."
        )


def describe_expected_base(spec: Spec, base: Checkpoint, format_name: str, folder: Path) -> None:
    """An adapter loads on the float base as well, so the folder itself has to say which base is right."""
    if not (quantization := spec.base_quantization):
        return
    if format_name != "peft":
        advice = "PaddleNLP can't make that base. The offset-base export has its values."
    elif quantization.algorithm is None:
        advice = "Transformers loads it so."
    elif quantization == Quantization(algorithm=NF4.name) and not base.architecture.experts:
        advice = _IN_TRANSFORMERS
    else:  # Transformers' int8 also rounds the activations. In a mixture, it quantizes routers or skips experts.
        advice = "Transformers can't make exactly that base. The merged export has its values."
    text = (
        f"This adapter expects {spec.base_name} {_DEFINITIONS[quantization.algorithm]}. {advice} On another form of "
        "that model, the adapter loads but computes another function than the one that was trained."
    )
    write_text(folder / "README.md", text + "\n")
    console.say(text)
