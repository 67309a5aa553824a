"""Parts of a tensor that have some runs of indices in each dimension."""

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

# Half-open ranges that ascend.
Runs = Sequence[Sequence[int]]
Box = Sequence[Runs]


def size_of(runs: Runs) -> int:
    return sum(end - begin for begin, end in runs)


def everything(shape: Sequence[int]) -> Box:
    return [[(0, size)] for size in shape]


def unite(runs: Runs) -> Runs:
    """Of ranges in any order that do not overlap, or are the same."""
    united: list[tuple[int, int]] = []
    for begin, end in sorted(map(tuple, runs)):
        joins = united and begin <= united[-1][1]
        united.append((united.pop()[0] if joins else begin, end))
    return united


def _overlaps(runs: Runs, outer: Runs) -> Iterator[tuple[int, int, int]]:
    """For what both have: the first index, its position among those of `outer`, and the count."""
    position = 0
    for first, last in outer:
        for begin, end in runs:
            if (count := min(end, last) - (start := max(begin, first))) > 0:
                yield start, position + start - first, count
        position += last - first


def positions_in(box: Box, outer: Box) -> Box:
    return [
        unite([(at, at + count) for _, at, count in _overlaps(runs, around)])
        for runs, around in zip(box, outer, strict=True)
    ]


def run_of(runs: Runs, begin: int, end: int) -> Runs:
    """The indices at these positions among `runs`."""
    kept, position = [], 0
    for first, last in runs:
        low, high = max(begin - position, 0), min(end - position, last - first)
        kept += [(first + low, first + high)] * (low < high)
        position += last - first
    return kept


def blocks_of(box: Box, outer: Box) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each rectangle that both have: where it starts, and its place in a tensor of `outer`."""
    for sides in product(*map(list, map(_overlaps, box, outer))):
        yield tuple(side[0] for side in sides), tuple(slice(at, at + n) for _, at, n in sides)


def select(x: Tensor, box: Sequence[Runs | None] | None) -> Tensor:
    """None stands for everything."""
    for dim, runs in enumerate(box or ()):
        if runs is not None and size_of(runs) != x.shape[dim]:
            parts = [x.narrow(dim, begin, end - begin) for begin, end in runs or [(0, 0)]]
            x = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return x
