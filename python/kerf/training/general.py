"""Any module's loss as model IR, for tensor and data parallelism."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from kerf.errors import KerfError
from kerf.pytorch.builder import Builder, Shape, UnsupportedError, Value, is_static, quoted, types
from kerf.pytorch.table import TRANSLATORS
from kerf.pytorch.walk import DTYPES, Walk, expression_of, is_scalar
from kerf.training import tracing
from kerf.training.calls import Call, Operand, Rows
from kerf.training.collectives import even_counts
from kerf.training.context import Context
from kerf.training.foreign import ForeignOps, callee_of, is_elementwise
from kerf.training.losses import CrossEntropy
from kerf.training.rows import RowUses, Use, named_arguments, op_name
from kerf.training.skeleton import pretrained_parts
from kerf.training.tracing import PREFIX, Batch
from kerf.training.translated import Job, Passes

# PyTorch's own are faster, or give a tie's gradient to one element.
_LEFT_TO_PYTORCH = {"max", "min", "log_softmax", "_log_softmax", "gather"}


def _describe(x: Any) -> tuple[Shape, str]:
    """The IR calls a type that it lacks f32."""
    if not torch.is_tensor(x):
        kinds = {torch.SymInt: "i64", torch.SymBool: "i1"}
        return (), kinds.get(type(x), "f32")
    return tuple(map(expression_of, x.shape)), DTYPES.get(x.dtype, "f32")


def _tensors_of(*nodes: Node) -> list[Tensor]:
    return [*filter(torch.is_tensor, pytree.tree_leaves([node.meta.get("val") for node in nodes]))]


class _Translation(Walk):
    """Its arguments are the batch's tensors, the whole batch's rows, and the tensors `extras`. Its
    results are the loss, and the new values of the buffers `changed`."""

    def __init__(self, program: ExportedProgram, module: nn.Module, rows: Any) -> None:
        self.foreign = ForeignOps()
        table = self.foreign.table(TRANSLATORS)
        super().__init__(Builder(), {name: table[name] for name in table.keys() - _LEFT_TO_PYTORCH})
        b, signature = self._builder, program.graph_signature
        self._uses = RowUses(program.graph, rows) if rows is not None else None
        self._first_names = {
            id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())
        }
        self._arguments = [
            self._argument(number, own) for number, own in enumerate(tracing.user_inputs(program))
        ]
        self._arguments.append(Value("%rows", (), "i64"))
        self._all_rows = {rows: sympy.Symbol("rows", integer=True, positive=True)}
        b.known[self._all_rows[rows]] = self._arguments[-1]
        self.extras: list[str | Tensor] = []
        given, nodes = iter([*self._arguments]), program.graph.find_nodes(op="placeholder")
        inputs = [
            next(given) if spec.kind == InputKind.USER_INPUT else self._stored(program, node, spec)
            for node, spec in zip(nodes, signature.input_specs, strict=True)
        ]
        outputs = self._walk(program.graph_module, inputs)
        self.changed: list[str] = []
        results: list[Any] = []
        for x, spec, node in zip(
            outputs,
            signature.output_specs,
            program.graph.output_node().all_input_nodes
            if len(outputs) == 1
            else program.graph.output_node().args[0],
            strict=True,
        ):
            if spec.kind == OutputKind.USER_OUTPUT:
                results.insert(0, x)
            elif spec.kind == OutputKind.BUFFER_MUTATION and not (
                self._uses and self._uses.rows_of(node)
            ):
                self.changed.append(
                    self._first_names[
                        id(
                            program.state_dict.get(
                                str(spec.target), program.constants.get(str(spec.target))
                            )
                        )
                    ]
                )
                results.append(x)
            elif spec.kind != OutputKind.USER_INPUT_MUTATION:
                self._refused["a change in place"][str(spec.target).removeprefix(PREFIX)] = None
        if self._refused:
            raise KerfError("Kerf cannot train these ops of the module:" + self._list_refused())
        self.results = results

    def text(self, attributes: str) -> str:
        named = (
            f"{x.name}: {x.type} {{kerf.name = {quoted(x.name[1:])}}}" for x in self._arguments
        )
        return self._builder.module(", ".join(named), self.results, attributes)

    def _argument(self, number: int, node: Node) -> Value:
        self._bind_sizes(x := Value(f"%input{number}", *_describe(node.meta["val"])))
        return x

    def _bind_sizes(self, x: Value) -> None:
        b = self._builder
        for dim, size in enumerate(x.shape):
            if not is_static(size) and size not in b.known:
                b.known[size] = b.emit(f"dim {x.name} dim {dim} : {x.type} -> $result", (), "i64")

    def _stored(self, program: ExportedProgram, node: Node, spec: Any) -> Any:
        if not node.users:
            return None
        x: Any = program.state_dict.get(spec.target, program.constants.get(spec.target))
        name, b = self._first_names.get(id(x)), self._builder
        b.location = quoted(name or node.name)
        if spec.kind == InputKind.PARAMETER:
            return b.emit(f"weight {quoted(str(name))} : $result", *_describe(x))
        if not torch.is_tensor(x) or x.is_meta:
            raise KerfError(f"{spec.target.removeprefix(PREFIX)} is no tensor with values")
        # A number in the module's code becomes a constant, which patterns can check.
        if name is None and not x.ndim and x.dtype in DTYPES:
            return b.convert(x.item(), DTYPES[x.dtype])
        self.extras.append(name or x)
        self._arguments.append(Value(f"%extra{len(self.extras)}", *_describe(x)))
        return self._arguments[-1]

    def _visit(self, node: Node, path: str, translate: Any) -> Any:
        return super()._visit(node, path.removeprefix(PREFIX), translate)

    def _translate(self, node: Node, args: Any, kwargs: Any) -> Any:
        name, b = op_name(node), self._builder
        is_read = name in ("item", "_local_scalar_dense") and node.meta.get("unbacked_bindings")
        if (is_scalar(node) and not is_read) or node.target is operator.getitem:
            return super()._translate(node, args, kwargs)
        if name != "_assert_async" and name.startswith(("_assert", "sym_constrain")):
            return None
        use = self._uses.uses[node] if self._uses else Use("apart", [])
        has_known_types = all(x.dtype in DTYPES for x in _tensors_of(node, *node.all_input_nodes))
        if use.kind != "apart" or not has_known_types:
            return self._as_itself(node, args, kwargs, use)
        if is_elementwise(node):
            call, operands = self.foreign.describe(b, node, (args, kwargs), {})
            call.follows_batch = any(use.results)
            shape, dtype = _describe(node.meta["val"])
            return replace(
                self.foreign.elementwise(b, callee_of(node), call, operands, dtype), shape=shape
            )
        try:
            if name in ("dispatch", "combine"):
                return self._experts(node, *args)
            return super()._translate(node, args, kwargs)
        except UnsupportedError:
            return self._as_itself(node, args, kwargs, use)

    def _experts(
        self, node: Node, x: Value, weight: Value, gates: Value, transposed: bool
    ) -> Value:
        text = (
            f"{op_name(node)} {x.name}, {weight.name} by {gates.name}{' transposed' * transposed}"
        )
        return self._builder.emit(
            f"{text} : ({types([x, weight, gates])}) -> $result", *_describe(node.meta["val"])
        )

    def _as_itself(self, node: Node, args: Any, kwargs: Any, use: Use) -> Any:
        b, example = self._builder, node.meta.get("val")
        call, operands = self.foreign.describe(
            b, node, (args, kwargs), self._all_rows if use.kind != "apart" else {}
        )
        call.row_use, call.follows_batch = use.kind, any(use.results)
        if op_name(node) == "gates":
            call.function = _gates
        if use.kind == "whole":
            self._note_rows(node, call, operands, (args, kwargs), use)
        if op_name(node) == "cross_entropy_loss" and use.kind != "whole":
            call.loss = _as_cross_entropy(node)
        examples = [own for own in pytree.tree_leaves(example) if own is not None]
        if not examples:
            return None
        results = self.foreign.write(
            b,
            callee_of(node),
            call,
            operands,
            [*map(_describe, examples)],
            ["loss"] * bool(call.loss),
        )
        if not torch.is_tensor(examples[0]):
            b.known[expression_of(examples[0])] = results[0]
            return expression_of(examples[0])
        if node.meta.get("unbacked_bindings"):
            for result in results:
                self._bind_sizes(result)
        values = iter(results)
        return pytree.tree_map(lambda own: own if own is None else next(values), example)

    def _note_rows(
        self, node: Node, call: Call, operands: list[Value], given: Any, use: Use
    ) -> None:
        assert self._uses

        def at_run_time(rows: Rows) -> Rows:
            if not sympy.sympify(rows.outer).free_symbols:
                return Rows(rows.dim, int(rows.outer))
            operands.append(self._builder.tensor(rows.outer))
            return Rows(rows.dim, Operand(len(operands) - 1))

        pairs = zip(
            pytree.tree_leaves((node.args, node.kwargs)), pytree.tree_leaves(given), strict=True
        )
        sources = [source for source, own in pairs if isinstance(own, Value | sympy.Basic)]
        for index, source in enumerate(sources):
            if rows := self._uses.rows_of(source):
                call.operand_rows[index] = at_run_time(rows)
        call.result_rows = {
            index: at_run_time(rows) for index, rows in enumerate(use.results) if rows
        }


def _gates(weights: Tensor, indices: Tensor, experts: int) -> Tensor:
    return weights.new_zeros((*weights.shape[:-1], experts)).scatter_add(
        -1, indices.long(), weights
    )


def _as_cross_entropy(node: Node) -> CrossEntropy | None:
    """If it can be computed from parts of the classes."""
    arguments = named_arguments(node)
    logits, labels = (arguments[name].meta["val"] for name in ("self", "target"))
    is_plain = logits.ndim == 2 and logits.dtype in DTYPES and labels.dtype == torch.int64
    if not is_plain or arguments["weight"] is not None or not is_static(_describe(logits)[0][1]):
        return None
    return CrossEntropy(arguments["ignore_index"], arguments["label_smoothing"])


def _use_hooks(module: nn.Module) -> None:
    """No export can follow transformers' loop over the experts, nor another package's kernel."""
    for part in pretrained_parts(module):
        from kerf.language import hooks

        part.config._experts_implementation_internal = hooks.UNFLATTENED
        if part.config._attn_implementation not in ("eager", "sdpa"):
            part.config._attn_implementation_internal = "sdpa"


class General:
    """A module that was traced for batches of one form."""

    loss = None

    def __init__(self, job: Job, batch: Batch, rows: int, *, has_fixed_sizes: bool) -> None:
        """`rows` are the whole batch's. They may vary even if the other sizes are fixed."""
        self._job = job
        self._has_rows = [bool(x.ndim) and len(x) == batch.rows for x in batch.tensors]
        examples = [
            torch.zeros(shape, dtype=job.type_for(x))
            for shape, x in zip(self._whole_shapes(batch, rows), batch.tensors, strict=True)
        ]
        self._trace(batch, examples, lambda dim: dim == 0 or not has_fixed_sizes)
        self._holds_for = cache(self._sizes.hold_for)
        if job.ranks.sizes["dp"] > 1 and not any(self._is_split) and (rows > 1 or job.local_batch):
            problem = "the module fixes the number of its batch's rows, so dp cannot split them"
            if job.local_batch:
                raise KerfError(f"{problem}; give each rank the whole batch")
            warnings.warn(f"{problem}, and each replica computes them all", stacklevel=2)

    def _whole_shapes(self, batch: Batch, rows: int) -> tuple[tuple[int, ...], ...]:
        return tuple(
            (rows, *x.shape[1:]) if has_rows else tuple(x.shape)
            for x, has_rows in zip(batch.tensors, self._has_rows, strict=True)
        )

    def _trace(self, batch: Batch, examples: Sequence[Tensor], is_dynamic: Any) -> None:
        module = self._job.copy_module()
        _use_hooks(module)
        try:
            program = tracing.export(module, batch.arguments, examples, is_dynamic)
            program = tracing.without_changes(program)
        except KerfError:
            raise
        except Exception as error:  # The module's own code may raise anything.
            raise KerfError(f"torch.export cannot trace the module: {error}") from error
        self._sizes = tracing.Sizes(program)
        firsts = [
            expression_of(node.meta["val"].shape[0]) if has_rows else 0
            for node, has_rows in zip(tracing.user_inputs(program), self._has_rows, strict=True)
        ]
        symbol = (
            next((own for own in firsts if isinstance(own, sympy.Symbol)), None)
            if self._job.ranks.sizes["dp"] > 1
            else None
        )
        self._is_split = [symbol is not None and own == symbol for own in firsts]
        translation = _Translation(program, module, symbol)
        self.calls, self.text = translation.foreign.calls, translation.text(self._job.attributes())
        self._changed = translation.changed
        device = self._job.ranks.device
        self._extras = [
            own if isinstance(own, str) else own.to(device) for own in translation.extras
        ]

    def suits(self, batch: Batch, rows: int) -> bool:
        has_same = all(
            len(x) == batch.rows
            for x, has_rows in zip(batch.tensors, self._has_rows, strict=True)
            if has_rows
        )
        return has_same and self._holds_for(self._whole_shapes(batch, rows))

    def count(self, batch: Batch) -> int:
        return 0

    def passes(
        self, batch: Batch, row_counts: list[int] | None, count: int, context: Context
    ) -> Passes:
        """`row_counts` are the replicas', if each has only its own."""
        ranks, job = context.ranks, self._job
        tensors, rows = batch.tensors, sum(row_counts or [batch.rows])
        # With fewer rows than replicas, each computes them all.
        if row_counts is None and any(self._is_split) and rows >= ranks.sizes["dp"]:
            row_counts = even_counts(rows, ranks.sizes["dp"])
            tensors = [
                x.split(row_counts)[ranks.index("dp")] if is_split else x
                for x, is_split in zip(tensors, self._is_split, strict=True)
            ]
        extras = [job.buffers[own] if isinstance(own, str) else own for own in self._extras]
        # A derivative may read a buffer's old value.
        extras = [
            x.clone() if isinstance(own, str) and own in self._changed else x
            for x, own in zip(extras, self._extras, strict=True)
        ]
        arguments = [
            *(x.to(ranks.device, job.type_for(x)) for x in tensors),
            torch.tensor(rows),
            *extras,
        ]
        numbers = (ranks.index("dp"),) if row_counts else ()
        return [
            (
                replace(
                    context, weight=1 / ranks.count, row_counts=row_counts, batch_numbers=numbers
                ),
                arguments,
            )
        ]

    def keep(self, results: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> None:
        for name, x in zip(self._changed, results, strict=True):
            buffers[name].copy_(x)
