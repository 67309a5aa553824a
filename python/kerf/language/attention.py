"""Finds attention that a model writes by hand, and reads every mask as a function of positions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from kerf.language.evaluation import Known, Row, Run, shape_of, token_dims
from kerf.pytorch.builder import UnsupportedError
from kerf.pytorch.walk import aten_name

_PRODUCTS = ("matmul", "bmm", "baddbmm")
_COPIES = (
    "to",
    "_to_copy",
    "type_as",
    "dropout",
    "clone",
    "alias",
    "view",
    "reshape",
    "_unsafe_view",
    "expand",
)
# The oldest models mask with -10,000, which the softmax also turns into exactly 0.
_MASKED = -9000
_SEES_LATER = "in which tokens see later ones"

# From a length and a query's position to what is added to its scores, as [heads or 1, keys].
Bias = Callable[[int, int], torch.Tensor]


@dataclass(frozen=True)
class Mask:
    window: int = 0
    is_chunked: bool = False
    slopes: tuple[float, ...] = ()
    # Whether it adds something to all the scores of a query, which matters only beside a sink.
    is_shifted: bool = False

    def first_key(self, query: int) -> int:
        if not self.window:
            return 0
        return query - query % self.window if self.is_chunked else max(query + 1 - self.window, 0)


def _read_row(bias: Bias, slopes: torch.Tensor, length: int, query: int) -> tuple[int, bool]:
    """The query's first key, and whether its scores are shifted."""
    row = bias(length, query)
    own = row[:, query : query + 1]
    distances = torch.arange(-query, length - query)
    rest = row - own - slopes[:, None] * distances if slopes.any() else row - own
    is_masked = rest <= _MASKED
    if not is_masked[:, query + 1 :].all():
        raise UnsupportedError(_SEES_LATER)
    first = int(is_masked[0, :query].sum())
    slack = 1e-6 * (1 + own.abs() + slopes[:, None].abs() * (query - first))
    if not (is_masked[:, :first].all() and (rest[:, first : query + 1].abs() <= slack).all()):
        raise UnsupportedError("with a mask or bias other than a window, chunks and exact ALiBi")
    return first, bool(own.any())


