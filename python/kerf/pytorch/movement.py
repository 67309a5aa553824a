"""The ops that make and move elements."""

from typing import Any

from kerf.pytorch.builder import Builder, UnsupportedError, Value, is_static
from kerf.pytorch.reshaping import (
    padded,
    placed_at,
    positions,
    repeat,
    reshape,
    take_every,
    unsqueeze,
)
from kerf.pytorch.table import Call, translates


@translates("alias clone contiguous detach detach_ lift_fresh_copy to _to_copy type_as")
def _convert(b: Builder, c: Call) -> Value:
    return b.convert(c.x, c.result_dtype)


@translates("dropout native_dropout feature_dropout")
def _dropout(b: Builder, c: Call) -> Any:
    if c.train and c.p > 0:
        raise UnsupportedError("in training mode; call the module's eval() first")
    return [c.x, None] if c.op == "native_dropout" else c.x


@translates("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def _nothing(b: Builder, c: Call) -> None:
    pass


@translates("_assert_scalar _assert_async")
def _require(b: Builder, c: Call) -> None:
    b.require(reshape(b, b.tensor(c.x), ()), c.assert_msg or "an assertion of the module failed")


@translates(
    "full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones "
    "empty empty_like new_empty scalar_tensor fill"
)
def _full(b: Builder, c: Call) -> Value:
    given = [value for value in (c.fill_value, c.value, c.s) if value is not None]
    number = given[0] if given else int("ones" in c.op)
    return b.broadcast(b.convert(number, c.result_dtype), c.result_shape)


@translates("arange")
def _arange(b: Builder, c: Call) -> Value:
    x = b.iota(c.result_shape[0])
    for function, operand, neutral in ("mul", c.step, 1), ("add", c.start, 0):
        if operand is not None and operand != neutral:
            x = b.map(function, "i64" if c.result_dtype[0] == "i" else "f32", x, operand)
    return b.convert(x, c.result_dtype)


@translates("view _unsafe_view reshape reshape_as view_as flatten unflatten squeeze unsqueeze")
def _reshape(b: Builder, c: Call) -> Value:
    if c.result_dtype != c.x.dtype:
        raise UnsupportedError("as another type")
    if c.op == "squeeze":
        dims = range(c.x.rank) if c.dim is None else [c.dim] if is_static(c.dim) else c.dim
        for size in (c.x.shape[dim] for dim in dims if c.x.rank):
            if b.depends_on_values(size):
                b.require(b.map("ne", "i1", size, 1), "squeeze was traced for a size other than 1")
    return reshape(b, c.x, c.result_shape)


@translates("permute")
def _permute(b: Builder, c: Call) -> Value:
    return b.transpose(c.x, [dim % c.x.rank for dim in c.dims])


@translates("transpose swapaxes swapdims t mT")
def _transpose(b: Builder, c: Call) -> Any:
    if c.x.rank < 2:
        return c.x
    given = [dim for dim in (c.dim0, c.dim1, c.axis0, c.axis1) if dim is not None]
    (first, second), order = given or (-2, -1), list(range(c.x.rank))
    order[first], order[second] = order[second], order[first]
    return b.transpose(c.x, order)


@translates("expand expand_as broadcast_to")
def _expand(b: Builder, c: Call) -> Value:
    return b.broadcast(c.x, c.result_shape)


@translates("copy")
def _copy(b: Builder, c: Call) -> Value:
    return b.broadcast(b.convert(c.src, c.result_dtype), c.result_shape)


@translates("repeat")
def _repeat(b: Builder, c: Call) -> Value:
    x = reshape(b, c.x, (1,) * (len(c.repeats) - c.x.rank) + c.x.shape)
    for dim, count in enumerate(c.repeats):
        x = repeat(b, x, dim, count, interleaved=False)
    return x


@translates("repeat_interleave")
def _repeat_interleave(b: Builder, c: Call) -> Value:
    if isinstance(c.repeats, Value):
        raise UnsupportedError("by a tensor")
    dim = (-1 if c.dim is None else c.dim) % c.x.rank
    return reshape(b, repeat(b, c.x, dim, c.repeats, interleaved=True), c.result_shape)


def _first_index(b: Builder, start: Any, size: Any) -> Any:
    """Where a slice begins, with a negative `start` counted from the end."""
    start = start or 0
    if is_static(start) and is_static(size):
        return slice(start, None).indices(size)[0]
    if is_static(start) and start >= 0:
        return start
    wrapped = b.map("max", "i64", b.map("add", "i64", start, size), 0)
    return b.map("select", "i64", b.map("lt", "i1", start, 0), wrapped, start)


def _settle_count(b: Builder, c: Call, size: Any, count: Any) -> None:
    """Where values of tensors decide a slice, its `count` is a new symbol or an assumption."""
    end = size if c.end is None else b.map("min", "i64", _first_index(b, c.end, size), size)
    short = b.map("min", "i64", b.map("sub", "i64", _first_index(b, c.start, size), end), 0)
    actual = b.map("neg", "i64", b.map("floor_div", "i64", short, c.step))
    if getattr(count, "is_Symbol", False) and count not in b.known:
        b.known[count] = actual
        b.measured.add(count)
    else:
        b.require(b.map("eq", "i1", actual, count), "a slice has another size than was traced")


@translates("slice narrow")
def _slice(b: Builder, c: Call) -> Value:
    dim = c.dim % c.x.rank
    size, count, step = c.x.shape[dim], c.result_shape[dim], c.step or 1
    if c.op == "slice" and b.depends_on_values(size, c.start, c.end):
        _settle_count(b, c, size, count)
    if c.result_shape == c.x.shape:
        return b.tensor(c.x)
    start = _first_index(b, c.start, size)
    if all(map(is_static, (size, start, count, step))) and step > 1 and count * step == size:
        return take_every(b, c.x, dim, start, step)
    return b.narrow(c.x, dim, start, count, step)


@translates("select")
def _select(b: Builder, c: Call) -> Value:
    dim = c.dim % c.x.rank
    if is_static(c.index) and is_static(c.x.shape[dim]):
        return reshape(b, b.narrow(c.x, dim, c.index % c.x.shape[dim], 1), c.result_shape)
    return b.gather(c.x, dim, [b.tensor(c.index)])


@translates("slice_scatter select_scatter")
def _scatter(b: Builder, c: Call) -> Value:
    dim, source = c.dim % c.x.rank, b.convert(c.src, c.result_dtype)
    source = unsqueeze(b, source, dim) if c.op == "select_scatter" else source
    size, count, step = c.x.shape[dim], source.shape[dim], c.step or 1
    if count == size:
        return source
    if count == 0:
        return b.tensor(c.x)
    offsets = b.map("sub", "i64", b.iota(size), _first_index(b, c.start or c.index, size))
    nearest = b.map("max", "i64", b.map("floor_div", "i64", offsets, step), 0)
    nearest = b.map("min", "i64", nearest, count - 1)
    is_written = b.map("eq", "i1", b.map("mul", "i64", nearest, step), offsets)
    is_written = placed_at(b, is_written, dim, c.x.rank)
    return b.map("select", c.result_dtype, is_written, b.gather(source, dim, [nearest]), c.x)


@translates("split split_with_sizes chunk")
def _split(b: Builder, c: Call) -> list[Value]:
    return b.split(c.x, c.dim % c.x.rank, [shape[c.dim] for shape in c.shapes])


@translates("unbind")
def _unbind(b: Builder, c: Call) -> list[Value]:
    parts = b.split(c.x, c.dim % c.x.rank, [1] * len(c.shapes))
    return [reshape(b, part, c.result_shape) for part in parts]


@translates("cat concat concatenate stack")
def _concat(b: Builder, c: Call) -> Value:
    rank = len(c.result_shape)
    parts = [unsqueeze(b, x, c.dim) if c.op == "stack" else x for x in c.x]
    # PyTorch lets an empty vector stand beside tensors of any shape.
    return b.concat([b.convert(x, c.result_dtype) for x in parts if x.rank == rank], c.dim % rank)


@translates("pad constant_pad_nd")
def _pad(b: Builder, c: Call) -> Any:
    if c.mode not in (None, "constant") or not all(is_static(n) and n >= 0 for n in c.pad):
        raise UnsupportedError("other than by a constant and static widths")
    x = c.x
    for at in range(0, len(c.pad), 2):
        x = padded(b, x, x.rank - 1 - at // 2, c.pad[at : at + 2], c.value or 0)
    return x


@translates("index_select")
def _index_select(b: Builder, c: Call) -> Value:
    return reshape(b, b.gather(c.x, c.dim % c.x.rank, [c.index]), c.result_shape)


@translates("index")
def _index(b: Builder, c: Call) -> Value:
    dims = [dim for dim, index in enumerate(c.indices) if index is not None]
    indices = [c.indices[dim] for dim in dims]
    if dims[-1] - dims[0] < len(dims):
        return b.gather(c.x, dims[0], indices)
    return b.gather(
        b.transpose(c.x, dims + [d for d in range(c.x.rank) if d not in dims]), 0, indices
    )


@translates("gather")
def _gather(b: Builder, c: Call) -> Value:
    """Leading dimensions that share their indices, as heads do, stay out, so they can be split."""
    shape, along = c.result_shape, c.dim % max(c.x.rank, 1)
    index = b.repeated.get(c.index.name, c.index)
    own = (1,) * (c.x.rank - index.rank) + index.shape
    first = next((d for d in range(along) if own[d] != 1 or shape[d] != c.x.shape[d]), along)
    indices = [positions(b, shape, dim) for dim in range(first, c.x.rank)]
    indices[along - first] = b.broadcast(reshape(b, index, own[first:]), shape[first:])
    return b.gather(c.x, first, indices)


@translates("flip")
def _flip(b: Builder, c: Call) -> Any:
    x = c.x
    for dim in c.dims:
        x = b.narrow(x, dim % x.rank, -1, x.shape[dim], -1)
    return x


@translates("triu tril")
def _triangle(b: Builder, c: Call) -> Value:
    rows, columns = (positions(b, c.result_shape, dim) for dim in (-2, -1))
    ordered = [c.diagonal, b.map("sub", "i64", columns, rows)][:: 1 if c.op == "triu" else -1]
    return b.map("select", c.result_dtype, b.map("le", "i1", *ordered), c.x, 0)


@translates("eye")
def _eye(b: Builder, c: Call) -> Value:
    return b.map("eq", c.result_dtype, *(positions(b, c.result_shape, dim) for dim in (0, 1)))
