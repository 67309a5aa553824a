"""Mixtures of experts in PyTorch, which compute only the chosen experts.

A value for each token and expert is held as [choices, 1, ...], in the order of the experts. The ops
between a dispatch and its combine then run as they are, as if each choice were a token.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kerf.training.context import Context
from kerf.training.ops import OPS, Op, Run, runs


def _choices(context: Context, gates: Tensor, number: int | None) -> Any:
    """The token and the expert of each, and each expert's count. `number` is that of the gates."""
    if number is None or ("choices", number) not in context.tables:
        is_chosen = gates.flatten(0, -2) != 0
        experts, tokens = is_chosen.T.nonzero(as_tuple=True)
        context.tables["choices", number] = tokens, experts, is_chosen.sum(0).tolist()
    return context.tables["choices", number]


def _multiply(op: Op, rows: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    matrices = weight if "transposed" in op.settings else weight.mT
    if not counts:
        return rows.new_zeros((0, matrices.shape[-1]))
    # To unbind the transposed matrices would give a gradient that has to be transposed again.
    pairs = zip(rows.split(counts), weight.unbind(), strict=True)
    return torch.cat([own @ (one if matrices is weight else one.T) for own, one in pairs])


@runs("dispatch")
def _dispatch(op: Op) -> Run:
    number = op.results[0].get("gates")

    def dispatch(context: Context, x: Tensor, weight: Tensor, gates: Tensor) -> Tensor:
        tokens, experts, counts = _choices(context, gates, number)
        rows = _multiply(op, x.flatten(0, -2).index_select(0, tokens), weight, counts)
        if number is not None:
            return rows[:, None]
        dense = rows.new_zeros((*gates.flatten(0, -2).shape, rows.shape[1]))
        return dense.index_put((tokens, experts), rows).view(*gates.shape, rows.shape[1])

    return dispatch


@runs("combine")
def _combine(op: Op) -> Run:
    number = op.operands[0].get("gates")

    def combine(context: Context, x: Tensor, weight: Tensor, gates: Tensor) -> Tensor:
        tokens, experts, counts = _choices(context, gates, number)
        rows = x[:, 0] if number is not None else x.flatten(0, -3)[tokens, experts]
        flat = gates.flatten(0, -2)
        terms = _multiply(op, rows, weight, counts).float() * flat[tokens, experts, None]
        sums = terms.new_zeros((len(flat), terms.shape[1])).index_add(0, tokens, terms)
        return sums.view(*gates.shape[:-1], terms.shape[1]).to(op.dtype)

    return combine


def on_choices(op: Op) -> Run:
    """For an op whose results are for each token and expert."""
    rank, number = len(op.shape), op.results[0]["gates"]

    def as_rows(value: dict[str, Any]) -> dict[str, Any]:
        return value | {"shape": [None, 1, *value["shape"][2:]]} if "gates" in value else value

    run = OPS[op.kind](
        replace(op, operands=[*map(as_rows, op.operands)], results=[*map(as_rows, op.results)])
    )

    def picked(context: Context, x: Tensor) -> Tensor:
        if x.ndim < rank - 1:
            return x
        tokens, experts, _ = context.tables["choices", number]
        x = x[(None,) * (rank - x.ndim)]
        return x[tokens * (x.shape[0] > 1), experts * (x.shape[1] > 1)][:, None]

    return lambda context, *operands: run(
        context,
        *(
            x if "gates" in value else picked(context, x)
            for x, value in zip(operands, op.operands, strict=True)
        ),
    )
