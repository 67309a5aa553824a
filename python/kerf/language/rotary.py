"""Finds rotary position encodings by what they compute, however they are written."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import torch
from torch.fx import Node

from kerf.language.evaluation import Known, Run, shape_of, token_dims
from kerf.pytorch.walk import aten_name

# With a product by a table of positions, these are linear in what comes from the tokens.
_LINEAR = {
    "_to_copy", "_unsafe_view", "add", "alias", "cat", "chunk", "clone", "concat", "contiguous",
    "flatten", "neg", "reshape", "select", "slice", "split", "split_with_sizes", "stack", "sub",
    "to", "transpose", "permute", "type_as", "unbind", "unflatten", "unsqueeze", "view",
    "view_as_complex", "view_as_real", "getitem",
}  # fmt: skip
_MOST_GROWTH = 12

# The last takes its pairs from neighbours, and puts them into the halves.
Pairing = Literal["halves", "neighbours", "regrouped"]


@dataclass(frozen=True)
class Rotation:
    pairing: Pairing
    frequencies: tuple[float, ...]
    scale: float
    long_frequencies: tuple[float, ...] = ()
    long_after: int = 0

    def apply(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`x` is [tokens, heads, size]."""
        is_long = self.long_after and positions.max() >= self.long_after
        frequencies = torch.tensor(
            self.long_frequencies if is_long else self.frequencies, dtype=torch.float64
        )
        turns = torch.polar(
            torch.tensor(self.scale).double(), positions[:, None, None] * frequencies
        )
        (first, second), (to_first, to_second) = _pairs(self.pairing, len(frequencies))
        turned, result = torch.complex(x[..., first], x[..., second]) * turns, x.clone()
        result[..., to_first], result[..., to_second] = turned.real, turned.imag
        return result


def _pairs(pairing: Pairing, count: int) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
    """Where the pairs' first and second features come from, and where they go."""
    halves = slice(0, count), slice(count, 2 * count)
    neighbours = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return (
        halves if pairing == "halves" else neighbours,
        neighbours if pairing == "neighbours" else halves,
    )


def _name(node: Node) -> str:
    return aten_name(node) or getattr(node.target, "__name__", "")


class Rotations:
    """`found` has for each result of a rotation its input, and the rotation."""

    def __init__(self, graph: torch.fx.Graph, known: Known, context: int) -> None:
        self._known, self._context = known, max(context, 2)
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self.found: dict[Node, tuple[Node, Rotation]] = {}
        covered: set[Node] = set()
        for node in graph.nodes:
            if node in covered or not self._is_product(node):
                continue
            # The largest, so that features which are passed on unturned are part of it.
            best = None
            for region, source, result in islice(self._regions(node), _MOST_GROWTH):
                if shape_of(source) == shape_of(result) and (
                    rotation := self._read(source, result)
                ):
                    best = set(region), source, result, rotation
            if best:
                covered |= best[0]
                self.found[best[2]] = best[1], best[3]

    def _is_product(self, node: Node) -> bool:
        """Of something that comes from the tokens, and a table of positions."""
        tables = [each for each in node.all_input_nodes if each in self._known and token_dims(each)]
        return _name(node) == "mul" and node not in self._known and bool(tables)

    def _is_linear(self, node: Node) -> bool:
        return self._is_product(node) or (node.op == "call_function" and _name(node) in _LINEAR)

    def _users(self, node: Node) -> list[Node]:
        # Some only check or copy its type.
        return [
            user
            for user in node.users
            if user not in self._known
            and (user.users or user.op == "output")
            and node in self._known.unknown_inputs(user)
        ]

    def _regions(self, start: Node) -> Iterator[tuple[set[Node], Node, Node]]:
        """Ever larger sets of linear ops around `start` that have one input and one result."""
        region, order = {start}, self._order.__getitem__
        while True:
            sources = {
                each for node in region for each in self._known.unknown_inputs(node)
            } - region
            results = {node for node in region if not region.issuperset(self._users(node))}
            readers = sorted(
                {user for node in results for user in self._users(node)} - region, key=order
            )
            if not sources or not readers:
                return
            latest = max(sources, key=order)
            if len(sources) == 1 and len(results) == 1:
                yield region, latest, min(results, key=order)
            is_complex = "view_as_complex" in map(_name, (latest, *latest.users))
            goes_back = len(sources) > 1 or is_complex or not self._is_linear(readers[0])
            following = latest if goes_back else readers[0]
            if not self._is_linear(following):
                return
            region.add(following)

    def _read(self, source: Node, result: Node) -> Rotation | None:
        shape, dims = shape_of(source), token_dims(source)
        is_real = all(own.meta["val"].is_floating_point() for own in (source, result))
        if (
            not is_real
            or len(dims) != 1
            or dims[0] == len(shape) - 1
            or not shape[dims[0]].is_Symbol
        ):
            return None
        probe = _Probe(self._known, source, result)
        try:
            return probe.read(self._context)
        except (RuntimeError, IndexError):  # Positions that do not count up may not suit its code.
            return None


