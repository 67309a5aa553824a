"""Translates the nodes of an exported graph one by one, and collects those that it cannot."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from kerf.pytorch import arithmetic, layers, movement  # noqa: F401 (for the table)
from kerf.pytorch.builder import Builder, Shape, UnsupportedError, Value, quoted, simplified
from kerf.pytorch.float_sizes import merged_constants
from kerf.pytorch.table import Call, Translator

DTYPES = {
    torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16",
    torch.int64: "i64", torch.int32: "i32", torch.bool: "i1",
}  # fmt: skip
DTYPES_BY_NAME = {
    **dict.fromkeys(["f32", "fp32", "float32", "float"], torch.float32),
    **dict.fromkeys(["bf16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["f16", "fp16", "float16", "half"], torch.float16),
}
# An error names so many modules for each op.
_NAMED = 4
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


def aten_name(node: Node) -> str | None:
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return str(node.target).split(".")[1] if is_aten else None


def has_translator(node: Node, table: Mapping[str, Translator]) -> bool:
    """An overload with `out=` has a translator's name, but writes to a tensor."""
    name, target = aten_name(node), node.target
    schema: Any = getattr(target, "_schema", None)
    return name in table and (name == "detach_" or not schema.is_mutable)


def is_scalar(node: Node) -> bool:
    """Whether its value follows from the inputs' shapes, as the export has worked out."""
    return isinstance(node.meta.get("val"), _SYMBOLIC | int | float)


def describe(tensor: torch.Tensor) -> tuple[Shape, str]:
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(f"of {tensor.dtype}")
    return tuple(map(expression_of, tensor.shape)), DTYPES[tensor.dtype]


def expression_of(number: Any) -> Any:
    return simplified(number.node.expr) if isinstance(number, _SYMBOLIC) else number


def module_of(node: Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


def stand_in(example: Any) -> Any:
    """For the result of a refused op, so that the walk can go on and find the others."""
    if isinstance(example, list | tuple):
        return [stand_in(item) for item in example]
    if not isinstance(example, torch.Tensor):
        return None
    return Value(
        "%refused", tuple(map(expression_of, example.shape)), DTYPES.get(example.dtype, "f32")
    )


class Walk:
    def __init__(self, builder: Builder, table: Mapping[str, Translator]) -> None:
        self._builder, self._table = builder, table
        # For each reason, the modules that it holds in.
        self._refused: dict[str, dict[str, None]] = defaultdict(dict)

    def _list_refused(self) -> str:
        lines = ""
        for reason, places in self._refused.items():
            names = [place or "the module itself" for place in places]
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            lines += f"\n  {reason}: in {', '.join(names[:_NAMED])}{more}"
        return lines

    def _walk(self, module: GraphModule, inputs: list[Any]) -> list[Any]:
        module.graph.eliminate_dead_code()
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                arguments: Any = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._visit(
                    node, module_of(node), partial(self._translate, node, *arguments)
                )
        outputs: Any = module.graph.output_node().args[0]
        return list(map_arg(outputs, values.__getitem__))

    def _visit(self, node: Node, path: str, translate: Callable[[], Any]) -> Any:
        self._builder.location = f"{quoted(path or node.name)}({quoted(node.name)})"
        try:
            return translate()
        except UnsupportedError as reason:
            source: Any = node.args[0] if node.target is operator.getitem else node
            name = aten_name(source)
            label = f"aten.{name}" if name else getattr(source.target, "__name__", source.target)
            label = str(label).removesuffix(".default")
            self._refused[f"{label} {reason}".strip()][path] = None
            return stand_in(node.meta.get("val"))

    def _translate(self, node: Node, args: Any, kwargs: Any) -> Any:
        example, target = node.meta.get("val"), node.target
        if isinstance(example, _SYMBOLIC):
            self._builder.merged_constants = merged_constants(example.node.shape_env)
        if is_scalar(node):
            return expression_of(example)
        if target is operator.getitem:
            if args[0][args[1]] is None:
                raise UnsupportedError("for more than its first result")
            return args[0][args[1]]
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self._walk(args[1], list(args[2:]))
        if target is torch.ops.higher_order.wrap_with_autocast:
            if args[2]:
                raise UnsupportedError("that is enabled")
            return self._walk(args[4], list(args[5:]))
        if not has_translator(node, self._table):
            raise UnsupportedError
        examples = example if isinstance(example, list | tuple) else [example]
        return self._apply(node, args, kwargs, [describe(x) for x in examples if x is not None])

    def _apply(self, node: Node, args: Any, kwargs: Any, described: list[tuple[Shape, str]]) -> Any:
        """`described` has the shape and type of each result."""
        name, schema = str(aten_name(node)), getattr(node.target, "_schema")  # noqa: B009
        arguments = {a.name: kwargs.get(a.name, a.default_value) for a in schema.arguments}
        arguments.update(zip(arguments, args, strict=False))
        result = self._table[name](self._builder, Call(name, arguments, described))
        if result is None:
            return None
        # The export's own spelling of each size is the one that later ops have.
        checked = []
        for value, (shape, dtype) in zip(
            result if isinstance(result, list) else [result], described, strict=True
        ):
            checked.append(value and replace(value, shape=shape, dtype=dtype))
            if value and checked[-1].type != value.type:
                raise UnsupportedError(f"that gives {checked[-1].type}")
        return checked if isinstance(result, list) else checked[0]
