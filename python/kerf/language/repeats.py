"""Traces each kind of layer once. A later layer of that kind becomes one op, which names both."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from kerf.language import hooks

_TORCH_OWN = vars(nn.Module()).keys() - {"training", "_forward_hooks", "_forward_pre_hooks"}
_PLAIN = bool | int | float | str | torch.dtype | None


class _Number:
    """Stands for a layer's own number, and notes whether the layer looks at it."""

    def __init__(self, value: int, on_use: Callable[[], None]) -> None:
        self.value, self.on_use = value, on_use

    def use(self, method: str, *others: Any) -> Any:
        self.on_use()
        first, *rest = (own.value if isinstance(own, _Number) else own for own in (self, *others))
        kind = float if any(isinstance(other, float) for other in rest) else int
        return getattr(kind(first), method)(*rest)


_METHODS = (
    "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow neg "
    "eq ne lt le gt ge bool hash index int float format str repr"
)
for _name in _METHODS.split():
    setattr(_Number, f"__{_name}__", lambda self, *rest, _m=f"__{_name}__": self.use(_m, *rest))


def _summary(value: Any) -> Any:
    """Equal for values that a layer's code cannot tell apart."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, list | tuple):
        return tuple(map(_summary, value))
    if isinstance(value, partial):
        return _summary([value.func, value.args, value.keywords])
    if isinstance(value, dict):
        return _summary(list(value.items()))
    if torch.is_tensor(value) and not value.is_meta:
        return (
            value.shape,
            value.dtype,
            value.detach().flatten().view(torch.uint8).numpy().tobytes(),
        )
    # Each layer has copies of its own of the functions that a kernel may replace.
    if isinstance(value, nn.Module) and not value.state_dict():
        return _kind_of(value)
    return "number" if isinstance(value, _Number) else id(value)


def _settings_of(module: nn.Module) -> dict[str, Any]:
    """A method of its own counts as its function."""
    return {
        name: value.__func__ if getattr(value, "__self__", None) is module else value
        for name, value in vars(module).items()
        if name not in _TORCH_OWN
    }


def _kind_of(layer: nn.Module) -> Any:
    stored = layer.state_dict(keep_vars=True)
    return (
        tuple((name, tensor.shape, tensor.dtype) for name, tensor in stored.items()),
        _summary([pair for pair in layer.named_buffers() if pair[0] not in stored]),
        tuple(
            (name, type(own), _summary(_settings_of(own))) for name, own in layer.named_modules()
        ),
    )


def _stacks(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield path + name, child
        else:
            yield from _stacks(child, f"{path}{name}.")


def _own_numbers(layers: nn.ModuleList) -> dict[tuple[str, str], list[int]]:
    """The attributes that are the layer's number in each of the several layers that have them."""
    found: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for number, layer in enumerate(layers):
        for path, module in layer.named_modules():
            for name, value in vars(module).items():
                if type(value) is int:
                    found[path, name][number] = value
    return {key: [*own] for key, own in found.items() if len(own) > 1 and [*own] == [*own.values()]}


class Repeats:
    """Changes the model's layers for one trace."""

    def __init__(self, model: nn.Module) -> None:
        # By what a call is made of: the layer that was traced for it, and that one's results.
        self._traced: dict[Any, tuple[str, Any]] = {}
        self._uses_of_numbers = 0
        # The keys have these tensors' ids, which must not be given out again.
        self._kept: list[Any] = []
        for path, layers in _stacks(model):
            if len(layers) < 2 or len(set(map(id, layers))) < len(layers):
                continue
            for (owner, name), numbers in _own_numbers(layers).items():
                for number in numbers:
                    stand_in = _Number(number, self._note_use)
                    setattr(layers[number].get_submodule(owner), name, stand_in)
            for number, layer in enumerate(layers):
                own: Any = layer
                own.forward = partial(
                    self._call, f"{path}.{number}", _kind_of(layer), layer.forward
                )

    def _note_use(self) -> None:
        self._uses_of_numbers += 1

    def _call(self, path: str, kind: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        others, structure = pytree.tree_flatten(
            (args[1:], *kwargs.values()), is_leaf=lambda value: not isinstance(value, tuple)
        )
        # A layer could hand something on through a list or a dict.
        is_plain = all(isinstance(other, _PLAIN | torch.Tensor) for other in others)
        if not (is_plain and args and torch.is_tensor(args[0]) and args[0].is_floating_point()):
            return forward(*args, **kwargs)
        self._kept += others
        given = tuple(id(other) if torch.is_tensor(other) else repr(other) for other in others)
        key = (kind, _type_of(args[0]), tuple(kwargs), str(structure), given)
        if key in self._traced:
            earlier, (rest, structure) = self._traced[key]
            return pytree.tree_unflatten([hooks.repeat(args[0], earlier, path), *rest], structure)
        uses, first = self._uses_of_numbers, hooks.enter(args[0], path)
        (result, *rest), structure = pytree.tree_flatten(forward(first, *args[1:], **kwargs))
        if first._version > 0:
            args[0].copy_(first)
        elif uses == self._uses_of_numbers and _is_like(result, first, rest):
            self._traced[key] = path, (rest, structure)
            result = hooks.leave(result, path)
        return pytree.tree_unflatten([result, *rest], structure)


def _type_of(tensor: torch.Tensor) -> Any:
    return str(tensor.shape), tensor.dtype


def _is_like(result: Any, first: torch.Tensor, rest: list[Any]) -> bool:
    has_only_one = all(map(partial(operator.is_, None), rest))
    return has_only_one and torch.is_tensor(result) and _type_of(result) == _type_of(first)
