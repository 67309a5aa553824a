"""Rotary angles that a module computes in f64 from its inputs, as diffusion transformers do.

Positions times a table of frequencies become a sum of two terms in f32, of which the larger is
exact. Its sine and cosine are then as precise as f32 can hold them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kerf.pytorch.builder import FLOATS, Builder, UnsupportedError, Value
from kerf.pytorch.reshaping import padded, reshape
from kerf.pytorch.table import MOVES, SPLITS

# The product of two numbers with so many bits fits in f32.
_BITS = 12
_LARGEST = 2.0**24


class Positions(NamedTuple):
    exact: Value


class Angles(NamedTuple):
    large: Value
    small: Value


class Rounded(NamedTuple):
    """A sine, a cosine or a table, which may only be moved and converted."""

    rounded: Value


def _require_within(b: Builder, x: Value, most: float, message: str) -> None:
    fits = b.map("lt", "i1", b.map("abs", "f32", x), most)
    for dim in range(x.rank):
        fits = b.reduce("min", padded(b, fits, dim, (0, 1), True), dim)
    b.require(reshape(b, fits, ()), message)


def _exactly(b: Builder, x: Value) -> Value:
    if x.dtype not in FLOATS:
        _require_within(b, x, _LARGEST, "an integer that becomes an f64 must be below 2^24")
    return b.convert(x, "f32")


def _leading_bits(b: Builder, x: Value) -> Value:
    """Veltkamp's splitting, on a smaller number so that nothing overflows."""
    small = b.map("mul", "f32", x, 2.0**-_BITS)
    spread = b.map("mul", "f32", small, 2.0**_BITS + 1)
    rounded = b.map("sub", "f32", spread, b.map("sub", "f32", spread, small))
    return b.map("mul", "f32", rounded, 2.0**_BITS)


def _multiply(b: Builder, x: Value, table: torch.Tensor, store: Callable[[Any], Value]) -> Angles:
    highest = float(table.abs().max()) if table.numel() else 0
    if not highest < _LARGEST:
        raise UnsupportedError("of torch.float64, by a constant of 2^24 or more")
    _require_within(b, x, _LARGEST / max(highest, 1), "a product in f64 must be below 2^24")
    fractions, exponents = table.frexp()
    leading = ((fractions * 2**_BITS).round() / 2**_BITS).ldexp(exponents)
    most, rest = store(leading.float()), store((table - leading).float())
    high = _leading_bits(b, x)
    terms = b.map("mul", "f32", b.map("sub", "f32", x, high), most), b.map("mul", "f32", x, rest)
    return Angles(b.map("mul", "f32", high, most), b.map("add", "f32", *terms))


def _wave(b: Builder, name: str, angles: Angles) -> Rounded:
    def product(of_large: str, of_small: str) -> Value:
        factors = b.map(of_large, "f32", angles.large), b.map(of_small, "f32", angles.small)
        return b.map("mul", "f32", *factors)

    if name == "sin":
        return Rounded(b.map("add", "f32", product("sin", "cos"), product("cos", "sin")))
    return Rounded(b.map("sub", "f32", product("cos", "cos"), product("sin", "sin")))


def translate(
    b: Builder, name: str, args: Any, apply: Callable[[Any], Any], store: Callable[[Any], Value]
) -> Any:
    """For an op that gives f64. `apply` translates it in f32 with another first argument, and
    `store` makes a weight of a tensor. A constant in f64 is a tensor here."""
    x = args[0]
    if name in ("to", "_to_copy") and isinstance(x, Value):
        return Positions(_exactly(b, x))
    if name == "arange" and args[:-1] in ((), (0,)) and getattr(args[-1], "is_integer", 0) is True:
        return Positions(_exactly(b, b.iota(args[-1])))
    if isinstance(x, torch.Tensor) and (name in MOVES or name in SPLITS):
        x = Rounded(store(x.float()))
    if name in SPLITS and isinstance(x, Positions | Angles | Rounded):
        return [type(x)(*parts) for parts in zip(*map(apply, x), strict=True)]
    if (name in MOVES or name == "neg") and isinstance(x, Positions | Angles | Rounded):
        return type(x)(*map(apply, x))
    if name in ("cat", "stack") and {*map(type, x)} in ({Positions}, {Angles}, {Rounded}):
        return type(x[0])(*(apply(list(parts)) for parts in zip(*x, strict=True)))
    if name in ("sin", "cos") and isinstance(x, Angles):
        return _wave(b, name, x)
    for own, table in (args, args[::-1]) if name == "mul" else ():
        if isinstance(own, Positions | Value) and isinstance(table, torch.Tensor):
            positions = own.exact if isinstance(own, Positions) else own
            return _multiply(b, b.convert(positions, "f32"), table, store)
    raise UnsupportedError("of torch.float64")


def narrow(b: Builder, name: str, x: Any, dtype: str) -> Value:
    """For an op that takes f64 and gives another type."""
    converts = name in ("to", "_to_copy", "type_as") and dtype in FLOATS
    if not converts or not isinstance(x, Positions | Angles | Rounded):
        raise UnsupportedError("of torch.float64")
    return b.map("add", dtype, *x) if isinstance(x, Angles) else b.convert(x[0], dtype)
