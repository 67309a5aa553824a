"""Collectives with uneven counts. Each starts at once, and returns a function that awaits it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Pending = Callable[[], Tensor]
# PyTorch 2.13 renamed these.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def even_counts(total: int, ranks: int) -> list[int]:
    """With one more on the first ranks."""
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def _awaiting(work: Any, finish: Pending) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return finish()

    return wait


def _padded(parts: Sequence[Tensor], count: int) -> Tensor:
    """One after the other, each with `count` rows."""
    padded = parts[0].new_zeros((len(parts), count, *parts[0].shape[1:]))
    for place, part in zip(padded, parts, strict=True):
        place[: len(part)] = part
    return padded.flatten(0, 1)


def all_reduce(x: Tensor, group: Any) -> Pending:
    """In place."""
    return _awaiting(dist.all_reduce(x, group=group, async_op=True), lambda: x)


def all_gather(x: Tensor, dim: int, counts: Sequence[int], group: Any) -> Pending:
    most, own = max(counts), x.movedim(dim, 0)
    own = own.contiguous() if len(own) == most else _padded([own], most)
    joined = own.new_empty((len(counts) * most, *own.shape[1:]))

    def finish() -> Tensor:
        if dim == 0 and min(counts) == most:
            return joined
        parts = (joined[rank * most :][:count] for rank, count in enumerate(counts))
        return torch.cat([part.movedim(0, dim) for part in parts], dim).contiguous()

    if not joined.numel():
        return finish
    # As bytes, since no back end has all types.
    whole, part = (tensor.view(-1).view(torch.uint8) for tensor in (joined, own))
    return _awaiting(_ALL_GATHER(whole, part, group=group, async_op=True), finish)


def reduce_scatter(x: Tensor, dim: int, counts: Sequence[int], group: Any) -> Pending:
    most, terms = max(counts), x.movedim(dim, 0)
    terms = terms.contiguous() if min(counts) == most else _padded(terms.split([*counts]), most)
    own = terms.new_empty((most, *terms.shape[1:]))

    def finish() -> Tensor:
        return own[: counts[group.rank()]].movedim(0, dim).contiguous()

    if not own.numel():
        return finish
    return _awaiting(_REDUCE_SCATTER(own, terms, group=group, async_op=True), finish)


def summed(x: Tensor, group: Any) -> Tensor:
    """A new tensor, since autograd may have kept `x` or handed it to others."""
    return all_reduce(x.clone(memory_format=torch.contiguous_format), group)()


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Any, back: Any) -> Any:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.back(*gradients), None, None


def with_adjoint(
    x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
) -> Tensor:
    """`there(x)`, whose gradient goes through `back`."""
    return _WithAdjoint.apply(x, there, back)  # type: ignore[no-any-return, no-untyped-call]
