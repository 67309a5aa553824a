"""PyTorch's one reshape as the dialect's three, of which `kerf.reshape` keeps dynamic sizes."""

import math
from collections.abc import Iterable
from functools import singledispatch
from typing import Any

from kerf.pytorch.builder import (
    Builder,
    Shape,
    Size,
    UnsupportedError,
    Value,
    is_static,
    simplified,
    spliced,
)


def _factors(size: Size) -> Shape:
    """6 * batch as (batch, 6), since the 6 may be heads."""
    if is_static(size):
        return (size,)
    factor, rest = size.as_content_primitive()
    return (rest, int(factor)) if factor.is_Integer and factor > 1 else (size,)


def _runs(shape: Shape) -> list[Size]:
    """Products of static sizes and dynamic sizes in turn, with a product at each end."""
    runs: list[Size] = [1]
    for size in shape:
        if is_static(size):
            runs[-1] *= size
        else:
            runs += [size, 1]
    return runs


def _keeping_dynamic(b: Builder, x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    return b.emit(f"reshape {x.name} : {x.type} -> $result", shape, x.dtype)


def _flatten(b: Builder, x: Value, dim: int, count: int) -> Value:
    shape = spliced(x.shape, dim, [math.prod(x.shape[dim : dim + count])], count)
    return x if count == 1 else b.call("flatten", [x], shape, x.dtype, f"dim {dim}")


def _unflatten(b: Builder, x: Value, dim: int, sizes: Shape) -> Value:
    if len(sizes) == 1:
        return x
    stated = b.sizes([size for size in sizes if not is_static(size)][1:])
    return b.call("unflatten", [x, *stated], spliced(x.shape, dim, sizes), x.dtype, f"dim {dim}")


def _take_common_end(old: list[Size], new: list[Size]) -> list[Size]:
    """Removes what two lists of runs end with alike, short of their last dynamic sizes."""
    common: list[Size] = []
    while min(len(old), len(new)) > 3 and old[-2:] == new[-2:]:
        common[:0] = old[-2:]
        del old[-2:], new[-2:]
    shared = math.gcd(old[-1], new[-1]) or 1
    old[-1] //= shared
    new[-1] //= shared
    return [shared, *common]


def _regroup(b: Builder, x: Value, shape: Shape) -> Value:
    """Flattens as few dimensions as it can, so that the others can still be split over ranks."""
    old, new = _runs(x.shape), _runs(shape)
    if len(old) == 1 or len(new) == 1:
        raise UnsupportedError("between a static and a dynamic shape")
    after = _take_common_end(old, new)
    old.reverse()
    new.reverse()
    before = _take_common_end(old, new)
    start, source, target = (
        tuple(n for n in reversed(runs) if n != 1) for runs in (before, old, new)
    )
    x = _keeping_dynamic(b, x, (*start, *source, *(n for n in after if n != 1)))
    return _unflatten(b, _flatten(b, x, len(start), len(source)), len(start), target)


@singledispatch
def reshape(b: Builder, x: Value, sizes: Iterable[Size]) -> Value:
    shape = tuple(map(simplified, sizes))
    if shape == x.shape:
        return x
    for dim in reversed(range(x.rank)):
        x = _unflatten(b, x, dim, _factors(x.shape[dim]))
    fine = tuple(factor for size in shape for factor in _factors(size))
    if _runs(x.shape) != _runs(fine):
        x = _regroup(b, x, fine)
    x = _keeping_dynamic(b, x, fine)
    for dim, size in enumerate(shape):
        x = _flatten(b, x, dim, len(_factors(size)))
    return Value(x.name, shape, x.dtype)


def unsqueeze(b: Builder, x: Value, dim: int) -> Value:
    return reshape(b, x, spliced(x.shape, dim % (x.rank + 1), [1], 0))


def repeat(b: Builder, x: Value, dim: int, count: Size, *, interleaved: bool) -> Value:
    if count == 1:
        return x
    wider = unsqueeze(b, x, dim + interleaved)
    copies = b.broadcast(wider, spliced(wider.shape, dim + interleaved, [count]))
    return reshape(b, copies, spliced(x.shape, dim, [x.shape[dim] * count]))


def placed_at(b: Builder, x: Value, dim: int, rank: int) -> Value:
    """`x`, such that it broadcasts to the dimensions from `dim` on of a tensor of that rank."""
    return reshape(b, x, (*x.shape, *[1] * (rank - dim % rank - x.rank)))


def padded(b: Builder, x: Value, dim: int, widths: Iterable[int], fill: Any = 0) -> Value:
    filler = b.convert(fill, x.dtype)
    left, right = ([b.broadcast(filler, spliced(x.shape, dim, [n]))] if n else [] for n in widths)
    return b.concat([*left, x, *right], dim) if left or right else x


def as_last(b: Builder, x: Value, dim: int) -> Value:
    if x.rank == 0 or not is_static(x.shape[dim]) or x.shape[dim] == 0:
        raise UnsupportedError("along a dimension that is dynamic or empty")
    return b.swap_last(x, dim)


def positions(b: Builder, shape: Shape, dim: int) -> Value:
    """Each element's index along `dim`, ready to be repeated to `shape`."""
    return placed_at(b, b.iota(shape[dim]), dim, len(shape))


def take_every(b: Builder, x: Value, dim: int, start: int, step: int) -> Value:
    """One index of each `step` neighbours. Unlike a gather, it can still be split."""
    count = x.shape[dim] // step
    groups = reshape(b, x, spliced(x.shape, dim, [count, step]))
    return reshape(b, b.narrow(groups, dim + 1, start, 1), spliced(x.shape, dim, [count]))
