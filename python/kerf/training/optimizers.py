"""An optimizer's state in a form that does not depend on the mesh."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kerf.errors import KerfError
from kerf.training.ranks import Ranks
from kerf.training.shares import Share

# By a parameter's name and the state's key.
LikeParameters = dict[tuple[str, str], Tensor]


def _is_number(value: Any) -> bool:
    return (
        value is None
        or isinstance(value, int | float)
        or (torch.is_tensor(value) and not value.ndim)
    )


class OptimizerState:
    """A parameter's state is *split* as that is, if it has its shape; *common*, as a count of steps
    is; or else each rank's *own*, and then fits only the same shares."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, shares: Mapping[str, Share], ranks: Ranks
    ) -> None:
        self._optimizer, self._shares, self._ranks = optimizer, shares, ranks
        self._names = {id(share.parameter): name for name, share in shares.items()}

    def _groups(self) -> list[list[str]]:
        groups = [group["params"] for group in self._optimizer.param_groups]
        if any(id(x) not in self._names for group in groups for x in group):
            raise KerfError(
                "the optimizer has other parameters than the model's; give it model.parameters()"
            )
        return [[self._names[id(x)] for x in group] for group in groups]

    def _describe(self) -> dict[tuple[str, str], tuple[str, Any]]:
        found: dict[tuple[str, str], tuple[str, Any]] = {}
        for name in (name for group in self._groups() for name in group):
            share = self._shares[name]
            for key, value in (
                self._optimizer.state.get(share.parameter, {}).items()
                if share.parameter.numel()
                else ()
            ):
                if _is_number(value):
                    found[name, key] = "common", value.cpu() if torch.is_tensor(value) else value
                elif torch.is_tensor(value) and value.shape == share.parameter.shape:
                    found[name, key] = "split", value.dtype
                else:
                    found[name, key] = "own", None
        return found

    def take_apart(self) -> tuple[dict[str, Any], LikeParameters]:
        """What is small, which all ranks get, and this rank's parts of the rest."""
        every = self._ranks.exchange("save_checkpoint", lambda: (self._groups(), self._describe()))
        kinds: dict[tuple[str, str], tuple[str, Any]] = {}
        for _, found in every:
            for key, kind in found.items():
                kinds[key] = kind if kinds.setdefault(key, kind) == kind else ("own", None)
        held = {
            (name, key): self._optimizer.state[self._shares[name].parameter][key]
            for name, key in every[self._ranks.rank][1]
        }
        own = {
            key: (_as_lists(self._shares[key[0]].own), x)
            for key, x in held.items()
            if kinds[key][0] == "own"
        }
        groups = [
            group | {"params": sorted({name for names, _ in every for name in names[number]})}
            for number, group in enumerate(self._optimizer.state_dict()["param_groups"])
        ]
        small = {
            "kind": type(self._optimizer).__name__,
            "groups": groups,
            "state": kinds,
            "own": self._ranks.exchange("save_checkpoint", lambda: own),
        }
        return small, {key: x for key, x in held.items() if kinds[key][0] == "split"}

    def make_room(self, small: Mapping[str, Any]) -> LikeParameters:
        """Checks that the state fits, and returns tensors to read this rank's parts into."""
        groups, saved = self._groups(), [set(group["params"]) for group in small["groups"]]
        if small["kind"] != type(self._optimizer).__name__:
            raise KerfError(
                f"the checkpoint has the state of {small['kind']}, not of "
                f"{type(self._optimizer).__name__}"
            )
        if len(groups) != len(saved) or not all(map(set.issuperset, saved, groups)):
            raise KerfError("the optimizer's groups have other parameters than the checkpoint's")
        room, ranks = {}, self._ranks
        for (name, key), (kind, dtype) in small["state"].items():
            share = self._shares[name]
            if kind == "split":
                room[name, key] = torch.empty_like(share.parameter, dtype=dtype)
            elif kind == "own" and share.parameter.numel():
                own = small["own"][ranks.rank] if len(small["own"]) == ranks.count else {}
                if own.get((name, key), [None])[0] != _as_lists(share.own):
                    raise KerfError(
                        f"{key} of {name} depends on how the parameter is split; resume with the "
                        "same mesh and options, or without the optimizer"
                    )
        return room

    def restore(self, small: Mapping[str, Any], room: LikeParameters) -> None:
        state: dict[str, dict[str, Any]] = {}
        for (name, key), (kind, value) in small["state"].items():
            if self._shares[name].parameter.numel():
                own = small["own"][self._ranks.rank][name, key][1] if kind == "own" else value
                state.setdefault(name, {})[key] = room.get((name, key), own)
        groups = [
            group | {"params": names}
            for group, names in zip(small["groups"], self._groups(), strict=True)
        ]
        held = {name for group in groups for name in group["params"]}
        self._optimizer.load_state_dict(
            {"state": {name: state[name] for name in state.keys() & held}, "param_groups": groups}
        )


def _as_lists(box: Any) -> list[list[list[int]]]:
    return [[[*run] for run in runs] for runs in box]
