"""Cuts a rank's steps into pieces, each of which has an autograd graph of its own.

A piece ends at every exchange, and where few values are alive. It is the unit in which ZeRO gathers
weights and reduces gradients, and in which activations are recomputed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kerf.training.exchanges import Exchange
from kerf.training.program import Program, Step

# About the steps of a transformer's block.
_HORIZON = 48


@dataclass
class Piece:
    steps: list[Step]
    inputs: list[int]
    weights: list[str]
    outputs: list[int] = field(default_factory=list)
    # For each step, the values that no later one reads.
    dead: list[list[int]] = field(default_factory=list)


def reads(item: Piece | Step | Exchange) -> list[int]:
    if isinstance(item, Exchange):
        return [] if item.operand is None else [item.operand]
    return item.inputs if isinstance(item, Piece) else item.operands


def _writes(item: Step | Exchange) -> list[int]:
    if isinstance(item, Exchange):
        return [] if item.result is None else [item.result]
    return item.results


def find_dead(items: Sequence[Piece | Step | Exchange], kept: Iterable[int]) -> list[list[int]]:
    """For each item, the values that it is the last to read."""
    later, dead = set(kept), []
    for item in reversed(items):
        dead.append([*{*reads(item)} - later])
        later.update(reads(item))
    return dead[::-1]


def _needed(program: Program) -> list[Step | Exchange]:
    needed, items = set(program.results), []
    for item in reversed(program.items):
        if isinstance(item, Exchange) or not item.results or not needed.isdisjoint(item.results):
            items.append(item)
            needed.update(reads(item))
    return items[::-1]


def _count_alive(items: Sequence[Step | Exchange], weights: dict[int, Step]) -> list[int]:
    """Before each item: the values that come from weights and will still be read."""
    counted: set[int] = set()
    counts = []
    for item, dead in zip(items, find_dead(items, ()), strict=True):
        counts.append(len(counted))
        if isinstance(item, Exchange) or any(
            own in counted or own in weights for own in reads(item)
        ):
            counted.update(_writes(item))
        counted.difference_update(dead)
    return counts


def _runs(
    items: Sequence[Step | Exchange], weights: dict[int, Step]
) -> Iterator[list[Step] | Exchange]:
    alive = _count_alive(items, weights)
    run: list[Step] = []
    start, read = 0, 0
    for place, item in enumerate(items):
        is_narrow = alive[place] <= min(alive[place : place + _HORIZON], default=0)
        # Two values that an exchange leaves are often added at once, and only the sum need be kept.
        is_worth = read > 1 or alive[place] < alive[start]
        if run and (isinstance(item, Exchange) or (is_narrow and is_worth)):
            yield run
            run = []
        if isinstance(item, Exchange):
            yield item
            continue
        if not run:
            start, read = place, 0
        run.append(item)
        read += sum(own in weights for own in item.operands)
    if run:
        yield run


def _piece_of(run: list[Step], weights: dict[int, Step]) -> Piece:
    """Each piece reads its weights for itself."""
    steps: list[Step] = []
    inputs: list[int] = []
    known: set[int] = set()
    for step in run:
        for operand in dict.fromkeys(own for own in step.operands if own not in known):
            steps += [weights[operand]] if operand in weights else []
            inputs += [] if operand in weights else [operand]
            known.add(operand)
        steps.append(step)
        known.update(step.results)
    return Piece(steps, inputs, [*dict.fromkeys(step.weight for step in steps if step.weight)])


def cut(program: Program) -> list[Piece | Exchange]:
    items = _needed(program)
    outside = {*program.results, *(own.operand for own in items if isinstance(own, Exchange))}
    weights = {
        own.results[0]: own
        for own in items
        if isinstance(own, Step) and own.weight and own.results[0] not in outside
    }
    others = [
        own for own in items if isinstance(own, Exchange) or weights.keys().isdisjoint(own.results)
    ]
    parts = [
        own if isinstance(own, Exchange) else _piece_of(own, weights)
        for own in _runs(others, weights)
    ]
    wanted = {*program.results, *(value for part in parts for value in reads(part))}
    for part in parts:
        if isinstance(part, Piece):
            part.outputs = [own for step in part.steps for own in step.results if own in wanted]
            part.dead = find_dead(part.steps, part.outputs)
    return parts
