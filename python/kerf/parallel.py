"""`kerf.parallelize`. PyTorch is imported only when it is called."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from kerf.training.module import ParallelModule


def parallelize(
    module: "torch.nn.Module",
    example_kwargs: Mapping[str, Any],
    *,
    mesh: Mapping[str, int] | None = None,
    zero: int = 0,
    microbatches: int = 1,
    sequence_parallel: bool = False,
    expert_parallel: bool = False,
    dtype: "str | torch.dtype | None" = None,
    activation_checkpointing: bool = False,
    local_batch: bool = False,
    weights: str | os.PathLike[str] | None = None,
    device: "str | torch.device | None" = None,
) -> "ParallelModule":
    """Shards `module` for training. Call it alike on every rank of a torchrun job.

    `example_kwargs` is a batch, for which the module returns a loss. The module is left as it is.
    docs/training.md describes the options.
    """
    from kerf.training.module import ParallelModule
    from kerf.training.options import read_options

    options = partial(
        read_options, mesh, zero, microbatches, dtype, sequence_parallel=sequence_parallel,
        expert_parallel=expert_parallel, activation_checkpointing=activation_checkpointing,
        local_batch=local_batch,
    )  # fmt: skip
    return ParallelModule(module, example_kwargs, options, weights, device)
