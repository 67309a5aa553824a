"""Whole numbers and truths that Python derives from sizes through floats, as `int(n * 0.7)`.

Python computes these in f64, which Kerf lacks, and the last bit matters: that example is 7 for 10,
but 62 for 90. The usual forms are computed in integers here. Any other is computed in f32, and a
call fails if its result is too close to call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import TYPE_CHECKING, Any
from unittest import mock

import sympy
from torch.fx.experimental.sym_node import SymNode

if TYPE_CHECKING:
    from kerf.pytorch.builder import Builder, Value

# The floor of a number, and whether the number is whole.
Floor = tuple["Value", "Value"]
# A numerator and a denominator, both expressions of integers.
Ratio = tuple[Any, Any]

_ROUNDINGS = ("FloorToInt", "CeilToInt", "TruncToInt", "RoundToInt")
_QUOTIENTS = ("IntTrueDiv", "FloatTrueDiv")
_LARGEST_DENOMINATOR = 1 << 20
# A bound on the relative error of a few operations in f32.
_MARGIN = 2.0**-20
# The attribute of an export's ShapeEnv.
_MERGED = "kerf_merged_constants"


def _kind(x: Any) -> str:
    return type(x).__name__


def _is_exact(number: Any) -> bool:
    return (
        bool(abs(number) < 1 << 40) and Fraction(float(number)).denominator <= _LARGEST_DENOMINATOR
    )


def _constants(x: Any) -> set[float]:
    """The magnitudes of the floats that sympy would merge with another factor or term."""
    factors = (term.as_coeff_Mul()[0] for term in sympy.Add.make_args(x))
    return {abs(float(own)) for own in factors if own.is_Float}


def _may_be_merged(b: "Builder", x: Any) -> bool:
    """0 stands for constants that cancelled, and so may have been anywhere."""
    if b.merged_constants & {0, *_constants(x)}:
        return True
    return any(_may_be_merged(b, own) for own in x.args if not (own.is_integer or own.is_Number))


@contextmanager
def noting_merged_constants() -> Iterator[None]:
    """An export writes `n * 1.25 * 1.1` as `1.375 * n`, which Python does not round alike."""

    def noting(operation: Any) -> Any:
        def apply(left: Any, right: Any) -> Any:
            result = operation(left, right)
            if result.pytype is float:
                sides = left.expr, right.expr
                merges = any(_constants(own) and not own.is_Number for own in sides)
                if merges and not all(_is_exact(n) for own in sides for n in _constants(own)):
                    merged = vars(left.shape_env).setdefault(_MERGED, set())
                    merged.update(_constants(result.expr) or {0})
            return result

        return apply

    patches = {own: noting(getattr(SymNode, own)) for own in ("add", "sub", "mul")}
    with mock.patch.multiple(SymNode, **patches):
        yield


def merged_constants(shape_env: Any) -> set[float]:
    return getattr(shape_env, _MERGED, set())


def _exact_ratio(x: Any) -> Ratio | None:
    """Of sums and products that f64 does not round."""
    if x.is_Number:
        return Fraction(float(x)).as_integer_ratio() if _is_exact(x) else None
    if _kind(x) == "ToFloat":
        return x.args[0], 1
    if x.is_integer:
        return x, 1
    if _kind(x) in _QUOTIENTS and x.args[1].is_Number:
        dividend, divisor = map(_exact_ratio, x.args)
        if dividend and divisor and divisor[0] > 0 and divisor[0].bit_count() == 1:
            return dividend[0] * divisor[1], dividend[1] * divisor[0]
    if x.is_Pow and x.exp.is_Integer and x.exp > 0 and (base := _exact_ratio(x.base)):
        return base[0] ** x.exp, base[1] ** int(x.exp)
    if not (x.is_Add or x.is_Mul):
        return None
    top, bottom = int(x.is_Mul), 1
    for part in map(_exact_ratio, x.args):
        if part is None:
            return None
        top = top * part[0] if x.is_Mul else top * part[1] + part[0] * bottom
        bottom *= part[1]
    return top, bottom


def _ratio(x: Any) -> Ratio | None:
    """Also of one quotient among them. If that makes a whole number, f64 did not round it."""
    rounded = [term for term in sympy.Add.make_args(x) if _exact_ratio(term) is None]
    if len(rounded) != 1:
        return _exact_ratio(x)
    factor, quotient = rounded[0].as_coeff_Mul()
    if _kind(quotient) not in _QUOTIENTS:
        return None
    scale, dividend, divisor, rest = map(_exact_ratio, (factor, *quotient.args, x - rounded[0]))
    if not (scale and dividend and divisor and rest) or abs(scale[0]).bit_count() != 1:
        return None
    top, bottom = scale[0] * dividend[0] * divisor[1], scale[1] * dividend[1] * divisor[0]
    return top * rest[1] + rest[0] * bottom, bottom * rest[1]


def _divide(b: "Builder", top: Any, bottom: Any) -> Floor:
    rest = b.map("rem", "i64", top, bottom)
    return b.map("floor_div", "i64", top, bottom), b.map("eq", "i1", rest, 0)


def _ceiling(b: "Builder", floor: "Value", is_whole: "Value") -> "Value":
    return b.map("add", "i64", floor, b.map("eq", "i1", is_whole, 0))


def _scale(b: "Builder", size: Any, exact: Fraction, meant: Fraction) -> Floor:
    """A product that is meant to be whole is so unless it is off by over half of f64's spacing."""
    magnitude = b.map("abs", "i64", size)
    floor, is_whole = _divide(b, b.map("mul", "i64", magnitude, meant.numerator), meant.denominator)
    powers = b.map("pow", "i64", 2, b.iota(40))
    is_low = b.map("lt" if exact < meant else "le", "i1", powers, floor)
    above = b.reduce("min", b.map("select", "i64", is_low, 1 << 40, powers), 0)
    above = b.emit(f"reshape {above.name} : {above.type} -> $result", (), "i64")
    error = abs(meant - exact) * (1 << 54)
    is_off = b.map(
        "lt",
        "i1",
        b.map("mul", "i64", above, error.denominator),
        b.map("mul", "i64", magnitude, error.numerator),
    )
    is_off = b.map("and", "i1", is_whole, is_off)
    floor = b.map("sub", "i64", floor, is_off) if exact < meant else floor
    is_whole = b.map("xor", "i1", is_whole, is_off)
    mirrored = b.map("neg", "i64", _ceiling(b, floor, is_whole))
    return b.map("select", "i64", b.map("lt", "i1", size, 0), mirrored, floor), is_whole


