"""A rank's function as steps of local work, with exchanges between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kerf.errors import KerfError
from kerf.training import attention, experts, recurrent  # noqa: F401 (for the table)
from kerf.training.boxes import Box, everything, positions_in, select
from kerf.training.calls import Call, reduce_rows, run_call
from kerf.training.context import TYPES, Context
from kerf.training.exchanges import Exchange
from kerf.training.losses import CrossEntropy
from kerf.training.ops import OPS, Op, Run
from kerf.training.ranks import Ranks


@dataclass
class Step:
    run: Run
    operands: list[int]
    results: list[int]
    # For a step that reads a part of a parameter: its name, which stands for an operand before all.
    weight: str | None = None


def _read(box: Box, op: Op, _: Context, kept: Tensor) -> Tensor:
    part = select(kept, box) if all(op.shape) else kept.new_zeros(op.shape)
    # The IR calls any other type f32, and only PyTorch's own ops read those.
    return part.to(op.dtype) if part.dtype in TYPES.values() else part


class Program:
    """`kept` has the part of each parameter that the rank keeps. With a `loss`, the function gives
    logits, and the labels are one more argument. `results` start with the rank's term of the
    loss."""

    def __init__(
        self, exported: Mapping[str, Any], calls: Sequence[Call], kept: Mapping[str, Box],
        ranks: Ranks, loss: CrossEntropy | None,
    ) -> None:  # fmt: skip
        self._values: list[dict[str, Any]] = [*exported["values"]]
        self._calls, self._kept, self._ranks, self._loss = calls, kept, ranks, loss
        self._same: dict[int, int] = {}
        # By their results, the all-gathers along tp that a loss takes the place of.
        self._ungathered: dict[int, Op] = {}
        self.arguments: list[int] = [*exported["arguments"], *[self._new()] * bool(loss)]
        self.items: list[Step | Exchange] = []
        self.results: list[int] = []
        for own in exported["ops"]:
            described = ([self._values[n] for n in own[side]] for side in ("operands", "results"))
            op = Op(own["kind"], own["name"], own["settings"], *described)
            self._add(op, own["operands"], own["results"])

    def _new(self) -> int:
        self._values.append({})
        return len(self._values) - 1

    def _step(self, run: Run, *operands: int, result: int | None = None) -> int:
        result = self._new() if result is None else result
        self.items.append(Step(run, [self._same.get(own, own) for own in operands], [result]))
        return result

    def _add(self, op: Op, given: list[int], results: list[int]) -> None:
        operands, settings = [self._same.get(own, own) for own in given], op.settings
        if op.kind == "return":
            self._finish(given)
        elif op.kind == "weight" and "values" not in settings:
            name = settings["name"]
            box = settings.get("slice") or everything(op.shape)
            read = partial(_read, positions_in(box, self._kept[name]), op)
            self.items.append(Step(read, [], results, name))
        elif op.kind == "foreign" and "loss" in settings:
            self._add_loss(op, self._calls[settings["id"]], given, results[0])
        elif op.kind == "foreign":
            self.items.append(Step(run_call(op, self._calls[settings["id"]]), operands, results))
        elif op.kind == "merge_attention":
            self._merge(op, operands, results[0])
        elif op.kind in ("all_reduce", "all_gather", "reduce_scatter", "send", "receive"):
            self._exchange(op, given, results)
        elif op.kind not in OPS:
            raise KerfError(f"{op.name} is a kerf.{op.kind}, which cannot be trained")
        else:
            is_packed = op.kind != "dispatch" and op.results and "gates" in op.results[0]
            run = experts.on_choices(op) if is_packed else OPS[op.kind](op)
            self.items.append(Step(run, operands, results))

    def _exchange(self, op: Op, given: list[int], results: list[int]) -> None:
        settings, axis = op.settings, op.settings.get("axis", "pp")
        operand = self._same.get(given[0], given[0]) if given else None
        if operand is not None and (self._ranks.sizes[axis] == 1 or "in_loss" in settings):
            self._same[results[0]] = operand
            if gather := op if axis == "tp" else self._ungathered.get(given[0]):
                self._ungathered[results[0]] = gather
            return
        self.items.append(
            Exchange(
                op.kind, settings.get("kerf.backward"), axis, operand, next(iter(results), None),
                (op.operands or op.results)[0], settings.get("dim", 0), settings.get("counts"),
            )
        )  # fmt: skip

    def _stack(self, own: int, axis: str, *, has_backward: bool) -> int:
        """Joins a row from each rank."""
        backward, counts = "reduce_scatter" if has_backward else None, [1] * self._ranks.sizes[axis]
        self.items.append(
            Exchange("all_gather", backward, axis, own, result := self._new(), {}, 0, counts)
        )
        return result

    def _merge(self, op: Op, operands: list[int], result: int) -> None:
        backward, shard = op.settings.get("kerf.backward"), self._ranks.index("cp")
        own = self._step(lambda _, total: total[None], operands[1])
        totals = self._stack(own, "cp", has_backward=bool(backward))
        term = self._step(
            lambda _, x, every: (x * every.softmax(0)[shard, ..., None]).to(x.dtype),
            operands[0],
            totals,
        )
        self.items.append(Exchange("reduce_scatter", backward, "cp", term, result, op.operands[0]))

    def _summarise(self, loss: CrossEntropy, logits: int, labels: int) -> int:
        gather = self._ungathered.get(logits) if self._ranks.sizes["tp"] > 1 else None
        first = sum(gather.settings["counts"][: self._ranks.index("tp")]) if gather else 0
        own = self._step(lambda _, x, wanted: loss.summarise(x, wanted, first), logits, labels)
        if not gather:
            return own
        return self._stack(own, "tp", has_backward="kerf.backward" in gather.settings)

    def _add_loss(self, op: Op, call: Call, given: list[int], result: int) -> None:
        loss, classes, reduction = (
            call.loss,
            op.operands[0]["shape"][1],
            call.arguments["reduction"],
        )
        assert loss

        def finish(context: Context, summaries: Tensor, labels: Tensor) -> Tensor:
            loss.check(labels, classes)
            losses = loss.finish(summaries, labels, classes)
            if reduction:
                count = (labels != loss.ignore_index).sum() if reduction == 1 else None
                own = context if call.row_use != "apart" else replace(context, row_counts=None)
                losses = reduce_rows(own, op, losses.sum(), count)
            return losses.to(op.dtype)

        self._step(finish, self._summarise(loss, *given[:2]), given[1], result=result)

    def _finish(self, given: list[int]) -> None:
        if not given:
            return
        total, loss = given[0], self._loss
        if loss:
            labels, classes = self.arguments[-1], self._values[total]["shape"][1]
            if self._values[self._same.get(total, total)]["along_cp"]:
                labels = self._step(
                    lambda context, x: context.share(x, "cp", along_cp=False), labels
                )
            total = self._step(
                lambda _, every, wanted: loss.finish(every, wanted, classes).sum(),
                self._summarise(loss, total, labels),
                labels,
            )
        term = self._step(
            lambda context, x: x.to(context.device, torch.float64).sum() * context.weight, total
        )
        self.results = [term, *(self._same.get(own, own) for own in given[1:])]
