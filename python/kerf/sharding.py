"""`kerf.shard`. PyTorch is imported only when it is called."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from kerf import capi, native
from kerf.options import CompileOptions, Planning

if TYPE_CHECKING:
    import torch

    from kerf.pytorch.sharded import ShardedModule


def shard(
    module: "torch.nn.Module",
    example_inputs: Sequence[Any],
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    weights: str | os.PathLike[str] | None = None,
    gpus: Sequence[int] = (),
    threads: int = 0,
    **planning: Unpack[Planning],
) -> "ShardedModule":
    """Traces `module` on the examples, shards and verifies it, and starts its ranks.

    `dynamic_shapes` is torch.export's; without it, inputs must have the examples' shapes. `weights`
    is a folder of safetensors to read in place of the module's own tensors. The other options are
    those of `kerf.load`.
    """
    from kerf.pytorch.sharded import ShardedModule

    if not isinstance(example_inputs, tuple | list):
        raise TypeError("example_inputs is a tuple of the module's arguments, such as (x,)")
    options = CompileOptions(planning)
    options.choose_target(gpus)
    engine_options = capi.EngineOptions(
        gpus=native.int_array(gpus), gpu_count=len(gpus), threads=threads
    )
    return ShardedModule(
        module,
        tuple(example_inputs),
        example_kwargs or {},
        dynamic_shapes,
        options,
        engine_options,
        Path(weights) if weights else None,
    )
