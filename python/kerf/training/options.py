"""The options of `kerf.parallelize`, checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kerf.errors import KerfError
from kerf.pytorch.walk import DTYPES_BY_NAME
from kerf.training.ranks import AXES


class Options(NamedTuple):
    """An empty `mesh` is dp over all ranks. `switches` are those of --kerf-auto-shard."""

    mesh: dict[str, int]
    zero: int
    microbatches: int
    switches: dict[str, bool]
    dtype: torch.dtype | None
    activation_checkpointing: bool
    local_batch: bool


def _whole_number(name: str, value: Any, least: int, most: float = torch.inf) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        bounds = f"from {least} on" if most == torch.inf else f"from {least} to {most}"
        raise KerfError(f"{name} must be a whole number {bounds}, not {value!r}")
    return value


def read_options(mesh: Any, zero: Any, microbatches: Any, dtype: Any, **flags: Any) -> Options:
    if mesh is not None and not isinstance(mesh, Mapping):
        raise TypeError(f"mesh maps axes to ranks, as in {{'tp': 2}}; {mesh!r} does not")
    sizes = {str(axis).lower(): _whole_number(axis, size, 1) for axis, size in (mesh or {}).items()}
    if unknown := sizes.keys() - AXES:
        raise KerfError(
            f"the mesh has the axis {min(unknown)!r}, and the axes are {', '.join(AXES)}"
        )
    chosen = DTYPES_BY_NAME.get(str(dtype).lower().removeprefix("torch."))
    if dtype is not None and chosen not in (torch.float32, torch.bfloat16):
        raise KerfError(f"training computes in f32 or bf16, not in {dtype}")
    switches = {name: bool(flags.pop(name)) for name in ("sequence_parallel", "expert_parallel")}
    return Options(
        sizes, _whole_number("zero", zero, 0, 3), _whole_number("microbatches", microbatches, 1),
        switches, chosen, **{name: bool(value) for name, value in flags.items()},
    )  # fmt: skip
