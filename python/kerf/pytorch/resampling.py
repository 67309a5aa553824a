"""Reads an image at other places than its pixels."""

import math
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx import GraphModule

from kerf.errors import KerfError
from kerf.pytorch.arithmetic import nearest_whole
from kerf.pytorch.builder import Builder, UnsupportedError, Value
from kerf.pytorch.reshaping import positions, reshape
from kerf.pytorch.table import INFERENCE, Call, translates
from kerf.pytorch.walk import aten_name, module_of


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
