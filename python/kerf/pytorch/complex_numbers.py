"""Complex tensors as pairs of real ones, for rotary encodings that are written with them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kerf.pytorch.builder import Builder, UnsupportedError, Value
from kerf.pytorch.reshaping import reshape, unsqueeze
from kerf.pytorch.table import MOVES, SPLITS

# They have no other translator.
OPS = ("view_as_complex", "view_as_real", "polar", "complex", "real", "imag", "_conj", "conj")


class Complex(NamedTuple):
    real: Value
    imag: Value


def from_real(b: Builder, x: Value) -> Complex:
    """Its last dimension has the two parts."""
    return Complex(*(reshape(b, b.narrow(x, x.rank - 1, part, 1), x.shape[:-1]) for part in (0, 1)))


def _multiply(b: Builder, x: Any, y: Any) -> Complex:
    def times(left: Any, right: Any) -> Value:
        return b.map("mul", "f32", left, right)

    if not isinstance(x, Complex):
        x, y = y, x
    if not isinstance(y, Complex):
        return Complex(times(x.real, y), times(x.imag, y))
    return Complex(
        b.map("sub", "f32", times(x.real, y.real), times(x.imag, y.imag)),
        b.map("add", "f32", times(x.real, y.imag), times(x.imag, y.real)),
    )


def translate(b: Builder, name: str | None, args: Any, on_part: Callable[[Any], Any]) -> Any:
    """`on_part` translates the op with a real tensor as its first argument, if its result is
    complex."""
    x = args[0]
    if any(isinstance(own, complex) for own in args):
        raise UnsupportedError("with a complex constant")
    if name == "view_as_complex":
        return from_real(b, x)
    if name == "view_as_real":
        return b.concat([unsqueeze(b, part, part.rank) for part in x], x.real.rank)
    if name == "complex" and x.shape == args[1].shape:
        return Complex(*args)
    if name == "polar":
        return Complex(
            *(b.map("mul", "f32", x, b.map(own, "f32", args[1])) for own in ("cos", "sin"))
        )
    if name == "mul":
        return _multiply(b, *args)
    if isinstance(x, Complex) and name in ("real", "imag"):
        return getattr(x, name)
    if isinstance(x, Complex) and name in ("_conj", "conj"):
        return Complex(x.real, b.map("neg", "f32", x.imag))
    if isinstance(x, Complex) and name in MOVES:
        return Complex(*map(on_part, x))
    if isinstance(x, Complex) and name in SPLITS:
        return [Complex(*parts) for parts in zip(*map(on_part, x), strict=True)]
    if name in ("cat", "stack") and all(isinstance(own, Complex) for own in x):
        return Complex(*(on_part(list(parts)) for parts in zip(*x, strict=True)))
    raise UnsupportedError("of complex numbers")
