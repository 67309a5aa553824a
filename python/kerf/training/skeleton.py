"""Copies of a module that share nothing with it, and have other tensors."""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kerf.errors import KerfError


def copy_with(module: nn.Module, tensor_for: Callable[[str, Tensor], Tensor]) -> Any:
    """`tensor_for` takes the first name of each parameter and buffer, and that tensor."""
    memo: dict[int, Any] = {id(x): tensor_for(name, x) for name, x in module.named_buffers()}
    for name, x in module.named_parameters():
        memo[id(x)] = nn.Parameter(tensor_for(name, x), x.requires_grad)
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:  # Its attributes may raise anything.
        raise KerfError(f"the module cannot be copied: {error}") from error


def hollow(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """One repeated element. On the meta device, a module's own constants would have none."""
    return torch.zeros((), dtype=dtype or x.dtype, device="cpu").expand(x.shape)


def pretrained_parts(module: nn.Module) -> Iterator[Any]:
    """The models of transformers in it, from the outside in."""
    if utils := sys.modules.get("transformers.modeling_utils"):
        yield from (own for own in module.modules() if isinstance(own, utils.PreTrainedModel))


def has_adapters(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel)
