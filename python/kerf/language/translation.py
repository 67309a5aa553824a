"""An exported language model as model IR: a function from a batch of tokens to their logits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from kerf.errors import KerfError
from kerf.language import hooks, ops
from kerf.language.attention import Mask, Masks, WrittenOut, find_relative_bias, find_written_out
from kerf.language.evaluation import Known, Run, shape_of, token_dims
from kerf.language.indexer import find_indexer
from kerf.language.model import PREFIX
from kerf.language.refusals import refusal
from kerf.language.rotary import Rotation, Rotations
from kerf.language.tokens import TokenBuilder
from kerf.pytorch.builder import Builder, UnsupportedError, Value
from kerf.pytorch.reshaping import reshape
from kerf.pytorch.walk import DTYPES, Walk, aten_name, describe, is_scalar, module_of


class Weights(Protocol):
    """Where the module's tensors come from, by its own names."""

    def __contains__(self, name: str) -> bool: ...

    def emit(self, b: Builder, name: str, dtype: str) -> Value: ...


class _Recipe(NamedTuple):
    """How to translate a node: `write` takes the values of `inputs`."""

    inputs: list[Any]
    write: Callable[..., Any]


def _refused(reason: str) -> _Recipe:
    def refuse() -> None:
        raise UnsupportedError(reason)

    return _Recipe([], refuse)


class _Layer(NamedTuple):
    """While the nodes of the layer `traced` are translated for the layer `meant`."""

    traced: str = ""
    meant: str = ""

    def rename(self, path: str) -> str:
        path = path.removeprefix(PREFIX)
        is_inside = self.traced and f"{path}.".startswith(f"{self.traced}.")
        return self.meant + path[len(self.traced) :] if is_inside else path


