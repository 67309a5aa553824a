"""From a batch of a causal language model to the micro-batches of one replica."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kerf.errors import KerfError
from kerf.training.calls import Call
from kerf.training.collectives import even_counts
from kerf.training.context import Context, Tokens
from kerf.training.losses import CrossEntropy
from kerf.training.tracing import Batch
from kerf.training.translated import Job, Passes

# Arguments of transformers' models, which the trainer's attention applies itself.
EXTRAS = ("attention_mask", "position_ids")


def could_be_tokens(batch: Batch) -> bool:
    """Whether it has only token ids, labels and those extras, all of one shape."""
    main = [x for name, x in zip(batch.names, batch.tensors, strict=True) if name not in EXTRAS]
    is_flat = all(x.ndim == 2 and x.shape[1] == main[0].shape[1] for x in batch.tensors if main)
    are_ids = all(x.dtype in (torch.int64, torch.int32) and x.shape == main[0].shape for x in main)
    return 1 <= len(main) <= 2 and is_flat and are_ids


class Wiring(NamedTuple):
    """`ids` and `labels` are names in a batch. A token's label is `shift` places after it."""

    ids: str
    labels: str
    shift: int
    classes: int
    context: int
    is_context_stated: bool = True
    counts_from_start: bool = False
    is_recurrent: bool = False


class TokenBatches:
    """A language model that was traced. `holds_for` says whether that is right for so many
    rows of so many tokens."""

    def __init__(
        self,
        job: Job,
        text: str,
        calls: list[Call],
        loss: CrossEntropy,
        wiring: Wiring,
        holds_for: Callable[[int, int], bool] = lambda *_: True,
    ) -> None:
        self._job, self.wiring, self._holds_for = job, wiring, holds_for
        self.text, self.calls, self.loss = text, calls, loss
        self._versions = self._buffer_versions()

    def _buffer_versions(self) -> list[int]:
        """The IR has the buffers' values."""
        return [x._version for x in self._job.buffers.values()]

    def suits(self, batch: Batch, rows: int) -> bool:
        if not could_be_tokens(batch) or self._versions != self._buffer_versions():
            return False
        wiring, length = self.wiring, batch.tensors[0].shape[1]
        return (
            wiring.is_context_stated if length > wiring.context else self._holds_for(rows, length)
        )

    def _read(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Each token's id, position and label, and its document as `Tokens` has it."""
        given, wiring = dict(zip(batch.names, batch.tensors, strict=True)), self.wiring
        ids = given[wiring.ids]
        labels = functional.pad(
            given[wiring.labels][:, wiring.shift :].long(),
            (0, wiring.shift),
            value=self.loss.ignore_index,
        )
        mask, positions = (
            None if name in (wiring.ids, wiring.labels) else given.get(name) for name in EXTRAS
        )
        documents = None if mask is None else (mask != 0).long().expand(ids.shape)
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device)
        elif mask is None:  # As in transformers, a jump in the positions starts a packed document.
            documents = 1 + (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1).expand(
                ids.shape
            )
        is_plain = documents is None or bool((documents == 1).all())
        return ids, positions.expand(ids.shape), labels, None if is_plain else documents

    def count(self, batch: Batch) -> int:
        ids, _, labels, documents = self._read(batch)
        wiring, counts = self.wiring, labels != self.loss.ignore_index
        if not 0 < ids.shape[1] <= wiring.context:
            raise KerfError(
                f"the batch has rows of {ids.shape[1]} tokens, and the model takes 1 to "
                f"{wiring.context}"
            )
        self.loss.check(labels, wiring.classes)
        if documents is not None:
            self._check_padding(documents, counts, has_positions="position_ids" in batch.names)
        return int(counts.sum())

    def _check_padding(self, documents: Tensor, counts: Tensor, *, has_positions: bool) -> None:
        """Models differ in which positions they give the tokens after some padding."""
        is_real = documents != 0
        starts = (is_real.long().diff(prepend=torch.zeros_like(documents[:, :1])) > 0).sum(1)
        follows_padding = ((~is_real).cumsum(1) > 0) & counts
        if (starts > 1).any():
            raise KerfError("attention_mask has padding between a row's tokens; pad on the right")
        if self.wiring.is_recurrent and (documents > 1).any():
            raise KerfError(
                "a recurrent layer or an indexer would run on from one packed document to the "
                "next; give each a row"
            )
        is_unclear = self.wiring.is_recurrent or (
            self.wiring.counts_from_start and not has_positions
        )
        if is_unclear and follows_padding.any():
            raise KerfError(
                "a label counts at or after padding, and this model's results depend on where a "
                "row starts; pad on the right, and set the padding's labels to "
                f"{self.loss.ignore_index}"
            )

    def passes(
        self, batch: Batch, row_counts: list[int] | None, count: int, context: Context
    ) -> Passes:
        ranks, replica = context.ranks, context.ranks.index("dp")
        ids, positions, labels, documents = self._read(batch)
        span = int(positions.max()) + 1 if positions.numel() else 0
        first = 0 if row_counts else sum(even_counts(len(ids), ranks.sizes["dp"])[:replica])
        row_counts = row_counts or even_counts(len(ids), ranks.sizes["dp"])
        # All replicas run equally many, since ZeRO's collectives are part of each.
        sizes = even_counts(
            row_counts[replica], max(min(self._job.microbatches, max(row_counts)), 1)
        )
        passes = []
        for number, rows in enumerate(sizes):
            own = slice(first, first := first + rows)
            tensors = [x[own].flatten().to(ranks.device) for x in (ids, positions, labels)]
            tokens = Tokens(
                rows,
                ids.shape[1],
                span,
                None if documents is None else documents[own].to(ranks.device),
            )
            if not rows:  # One token, whose label does not count.
                tensors = [
                    torch.tensor([x], device=ranks.device) for x in (0, 0, self.loss.ignore_index)
                ]
                tokens = Tokens(1, 1, span)
            weight = 1 / (max(count, 1) * ranks.sizes["tp"])
            passes.append(
                (
                    replace(
                        context,
                        weight=weight,
                        tokens=tokens,
                        batch_numbers=(replica, number),
                        tables={},
                    ),
                    tensors,
                )
            )
        return passes

    def keep(self, results: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> None:
        pass
