"""Tangents and the inverse functions of angles, from the sine and cosine that Kerf has."""

import math
from typing import Any

from kerf.pytorch.builder import Builder, Value
from kerf.pytorch.table import INFERENCE, Call, translates


def _angle_of(b: Builder, y: Any, x: Any) -> Value:
    """A guess within 0.08, and two steps of Newton's method, each of which cubes the error."""

    def f(function: str, *operands: Any) -> Value:
        return b.map(function, "f32", *operands)

    def is_negative(own: Any) -> Value:  # Also -0.
        return b.map("lt", "i1", f("min", own, f("div", 1, own)), 0)

    longer = f("max", f("abs", y), f("abs", x))
    # The longer side becomes 1, even if it is infinite. The origin lies on the x axis.
    rise, run = (
        f("select", b.map("eq", "i1", f("abs", own), longer), tie, f("div", f("abs", own), longer))
        for own, tie in ((y, b.map("ne", "i1", y, 0)), (x, 1))
    )
    angle = f("mul", f("div", rise, f("add", rise, run)), math.pi / 2)
    for _ in range(2):
        sine, cosine = f("sin", angle), f("cos", angle)
        across = f("sub", f("mul", rise, cosine), f("mul", run, sine))
        along = f("add", f("mul", run, cosine), f("mul", rise, sine))
        angle = f("add", angle, f("div", across, along))
    angle = f("select", is_negative(x), f("sub", math.pi, angle), angle)
    return f("select", is_negative(y), f("neg", angle), angle)


@translates("tan atan atan2 asin acos", INFERENCE)
def _trigonometric(b: Builder, c: Call) -> Value:
    if c.op == "tan":
        return b.map("div", c.result_dtype, b.map("sin", "f32", c.x), b.map("cos", "f32", c.x))
    sides = [c.x, c.other or 1]
    if c.op in ("asin", "acos"):
        square = b.map("mul", "f32", b.map("sub", "f32", 1, c.x), b.map("add", "f32", 1, c.x))
        sides = [c.x, b.map("sqrt", "f32", square)][:: 1 if c.op == "asin" else -1]
    return b.convert(_angle_of(b, *sides), c.result_dtype)
