"""Reads a base model's tensors under PaddleNLP's names, whatever format stores them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from loraga.errors import InputError, abbreviate, raise_problems
from loraga.model.architecture import Architecture
from loraga.model.fusion import GATE_UP, QKV, fused_name, fused_parts
from loraga.model.names import HEAD, hugging_face_name, is_transposed
from loraga.storage import read_json
from loraga.tensor_file import BFLOAT16, TensorFiles


class Checkpoint:
    """A Hugging Face or PaddleNLP model folder whose tensors match its config."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.architecture = architecture = Architecture.from_folder(folder)
        self.files, self.stored = _open(folder)
        self.is_hugging_face = any(name.startswith("model.") for name in self.stored)
        self.fused_qkv = any(f".{QKV}." in name for name in self.stored)
        self.fused_ffn = any(f".{GATE_UP}." in name for name in self.stored)
        self.shapes = architecture.shapes(fuse_qkv=self.fused_qkv, fuse_ffn=self.fused_ffn)
        self._all_shapes = architecture.shapes() | architecture.shapes(fuse_qkv=True, fuse_ffn=True)
        self.stored_names = {name: hugging_face_name(name) if self.is_hugging_face else name for name in self.shapes}
        if architecture.tied and self.stored_names[architecture.embedding] not in self.stored:
            self.stored_names[architecture.embedding] = HEAD  # some savers keep only that name
        raise_problems(self._mismatches(), f"the weights in {folder} don't match its config.json")

    def _mismatches(self) -> list[str]:
        expected = set(self.stored_names.values())
        if missing := sorted(expected - set(self.stored)):
            return [f"missing tensors: {abbreviate(missing)}"]
        problems = []
        tied = self.architecture.tied
        unused = [name for name in self.stored if name not in expected and not name.endswith("rotary_emb.inv_freq")]
        if tied and HEAD in unused:
            unused.remove(HEAD)
            embedding, head = self.read(self.architecture.embedding), self.stored[HEAD]
            step = max(1, len(head) // 16)
            if head.shape != embedding.shape or not np.array_equal(head[::step], embedding[::step]):
                problems.append("tie_word_embeddings is true, but lm_head.weight differs from the embeddings")
        if unused:
            problems.append(f"tensors that this architecture has no use for: {abbreviate(unused)}")
        wrong = [name for name, shape in self.shapes.items() if self.read(name).shape != shape]
        if wrong:
            problems.append(f"wrong shapes: {abbreviate([self.stored_names[name] for name in wrong])}")
        return problems

    def parts(self, name: str) -> dict[str, np.ndarray]:
        """The unfused tensors inside `name`, each with its columns."""
        width = self._all_shapes.get(name, (0,))[-1]
        return fused_parts(name, width, self.architecture.heads, self.architecture.kv_heads)

    def read(self, name: str) -> np.ndarray:
        """The tensor `name`, fused or not, in its stored dtype. Where possible it is a lazy view."""
        if name == HEAD and self.architecture.tied:
            name = self.architecture.embedding
        if name in self.shapes:
            tensor = self.stored[self.stored_names[name]]
            return tensor.T if self.is_hugging_face and is_transposed(name, tensor.shape) else tensor
        if parts := self.parts(name):
            joined = np.concatenate([self.read(part) for part in parts], axis=-1)
            return joined[..., np.argsort(np.concatenate(list(parts.values())))]
        fused = fused_name(name)
        return self.read(fused)[..., self.parts(fused)[name]]


def _open(folder: Path) -> tuple[list[Path], Mapping[str, np.ndarray]]:
    if (index := folder / "model.safetensors.index.json").is_file():
        tensors = TensorFiles.from_index(index)
    elif (single := folder / "model.safetensors").is_file():
        tensors = TensorFiles(single)
    elif (index := folder / "model_state.pdparams.index.json").is_file():
        files = [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
        return files, read_pdparams(*files)
    elif (single := folder / "model_state.pdparams").is_file():
        return [single], read_pdparams(single)
    elif any(folder.glob("pytorch_model*.bin")):
        raise InputError(f"{folder} holds PyTorch pickles. Save the model as safetensors with Transformers.")
    else:
        raise InputError(f"{folder} has no weights: expected model.safetensors or model_state.pdparams")
    return list(tensors.paths), tensors


def read_pdparams(*paths: Path) -> dict[str, np.ndarray]:
    """The tensors of files that `paddle.save` wrote. They are pickles, so they load whole."""
    import paddle

    tensors = {}
    for path in paths:
        try:
            loaded = paddle.load(str(path), return_numpy=True)
        except Exception as error:  # unpickling a damaged file can raise anything
            raise InputError(f"{path} is missing, truncated or damaged. Restore it.") from error
        for name, array in loaded.items():
            if isinstance(array, np.ndarray):
                tensors[name] = array.view(BFLOAT16) if array.dtype == np.uint16 else array
    return tensors
