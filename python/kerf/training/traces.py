"""Writes losses and gradients in the format of docs/traces.md."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from kerf.errors import KerfError
from kerf.training.ranks import Ranks
from kerf.training.shares import Share

_VERSION, _SKETCH = 1, 16
# A gradient that is 0 but for rounding, as a key's bias has, counts as this share of the whole.
_LEAST_SHARE = 0.01


def _scramble(bits: Any) -> Any:
    bits = (bits ^ bits >> numpy.uint64(30)) * numpy.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> numpy.uint64(27)) * numpy.uint64(0x94D049BB133111EB)
    return bits ^ bits >> numpy.uint64(31)


def _sketch(values: Tensor, start: Sequence[int], shape: Sequence[int]) -> list[float]:
    """As Summary.cpp makes it."""
    sketch, flat = numpy.zeros(_SKETCH), values.flatten().numpy()
    for first in range(0, len(flat), 1 << 20):
        own = flat[first : first + (1 << 20)]
        within = numpy.unravel_index(numpy.arange(first, first + len(own)), values.shape or (1,))
        places = numpy.ravel_multi_index(
            [at + begin for at, begin in zip(within, start or (0,), strict=True)], shape or (1,)
        )
        bits = _scramble(
            (places.astype(numpy.uint64) + numpy.uint64(1)) * numpy.uint64(0x9E3779B97F4A7C15)
        )
        signed = numpy.where(bits >> numpy.uint64(63), -own, own)
        sketch += numpy.bincount((bits % numpy.uint64(_SKETCH)).astype(int), signed, _SKETCH)
    return sketch.tolist()


def _summary(block: Tensor, start: Sequence[int], shape: Sequence[int]) -> dict[str, Any]:
    values = block.detach().to("cpu", torch.float32)
    finite = values[values.isfinite()]
    ranges = [[[begin, begin + size]] for begin, size in zip(start, values.shape, strict=True)]
    measures: dict[str, Callable[[], torch.Tensor]] = {
        "mean": finite.mean,
        "std": lambda: finite.std(correction=0),
        "min": finite.min,
        "max": finite.max,
    }
    return {
        "global_shape": shape,
        "local_shape": values.shape,
        "ranges": ranges,
        "nan": int(values.isnan().sum()),
        "inf": int(values.isinf().sum()),
        **{
            name: own if len(finite) and math.isfinite(own := float(measure())) else None
            for name, measure in measures.items()
        },
        "pieces": [{"ranges": ranges, "sketch": _sketch(values.nan_to_num(0, 0, 0), start, shape)}],
    }


class GradientTrace:
    """`dtype` is the IR's name of the type that the passes compute in."""

    def __init__(self, folder: Path, ranks: Ranks, dtype: str, *, has_values: bool) -> None:
        self._folder, self._ranks, self._dtype, self._has_values = folder, ranks, dtype, has_values
        self._step = self._records = 0

        def check() -> None:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise KerfError(f"{folder} exists and is not empty; name a new folder")

        def create() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            header = {
                "format": "kerf-trace",
                "version": _VERSION,
                "target": ranks.device.type,
                "dtype": dtype,
                "mesh": ranks.sizes,
                "ranks": [*range(ranks.count)],
                "ops": [],
                "fault": None,
            }
            if ranks.rank == 0:
                self._append("trace.json", [header])

        ranks.together("trace", check)
        ranks.together("trace", create)

    def _append(self, name: str, lines: Sequence[Any]) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def _record(
        self, op: str, order: int, role: str, start: Any, block: Tensor, shape: Any
    ) -> dict[str, Any]:
        kind, is_weight = "gradient" if order else "loss", role == "weight"
        record = {
            "step": self._step,
            "rank": self._ranks.rank,
            "op": op,
            "kind": kind,
            "order": order,
            "role": role,
            "index": 0,
            "name": op if is_weight or not order else f"{op}.grad",
            "dtype": "f32" if is_weight else self._dtype,
        }
        if self._has_values and not is_weight:
            with (self._folder / f"rank-{self._ranks.rank}.f32").open("ab") as file:
                record["values_offset"] = file.tell()
                file.write(block.detach().to("cpu", torch.float32).numpy().tobytes())
        return record | _summary(block, start, shape)

    def add_step(self, shares: Mapping[str, Share], loss: Tensor, norm: float, batch: int) -> None:
        """`batch` is a number that tells batches apart."""
        rank, least = self._ranks.rank, _LEAST_SHARE * norm if math.isfinite(norm) else 0
        records = []
        # From the loss backwards, so that the first to differ is the nearest to the cause.
        for order, (name, share) in enumerate(reversed([*shares.items()]), 1):
            x = share.parameter
            for start, block in share.views(x.grad) if x.grad is not None else ():
                records.append(
                    self._record(name, order, "output", start, block, share.shape)
                    | {"least_norm": least}
                )
            for start, block in share.views(x) if self._step == 0 and x.grad is not None else ():
                records.append(self._record(name, order, "weight", start, block, share.shape))
        if rank == 0:
            records.append(self._record("loss", 0, "output", (), loss, ()))
            self._append(
                "steps.jsonl",
                [{"step": self._step, "tokens": [batch], "positions": [], "output_rows": []}],
            )
        self._append(f"rank-{rank}.jsonl", records)
        self._records += len(records)
        self._append(f"rank-{rank}.index", [{"step": self._step, "records": self._records}])
        self._step += 1
