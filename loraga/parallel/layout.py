"""This process's place among the others. One process is the layout with every degree 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from secrets import token_hex
from typing import TypeVar

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group

from loraga.compat.distributed import on_several_hosts
from loraga.errors import InputError, LoRAGAError
from loraga.parallel.encoding import decode, encode
from loraga.parallel.placement import Placement
from loraga.storage import wait_until_visible, write_text, writing

T = TypeVar("T")
_LOOKUP_CACHE_SECONDS = 70  # By default, NFS trusts what it knows of a folder for up to 60.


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
    # `gather` then reaches only the stages and tensor shards of this replica.
    is_one_replica: bool = field(default=False, kw_only=True)

    @classmethod
    def current(cls) -> "Layout":
        if not dist.is_initialized():
            return cls()
        rank, size = dist.get_rank(), dist.get_world_size()
        hcg = getattr(fleet.fleet, "_hcg", None)
        if hcg is None:  # Data parallelism alone doesn't start fleet.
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

    def own_replica(self) -> "Layout":
        """For an exchange that the other data replicas take no part in."""
        alone = replace(self, dp_rank=0, dp_degree=1, dp_group=None, is_one_replica=True)
        return replace(alone, sharding_rank=0, sharding_degree=1, sharding_group=None)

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

    def sum_each_over_stage(self, tensors: list[paddle.Tensor], *, shards: bool, replicas: bool) -> list[paddle.Tensor]:
        """`sum_over_stage` for tensors of one dtype, in one message."""
        if not (shards and self.tp_degree > 1) and not (replicas and self.replicas > 1):
            return tensors
        joined = self.sum_over_stage(paddle.concat([x.flatten() for x in tensors]), shards=shards, replicas=replicas)
        parts = paddle.split(joined, [int(x.size) for x in tensors])
        return [part.reshape(x.shape) for part, x in zip(parts, tensors, strict=True)]

    def sum_over_world(self, values: list[float] | paddle.Tensor) -> list[float]:
        """Values that are on the device already, as a vector, cost one read and no upload."""
        if isinstance(values, list) and self.world_size == 1:
            return values
        tensor = paddle.to_tensor(values, "float64") if isinstance(values, list) else values.astype("float64").clone()
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor.tolist()

    def sum_over_replicas(self, values: list[float] | paddle.Tensor) -> list[float]:
        """Sum what the last stages have computed. Tensor shards hold equal values, and other stages give zeros."""
        return self.sum_over_world(values if self.tp_rank == 0 else paddle.zeros([len(values)], "float64"))

    def is_true_anywhere(self, condition: bool) -> bool:
        """Whether any process has this `condition`. A kernel writes the vote, so only the result is copied."""
        if self.world_size == 1:
            return condition
        return self.sum_over_world(paddle.full([1], float(condition), "float64"))[0] > 0

    def gather(self, value: T, *classes: type) -> list[T]:
        """Every process's small `value`, in rank order. `classes` are the dataclasses and named tuples inside it."""
        if self.world_size == 1:
            return [value]
        if not self.is_one_replica:
            return _gathered_values(value, classes, None)
        values = [value]
        for group in (self.tp_group, self.pp_group):
            if group is not None:
                values = [item for theirs in _gathered_values(values, classes, group) for item in theirs]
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
        report = None
        if isinstance(failure, LoRAGAError):
            report = (isinstance(failure, InputError), str(failure))
        elif failure is not None:
            report = (False, f"rank {self.process_rank} failed with {type(failure).__name__}: {failure}")
        reports = self.gather(report)
        if failure is not None:
            raise failure
        for is_mistake, message in filter(None, reports):
            raise (InputError if is_mistake else LoRAGAError)(message)

    def sees(self, path: Path) -> bool:
        """Whether a file that another process has just written is here. On several hosts, it may take a while."""
        return wait_until_visible(path, _LOOKUP_CACHE_SECONDS if on_several_hosts() else 0)

    def require_shared(self, folder: Path) -> None:
        """Check that every process sees the same `folder`."""
        marker = folder / f".shared-{self.gather(token_hex(8))[0]}.partial"
        try:
            with self.all_or_raise():
                if self.is_first:
                    with writing(folder):
                        folder.mkdir(parents=True, exist_ok=True)
                    write_text(marker, "")
            with self.all_or_raise():
                if not self.sees(marker):
                    raise InputError(
                        f"rank {self.process_rank} doesn't see what rank 0 writes to {folder}. "
                        "On several hosts, output_dir must be on shared storage."
                    )
        finally:
            if self.is_first and marker.exists():
                marker.unlink()


def _gathered_values(value: T, classes: tuple[type, ...], group: Group | None) -> list[T]:
    data = np.frombuffer(encode(value), np.uint8)
    sizes = [int(size[0]) for size in _gathered(np.array([len(data)], np.int64), group)]
    parts = _gathered(np.pad(data, (0, max(sizes) - len(data))), group)
    return [decode(part[:size].tobytes(), classes) for part, size in zip(parts, sizes, strict=True)]


def _gathered(array: np.ndarray, group: Group | None) -> list[np.ndarray]:
    parts: list[paddle.Tensor] = []
    dist.all_gather(parts, paddle.to_tensor(array), group)
    return [part.numpy() for part in parts]
