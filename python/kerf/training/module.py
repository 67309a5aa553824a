"""What `kerf.parallelize` returns."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DistributedSampler

from kerf.errors import KerfError
from kerf.pytorch.walk import DTYPES
from kerf.training import boxes, saving
from kerf.training.checkpoints import Checkpoints
from kerf.training.compiling import Compiled, compile_for
from kerf.training.options import Options
from kerf.training.ranks import Ranks, first_unlike
from kerf.training.skeleton import copy_with, hollow
from kerf.training.sources import Source
from kerf.training.traces import GradientTrace
from kerf.training.tracing import Batch
from kerf.training.trainer import Trainer
from kerf.training.translated import Job

Folder = str | os.PathLike[str]


def _require_same(
    ranks: Ranks, what: str, find: Callable[[], Mapping[str, Any]], advice: str
) -> None:
    every = ranks.exchange("parallelize", find)
    if (odd := first_unlike(every)) is not None:
        key = next(
            key for key in (*every[0], *every[odd]) if every[0].get(key) != every[odd].get(key)
        )
        raise KerfError(f"ranks 0 and {odd} have different {what}, first in {key}; {advice}")


def _check_module(module: nn.Module, options: Options) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not a {type(module).__name__}")
    for path, part in module.named_modules():
        if part._backward_hooks or part._backward_pre_hooks:
            raise KerfError(f"{path or 'the module'} has a backward hook, which would never run")
    for name, x in module.named_parameters():
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            raise KerfError(f"{name} has a hook for its gradient, which would never run")
        if type(x) is not nn.Parameter:
            raise KerfError(
                f"{name} is a {type(x).__name__}; give parallelize a module that is neither "
                "sharded nor quantised"
            )
        if x.dtype == torch.float16 and options.dtype is None:
            raise KerfError(
                f'{name} is f16, in which gradients underflow; pass dtype="bf16" or "f32"'
            )
    if not any(x.requires_grad for x in module.parameters()):
        raise KerfError("the module has no parameter that requires a gradient")


class _Part(nn.Module):
    """Has the shares of one of the module's parts, and passes a change of mode on to that."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.training, self._set_mode = original.training, original.train

    def train(self, mode: bool = True) -> Self:
        self._set_mode(mode)
        return super().train(mode)


def _watch_optimizers(owner: nn.Module, module: nn.Module) -> None:
    """While `owner` lives, an optimizer of the module's own parameters may not step in vain."""
    originals = weakref.WeakValueDictionary({id(x): x for x in module.parameters()})

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        own = [x for group in optimizer.param_groups for x in group["params"]]
        if any(id(x) in originals for x in own) and all(x.grad is None for x in own):
            raise KerfError(
                "this optimizer has the parameters of the module that was given to parallelize, "
                "which get no gradients; make it from the parameters() of the result"
            )

    weakref.finalize(owner, register_optimizer_step_pre_hook(check).remove)


