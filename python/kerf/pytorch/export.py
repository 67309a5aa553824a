"""Exports a module, and walks the graph."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from kerf.errors import KerfError
from kerf.pytorch import aliases, arithmetic, layers, movement, state  # noqa: F401 (for the table)
from kerf.pytorch.builder import (
    Builder,
    Shape,
    UnsupportedError,
    Value,
    is_static,
    names,
    quoted,
    simplified,
    types,
)
from kerf.pytorch.table import TRANSLATORS, Call

DTYPES = {
    torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16",
    torch.int64: "i64", torch.int32: "i32", torch.bool: "i1",
}  # fmt: skip
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


def _aten_name(node: Node) -> str | None:
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return str(node.target).split(".")[1] if is_aten else None


def _has_translator(node: Node) -> bool:
    """An overload with `out=` has a translator's name, but writes to a tensor."""
    name, target = _aten_name(node), node.target
    schema: Any = getattr(target, "_schema", None)
    return name in TRANSLATORS and (name == "detach_" or not schema.is_mutable)


def _is_scalar(node: Node) -> bool:
    """Whether its value follows from the inputs' shapes, as the export has worked out."""
    return isinstance(node.meta.get("val"), _SYMBOLIC | int | float)


def _unknown_ops(program: ExportedProgram) -> Iterator[Any]:
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, GraphModule) else ():
            if _aten_name(node) and not _has_translator(node) and not _is_scalar(node):
                yield node.target


def _apart(inputs: Any) -> Any:
    """An export takes a tensor that is given twice for one input."""
    seen: set[int] = set()

    def copy_if_seen(tensor: torch.Tensor) -> torch.Tensor:
        is_seen = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if is_seen else tensor

    return pytree.tree_map_only(torch.Tensor, copy_if_seen, inputs)


def _masks_stay_masks() -> AbstractContextManager[Any]:
    """torch.nn reads a mask's values to see if it is causal, which no export can follow."""
    name = "torch.nn.modules.transformer._detect_is_causal_mask"
    return mock.patch(name, lambda mask, is_causal=None, size=None: bool(is_causal), create=True)


