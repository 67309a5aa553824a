"""The forward and the backward pass of a micro-batch, and the order of those in a pipeline."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from kerf.training.context import Context
from kerf.training.exchanges import Exchange
from kerf.training.pieces import Piece, cut, find_dead
from kerf.training.program import Program
from kerf.training.working import WorkingWeights, memory_of


class _Enter(torch.autograd.Function):
    """Starts a graph at a tensor. A leaf would keep its memory even if no derivative reads it."""

    @staticmethod
    def forward(_: Any, anchor: Tensor, holder: list[Tensor]) -> Tensor:
        return holder[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None


@dataclass
class _Graph:
    # By a value's number or a weight's name.
    inputs: dict[Any, GradientEdge]
    outputs: dict[int, GradientEdge]
    weights: dict[str, Tensor]


class Route:
    """What every pass of a program goes through."""

    def __init__(self, program: Program) -> None:
        self.arguments, self.results = program.arguments, program.results
        self.parts = cut(program)
        self.dead = find_dead(self.parts, self.results)
        pieces = [part for part in self.parts if isinstance(part, Piece)]
        self.first_readers = {name: own for own in reversed(pieces) for name in own.weights}
        readers = [own for own in pieces if own.weights]
        self.before = {
            id(own): other.weights for other, own in zip(readers, readers[1:], strict=False)
        }
        self.after = {
            id(own): other.weights for own, other in zip(readers, readers[1:], strict=False)
        }


class Pass:
    def __init__(
        self, route: Route, weights: WorkingWeights, context: Context, *, recomputes: bool
    ) -> None:
        self._route, self._weights, self._context = route, weights, context
        self._recomputes = recomputes
        self._anchor = torch.zeros((), requires_grad=True)
        # The values that have gradients.
        self._varying: set[int] = set()
        # For each part, what its backward pass needs.
        self._kept: list[Any] = []
        self._sent: list[Any] = []

    def _enter(
        self, x: Tensor, key: Any, edges: dict[Any, GradientEdge], *, varies: bool
    ) -> Tensor:
        if varies and torch.is_grad_enabled():
            x = _Enter.apply(self._anchor, [x])  # type: ignore[no-untyped-call]
            edges[key] = get_gradient_edge(x)
        return x

    def _run(
        self, piece: Piece, inputs: dict[int, Tensor], following: Sequence[str]
    ) -> tuple[dict[int, Tensor], _Graph]:
        graph = _Graph({}, {}, self._weights.take(piece.weights, following))
        values: dict[Any, Tensor] = {
            key: self._enter(
                x, key, graph.inputs, varies=key in self._varying or key in self._weights.trained
            )
            for key, x in (*inputs.items(), *graph.weights.items())
        }
        for step, dead in zip(piece.steps, piece.dead, strict=True):
            keys = [step.weight] if step.weight else step.operands
            results = step.run(self._context, *(values[key] for key in keys))
            values.update(
                zip(step.results, [results] if torch.is_tensor(results) else results, strict=True)
            )
            for key in dead:
                del values[key]
        graph.outputs = {
            key: get_gradient_edge(values[key])
            for key in piece.outputs
            if values[key].requires_grad
        }
        # The memory of a gathered weight is about to be given back.
        borrowed = set(map(memory_of, graph.weights.values()))
        outputs = {key: values[key].detach() for key in piece.outputs}
        return {
            key: x.clone() if memory_of(x) in borrowed else x for key, x in outputs.items()
        }, graph

    def forward(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        route = self._route
        values: dict[Any, Any] = dict(zip(route.arguments, arguments, strict=True))
        for part, dead in zip(route.parts, route.dead, strict=True):
            if isinstance(part, Exchange):
                x = values[part.result] = part.run(
                    part.forward, self._context, values.get(part.operand), self._sent
                )
                self._kept.append(None if x is None else torch.empty_like(x, device="meta"))
                if part.backward and part.result is not None:
                    self._varying.add(part.result)
            else:
                inputs = {key: values[key] for key in part.inputs}
                outputs, graph = self._run(part, inputs, route.after.get(id(part), ()))
                self._weights.give_back(graph.weights)
                values |= outputs
                self._varying.update(graph.outputs)
                is_dropped = (
                    self._recomputes and graph.outputs and (part.weights or len(part.steps) > 1)
                )
                self._kept.append(inputs if is_dropped else graph)
                del inputs, outputs, graph
            for key in dead:
                del values[key]
        return [values[key] for key in route.results]

    def backward(self, scale: float, *, is_last: bool) -> None:
        """`is_last` says that no later pass adds to the gradients."""
        seed = torch.full((), scale, dtype=torch.float64, device=self._context.device)
        gradients: dict[Any, Tensor] = dict.fromkeys(self._route.results[:1], seed)
        for part in reversed(self._route.parts):
            if isinstance(part, Exchange):
                found = self._exchange_back(part, gradients)
            else:
                found = self._differentiate(part, gradients)
                own = {name: found.pop(name) for name in part.weights if name in found}
                done = [
                    name
                    for name in part.weights
                    if is_last and self._route.first_readers[name] is part
                ]
                self._weights.add_gradients(
                    own, done, in_use=[*gradients.values(), *found.values()]
                )
                del own
            for key in [*found]:
                x = found.pop(key)
                gradients[key] = gradients[key] + x if key in gradients else x

    def _exchange_back(self, part: Exchange, gradients: dict[Any, Tensor]) -> dict[Any, Tensor]:
        like, given = self._kept.pop(), gradients.pop(part.result, None)
        if not part.backward:
            return {}
        if given is None and like is not None:  # The other ranks may have terms.
            given = torch.zeros_like(like, device=self._context.device)
        x = part.run(part.backward, self._context, given, self._sent)
        return {part.operand: x} if x is not None and part.operand in self._varying else {}

    def _differentiate(self, piece: Piece, gradients: dict[Any, Tensor]) -> dict[Any, Tensor]:
        graph, before = self._kept.pop(), self._route.before.get(id(piece), ())
        given = {key: gradients.pop(key) for key in piece.outputs if key in gradients}
        if not given:
            return {}
        if isinstance(graph, _Graph):
            self._weights.take_again(graph.weights, before)
        else:
            graph = self._run(piece, graph, before)[1]
        found = torch.autograd.grad(
            [graph.outputs[key] for key in given],
            [*graph.inputs.values()],
            [*given.values()],
            allow_unused=True,
        )
        self._weights.give_back(graph.weights)
        return {key: x for key, x in zip(graph.inputs, found, strict=True) if x is not None}

    def finish(self) -> None:
        for work, _ in self._sent:
            work.wait()
        self._sent.clear()


def run_pipeline(
    passes: Sequence[tuple[Pass, Sequence[Tensor]]], later_stages: int, scale: float | None
) -> list[list[Tensor]]:
    """One forward and one backward pass in turn, once the later stages all have work. Without a
    `scale` for the loss, only forward passes. Returns each one's results."""
    results = []
    waiting: deque[Pass] = deque()
    done: list[Pass] = []

    def go_back(*, is_last: bool) -> None:
        while done:  # The stage before has had time to take its gradients.
            done.pop().finish()
        done.append(waiting.popleft())
        if scale is not None:
            done[0].backward(scale, is_last=is_last)

    for number, (own, arguments) in enumerate(passes, 1):
        results.append(own.forward(arguments))
        waiting.append(own)
        while len(waiting) > (later_stages if number < len(passes) else 0):
            go_back(is_last=number == len(passes) and len(waiting) == 1)
    done[0].finish()
    return results
