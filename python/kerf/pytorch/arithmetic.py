"""The ops that compute element by element, or along a dimension."""

import math
from collections.abc import Callable
from typing import Any

from kerf.pytorch.builder import FLOATS, Builder, UnsupportedError, Value
from kerf.pytorch.reshaping import positions, reshape
from kerf.pytorch.table import INFERENCE, Call, translates

_RENAMED = {
    "multiply": "mul", "true_divide": "div", "floor_divide": "floor_div", "remainder": "rem",
    "minimum": "min", "maximum": "max", "gt": "lt", "ge": "le", "rsub": "sub",
}  # fmt: skip


@translates("neg abs floor exp expm1 log log1p sqrt rsqrt sin cos erf")
def _unary(b: Builder, c: Call) -> Value:
    return b.map(c.op, c.result_dtype, c.x)


@translates(
    "add sub rsub mul multiply div true_divide floor_divide remainder "
    "pow minimum maximum eq ne lt le gt ge"
)
def _binary(b: Builder, c: Call) -> Value:
    function, operands = _RENAMED.get(c.op, c.op), [c.x, c.exponent if c.op == "pow" else c.other]
    if c.op in ("rsub", "gt", "ge"):
        operands.reverse()
    if c.alpha not in (None, 1):
        operands[1] = b.map("mul", c.result_dtype, operands[1], c.alpha)
    if c.rounding_mode == "trunc":
        sizes = b.map(
            "floor_div", c.result_dtype, *(b.map("abs", c.result_dtype, x) for x in operands)
        )
        is_negative = b.map("xor", "i1", *(b.map("lt", "i1", x, 0) for x in operands))
        return b.map(
            "select", c.result_dtype, is_negative, b.map("neg", c.result_dtype, sizes), sizes
        )
    return b.map("floor_div" if c.rounding_mode == "floor" else function, c.result_dtype, *operands)


@translates(
    "__and__ __or__ __xor__ bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor"
)
def _bitwise(b: Builder, c: Call) -> Value:
    operands = (b.convert(x, c.result_dtype) for x in (c.x, c.other))
    return b.map(c.op.strip("_").rpartition("_")[2], c.result_dtype, *operands)


@translates("logical_not bitwise_not")
def _not(b: Builder, c: Call) -> Value:
    if c.result_dtype == "i1":
        return b.map("eq", "i1", c.x, 0)
    return b.map("xor", c.result_dtype, c.x, -1)


@translates("fmod")
def _fmod(b: Builder, c: Call) -> Value:
    rest = b.map("rem", c.result_dtype, *(b.map("abs", c.result_dtype, x) for x in (c.x, c.other)))
    return b.map(
        "select",
        c.result_dtype,
        b.map("lt", "i1", c.x, 0),
        b.map("neg", c.result_dtype, rest),
        rest,
    )


@translates("where")
def _where(b: Builder, c: Call) -> Value:
    if c.other is None:
        raise UnsupportedError("of a condition alone, whose result's shape depends on the data")
    return b.map("select", c.result_dtype, c.condition, c.self, c.other)


@translates("masked_fill")
def _masked_fill(b: Builder, c: Call) -> Value:
    return b.map("select", c.result_dtype, c.mask, c.value, c.x)


@translates("clamp clip clamp_min clamp_max hardtanh relu6")
def _clamp(b: Builder, c: Call) -> Any:
    bounds = {"hardtanh": (c.min_val, c.max_val), "relu6": (0, 6)}.get(c.op, (c.min, c.max))
    x = c.x
    for function, bound in zip(("max", "min"), bounds, strict=True):
        x = x if bound is None else b.map(function, c.result_dtype, x, bound)
    return x


@translates("relu gelu silu tanh sigmoid")
def _own_activation(b: Builder, c: Call) -> Value:
    if c.result_dtype not in FLOATS:
        return b.map("max", c.result_dtype, c.x, 0)
    name = "gelu_tanh" if c.approximate == "tanh" else c.op
    return b.activation(name, b.convert(c.x, c.result_dtype))


@translates("ceil log2 square reciprocal sign isnan isinf leaky_relu elu softplus mish")
def _formula(b: Builder, c: Call) -> Value:
    x = c.x

    def f(function: str, *operands: Any) -> Value:
        return b.map(function, c.result_dtype, *operands)

    def below(bound: float, then: Any, otherwise: Any) -> Any:
        return f("select", b.map("le", "i1", x, bound), then, otherwise)

    def softplus(beta: float, threshold: float) -> Any:
        if beta <= 0:
            raise UnsupportedError("with a beta that is not positive")
        return below(threshold / beta, f("div", f("log1p", f("exp", f("mul", x, beta))), beta), x)

    def elu() -> Any:
        negative = f("mul", f("expm1", f("mul", x, c.input_scale)), c.alpha)
        return f("mul", below(0, negative, x), c.scale)

    formulas: dict[str, Callable[[], Any]] = {
        "ceil": lambda: f("neg", f("floor", f("neg", x))),
        "log2": lambda: f("div", f("log", x), math.log(2)),
        "square": lambda: f("pow", x, 2),
        "reciprocal": lambda: f("div", 1, x),
        "sign": lambda: f("sub", b.map("lt", "i1", 0, x), b.map("lt", "i1", x, 0)),
        "isnan": lambda: f("ne", x, x),
        "isinf": lambda: f("eq", b.map("abs", x.dtype, x), math.inf),
        "leaky_relu": lambda: below(0, f("mul", x, c.negative_slope), x),
        "elu": elu,
        "softplus": lambda: softplus(c.beta, c.threshold),
        "mish": lambda: f("mul", x, b.activation("tanh", softplus(1, 20))),
    }
    return b.tensor(formulas[c.op]())