def _root(b: "Builder", size: Any) -> Floor:
    near = b.map("add", "i64", b.map("sqrt", "f32", size), 0.5)
    square = b.map("mul", "i64", near, near)
    floor = b.map("sub", "i64", near, b.map("lt", "i1", size, square))
    return floor, b.map("eq", "i1", square, size)


def _exact_floor(b: "Builder", x: Any) -> Floor | None:
    if ratio := _ratio(x):
        return _divide(b, *ratio)
    factor, rest = x.as_coeff_Mul()
    if factor.is_Float and abs(factor) < _LARGEST_DENOMINATOR and (ratio := _exact_ratio(rest)):
        exact = abs(Fraction(float(factor))) / ratio[1]
        meant = exact.limit_denominator(_LARGEST_DENOMINATOR)
        if float(meant) == exact:
            return _scale(b, ratio[0] * sympy.sign(factor), exact, meant)
    is_root = _kind(rest) == "OpaqueUnaryFn_sqrt" or (
        _kind(rest) == "FloatPow" and rest.args[1] == 0.5
    )
    is_power_of_two = factor.is_Integer and factor > 0 and int(factor).bit_count() == 1
    if is_root and is_power_of_two and _kind(rest.args[0]) == "ToFloat":
        return _root(b, rest.args[0].args[0] * factor**2)
    return None


def _require_apart(b: "Builder", x: Any, other: Any) -> None:
    error = b.tensor(0.0)
    for part in sympy.preorder_traversal(x):
        # A sum may cancel, which leaves the errors of its terms.
        for term in part.args if part.is_Add else [part] * (part is x):
            error = b.map("add", "f32", error, b.map("abs", "f32", term))
    distance = b.map("abs", "f32", b.map("sub", "f32", x, other))
    b.require(
        b.map("lt", "i1", b.map("mul", "f32", b.map("min", "f32", error, 1e38), _MARGIN), distance),
        "the module rounds or compares a float that it computes from sizes, and at these sizes "
        "that needs f64; compute it with integers",
    )


def _floor(b: "Builder", x: Any, factor: int = 1) -> Floor:
    """Of `x` times a power of 2."""
    if (x.is_integer or not _may_be_merged(b, x)) and (exact := _exact_floor(b, factor * x)):
        return exact
    scaled = b.map("mul", "f32", x, factor)
    nearest = b.map("floor", "f32", b.map("add", "f32", scaled, 0.5))
    _require_apart(b, x, b.map("div", "f32", nearest, factor))
    return b.map("floor", "i64", scaled), b.map("eq", "i1", scaled, nearest)


def _round(b: "Builder", kind: str, x: Any) -> "Value":
    if kind == "RoundToInt":  # A half goes to the even number.
        halves, is_whole = _floor(b, x, 2)
        up = b.map("floor_div", "i64", b.map("add", "i64", halves, 1), 2)
        goes_down = b.map("eq", "i1", b.map("rem", "i64", halves, 4), 1)
        return b.map("sub", "i64", up, b.map("and", "i1", is_whole, goes_down))
    floor, is_whole = _floor(b, x)
    if kind == "FloorToInt":
        return floor
    ceiling = _ceiling(b, floor, is_whole)
    if kind == "CeilToInt":
        return ceiling
    return b.map("select", "i64", b.map("lt", "i1", floor, 0), ceiling, floor)


def _comparable(b: "Builder", left: Any, right: Any) -> list[Any]:
    """Two values in the same order as these."""
    for x, other, step in (left, right, 1), (right, left, -1):
        ratio = None if _may_be_merged(b, x) or _may_be_merged(b, other) else _exact_ratio(other)
        if ratio and (exact := _exact_floor(b, x * ratio[1])):
            doubled = b.map("add", "i64", exact[0], _ceiling(b, *exact))
            return [doubled, 2 * ratio[0]][::step]
    _require_apart(b, left, right)
    _require_apart(b, right, left)
    return [left, right]


def decide(b: "Builder", expression: Any, function: str | None) -> "Value | None":
    """None unless it rounds or compares such floats. `function` is its `kerf.map`, if any."""
    if not all(symbol.is_integer for symbol in expression.free_symbols):
        return None  # It has a float from a tensor.
    if _kind(expression) in _ROUNDINGS:
        return _round(b, _kind(expression), expression.args[0])
    if expression.is_Relational and function and not all(own.is_integer for own in expression.args):
        return b.map(function, "i1", *_comparable(b, *expression.args))
    return None
