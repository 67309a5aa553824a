"""The ops that read a window of their input for each result: pooling, unfolding and padding."""

import math
from typing import Any

from torch.utils._sympy.functions import FloorDiv

from kerf.pytorch.builder import (
    Builder,
    Size,
    UnsupportedError,
    Value,
    is_static,
    simplified,
    spliced,
)
from kerf.pytorch.reshaping import placed_at, reshape, unsqueeze
from kerf.pytorch.table import INFERENCE, TRANSLATORS, Call, side_of, translates


def places_of(b: Builder, count: Size, stride: int, taps: int, dilation: int, first: int) -> Value:
    """As [count, taps]."""
    starts = b.map("add", "i64", b.map("mul", "i64", b.iota(count), stride), first)
    return b.map("add", "i64", unsqueeze(b, starts, 1), b.map("mul", "i64", b.iota(taps), dilation))


def _clamp(b: Builder, places: Value, size: Size) -> Value:
    return b.map("min", "i64", b.map("max", "i64", places, 0), size - 1)


def take_or_fill(b: Builder, x: Value, dim: int, places: Value, fill: float) -> Value:
    """`fill` stands for the places that lie outside `dim`."""
    nearest = _clamp(b, places, x.shape[dim])
    taken = b.gather(x, dim, [nearest])
    is_inside = placed_at(b, b.map("eq", "i1", nearest, places), dim, taken.rank)
    return b.map("select", x.dtype, is_inside, taken, fill)


@translates("unfold unfold_copy", INFERENCE)
def _unfold(b: Builder, c: Call) -> Value:
    if c.x.rank == 0:
        raise UnsupportedError("of a scalar")
    dim = c.dimension % c.x.rank
    x = b.gather(c.x, dim, [places_of(b, c.result_shape[dim], c.step, c.size, 1, 0)])
    return b.transpose(x, [*range(dim + 1), *range(dim + 2, x.rank), dim + 1])


@translates("pad constant_pad_nd", INFERENCE)
def _pad(b: Builder, c: Call) -> Any:
    is_constant = c.mode in (None, "constant")
    if is_constant and all(is_static(width) and width >= 0 for width in c.pad):
        return TRANSLATORS[c.op](b, c)
    x = c.x
    for dim, before, after in zip(reversed(range(x.rank)), c.pad[::2], c.pad[1::2], strict=False):
        last, places = x.shape[dim] - 1, b.map("sub", "i64", b.iota(c.result_shape[dim]), before)
        if is_constant:
            x = take_or_fill(b, x, dim, places, c.value or 0)
            continue
        if c.mode == "reflect":
            from_end = b.map("sub", "i64", last, b.map("abs", "i64", places))
            places = b.map("sub", "i64", last, b.map("abs", "i64", from_end))
        elif c.mode == "circular":
            # It wraps round what negative widths have left.
            cut, more = (b.map("max", "i64", -width, 0) for width in (before, after))
            left = b.map("sub", "i64", b.map("sub", "i64", last + 1, cut), more)
            places = b.map(
                "add", "i64", b.map("rem", "i64", b.map("sub", "i64", places, cut), left), cut
            )
        else:
            places = _clamp(b, places, last + 1)
        x = b.gather(x, dim, [places])
    return x


def pool(b: Builder, kind: str, x: Value, dim: int, places: Value) -> Value:
    taken = take_or_fill(b, x, dim, places, -math.inf if kind == "max" else 0)
    return reshape(b, b.reduce(kind, taken, dim + 1), spliced(x.shape, dim, places.shape[:1]))


def _average(b: Builder, x: Value, dim: int, places: Value, counted: Value) -> Value:
    counts = b.reduce("sum", b.convert(counted, "f32"), 1)
    counts = placed_at(b, reshape(b, counts, places.shape[:1]), dim, x.rank)
    return b.map("div", x.dtype, pool(b, "sum", x, dim, places), counts)


def _sides(c: Call) -> list[tuple[int, int]]:
    """The number of each pooled side, and its dimension."""
    if c.x.dtype[0] == "i" or c.divisor_override is not None:
        raise UnsupportedError("of integers, or with a divisor of its own")
    return [*enumerate(range(c.x.rank - int(c.op[-2]), c.x.rank))]


@translates("avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d", INFERENCE)
def _fixed_pool(b: Builder, c: Call) -> Any:
    x = c.x
    for side, dim in _sides(c):
        taps, padding = side_of(c.kernel_size, side, 1), side_of(c.padding, side, 0)
        stride, dilation = side_of(c.stride, side, taps), side_of(c.dilation, side, 1)
        places = places_of(b, c.result_shape[dim], stride, taps, dilation, -padding)
        if c.op.startswith("max"):
            x = pool(b, "max", x, dim, places)
            continue
        margin = padding if c.count_include_pad else 0
        shifted = b.map("add", "i64", places, margin)
        counted = b.map("eq", "i1", shifted, _clamp(b, shifted, x.shape[dim] + 2 * margin))
        x = _average(b, x, dim, places, counted)
    return x


@translates("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", INFERENCE)
def _adaptive_pool(b: Builder, c: Call) -> Any:
    x = c.x
    for _, dim in _sides(c):
        size, count = x.shape[dim], c.result_shape[dim]
        if count == 1:
            x = b.reduce("mean", x, dim)
            continue
        if not is_static(count) or count == 0:
            raise UnsupportedError("to a size that is dynamic or 0")
        # A window goes from the floor of i * size / count to the ceiling of the next one's.
        scaled = b.map("mul", "i64", unsqueeze(b, b.iota(count), 1), size)
        starts = b.map("floor_div", "i64", scaled, count)
        ends = b.map("floor_div", "i64", b.map("add", "i64", scaled, size + count - 1), count)
        places = b.map("add", "i64", starts, b.iota(simplified(FloorDiv(size, count) + 2)))
        counted = b.map("lt", "i1", places, ends)
        x = _average(b, x, dim, b.map("select", "i64", counted, places, -1), counted)
    return x
