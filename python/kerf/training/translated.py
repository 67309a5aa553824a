"""What the two translations for training, of a language model and of any module, have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kerf.pytorch.builder import quoted
from kerf.training.calls import Call
from kerf.training.context import TYPES, Context
from kerf.training.losses import CrossEntropy
from kerf.training.ranks import Ranks
from kerf.training.skeleton import copy_with, hollow
from kerf.training.tracing import Batch

# Each micro-batch, with the arguments of the rank's program.
Passes = list[tuple[Context, list[Tensor]]]


@dataclass
class Job:
    """`module` has hollow parameters. `dtype` is that to compute in, by default the module's."""

    module: nn.Module
    buffers: dict[str, Tensor]
    ranks: Ranks
    dtype: torch.dtype | None
    microbatches: int
    local_batch: bool

    def type_for(self, x: Tensor) -> torch.dtype:
        is_converted = self.dtype and x.is_floating_point() and x.dtype in TYPES.values()
        return self.dtype if self.dtype and is_converted else x.dtype

    def copy_module(self) -> Any:
        """On the CPU, for a trace to use up."""
        return copy_with(
            self.module,
            lambda name, x: (
                self.buffers[name].to("cpu", copy=True)
                if name in self.buffers
                else hollow(x, self.type_for(x))
            ),
        )

    def attributes(self) -> str:
        trained = (quoted(name) for name, x in self.module.named_parameters() if x.requires_grad)
        return f" attributes {{kerf.trained = [{', '.join(trained)}]}}"


class Translated(Protocol):
    """`text` is model IR, and `calls` are its foreign ops. With a `loss`, it gives logits."""

    text: str
    calls: list[Call]

    @property
    def loss(self) -> CrossEntropy | None: ...

    def suits(self, batch: Batch, rows: int) -> bool:
        """Whether it holds for a batch of the same form, with so many rows over all replicas."""

    def count(self, batch: Batch) -> int:
        """Checks the batch, and returns the labels that count if it has a `loss`."""

    def passes(
        self, batch: Batch, row_counts: list[int] | None, count: int, context: Context
    ) -> Passes:
        """`row_counts` are the replicas', if each has only its own. `count` is that of all."""

    def keep(self, results: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> None:
        """Takes a pass's results after its loss."""
