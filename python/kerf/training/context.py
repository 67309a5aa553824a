"""What the ops of one forward pass know beside their operands."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kerf.training.collectives import even_counts
from kerf.training.ranks import Ranks

# From the IR's names.
TYPES = {
    "f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16,
    "i64": torch.int64, "i32": torch.int32, "i1": torch.bool,
}  # fmt: skip


@dataclass
class Tokens:
    """A micro-batch of a language model. The IR has its rows one after the other.

    A query sees the keys with its own number in `documents`, of which 0 is padding.
    """

    rows: int
    length: int
    # One more than the last position.
    span: int = 0
    documents: Tensor | None = None


@dataclass
class Context:
    ranks: Ranks
    seed: int
    # The rank's loss, times this, is its term of the whole batch's.
    weight: float
    tokens: Tokens = field(default_factory=lambda: Tokens(0, 0))
    # For any other module: each replica's rows, unless all have the whole batch.
    row_counts: list[int] | None = None
    # Whether the replicas' batches differ in other sizes than their rows.
    is_ragged: bool = False
    # They tell this pass from those that have other rows of the batch.
    batch_numbers: tuple[int, ...] = ()
    # What layers that are alike compute only once.
    tables: dict[Any, Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    def reseed(self, *numbers: int) -> None:
        """Ranks that give the same numbers draw the same, also when a pass is recomputed."""
        on_gpu = self.device.type == "cuda"
        source = torch.cuda.default_generators[self.device.index] if on_gpu else None
        (source or torch.default_generator).manual_seed(hash((self.seed, *numbers)) % 2**63)

    def columns(self, shard: int) -> range:
        """Of each row, the tokens that a context-parallel rank has."""
        return range(shard, self.tokens.length, self.ranks.sizes["cp"])

    def counts(self, axis: str, *, along_cp: bool) -> list[int]:
        """Each rank's tokens along `axis`, of a value that may be a share along cp already."""
        if axis == "cp":
            shards = range(self.ranks.sizes["cp"])
            return [self.tokens.rows * len(self.columns(shard)) for shard in shards]
        return even_counts(self.count(along_cp=along_cp, along_tp=False), self.ranks.sizes["tp"])

    def count(self, *, along_cp: bool, along_tp: bool) -> int:
        if not along_cp and not along_tp:
            return self.tokens.rows * self.tokens.length
        axis = "tp" if along_tp else "cp"
        return self.counts(axis, along_cp=along_cp)[self.ranks.index(axis)]

    @cached_property
    def by_shard(self) -> Tensor:
        """The tokens' numbers, first those of the first context-parallel rank."""
        rows, length, shards = self.tokens.rows, self.tokens.length, self.ranks.sizes["cp"]
        numbers = torch.arange(rows * length, device=self.device).view(rows, length)
        return torch.cat([numbers[:, shard::shards].flatten() for shard in range(shards)])

    def share(self, x: Tensor, axis: str, *, along_cp: bool) -> Tensor:
        counts, own = self.counts(axis, along_cp=along_cp), self.ranks.index(axis)
        return x[self.by_shard.split(counts)[own]] if axis == "cp" else x.split(counts)[own]
