"""Kerf has no f64. A table that a module computes in it, as of positions, is computed here."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg


def _is_double(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float64


def _is_repeatable(node: Node) -> bool:
    """Whether its operands alone decide its result."""
    op = node.target
    return op is operator.getitem or (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and not op._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _evaluate(node: Node, known: dict[Node, Any]) -> Any:
    if node not in known:
        args, kwargs = map_arg((node.args, node.kwargs), lambda own: _evaluate(own, known))
        on_cpu = ["cpu" if isinstance(arg, torch.device) else arg for arg in args]
        operation: Any = node.target
        known[node] = operation(
            *on_cpu, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})}
        )
    return known[node]


def fold_doubles(root: GraphModule) -> None:
    """Where f64 values that depend on no input or weight turn into another type, that node loses
    its operands, and gets its result as `meta["folded"]`."""
    for module in root.modules():
        constant: set[Node] = set()
        known: dict[Node, Any] = {}
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if not _is_repeatable(node) or not constant.issuperset(node.all_input_nodes):
                continue
            constant.add(node)
            if not _is_double(node) and any(map(_is_double, node.all_input_nodes)):
                if isinstance(result := _evaluate(node, known), torch.Tensor):
                    node.meta["folded"] = result.contiguous()
                if "folded" in node.meta or str(node.target).startswith("aten._assert_tensor"):
                    node.args, node.kwargs = (None,), {}
