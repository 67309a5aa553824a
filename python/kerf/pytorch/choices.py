"""The ops that choose the largest elements and put them back, as routers do."""

from typing import Any

from kerf.pytorch.builder import FLOATS, Builder, UnsupportedError, Value, is_static, spliced
from kerf.pytorch.reshaping import reshape, unsqueeze
from kerf.pytorch.table import INFERENCE, TRANSLATORS, Call, translates

# The time of a sort grows with the square of its length.
_LONGEST_SORT = 1024


def _as_last(b: Builder, x: Value, dim: int) -> Value:
    if x.rank == 0 or not is_static(x.shape[dim]) or x.shape[dim] == 0:
        raise UnsupportedError("along a dimension that is dynamic or empty")
    return b.swap_last(x, dim)


def _top(b: Builder, x: Value, count: int) -> Value:
    """The indices of the largest of the last dimension. Of equal ones, the earlier comes first."""
    if x.dtype in FLOATS:
        return b.top_k(x, count)
    last, size = x.rank - 1, x.shape[-1]
    if size > _LONGEST_SORT:
        raise UnsupportedError(f"of more than {_LONGEST_SORT} integers")
    # A radix sort, by three digits that f32 holds exactly. Only the highest has a sign.
    order, base = b.broadcast(b.iota(size), x.shape), 1 << 22
    for is_highest in (False, False, True):
        digit = x if is_highest else b.map("rem", "i64", x, base)
        step = b.top_k(b.convert(digit, "f32"), count if is_highest else size)
        order = b.take_along(order, last, step)
        if not is_highest:
            x = b.take_along(b.map("floor_div", "i64", x, base), last, step)
    return order


@translates("topk sort", INFERENCE)
def _best(b: Builder, c: Call) -> list[Value]:
    x = _as_last(b, c.x, c.dim)
    last, size, count = x.rank - 1, x.shape[-1], c.result_shape[c.dim]
    goes_down = c.largest or c.descending
    if not is_static(count) or count == 0:
        raise UnsupportedError("of a dynamic number of elements, or of none")
    if (count if goes_down else size) > _LONGEST_SORT:
        raise UnsupportedError(f"that sorts more than {_LONGEST_SORT} elements")
    if goes_down:
        indices = _top(b, x, count)
    else:
        # From the end, so that NaN stays the largest, and equal elements keep their order.
        order = _top(b, b.narrow(x, last, -1, size, -1), size)
        indices = b.map("sub", "i64", size - 1, b.narrow(order, last, -1, count, -1))
    return [b.swap_last(own, c.dim) for own in (b.take_along(x, last, indices), indices)]


@translates("max min", INFERENCE)
def _extreme(b: Builder, c: Call) -> Any:
    result = TRANSLATORS[c.op](b, c)
    if c.dim is None:
        return result
    place = Call(f"arg{c.op}", {"self": c.x, "dim": c.dim}, [(c.result_shape, "i64")])
    return [result[0], TRANSLATORS[place.op](b, place)]


def dim_of_indices(c: Call) -> int:
    """PyTorch lets the indices cover only a part of the other dimensions."""
    dim: int = c.dim % max(c.x.rank, 1)
    others = (own.shape for own in (c.x, c.src) if own)
    if any(spliced(shape, dim, []) != spliced(c.index.shape, dim, []) for shape in others):
        raise UnsupportedError("with indices for only a part of the tensor")
    if c.reduce is not None:
        raise UnsupportedError("with a reduction")
    return dim


@translates("scatter scatter_add", INFERENCE)
def _scatter(b: Builder, c: Call) -> Value:
    dim = dim_of_indices(c)
    x, indices = (_as_last(b, own, dim) for own in (c.x, c.index))
    last, size, count = x.rank - 1, x.shape[-1], indices.shape[-1]
    new = b.narrow(b.swap_last(c.src, dim), last, 0, count) if c.src else c.value
    if c.op == "scatter_add":
        if x.dtype not in FLOATS:
            raise UnsupportedError("of integers")
        return b.swap_last(b.map("add", x.dtype, x, b.scatter(new, indices, size)), dim)
    if c.src:
        if count > _LONGEST_SORT:
            raise UnsupportedError(f"of more than {_LONGEST_SORT} elements in a row")
        # Of two elements with one index, the later wins.
        goes_there = b.map("eq", "i1", unsqueeze(b, indices, last), unsqueeze(b, b.iota(size), 1))
        winners = b.reduce("max", b.map("select", "i64", goes_there, b.iota(count), 0), last + 1)
        new = b.take_along(new, last, reshape(b, winners, x.shape))
    hits = b.scatter(b.broadcast(b.tensor(1.0), indices.shape), indices, size)
    return b.swap_last(b.map("select", x.dtype, hits, new, x), dim)
