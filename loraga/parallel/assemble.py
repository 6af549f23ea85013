"""Joins the processes' pieces into whole tensors on the first process, through shared storage."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from loraga.errors import LoRAGAError
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement
from loraga.storage import hidden_beside, look_again, writing
from loraga.tensor_file import TensorFiles, write_tensors


def assemble(pieces: Iterable[tuple[Placement, np.ndarray]], layout: Layout, result: Path) -> dict[str, np.ndarray]:
    """Whole tensors by name on the first process, and nothing elsewhere.

    The pieces travel through a hidden folder beside `result`, so no device needs room for them. A piece
    that several processes hold needs to come from only one.
    """
    scratch = hidden_beside(result, "parts")
    needed = [(placement, piece) for placement, piece in pieces if placement.axis is not None or layout.tp_rank == 0]
    mine = dict(member for placement, piece in needed for member in placement.unstacked(piece))
    whole: dict[str, np.ndarray] = {}
    try:
        with layout.all_or_raise():
            if mine and not layout.is_first:
                look_again(scratch)  # The first process may have removed an earlier one.
                with writing(scratch):
                    scratch.mkdir(parents=True, exist_ok=True)
                named = {placement.name: piece for placement, piece in mine.items()}
                write_tensors(scratch / f"{layout.process_rank}.safetensors", named)
        placements = layout.gather(list(mine), Placement)
        with layout.all_or_raise():
            for process_rank, held in enumerate(placements if layout.is_first else []):
                if process_rank and held:
                    layout.sees(path := scratch / f"{process_rank}.safetensors")
                    stored = TensorFiles(path).verified()
                    mine = {placement: stored[placement.name] for placement in held}
                for placement, piece in mine.items():
                    tensor = whole.setdefault(placement.name, np.empty(placement.shape, piece.dtype))
                    tensor[... if placement.axis is None else np.ix_(*map(placement.held, range(tensor.ndim)))] = piece
            if layout.is_first:  # before the others go on, and perhaps write there again
                shutil.rmtree(scratch, ignore_errors=True)
    except LoRAGAError:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    return whole
