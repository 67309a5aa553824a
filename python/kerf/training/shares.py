"""Which part of a parameter each rank keeps, optimises and answers for."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kerf.training import boxes
from kerf.training.boxes import Box
from kerf.training.collectives import even_counts
from kerf.training.ranks import Ranks

# ZeRO leaves a shorter vector whole, since its collectives would cost more than its memory.
_SHORTEST_SPLIT = 1 << 16
Block = tuple[tuple[int, ...], tuple[slice, ...]]


class Share:
    """`parts` are the plan's, or none for a parameter that the module does not read."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        parts: Sequence[dict[str, Any]],
        ranks: Ranks,
        *,
        has_zero: bool,
    ) -> None:
        self.name, self.shape, self._ranks = name, tuple(shape), ranks
        first_ranks = range(0, ranks.count, ranks.stride("dp"))
        self.parts = parts or [{"ranges": boxes.everything(shape), "ranks": [*first_ranks]}]
        self._has_zero = has_zero and ranks.sizes["dp"] > 1
        holders = [rank for part in self.parts for rank in part["ranks"]]
        # Whether ranks keep some of the same elements, and some others. That happens to a
        # key/value head whose group is split.
        self.is_staggered = len(set(holders)) < len(holders)
        self.is_kept = ranks.rank in holders
        self.kept = self.kept_by(ranks.rank)
        # The dimension that ZeRO splits, and each replica's count.
        self.split = self._split_of(self.kept)
        self.own = self.optimised_by(ranks.rank)
        self.parameter = torch.nn.Parameter()

    def kept_by(self, rank: int) -> Box:
        own = [part["ranges"] for part in self.parts if rank in part["ranks"]]
        return [
            boxes.unite([run for box in own for run in box[dim]]) for dim in range(len(self.shape))
        ]

    def _split_of(self, box: Box) -> tuple[int, list[int]] | None:
        sizes, replicas = [*map(boxes.size_of, box)], self._ranks.sizes["dp"]
        if not self._has_zero or math.prod(sizes) < (1 if len(sizes) > 1 else _SHORTEST_SPLIT):
            return None
        # Parts of the first dimension are gathered without a copy.
        is_even = sizes[0] % replicas == 0 or sizes[0] >= 8 * replicas
        dim = 0 if is_even else sizes.index(max(sizes))
        return dim, even_counts(sizes[dim], replicas)

    def optimised_by(self, rank: int) -> Box:
        box = list(self.kept_by(rank))
        if split := self._split_of(box):
            (dim, counts), replica = split, self._ranks.index("dp", rank)
            box[dim] = boxes.run_of(box[dim], sum(counts[:replica]), sum(counts[: replica + 1]))
        return box

    def blocks_of(self, rank: int) -> Iterator[Block]:
        """Of its parameter, the rectangles that count as this rank's. Each element is in one."""
        replica, own = self._ranks.index("dp", rank), self.optimised_by(rank)
        if replica == 0 or self._split_of(self.kept_by(rank)):
            for part in self.parts:
                if part["ranks"][0] == rank % self._ranks.stride("dp"):
                    yield from boxes.blocks_of(part["ranges"], own)

    def views(self, x: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        """Of a tensor like the parameter, this rank's blocks, each with its start in the whole."""
        return [(start, x.detach()[place]) for start, place in self.blocks_of(self._ranks.rank)]

    def groups(self, rank: int) -> Iterator[tuple[tuple[int, ...], Box]]:
        """The parts that several ranks of this rank's replica keep, with those ranks."""
        for part in self.parts:
            replica = self._ranks.index("dp", rank)
            members = tuple(own for own in part["ranks"] if self._ranks.index("dp", own) == replica)
            if rank in members and len(members) > 1:
                yield members, part["ranges"]
