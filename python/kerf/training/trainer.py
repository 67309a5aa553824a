"""One step of training on this rank: from a batch to the gradients of its shares."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerf.errors import KerfError
from kerf.training import collectives
from kerf.training.compiling import Compiled
from kerf.training.context import Context
from kerf.training.passes import Pass, Route, run_pipeline
from kerf.training.program import Program
from kerf.training.ranks import first_unlike
from kerf.training.shares import Share
from kerf.training.tracing import Batch
from kerf.training.translated import Job
from kerf.training.working import WorkingWeights

# So many traces are kept for batches of one form.
_KEPT = 16


def digest(content: Any) -> str:
    return hashlib.sha1(content).hexdigest()


class _Seen(NamedTuple):
    """What ranks tell each other of their batches."""

    form: str
    rows: int
    other_sizes: list[tuple[int, ...]]
    contents: dict[str, str]


def _see(batch: Batch) -> _Seen:
    if hollow := [name for name, x in zip(batch.names, batch.tensors, strict=True) if x.is_meta]:
        raise KerfError(f"{hollow[0]} is on the meta device, and has no values")
    flat = (x.cpu().reshape(-1).contiguous().view(torch.uint8).numpy() for x in batch.tensors)
    contents = {
        name: f"{x.shape} {digest(own)}"
        for name, x, own in zip(batch.names, batch.tensors, flat, strict=True)
    }
    return _Seen(batch.form, batch.rows, [tuple(x.shape[1:]) for x in batch.tensors], contents)


@dataclass
class _Ready:
    compiled: Compiled
    route: Route
    # The parameters that get gradients.
    trained: set[str]


def _placement(parts: Any) -> Any:
    return [(part["ranges"], part["ranks"]) for part in parts]


class Trainer:
    """`compile_for` takes a batch and all replicas' rows. The first batch decides the shares."""

    def __init__(
        self,
        job: Job,
        compile_for: Callable[[Batch, int], Compiled],
        example: Mapping[str, Any],
        *,
        zero: int,
        recomputes: bool,
    ) -> None:
        self._job, self._compile_for, self._ranks = job, compile_for, job.ranks
        self._zero, self._recomputes = zero, recomputes
        self._parameters = dict(job.module.named_parameters())
        self._programs: dict[Any, list[_Ready]] = defaultdict(list)
        self.shares: dict[str, Share] = {}
        self.seed = self.steps = 0
        self.batch_number = 0
        batch, seen = self._compare("parallelize", example, needs_same_values=False)
        self.first = self._prepare("parallelize", batch, seen, counts=False)[0].compiled.exported
        everyone = range(self._ranks.count)
        self._ranks.create(
            dict.fromkeys(
                members
                for share in self.shares.values()
                for rank in everyone
                for members, _ in share.groups(rank)
            )
        )

    def _compare(
        self, doing: str, arguments: Mapping[str, Any], *, needs_same_values: bool = True
    ) -> tuple[Batch, list[_Seen]]:
        batches: list[Batch] = []

        def see() -> _Seen:
            batches.append(Batch.of(arguments))
            return (
                _see(batches[0])
                if needs_same_values or not any(x.is_meta for x in batches[0].tensors)
                else _Seen(batches[0].form, batches[0].rows, [], {})
            )

        ranks, seen = self._ranks, self._ranks.exchange(doing, see)
        if (odd := first_unlike([own.form for own in seen])) is not None:
            raise KerfError(
                f"ranks 0 and {odd} have other arguments: {seen[0].form} and {seen[odd].form}"
            )
        size = ranks.stride("dp") if self._job.local_batch else ranks.count
        for first in range(0, ranks.count if needs_same_values else 0, size):
            if (odd := first_unlike(seen, range(first, first + size))) is not None:
                name = next(
                    own
                    for own, value in seen[first].contents.items()
                    if seen[odd].contents[own] != value
                )
                advice = (
                    "read the data through model.sampler"
                    if self._job.local_batch
                    else "give all the same, shuffled with one seed, or pass local_batch=True"
                )
                raise KerfError(
                    f"ranks {first} and {odd} have different values of {name}; {advice}"
                )
        return batches[0], seen

    def _row_counts(self, seen: list[_Seen]) -> list[int] | None:
        is_local = self._job.local_batch and self._ranks.sizes["dp"] > 1
        return [own.rows for own in seen[:: self._ranks.stride("dp")]] if is_local else None

    def _prepare(
        self, doing: str, batch: Batch, seen: list[_Seen], *, counts: bool = True
    ) -> tuple[_Ready, int]:
        """The program for the batch, and the labels that count in that of all replicas."""
        row_counts, chosen = self._row_counts(seen), []

        def choose() -> tuple[str, int]:
            chosen.append(ready := self._find(batch, sum(row_counts or [batch.rows])))
            translated = ready.compiled.translated
            if row_counts and not translated.loss and not batch.rows:
                raise KerfError("this replica's batch has no rows; give each at least one")
            return digest(translated.text.encode()), translated.count(batch) if counts else 0

        texts, labels = zip(*self._ranks.exchange(doing, choose), strict=True)
        size = self._ranks.stride("dp")
        # Replicas with batches of other sizes may have other traces.
        for first in range(0, self._ranks.count, size):
            is_like_first = seen[first].other_sizes == seen[0].other_sizes
            if (
                odd := first_unlike(
                    texts, [0 if is_like_first else first, *range(first, first + size)]
                )
            ) is not None:
                raise KerfError(
                    f"rank {odd} has another module than rank {0 if is_like_first else first}, or "
                    "one in another mode, or with other frozen parameters"
                )
        return chosen[0], sum(labels[::size]) if row_counts else labels[0]

    def _find(self, batch: Batch, rows: int) -> _Ready:
        for name, share in self.shares.items():
            self._parameters[name].requires_grad_(share.parameter.requires_grad)
        modes = tuple(part.training for part in self._job.module.modules())
        known = self._programs[
            batch.form, modes, tuple(x.requires_grad for x in self._parameters.values())
        ]
        ready = next((own for own in known if own.compiled.translated.suits(batch, rows)), None)
        if ready is None:
            known[:] = [
                ready := self._make_ready(self._compile_for(batch, rows)),
                *known[: _KEPT - 1],
            ]
        return ready

    def _make_ready(self, compiled: Compiled) -> _Ready:
        parts, translated = compiled.exported["plan"]["gradients"], compiled.translated
        self.shares = self.shares or {
            name: Share(name, x.shape, parts.get(name, []), self._ranks, has_zero=self._zero > 0)
            for name, x in self._parameters.items()
        }
        for name, own in parts.items():
            if _placement(own) != _placement(self.shares[name].parts):
                raise KerfError(
                    f"for this batch or mode, the module needs another split of {name} than for "
                    "the example; call parallelize with an example like it, after module.train()"
                )
        kept = {name: share.kept for name, share in self.shares.items()}
        program = Program(
            compiled.exported["program"], translated.calls, kept, self._ranks, translated.loss
        )
        return _Ready(
            compiled, Route(program), {name for name, own in parts.items() if own[0]["summed"]}
        )

    def step(self, arguments: Mapping[str, Any], scale: float | None) -> Tensor:
        """Returns the loss. With a `scale`, it adds that times the gradient to the parameters'."""
        doing, ranks = "a forward pass" if scale is None else "forward_backward", self._ranks
        batch, seen = self._compare(
            f"{doing} with the scale {scale}" if scale not in (None, 1) else doing, arguments
        )
        ready, count = self._prepare(doing, batch, seen)
        self.batch_number = (
            0 if self._row_counts(seen) else int(digest(repr(seen[0].contents).encode())[:7], 16)
        )
        is_ragged = any(own.other_sizes != seen[0].other_sizes for own in seen)
        context = Context(ranks, hash((self.seed, self.steps)), 1, is_ragged=is_ragged)
        translated = ready.compiled.translated
        passes = translated.passes(batch, self._row_counts(seen), count, context)
        for name in ready.trained:  # One that was frozen at first.
            if (x := self.shares[name].parameter).dtype == torch.bfloat16:
                x.data = x.data.float()
        types = {name: self._job.type_for(x) for name, x in self._parameters.items()}
        weights = WorkingWeights(self.shares, types, ready.trained, ranks, self._zero)
        devices = [ranks.device] * (ranks.device.type == "cuda")
        with (
            ranks.ending_job_on_failure(),
            torch.random.fork_rng(devices),
            torch.set_grad_enabled(scale is not None),
            torch.autocast(ranks.device.type, enabled=False),
        ):
            weights.align_copies()
            later_stages = ranks.sizes["pp"] - 1 - ranks.index("pp")
            own = [
                (Pass(ready.route, weights, one, recomputes=self._recomputes), given)
                for one, given in passes
            ]
            results = run_pipeline(own, later_stages, scale)
            weights.close()
            if scale is not None:
                weights.finish()
            loss = sum(
                (one[0] for one in results if one),
                torch.zeros((), dtype=torch.float64, device=ranks.device),
            )
            loss = collectives.summed(loss, ranks.group()) if ranks.count > 1 else loss
        translated.keep(results[0][1:], self._job.buffers)
        self.steps += scale is not None or self._job.module.training
        return (loss * torch.nan if translated.loss and not count else loss).float()

    def gradient_norm(self, order: float) -> Tensor:
        ranks = self._ranks
        blocks = [
            x
            for share in self.shares.values()
            if share.parameter.grad is not None
            for _, x in share.views(share.parameter.grad)
        ]
        # In parts, since the CPU adds up a long f32 tensor inexactly.
        parts = [
            part
            for x in blocks
            for part in (
                x.split(max((1 << 20) * len(x) // x.numel(), 1)) if x.ndim and x.is_cpu else [x]
            )
        ]
        norms = [
            torch.zeros((), device=ranks.device),
            *(torch.linalg.vector_norm(x, order).float() for x in parts),
        ]
        own = torch.linalg.vector_norm(torch.stack(norms).double(), order)
        every = ranks.exchange(f"clip_grad_norm_ with the norm {order}", own.item)
        norm: torch.Tensor = torch.linalg.vector_norm(
            torch.tensor(every, dtype=torch.float64), order
        )
        return norm.float().to(ranks.device)
