"""Kerf has no f64. A table that a module computes in it, as of positions, is computed here."""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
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
    waiting = [node]
    while waiting:
        own = waiting[-1]
        if unknown := [operand for operand in own.all_input_nodes if operand not in known]:
            waiting += unknown
            continue
        waiting.pop()
        if own not in known:
            args, kwargs = map_arg((own.args, own.kwargs), known.__getitem__)
            on_cpu = ["cpu" if isinstance(arg, torch.device) else arg for arg in args]
            operation: Any = own.target
            device = {"device": "cpu"} if "device" in kwargs else {}
            known[own] = operation(*on_cpu, **{**kwargs, **device})
    return known[node]


def _fold(module: GraphModule, known: dict[Node, Any]) -> None:
    constant = set(known)
    for node in module.graph.nodes:
        if node.target is torch.ops.aten.type_as.default and _is_double(node.args[0]):
            node.target, node.args = torch.ops.aten.to.dtype, (node.args[0], node.meta["val"].dtype)
        if node.target is torch.ops.aten.detach_.default:  # It follows each literal.
            node.target = torch.ops.aten.detach.default
        if not _is_repeatable(node) or not constant.issuperset(node.all_input_nodes):
            continue
        constant.add(node)
        if not _is_double(node) and any(map(_is_double, node.all_input_nodes)):
            if isinstance(result := _evaluate(node, known), torch.Tensor):
                node.meta["folded"] = result.contiguous()
            if "folded" in node.meta or str(node.target).startswith("aten._assert_tensor"):
                node.args, node.kwargs = (None,), {}
    for node in [own for own in constant if _is_double(own) and not constant.issuperset(own.users)]:
        node.meta["double"] = _evaluate(node, known)
    for node in constant - set(module.graph.find_nodes(op="placeholder")):
        if "double" in node.meta:
            node.args, node.kwargs = (None,), {}
    module.graph.eliminate_dead_code()


def fold_doubles(program: ExportedProgram) -> None:
    """Where f64 values that depend on no input or weight turn into another type, that node loses
    its operands, and gets its result as `meta["folded"]`. Where they meet other values, their own
    node gets them as `meta["double"]`."""
    signature = program.graph_signature
    names = signature.inputs_to_lifted_tensor_constants | {
        node: name
        for node, name in signature.inputs_to_buffers.items()
        if name in program.constants and program.constants[name].dtype == torch.float64
    }
    literals: dict[Node, Any] = {
        node: program.constants[names[node.name]]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in names and not node.meta["val"].is_meta
    }
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            _fold(module, literals if module is program.graph_module else {})
