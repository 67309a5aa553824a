"""Runs what a `kerf.foreign` stands for: an op of PyTorch's, as itself, on this replica's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from kerf.errors import KerfError
from kerf.training import collectives
from kerf.training.boxes import select
from kerf.training.context import Context
from kerf.training.losses import CrossEntropy
from kerf.training.ops import Op, Run

# What an op does with the batch's rows: it treats them one by one or has none, it sums or averages
# over them, or it needs them all.
RowUse = Literal["apart", "sum", "mean", "whole"]


@dataclass(frozen=True)
class Operand:
    """Stands in an op's arguments for a tensor, or for a number of this type."""

    index: int
    number: type | None = None


class Rows(NamedTuple):
    """Dimension `dim` of a tensor is `outer` times the rows, times anything."""

    dim: int
    outer: Any = 1


@dataclass
class Call:
    """`arguments` are by name, in order. Sizes of the batch are whole unless it is "apart"."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    row_use: RowUse = "apart"
    # For the operands and the results that are split by rows, by their numbers.
    operand_rows: dict[int, Rows] = field(default_factory=dict)
    result_rows: dict[int, Rows] = field(default_factory=dict)
    is_random: bool = False
    # Whether a result has tokens or rows.
    follows_batch: bool = False
    loss: CrossEntropy | None = None
    # The module's own torch.autograd.Function.
    has_own_backward: bool = False

    def bind(self, context: Context, operands: Sequence[Tensor]) -> dict[str, Any]:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                x = operands[leaf.index]
                return leaf.number(x) if leaf.number else x.to(context.device)
            return context.device if isinstance(leaf, torch.device) else leaf

        return pytree.tree_map(fill, self.arguments)  # type: ignore[no-any-return]


def _replicas(context: Context, op: Op, other_sizes: Sequence[int]) -> Any:
    """Their group, for a tensor that must have these sizes on each."""
    group = context.ranks.group(context.ranks.along("dp"))
    if context.is_ragged:
        every: list[Any] = [None] * group.size()
        dist.all_gather_object(every, [*other_sizes], group)
        if any(own != every[0] for own in every):
            raise KerfError(f"{op.name} combines the replicas' rows, so pad all to one size")
    return group


def _by_rows(x: Tensor, rows: Rows, operands: Sequence[Tensor], count: int) -> Tensor:
    outer = int(operands[rows.outer.index]) if isinstance(rows.outer, Operand) else rows.outer
    return torch.unflatten(x, rows.dim, (outer, count, x.shape[rows.dim] // (outer * count)))


def _gather_rows(context: Context, op: Op, x: Tensor, dim: int, counts: list[int]) -> Tensor:
    group = _replicas(context, op, x.shape[:dim] + x.shape[dim + 1 :])
    return collectives.with_adjoint(
        x,
        lambda own: collectives.all_gather(own, dim, counts, group)(),
        lambda gradient: collectives.reduce_scatter(gradient, dim, counts, group)(),
    )


def _sum_over_replicas(context: Context, op: Op, x: Tensor) -> Tensor:
    if not context.row_counts:
        return x
    add = partial(collectives.summed, group=_replicas(context, op, x.shape))
    return collectives.with_adjoint(x, add, add)


def reduce_rows(context: Context, op: Op, total: Tensor, count: Tensor | int | None) -> Tensor:
    """The whole batch's sum or, with a count, its mean. One of nothing is NaN, with no gradient."""
    wide = total.float() if total.dtype in (torch.bfloat16, torch.float16) else total
    result = _sum_over_replicas(context, op, wide)
    if count is not None:
        own = torch.as_tensor(count, dtype=torch.float64, device=context.device).detach()
        whole = _sum_over_replicas(context, op, own)
        result = result / whole.where(whole != 0, 1) + torch.where(whole != 0, 0, torch.nan)
    return result.to(total.dtype)


def _reduce(context: Context, op: Op, call: Call, arguments: dict[str, Any]) -> Tensor:
    x, target = arguments["self"], arguments.get("target")
    if call.row_use == "sum":
        return reduce_rows(context, op, call.function(**arguments), None)
    if target is None:
        return reduce_rows(context, op, call.function(**arguments) * x.numel(), x.numel())
    count: Any = (
        torch.broadcast_shapes(x.shape, target.shape).numel() if x.ndim == target.ndim else 0
    )
    if "ignore_index" in arguments and target.is_floating_point():
        count //= x.shape[1]
    elif "ignore_index" in arguments:
        counted, weight = target[target != arguments["ignore_index"]], arguments["weight"]
        count = len(counted) if weight is None else weight[counted].sum()
    return reduce_rows(context, op, call.function(**arguments | {"reduction": 2}), count)


def _as_tensors(results: Any) -> list[Tensor]:
    leaves = (leaf for leaf in pytree.tree_leaves(results) if leaf is not None)
    return [
        torch.tensor(leaf, dtype=torch.float64)
        if isinstance(leaf, float)
        else torch.as_tensor(leaf)
        for leaf in leaves
    ]


def _with_whole_gradients(context: Context, call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    """A backward pass that the module wrote may clip, and so cannot take a rank's term alone."""
    ranks = context.ranks
    shares = [
        collectives.with_adjoint(x, Tensor.clone, lambda own: own / ranks.count) for x in operands
    ]
    add = partial(collectives.summed, group=ranks.group()) if ranks.count > 1 else Tensor.clone
    results = _as_tensors(call.function(**call.bind(context, shares)))
    return [collectives.with_adjoint(x, Tensor.clone, add) for x in results]


def _drop_shared(op: Op, x: Tensor, p: float) -> Tensor:
    """Ranks whose parts overlap each draw the whole mask."""
    place = op.settings["place"]
    shape = [
        own if size is None else size for own, size in zip(x.shape, place["shape"], strict=True)
    ]
    box = [
        None if size is None else own
        for own, size in zip(place["ranges"], place["shape"], strict=True)
    ]
    return x * select(functional.dropout(x.new_ones(shape), p), box)


def run_call(op: Op, call: Call) -> Run:
    overlaps = op.settings.get("place", {}).get("overlaps")

    def run(context: Context, *given: Tensor) -> list[Tensor]:
        operands, counts = list(given), context.row_counts
        replica, gathers = context.ranks.index("dp"), call.row_use == "whole"
        if call.is_random:
            numbers = [*context.batch_numbers] if call.follows_batch and not gathers else []
            context.reseed(
                op.settings["id"], *numbers, *([] if overlaps else op.seed_numbers(context))
            )
            if overlaps:
                return [_drop_shared(op, given[0], call.arguments["p"])]
        for index, rows in call.operand_rows.items() if counts and gathers else ():
            assert counts
            own = _by_rows(given[index], rows, given, counts[replica])
            operands[index] = _gather_rows(context, op, own, rows.dim + 1, counts).flatten(
                rows.dim, rows.dim + 2
            )
        if call.row_use in ("sum", "mean") and counts:
            return [_reduce(context, op, call, call.bind(context, operands))]
        if call.has_own_backward:
            results = _with_whole_gradients(context, call, operands)
        else:
            results = _as_tensors(call.function(**call.bind(context, operands)))
        for index, rows in call.result_rows.items() if counts and gathers else ():
            assert counts
            whole = _by_rows(results[index], rows, given, sum(counts))
            results[index] = whole.split(counts, rows.dim + 1)[replica].flatten(
                rows.dim, rows.dim + 2
            )
        return results

    return run
