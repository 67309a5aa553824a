"""A convolution as a linear of each window of its input."""

import math

from kerf.pytorch.builder import Builder, UnsupportedError, Value, is_static, spliced
from kerf.pytorch.reshaping import reshape, unsqueeze
from kerf.pytorch.table import TRANSLATORS, Call, Translator, translates

# Beside the common table, since training leaves these to PyTorch's own kernels.
TABLE: dict[str, Translator] = {}


def _padded(b: Builder, x: Value, dim: int, before: int, after: int) -> Value:
    zero = b.convert(0, x.dtype)
    left, right = (
        [b.broadcast(zero, spliced(x.shape, dim, [n]))] * bool(n) for n in (before, after)
    )
    return b.concat([*left, x, *right], dim) if left or right else x


def _windows(b: Builder, c: Call) -> Value:
    """As [batch..., channels, place, tap, place, tap, ...]."""
    kernel = c.weight.shape[2:]
    x: Value = c.x
    first = x.rank - len(kernel)
    for side, taps in reversed([*enumerate(kernel)]):
        dim, stride, dilation = (
            first + side,
            c.stride[side % len(c.stride)],
            c.dilation[side % len(c.dilation)],
        )
        if isinstance(c.padding, str):
            total = dilation * (taps - 1) * (c.padding == "same")
        else:
            total = 2 * c.padding[side % len(c.padding)]
        x = _padded(b, x, dim, total // 2, total - total // 2)
        starts = unsqueeze(b, b.map("mul", "i64", b.iota(c.result_shape[dim]), stride), 1)
        offsets = b.map("mul", "i64", b.iota(taps), dilation)
        x = b.gather(x, dim, [b.map("add", "i64", starts, offsets)])
    return x


@translates("conv1d conv2d conv3d convolution", TABLE)
def _convolve(b: Builder, c: Call) -> Value:
    if c.transposed or not all(map(is_static, c.weight.shape)):
        raise UnsupportedError("that is transposed, or has a kernel of a dynamic size")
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
