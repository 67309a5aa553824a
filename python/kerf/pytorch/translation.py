"""Any exported module as model IR, with its arguments, weights and conditions on sizes."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from kerf.errors import KerfError
from kerf.pytorch import (  # noqa: F401 (for the table)
    angles,
    channel_norms,
    choices,
    complex_numbers,
    convolutions,
    trigonometry,
    windows,
    writes,
)
from kerf.pytorch.builder import FLOATS, Builder, UnsupportedError, Value, is_static, quoted
from kerf.pytorch.doubles import fold_doubles
from kerf.pytorch.float_sizes import merged_constants
from kerf.pytorch.reshaping import reshape
from kerf.pytorch.table import INFERENCE, TRANSLATORS
from kerf.pytorch.walk import (
    DTYPES,
    Walk,
    aten_name,
    describe,
    expression_of,
    is_scalar,
    module_of,
    stand_in,
)


def _is_linear(size: Any) -> bool:
    """Whether it is a multiple of one symbol, plus a number."""
    _, rest = size.as_coeff_Add()
    return bool(rest.as_coeff_Mul()[1].is_Symbol)


def _dtypes_of(node: Node) -> set[torch.dtype]:
    return {x.dtype for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)}


def _is_about_storage(assertion: Node) -> bool:
    """Of a slice by a tensor's value, the export asserts that its offset is not negative."""
    compared = (own for node in assertion.all_input_nodes for own in node.all_input_nodes)
    return any(aten_name(own) == "sym_storage_offset" for own in compared)


class Translation(Walk):
    """`text` is model IR, and `weights` has the tensors that it names.

    The IR requires `conditions` of the export's sizes. `find_names` gives the names under which a
    tensor of the module is stored.
    """

    def __init__(
        self,
        program: ExportedProgram,
        conditions: list[Any],
        find_names: Callable[[str, torch.Tensor], list[str]],
    ) -> None:
        super().__init__(Builder(), TRANSLATORS | INFERENCE)
        self._find_names = find_names
        self.weights: dict[str, torch.Tensor] = {}
        # Whether some of its f32 ops stand for ones in f64.
        self.has_doubles = False
        self._program = program
        self._arguments: dict[str, Value] = {}
        # For each symbol, what a user would call it.
        self._labels: dict[Any, Any] = {}
        self._stored: dict[int, Any] = {}

        fold_doubles(program)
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
        for node in program.graph.output_node().all_input_nodes:
            for dtype in _dtypes_of(node) - DTYPES.keys():
                self._refused[f"a result of {dtype}"][module_of(node)] = None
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
        self.text = self._builder.module(arguments, results)

    def _input(self, node: Node, spec: Any) -> Any:
        example = node.meta.get("val")
        if isinstance(spec.arg, ConstantArgument):
            return spec.arg.value
        if spec.kind != InputKind.USER_INPUT and not node.users:
            return None
        if "double" in node.meta:
            return node.meta["double"]
        try:
            if not isinstance(example, torch.Tensor):
                raise UnsupportedError("that is dynamic, but no tensor")
            if spec.kind != InputKind.USER_INPUT:
                held = ChainMap(self._program.state_dict, self._program.constants)
                return self._weight(spec.target, held[spec.target])
            return self._arguments.setdefault(
                node.name, Value(f"%arg{len(self._arguments)}", *describe(example))
            )
        except UnsupportedError as reason:
            self._refused[f"a weight or input {reason}"][spec.target or node.name] = None
            return stand_in(example)

    def _weight(self, name: str, tensor: Any) -> Any:
        program = self._program
        self._builder.location = quoted(name)
        # A number in the module's code becomes a constant, which patterns can check.
        if (
            name not in program.state_dict
            and tensor.ndim == 0
            and not (tensor.is_meta or tensor.is_complex())
        ):
            return self._builder.convert(tensor.item(), DTYPES.get(tensor.dtype, "f32"))
        if id(tensor) not in self._stored:
            name, *others = self._find_names(name, tensor)
            tied = f" {{aliases = [{', '.join(map(quoted, others))}]}}" * bool(others)
            is_complex = tensor.dtype == torch.complex64
            own = self.weights[name] = torch.view_as_real(tensor) if is_complex else tensor
            x = self._builder.emit(f"weight {quoted(name)}{tied} : $result", *describe(own))
            self._stored[id(tensor)] = (
                complex_numbers.from_real(self._builder, x) if is_complex else x
            )
        return self._stored[id(tensor)]

    def _translate(self, node: Node, args: Any, kwargs: Any) -> Any:
        name, example = aten_name(node), node.meta.get("val")
        if name in ("item", "_local_scalar_dense") and is_scalar(node):
            if not isinstance(args[0], Value):
                raise UnsupportedError(f"of {node.all_input_nodes[0].meta['val'].dtype}")
            self._bind_item(sympy.sympify(expression_of(example)), args[0])
        elif name == "_assert_scalar" and _is_about_storage(node):
            return None
        elif "folded" in node.meta:
            return self._store(node.meta["folded"])
        elif "double" in node.meta:
            return node.meta["double"]
        involved = set().union(*map(_dtypes_of, [node, *node.all_input_nodes]))
        if not name or is_scalar(node) or not involved & {torch.complex64, torch.float64}:
            return super()._translate(node, args, kwargs)
        if name.startswith("_assert"):
            return None
        if any(isinstance(own, Value) and own.name == "%refused" for own in tree_leaves(args)):
            return stand_in(example)
        b, own = self._builder, _dtypes_of(node)

        def on_part(part: Any) -> Any:
            if own != involved & {torch.complex64, torch.float64}:
                raise UnsupportedError("from complex to real numbers")
            results = [(tuple(map(expression_of, x.shape)), "f32") for x in tree_leaves(example)]
            return self._apply(node, (part, *args[1:]), kwargs, results)

        if torch.float64 not in involved:
            return complex_numbers.translate(b, name, args, on_part)
        if own == {torch.float64}:
            self.has_doubles = True
            return angles.translate(b, name, args, on_part, self._store)
        return angles.narrow(b, name, args[0], DTYPES.get(own.pop(), ""))

    def _store(self, table: torch.Tensor) -> Any:
        return self._weight(f"folded.{len(self._stored)}", table)

    def _bind_item(self, expression: Any, x: Value) -> None:
        """The export has a new symbol for the value, unless the module's checks tell what it is."""
        b = self._builder
        value = b.convert(reshape(b, x, ()), "f32" if x.dtype in FLOATS else "i64")
        is_flag = isinstance(expression, sympy.Equality) and expression.rhs == 1
        symbol = expression.lhs if is_flag else expression
        if symbol.is_Symbol and symbol not in b.known:
            b.known[symbol] = value
            b.measured.add(symbol)
        else:
            both_nan = (b.map("ne", "i1", own, own) for own in (value, expression))
            holds = b.map("eq", "i1", value, expression), b.map("and", "i1", *both_nan)
            b.require(b.map("or", "i1", *holds), "an assertion of the module failed")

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
        dynamic.sort(key=lambda entry: (not entry[1].is_Symbol, not _is_linear(entry[1])))
        for where, size, actual in dynamic:
            if not _is_linear(size):
                if not size.free_symbols <= origins.keys():
                    raise KerfError(f"{where} is made of sizes that no input has as a dimension")
                formula = size.subs(self._labels)
                b.require(b.map("eq", "i1", actual, size), f"{where} must equal {formula}")
                continue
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
        self._builder.merged_constants = merged_constants(sizes)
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
