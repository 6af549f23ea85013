"""This process's place among the others. One process is the layout with every degree 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import TypeVar

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group

from loraga.errors import InputError, LoRAGAError
from loraga.parallel.placement import Placement
from loraga.storage import write_text, writing

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """Data replicas count both plain data parallelism and sharding. A group of one is None."""

    process_rank: int = 0
    world_size: int = 1
    stage: int = 0
    stages: int = 1
    tp_rank: int = 0
    tp_degree: int = 1
    dp_rank: int = 0
    dp_degree: int = 1
    sharding_rank: int = 0
    sharding_degree: int = 1
    pp_group: Group | None = None
    tp_group: Group | None = None
    dp_group: Group | None = None
    sharding_group: Group | None = None

    @classmethod
    def current(cls) -> "Layout":
        if not dist.is_initialized():
            return cls()
        rank, size = dist.get_rank(), dist.get_world_size()
        hcg = getattr(fleet.fleet, "_hcg", None)
        if hcg is None:  # data parallelism alone doesn't start fleet
            return cls(rank, size, dp_rank=rank, dp_degree=size, dp_group=dist.get_group())
        if hcg.get_sep_parallel_world_size() > 1:
            raise InputError("sep_parallel_degree and context_parallel_degree are not supported")
        groups = [
            hcg.get_pipe_parallel_group(),
            hcg.get_model_parallel_group(),
            hcg.get_data_parallel_group(),
            hcg.get_sharding_parallel_group(),
        ]
        groups = [group if group is not None and group.nranks > 1 else None for group in groups]
        places = [number for group in groups for number in ((group.rank, group.nranks) if group else (0, 1))]
        return cls(rank, size, *places, *groups)

    @property
    def replica(self) -> int:
        return self.dp_rank * self.sharding_degree + self.sharding_rank

    @property
    def replicas(self) -> int:
        return self.dp_degree * self.sharding_degree

    @property
    def is_first(self) -> bool:
        return self.process_rank == 0

    def has_first_copy(self, placement: Placement) -> bool:
        """True on exactly one of the data replicas that hold the tensor."""
        return placement.expert_local or self.replica == 0

    def sum_over_stage(self, tensor: paddle.Tensor, *, shards: bool, replicas: bool) -> paddle.Tensor:
        """Sum `tensor` over this stage's tensor shards, its data replicas, or both."""
        for group in [self.tp_group] * shards + [self.sharding_group, self.dp_group] * replicas:
            if group is not None:
                tensor = tensor.contiguous()
                dist.all_reduce(tensor, group=group)
        return tensor

    def sum_over_world(self, values: list[float]) -> list[float]:
        if self.world_size == 1:
            return values
        tensor = paddle.to_tensor(values, "float64")
        dist.all_reduce(tensor)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in rank order. For small values."""
        if self.world_size == 1:
            return [value]
        values: list[T] = []
        dist.all_gather_object(values, value)
        return values

    @contextmanager
    def all_or_raise(self) -> Iterator[None]:
        """End the block on every process at once, and raise on all if it failed on any.

        The block must not communicate.
        """
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if failure is None or isinstance(failure, LoRAGAError):
            shared = failure
        else:
            shared = LoRAGAError(f"rank {self.process_rank} failed with {type(failure).__name__}: {failure}")
        reports = [report for report in self.gather(shared) if report is not None]
        if failure is not None or reports:
            raise failure or reports[0]

    def require_shared(self, folder: Path) -> None:
        """Check that every process sees the same `folder`."""
        marker = folder / f".shared-{self.gather(token_hex(8))[0]}"
        try:
            with self.all_or_raise():
                if self.is_first:
                    with writing(folder):
                        folder.mkdir(parents=True, exist_ok=True)
                    write_text(marker, "")
            with self.all_or_raise():
                if not marker.exists():
                    raise InputError(
                        f"rank {self.process_rank} doesn't see what rank 0 writes to {folder}. "
                        "On several hosts, output_dir must be on shared storage."
                    )
        finally:
            if self.is_first and marker.exists():
                marker.unlink()
