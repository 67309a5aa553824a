"""Checkpoints that any mesh can resume from. docs/training.md describes the folder."""

import json
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kerf.errors import KerfError
from kerf.files import read_object, replacing
from kerf.training import boxes, distributed_files
from kerf.training.distributed_files import Blocks
from kerf.training.optimizers import OptimizerState
from kerf.training.ranks import Ranks, first_unlike
from kerf.training.shares import Share

_FORMAT, _VERSION = "kerf-checkpoint", 1
_POINTER, _SMALL = "checkpoint.json", "state.pt"
_SAVE = re.compile(r"save-[0-9a-f]{16}")


def _find_save(folder: Path) -> Path:
    if not folder.exists():
        raise KerfError(f"{folder} does not exist")
    if not (folder / _POINTER).exists():
        raise KerfError(f"{folder} is no checkpoint of save_checkpoint's: it has no {_POINTER}")
    header = read_object(folder / _POINTER)
    if header.get("format") == _FORMAT and header.get("version") != _VERSION:
        raise KerfError(
            f"{folder / _POINTER} has format version {header.get('version')}, and this Kerf reads "
            f"{_VERSION}; upgrade Kerf"
        )
    if header.get("format") != _FORMAT or not _SAVE.fullmatch(str(header.get("save"))):
        raise KerfError(f"{folder / _POINTER} is damaged, or is not Kerf's")
    return folder / str(header["save"])


def _kinds_of(optimizer: Any, others: Sequence[Any]) -> list[str]:
    """The types of `others`."""
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise KerfError(
            f"the optimizer or None comes after the folder, not a {type(optimizer).__name__}"
        )
    for other in others:
        if not isinstance(other, dict) and not hasattr(other, "state_dict"):
            raise KerfError(f"a {type(other).__name__} has no state_dict; put it in a dict")
    return [type(other).__name__ for other in others]


class Checkpoints:
    """`buffers` are those that the module saves."""

    def __init__(
        self, ranks: Ranks, shares: Mapping[str, Share], buffers: Mapping[str, Tensor]
    ) -> None:
        self._ranks, self._shares, self._buffers = ranks, shares, buffers

    def _start(self, folder: Path) -> Path:
        """A new folder inside, which all ranks see."""

        def create() -> str | None:
            if self._ranks.rank > 0:
                return None
            if (folder / _POINTER).exists():
                _find_save(folder)
            (save := folder / f"save-{secrets.token_hex(8)}").mkdir(parents=True)
            return save.name

        save = folder / str(self._ranks.exchange("save_checkpoint", create)[0])
        if not all(seen := self._ranks.exchange("save_checkpoint", save.is_dir)):
            raise KerfError(
                f"rank {seen.index(False)} does not see the folder that rank 0 writes; name one "
                "that all hosts share"
            )
        return save

    def save(
        self, folder: Path, optimizer: Any, others: Sequence[Any], own_state: dict[str, Any]
    ) -> None:
        ranks = self._ranks
        kinds = ranks.together("save_checkpoint", lambda: _kinds_of(optimizer, others))
        state = OptimizerState(optimizer, self._shares, ranks) if optimizer else None
        small, like_parameters = state.take_apart() if state else (None, {})
        tensors = {
            f"model.{name}": Blocks(share.shape, share.views(share.parameter))
            for name, share in self._shares.items()
        }
        tensors |= {
            f"optimizer.{name}.{key}": Blocks(self._shares[name].shape, self._shares[name].views(x))
            for (name, key), x in like_parameters.items()
        }
        tensors |= {
            f"model.{name}": Blocks(x.shape, [((0,) * x.ndim, x)] * (ranks.rank == 0))
            for name, x in self._buffers.items()
        }
        generators = ranks.exchange("save_checkpoint", torch.get_rng_state)[:: ranks.stride("dp")]
        save = self._start(folder)

        def write_small() -> None:
            if ranks.rank == 0:
                rest = {
                    "optimizer": small,
                    "generators": generators,
                    "others": [
                        own if isinstance(own, dict) else own.state_dict() for own in others
                    ],
                    "kinds": kinds,
                }
                distributed_files.write_small(save / _SMALL, own_state | rest)

        def commit() -> None:
            if ranks.rank == 0:
                with replacing(folder / _POINTER) as (staged,):
                    staged.write_text(
                        json.dumps({"format": _FORMAT, "version": _VERSION, "save": save.name})
                        + "\n"
                    )
                for older in folder.iterdir():
                    if _SAVE.fullmatch(older.name) and older != save:
                        shutil.rmtree(older, ignore_errors=True)

        try:
            ranks.together("save_checkpoint", write_small)
            distributed_files.write(save, tensors, ranks)
        except Exception:
            shutil.rmtree(save, ignore_errors=True)
            raise
        ranks.together("save_checkpoint", commit)

    def load(self, folder: Path, optimizer: Any, others: Sequence[Any]) -> dict[str, Any]:
        """Nothing changes unless all of it can be read. Returns what `save` got as `own_state`."""
        ranks, shares = self._ranks, self._shares
        kinds = ranks.together("load_checkpoint", lambda: _kinds_of(optimizer, others))
        saves = ranks.exchange("load_checkpoint", lambda: _find_save(folder).name)
        if (odd := first_unlike(saves)) is not None:
            raise KerfError(f"ranks 0 and {odd} were given different checkpoints")
        save, state = (
            folder / saves[0],
            OptimizerState(optimizer, shares, ranks) if optimizer else None,
        )

        def prepare() -> tuple[dict[str, Any], dict[str, Tensor], Any]:
            small = distributed_files.read_small(save / _SMALL)
            if state and not small["optimizer"]:
                raise KerfError(f"{folder} was saved without an optimizer")
            if kinds != small["kinds"][: len(kinds)]:
                raise KerfError(f"after the optimizer, {folder} has {small['kinds']}, not {kinds}")
            fresh = {name: torch.empty_like(share.parameter) for name, share in shares.items()}
            fresh |= {name: torch.empty_like(x) for name, x in self._buffers.items()}
            return small, fresh, state and state.make_room(small["optimizer"])

        small, fresh, room = ranks.together("load_checkpoint", prepare)

        def blocks(name: str, x: Tensor) -> Blocks:
            box, shape = (
                (shares[name].own, shares[name].shape)
                if name in shares
                else (boxes.everything(x.shape), x.shape)
            )
            return Blocks(
                shape,
                [(start, x[place]) for start, place in boxes.blocks_of(box, box) if x.numel()],
            )

        tensors = {f"model.{name}": blocks(name, x) for name, x in fresh.items()}
        tensors |= {
            f"optimizer.{name}.{key}": blocks(name, x) for (name, key), x in (room or {}).items()
        }
        distributed_files.read(save, tensors, ranks)
        for name, x in fresh.items():
            own = shares[name].parameter if name in shares else self._buffers[name]
            if name in shares or not torch.equal(own, x):  # A changed buffer may cost a compile.
                own.detach().copy_(x)
        for other, saved in zip(others, small["others"], strict=False):
            (other.update if isinstance(other, dict) else other.load_state_dict)(saved)
        if state:
            state.restore(small["optimizer"], room)
        generators = small["generators"]
        if all(map(generators[0].equal, generators)):
            torch.set_rng_state(generators[0])
        elif ranks.index("dp") < len(generators):
            torch.set_rng_state(generators[ranks.index("dp")])
        return small
