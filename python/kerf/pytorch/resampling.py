"""Reads an image at other places than its pixels."""

import math
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx import GraphModule

from kerf.errors import KerfError
from kerf.pytorch.arithmetic import nearest_whole
from kerf.pytorch.builder import Builder, UnsupportedError, Value, is_static, spliced
from kerf.pytorch.reshaping import placed_at, positions, reshape, unsqueeze
from kerf.pytorch.table import INFERENCE, Call, translates
from kerf.pytorch.walk import aten_name, module_of
from kerf.pytorch.windows import take_or_fill


def decompositions() -> dict[Any, Any]:
    """PyTorch writes these with gathers and arithmetic too, but not by default."""
    kinds = "nearest2d", "bilinear2d", "trilinear3d", "bicubic2d"
    return dict(get_decompositions([getattr(torch.ops.aten, f"upsample_{own}") for own in kinds]))


def _is_plain(factor: Any, size: Any) -> bool:
    """If a size stays or doubles only by rounding, some of PyTorch's kernels ignore the factor."""
    if not isinstance(factor, int | float):
        return False
    is_exact = float(factor).is_integer() or math.log2(factor).is_integer()
    return is_exact or (isinstance(size, int) and int(size * factor) not in (size, 2 * size))


def check_scale_factors(root: GraphModule) -> None:
    for module in root.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if "upsample" not in (aten_name(node) or "") or not str(node.target).endswith(".vec"):
                continue
            sizes = node.args[0].meta["val"].shape[2:]
            for factor, size in zip(node.args[-1] or (), sizes, strict=False):
                if not _is_plain(factor, size):
                    raise KerfError(
                        f"interpolate in {module_of(node) or 'the module itself'}: for some sizes "
                        f"PyTorch's kernels disagree on a scale_factor of {factor}; give it a size"
                    )


def _neighbours(b: Builder, c: Call, side: int) -> list[tuple[Value, Any]]:
    """The places along one side that each sample reads, with their weights."""
    size, samples = c.x.shape[3 - side], c.grid.shape[:3]
    at = b.map("add", "f32", reshape(b, b.narrow(c.grid, 3, side, 1), samples), 1)
    at = b.map("div", "f32", b.map("mul", "f32", at, size - int(c.align_corners)), 2)
    at = at if c.align_corners else b.map("sub", "f32", at, 0.5)
    if c.padding_mode == 1:
        at = b.map("min", "f32", b.map("max", "f32", at, 0), size - 1)
    if c.interpolation_mode == 1:
        return [(nearest_whole(b, at), 1.0)]
    below = b.map("floor", "f32", at)
    rest = b.map("sub", "f32", at, below)
    return [(below, b.map("sub", "f32", 1, rest)), (b.map("add", "f32", below, 1), rest)]


@translates("grid_sampler grid_sampler_2d", INFERENCE)
def _sample(b: Builder, c: Call) -> Value:
    """Channels come last meanwhile. PyTorch's decomposition would let one NaN pixel reach all
    samples that lie outside."""
    if c.x.rank != 4 or max(c.interpolation_mode, c.padding_mode) > 1:
        raise UnsupportedError("of volumes, bicubic, or with reflection")
    pixels, samples = b.transpose(c.x, [0, 2, 3, 1]), c.grid.shape[:3]
    total, columns = b.tensor(0.0), _neighbours(b, c, 0)
    for row, row_weight in _neighbours(b, c, 1):
        for column, column_weight in columns:
            is_inside = b.tensor(True)
            for place, size in zip((row, column), pixels.shape[1:3], strict=True):
                for ordered in (0, place), (place, size - 1):
                    is_inside = b.map("and", "i1", is_inside, b.map("le", "i1", *ordered))
            places = [
                b.convert(b.map("select", "f32", is_inside, x, 0), "i64") for x in (row, column)
            ]
            read = b.gather(pixels, 0, [positions(b, samples, 0), *places])
            read = b.map("select", "f32", reshape(b, is_inside, (*samples, 1)), read, 0)
            weight = b.broadcast(b.map("mul", "f32", row_weight, column_weight), samples)
            term = b.map("mul", "f32", read, reshape(b, weight, (*samples, 1)))
            total = b.map("add", "f32", total, term)
    return b.transpose(b.convert(total, c.result_dtype), [0, 3, 1, 2])


def _filter(b: Builder, distance: Value, is_cubic: bool) -> Value:
    """A triangle, or Keys' cubic with a = -0.5."""

    def polynomial(*coefficients: float) -> Value:
        total = b.tensor(coefficients[0])
        for own in coefficients[1:]:
            total = b.map("add", "f32", b.map("mul", "f32", total, distance), own)
        return total

    pieces = [(1.5, -2.5, 0.0, 1.0), (-0.5, 2.5, -4.0, 2.0)] if is_cubic else [(-1.0, 1.0)]
    weight = b.tensor(0.0)
    for end, piece in reversed([*enumerate(pieces, 1)]):
        weight = b.map(
            "select", "f32", b.map("lt", "i1", distance, end), polynomial(*piece), weight
        )
    return weight


@translates("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", INFERENCE)
def _antialias(b: Builder, c: Call) -> Value:
    """Where an image shrinks, the filter widens to cover the pixels between the samples."""
    sides = [(dim, c.x.shape[dim], c.result_shape[dim]) for dim in (3, 2)]
    if c.align_corners or not all(is_static(n) for side in sides for n in side):
        raise UnsupportedError("with aligned corners, or of dynamic sizes")
    x, is_cubic = b.convert(c.x, "f32"), "cubic" in c.op
    factors = (c.scale_factors or [c.scales_h, c.scales_w])[::-1]
    for (dim, size, count), factor in zip(sides, factors, strict=True):
        if size == count:
            continue
        step = 1 / factor if factor else size / count
        reach = (1 + is_cubic) * max(step, 1)
        centers = b.map(
            "mul", "f32", b.map("add", "f32", unsqueeze(b, b.iota(count), 1), 0.5), step
        )
        firsts = b.map("floor", "i64", b.map("sub", "f32", centers, reach - 0.5))
        places = b.map("add", "i64", firsts, b.iota(math.ceil(2 * reach) + 1))
        apart = b.map("abs", "f32", b.map("add", "f32", b.map("sub", "f32", places, centers), 0.5))
        weights = _filter(b, b.map("div", "f32", apart, max(step, 1)), is_cubic)
        is_inside = b.map(
            "and", "i1", b.map("le", "i1", 0, places), b.map("lt", "i1", places, size)
        )
        weights = b.map("select", "f32", is_inside, weights, 0)
        weights = b.map("div", "f32", weights, b.reduce("sum", weights, 1))
        taken = take_or_fill(b, x, dim, b.map("select", "i64", weights, places, -1), 0)
        terms = b.map("mul", "f32", taken, placed_at(b, weights, dim, taken.rank))
        x = reshape(b, b.reduce("sum", terms, dim + 1), spliced(x.shape, dim, [count]))
    return b.convert(x, c.result_dtype)
