"""A causal language model as the IR that serving uses, so that every axis of a mesh works for it.

Its loss must be the mean cross-entropy of its logits, which the trainer then computes itself.
"""

import re
from collections.abc import Container
from functools import partial
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node

from kerf.errors import KerfError
from kerf.language import hooks, model, ops
from kerf.language.evaluation import Known, Run, shape_of, token_dims
from kerf.language.quirks import apply_quirks
from kerf.language.refusals import explaining
from kerf.language.repeats import Repeats
from kerf.language.translation import LanguageTranslation
from kerf.pytorch.builder import Builder, UnsupportedError, Value, quoted
from kerf.pytorch.export import decompose
from kerf.pytorch.walk import DTYPES, aten_name, describe, expression_of
from kerf.training import marking, tracing
from kerf.training.foreign import ForeignOps, callee_of, is_elementwise
from kerf.training.lengths import TRACED_LENGTH, Lengths
from kerf.training.losses import CrossEntropy
from kerf.training.rows import RowUses, named_arguments
from kerf.training.skeleton import pretrained_parts
from kerf.training.token_batches import EXTRAS, TokenBatches, Wiring
from kerf.training.tracing import Batch
from kerf.training.translated import Job

_COPIES = {"to", "_to_copy", "alias", "clone", "contiguous"}
_MOVES = _COPIES | {"view", "reshape", "_unsafe_view", "flatten", "slice", "transpose", "permute"}


