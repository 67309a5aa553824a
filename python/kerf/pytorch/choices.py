"""The ops that choose the largest elements, as routers do."""

from typing import Any

from kerf.pytorch.builder import FLOATS, Builder, UnsupportedError, Value, is_static
from kerf.pytorch.reshaping import as_last
from kerf.pytorch.table import INFERENCE, TRANSLATORS, Call, translates

# The time of a sort grows with the square of its length.
_LONGEST_SORT = 1024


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
    x = as_last(b, c.x, c.dim)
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
