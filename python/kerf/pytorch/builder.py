"""Writes the ops of one function of the kerf dialect, and keeps track of symbolic sizes."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy

from kerf.pytorch import float_sizes

Size = Any  # An int, or a sympy expression of the inputs' dynamic sizes.
Shape = tuple[Size, ...]

IR_VERSION = 3
FLOATS = ("f32", "bf16", "f16")
# By the name of the class of a symbolic expression.
_SYMBOLIC = {
    "Add": "add", "Mul": "mul", "FloorDiv": "floor_div", "CleanDiv": "floor_div", "Mod": "rem",
    "PythonMod": "rem", "Max": "max", "Min": "min", "Pow": "pow", "PowByNatural": "pow",
    "FloatPow": "pow", "IntTrueDiv": "div", "FloatTrueDiv": "div", "ToFloat": "convert",
    "TruncToInt": "convert", "FloorToInt": "floor", "OpaqueUnaryFn_sqrt": "sqrt", "Equality": "eq",
    "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le", "And": "and",
    "Abs": "abs", "Or": "or",
}  # fmt: skip


class UnsupportedError(Exception):
    """Says why, if the op's name is not reason enough."""


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape
    dtype: str

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        sizes = "".join(f"{size if is_static(size) else '?'}x" for size in self.shape)
        return f"tensor<{sizes}{self.dtype}>"


def is_static(size: Size) -> bool:
    return isinstance(size, int)


def simplified(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer) else size


def spliced(shape: Shape, dim: int, sizes: Iterable[Size], count: int = 1) -> Shape:
    """`shape`, with `sizes` in place of `count` dimensions from `dim` on."""
    return (*shape[:dim], *map(simplified, sizes), *shape[dim + count :])


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def quoted(text: str) -> str:
    letters = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(letters)}"'


def f32(number: float) -> str:
    """As bits, which spell every value exactly."""
    try:
        return "0x" + struct.pack(">f", number).hex()
    except OverflowError:
        return f32(number * float("inf"))


def names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Iterable[Value]) -> str:
    return ", ".join(value.type for value in values)


