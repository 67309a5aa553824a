"""The ops that write elements at indices that are tensors."""

import math
from typing import Any

from kerf.pytorch.builder import (
    FLOATS,
    Builder,
    UnsupportedError,
    Value,
    common_shape,
    is_static,
)
from kerf.pytorch.reshaping import reshape, unsqueeze
from kerf.pytorch.table import INFERENCE, Call, translates

# A write that replaces compares each of its indices with each place.
_MOST_COMPARISONS = 1 << 26


def _put_by_mask(b: Builder, c: Call, dims: list[int]) -> Value:
    mask = c.indices[dims[0]]
    after = c.x.rank - dims[0] - mask.rank
    if len(dims) > 1 or any(size != 1 for size in c.values.shape[: max(c.values.rank - after, 0)]):
        raise UnsupportedError("by a mask, unless all its places get the same values")
    new = reshape(b, c.values, c.values.shape[max(c.values.rank - after, 0) :])
    new = b.map("add", c.result_dtype, c.x, new) if c.accumulate else new
    return b.map("select", c.result_dtype, reshape(b, mask, (*mask.shape, *[1] * after)), new, c.x)


def _write_last(b: Builder, x: Value, places: Value, new: Value, adds: bool) -> Value:
    """`places` is a vector of indices of the last dimension. Of two equal ones, the later wins."""
    (count,), size = places.shape, x.shape[-1]
    if adds:
        if x.dtype not in FLOATS or not is_static(size) or not is_static(count):
            raise UnsupportedError("that adds integers, or along a dynamic size")
        return b.map("add", x.dtype, x, b.scatter(new, b.broadcast(places, new.shape), size))
    if is_static(size * count) and size * count > _MOST_COMPARISONS:
        raise UnsupportedError(f"of {count} indices among {size} places, which is too many")
    goes_there = b.map("eq", "i1", unsqueeze(b, b.iota(size), 1), places)
    numbers = b.map("select", "i64", goes_there, b.iota(count), -1)
    winners = reshape(b, b.reduce("max", numbers, 1), (size,))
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
