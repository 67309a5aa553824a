"""The compile options that `kerf.load` and `kerf.shard` share."""

import math
import sys
from collections.abc import Mapping, Sequence
from ctypes import c_int32
from dataclasses import dataclass

from kerf import native
from kerf.errors import KerfError


@dataclass
class CompileOptions:
    mesh: Mapping[str, int] | None
    target: str | None
    dtype: str | None
    min_local_size: int | None
    simple_shard: bool
    expert_parallel: bool
    stages: Sequence[int] | None = None
    sequence_parallel: bool = False
    shard_weights: bool = False
    overlap: bool = False
    # Why the target is the CPU, if the caller did not choose.
    reason: str = ""

    def __post_init__(self) -> None:
        mesh = self.mesh
        if mesh and not (
            isinstance(mesh, Mapping) and all(isinstance(n, int) for n in mesh.values())
        ):
            raise TypeError(f"mesh maps axes to ranks, as in {{'tp': 2}}; {mesh!r} does not")

    @property
    def flags(self) -> list[str]:
        """For kerf-compile."""
        axes = ",".join(f"{axis}={size}" for axis, size in self.mesh.items()) if self.mesh else None
        values = {
            "mesh": axes,
            "target": self.target,
            "dtype": self.dtype,
            "min-local-size": self.min_local_size,
            "stages": None if self.stages is None else ",".join(map(str, self.stages)),
        }
        flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
        switches = {
            "simple-shard": self.simple_shard,
            "expert-parallel": self.expert_parallel,
            "sequence-parallel": self.sequence_parallel,
            "shard-weights": self.shard_weights,
            "overlap": self.overlap,
        }
        return flags + [f"--{name}" for name, is_on in switches.items() if is_on]

    def choose_target(self, gpus: Sequence[int]) -> None:
        """Without one: CUDA where there are enough GPUs, else the CPU."""
        if self.target is None and not gpus:
            count = c_int32()
            try:
                native.library().kerf_count_gpus(count)
                if count.value < math.prod((self.mesh or {}).values()):
                    self.reason = f", since there are only {count.value} GPU(s)"
            except KerfError:
                self.reason = ", since there is no usable GPU"
        self.target = self.target or ("cpu" if self.reason else "cuda")

    def announce(self, ranks: int, device: str) -> None:
        print(f"kerf: {ranks} rank(s) on {self.target}{self.reason}: {device}", file=sys.stderr)
