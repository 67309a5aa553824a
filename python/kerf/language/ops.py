"""The ops that a language model has translators of its own for, and the ones that Kerf marks."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from kerf.language.attention import Mask
from kerf.language.rotary import Rotation
from kerf.language.tokens import Deinterleaved, TokenBuilder
from kerf.pytorch import walk  # noqa: F401 (it fills the table)
from kerf.pytorch.builder import (
    FLOATS,
    UnsupportedError,
    Value,
    f32,
    is_static,
    names,
    types,
)
from kerf.pytorch.reshaping import reshape
from kerf.pytorch.table import TRANSLATORS, Call, translates
from kerf.pytorch.writes import dim_of_indices

TABLE = dict(TRANSLATORS)
# Its decomposition is attention written out, which is found like any other.
del TABLE["scaled_dot_product_attention"]


def _best(b: TokenBuilder, x: Value, dim: int, count: int, *, largest: bool) -> list[Value]:
    """The values, and their indices."""
    x = b.swap_last(x, dim)
    scores = b.convert(x, x.dtype if x.dtype in FLOATS else "f32")
    indices = b.top_k(scores if largest else b.map("neg", scores.dtype, scores), count)
    return [b.swap_last(own, dim) for own in (b.take_along(x, x.rank - 1, indices), indices)]


@translates("topk", TABLE)
def _top_k(b: TokenBuilder, c: Call) -> list[Value]:
    return _best(b, c.x, c.dim, c.k, largest=c.largest)


@translates("max min", TABLE)
def _extreme(b: TokenBuilder, c: Call) -> Any:
    if c.dim is None:
        return TRANSLATORS[c.op](b, c)
    both = _best(b, c.x, c.dim, 1, largest=c.op == "max")
    return [reshape(b, own, c.result_shape) for own in both]


@translates("argmax argmin", TABLE)
def _place_of_extreme(b: TokenBuilder, c: Call) -> Value:
    if c.dim is None:
        raise UnsupportedError("over all dimensions")
    return reshape(b, _best(b, c.x, c.dim, 1, largest=c.op == "argmax")[1], c.result_shape)


@translates("scatter scatter_add", TABLE)
def _scatter(b: TokenBuilder, c: Call) -> Value:
    dim = dim_of_indices(c)
    indices = b.swap_last(c.index, dim)

    def spread(values: Value) -> Value:
        values = b.broadcast(b.convert(values, "f32"), c.index.shape)
        return b.swap_last(b.scatter(b.swap_last(values, dim), indices, c.x.shape[dim]), dim)

    new = spread(b.narrow(c.src, dim, 0, c.index.shape[dim])) if c.src else c.value
    if c.op == "scatter_add":
        return b.map("add", c.result_dtype, c.x, new)
    return b.map("select", c.result_dtype, spread(b.tensor(1.0)), new, c.x)


@translates("gather", TABLE)
def _gather(b: TokenBuilder, c: Call) -> Value:
    return b.take_along(c.x, dim_of_indices(c), c.index)


@translates("slice_scatter", TABLE)
def _slice_scatter(b: TokenBuilder, c: Call) -> Any:
    """As a concatenation, which can be split along its other dimensions."""
    dim = c.dim % c.x.rank
    size, count = c.x.shape[dim], c.src.shape[dim]
    if (c.step or 1) != 1 or not all(map(is_static, (size, count, c.start or 0))) or count == size:
        return TRANSLATORS[c.op](b, c)
    start = slice(c.start, None).indices(size)[0]
    before, after = (
        [b.narrow(c.x, dim, first, end - first)] if first < end else []
        for first, end in ((0, start), (start + count, size))
    )
    return b.concat([*before, b.convert(c.src, c.result_dtype), *after], dim)


@translates("index_put", TABLE)
def _index_put(b: TokenBuilder, c: Call) -> Value:
    mask, *others = c.indices
    if others or c.accumulate or c.values.rank or (mask.dtype, mask.shape) != ("i1", c.x.shape):
        raise UnsupportedError("other than of one number by a mask")
    return b.map("select", c.result_dtype, mask, c.values, c.x)


@translates("tensor_split", TABLE)
def _tensor_split(b: TokenBuilder, c: Call) -> list[Any]:
    sizes = [shape[c.dim] for shape in c.shapes]
    # Code for speculative decoding cuts off the last tokens, of which there are none here.
    if sizes == [b.length, 0]:
        return [c.x, None]
    return b.split(c.x, c.dim % c.x.rank, sizes)


def experts(
    b: TokenBuilder, op: str, x: Value, weight: Value, gates: Value, transposed: bool
) -> Value:
    count, width = weight.shape[0], weight.shape[1 + transposed]
    if isinstance(weight, Deinterleaved) and op == "dispatch" and weight.dim == 1 + transposed:
        # A matmul reads its weight as it is stored, so the results are reordered instead.
        both = experts(b, op, x, weight.stored, gates, transposed)
        last = both.rank - 1
        return b.concat([b.narrow(both, last, start, width // 2, 2) for start in (0, 1)], last)
    per_expert = (count,) * (op == "dispatch")
    operands = [b.rows(x, *x.shape[gates.rank - 1 :]), weight, b.rows(gates, count)]
    text = f"{op} {names(operands[:2])} by {operands[2].name}{' transposed' * transposed}"
    text += f" : ({types(operands)}) -> $result"
    rows = b.plain.emit(text, (b.length, *per_expert, width), x.dtype)
    return b.wrap(rows, (*gates.shape[:-1], *per_expert, width))


def _tokens_first(b: TokenBuilder, operands: list[Value]) -> list[Value]:
    """Of operands that are [1, tokens, ...]."""
    if any(x.shape[:2] != (1, b.length) for x in operands):
        raise UnsupportedError("along another dimension than the tokens")
    return [b.rows(x, *x.shape[2:]) for x in operands]


def convolve(b: TokenBuilder, x: Value, weight: Value, bias: Value | None, dilation: int) -> Value:
    (rows,), stored = _tokens_first(b, [x]), [weight, *filter(None, [bias])]
    text = f"causal_conv {names([rows, *stored])} at %positions {{dilation = {dilation} : i32}}"
    text += f" : {types([rows, b.arguments[1], *stored])}"
    return b.wrap(b.plain.emit(text, rows.shape, x.dtype), x.shape)


def attend_linearly(b: TokenBuilder, *arguments: Any) -> Value:
    *operands, is_delta = arguments
    *heads, decay, gain = rows = _tokens_first(b, operands)
    text = f"linear_attention {names(heads)} decay {decay.name} gain {gain.name} at %positions"
    text += f" {{{'delta' * is_delta}}} : {types([*rows, b.arguments[1]])}"
    return b.wrap(b.plain.emit(text, rows[0].shape, rows[0].dtype), operands[0].shape)


def scan(b: TokenBuilder, x: Value, step: Value, rates: Value, key: Value, query: Value) -> Value:
    rows = _tokens_first(b, [x, step, key, query])
    rows.insert(2, rates)
    text = f"selective_scan {names(rows)} at %positions : {types([*rows, b.arguments[1]])}"
    return b.wrap(b.plain.emit(text, rows[0].shape, x.dtype), x.shape)


def _floats(numbers: Iterable[float]) -> str:
    """Nine digits spell an f32 exactly."""
    return "[" + ", ".join(f"{number:.8e}" for number in numbers) + "]"


def _heads_of(b: TokenBuilder, x: Value) -> Value:
    """As [tokens, heads, size]."""
    if b.length not in x.shape[:-1]:
        raise UnsupportedError("of heads that share a dimension with the tokens")
    return b.rows(x, math.prod(size for size in x.shape[:-1] if size != b.length), x.shape[-1])


def rotate(b: TokenBuilder, x: Value, rotation: Rotation) -> Value:
    heads, positions, count = _heads_of(b, x), b.arguments[1], len(rotation.frequencies)
    if rotation.pairing == "regrouped":
        pairs = reshape(
            b.plain, b.plain.narrow(heads, 2, 0, 2 * count), (*heads.shape[:2], count, 2)
        )
        halves = reshape(
            b.plain, b.plain.transpose(pairs, [0, 1, 3, 2]), (*heads.shape[:2], 2 * count)
        )
        rest = heads.shape[2] - 2 * count
        heads = (
            b.plain.concat([halves, b.plain.narrow(heads, 2, 2 * count, rest)], 2)
            if rest
            else halves
        )
    text = f"rotary {heads.name} at {positions.name} frequencies {_floats(rotation.frequencies)}"
    if rotation.long_after:
        text += f" after {rotation.long_after} {_floats(rotation.long_frequencies)}"
    settings = (
        f"{'interleaved, ' * (rotation.pairing == 'neighbours')}scale = {f32(rotation.scale)} : f32"
    )
    return b.wrap(
        b.plain.emit(f"{text} {{{settings}}} : {types([heads, positions])}", heads.shape, x.dtype),
        x.shape,
    )


def select_keys(
    b: TokenBuilder, places: int, group_size: int, query: Value, key: Value, weights: Value | None
) -> Value:
    heads, size = query.shape[-2:]
    weights = weights or b.broadcast(b.convert(1.0, "f32"), (b.length, heads))
    operands = [
        b.rows(b.convert(query, key.dtype), heads, size),
        b.rows(key, size),
        b.rows(weights, heads),
    ]
    text = f"select_keys {names(operands[:2])} by {operands[2].name} at %positions"
    text += (
        f" {{group_size = {group_size} : i32}} : ({types([*operands, b.arguments[1]])}) -> $result"
    )
    return b.wrap(b.plain.emit(text, (b.length, places), "i64"), (1, b.length, places))


class Scoring(NamedTuple):
    """`sinks` have a number for each head, or for each head and token. `bias` is by distance."""

    mask: Mask
    scale: float
    cap: float = 0
    sinks: Value | None = None
    bias: Value | None = None
    selection: Value | None = None
    dropout: float = 0


def _extras_of(b: TokenBuilder, scoring: Scoring, heads: int) -> dict[str, Value]:
    mask, _, cap, sinks, bias, selection, _ = scoring
    if ((mask.slopes or bias) and cap) or (mask.is_shifted and sinks):
        raise UnsupportedError("with a bias beside a soft cap or sinks")
    if selection and bias:
        raise UnsupportedError("with a bias beside an indexer")
    extras = {}
    if mask.slopes:
        extras["alibi"] = b.table(torch.tensor(mask.slopes).expand(heads), "f32")
    if sinks:
        extras["sinks"] = (
            b.rows(sinks, heads) if b.length in sinks.shape else reshape(b, sinks, (heads,))
        )
    if bias:
        extras["relative"] = _heads_of(b, b.broadcast(bias, (1, heads, *bias.shape[2:])))
    if selection:
        extras["sparse"] = b.rows(selection, selection.shape[-1])
    return extras


def attend(b: TokenBuilder, operands: list[Value], scoring: Scoring) -> Value:
    """The query, key and value are [..., tokens, size], with their heads before the tokens."""
    shape, dtype = (*operands[0].shape[:-1], operands[2].shape[-1]), operands[2].dtype
    if (
        any(x.shape[-2] != b.length for x in operands)
        or operands[1].shape[:-1] != operands[2].shape[:-1]
    ):
        raise UnsupportedError("to other keys than one for each token")
    query, key, value = operands = [_heads_of(b, b.convert(x, dtype)) for x in operands]
    extras, mask = _extras_of(b, scoring, query.shape[1]), scoring.mask
    settings = [f"scale = {f32(scoring.scale)} : f32", *extras, *b.plain.dropout(scoring.dropout)]
    settings += [f"window = {mask.window}"] * bool(mask.window) + ["chunked"] * mask.is_chunked
    settings += [f"soft_cap = {f32(scoring.cap)} : f32"] * bool(scoring.cap)
    more = list(extras.values())
    text = (
        f"attention {names(operands)} causal %positions {'with ' * bool(more)}{names(more)}"
        f" {{{', '.join(settings)}}} : {types([query, key, b.arguments[1], *more])}"
        f" values {value.type} gives $result"
    )
    return b.wrap(b.plain.emit(text, (*query.shape[:-1], shape[-1]), dtype), shape)
