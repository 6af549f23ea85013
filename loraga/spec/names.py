"""What a tensor's or module's single-model name says about it."""

import re

from loraga.tensor_file import Shape

HEAD = "lm_head.weight"


def hugging_face_name(name: str) -> str:
    return name if name == HEAD else "model." + name.split(".", 1)[1]


def is_transposed(name: str, shape: Shape) -> bool:
    """Whether Transformers stores the tensor the other way round."""
    return len(shape) == 2 and name.endswith(".weight") and not name.endswith("embed_tokens.weight")


def layer_index(name: str) -> int | None:
    index = re.search(r"\.(\d+)\.", name)
    return int(index[1]) if index else None


def expert_index(name: str) -> int | None:
    """Which routed expert it belongs to, if any."""
    index = re.search(r"\.experts\.(\d+)\.", name)
    return int(index[1]) if index else None


def is_split_by_rows(module: str) -> bool:
    """Whether tensor parallelism splits the module's inputs, for code that has no live model to ask."""
    return module.endswith(("o_proj", "down_proj", ".w2"))
