"""Adapts the few models whose code or stored weights cannot be served as they are."""

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from transformers import core_model_loading as loading

from kerf.language.forwards import FORWARDS
from kerf.pytorch.builder import Builder, Shape, Value
from kerf.pytorch.reshaping import reshape


def _first_rows(b: Builder, shape: Shape, stored: Value) -> Value:
    return b.narrow(stored, 0, 0, min(stored.shape[0], shape[0]))


def _inkling_queries(b: Builder, shape: Shape, outer: Value, inner: Value) -> Value:
    outer, inner = (reshape(b, own, (shape[0], 2, shape[2])) for own in (outer, inner))
    return b.concat([b.narrow(outer, 1, 0, 1), inner, b.narrow(outer, 1, 1, 1)], 1)


# Steps of loading that a model defines for itself. By the name of the class: the number of stored
# tensors, and what makes a weight of some shape from them.
CONVERSIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "Inkling2LoopDequantizeExperts": (1, lambda b, shape, unquantised: unquantised),
    "Inkling2LoopMergeMessageQueries": (2, _inkling_queries),
    "Inkling2UnpadVocab": (1, _first_rows),
}


def expert_conversions(model: Any, stored: Iterable[str]) -> list[Any]:
    """Quantisers take Llama 4's experts apart into linears, and transformers leaves them so."""
    has_them = any(type(own).__name__ == "Llama4TextExperts" for own in model.modules())
    if not has_them or not any(name.endswith("experts.0.down_proj.weight") for name in stored):
        return []
    stack, turn = loading.MergeModulelist(dim=0), loading.Transpose(1, 2)
    inner = ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"]
    return [
        loading.WeightConverter(
            inner, "experts.gate_up_proj", [stack, loading.Concatenate(1), turn]
        ),
        loading.WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [stack, turn]),
    ]


def apply_quirks(model: torch.nn.Module) -> None:
    for module in model.modules():
        own: Any = module
        if forward := FORWARDS.get(type(module).__name__):
            own.forward = MethodType(forward, module)
        # Dynamic scaling branches on the length, and changes nothing within the context length.
        if (kinds := getattr(module, "rope_type", None)) == "dynamic":
            own.rope_type = "default"
        elif isinstance(kinds, dict):
            kinds |= {layers: "default" for layers, kind in kinds.items() if kind == "dynamic"}
