"""Computes the parts of an export that depend on neither the tokens nor the weights.

Masks, position ids and rotary tables are written in many ways, and their values are all alike.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from kerf.pytorch.builder import UnsupportedError
from kerf.pytorch.walk import aten_name, is_scalar

# These read only the shape of their first operand.
_FILLS = {
    "zeros_like": 0, "ones_like": 1, "empty_like": 0, "full_like": None,
    "new_zeros": 0, "new_ones": 1, "new_empty": 0, "new_full": None,
}  # fmt: skip
_RESHAPES = {"view", "reshape", "_unsafe_view", "expand"}
_ROW_BY_ROW = {
    "to", "_to_copy", "type_as", "clone", "alias", "contiguous", "where", "masked_fill", "rsub",
    "__and__", "__or__", "__invert__", "expand",
}  # fmt: skip
# A mask that can be computed only as a whole may be so long.
_LONGEST_SQUARE = 1 << 13


def shape_of(node: Node) -> list[Any]:
    """With sympy's expressions for the dynamic sizes; empty if it is no tensor."""
    shape = getattr(node.meta.get("val"), "shape", ())
    return [size if isinstance(size, int) else _constant_if_so(size.node.expr) for size in shape]


def _constant_if_so(expression: Any) -> Any:
    return int(expression) if expression.is_Integer else expression


def token_dims(node: Node) -> list[int]:
    return [dim for dim, size in enumerate(shape_of(node)) if not isinstance(size, int)]


def value_inputs(node: Node) -> list[Node]:
    """Without those of which it reads only the shape or the type."""
    name = aten_name(node)
    return node.all_input_nodes[name in _FILLS : 1 if name == "type_as" else None]


class Known:
    """The nodes that follow from the length and from `tables`, the tensors that are not stored."""

    def __init__(
        self, graph: torch.fx.Graph, tables: Mapping[Node, torch.Tensor], dtype: torch.dtype
    ) -> None:
        self.tables, self._nodes = tables, set(tables)
        # The model's own types are computed in float64. Any other rounding is meant.
        self.widened = {
            torch.float32: torch.float64,
            dtype: torch.float64,
            torch.complex64: torch.complex128,
        }
        for node in graph.nodes:
            inputs = value_inputs(node)
            is_marker = getattr(node.target, "namespace", "aten") != "aten"
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            follows = self._nodes.issuperset(inputs) and not is_marker and not is_random
            if node.op == "call_function" and (follows or self._is_size(node)):
                self._nodes.add(node)

    @staticmethod
    def _is_size(node: Node) -> bool:
        return aten_name(node) in ("sym_size", "sym_numel", "sym_stride")

    def __contains__(self, node: Any) -> bool:
        return node in self._nodes

    def unknown_inputs(self, node: Node) -> list[Node]:
        return [each for each in value_inputs(node) if each not in self._nodes]


class Run:
    """Values for one length. `positions` takes the place of every count from 0 to that length, and
    `given` has values for nodes that are not known."""

    def __init__(
        self, known: Known, length: int, positions: torch.Tensor | None = None,
        given: Mapping[Node, torch.Tensor] | None = None,
    ) -> None:  # fmt: skip
        self.known, self.length, self._positions = known, length, positions
        self._values: dict[Node, Any] = dict(given or {})

    def size(self, size: Any) -> Any:
        return (
            size.subs(dict.fromkeys(size.free_symbols, self.length))
            if hasattr(size, "subs")
            else size
        )

    def shape(self, node: Node) -> list[int]:
        return [int(self.size(size)) for size in shape_of(node)]

    def __call__(self, node: Node) -> Any:
        if node not in self._values:
            result = self._compute(node)
            self._values[node] = map_aggregate(result, self._widen)
        return self._values[node]

    def _widen(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return value.to(self._widen(value.dtype))
        return self.known.widened.get(value, value) if isinstance(value, torch.dtype) else value

    def _compute(self, node: Node) -> Any:
        name = aten_name(node)
        example: Any = node.meta.get("val")
        if node in self.known.tables:
            return self.known.tables[node]
        if is_scalar(node):
            if isinstance(example, int | float):
                return example
            kind: Any = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[
                type(example)
            ]
            return kind(self.size(example.node.expr))
        if name in _FILLS:
            fill: Any = _FILLS[name] if _FILLS[name] is not None else map_arg(node.args[-1], self)
            return torch.full((), fill, dtype=self._widen(example.dtype)).expand(self.shape(node))
        result = self.apply(node, self)
        if name == "arange" and self._positions is not None and token_dims(node):
            return result[0] + (result[1] - result[0]) * self._positions
        return result

    def apply(self, node: Node, value_of: Callable[[Node], Any], rows: int | None = None) -> Any:
        """`rows` replaces the last size but one, in an op that states its result's shape."""
        if aten_name(node) == "type_as":
            return value_of(node.all_input_nodes[0]).to(self._widen(node.meta["val"].dtype))
        given: Any = map_aggregate(map_arg((node.args, node.kwargs), value_of), self._widen)
        args, kwargs = given
        if rows and aten_name(node) in _RESHAPES:
            args = [args[0], [*args[1][:-2], rows, args[1][-1]]]
        target: Any = (
            torch.reshape
            if aten_name(node) in ("view", "_unsafe_view") and isinstance(args[1], list)
            else node.target
        )
        return target(*args, **kwargs)


class Row:
    """Of tensors with a query and a key in their last two dimensions, the part of one query."""

    def __init__(
        self, whole: Run, query: int, given: Mapping[Node, Callable[["Row"], Any]]
    ) -> None:
        self.whole, self._query, self._given = whole, query, given
        self._values: dict[Node, Any] = {}

    def __call__(self, node: Node) -> Any:
        if node not in self._values:
            self._values[node] = (
                self._given[node](self) if node in self._given else self._compute(node)
            )
        return self._values[node]

    def _compute(self, node: Node) -> Any:
        dims, last = token_dims(node), len(shape_of(node)) - 1
        if dims == [last - 1, last]:
            name, first = aten_name(node), next(iter(node.all_input_nodes), node)
            is_view = first is not node and len(token_dims(first)) == 2
            if is_view and name == "slice":
                if node.args[1] not in (-2, last - 1):
                    return self.whole.apply(node, self)
                if node.args[2] in (0, None):
                    return self(first)
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            if (
                is_pointwise
                or name in _ROW_BY_ROW
                or (is_view and name in (*_RESHAPES, "unsqueeze"))
            ):
                return self.whole.apply(node, self, rows=1)
            if node not in self.whole.known or (
                name != "slice" and self.whole.length > _LONGEST_SQUARE
            ):
                raise UnsupportedError(f"whose scores or mask go through aten.{name}")
        value = self.whole(node)
        return (
            value.narrow(-2, self._query, 1) if last - 1 in dims and value.shape[-2] > 1 else value
        )
