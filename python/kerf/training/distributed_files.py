"""Writes and reads rectangles of tensors through torch.distributed.checkpoint."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from kerf.errors import KerfError
from kerf.training.ranks import Ranks


class Blocks(NamedTuple):
    """Of a tensor with this shape, some rectangles with their starts."""

    shape: Sequence[int]
    own: list[tuple[tuple[int, ...], Tensor]]


def _chunk(start: Sequence[int], x: Tensor) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(start), x.shape)


class _Finder:
    def __init__(self, tensors: Mapping[str, Blocks]) -> None:
        super().__init__()
        self.tensors = tensors
        self._blocks = {
            (name, start): x for name, blocks in tensors.items() for start, x in blocks.own
        }

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._blocks[index.fqn, tuple(index.offset or ())]

    lookup_object = lookup_tensor


class _Writer(_Finder, DefaultSavePlanner):
    def create_local_plan(self) -> planner.SavePlan:
        items = [
            planner.WriteItem(
                MetadataIndex(name, start),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    _chunk(start, x),
                    TensorProperties.create_from_tensor(x),
                    torch.Size(blocks.shape),
                ),
            )
            for name, blocks in self.tensors.items()
            for start, x in blocks.own
        ]
        return planner.SavePlan(items, planner_data={})


class _Reader(_Finder, DefaultLoadPlanner):
    def create_local_plan(self) -> planner.LoadPlan:
        assert self.metadata
        items: list[planner.ReadItem] = []
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        if extra := sorted(
            own for own in stored.keys() - self.tensors.keys() if own.startswith("model.")
        ):
            raise KerfError(f"the module has no {extra[0].removeprefix('model.')}")
        for name, blocks in self.tensors.items():
            if blocks.own and (name not in stored or [*stored[name].size] != [*blocks.shape]):
                raise KerfError(
                    f"it has no {name.partition('.')[2]} of the shape {[*blocks.shape]}"
                )
            if blocks.own:
                items += create_read_items_for_chunk_list(
                    name, stored[name], [_chunk(*own) for own in blocks.own]
                )
        return planner.LoadPlan(items)


def _run(function: Callable[..., Any], problem: str, ranks: Ranks, **arguments: Any) -> None:
    group = ranks.group(purpose="control") if ranks.count > 1 else None
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            function({}, process_group=group, no_dist=group is None, **arguments)
    except CheckpointException as error:
        raise KerfError(f"{problem}: {next(iter(error.failures.values()))[0]}") from error


def write(folder: Path, tensors: Mapping[str, Blocks], ranks: Ranks) -> None:
    """Each element must be in one rank's blocks."""
    _run(
        dcp.save,
        f"cannot write {folder}",
        ranks,
        storage_writer=dcp.FileSystemWriter(folder),
        planner=_Writer(tensors),
    )


def read(folder: Path, tensors: Mapping[str, Blocks], ranks: Ranks) -> None:
    _run(
        dcp.load,
        f"cannot resume from {folder}",
        ranks,
        storage_reader=dcp.FileSystemReader(folder),
        planner=_Reader(tensors),
    )


def write_small(file: Path, state: Mapping[str, Any]) -> None:
    with file.open("wb") as out:
        torch.save(state, out)
        out.flush()
        os.fsync(out.fileno())
    read_small(file)  # Or a state that cannot be loaded would replace one that can.


def read_small(file: Path) -> dict[str, Any]:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)  # type: ignore[no-any-return]
    except Exception as error:  # Unpickling may raise anything.
        raise KerfError(f"{file} cannot be read: {error}") from error