@translates("round", INFERENCE)
def _round(b: Builder, c: Call) -> Value:
    if c.decimals:
        raise UnsupportedError("to decimals")
    return (
        b.convert(nearest_whole(b, c.x), c.result_dtype) if c.x.dtype[0] != "i" else b.tensor(c.x)
    )


def nearest_whole(b: Builder, x: Value) -> Value:
    """A half goes to the even number."""
    below = b.map("floor", "f32", x)
    rest, is_odd = b.map("sub", "f32", x, below), b.map("rem", "f32", below, 2)
    goes_up = b.map("select", "i1", is_odd, *(b.map(own, "i1", 0.5, rest) for own in ("le", "lt")))
    return b.map(
        "select", "f32", goes_up, b.map("neg", "f32", b.map("sub", "f32", -1, below)), below
    )


def _dims(c: Call) -> list[int]:
    dims = [c.dim] if isinstance(c.dim, int) else c.dim or range(c.x.rank)
    return [dim % c.x.rank for dim in dims] if c.x.rank else []


def _reduce(b: Builder, kind: str, x: Value, dims: list[int]) -> Value:
    for dim in dims:
        x = b.reduce(kind, x, dim)
    return x


@translates("sum mean amax amin max min any all _is_all_true")
def _reduction(b: Builder, c: Call) -> Any:
    if c.other is not None:
        return b.map(c.op, c.result_dtype, c.x, c.other)
    kinds = {"amax": "max", "amin": "min", "any": "max", "all": "min", "_is_all_true": "min"}
    kind = kinds.get(c.op, c.op)
    result = reshape(b, _reduce(b, kind, b.convert(c.x, c.result_dtype), _dims(c)), c.result_shape)
    return [result, None] if len(c.shapes) == 2 else result


@translates("argmax argmin")
def _first_extreme(b: Builder, c: Call) -> Value:
    is_flat = c.dim is None or c.x.rank == 0
    x, dim = (reshape(b, c.x, [math.prod(c.x.shape)]), 0) if is_flat else (c.x, _dims(c)[0])
    is_extreme = b.map("eq", "i1", x, b.reduce(c.op.removeprefix("arg"), x, dim))
    is_extreme = b.map("or", "i1", is_extreme, b.map("ne", "i1", x, x))
    places = b.map("select", "i64", is_extreme, positions(b, x.shape, dim), x.shape[dim])
    return reshape(b, b.reduce("min", places, dim), c.result_shape)


@translates("var std")
def _variance(b: Builder, c: Call) -> Value:
    f, dims = b.map, _dims(c)
    x = b.convert(c.x, "f32")
    squares = f("pow", "f32", f("sub", "f32", x, _reduce(b, "mean", x, dims)), 2)
    lost = (
        int(c.unbiased) if c.unbiased is not None else 1 if c.correction is None else c.correction
    )
    count = f("max", "f32", f("sub", "f32", math.prod(x.shape[dim] for dim in dims), lost), 0)
    variance = f("div", "f32", _reduce(b, "sum", squares, dims), count)
    return reshape(
        b, f("sqrt" if c.op == "std" else "convert", c.result_dtype, variance), c.result_shape
    )


@translates("linalg_vector_norm")
def _vector_norm(b: Builder, c: Call) -> Value:
    if not 0 < c.ord < math.inf:
        raise UnsupportedError(f"of order {c.ord}")
    powers = b.map("pow", "f32", b.map("abs", "f32", c.x), c.ord)
    root = b.map("pow", c.result_dtype, _reduce(b, "sum", powers, _dims(c)), 1 / c.ord)
    return reshape(b, root, c.result_shape)


@translates("cumsum softmax _softmax")
def _along(b: Builder, c: Call) -> Value:
    x = reshape(b, b.convert(c.x, c.result_dtype), c.x.shape or (1,))
    return reshape(b, b.along(c.op.strip("_"), x, c.dim), c.result_shape)


@translates("log_softmax _log_softmax")
def _log_softmax(b: Builder, c: Call) -> Value:
    x = b.map("sub", "f32", c.x, _reduce(b, "max", c.x, _dims(c)))
    mass = _reduce(b, "sum", b.map("exp", "f32", x), _dims(c))
    return b.map("sub", c.result_dtype, x, b.map("log", "f32", mass))


@translates("diff")
def _differences(b: Builder, c: Call) -> Value:
    dim, parts = c.dim % c.x.rank, (x for x in (c.prepend, c.x, c.append) if x is not None)
    x = b.concat([b.convert(part, c.result_dtype) for part in parts], dim)
    for _ in range(c.n):
        later, earlier = (b.narrow(x, dim, start, x.shape[dim] - 1) for start in (1, 0))
        x = b.map("sub", c.result_dtype, later, earlier)
    return x
