"""The compile options that `kerf.load` and `kerf.shard` share."""

import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_int32
from typing import Any

from kerf import native
from kerf.errors import KerfError
from kerf.planning import PlanningOptions


class Planning(PlanningOptions, total=False):
    """As kerf-compile's options of the same names."""

    mesh: Mapping[str, int] | None
    target: str | None
    dtype: str | None
    quantize: str | None
    report: str | os.PathLike[str] | None


def _spell(value: Any) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{axis}={size}" for axis, size in value.items())
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)


class CompileOptions:
    def __init__(self, given: Mapping[str, Any]) -> None:
        if unknown := given.keys() - Planning.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        mesh = given.get("mesh") or None
        if mesh and not (
            isinstance(mesh, Mapping) and all(isinstance(n, int) for n in mesh.values())
        ):
            raise TypeError(f"mesh maps axes to ranks, as in {{'tp': 2}}; {mesh!r} does not")
        self._given = {**given, "mesh": mesh}
        self._ranks: int = given.get("devices") or math.prod((mesh or {}).values())
        self.target: str | None = given.get("target") and str(given["target"]).lower()
        self.dtype: str | None = given.get("dtype") and str(given["dtype"])
        # Why the target is the CPU, if the caller did not choose.
        self.reason = ""

    @property
    def flags(self) -> list[str]:
        """For kerf-compile."""
        flags = []
        for name, value in (self._given | {"target": self.target}).items():
            flag = "--" + name.replace("_", "-")
            if Planning.__annotations__[name] is bool:
                flags += [flag] * bool(value)
            elif value is not None:
                flags.append(f"{flag}={_spell(value)}")
        return flags

    def choose_target(self, gpus: Sequence[int]) -> None:
        """Without one: CUDA where there are enough GPUs, else the CPU."""
        if self.target is None and not gpus:
            count = c_int32()
            try:
                native.library().kerf_count_gpus(count)
                if count.value < self._ranks:
                    self.reason = f", since there are only {count.value} GPU(s)"
            except KerfError:
                self.reason = ", since there is no usable GPU"
        self.target = self.target or ("cpu" if self.reason else "cuda")

    def announce(self, ranks: int, device: str) -> None:
        print(f"kerf: {ranks} rank(s) on {self.target}{self.reason}: {device}", file=sys.stderr)