class ParallelModule(nn.Module):
    """Its parameters are this rank's shares, under the module's names. All ranks must make the
    same calls of the methods below, in the same order."""

    def __init__(
        self, module: nn.Module, example: Mapping[str, Any], read_options: Callable[[], Options],
        weights: Folder | None, device: torch.device | str | None,
        compiler: Callable[[Job, Batch, int, Mapping[str, bool]], Compiled] = compile_for,
    ) -> None:  # fmt: skip
        super().__init__()
        ranks = self._ranks = Ranks(device)
        options = ranks.together("parallelize", read_options)
        _require_same(ranks, "options", options._asdict, "give all ranks the same")
        ranks.arrange(options.mesh or {"dp": ranks.count})
        seed = ranks.exchange("parallelize", torch.initial_seed)[0]

        def find_source() -> Source:
            _check_module(module, options)
            return Source(module, weights, seed)

        source = ranks.together("parallelize", find_source)
        _require_same(
            ranks,
            "weights",
            source.digests,
            "load the same, or call torch.manual_seed before you build the module",
        )
        job = self._job = ranks.together(
            "parallelize", lambda: self._make_job(module, source, options)
        )
        recomputes = options.activation_checkpointing
        for part in job.module.modules():  # transformers' own switch, for which Kerf recomputes.
            if vars(part).get("gradient_checkpointing") is True:
                recomputes, vars(part)["gradient_checkpointing"] = True, False
        self._trainer = Trainer(
            job,
            lambda batch, rows: compiler(job, batch, rows, options.switches),
            example,
            zero=options.zero,
            recomputes=recomputes,
        )
        self._trainer.seed = seed
        ranks.together("parallelize", lambda: self._load(source))
        _watch_optimizers(self, module)
        self._origin = source.folder
        self._trace: GradientTrace | None = None
        self.training = module.training
        self.rank, self.device = ranks.rank, ranks.device
        self.plan: dict[str, Any] = self._trainer.first["plan"]
        self.plan_table: str = self._trainer.first["table"]

    def _make_job(self, module: nn.Module, source: Source, options: Options) -> Job:
        buffers = {
            name: source.read(name, boxes.everything(x.shape)).to(
                self._ranks.device, x.dtype, copy=True
            )
            for name, x in module.named_buffers()
        }
        skeleton = copy_with(module, lambda _, x: hollow(x))
        return Job(
            skeleton, buffers, self._ranks, options.dtype, options.microbatches, options.local_batch
        )

    def _owner_of(self, name: str) -> tuple[nn.Module, str]:
        *path, leaf = name.split(".")
        owner: Any = self
        original = self._job.module
        for part in path:
            original = original.get_submodule(part)
            owner = owner._modules.setdefault(part, _Part(original))
        return owner, leaf

    def _load(self, source: Source) -> None:
        for name, x in self._job.module.named_parameters():
            share, is_narrow = (
                self._trainer.shares[name],
                x.dtype in (torch.bfloat16, torch.float16),
            )
            # In 16 bits, most of an optimizer's step would be rounded away.
            dtype = torch.float32 if is_narrow and x.requires_grad else x.dtype
            own = (
                source.read(name, share.own) if share.is_kept else torch.empty([0] * max(x.ndim, 1))
            )
            values = own.to(
                self._ranks.device, dtype, copy=True, memory_format=torch.contiguous_format
            )
            owner, leaf = self._owner_of(name)
            share.parameter = owner._parameters[leaf] = nn.Parameter(values, x.requires_grad)
        for name, buffer in self._job.buffers.items():
            owner, leaf = self._owner_of(name)
            owner._buffers[leaf] = buffer
        source.check_unused()

    def train(self, mode: bool = True) -> Self:
        self._job.module.train(mode)
        return super().train(mode)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """One rank's would pass for the model's, and lose the rest."""
        raise KerfError(
            "a rank has only its shares of the weights; call full_state_dict() or "
            "save_checkpoint() on all ranks"
        )

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        raise KerfError(
            "a rank has only its shares of the weights; call load_checkpoint(), or load the "
            "module before parallelize"
        )

    def forward(self, /, **batch: Any) -> Tensor:
        """The whole batch's loss, with no gradients. For validation, call `eval()` first."""
        return self._trainer.step(batch, None)

    def forward_backward(self, /, *, loss_scale: float = 1.0, **batch: Any) -> Tensor:
        """Returns the whole batch's loss, and adds `loss_scale` times its gradient to `.grad`."""
        trainer = self._trainer
        loss = trainer.step(batch, float(loss_scale))
        if trace := self._trace:
            norm = float(trainer.gradient_norm(2.0))
            self._ranks.together(
                "trace", lambda: trace.add_step(trainer.shares, loss, norm, trainer.batch_number)
            )
        return loss

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As PyTorch's, of the whole model's gradient. Returns its norm before clipping."""
        if not norm_type > 0:
            raise KerfError(f"norm_type must be positive, not {norm_type}")
        norm = self._trainer.gradient_norm(float(norm_type))
        torch.nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm

    def sampler(
        self, dataset: Sized, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False
    ) -> DistributedSampler[int]:
        """For `local_batch=True`: deals the rows to the replicas, the same to all ranks of each."""
        ranks, rows = self._ranks, dataset
        replicas, own = (ranks.sizes["dp"], ranks.index("dp")) if self._job.local_batch else (1, 0)
        return DistributedSampler(rows, replicas, own, shuffle, seed, drop_last)  # type: ignore[arg-type]

    def _saved_buffers(self) -> dict[str, Tensor]:
        saved = self._job.module.state_dict().keys()
        return {name: x for name, x in self._job.buffers.items() if name in saved}

    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self._ranks, self._trainer.shares, self._saved_buffers())

    def save_checkpoint(self, folder: Folder, optimizer: Any = None, *others: Any) -> None:
        """`others` are dicts, or have a `state_dict` as a scheduler does. They are the same on all
        ranks."""
        own = {"seed": self._trainer.seed, "steps": self._trainer.steps}
        self._checkpoints().save(Path(folder), optimizer, others, own)

    def load_checkpoint(self, folder: Folder, optimizer: Any = None, *others: Any) -> None:
        """From any mesh."""
        own = self._checkpoints().load(Path(folder), optimizer, others)
        self._trainer.seed, self._trainer.steps = own["seed"], own["steps"]

    def _collect(self, doing: str) -> dict[str, Any]:
        self._ranks.together(doing, lambda: None)
        with self._ranks.ending_job_on_failure():
            whole = {
                name: saving.collect(share, self._ranks)
                for name, share in self._trainer.shares.items()
            }
        return whole | {name: x.to("cpu", copy=True) for name, x in self._job.buffers.items()}

    def full_state_dict(self) -> dict[str, Tensor]:
        """The module's `state_dict` on the CPU of rank 0. It is empty on the other ranks."""
        whole = self._collect("full_state_dict")
        return (
            copy_with(self._job.module, lambda name, _: whole[name]).state_dict()
            if self.rank == 0
            else {}
        )

    def save_pretrained(self, folder: Folder, tokenizer: Any = None) -> None:
        """With any adapters merged in, and by default with the model's own tokenizer."""
        saving.check_pretrained(self._job.module)
        whole = self._collect("save_pretrained")

        def write() -> None:
            if self.rank == 0:
                saving.write_pretrained(
                    self._job.module, whole, Path(folder), self._origin, tokenizer
                )

        self._ranks.together("save_pretrained", write)

    @contextmanager
    def trace(self, folder: Folder, *, values: bool = False) -> Iterator[None]:
        """Records the loss and the gradients after each `forward_backward`, for `kerf-diff`."""
        types = {self._job.type_for(x) for x in self._job.module.parameters()}
        dtype = DTYPES[torch.bfloat16 if torch.bfloat16 in types else torch.float32]
        self._trace = GradientTrace(Path(folder), self._ranks, dtype, has_values=values)
        try:
            yield
        finally:
            self._trace = None
