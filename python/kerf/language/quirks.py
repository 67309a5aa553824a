"""The few modules whose own code cannot be served as it is, each with the reason."""

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from kerf.language import hooks
from kerf.pytorch.builder import Builder, Shape, Value
from kerf.pytorch.reshaping import reshape


def _llama4_experts(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """It has no hook, and multiplies by every expert, with zeros as the input of the unchosen."""
    tokens, experts = hidden_states.reshape(-1, self.hidden_dim), self.experts
    scores, logits = self.router(tokens)
    values, indices = scores.topk(self.top_k)
    chosen = hooks.gates(torch.ones_like(values), indices, scores.shape[-1])
    inner = hooks.dispatch(tokens, experts.gate_up_proj, chosen, True) * scores.unsqueeze(-1)
    gate, up = inner.chunk(2, dim=-1)
    routed = hooks.combine(up * experts.act_fn(gate), experts.down_proj, chosen, True)
    return self.shared_expert(tokens) + routed, logits


def _phimoe_rotary(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """It chooses its scale with an `if` on the last position, which no export can follow."""
    settings = self.config.rope_parameters
    frequencies, scale = self.rope_init_fn(self.config)
    if settings["rope_type"] != "default":
        is_long = position_ids.max() >= settings["original_max_position_embeddings"]
        scale = torch.where(is_long, settings["long_mscale"], settings["short_mscale"])
    angles = (position_ids[..., None].float() * frequencies).repeat(1, 1, 2)
    return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)


def _minimax_lightning(self: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    """It has no hook, and loops over blocks of tokens."""
    heads = self.act_fn(self.qkv_proj(hidden_states)).unflatten(-1, (self.num_attention_heads, -1))
    query, key, value = heads.split(self.head_dim, dim=-1)
    gain = torch.ones(heads.shape[:-1])
    mixed = hooks.linear_attention(
        value, key, query, -self.slope_rate.flatten() * gain, gain, False
    )
    gate = self.output_gate(hidden_states).sigmoid()
    return self.out_proj(gate * self.norm(mixed.flatten(-2))), None


# By the name of the class, what takes the place of its forward.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "Llama4TextMoe": _llama4_experts,
    "MiniMaxLightningAttention": _minimax_lightning,
    "PhimoeRotaryEmbedding": _phimoe_rotary,
}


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
        if forward := _FORWARDS.get(type(module).__name__):
            own.forward = MethodType(forward, module)
        # Dynamic scaling branches on the length, and changes nothing within the context length.
        if (kinds := getattr(module, "rope_type", None)) == "dynamic":
            own.rope_type = "default"
        elif isinstance(kinds, dict):
            kinds |= {layers: "default" for layers, kind in kinds.items() if kind == "dynamic"}
