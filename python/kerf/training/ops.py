"""The dialect's ops in PyTorch. Each function takes an op, and returns what runs it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kerf.errors import KerfError
from kerf.training.boxes import Runs, select
from kerf.training.context import TYPES, Context

# Takes a Context and the operands, and returns a tensor or a sequence of them. Constants and sizes
# stay on the CPU, as tensors of no dimensions.
Run = Callable[..., Any]


@dataclass
class Op:
    """As `kerf-translate --export-training` describes it, with the descriptions of its values."""

    kind: str
    name: str
    settings: dict[str, Any]
    operands: list[dict[str, Any]]
    results: list[dict[str, Any]]

    @property
    def dtype(self) -> torch.dtype:
        return TYPES[self.results[0]["type"]]

    @property
    def shape(self) -> list[Any]:
        """With None for a dynamic size."""
        return self.results[0]["shape"]  # type: ignore[no-any-return]

    def seed_numbers(self, context: Context) -> list[int]:
        """Equal on the ranks that hold the same part of its result."""
        numbers = [run[0] for runs in self.settings["place"]["ranges"] for run in runs[:1]]
        shared = (axis for axis in ("cp", "tp") if self.results[0][f"along_{axis}"])
        return [*numbers, *map(context.ranks.index, shared)]


OPS: dict[str, Callable[[Op], Run]] = {}


def runs(kinds: str) -> Callable[[Callable[[Op], Run]], Callable[[Op], Run]]:
    def register(make: Callable[[Op], Run]) -> Callable[[Op], Run]:
        OPS.update(dict.fromkeys(kinds.split(), make))
        return make

    return register


def _filled(shape: Sequence[int | None], sizes: Sequence[Any]) -> list[int]:
    given = iter(sizes)
    return [int(next(given)) if size is None else size for size in shape]


@runs("constant weight")
def _constant(op: Op) -> Run:
    numbers = op.settings["value" if op.kind == "constant" else "values"]
    numbers = [float(own) if isinstance(own, str) else own for own in numbers]
    values = torch.tensor(numbers, dtype=op.dtype).view(op.settings.get("stored_shape", op.shape))
    values = select(values, op.settings.get("slice"))
    return lambda context: values.to(context.device) if values.ndim else values


@runs("dim")
def _dim(op: Op) -> Run:
    return lambda _, x: torch.tensor(x.shape[op.settings["dim"]])


@runs("iota")
def _iota(op: Op) -> Run:
    return lambda context, *sizes: torch.arange(_filled(op.shape, sizes)[0], device=context.device)


@runs("require")
def _require(op: Op) -> Run:
    def check(_: Context, holds: Tensor) -> list[Tensor]:
        if not holds:
            raise KerfError(op.settings["message"])
        return []

    return check


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "convert": lambda x: x, "floor_div": torch.floor_divide, "rem": torch.remainder,
    "min": torch.minimum, "max": torch.maximum, "and": torch.bitwise_and, "or": torch.bitwise_or,
    "xor": torch.bitwise_xor, "select": lambda holds, x, y: torch.where(holds.bool(), x, y),
    "pow": lambda x, y: x ** (y.item() if y.is_cpu and not (y.ndim or y.requires_grad) else y),
}  # fmt: skip


@runs("map")
def _map(op: Op) -> Run:
    name, dtype = op.settings["function"], op.dtype
    function = _FUNCTIONS.get(name) or getattr(torch, name)
    keeps_types = name in ("convert", "eq", "ne", "lt", "le", "select")
    has_floats = any(TYPES[own["type"]].is_floating_point for own in (*op.operands, *op.results))
    wide = torch.float32 if has_floats else torch.int64

    def widened(x: Tensor) -> Tensor:
        # A number with no dimensions would take the type of the other operand.
        stays = x.is_floating_point() and (x.dtype == dtype or not x.ndim)
        return x if keeps_types or stays else x.to(wide)

    return lambda _, *operands: function(*map(widened, operands)).to(dtype)


@runs("add mul matmul")
def _binary(op: Op) -> Run:
    function = getattr(torch, op.kind)
    return lambda _, left, right: function(left, right)


@runs("scale")
def _scale(op: Op) -> Run:
    return lambda _, x: x * float(op.settings["factor"])


@runs("activation")
def _activation(op: Op) -> Run:
    name = op.settings["function"]
    is_approximate = name == "gelu_tanh"
    function = partial(functional.gelu, approximate="tanh") if is_approximate else None
    return lambda _, x: (function or getattr(functional, name))(x)


@runs("linear")
def _linear(op: Op) -> Run:
    is_transposed = "transposed" in op.settings
    return lambda _, x, weight, *bias: functional.linear(
        x, weight.T if is_transposed else weight, *bias
    )


@runs("embedding")
def _embedding(op: Op) -> Run:
    first, rows = op.settings.get("first_row", 0), op.settings["place"]["shape"][0]

    def look_up(_: Context, table: Tensor, ids: Tensor) -> Tensor:
        if (outside := ids[(ids < 0) | (ids >= rows)]).numel():
            raise KerfError(f"{op.name} has {rows} rows, and so none for the id {int(outside[0])}")
        if len(table) == rows:
            return functional.embedding(ids, table)
        if not len(table):
            return table.new_zeros((*ids.shape, table.shape[1]))
        own = (ids - first).clamp(0, len(table) - 1)
        return functional.embedding(own, table).masked_fill((own != ids - first)[..., None], 0)

    return look_up


def _with_affine(op: Op, x: Tensor, affine: Sequence[Tensor]) -> Tensor:
    """`x` is f32."""
    if affine:
        x = x * (affine[0].float() + 1 if "plus_one" in op.settings else affine[0])
    return (x + affine[1] if len(affine) > 1 else x).to(op.dtype)


@runs("rms_norm layer_norm")
def _norm(op: Op) -> Run:
    norm = partial(getattr(functional, op.kind), eps=op.settings["epsilon"])

    def normalise(_: Context, x: Tensor, *affine: Tensor) -> Any:
        if "plus_one" in op.settings or (op.kind == "rms_norm" and len(affine) > 1):
            return _with_affine(op, norm(x.float(), x.shape[-1:]), affine)
        return norm(x, x.shape[-1:], *affine)

    return normalise


@runs("sum_squares")
def _sum_squares(op: Op) -> Run:
    return lambda _, x: x.float().square().sum(-1, keepdim=True)


def _inverse_root(op: Op, squares: Tensor) -> Tensor:
    return torch.rsqrt(squares / op.settings["size"] + op.settings["epsilon"])


@runs("rms_scale")
def _rms_scale(op: Op) -> Run:
    return lambda _, x, squares, *affine: _with_affine(op, x * _inverse_root(op, squares), affine)


@runs("group_norm")
def _group_norm(op: Op) -> Run:
    size = op.settings["size"]

    def normalise(_: Context, x: Tensor) -> Tensor:
        groups = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
        return functional.rms_norm(groups, (size,), eps=op.settings["epsilon"]).flatten(-2)

    return normalise


def _indices(held: Runs) -> Tensor:
    return torch.tensor([index for run in held for index in range(*run)], dtype=torch.int64)


@runs("group_squares group_scale")
def _split_group_norm(op: Op) -> Run:
    groups = _indices(op.settings["features"]) // op.settings["size"]

    def add_squares(_: Context, x: Tensor) -> Tensor:
        zeros = x.new_zeros((*x.shape[:-1], op.shape[-1]), dtype=op.dtype)
        return zeros.index_add(-1, groups.to(x.device), x.float().square())

    def scale(_: Context, x: Tensor, squares: Tensor) -> Tensor:
        return (x * _inverse_root(op, squares)[..., groups]).to(op.dtype)

    return scale if op.kind == "group_scale" else add_squares


@runs("rotary")
def _rotary(op: Op) -> Run:
    settings = op.settings
    count, scale = len(settings["frequencies"]), settings.get("scale", 1.0)

    def find_factors(context: Context, positions: Tensor) -> list[Tensor]:
        is_long = "long_after" in settings and context.tokens.span > settings["long_after"]
        frequencies = tuple(settings["long_frequencies" if is_long else "frequencies"])
        if (key := (frequencies, scale, op.dtype, len(positions))) not in context.tables:
            angles = positions[..., None, None] * torch.tensor(frequencies, device=context.device)
            context.tables[key] = [
                (own * scale).to(op.dtype) for own in (angles.cos(), angles.sin())
            ]
        return context.tables[key]  # type: ignore[no-any-return]

    def rotate(context: Context, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = find_factors(context, positions)
        first, second, rest = x.split([count, count, x.shape[-1] - 2 * count], -1)
        if "interleaved" in settings:
            first, second = torch.unflatten(x[..., : 2 * count], -1, (count, 2)).unbind(-1)
        turned = [first * cos - second * sin, second * cos + first * sin]
        if "interleaved" in settings:
            turned = [torch.stack(turned, -1).flatten(-2)]
        return torch.cat([*turned, rest], -1)

    return rotate


@runs("rotate")
def _rotate(op: Op) -> Run:
    def rotate(_: Context, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * cos + torch.cat([-second, first], -1) * sin).to(op.dtype)

    return rotate


@runs("reduce")
def _reduce(op: Op) -> Run:
    kind = op.settings["kind"]
    function = getattr(torch, f"a{kind}" if kind in ("max", "min") else kind)
    return lambda _, x: function(x, op.settings["dim"], keepdim=True).to(op.dtype)


@runs("cumsum softmax")
def _along(op: Op) -> Run:
    return lambda _, x: getattr(x, op.kind)(op.settings["dim"]).to(op.dtype)


@runs("reshape")
def _reshape(op: Op) -> Run:
    dynamic = [dim for dim, size in enumerate(op.operands[0]["shape"]) if size is None]
    return lambda context, x: x.to(context.device).reshape(
        _filled(op.shape, [x.shape[dim] for dim in dynamic])
    )


@runs("flatten")
def _flatten(op: Op) -> Run:
    dim = op.settings["dim"]
    return lambda _, x: x.flatten(dim, dim + x.ndim - len(op.shape))


@runs("unflatten")
def _unflatten(op: Op) -> Run:
    dim = op.settings["dim"]
    factors = op.shape[dim : dim + len(op.shape) - len(op.operands[0]["shape"]) + 1]

    def unflatten(_: Context, x: Tensor, *sizes: Tensor) -> Tensor:
        first = x.shape[dim] // max(math.prod(_filled(factors, [1, *sizes])), 1)
        return torch.unflatten(x, dim, _filled(factors, [first, *sizes]))

    return unflatten


@runs("broadcast")
def _broadcast(op: Op) -> Run:
    given = op.operands[0]["shape"]
    before = [1] * (len(op.shape) - len(given)) + given
    shape = [-1 if own is None else size for own, size in zip(before, op.shape, strict=True)]
    return lambda context, x, *sizes: x.to(context.device).expand(_filled(shape, sizes))


@runs("transpose")
def _transpose(op: Op) -> Run:
    return lambda _, x: x.permute(op.settings["permutation"])


@runs("split")
def _split(op: Op) -> Run:
    dim = op.settings["dim"]
    return lambda _, x: x.split([part["shape"][dim] for part in op.results], dim)


@runs("concat")
def _concat(op: Op) -> Run:
    return lambda _, *parts: torch.cat(parts, op.settings["dim"])


@runs("slice")
def _slice(op: Op) -> Run:
    return lambda _, x: select(x, [None] * op.settings["dim"] + [op.settings["ranges"]])


@runs("gather")
def _gather(op: Op) -> Run:
    before = [slice(None)] * op.settings["dim"]
    return lambda _, x, *indices: x[(*before, *indices)]


@runs("top_k")
def _top_k(op: Op) -> Run:
    return lambda _, x: x.topk(op.shape[-1]).indices


@runs("scatter")
def _scatter(op: Op) -> Run:
    return lambda _, x, at: x.new_zeros((*x.shape[:-1], op.shape[-1])).scatter_add(-1, at.long(), x)


@runs("take_along")
def _take_along(op: Op) -> Run:
    def take(context: Context, *operands: Tensor) -> Tensor:
        x, at = (own.to(context.device)[(None,) * (len(op.shape) - own.ndim)] for own in operands)
        dim = op.settings["dim"]
        return x.take_along_dim(torch.where(at < 0, at + x.shape[dim], at).long(), dim)

    return take


@runs("share")
def _share(op: Op) -> Run:
    along_cp = op.operands[0]["along_cp"]
    return lambda context, x: context.share(x, op.settings["axis"], along_cp=along_cp)
