"""The whole model, put together on rank 0."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kerf import hub, text
from kerf.errors import KerfError
from kerf.training.ranks import Ranks
from kerf.training.shares import Share
from kerf.training.skeleton import copy_with, has_adapters, pretrained_parts

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def collect(share: Share, ranks: Ranks) -> Tensor | None:
    """The parameter on the CPU of rank 0, and None on the others."""
    own = [x.cpu().contiguous() for _, x in share.views(share.parameter)]
    if ranks.rank > 0:
        for block in own:
            dist.send(block, 0, ranks.group(purpose="control"))
        return None
    whole = torch.empty(share.shape, dtype=share.parameter.dtype)
    for rank in range(ranks.count):
        for start, place in share.blocks_of(rank):
            sizes = [side.stop - side.start for side in place]
            block = own.pop(0) if rank == 0 else whole.new_empty(sizes)
            if rank > 0:
                dist.recv(block, rank, ranks.group(purpose="control"))
            whole[tuple(slice(at, at + size) for at, size in zip(start, sizes, strict=True))] = (
                block
            )
    return whole


def _origin(model: Any, weights: Path | None) -> Path | None:
    name = str(weights or model.name_or_path)
    with suppress(OSError, ValueError):
        return (
            Path(name)
            if os.path.isdir(name)
            else hub.cached_folder(name, None, with_weights=False)
            if name
            else None
        )
    return None


def check_pretrained(module: nn.Module) -> None:
    if next(pretrained_parts(module), None) is not module and not has_adapters(module):
        raise KerfError(
            "save_pretrained is for a model of transformers; save this module's full_state_dict() "
            "instead"
        )


def write_pretrained(
    module: nn.Module,
    tensors: Mapping[str, Tensor],
    folder: Path,
    weights: Path | None,
    tokenizer: Any,
) -> None:
    """In the module's own types. Files that it does not write stay, but for other weights."""
    model = copy_with(module, lambda name, x: tensors[name].to("cpu", x.dtype))
    model = model.merge_and_unload() if has_adapters(model) else model
    hub.refuse_adapter(folder, str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kerf-", dir=folder) as scratch:
        staged, origin = Path(scratch), _origin(model, weights)
        model.save_pretrained(staged)
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        # A model that was built from its config alone does not know how it generates.
        copied = [
            *text.FILES[1:] * (tokenizer is None),
            *["generation_config.json"] * bool(weights),
        ]
        for file in (file for pattern in copied if origin for file in origin.glob(pattern)):
            assert origin
            (staged / file.relative_to(origin)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, staged / file.relative_to(origin))
        written = sorted(file.relative_to(staged) for file in staged.rglob("*") if file.is_file())
        for name in written:
            (folder / name).parent.mkdir(exist_ok=True)
            (staged / name).replace(folder / name)
    for file in folder.iterdir():
        if _WEIGHTS.fullmatch(file.name) and Path(file.name) not in written:
            file.unlink()
