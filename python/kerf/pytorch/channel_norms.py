"""The norms of convolutional stems, whose channels are the second dimension."""

import math
from typing import Any

from kerf.pytorch.builder import Builder, UnsupportedError, Value
from kerf.pytorch.reshaping import placed_at, reshape
from kerf.pytorch.table import INFERENCE, Call, translates


def _with_affine(b: Builder, c: Call, x: Value) -> Any:
    for function, vector in ("mul", c.weight), ("add", c.bias):
        x = b.map(function, "f32", x, placed_at(b, vector, 1, x.rank)) if vector else x
    y = b.convert(x, c.result_dtype)
    return [y, None, None] if len(c.shapes) > 1 else y


def _standardize(b: Builder, centered: Value, variance: Value, epsilon: float) -> Value:
    factor = b.map("rsqrt", "f32", b.map("add", "f32", variance, epsilon))
    return b.map("mul", "f32", centered, factor)


@translates("batch_norm _native_batch_norm_legit_no_training", INFERENCE)
def _batch_norm(b: Builder, c: Call) -> Any:
    if c.training:
        raise UnsupportedError("with the batch's own statistics; call the module's eval() first")
    mean, variance = (placed_at(b, own, 1, c.x.rank) for own in (c.running_mean, c.running_var))
    return _with_affine(b, c, _standardize(b, b.map("sub", "f32", c.x, mean), variance, c.eps))


@translates("group_norm native_group_norm", INFERENCE)
def _group_norm(b: Builder, c: Call) -> Any:
    batch, channels, *sides = c.x.shape
    groups = c.num_groups or c.group
    x = reshape(b, b.convert(c.x, "f32"), (batch, groups, channels // groups * math.prod(sides)))
    centered = b.map("sub", "f32", x, b.reduce("mean", x, 2))
    variance = b.reduce("mean", b.map("mul", "f32", centered, centered), 2)
    return _with_affine(b, c, reshape(b, _standardize(b, centered, variance, c.eps), c.x.shape))