class Builder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.location = "unknown"
        # For symbolic expressions, starting with the inputs' sizes.
        self.known: dict[Any, Value] = {}
        # The symbols that stand for values of tensors, and not for sizes of the inputs.
        self.measured: set[Any] = set()
        # Those of the export's floats that it made of several of the module's.
        self.merged_constants: set[float] = set()
        # By the name of each broadcast, what it repeats.
        self.repeated: dict[str, Value] = {}

    def emit(self, text: str, shape: Iterable[Size], dtype: str) -> Value:
        """`text` follows "kerf.", and has "$result" for the result's type."""
        value = Value(f"%{len(self.lines)}", tuple(shape), dtype)
        before, _, after = text.rpartition("$result")
        self.write(f"{value.name} = kerf.{before + value.type + after if before else text}")
        return value

    def write(self, line: str) -> None:
        self.lines.append(f"  {line} loc({self.location})")

    def call(
        self, op: str, operands: Sequence[Value], shape: Shape, dtype: str, words: str = ""
    ) -> Value:
        """For an op that ends in its function type."""
        return self.emit(
            f"{op} {names(operands)} {words} : ({types(operands)}) -> $result", shape, dtype
        )

    def module(self, arguments: str, results: Sequence[Value], attributes: str = "") -> str:
        """The text of a module whose one function has the ops so far."""
        return "\n".join([
            f"module attributes {{kerf.version = {IR_VERSION}}} {{",
            f"func.func @main({arguments}) -> ({types(results)}){attributes} {{",
            *self.lines,
            f"  return {names(results)}{' : ' * bool(results)}{types(results)}",
            "} loc(unknown)\n} loc(unknown)\n",
        ])  # fmt: skip

    def dropout(self, p: float) -> list[str]:
        """The attribute for it on the attention that is written next, if it has any."""
        return [f"kerf.dropout = {{p = {f32(p)} : f32, id = {-len(self.lines)}}}"] * (p > 0)

    def tensor(self, operand: Any) -> Value:
        """A value, or one that holds a number or a symbolic expression."""
        operand = simplified(operand)
        if isinstance(operand, Value):
            return operand
        if operand is sympy.true or operand is sympy.false or isinstance(operand, bool):
            return self.emit(f"constant dense<{str(bool(operand)).lower()}> : $result", (), "i1")
        if isinstance(operand, int):
            return self.emit(f"constant dense<{operand}> : $result", (), "i64")
        if isinstance(operand, float | sympy.Number):
            return self.emit(f"constant dense<{f32(float(operand))}> : $result", (), "f32")
        if not isinstance(operand, sympy.Basic):
            raise UnsupportedError(f"of a {type(operand).__name__}")
        if operand not in self.known:
            self.known[operand] = self._evaluate(operand)
        return self.known[operand]

    def _evaluate(self, expression: Any) -> Value:
        if isinstance(expression, sympy.GreaterThan | sympy.StrictGreaterThan):
            expression = expression.reversed
        if isinstance(expression, sympy.Piecewise) and expression.args[1:] == ((0, True),):
            value, condition = expression.args[0]
            return self.map("select", self.tensor(value).dtype, condition, value, 0)
        function = _SYMBOLIC.get(type(expression).__name__)
        if decided := float_sizes.decide(self, expression, function):
            return decided
        if function == "rem" and not all(own.is_integer for own in expression.args):
            raise UnsupportedError(
                "of a remainder of floats, which the export takes for an integer"
            )
        if function is None:
            raise UnsupportedError(f"of a size, {expression}, that does not follow from the shapes")
        dtype = (
            "i1"
            if not isinstance(expression, sympy.Expr)
            else "i64"
            if expression.is_integer
            else "f32"
        )
        first, *rest = map(self.tensor, expression.args)
        if not rest:
            return self.map(function, dtype, first)
        return reduce(lambda left, right: self.map(function, dtype, left, right), rest, first)

    def depends_on_values(self, *sizes: Any) -> bool:
        return any(self.measured & getattr(size, "free_symbols", set()) for size in sizes)

    def map(self, function: str, dtype: str, *operands: Any) -> Value:
        values = [self.tensor(operand) for operand in operands]
        shape = common_shape(*(v.shape for v in values))
        for value in values:
            for own, size in zip(reversed(value.shape), reversed(shape), strict=False):
                if own != 1 and is_static(own) != is_static(size):
                    raise UnsupportedError(f"of the sizes {own} and {size}, only one of them fixed")
        return self.call(f"map {function}", values, shape, dtype)

    def convert(self, operand: Any, dtype: str) -> Value:
        x = self.tensor(operand)
        return x if x.dtype == dtype else self.map("convert", dtype, x)

    def require(self, condition: Any, message: str) -> None:
        if condition is not True and condition is not sympy.true:
            truth = self.convert(condition, "i1")
            self.write(f"kerf.require {truth.name}, {quoted(message)} : {truth.type}")

    def sizes(self, shape: Iterable[Size]) -> list[Value]:
        return [self.convert(size, "i64") for size in shape if not is_static(size)]

    def iota(self, count: Size) -> Value:
        return self.call("iota", self.sizes([count]), (count,), "i64")

    def broadcast(self, x: Value, shape: Shape) -> Value:
        own = (1,) * (len(shape) - x.rank) + x.shape
        new = self.sizes(size for size, before in zip(shape, own, strict=True) if before == 1)
        if x.shape == shape:
            return x
        copies = self.call("broadcast", [x, *new], shape, x.dtype)
        self.repeated[copies.name] = self.repeated.get(x.name, x)
        return copies

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        shape = (x.shape[dim] for dim in order)
        return self.emit(f"transpose {x.name} {list(order)} : {x.type} -> $result", shape, x.dtype)

    def swap_last(self, x: Value, dim: int = -2) -> Value:
        order = list(range(x.rank))
        order[dim], order[-1] = order[-1], order[dim]
        return x if order[-1] == x.rank - 1 else self.transpose(x, order)

    def activation(self, name: str, x: Value) -> Value:
        return self.emit(f"activation {name} {x.name} : $result", x.shape, x.dtype)

    def linear(self, x: Value, weight: Value, *bias: Value) -> Value:
        return self.call("linear", [x, weight, *bias], (*x.shape[:-1], weight.shape[0]), x.dtype)

    def matmul(self, left: Value, right: Value) -> Value:
        shape = (*common_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        return self.call("matmul", [left, right], shape, left.dtype)

    def embedding(self, table: Value, ids: Value) -> Value:
        text = f"embedding {table.name}[{ids.name}] : ({types([table, ids])}) -> $result"
        return self.emit(text, (*ids.shape, table.shape[1]), table.dtype)

    def norm(self, op: str, x: Value, affine: Sequence[Value], epsilon: float) -> Value:
        text = f"{op} {names([x, *affine])} epsilon {f32(epsilon)} : {types([x, *affine])}"
        return self.emit(text, x.shape, x.dtype)

    def along(self, op: str, x: Value, dim: int) -> Value:
        return self.emit(f"{op} {x.name} dim {dim % x.rank} : $result", x.shape, x.dtype)

    def reduce(self, kind: str, x: Value, dim: int) -> Value:
        text = f"reduce {kind} {x.name} dim {dim} : {x.type} -> $result"
        return self.emit(text, spliced(x.shape, dim, [1]), x.dtype)

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        shape = spliced(parts[0].shape, dim, [sum(part.shape[dim] for part in parts)])
        text = f"concat {names(parts)} dim {dim} : {types(parts)} -> $result"
        return self.emit(text, shape, parts[0].dtype)

    def gather(self, x: Value, dim: int, indices: Sequence[Value]) -> Value:
        if any(index.dtype not in ("i32", "i64") for index in indices):
            raise UnsupportedError("by a mask, whose result's shape depends on the data")
        shape = spliced(x.shape, dim, common_shape(*(i.shape for i in indices)), len(indices))
        return self.call("gather", [x, *indices], shape, x.dtype, f"dim {dim}")

    def take_along(self, x: Value, dim: int, indices: Value) -> Value:
        """`dim` counts in the operand with more dimensions."""
        own = dim - max(indices.rank - x.rank, 0)
        shape = common_shape(spliced(x.shape, own, [1]), indices.shape)
        text = f"take_along {x.name} at {indices.name} dim {dim} : ({types([x, indices])})"
        return self.emit(f"{text} -> $result", shape, x.dtype)

    def top_k(self, x: Value, count: int) -> Value:
        return self.emit(f"top_k {x.name} : {x.type} -> $result", (*x.shape[:-1], count), "i64")

    def scatter(self, x: Value, indices: Value, size: int) -> Value:
        text = f"scatter {x.name} at {indices.name} : ({types([x, indices])}) -> $result"
        return self.emit(text, (*x.shape[:-1], size), x.dtype)

    def narrow(self, x: Value, dim: int, start: Any, count: Size, step: int = 1) -> Value:
        """`count` indices of `dim`, from `start` on."""
        start, count = simplified(start), simplified(count)
        if step == 1 and count == x.shape[dim]:
            return x
        if step == 1 and all(map(is_static, (x.shape[dim], start, count))):
            ranges = f"{start}:{start + count}" if count else ""
            text = f"slice {x.name} dim {dim} [{ranges}] : {x.type} -> $result"
            return self.emit(text, spliced(x.shape, dim, [count]), x.dtype)
        steps = self.map("mul", "i64", self.iota(count), step)
        return self.gather(x, dim, [self.map("add", "i64", steps, start)])

    def split(self, x: Value, dim: int, sizes: Sequence[Size]) -> list[Value]:
        if not all(map(is_static, (x.shape[dim], *sizes))):
            return [self.narrow(x, dim, sum(sizes[:i]), size) for i, size in enumerate(sizes)]
        name = f"%{len(self.lines)}"
        parts = [
            Value(f"{name}#{i}", spliced(x.shape, dim, [n]), x.dtype) for i, n in enumerate(sizes)
        ]
        self.write(
            f"{name}:{len(parts)} = kerf.split {x.name} dim {dim} : {x.type} -> {types(parts)}"
        )
        return parts
