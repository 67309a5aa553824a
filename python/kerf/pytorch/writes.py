"""The ops that write elements at indices that are tensors."""

import math
from typing import Any

from kerf.pytorch.builder import (
    FLOATS,
    Builder,
    Size,
    UnsupportedError,
    Value,
    common_shape,
    is_static,
    spliced,
)
from kerf.pytorch.reshaping import as_last, placed_at, reshape, unsqueeze
from kerf.pytorch.table import INFERENCE, Call, translates

# A write that replaces compares each of its indices with each place.
_MOST_COMPARISONS = 1 << 26
_RANGES = {"i1": (0, 1), "i32": (-(2**31), 2**31 - 1), "i64": (-(2**63), 2**63 - 1)}


def _put_by_mask(b: Builder, c: Call, dims: list[int]) -> Value:
    mask = c.indices[dims[0]]
    after = c.x.rank - dims[0] - mask.rank
    if len(dims) > 1 or any(size != 1 for size in c.values.shape[: max(c.values.rank - after, 0)]):
        raise UnsupportedError("by a mask, unless all its places get the same values")
    new = reshape(b, c.values, c.values.shape[max(c.values.rank - after, 0) :])
    new = b.map("add", c.result_dtype, c.x, new) if c.accumulate else new
    return b.map("select", c.result_dtype, placed_at(b, mask, dims[0], c.x.rank), new, c.x)


def _goes_to(b: Builder, places: Value, size: Size) -> Value:
    """From indices of [..., count] to the truths [..., size, count]."""
    count = places.shape[-1]
    if is_static(size * count) and size * count > _MOST_COMPARISONS:
        raise UnsupportedError(f"of {count} indices among {size} places, which is too many")
    return b.map("eq", "i1", unsqueeze(b, b.iota(size), 1), unsqueeze(b, places, -2))


def _winners(b: Builder, places: Value, size: Size) -> Value:
    """For each of `size` places, the last of `places` that names it, or -1."""
    numbers = b.map("select", "i64", _goes_to(b, places, size), b.iota(places.shape[-1]), -1)
    return reshape(b, b.reduce("max", numbers, places.rank), numbers.shape[:-1])


def _write_last(b: Builder, x: Value, places: Value, new: Value, adds: bool) -> Value:
    """`places` is a vector of indices of the last dimension."""
    (count,), size = places.shape, x.shape[-1]
    if adds:
        if x.dtype not in FLOATS or not is_static(size) or not is_static(count):
            raise UnsupportedError("that adds integers, or along a dynamic size")
        return b.map("add", x.dtype, x, b.scatter(new, b.broadcast(places, new.shape), size))
    winners = _winners(b, places, size)
    written = b.gather(new, x.rank - 1, [b.map("max", "i64", winners, 0)])
    return b.map("select", x.dtype, b.map("lt", "i1", winners, 0), x, written)


@translates("index_put", INFERENCE)
def _index_put(b: Builder, c: Call) -> Any:
    dims = [dim for dim, index in enumerate(c.indices) if index is not None]
    if any(c.indices[dim].dtype == "i1" for dim in dims):
        return _put_by_mask(b, c, dims)
    others = [dim for dim in range(c.x.rank) if dim not in dims]
    sizes, rest = ([c.x.shape[dim] for dim in own] for own in (dims, others))
    given = common_shape(*(c.indices[dim].shape for dim in dims))
    if 0 in given:
        return c.x
    # The gather wraps negative indices round, and checks all.
    numbered = reshape(b, b.iota(math.prod(sizes)), sizes)
    places = reshape(b, b.gather(numbered, 0, [c.indices[dim] for dim in dims]), [math.prod(given)])
    # The indices' dimensions stand where the indexed ones did, or first if those are apart.
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    shape = (*rest[:first], *given, *rest[first:])
    new = b.broadcast(
        reshape(b, c.values, c.values.shape[max(c.values.rank - len(shape), 0) :]), shape
    )
    end = first + len(given)
    new = b.transpose(new, [*range(first), *range(end, new.rank), *range(first, end)])
    x = reshape(b, b.transpose(c.x, others + dims), (*rest, math.prod(sizes)))
    x = _write_last(b, x, places, reshape(b, new, (*rest, *places.shape)), c.accumulate)
    x = reshape(b, x, (*rest, *sizes))
    return b.transpose(x, [(others + dims).index(dim) for dim in range(x.rank)])


def dim_of_indices(c: Call) -> int:
    """PyTorch lets the indices cover only a part of the other dimensions."""
    dim: int = c.dim % max(c.x.rank, 1)
    others = (own.shape for own in (c.x, c.src) if own)
    if any(spliced(shape, dim, []) != spliced(c.index.shape, dim, []) for shape in others):
        raise UnsupportedError("with indices whose other sizes are not known to equal the tensor's")
    if c.reduce is not None and c.op != "scatter_reduce":
        raise UnsupportedError("with a reduction")
    return dim


def _combine(b: Builder, c: Call, x: Value, indices: Value, new: Value, hits: Value) -> Value:
    """What a scatter with a reduction gives at the places that it hits."""
    size, keeps = x.shape[-1], c.include_self is not False
    if c.reduce in ("amax", "amin"):
        kind, terms = c.reduce[1:], unsqueeze(b, new, -2)
        lowest, highest = _RANGES.get(x.dtype, (-math.inf, math.inf))
        neutral = lowest if kind == "max" else highest
        terms = b.map("select", x.dtype, _goes_to(b, indices, size), terms, neutral)
        best = reshape(b, b.reduce(kind, terms, x.rank), x.shape)
        return b.map(kind, x.dtype, x, best) if keeps else best
    if c.reduce == "prod" or x.dtype not in FLOATS:
        raise UnsupportedError("that multiplies, or that adds integers")
    total = b.scatter(new, indices, size)
    total = b.map("add", x.dtype, x, total) if keeps else total
    is_mean = c.reduce == "mean"
    return b.map("div", x.dtype, total, b.map("add", "f32", hits, keeps)) if is_mean else total


@translates("scatter scatter_add scatter_reduce", INFERENCE)
def _scatter(b: Builder, c: Call) -> Value:
    dim = dim_of_indices(c)
    x, indices = (as_last(b, own, dim) for own in (c.x, c.index))
    last, size, count = x.rank - 1, x.shape[-1], indices.shape[-1]
    new = b.narrow(b.swap_last(c.src, dim), last, 0, count) if c.src else c.value
    # This also checks the indices.
    hits = b.scatter(b.broadcast(b.tensor(1.0), indices.shape), indices, size)
    if c.op != "scatter":
        new = _combine(b, c, x, indices, new, hits)
    elif c.src:
        new = b.take_along(new, last, b.map("max", "i64", _winners(b, indices, size), 0))
    is_total = c.op == "scatter_add"
    return b.swap_last(new if is_total else b.map("select", x.dtype, hits, new, x), dim)
