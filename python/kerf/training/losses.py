"""Cross-entropy from parts of the logits. Ranks exchange three numbers for each token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerf.errors import KerfError


class CrossEntropy(NamedTuple):
    """As the arguments of PyTorch's."""

    ignore_index: int
    label_smoothing: float

    def check(self, labels: Tensor, classes: int) -> None:
        is_outside = (labels != self.ignore_index) & ((labels < 0) | (labels >= classes))
        if (outside := labels[is_outside]).numel():
            raise KerfError(
                f"the label {int(outside[0])} is neither one of the {classes} classes nor "
                f"{self.ignore_index}, which is ignored"
            )

    def summarise(self, logits: Tensor, labels: Tensor, first: int) -> Tensor:
        """Of the classes from `first` on, as [1, tokens, 3]."""
        return _Summary.apply(logits, labels - first, self.label_smoothing > 0)[None]  # type: ignore[no-any-return, no-untyped-call]

    def finish(self, summaries: Tensor, labels: Tensor, classes: int) -> Tensor:
        """Each token's loss, from all ranks' summaries."""
        totals, picked, sums = summaries.unbind(-1)
        smoothing = self.label_smoothing
        wanted = (1 - smoothing) * picked.sum(0) + smoothing / classes * sums.sum(0)
        return (totals.logsumexp(0) - wanted).masked_fill(labels == self.ignore_index, 0)


class _Summary(torch.autograd.Function):
    """Each row's log-sum-exp, its label's logit or 0, and its sum. It keeps only the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, has_sums: bool) -> Tensor:
        (rows,) = ((labels >= 0) & (labels < logits.shape[1])).nonzero(as_tuple=True)
        summary = logits.new_zeros((len(logits), 3), dtype=torch.float32)
        for part, to in zip(*(own.split(256) for own in (logits, summary)), strict=True):
            to[:, 0] = part.float().logsumexp(-1)
        summary[rows, 1] = logits[rows, labels[rows]].float()
        if has_sums:
            summary[:, 2] = logits.sum(-1, dtype=torch.float32)
        ctx.has_sums = has_sums
        ctx.save_for_backward(logits, summary, rows, labels[rows])
        return summary

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        logits, summary, rows, labels = ctx.saved_tensors
        of_total, of_picked, of_sum = gradients[0].split(1, -1)
        gradient = (logits - summary[:, :1]).exp_().mul_(of_total)
        gradient[rows, labels] += of_picked[rows, 0]
        return (gradient.add_(of_sum) if ctx.has_sums else gradient).to(logits.dtype), None, None