class LanguageTranslation(Walk):
    def __init__(
        self, program: ExportedProgram, weights: Weights, dtype: torch.dtype, context: int
    ) -> None:
        self._graph, self._weights, self._context = program.graph, weights, context
        self._stored: dict[Node, str] = {}
        tables: dict[Node, torch.Tensor] = {}
        signature = program.graph_signature
        for node, spec in zip(
            self._graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
        ):
            if spec.kind == InputKind.USER_INPUT:
                self._ids = node
            elif str(spec.target).removeprefix(PREFIX) in weights:
                self._stored[node] = str(spec.target)
            elif node.users:
                tables[node] = self._table_named(program, str(spec.target))
        outputs: Any = self._graph.output_node().args[0]
        self._b = TokenBuilder(shape_of(self._ids)[1], shape_of(outputs[-1])[-1])
        super().__init__(self._b, ops.TABLE)
        for node, spec in zip(outputs, signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                self._logits: Node = node
            elif str(spec.target).removeprefix(PREFIX) in weights:
                self._refused["a change of a weight"][str(spec.target)] = None
        self._known = Known(self._graph, tables, dtype)
        self._masks = Masks(self._known, context)
        self._rotations = Rotations(self._graph, self._known, context).found
        found = (find_written_out(node, self._known) for node in self._graph.nodes)
        self._attentions = {each.result: each for each in found if each}
        self._recipes: dict[Node, _Recipe] = {}
        self._values: dict[Any, Any] = {}
        self._layer = _Layer()

    @staticmethod
    def _table_named(program: ExportedProgram, name: str) -> torch.Tensor:
        table: Any = (
            program.constants[name] if name in program.constants else program.state_dict[name]
        )
        if not torch.is_tensor(table) or table.is_meta:
            raise KerfError(
                f"{name.removeprefix(PREFIX)} is neither saved with the weights nor computed from "
                "the config"
            )
        return table

    def text(self, attributes: str) -> str:
        # The runtime's logits are f32 anyway.
        while aten_name(self._logits) in ("to", "_to_copy"):
            self._logits = self._logits.all_input_nodes[0]
        needed = {self._logits}
        for node in reversed(self._graph.nodes):
            if node in needed and node not in self._stored:
                self._recipes[node] = self._recipe(node)
                map_arg(self._recipes[node].inputs, needed.add)
        self._translate_all([node for node in self._graph.nodes if node in self._recipes])
        if self._refused:
            raise refusal(self._list_refused())
        logits, b = self._values[self._logits], self._b
        arguments = ", ".join(f"{own.name}: {own.type}" for own in b.arguments)
        return b.plain.module(arguments, [b.rows(logits, logits.shape[-1])], attributes)

    def _translate_all(self, nodes: list[Node]) -> None:
        for node in nodes:
            inputs, write = self._recipes[node]
            self._values[node] = self._visit(
                node, self._layer.rename(module_of(node)), partial(self._write, inputs, write)
            )

    def _write(self, inputs: list[Any], write: Callable[..., Any]) -> Any:
        location = self._b.location
        values = map_arg(inputs, self._value_of)
        self._b.location = location
        return write(*values)

    def _value_of(self, node: Node) -> Any:
        if node not in self._stored:
            return self._values[node]
        name = self._layer.rename(self._stored[node])
        if name not in self._values:
            self._values[name] = self._weights.emit(
                self._b.plain, name, describe(node.meta["val"])[1]
            )
        return self._values[name]

    def _recipe(self, node: Node) -> _Recipe:
        b, example = self._b, node.meta.get("val")
        if node is self._ids:
            return _Recipe([], lambda: reshape(b, b.tokens, (1, b.length)))
        if node in self._known and torch.is_tensor(example) and not token_dims(node):
            if self._is_constant(node):
                return _Recipe([], partial(self._constant, node))
        elif node in self._known and (start := self._first_position(node)) is not None:
            return _Recipe([], lambda: reshape(b, b.positions_from(start), shape_of(node)))
        if node in self._known and is_scalar(node):
            return _Recipe([], partial(self._translate, node, (), {}))
        if node in self._rotations:
            source, rotation = self._rotations[node]
            return _Recipe([source], partial(self._rotate, node, rotation))
        if aten_name(node) == "type_as":
            return _Recipe([node.args[0]], lambda x: b.convert(x, describe(node.meta["val"])[1]))
        if written := self._attentions.get(node):
            return _Recipe(
                [*written.product.args[-2:], written.value],
                partial(self._attend_as_written, written),
            )
        if node.target is hooks.attention:
            return self._attention_recipe(*node.args)
        if node.target is hooks.select_keys:
            return self._indexer_recipe(*node.args)
        if node.target is hooks.repeat:
            leave = next(
                n
                for n in self._graph.find_nodes(op="call_function", target=hooks.leave)
                if n.args[1] == node.args[1]
            )
            return _Recipe(
                [node.args[0], leave], lambda x, _: self._repeat(x, leave, str(node.args[2]))
            )
        marked: dict[Any, Callable[..., Any]] = {
            hooks.enter: lambda x, _: x,
            hooks.leave: lambda x, _: x,
            hooks.causal_conv: partial(ops.convolve, b),
            hooks.linear_attention: partial(ops.attend_linearly, b),
            hooks.scan: partial(ops.scan, b),
            hooks.gates: b.scatter,
            hooks.dispatch: partial(ops.experts, b, "dispatch"),
            hooks.combine: partial(ops.experts, b, "combine"),
        }
        if node.target in marked:
            return _Recipe(list(node.args), marked[node.target])
        return _Recipe([node.args, node.kwargs], partial(self._translate, node))

    def _is_constant(self, node: Node) -> bool:
        """A static shape is not enough: the last position also follows from the length."""
        short, long = (Run(self._known, length)(node) for length in (2, max(self._context, 2)))
        return bool(torch.equal(short, long))

    def _constant(self, node: Node) -> Value:
        values, (_, dtype) = Run(self._known, 2)(node), describe(node.meta["val"])
        return self._b.table(values, dtype) if values.ndim else self._b.tensor(values.item())

    def _first_position(self, node: Node) -> int | None:
        """If the node counts the positions, where it starts."""
        example = node.meta.get("val")
        is_counter = torch.is_tensor(example) and DTYPES.get(example.dtype) == "i64"
        if not is_counter or [size for size in shape_of(node) if size != 1] != [self._b.length]:
            return None
        starts = {
            int(start)
            for length in (2, max(self._context, 2))
            for start in (Run(self._known, length)(node).flatten() - torch.arange(length)).aminmax()
        }
        return starts.pop() if len(starts) == 1 else None

    def _rotate(self, node: Node, rotation: Rotation, x: Value) -> Value:
        return self._b.convert(ops.rotate(self._b, x, rotation), describe(node.meta["val"])[1])

    def _attention_recipe(self, *arguments: Any) -> _Recipe:
        *operands, mask, sinks, bias, selection, scale, cap, dropout = arguments
        relative = bias and find_relative_bias(bias, self._known, self._context)
        if bias and not relative:
            return _refused("with a position bias other than a table for each distance")
        if selection and (mask or selection.target is not hooks.select_keys):
            return _refused("with indices that come from an indexer that Kerf does not know")

        def write(
            heads: list[Value], sinks: Any, selection: Any, table: Any = None, *factors: Any
        ) -> Value:
            for factor in factors:
                table = self._b.map("mul", "f32", table, factor)
            form = Mask() if selection else self._masks.of_hook(mask)
            return ops.attend(
                self._b,
                list(heads),
                ops.Scoring(form, scale, cap, sinks, table, selection, dropout),
            )

        return _Recipe(
            [
                operands,
                sinks,
                selection,
                *([relative.table, *relative.factors] if relative else []),
            ],
            write,
        )

    def _indexer_recipe(self, *arguments: Any) -> _Recipe:
        scores, places, group_size = arguments
        if not (found := find_indexer(scores)):
            return _refused("of an indexer whose scores are no weighted sum of rectified products")
        return _Recipe(
            [found.query, found.key, found.weights],
            partial(ops.select_keys, self._b, places, group_size),
        )

    def _attend_as_written(
        self, written: WrittenOut, query: Value, keys: Value, value: Value
    ) -> Value:
        b, key = self._b, self._b.swap_last(keys)
        heads = [(1,) * (5 - x.rank) + x.shape[:-2] for x in (query, key)]
        shared = max((dim + 1 for dim, size in enumerate(heads[1]) if size != 1), default=0)
        if heads[0][:shared] != heads[1][:shared]:
            raise UnsupportedError(
                "whose key/value heads are not shared by neighbouring query heads"
            )
        scale, mask = self._masks.of_scores(written.product, written.scores)
        value = reshape(b, value, (*key.shape[:-1], value.shape[-1]))
        return reshape(
            b,
            ops.attend(
                b,
                [query, key, value],
                ops.Scoring(mask, scale, dropout=written.result.meta.get("dropout", 0)),
            ),
            shape_of(written.result),
        )

    def _repeat(self, x: Value, leave: Node, path: str) -> Value:
        nodes, node = [], leave
        while node.target is not hooks.enter or node.args[1] != leave.args[1]:
            nodes.append(node)
            node = node.prev
        nodes = [own for own in reversed(nodes) if own in self._recipes]
        before = {own: self._values.get(own) for own in (node, *nodes)}
        self._layer, self._values[node] = _Layer(str(leave.args[1]), path), x
        self._translate_all(nodes)
        result: Value = self._values[leave]
        self._layer = _Layer()
        self._values |= before
        return result