class _Parameters:
    """Takes the place of a checkpoint, with the module's own names."""

    def __init__(self, module: nn.Module) -> None:
        first = {id(x): name for name, x in module.named_parameters()}
        self._all = {
            name: (first[id(x)], x) for name, x in module.named_parameters(remove_duplicate=False)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def emit(self, b: Builder, name: str, dtype: str) -> Value:
        name, x = self._all[name]
        b.location = quoted(name)
        return b.emit(f"weight {quoted(name)} : $result", x.shape, dtype)


class _Translation(LanguageTranslation):
    def __init__(
        self, program: ExportedProgram, module: nn.Module, ids: Node, context: int
    ) -> None:
        dtype = next(x.dtype for x in module.parameters() if x.is_floating_point())
        super().__init__(program, _Parameters(module), dtype, context)
        self.foreign = ForeignOps()
        self._ids, self._table = ids, self.foreign.table(ops.TABLE)

    def _translate(self, node: Node, args: Any, kwargs: Any) -> Any:
        if not is_elementwise(node):
            return super()._translate(node, args, kwargs)
        call, operands = self.foreign.describe(self._b, node, (args, kwargs), {})
        return self.foreign.elementwise(
            self._b, callee_of(node), call, operands, describe(node.meta["val"])[1]
        )

    def counts_from_start(self) -> bool:
        """Whether anything but the distances between tokens matters."""
        uses = re.compile(rf"(%positions|{self._b.positions.name})\b")
        relative = re.compile(
            r"kerf\.rotary|kerf\.attention(?!.*chunked)"
            rf"|^ *{self._b.positions.name} =|map convert %positions"
        )
        return any(uses.search(line) and not relative.search(line) for line in self._b.plain.lines)


def _chain(node: Any, names: set[str]) -> list[Node]:
    """`node`, and the first operands that it comes from through ops of these names."""
    chain = [node]
    while aten_name(chain[-1]) in names:
        chain.append(chain[-1].args[0])
    return chain


def _find_loss(program: ExportedProgram) -> tuple[Node, Node, int, CrossEntropy]:
    """The logits, the input with the labels, and how many tokens ahead a token's label is."""
    outputs: Any = program.graph.output_node().args[0]
    loss = _chain(outputs[-1], _COPIES)[-1]
    given = named_arguments(loss) if aten_name(loss) == "cross_entropy_loss" else {}
    if given.get("reduction") != 1 or given["weight"] is not None:
        raise KerfError("its loss is more than the mean cross-entropy of its logits")
    labels = _chain(given["target"], _MOVES | {"pad", "constant_pad_nd"})[-1]
    logits = next(
        (
            own
            for own in _chain(given["self"], _MOVES)
            if token_dims(own) == [1]
            and shape_of(own)[:2] == shape_of(labels)
            and len(shape_of(own)) == 3
        ),
        None,
    )
    if logits is None or labels not in tracing.user_inputs(program):
        raise KerfError("its loss does not compare a batch's labels with each token's logits")
    # Where the tokens and the labels go is found from their numbers.
    length, classes, ignored = TRACED_LENGTH, shape_of(logits)[-1], given["ignore_index"]
    first = abs(ignored) + 1
    numbers = {
        logits: torch.arange(length)[None, :, None].expand(1, length, classes),
        labels: torch.arange(first, first + length)[None],
    }
    run = Run(Known(program.graph, {}, torch.float32), length, given=numbers)
    scores, targets = run(given["self"]), run(given["target"])
    pairs = sorted(zip(scores[:, 0].flatten().tolist(), targets.flatten().tolist(), strict=True))
    for shift in (1, 0):
        wanted = [(token, first + token + shift) for token in range(length - shift)]
        if scores.shape[1] == classes and [own for own in pairs if own[1] != ignored] == wanted:
            return logits, labels, shift, CrossEntropy(ignored, given["label_smoothing"])
    raise KerfError("its loss compares a token's logits with neither its own label nor the next")


def _refuse_changes(program: ExportedProgram, saved: Container[str]) -> None:
    """A buffer that is neither saved nor read before it is written holds only a table."""
    signature = program.graph_signature
    inputs = dict(
        zip(
            (own.target for own in signature.input_specs),
            program.graph.find_nodes(op="placeholder"),
            strict=True,
        )
    )
    for spec in signature.output_specs[:-1]:
        name, old = str(spec.target).removeprefix(tracing.PREFIX), inputs.get(spec.target)
        if old is None or name in saved or any(aten_name(user) != "copy" for user in old.users):
            raise KerfError(f"it changes {name}")


def _note_attention_dropout(program: ExportedProgram) -> None:
    """Between a softmax and its matmul, dropout becomes a setting of the attention."""
    for node in program.graph.find_nodes(op="call_function", target=marking.dropout):
        user, (x, p) = node, node.args
        while (
            aten_name(user) not in ("matmul", "bmm")
            and len(
                users := [
                    own for own in user.users if not str(aten_name(own)).startswith("_assert")
                ]
            )
            == 1
        ):
            user = users[0]
        if (
            len(token_dims(node)) == 2
            and aten_name(user) in ("matmul", "bmm")
            and "dropout" not in user.meta
        ):
            user.meta["dropout"] = p
            node.replace_all_uses_with(x)
            program.graph.erase_node(node)


def _arguments(batch: Batch, names: list[str], tensors: Any) -> dict[str, Any]:
    given = dict(zip(names, tensors, strict=True))
    every = batch.arguments([given.get(name) for name in batch.names])  # type: ignore[misc]
    return {key: value for key, value in every.items() if key in names or key not in batch.names}


def _zeros(batch: Batch, names: list[str], rows: int, length: int) -> list[torch.Tensor]:
    types = dict(zip(batch.names, (x.dtype for x in batch.tensors), strict=True))
    return [torch.zeros(rows, length, dtype=types[name]) for name in names]


def _export(
    module: nn.Module, batch: Batch, names: list[str], longest: int | None
) -> ExportedProgram:
    hooks.install(module)
    for part in module.modules():  # Layers with other buffers are then not taken to be alike.
        part._non_persistent_buffers_set.update(part._buffers)
    arguments, examples = partial(_arguments, batch, names), _zeros(batch, names, 1, TRACED_LENGTH)
    with explaining("torch.export cannot trace it", module), model.marking_state(module):
        apply_quirks(module)
        Repeats(module)
        program = tracing.export(module, arguments, examples, lambda dim: dim == 1, longest)
        kept = [
            "cross_entropy_loss",
            *(aten_name(own) for own in program.graph.nodes if is_elementwise(own)),
        ]
        program = decompose(
            program, ops.TABLE | dict.fromkeys(filter(None, kept), ops.TABLE["add"])
        )
        if program.graph.find_nodes(op="get_attr"):
            program = program.run_decompositions({})
    marking.mark_graph(program)
    return program


def _require_rows_apart(job: Job, batch: Batch, names: list[str]) -> None:
    """The IR is that of one row, so only the loss may combine several."""
    arguments, examples = partial(_arguments, batch, names), _zeros(batch, names, 5, TRACED_LENGTH)
    with explaining("torch.export cannot trace it for several rows"):
        program = tracing.without_changes(
            tracing.export(job.copy_module(), arguments, examples, lambda dim: dim == 0)
        )
    rows = expression_of(tracing.user_inputs(program)[0].meta["val"].shape[0])
    if not isinstance(rows, sympy.Symbol):
        raise KerfError("its code changes with the number of rows")
    for node, use in RowUses(program.graph, rows).uses.items():
        name = str(aten_name(node))
        if use.kind != "apart" and name != "cross_entropy_loss" and not name.startswith("_assert"):
            raise KerfError(f"its op {name} may combine a batch's rows")


def translate(job: Job, batch: Batch, rows: int) -> TokenBatches:
    """`rows` are the whole batch's. A KerfError says why the module is no such model."""
    module = job.copy_module()
    outermost = next(pretrained_parts(module), None)
    names = [name for name in batch.names if not outermost or name not in EXTRAS]
    if any(x.dtype not in DTYPES for x in module.parameters()):
        raise KerfError("it has weights of other types than f32 and bf16")
    stated = outermost and model.context_length(outermost.config)
    program = _export(module, batch, names, stated and max(stated - 1, TRACED_LENGTH))
    _refuse_changes(program, job.module.state_dict())
    logits, labels, shift, loss = _find_loss(program)
    inputs, length = (
        tracing.user_inputs(program),
        batch.tensors[batch.names.index(names[0])].shape[1],
    )

    def run(*shape: int) -> None:
        with explaining(f"it fails on token ids of the shape {shape}"):
            job.copy_module()(**_arguments(batch, names, _zeros(batch, names, *shape)))

    lengths = Lengths(program, run, stated, rows, length, is_marked=outermost is not None)
    if outermost is None:
        _require_rows_apart(job, batch, names)
    context = lengths.context
    outputs: Any = program.graph.output_node().args[0]
    program.graph.output_node().args = ((*outputs[:-1], logits),)
    _note_attention_dropout(program)
    for node in reversed(program.graph.nodes):
        if str(aten_name(node)).startswith("_assert"):
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    read = [own for own in inputs if any(aten_name(user) != "sym_size" for user in own.users)]
    if len(read) != 1:
        raise KerfError("its logits follow from more than its tokens")
    try:
        with explaining("Kerf cannot follow its code"):
            translation = _Translation(program, module, read[0], context)
            text = translation.text(job.attributes())
    except (KerfError, UnsupportedError) as error:
        ops_in_the_way = [line for line in str(error).splitlines() if line.startswith("  ")]
        raise KerfError(
            "it has these ops:\n" + "\n".join(ops_in_the_way) if ops_in_the_way else str(error)
        ) from error
    is_recurrent = bool(
        re.search(r"= kerf\.(causal_conv|linear_attention|selective_scan|select_keys)", text)
    )
    wiring = Wiring(
        names[inputs.index(read[0])],
        names[inputs.index(labels)],
        shift,
        shape_of(logits)[-1],
        context,
        is_context_stated=bool(stated),
        counts_from_start=translation.counts_from_start(),
        is_recurrent=is_recurrent,
    )
    return TokenBatches(job, text, translation.foreign.calls, loss, wiring, lengths.hold)
