"""Random checkpoints of any size, written a tensor at a time."""

import json
from pathlib import Path

import numpy as np

from loraga import seeding
from loraga.families import families, open_architecture
from loraga.storage import write_json
from loraga.tensor_file import BFLOAT16, stream_tensors

VOCAB = 512


def write_random_model(folder: Path, width: int, ffn: int, *, layers: int, shards: int = 1, **config: object) -> Path:
    """A Llama, unless `config` says otherwise, in Hugging Face's format and bfloat16."""
    folder.mkdir(parents=True)
    sizes = {"hidden_size": width, "intermediate_size": ffn, "num_hidden_layers": layers, "vocab_size": VOCAB}
    write_json(folder / "config.json", {"model_type": "llama", "num_attention_heads": width // 128, **sizes, **config})
    architecture = open_architecture(folder)
    places = families()[architecture.model_type].storages[0].places(architecture)
    shapes = {place.name: place.shape for place in places.values()}

    def draw(name: str) -> np.ndarray:
        shape = shapes[name]
        return seeding.gaussian((shape[0], shape[1]), 0, name) * shape[1] ** -0.5 if len(shape) == 2 else np.ones(shape)

    numbers = {name: 1 + index * shards // len(shapes) for index, name in enumerate(shapes)}
    files = {name: f"model-{number:05}-of-{shards:05}.safetensors" for name, number in numbers.items()}
    for file in set(files.values()):
        contents = {name: (shape, BFLOAT16) for name, shape in shapes.items() if files[name] == file}
        stream_tensors(folder / file, contents, draw, "pt")
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return folder


def write_random_rows(path: Path, count: int = 4, length: int = 48, vocab: int = VOCAB) -> Path:
    rows = seeding.generator(0, "rows").integers(vocab, size=(count, length)).tolist()
    path.write_text("".join(json.dumps({"input_ids": ids, "labels": ids}) + "\n" for ids in rows))
    return path
