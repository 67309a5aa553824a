"""Makes an exported graph say which results share memory with an input.

A change in place is turned into pure ops by the aliases that the ops' schemas declare. Some ops
return their input without declaring it: dropout in eval mode, type_as, an einsum that transposes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg


def _operations(root: GraphModule) -> Iterator[tuple[Node, Any]]:
    for module in root.modules():
        for node in list(module.graph.nodes) if isinstance(module, GraphModule) else ():
            if isinstance(node.target, torch._ops.OpOverload):
                yield node, node.target._schema


def _example(node: Node) -> Any:
    def concrete(value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value.node.hint  # Converting it would fix the dynamic size.
        if isinstance(value, torch.Tensor):
            shape, strides = ([*map(concrete, sizes)] for sizes in (value.shape, value.stride()))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        return value

    return concrete(node.meta.get("val"))


def _find_alias(node: Node) -> tuple[Node, bool] | None:
    """The input whose memory the result shares, and whether the result is that very tensor."""
    operation: Any = node.target
    try:
        inputs = {each: _example(each) for each in node.all_input_nodes}
        result = operation(*map_arg(node.args, inputs.get), **map_arg(node.kwargs, inputs.get))
    except (RuntimeError, TypeError, NotImplementedError):
        return None  # It needs values, so it computes something new.
    for source, tensor in inputs.items():
        if isinstance(tensor, torch.Tensor) and isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if storage is tensor.untyped_storage():
                return source, result is tensor
    return None


def expose_aliases(root: GraphModule) -> set[Any]:
    """Removes the ops that return their input. Returns those that must be decomposed into views."""
    if not any(schema.is_mutable for _, schema in _operations(root)):
        return set()
    views = set()
    for node, schema in _operations(root):
        declares = schema.is_mutable or any(result.alias_info for result in schema.returns)
        match None if declares else _find_alias(node):
            case source, True:
                node.replace_all_uses_with(source)
                node.graph.erase_node(node)
            case _, False:
                views.add(node.target)
    for module in root.modules():
        if isinstance(module, GraphModule):
            module.recompile()
    return views
