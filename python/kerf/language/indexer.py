"""Marks the indexer of sparse attention, and finds the queries and keys behind its scores."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kerf.language import hooks
from kerf.language.evaluation import shape_of
from kerf.pytorch.builder import UnsupportedError
from kerf.pytorch.walk import aten_name

_CASTS = ("to", "_to_copy", "clone", "alias", "contiguous")


class _Marks:
    """Each method has the signature of the function that it replaces."""

    def __init__(self) -> None:
        # Of the keys that await their selection.
        self._group_size = 0

    def _prepare(self, group_size: int, others: dict[str, Any]) -> None:
        hooks.refuse_unknown("an indexer", others)
        if self._group_size:
            raise UnsupportedError("keys that are pooled for something other than an indexer")
        self._group_size = group_size

    def keys(self, keys: Tensor, attention_mask: Tensor, **others: Any) -> Tensor:
        self._prepare(1, others)
        return keys

    def groups(
        self, states: Tensor, attention_mask: Tensor, group_size: int, **others: Any
    ) -> tuple[Tensor, None]:
        """For every token, the group that would end with it. Only whole groups are ever picked."""
        self._prepare(group_size, others)
        return torch.stack([hooks.delayed(states, by) for by in range(group_size)][::-1], 2), None

    def select(
        self, scores: Tensor, attention_mask: Tensor, budget: int, group_size: int = 1,
        include_tail: bool = True, **others: Any,
    ) -> Any:  # fmt: skip
        hooks.refuse_unknown("an indexer", others | {"no tail": not include_tail or None})
        if self._group_size != group_size or budget < group_size:
            raise UnsupportedError("an indexer whose keys or budget do not match its groups")
        self._group_size = 0
        return hooks.select_keys(scores, (budget // group_size + 1) * group_size - 1, group_size)


def _picks_alike(select: Any, group_size: int) -> bool:
    """Each model has a copy of its own of the function, which may have been changed."""
    length, wanted = 11, 2
    scores = (
        torch.rand(length, length // group_size, generator=torch.Generator().manual_seed(0)) - 0.5
    )
    sizes = [wanted * group_size, *[group_size] * (group_size > 1)]
    picked = select(scores[None], torch.arange(length + 1)[None], *sizes)[0]
    for position, row in enumerate(picked.tolist()):
        whole = (position + 1) // group_size
        best = scores[position, :whole].topk(min(wanted, whole)).indices.tolist()
        keys = {key for key in range(position + 1) if key // group_size in (*best, whole)}
        if set(row) - {-1} != keys:
            return False
    return True


def functions_for(code: ModuleType) -> dict[str, Any]:
    marks, functions = _Marks(), dict[str, Any]()
    for select, prepare, mark, group_size in (
        ("select_indexer_tokens", "prepare_indexer_keys", marks.keys, 1),
        ("select_compression_indices", "prepare_compression_groups", marks.groups, 3),
    ):
        if hasattr(code, select) and _picks_alike(getattr(code, select), group_size):
            # Attention also gets the indices themselves.
            functions |= {
                select: marks.select,
                prepare: mark,
                "build_attention_mask_from_topk": lambda *_, **__: None,
            }
    return functions


@dataclass(frozen=True)
class Indexer:
    """The scores rank keys as the sum over the heads of `weights * relu(query @ key)` does."""

    query: Node
    key: Node
    weights: Node | None


def _before(node: Any, *names: str) -> Any:
    while aten_name(node) in (*_CASTS, *names):
        node = node.args[0]
    return node


def _before_scaling(node: Any) -> Any:
    node = _before(node, "squeeze")
    factor = node.args[1] if aten_name(node) in ("mul", "div") and not node.kwargs else None
    return _before_scaling(node.args[0]) if isinstance(factor, int | float) and factor > 0 else node


def find_indexer(scores: Node) -> Indexer | None:
    total, length = _before_scaling(scores), shape_of(scores)[-1]
    if aten_name(total) == "matmul":
        weights, terms = total.args
    elif aten_name(total) == "sum" and total.args[1:2] in (([-2],), ([2],)):
        weights, terms = None, total.args[0]
    else:
        return None
    rectified = _before_scaling(terms)
    product = _before_scaling(rectified.args[0]) if aten_name(rectified) == "relu" else None
    if product is None or aten_name(product) != "matmul" or len(shape_of(product)) != 4:
        return None
    query, key = product.args
    *_, heads, size = shape_of(query)
    expected = [
        (query, [1, length, heads, size]),
        (key, [1, 1, size, length]),
        (weights, [1, length, 1, heads]),
    ]
    if any(own is not None and shape_of(own) != shape for own, shape in expected):
        return None
    return Indexer(_before(query), _before(key, "transpose", "unsqueeze"), weights)
