"""Writes the ops of one request as ops on a batch of single tokens, which come first.

A tensor of the model, such as [1, heads, tokens, size], is held as [tokens, heads, size]. An op
that would move anything from one token to another is refused, so the batch may be ragged, and cut
anywhere.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

import sympy
import torch

from kerf.pytorch.builder import (
    FLOATS,
    Builder,
    Shape,
    Size,
    UnsupportedError,
    Value,
    common_shape,
    is_static,
    quoted,
    simplified,
    spliced,
)
from kerf.pytorch.reshaping import reshape, take_every

_LARGEST_TABLE = 1 << 26


@dataclass(frozen=True)
class PerToken(Value):
    """`shape` is the model's, and the IR's is that of `rows`."""

    rows: Value
    # The tokens may share their dimension with static factors. These are the ones outside them.
    outer: int = 1
    # What it is a broadcast of.
    source: Value | None = None
    # The function's argument that it is, plus a number.
    ids: tuple[Value, int] | None = None
    # If it is other ids but for some tokens: which those are, their number, and the other ids.
    replaced: tuple[Value, int, "PerToken"] | None = None
    # If it is a concatenation: each part, by its dimension and its first index there.
    parts: dict[tuple[int, int], Value] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Table(Value):
    values: torch.Tensor = field(compare=False)


@dataclass(frozen=True)
class Integer(Value):
    number: int


@dataclass(frozen=True)
class Deinterleaved(Value):
    """The even indices of `stored` along `dim`, and then the odd ones."""

    stored: Value
    dim: int


def _mixes() -> NoReturn:
    raise UnsupportedError("across tokens")


class TokenBuilder(Builder):
    """`length` is the export's symbol for the number of tokens. `plain` writes the ops."""

    def __init__(self, length: Any, vocabulary: int) -> None:
        self.plain, self.length, self._vocabulary = Builder(), length, vocabulary
        super().__init__()
        self.arguments = [Value(name, (length,), "i32") for name in ("%tokens", "%positions")]
        self._tables = 0
        self.plain.location = quoted("ids")
        self.tokens, self.positions = (
            replace(self.wrap(self.plain.convert(own, "i64"), (length,)), ids=(own, 0))
            for own in self.arguments
        )

    @property
    def location(self) -> str:
        return self.plain.location

    @location.setter
    def location(self, text: str) -> None:
        self.plain.location = text

    def write(self, line: str) -> NoReturn:
        raise UnsupportedError("in a language model")

    def emit(self, text: str, shape: Iterable[Size], dtype: str) -> NoReturn:
        self.write(text)

    def _token_dim(self, shape: Shape) -> int | None:
        dims = [dim for dim, size in enumerate(shape) if not is_static(size)]
        if dims and (len(dims) > 1 or not (shape[dims[0]] / self.length).is_Integer):
            _mixes()
        return dims[0] if dims else None

    def _one_token(self, shape: Shape) -> list[int]:
        return [size if is_static(size) else int(size / self.length) for size in shape]

    def _kept(self, shape: Shape) -> set[int]:
        """Counted from the end: all dimensions but the tokens, and a batch of 1."""
        dims = {dim - len(shape) for dim, size in enumerate(shape) if size != self.length}
        return dims - {-len(shape)} if shape[:1] == (1,) else dims

    def wrap(self, rows: Value, shape: Shape, outer: int = 1) -> PerToken:
        sizes = self._one_token(shape)
        own = reshape(
            self.plain, rows, (self.length, *(sizes[dim] for dim in sorted(self._kept(shape))))
        )
        return PerToken(own.name, shape, own.dtype, own, outer)

    def rows(self, x: Value, *sizes: int) -> Value:
        """As [tokens, *sizes]."""
        if not isinstance(x, PerToken):  # It stands for the result of an op that was refused.
            return Value(x.name, (self.length, *sizes), x.dtype)
        return reshape(self.plain, x.rows, (self.length, *sizes))

    def _arranged(self, x: Value, dims: Sequence[int]) -> Value:
        """With the dimensions `dims`, which count from the end. Its others have the size 1."""
        own = self._one_token(x.shape)
        sizes = [own[dim] if -dim <= x.rank else 1 for dim in dims]
        if self._token_dim(x.shape) is not None:
            return self.rows(x, *sizes)
        return reshape(self.plain, x, sizes[max(len(sizes) - x.rank, 0) :])

    def on_rows(
        self,
        operands: Sequence[Value],
        shapes: Sequence[Shape],
        needed: Sequence[int],
        write: Callable[..., Any],
    ) -> list[Value]:
        """Calls `write` with the operands and then the dimensions `needed`, all as the IR has them.
        `shapes` are its results', and `needed` count from the end."""
        every = [*shapes, *(x.shape for x in operands)]
        places = {
            dim - len(shape) for shape in every if (dim := self._token_dim(shape)) is not None
        }
        outers = {x.outer for x in operands if isinstance(x, PerToken)} or {1}
        if len(places) > 1 or len(outers) > 1 or places & {*needed}:
            _mixes()
        if not places:
            results = write(*operands, *(dim % len(shapes[0]) for dim in needed))
            return results if isinstance(results, list) else [results]
        long = {dim for shape in every for dim in self._kept(shape) if shape[dim] != 1}
        dims = sorted(self._kept(shapes[0]) | long | {*needed})
        results = write(
            *(self._arranged(x, dims) for x in operands), *(dims.index(dim) + 1 for dim in needed)
        )
        results = results if isinstance(results, list) else [results]
        return [
            self.wrap(own, shape, min(outers)) for own, shape in zip(results, shapes, strict=True)
        ]

    def table(self, values: torch.Tensor, dtype: str) -> Value:
        """A tensor that follows from the config."""
        if values.numel() > _LARGEST_TABLE or (
            dtype not in FLOATS and not values.float().to(values.dtype).equal(values)
        ):
            raise UnsupportedError("of a constant that is too large for a bundle")
        self._tables += 1
        shape, digits = tuple(values.shape), values.float().contiguous().numpy().tobytes().hex()
        elements = f'dense<"0x{digits}"> : {Value("", shape, "f32").type}'
        text = f'weight "table.{self._tables}" {{values = {elements}}} : $result'
        own = self.plain.convert(
            self.plain.emit(text, shape, dtype if dtype in FLOATS else "f32"), dtype
        )
        return Table(own.name, shape, dtype, values)

    def tensor(self, operand: Any) -> Value:
        if isinstance(operand, sympy.Basic) and operand.free_symbols:
            raise UnsupportedError("of the request's length, which a token may not depend on")
        x = self.plain.tensor(operand)
        return Integer(x.name, x.shape, x.dtype, operand) if type(operand) is int else x

    def require(self, condition: Any, message: str) -> None:
        """The export has shown the conditions on the length, and the runtime checks each index."""

    def iota(self, count: Size) -> Value:
        if is_static(count):
            return self.table(torch.arange(count), "i64")
        return self.positions if count == self.length else _mixes()

    def map(self, function: str, dtype: str, *operands: Any) -> Value:
        values = [self.tensor(operand) for operand in operands]
        shape = common_shape(*(x.shape for x in values))
        # A map repeats its operands by itself.
        sources = [x.source or x if isinstance(x, PerToken) else x for x in values]
        values = sources if common_shape(*(x.shape for x in sources)) == shape else values
        (result,) = self.on_rows(values, [shape], [], partial(self.plain.map, function, dtype))
        match function, values, result:
            case "select", [mask, Integer(number=number), PerToken() as ids], PerToken() as own:
                return replace(own, replaced=(mask, number, ids)) if ids.shape == shape else own
        return result

    def broadcast(self, x: Value, shape: Shape) -> Value:
        def repeat(own: Value) -> Value:
            sizes = self._one_token(shape)
            target = (self.length, *(sizes[dim] for dim in sorted(self._kept(shape))))
            if all(map(is_static, own.shape)):
                never = self.plain.map(
                    "lt", "i1", self.rows(self.positions, *[1] * (len(target) - 1)), 0
                )
                own = self.plain.map("select", own.dtype, never, own, own)
            return self.plain.broadcast(own, target)

        if x.shape == shape or all(map(is_static, shape)):
            return self.plain.broadcast(x, shape)
        result: Any = self.on_rows([x], [shape], [], repeat)[0]
        return replace(result, source=x)  # type: ignore[no-any-return]

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        shape, sizes = tuple(x.shape[dim] for dim in order), self._one_token(x.shape)
        if self._token_dim(shape) is None:
            return self.plain.transpose(x, order)
        moved = [dim for dim in order if sizes[dim] != 1]
        own = (
            self.rows(x, *(sizes[dim] for dim in sorted(moved))) if moved != sorted(moved) else None
        )
        if own:
            own = self.plain.transpose(own, [0, *(sorted(moved).index(dim) + 1 for dim in moved)])
        rows = own or (x.rows if isinstance(x, PerToken) else self.rows(x, *sizes))
        return self.wrap(rows, shape, getattr(x, "outer", 1))

    def activation(self, name: str, x: Value) -> Value:
        return self.on_rows([x], [x.shape], [], lambda own: self.plain.activation(name, own))[0]

    def linear(self, x: Value, weight: Value, *bias: Value) -> Value:
        if any(isinstance(own, PerToken) for own in (weight, *bias)):
            _mixes()
        shape = (*x.shape[:-1], weight.shape[0])
        return self.on_rows(
            [x], [shape], [-1], lambda own, _: self.plain.linear(own, weight, *bias)
        )[0]

    def matmul(self, left: Value, right: Value) -> Value:
        if right.rank == 2 and self._token_dim(right.shape) is None:
            return self.linear(left, self.plain.transpose(right, [1, 0]))
        if left.rank == 2 and self._token_dim(left.shape) is None and right.rank > 1:
            return self.swap_last(self.linear(self.swap_last(right), left))
        shape = (*common_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        if not is_static(left.shape[-1]):
            _mixes()
        if is_static(shape[-1]) and is_static(shape[-2]):
            return self.on_rows(
                [left, right], [shape], [-2, -1], lambda *xs: self.plain.matmul(*xs[:2])
            )[0]
        # The tokens are the rows or the columns, and so get a dimension of their own.
        if is_static(shape[-2]):
            left, right = (
                reshape(self, x, (1,) * (len(shape) - x.rank) + x.shape) for x in (left, right)
            )
            return self.swap_last(self.matmul(self.swap_last(right), self.swap_last(left)))
        left = reshape(self, left, spliced(left.shape, left.rank - 1, [1], 0))
        right = reshape(self, right, spliced(right.shape, right.rank - 2, [1], 0))
        return reshape(self, self.matmul(left, right), shape)

    def embedding(self, table: Value, ids: Value) -> Value:
        if isinstance(ids, PerToken) and ids.replaced and table.shape[0] >= self._vocabulary:
            # A lookup of the tokens themselves can be split by the vocabulary.
            mask, number, others = ids.replaced
            if others.ids == self.tokens.ids and 0 <= number < table.shape[0]:
                row, mask = self.narrow(table, 0, number, 1), reshape(self, mask, (*mask.shape, 1))
                return self.map("select", table.dtype, mask, row, self.embedding(table, others))
        if not isinstance(ids, PerToken) or ids.ids is None or ids.ids[1] < 0:
            return self.gather(table, 0, [ids])
        argument, offset = ids.ids
        rows = self.plain.narrow(table, 0, offset, table.shape[0] - offset)
        return self.wrap(self.plain.embedding(rows, argument), (*ids.shape, table.shape[1]))

    def norm(self, op: str, x: Value, affine: Sequence[Value], epsilon: float) -> Value:
        return self.on_rows(
            [x], [x.shape], [-1], lambda own, _: self.plain.norm(op, own, affine, epsilon)
        )[0]

    def along(self, op: str, x: Value, dim: int) -> Value:
        return self.on_rows(
            [x], [x.shape], [dim % x.rank - x.rank], lambda *a: self.plain.along(op, *a)
        )[0]

    def reduce(self, kind: str, x: Value, dim: int) -> Value:
        shape = spliced(x.shape, dim, [1])
        return self.on_rows([x], [shape], [dim - x.rank], lambda *a: self.plain.reduce(kind, *a))[0]

    def _copied_by_map(self, x: Value) -> Value:
        """A broadcast keeps its copies on one rank, but a product with ones can be split."""
        if not isinstance(x, PerToken) or x.source is None or x.dtype not in FLOATS:
            return x
        own = (1,) * (x.rank - x.source.rank) + x.source.shape
        new = [
            size if is_static(size) and size != old else 1
            for size, old in zip(x.shape, own, strict=True)
        ]
        tokens = tuple(1 if is_static(size) else size for size in x.shape)
        source = self.broadcast(x.source, common_shape(own, tokens))
        source = replace(source, source=None) if isinstance(source, PerToken) else source
        return self.map("mul", x.dtype, source, self.table(torch.ones(new), x.dtype))

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        shape = spliced(parts[0].shape, dim, [sum(part.shape[dim] for part in parts)])
        parts = [part for part in parts if part.shape[dim] != 0] or parts
        if len(parts) == 1:
            return parts[0]
        (result,) = self.on_rows(
            [self._copied_by_map(part) for part in parts],
            [shape],
            [dim - len(shape)],
            lambda *a: self.plain.concat(a[:-1], a[-1]),
        )
        if isinstance(result, PerToken):
            starts = accumulate((part.shape[dim] for part in parts[:-1]), initial=0)
            result.parts.update(((dim, at), part) for at, part in zip(starts, parts, strict=True))
        return result

    def take_along(self, x: Value, dim: int, indices: Value) -> Value:
        shape = common_shape(spliced(x.shape, dim, [1]), indices.shape)
        return self.on_rows(
            [x, indices],
            [shape],
            [dim - x.rank],
            lambda own, at, place: self.plain.take_along(own, place, at),
        )[0]

    def top_k(self, x: Value, count: int) -> Value:
        shape = (*x.shape[:-1], count)
        return self.on_rows([x], [shape], [-1], lambda own, _: self.plain.top_k(own, count))[0]

    def scatter(self, x: Value, indices: Value, size: int) -> Value:
        shape = (*x.shape[:-1], size)
        return self.on_rows(
            [x, indices], [shape], [-1], lambda own, at, _: self.plain.scatter(own, at, size)
        )[0]

    def gather(self, x: Value, dim: int, indices: Sequence[Value]) -> Value:
        at = indices[0]
        if len(indices) > 1 or at.dtype not in ("i32", "i64"):
            raise UnsupportedError("by a mask or by several tensors")
        shape, size = spliced(x.shape, dim, at.shape), x.shape[dim]
        if not is_static(size):
            _mixes()
        if isinstance(at, Table):
            numbers = [number + size * (number < 0) for number in at.values.flatten().tolist()]
            if numbers == list(range(size)[max(numbers[0], 0) :][: len(numbers)]):
                return reshape(self, self.narrow(x, dim, numbers[0], len(numbers)), shape)
        is_table = (
            x.dtype in FLOATS and math.prod(x.shape[:dim]) == 1 and not isinstance(x, PerToken)
        )
        if is_table and isinstance(at, PerToken) and at.ids and at.ids[1] >= 0:
            rows = reshape(self, x, (size, math.prod(x.shape[dim + 1 :])))
            return reshape(self, self.embedding(rows, at), shape)
        # Both get the result's dimensions, and one more for those that are picked from.
        after = x.rank - dim - 1
        x = reshape(self, x, spliced(x.shape, dim, [1] * at.rank, 0))
        at = reshape(self, at, (*at.shape, *[1] * (after + 1)))
        return reshape(self, self.take_along(x, x.rank - after - 1, at), shape)

    def narrow(self, x: Value, dim: int, start: Any, count: Size, step: int = 1) -> Value:
        start, count, size = simplified(start), simplified(count), x.shape[dim]
        if step == 1 and count == size:
            return x
        if not is_static(size) or not is_static(start):
            _mixes()
        if count == self.length and step == 1:
            return self.gather(x, dim, [self.positions_from(start)])
        if step == 1:
            part = x.parts.get((dim, start)) if isinstance(x, PerToken) else None
            if part and part.shape[dim] == count:
                return part
            write = lambda own, at: self.plain.narrow(own, at, start, count)  # noqa: E731
            return self.on_rows([x], [spliced(x.shape, dim, [count])], [dim - x.rank], write)[0]
        if count * step != size:
            return self.gather(x, dim, [self.table(start + step * torch.arange(count), "i64")])
        return take_every(self, x, dim, start, step)

    def split(self, x: Value, dim: int, sizes: Sequence[Size]) -> list[Value]:
        shapes = [spliced(x.shape, dim, [size]) for size in sizes]
        return self.on_rows(
            [x], shapes, [dim - x.rank], lambda own, at: self.plain.split(own, at, sizes)
        )

    def positions_from(self, start: int) -> Value:
        moved: Any = self.map("add", "i64", self.positions, start) if start else self.positions
        return replace(moved, ids=(self.arguments[1], start))  # type: ignore[no-any-return]


@reshape.register
def _reshape(b: TokenBuilder, x: Value, sizes: Iterable[Size]) -> Value:
    shape = tuple(map(simplified, sizes))
    old, new = b._token_dim(x.shape), b._token_dim(shape)
    if shape == x.shape or not isinstance(x, PerToken) or old is None or new is None:
        return reshape(b.plain, x, shape) if old is None else replace(x, shape=shape)
    # What lies outside the tokens must stay outside them.
    outer, rest = divmod(math.prod(x.shape[:old]) * x.outer, math.prod(shape[:new]))
    if rest or b._one_token(shape)[new] % outer:
        _mixes()
    return replace(b.wrap(x.rows, shape, outer), ids=x.ids)
