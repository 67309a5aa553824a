"""Keeps what matters only to the backward pass, and which an export would lose or hide."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from kerf.errors import KerfError
from kerf.pytorch.walk import aten_name, module_of

# The calls of torch.autograd.Function that were traced, each from its tensors to a list of them.
OWN_FUNCTIONS: list[Callable[[list[Tensor]], list[Tensor]]] = []


def _marker(name: str, schema: str, fake: Any) -> Any:
    torch.library.define(f"kerf::{name}", schema)
    torch.library.register_fake(f"kerf::{name}")(fake)
    return getattr(torch.ops.kerf, name).default


stop_gradient = _marker("stop_gradient", "(Tensor input) -> Tensor", torch.empty_like)
dropout = _marker("dropout", "(Tensor input, float p) -> Tensor", lambda x, _: torch.empty_like(x))
own_function = _marker(
    "own_function",
    "(Tensor[] tensors, int number) -> Tensor[]",
    lambda tensors, number: [torch.empty_like(x) for x in OWN_FUNCTIONS[number](tensors)],
)


@contextmanager
def marking_functions() -> Iterator[None]:
    """An export would trace the forward of a torch.autograd.Function, and drop its backward."""
    apply: Any = vars(torch.autograd.Function)["apply"].__func__

    def marked(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        is_torchs = function.__module__.startswith(("torch._", "torch.export"))
        if is_torchs or not any(leaves[place].is_floating_point() for place in places):
            return apply(function, *args, **kwargs)
        others = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        if any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in others):
            others = [
                leaf.node.guard_int("", 0) if isinstance(leaf, torch.SymInt) else leaf
                for leaf in others
            ]
        shapes: list[Any] = []

        def call(tensors: list[Tensor]) -> list[Tensor]:
            given = dict(zip(places, tensors, strict=True))
            own, named = pytree.tree_unflatten(
                [given.get(*pair) for pair in enumerate(others)], structure
            )
            results, shapes[:] = (
                (found := pytree.tree_flatten(apply(function, *own, **named)))[0],
                found[1:],
            )
            return results

        OWN_FUNCTIONS.append(call)
        results = own_function([leaves[place] for place in places], len(OWN_FUNCTIONS) - 1)
        return pytree.tree_unflatten(results, shapes[0])

    with mock.patch.object(torch.autograd.Function, "apply", classmethod(marked)):
        yield


class Traceable(TorchFunctionMode):
    """For two idioms that no export can follow: `.data`, and LayerDrop's branch on
    `torch.rand([]) < p` where p is 0. It also refuses a parameter from elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self._draw: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        for x in pytree.tree_leaves(args):
            # The module's own are fake by now, and an export would take this one for a constant.
            if torch.is_tensor(x) and x.requires_grad and not is_fake(x):
                raise KerfError(
                    "the module reads a tensor that needs a gradient, and is none of its parameters"
                )
        is_drawn = len(args) == 2 and args[0] is self._draw and isinstance(args[1], int | float)
        if is_drawn and func in (Tensor.lt, Tensor.__lt__) and args[1] <= 0:
            return False
        result = func(*args, **kwargs or {})
        if func is torch.rand and not result.ndim:
            self._draw = result
        return result


def _marked(before: Node, marker: Any, x: Any, *settings: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(marker, (x, *settings))
    node.meta = before.meta | {"val": x.meta["val"]}
    return node


def _mark_dropout(node: Node) -> None:
    x, p, is_training = node.args
    results = [node] if aten_name(node) != "native_dropout" else [*node.users]
    if (
        not is_training
        or not p
        or any(own.target is operator.getitem and own.args[1] for own in results)
    ):
        return
    marked = _marked(node, dropout, x, p)
    for own in results:
        own.replace_all_uses_with(marked)
    for own in dict.fromkeys([*results, node]):
        node.graph.erase_node(own)


def _refuse_changes(views: list[Node]) -> None:
    """A marker gives a copy, so a change to it would not reach what these are views of."""
    for view in views:
        for user in view.users:
            schema = getattr(user.target, "_schema", None) if user.args[:1] == (view,) else None
            if schema and schema.is_mutable:
                raise KerfError(
                    f"{module_of(user).removeprefix('inner').lstrip('.') or 'the module'} changes "
                    "a weight or an activation in place with no gradient, which cannot be traced "
                    "for training"
                )
            if schema and any(result.alias_info for result in schema.returns):
                views.append(user)


def _inline(node: Node, region: GraphModule, operands: Sequence[Any]) -> None:
    graph, getter = node.graph, node.all_input_nodes[0]
    values: Any = dict(zip(region.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(region.graph, values)
    for user in list(node.users):
        if user.target is operator.getitem:
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
    if node.users:
        node.replace_all_uses_with(results)
    graph.erase_node(node)
    graph.erase_node(getter)


def _mark_region(module: GraphModule, node: Node, varying: set[Node]) -> None:
    """Unless it turns autocast on, its ops then stand in its place."""
    is_autocast = node.target is torch.ops.higher_order.wrap_with_autocast
    getter, *operands = node.args[4 if is_autocast else 1 :]
    region = getattr(module, getattr(getter, "target"))  # noqa: B009
    inner = zip(region.graph.find_nodes(op="placeholder"), operands, strict=True)
    within = {own for own, outer in inner if outer in varying}
    _mark_graph(region, set(within))
    if not is_autocast and not node.args[0]:
        _refuse_changes([*within])
        operands = [
            _marked(node, stop_gradient, own) if own in varying else own for own in operands
        ]
    if not (is_autocast and node.args[2]) and not region.graph.find_nodes(op="get_attr"):
        _inline(node, region, operands)
    else:
        node.args = (*node.args[: len(node.args) - len(operands)], *operands)


def _mark_graph(module: GraphModule, varying: set[Node]) -> None:
    """`varying` are the placeholders that come from parameters."""
    regions = (
        torch.ops.higher_order.wrap_with_set_grad_enabled,
        torch.ops.higher_order.wrap_with_autocast,
    )
    node: Node = next(iter(module.graph.nodes))
    while node.op != "output":
        name, before = aten_name(node), node.prev
        while before.op == "get_attr":  # It goes with its region.
            before = before.prev
        tensors = filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val")))
        varies = not varying.isdisjoint(node.all_input_nodes)
        if varies and any(x.is_floating_point() or x.is_complex() for x in tensors):
            varying.add(node)
        if name in ("dropout", "dropout_", "native_dropout"):
            _mark_dropout(node)
        elif name in ("detach", "detach_") and varies:
            source = node.all_input_nodes[0]
            if name == "detach" and (source.op == "placeholder" or len(source.users) > 1):
                _refuse_changes([node])
            node.replace_all_uses_with(_marked(node, stop_gradient, source))
            module.graph.erase_node(node)
        elif node.target in regions:
            _mark_region(module, node, varying)
        # What has taken its place is looked at too.
        node = (before if node._erased else node).next
    module.recompile()


def mark_graph(program: ExportedProgram) -> None:
    """Puts markers in the place of dropout, `detach` and `torch.no_grad`."""
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    pairs = zip(nodes, specs, strict=True)
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        _mark_graph(
            program.graph_module, {node for node, spec in pairs if spec.kind == InputKind.PARAMETER}
        )