def read_mask(bias: Bias, context: int) -> Mask:
    """Takes the mask's form from a few queries, and checks it on others."""
    near = bias(2, 1)
    slopes = (near[:, 1] - near[:, 0]).nan_to_num(math.inf, math.inf)
    slopes = slopes.where(slopes < -_MASKED, 0)
    read = cache(lambda length, query: _read_row(bias, slopes, length, query))
    last = context - 1
    first = read(context, last)[0]
    candidates = [Mask()]
    if first > 0:
        # The chunk before the last one ends just before it.
        chunk = first - read(context, first - 1)[0]
        candidates = [Mask(context - first), Mask(chunk, is_chunked=True)]
    for mask in candidates:
        edges = [mask.window * times + step for times in (1, 2) for step in (-1, 0)]
        queries = {0, 1, last // 3, last // 2, last - 1, last, *edges}
        rows = [(context, query) for query in queries if 0 <= query <= last]
        rows += [(length, length - 1) for length in (2, 5, 18) if length < context]
        if all(read(*row)[0] == mask.first_key(row[1]) for row in rows):
            shifted = any(read(*row)[1] for row in rows)
            return Mask(
                mask.window,
                mask.is_chunked,
                tuple(slopes.tolist()) if slopes.any() else (),
                shifted,
            )
    raise UnsupportedError("with a mask other than a window or chunks")


class Masks:
    def __init__(self, known: Known, context: int) -> None:
        self._known, self._context = known, max(context, 2)
        self._run = cache(lambda length: Run(known, length))
        self.of_hook = cache(self._of_hook)

    def _of_hook(self, mask: Node | None) -> Mask:
        if mask is None:
            raise UnsupportedError(_SEES_LATER)
        if mask not in self._known:
            raise UnsupportedError("with a mask that depends on the tokens or the weights")

        def bias(length: int, query: int) -> torch.Tensor:
            row: torch.Tensor = Row(self._run(length), query, {})(mask).reshape(-1, length)
            return torch.where(row, 0.0, -math.inf) if row.dtype == torch.bool else row

        return read_mask(bias, self._context)

    def of_scores(self, product: Node, scores: Node) -> tuple[float, Mask]:
        """The scale and the mask by which `scores` follow from the products of queries and keys."""

        def scores_if(value: float, length: int, query: int) -> torch.Tensor:
            def products(row: Row) -> Any:
                own = torch.full((), value, dtype=torch.float64)
                if aten_name(product) == "baddbmm":
                    factors: Any = product.kwargs
                    beta, alpha = factors.get("beta", 1), factors.get("alpha", 1)
                    own = own * alpha + (row(product.all_input_nodes[0]) * beta if beta != 0 else 0)
                return own.expand(*row.whole.shape(product)[:-2], 1, length)

            row: torch.Tensor = Row(self._run(length), query, {product: products})(scores)
            return row.reshape(-1, length)

        zero, *others = (scores_if(value, 2, 1)[:, 1] for value in (0, 1, -1000, 1000))
        scale = float(others[0][0] - zero[0])
        changes = torch.stack(others) - zero
        if not torch.allclose(changes, scale * torch.tensor([[1.0], [-1000], [1000]]).double()):
            raise UnsupportedError("whose scores are more than scaled and masked")
        return scale, read_mask(lambda *row: scores_if(0, *row), self._context)


@dataclass(frozen=True)
class WrittenOut:
    """`result` is softmax(scores) @ value, and `scores` follow from `product`."""

    product: Node
    scores: Node
    value: Node
    result: Node


def find_written_out(softmax: Node, known: Known) -> WrittenOut | None:
    rank = len(shape_of(softmax))
    if aten_name(softmax) not in ("softmax", "_softmax") or token_dims(softmax) != [
        rank - 2,
        rank - 1,
    ]:
        return None
    scores, dim = softmax.args[:2]
    product: Any = scores
    while aten_name(product) not in _PRODUCTS and len(inputs := known.unknown_inputs(product)) == 1:
        product = inputs[0]
    weights = result = softmax
    while aten_name(result) in (*_COPIES, "softmax", "_softmax"):
        users = [user for user in result.users if not str(aten_name(user)).startswith("_assert")]
        if len(users) != 1 or (result is not softmax and aten_name(result) not in _COPIES):
            return None
        weights, result = result, users[0]
    is_whole = aten_name(product) in _PRODUCTS and aten_name(result) in _PRODUCTS[:2]
    if not is_whole or result.args[0] is not weights or dim not in (-1, rank - 1):
        return None
    return WrittenOut(product, scores, result.args[1], result)  # type: ignore[arg-type]


@dataclass(frozen=True)
class RelativeBias:
    """A query adds `table[distance]`, times its `factors`, to the score of a key that near."""

    table: Node
    factors: list[Node]


def find_relative_bias(bias: Any, known: Known, context: int) -> RelativeBias | None:
    factors = []
    while aten_name(bias) in ("to", "_to_copy", "mul") and len(known.unknown_inputs(bias)) == 1:
        (source,) = known.unknown_inputs(bias)
        factors += [own for own in bias.args[:2] if own is not source and aten_name(bias) == "mul"]
        bias = source
    gather = bias
    while aten_name(gather) != "gather" and len(inputs := known.unknown_inputs(gather)) == 1:
        gather = inputs[0]
    if aten_name(gather) != "gather" or any(
        isinstance(own, Node) and shape_of(own)[-1:] not in ([], [1]) for own in factors
    ):
        return None
    table, dim, index = gather.args
    if (
        dim not in (-1, 3)
        or index not in known
        or token_dims(table) != [2]
        or len(shape_of(table)) != 4
    ):
        return None
    reach, length = shape_of(table)[-1], max(context, 2)
    run = Run(known, length)
    for query in {0, 1, min(reach, length - 1), length // 2, length - 1}:
        distances = query - torch.arange(query + 1)
        for sign in (1.0, -1000.0):
            marks = {gather: lambda row, sign=sign: sign * (1 + row(index)).double()}
            got = Row(run, query, marks)(bias)[..., : query + 1]
            if not (
                got == torch.where(distances < reach, sign * (1 + distances).double(), 0)
            ).all():
                return None
    return RelativeBias(table, factors)
