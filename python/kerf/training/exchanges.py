"""The collectives of a rank's program. Each does in the backward pass what the compiler derived."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kerf.training import collectives
from kerf.training.context import TYPES, Context


@dataclass
class Exchange:
    """A send has no result and a receive no operand. `value` describes either. Without `counts`,
    it gathers or scatters the tokens."""

    forward: str
    backward: str | None
    axis: str
    operand: int | None
    result: int | None
    value: dict[str, Any]
    dim: int = 0
    counts: list[int] | None = None

    def run(self, kind: str, context: Context, x: Any, sent: list[Any]) -> Tensor | None:
        """`sent` gets each message that is still under way."""
        ranks = context.ranks
        if self.axis == "pp":
            return self._hand_over(kind, context, x, sent)
        group = ranks.group(ranks.along(self.axis))
        if kind == "all_reduce":
            return collectives.summed(x, group)
        counts = self.counts or context.counts(self.axis, along_cp=self.value["along_cp"])
        is_interleaved = self.axis == "cp" and not self.counts
        if kind == "reduce_scatter":
            terms = x[context.by_shard] if is_interleaved else x
            return collectives.reduce_scatter(terms, self.dim, counts, group)()
        joined = collectives.all_gather(x, self.dim, counts, group)()
        return joined[context.by_shard.argsort()] if is_interleaved else joined

    def _hand_over(self, kind: str, context: Context, x: Any, sent: list[Any]) -> Tensor | None:
        ranks = context.ranks
        peer = ranks.rank + ranks.stride("pp") * (1 if self.forward == "send" else -1)
        group = ranks.group(ranks.along("pp"), "forward" if kind == self.forward else "backward")
        if kind == "send":
            if x.numel():
                sent.append((dist.isend(x := x.contiguous(), peer, group), x))
            return None
        tokens = context.count(along_cp=self.value["along_cp"], along_tp=self.value["along_tp"])
        shape = [tokens if size is None else size for size in self.value["shape"]]
        received = torch.empty(shape, dtype=TYPES[self.value["type"]], device=context.device)
        if received.numel():
            dist.recv(received, peer, group)
        return received
