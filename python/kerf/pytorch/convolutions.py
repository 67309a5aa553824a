"""A convolution as a linear of each window of its input."""

import math

from kerf.pytorch.builder import Builder, UnsupportedError, Value, is_static, spliced
from kerf.pytorch.reshaping import padded, placed_at, reshape, unsqueeze
from kerf.pytorch.table import INFERENCE, TRANSLATORS, Call, side_of, translates
from kerf.pytorch.windows import places_of, pool


def _windows(b: Builder, c: Call) -> Value:
    """As [batch..., channels, place, tap, place, tap, ...]."""
    kernel = c.weight.shape[2:]
    x: Value = c.x
    for side, taps in reversed([*enumerate(kernel)]):
        dim = c.x.rank - len(kernel) + side
        stride, dilation = side_of(c.stride, side, 1), side_of(c.dilation, side, 1)
        if isinstance(c.padding, str):
            total = dilation * (taps - 1) * (c.padding == "same")
        else:
            total = 2 * side_of(c.padding, side, 0)
        x = padded(b, x, dim, (total // 2, total - total // 2))
        x = b.gather(x, dim, [places_of(b, c.result_shape[dim], stride, taps, dilation, 0)])
    return x


def _add_overlaps(b: Builder, c: Call, x: Value, dim: int, side: int) -> Value:
    """From the dimensions [place, tap] at `dim`, to the sum of those that meet in each result."""
    places, taps = x.shape[dim : dim + 2]
    stride, dilation = side_of(c.stride, side, 1), side_of(c.dilation, side, 1)
    count = c.result_shape[side + 2 - c.weight.rank]
    at = unsqueeze(b, b.map("add", "i64", b.iota(count), side_of(c.padding, side, 0)), 1)
    tap = b.iota(taps)
    if dilation == 1:  # Only one tap in each stride can reach a result.
        steps = b.map("mul", "i64", b.iota(math.ceil(taps / stride)), stride)
        tap = b.map("add", "i64", b.map("rem", "i64", at, stride), steps)
    scaled = b.map("sub", "i64", at, b.map("mul", "i64", tap, dilation))
    source = b.map("mul", "i64", b.map("floor_div", "i64", scaled, stride), taps)
    source = b.map(
        "select", "i64", b.map("lt", "i1", tap, taps), b.map("add", "i64", source, tap), -1
    )
    source = b.map("select", "i64", b.map("rem", "i64", scaled, stride), -1, source)
    x = reshape(b, x, spliced(x.shape, dim, [places * taps], 2))
    return pool(b, "sum", x, dim, source)


def _transposed(b: Builder, c: Call) -> Value:
    """A linear of each place gives its share of a window of results."""
    inputs, outputs, *kernel = c.weight.shape
    channels, sides, width = c.x.rank - len(kernel) - 1, len(kernel), outputs * math.prod(kernel)
    x = b.transpose(c.x, [*range(channels), *range(channels + 1, c.x.rank), channels])
    rows = x.shape[:-1]
    if c.groups == 1:
        y = b.matmul(x, reshape(b, c.weight, (inputs, width)))
    else:
        weight = reshape(b, c.weight, (c.groups, inputs // c.groups, width))
        y = b.matmul(reshape(b, x, (*rows, c.groups, 1, inputs // c.groups)), weight)
    y = reshape(b, y, (*rows, c.groups * outputs, *kernel))
    pairs = (dim for side in range(sides) for dim in (channels + side, len(rows) + 1 + side))
    y = b.transpose(y, [*range(channels), len(rows), *pairs])
    for side in range(sides):
        y = _add_overlaps(b, c, y, channels + 1 + side, side)
    return b.map("add", y.dtype, y, placed_at(b, c.bias, channels, y.rank)) if c.bias else y


@translates(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution", INFERENCE
)
def _convolve(b: Builder, c: Call) -> Value:
    if not all(map(is_static, c.weight.shape)):
        raise UnsupportedError("with a kernel of a dynamic size")
    if c.transposed or "transpose" in c.op:
        return _transposed(b, c)
    try:
        patches: Value = TRANSLATORS[c.op](b, c)
        return patches
    except UnsupportedError:
        x = _windows(b, c)
    outputs, *window = c.weight.shape
    channels = c.x.rank - len(window)
    batch, places = range(channels), range(channels + 1, x.rank, 2)
    x = b.transpose(x, [*batch, *places, channels, *range(channels + 2, x.rank, 2)])
    rows, width = x.shape[: -len(window)], math.prod(window)
    if c.groups == 1:
        weight = reshape(b, c.weight, (outputs, width))
        y = b.linear(reshape(b, x, (*rows, width)), weight, *filter(None, [c.bias]))
    else:
        weight = reshape(b, c.weight, (c.groups, outputs // c.groups, width))
        y = b.matmul(weight, reshape(b, x, (*rows, c.groups, width, 1)))
        y = reshape(b, y, (*rows, outputs))
        y = b.map("add", y.dtype, y, c.bias) if c.bias else y
    return b.transpose(y, [*batch, y.rank - 1, *range(channels, y.rank - 1)])
