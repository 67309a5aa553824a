"""The weights that the passes of one step compute with, and the sums of their gradients."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kerf.training import boxes, collectives
from kerf.training.collectives import Pending
from kerf.training.ranks import Ranks
from kerf.training.shares import Share

# So many reductions run beside the backward pass, each with its operand still in memory.
_IN_FLIGHT = 8


def memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class WorkingWeights:
    """`types` are those to compute in, for each weight that the program reads. `trained` are those
    that get gradients."""

    def __init__(
        self,
        shares: Mapping[str, Share],
        types: Mapping[str, torch.dtype],
        trained: Collection[str],
        ranks: Ranks,
        zero: int,
    ) -> None:
        self._shares, self._types, self.trained = shares, types, trained
        self._ranks, self._zero = ranks, zero
        self._whole: dict[str, Tensor] = {}
        self._arriving: dict[str, Pending] = {}
        # Gradients before they are summed over the replicas, on their way, and after that.
        self._local: dict[str, Tensor] = {}
        self._reducing: deque[tuple[Share, Pending]] = deque()
        self._reduced: dict[str, Tensor] = {}
        self._seen: set[str] = set()

    @property
    def _replicas(self) -> Any:
        return self._ranks.group(self._ranks.along("dp"))

    def _gather(self, share: Share, dtype: torch.dtype) -> Pending:
        own = share.parameter.detach().to(dtype)
        return (
            collectives.all_gather(own, *share.split, self._replicas)
            if share.split
            else lambda: own
        )

    def _shared_blocks(
        self, share: Share, kept: Tensor
    ) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        for members, box in share.groups(self._ranks.rank):
            for _, place in boxes.blocks_of(box, share.kept):
                yield members, kept[place]

    def align_copies(self) -> None:
        """An optimizer that looks at a whole matrix would move staggered copies apart."""
        for share in self._shares.values():
            if (
                share.is_staggered
                and share.parameter.requires_grad
                and any(share.groups(self._ranks.rank))
            ):
                kept = self._gather(share, share.parameter.dtype)()
                for members, block in self._shared_blocks(share, kept):
                    with _contiguous(block) as own:
                        dist.broadcast(own, members[0], self._ranks.group(members))
                if share.split:
                    share.parameter.detach().copy_(
                        boxes.select(kept, boxes.positions_in(share.own, share.kept))
                    )

    def _fetch(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._whole and name not in self._arriving:
                self._arriving[name] = self._gather(self._shares[name], self._types[name])

    def _is_borrowed(self, name: str) -> bool:
        return self._zero == 3 and self._shares[name].split is not None

    def take(self, names: Collection[str], following: Sequence[str]) -> dict[str, Tensor]:
        """It starts to gather those that follow."""
        self._fetch([*names, *following])
        taken = {
            name: self._whole[name] if name in self._whole else self._arriving.pop(name)()
            for name in names
        }
        self._whole |= {name: x for name, x in taken.items() if not self._is_borrowed(name)}
        self._fetch(following)
        return taken

    def give_back(self, taken: Mapping[str, Tensor]) -> None:
        """Under ZeRO 3 this frees their memory, although an autograd graph still has them."""
        for name in filter(self._is_borrowed, taken):
            taken[name].untyped_storage().resize_(0)

    def take_again(self, taken: Mapping[str, Tensor], following: Sequence[str]) -> None:
        for name, x in self.take([*filter(self._is_borrowed, taken)], following).items():
            taken[name].untyped_storage().resize_(x.untyped_storage().nbytes())
            taken[name].data.copy_(x)

    def add_gradients(
        self, gradients: dict[str, Tensor], done: Collection[str], in_use: Iterable[Tensor]
    ) -> None:
        """It uses `gradients` up. `done` are weights that no later call has. A gradient may share
        its memory with those `in_use`."""
        taken = set(map(memory_of, in_use))
        for name in [*gradients]:
            x, share = gradients.pop(name), self._shares[name]
            if name in self._local:
                self._local[name] += x
            else:
                is_own = memory_of(x) not in taken and x.is_contiguous()
                taken.add(memory_of(x))
                self._local[name] = x.to(
                    share.parameter.dtype, copy=not is_own, memory_format=torch.contiguous_format
                )
            is_early = self._ranks.sizes["dp"] == 1 or (self._zero >= 2 and share.split)
            if (is_early or name in done) and not share.is_staggered:
                self._reduce(share)

    def _reduce(self, share: Share) -> None:
        x = self._local.pop(share.name)
        self._seen.add(share.name)
        if self._ranks.sizes["dp"] == 1 or not share.is_kept:
            self._keep(share, x)
            return
        pending = (
            collectives.reduce_scatter(x, *share.split, self._replicas)
            if share.split
            else collectives.all_reduce(x, self._replicas)
        )
        self._reducing.append((share, pending))
        self._await(_IN_FLIGHT)

    def _await(self, left: int) -> None:
        while len(self._reducing) > left:
            share, pending = self._reducing.popleft()
            self._keep(share, pending())

    def _keep(self, share: Share, x: Tensor) -> None:
        if share.is_staggered or not any(share.groups(self._ranks.rank)):
            _accumulate(share, x)
        elif share.name in self._reduced:
            self._reduced[share.name] += x
        else:
            self._reduced[share.name] = x

    def finish(self) -> None:
        """Does the sums that are left, and adds the results to the parameters' gradients."""
        shares = [share for name, share in self._shares.items() if name in self.trained]
        for share in shares:
            if share.name not in self._local and share.name not in self._seen:
                shape = (
                    [*map(boxes.size_of, share.kept)] if share.is_kept else share.parameter.shape
                )
                self._local[share.name] = share.parameter.new_zeros(shape)
            for members, block in (
                self._shared_blocks(share, self._local[share.name]) if share.is_staggered else ()
            ):
                with _contiguous(block) as own:
                    collectives.all_reduce(own, self._ranks.group(members))()
            if share.name in self._local:
                self._reduce(share)
        self._await(0)
        sums = [
            (
                share,
                collectives.all_reduce(self._reduced.pop(share.name), self._ranks.group(members)),
            )
            for share in shares
            if share.name in self._reduced
            for members, _ in share.groups(self._ranks.rank)
        ]
        for share, pending in sums:
            _accumulate(share, pending())

    def close(self) -> None:
        """Awaits what was gathered ahead for a piece that had nothing to do."""
        while self._arriving:
            self._arriving.popitem()[1]()


@contextmanager
def _contiguous(view: Tensor) -> Iterator[Tensor]:
    own = view.contiguous()
    yield own
    view.copy_(own)


def _accumulate(share: Share, x: Tensor) -> None:
    if not x.numel():  # Some optimizers divide by a parameter's size.
        return
    if share.parameter.grad is None:
        share.parameter.grad = x
    else:
        share.parameter.grad += x
