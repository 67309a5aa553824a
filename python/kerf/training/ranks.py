"""The processes of a training job: their mesh, their groups, and how they stay in step."""

import atexit
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kerf.errors import KerfError

# Innermost first, as in Mesh.h.
AXES = ("tp", "cp", "pp", "dp")
_Result = TypeVar("_Result")
# By the default group, the members and the purpose. Models of one process share them.
_groups: dict[tuple[Any, tuple[int, ...], str], Any] = {}


def _stop() -> None:
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _start(device: torch.device | str | None) -> torch.device:
    """Returns this rank's device. Without a choice, that is its GPU if there are any."""
    has_nccl = "nccl" in dist.get_backend() if dist.is_initialized() else torch.cuda.is_available()
    chosen = torch.device(device or ("cuda" if has_nccl else "cpu"))
    if chosen.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if chosen.index is None else chosen.index
        if index >= torch.cuda.device_count():
            raise KerfError(
                f"this rank needs GPU {index}, and the host has {torch.cuda.device_count()}; start "
                'a process for each GPU, or pass device="cpu"'
            )
        torch.cuda.set_device(chosen := torch.device("cuda", index))
    elif chosen.type != "cpu":
        raise KerfError(f"training runs on cpu or cuda, not on {chosen.type}")
    if not dist.is_initialized():
        alone: Any = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("gloo", **({} if "RANK" in os.environ else alone))
        atexit.register(_stop)
    return chosen


def first_unlike(values: Sequence[Any], among: Iterable[int] | None = None) -> int | None:
    """The first rank whose value is not that of the first of `among`."""
    first, *others = range(len(values)) if among is None else among
    return next((rank for rank in others if values[rank] != values[first]), None)


class Ranks:
    def __init__(self, device: torch.device | str | None) -> None:
        self.device = _start(device)
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.sizes = dict.fromkeys(AXES, 1)
        self._world = dist.group.WORLD
        self.create([tuple(range(self.count))], "control")

    def arrange(self, mesh: Mapping[str, int]) -> None:
        if math.prod(mesh.values()) != self.count:
            raise KerfError(
                f"the mesh {dict(mesh)} has {math.prod(mesh.values())} rank(s), and the job has "
                f"{self.count}; start it with torchrun --nproc-per-node={math.prod(mesh.values())}"
            )
        self.sizes |= mesh
        everyone = range(self.count)
        self.create([tuple(everyone)])
        self.create(self.along(axis, rank) for axis in ("tp", "cp", "dp") for rank in everyone)
        # NCCL keeps a group's messages in order, so opposite ones would wait for each other.
        for direction in ("forward", "backward"):
            self.create((self.along("pp", rank) for rank in everyone), direction)

    def stride(self, axis: str) -> int:
        return math.prod(self.sizes[inner] for inner in AXES[: AXES.index(axis)])

    def index(self, axis: str, rank: int | None = None) -> int:
        return (self.rank if rank is None else rank) // self.stride(axis) % self.sizes[axis]

    def along(self, axis: str, rank: int | None = None) -> tuple[int, ...]:
        """The ranks that differ from this one only along `axis`."""
        stride = self.stride(axis)
        first = (self.rank if rank is None else rank) - self.index(axis, rank) * stride
        return tuple(range(first, first + stride * self.sizes[axis], stride))

    def create(self, groups: Iterable[tuple[int, ...]], purpose: str = "") -> None:
        """All ranks call it with the same groups."""
        backend = "gloo" if purpose == "control" or self.device.type == "cpu" else "nccl"
        for members in groups:
            if len(members) > 1 and (key := self._key(members, purpose)) not in _groups:
                _groups[key] = dist.new_group(list(members), backend=backend)

    def _key(self, members: Iterable[int], purpose: str) -> tuple[Any, tuple[int, ...], str]:
        return (id(self._world), self.device.type), tuple(members), purpose

    def group(self, members: Iterable[int] | None = None, purpose: str = "") -> Any:
        """By default that of all ranks."""
        if dist.group.WORLD is not self._world:
            raise KerfError("the job's process group has ended, after a failure or by a call")
        return _groups[self._key(range(self.count) if members is None else members, purpose)]

    def exchange(self, doing: str, work: Callable[[], _Result]) -> list[_Result]:
        """Each rank's result of `work`, which must not communicate. If it fails on any, all do."""
        if self.count == 1:
            return [work()]
        failure, result = None, None
        try:
            result = work()
        except Exception as error:  # It is raised below, once the others know of it.
            failure = error
        reason = failure and f"{type(failure).__name__}: {failure}"
        answers: list[Any] = [None] * self.count
        dist.all_gather_object(answers, (doing, reason, result), self.group(purpose="control"))
        if failure:
            raise failure
        calls, reasons, results = zip(*answers, strict=True)
        if (odd := first_unlike(calls)) is not None:
            raise KerfError(
                f"rank 0 is in {calls[0]}, and rank {odd} is in {calls[odd]}; all ranks must make "
                "the same calls, in the same order"
            )
        for rank, cause in enumerate(reasons):
            if cause:
                raise KerfError(f"rank {rank} failed in {doing}: {cause}")
        return list(results)

    def together(self, doing: str, work: Callable[[], _Result]) -> _Result:
        """As `exchange`, for a result that stays on its rank."""
        kept: list[_Result] = []
        self.exchange(doing, lambda: kept.append(work()))
        return kept[0]

    @contextmanager
    def ending_job_on_failure(self) -> Iterator[None]:
        """For work that communicates. Even if the caller goes on, no other rank is left waiting."""
        try:
            yield
        except BaseException:
            if self.count > 1 and dist.group.WORLD is self._world:
                _groups.clear()
                dist.distributed_c10d._abort_process_group()
            raise