def _trace(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    with _masks_stay_masks(), warnings.catch_warnings():
        # state.py decides whether that matters.
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        return torch.export.export(
            module, *_apart((args, dict(kwargs))), dynamic_shapes=dynamic_shapes
        )


def _decompose(program: ExportedProgram) -> ExportedProgram:
    """Only ops without a translator are decomposed. That also makes ops in place functional."""
    views = aliases.expose_aliases(program.graph_module)
    tried: set[Any] = set()
    # A decomposition may give ops that need another.
    while unknown := {*_unknown_ops(program), *views} - tried:
        tried |= unknown
        table = torch.export.default_decompositions()
        wanted = {op: table[op] for op in unknown if op in table}
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = program.run_decompositions(wanted)
    return program


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The module's own code may raise anything.
        hint = "\nFor a transformers model, set config.use_cache = False." * ("Cache" in str(error))
        raise KerfError(f"torch.export cannot trace the module: {error}{hint}") from error


def export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    trace = partial(_trace, module, args, kwargs, dynamic_shapes)
    with _explaining_failure(), state.watching(module) as changed:
        program = trace()
    if changed:
        calls = ((args, dict(kwargs)),) * 2
        state.require_stateless(
            module, changed, lambda twice: _decompose(_trace(twice, calls, {}, None))
        )
    state.require_repeatable(module, program, trace)
    with _explaining_failure():
        return _decompose(program)


def _describe(tensor: torch.Tensor) -> tuple[Shape, str]:
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(f"of {tensor.dtype}")
    return tuple(map(_expression, tensor.shape)), DTYPES[tensor.dtype]


def _expression(number: Any) -> Any:
    return simplified(number.node.expr) if isinstance(number, _SYMBOLIC) else number


def _module_of(node: Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


def _stand_in(example: Any) -> Any:
    """For the result of a refused op, so that the walk can go on and find the others."""
    if isinstance(example, list | tuple):
        return [_stand_in(item) for item in example]
    if not isinstance(example, torch.Tensor):
        return None
    return Value(
        "%refused", tuple(map(_expression, example.shape)), DTYPES.get(example.dtype, "f32")
    )


class Translation:
    """`text` is model IR, and `weights` has the tensors that it names.

    The IR requires `conditions` of the export's sizes. `find_names` gives the names under which a tensor of the module is stored.
    """

    def __init__(
        self,
        program: ExportedProgram,
        conditions: list[Any],
        find_names: Callable[[str, torch.Tensor], list[str]],
    ) -> None:
        self._find_names = find_names
        self.weights: dict[str, torch.Tensor] = {}
        self._program, self._builder = program, Builder()
        self._refused: dict[str, dict[str, None]] = defaultdict(dict)
        self._arguments: dict[str, Value] = {}
        # For each symbol, what a user would call it.
        self._labels: dict[Any, Any] = {}
        self._stored: dict[int, Value] = {}

        signature = program.graph_signature
        for output in signature.output_specs:
            if output.kind != OutputKind.USER_OUTPUT:
                self._refused["a change in place"][str(output.target)] = None
        nodes = program.graph.find_nodes(op="placeholder")
        inputs = [
            self._input(n, spec) for n, spec in zip(nodes, signature.input_specs, strict=True)
        ]
        if not self._refused:
            self._check_sizes()
            self._check_guards(nodes)
            for condition in conditions:
                shown = condition.xreplace(self._labels)
                self._builder.require(condition, f"the module was traced for sizes with {shown}")
        outputs = self._walk(program.graph_module, inputs)
        if self._refused:
            raise KerfError("Kerf cannot run these ops of the module:" + self._list_refused())
        results = [
            self._builder.tensor(value)
            for value, spec in zip(outputs, signature.output_specs, strict=True)
            if not isinstance(spec.arg, ConstantArgument)
        ]
        arguments = ", ".join(
            f"{value.name}: {value.type} {{kerf.name = {quoted(name)}}}"
            for name, value in self._arguments.items()
        )
        self.text = "\n".join([
            "module attributes {kerf.version = 2} {",
            f"func.func @main({arguments}) -> ({types(results)}) {{",
            *self._builder.lines,
            f"  return {names(results)}{' : ' * bool(results)}{types(results)}",
            "}\n}\n",
        ])  # fmt: skip

    def _list_refused(self) -> str:
        return "".join(
            f"\n  {reason}: in {', '.join(place or 'the module itself' for place in places)}"
            for reason, places in self._refused.items()
        )

    def _input(self, node: Node, spec: Any) -> Any:
        example = node.meta.get("val")
        if isinstance(spec.arg, ConstantArgument):
            return spec.arg.value
        if spec.kind != InputKind.USER_INPUT and not node.users:
            return None
        try:
            if not isinstance(example, torch.Tensor):
                raise UnsupportedError("that is dynamic, but no tensor")
            if spec.kind != InputKind.USER_INPUT:
                return self._weight(spec.target)
            return self._arguments.setdefault(
                node.name, Value(f"%arg{len(self._arguments)}", *_describe(example))
            )
        except UnsupportedError as reason:
            self._refused[f"a weight or input {reason}"][spec.target or node.name] = None
            return _stand_in(example)

    def _weight(self, name: str) -> Value:
        program = self._program
        tensor: Any = (
            program.state_dict[name] if name in program.state_dict else program.constants[name]
        )
        self._builder.location = quoted(name)
        # A number in the module's code becomes a constant, which patterns can check.
        if name not in program.state_dict and tensor.ndim == 0 and not tensor.is_meta:
            return self._builder.convert(tensor.item(), DTYPES.get(tensor.dtype, "f32"))
        if id(tensor) not in self._stored:
            name, *others = self._find_names(name, tensor)
            tied = f" {{aliases = [{', '.join(map(quoted, others))}]}}" * bool(others)
            self._stored[id(tensor)] = self._builder.emit(
                f"weight {quoted(name)}{tied} : $result", *_describe(tensor)
            )
            self.weights[name] = tensor
        return self._stored[id(tensor)]

    def _check_sizes(self) -> None:
        """Binds the export's symbols to the inputs' sizes, and requires what it assumed of them."""
        b, dynamic = self._builder, []
        for name, x in self._arguments.items():
            b.location = quoted(name)
            for dim, size in enumerate(x.shape):
                if not is_static(size):
                    actual = b.emit(f"dim {x.name} dim {dim} : {x.type} -> $result", (), "i64")
                    if size.is_Symbol:
                        self._labels.setdefault(size, sympy.Symbol(f"{name}.shape[{dim}]"))
                    dynamic.append((f"dimension {dim} of '{name}'", size, actual))
        origins: dict[Any, str] = {}
        for where, size, actual in sorted(dynamic, key=lambda entry: not entry[1].is_Symbol):
            (symbol,) = size.free_symbols
            offset, factor = size.subs(symbol, 0), size.coeff(symbol)
            if symbol not in origins:
                origins[symbol] = where
                scaled = (
                    actual
                    if size.is_Symbol
                    else b.map("floor_div", "i64", b.map("sub", "i64", actual, offset), factor)
                )
                b.known[symbol] = scaled
            rule = (
                "equal"
                if size.is_Symbol
                else f"be {size.subs(symbol, sympy.Symbol('n'))}, with n from"
            )
            if b.tensor(size) != actual:
                b.require(b.map("eq", "i1", actual, size), f"{where} must {rule} {origins[symbol]}")
            bounds = self._program.range_constraints.get(size)
            # An export starts its ranges at 2, yet PyTorch runs it on smaller sizes. So does Kerf.
            if bounds and bounds.lower > 2:
                b.require(
                    b.map("le", "i1", bounds.lower, actual),
                    f"{where} must be at least {bounds.lower}",
                )
            if bounds and bounds.upper.is_Integer:
                b.require(
                    b.map("le", "i1", actual, bounds.upper),
                    f"{where} must be at most {bounds.upper}",
                )

    def _check_guards(self, inputs: list[Node]) -> None:
        """Requires the other conditions on sizes under which the module took this path."""
        modes = (getattr(node.meta.get("val"), "fake_mode", None) for node in inputs)
        sizes: Any = next((mode.shape_env for mode in modes if mode and mode.shape_env), None)
        for guard in sizes.guards if sizes else ():
            condition = sizes.replace(guard.expr)
            symbols = condition.free_symbols
            from_two = {s: sympy.Dummy(integer=True, positive=True) + 1 for s in symbols}
            if symbols <= self._builder.known.keys() and condition.xreplace(from_two) != sympy.true:
                message = f"the module was traced for sizes with {condition.xreplace(self._labels)}"
                try:
                    self._builder.require(condition, message)
                except UnsupportedError:
                    self._refused[f"a branch on {condition.xreplace(self._labels)}"][""] = None

    def _walk(self, module: GraphModule, inputs: list[Any]) -> list[Any]:
        module.graph.eliminate_dead_code()
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                values[node] = self._visit(
                    node, *map_arg((node.args, node.kwargs), values.__getitem__)
                )
        outputs: Any = module.graph.output_node().args[0]
        return list(map_arg(outputs, values.__getitem__))

    def _visit(self, node: Node, args: Any, kwargs: Any) -> Any:
        path, example = _module_of(node), node.meta.get("val")
        self._builder.location = f"{quoted(path or node.name)}({quoted(node.name)})"
        try:
            return self._translate(node, args, kwargs)
        except UnsupportedError as reason:
            op = args[0] if node.target is operator.getitem else None
            source: Any = node.args[0] if op else node
            name = _aten_name(source)
            label = f"aten.{name}" if name else getattr(source.target, "__name__", source.target)
            self._refused[f"{label} {reason}".strip()][path] = None
            return _stand_in(example)

    def _translate(self, node: Node, args: Any, kwargs: Any) -> Any:
        example, target = node.meta.get("val"), node.target
        if _is_scalar(node):
            return _expression(example)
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
        name = _aten_name(node)
        if name is None or not _has_translator(node):
            raise UnsupportedError
        schema: Any = getattr(target, "_schema")  # noqa: B009
        arguments = {a.name: kwargs.get(a.name, a.default_value) for a in schema.arguments}
        arguments.update(zip(arguments, args, strict=False))
        examples = example if isinstance(example, list | tuple) else [example]
        described = [_describe(item) for item in examples if item is not None]
        result = TRANSLATORS[name](self._builder, Call(name, arguments, described))
        if result is None:
            return None
        # The export's own spelling of each size is the one that later ops have.
        checked = []
        for value, (shape, dtype) in zip(
            result if isinstance(result, list) else [result], described, strict=True
        ):
            checked.append(value and Value(value.name, shape, dtype))
            if value and checked[-1].type != value.type:
                raise UnsupportedError(f"that gives {checked[-1].type}")
        return checked if isinstance(result, list) else checked[0]
