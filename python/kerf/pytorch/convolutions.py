"""A convolution as a linear of each window of its input."""

import math
from contextlib import suppress

from kerf.pytorch.builder import Builder, UnsupportedError, Value, is_static, spliced
from kerf.pytorch.reshaping import reshape
from kerf.pytorch.table import INFERENCE, TRANSLATORS, Call, translates
from kerf.pytorch.windows import places_of, side_of, take_or_fill


def _padded(b: Builder, x: Value, dim: int, before: int, after: int) -> Value:
    zero = b.convert(0, x.dtype)
    left, right = (
        [b.broadcast(zero, spliced(x.shape, dim, [n]))] * bool(n) for n in (before, after)
    )
    return b.concat([*left, x, *right], dim) if left or right else x


def _windows(b: Builder, c: Call, is_transposed: bool) -> Value:
    """As [batch..., channels, place, tap, place, tap, ...]."""
    kernel = c.weight.shape[2:]
    x: Value = c.x
    for side, taps in reversed([*enumerate(kernel)]):
        dim = c.x.rank - len(kernel) + side
        count, stride = c.result_shape[dim], side_of(c.stride, side, 1)
        dilation = side_of(c.dilation, side, 1)
        if isinstance(c.padding, str):
            total = dilation * (taps - 1) * (c.padding == "same")
        else:
            total = 2 * side_of(c.padding, side, 0)
        if is_transposed:
            # A result reads the input that a tap sends to it, if there is one.
            scaled = places_of(b, count, 1, taps, -dilation, total // 2)
            places = b.map("floor_div", "i64", scaled, stride)
            places = b.map("select", "i64", b.map("rem", "i64", scaled, stride), -1, places)
            x = take_or_fill(b, x, dim, places, 0)
        else:
            x = _padded(b, x, dim, total // 2, total - total // 2)
            x = b.gather(x, dim, [places_of(b, count, stride, taps, dilation, 0)])
    return x


def _outputs_first(b: Builder, weight: Value, groups: int) -> Value:
    """A transposed convolution stores its weight as [inputs, outputs of a group, taps...]."""
    inputs, outputs, *kernel = weight.shape
    x = reshape(b, weight, (groups, inputs // groups, outputs, math.prod(kernel)))
    return reshape(b, b.transpose(x, [0, 2, 1, 3]), (groups * outputs, inputs // groups, *kernel))


@translates(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution", INFERENCE
)
def _convolve(b: Builder, c: Call) -> Value:
    if not all(map(is_static, c.weight.shape)):
        raise UnsupportedError("with a kernel of a dynamic size")
    is_transposed = c.transposed or "transpose" in c.op
    if not is_transposed:
        with suppress(UnsupportedError):
            patches: Value = TRANSLATORS[c.op](b, c)
            return patches
    x = _windows(b, c, is_transposed)
    weight = _outputs_first(b, c.weight, c.groups) if is_transposed else c.weight
    outputs, *window = weight.shape
    channels = c.x.rank - len(window)
    batch, places = range(channels), range(channels + 1, x.rank, 2)
    x = b.transpose(x, [*batch, *places, channels, *range(channels + 2, x.rank, 2)])
    rows, width = x.shape[: -len(window)], math.prod(window)
    if c.groups == 1:
        weight = reshape(b, weight, (outputs, width))
        y = b.linear(reshape(b, x, (*rows, width)), weight, *filter(None, [c.bias]))
    else:
        weight = reshape(b, weight, (c.groups, outputs // c.groups, width))
        y = b.matmul(weight, reshape(b, x, (*rows, c.groups, width, 1)))
        y = reshape(b, y, (*rows, outputs))
        y = b.map("add", y.dtype, y, c.bias) if c.bias else y
    return b.transpose(y, [*batch, y.rank - 1, *range(channels, y.rank - 1)])