class _Probe:
    """Runs the ops from `source` to `result` on made-up inputs."""

    def __init__(self, known: Known, source: Node, result: Node) -> None:
        self._known, self._source, self._result = known, source, result
        self._dim = token_dims(source)[0]
        self._rest = [size for size in shape_of(source) if isinstance(size, int)]

    def run(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`x` is [tokens, heads, size], and so is the result."""
        x = x.expand(-1, math.prod(self._rest[:-1]), -1)
        given = x.reshape(-1, *self._rest).movedim(0, self._dim).contiguous()
        run = Run(self._known, len(positions), positions, {self._source: given})
        result: torch.Tensor = run(self._result).movedim(self._dim, 0).reshape(x.shape)
        return result

    def matrix(self, position: int, last: int = 1) -> torch.Tensor:
        """From features to features, in a request that reaches the position `last`."""
        size = self._rest[-1]
        x = torch.eye(size + 1, size, dtype=torch.float64)[:, None]
        return self.run(x, torch.tensor([position] * size + [last]))[:size, 0]

    def read(self, context: int) -> Rotation | None:
        start, step, size = self.matrix(0), self.matrix(1), self._rest[-1]
        scale, partners = float(start[0, 0]), step[0].nonzero().flatten().tolist()
        if len(partners) != 2 or partners[0] != 0 or scale <= 0:
            return None
        turned = int(((step != 0).sum(1) > 1).nonzero().max()) // 2 + 1
        kinds: list[tuple[Pairing, int]] = [("halves", partners[1]), ("regrouped", partners[1])]
        for pairing, count in [*kinds, ("neighbours", turned), ("neighbours", size // 2)]:
            if 2 * count <= size and self._holds(
                own := self._fit(pairing, count, scale, context), context
            ):
                return own
        return None

    def _fit(self, pairing: Pairing, count: int, scale: float, context: int) -> Rotation:
        (first, _), (to_first, to_second) = _pairs(pairing, count)

        def frequencies(last: int) -> tuple[float, ...]:
            rows = self.matrix(1, last)[first]
            angles = torch.atan2(rows[:, to_second].diagonal(), rows[:, to_first].diagonal())
            return tuple(angles.float().tolist())

        rotation = Rotation(pairing, frequencies(1), scale)
        if (long := frequencies(context - 1)) == rotation.frequencies:
            return rotation
        # Some encodings change for the whole request once that is long.
        short_end, long_end = 1, context - 1
        while long_end - short_end > 1:
            middle = (short_end + long_end) // 2
            short_end, long_end = (
                (short_end, middle) if frequencies(middle) == long else (middle, long_end)
            )
        return replace(rotation, long_frequencies=long, long_after=long_end)

    def _holds(self, rotation: Rotation, context: int) -> bool:
        draw: Any = torch.Generator().manual_seed(0)
        for end in {context, rotation.long_after or context, min(context, 9)}:
            positions = torch.cat(
                [torch.tensor([0, end - 1]), torch.randint(end, (14,), generator=draw)]
            )
            x = torch.randn(16, math.prod(self._rest[:-1]), self._rest[-1], generator=draw).double()
            error = (self.run(x, positions) - rotation.apply(x, positions)).abs().amax((1, 2))
            # A table in f32 is off by the rounding of its angles.
            if not (error <= 1e-5 + 1e-6 * positions).all():
                return False
        return True
