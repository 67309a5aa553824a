"""Marks attention and experts in an export, through the hooks that transformers has for them."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface
from transformers.masking_utils import eager_mask

from kerf.pytorch.builder import UnsupportedError

NAME = "kerf"
# For experts whose tokens and experts stay two dimensions.
UNFLATTENED = "kerf_unflattened"
# Arguments that models hand down to every layer, and that say nothing of its result. The mask
# has the window, as it has for transformers' own eager attention.
_IGNORED = {
    "output_attentions", "output_hidden_states", "output_router_logits", "position_ids",
    "sliding_window", "use_cache",
}  # fmt: skip


def _marker(name: str, schema: str, shape_of: Any, dtype: torch.dtype | None = None) -> Any:
    """An op that is only ever traced. `shape_of` gives its result's shape from its arguments."""
    torch.library.define(f"{NAME}::{name}", f"{schema} -> Tensor")
    torch.library.register_fake(f"{NAME}::{name}")(
        lambda *args: args[0].new_empty(shape_of(*args), dtype=dtype)
    )
    return getattr(getattr(torch.ops, NAME), name).default


attention = _marker(
    "attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, Tensor? bias, "
    "Tensor? selection, float scale, float cap, float dropout)",
    lambda query, _, value, *rest: (*query.shape[:-1], value.shape[-1]),
)
select_keys = _marker(
    "select_keys",
    "(Tensor scores, int places, int group_size)",
    lambda scores, places, _: (*scores.shape[:-1], places),
    torch.int64,
)
gates = _marker(
    "gates", "(Tensor weights, Tensor indices, int experts)", lambda x, _, n: (*x.shape[:-1], n)
)
_EXPERTS = "(Tensor input, Tensor weight, Tensor gates, bool transposed)"
dispatch = _marker("dispatch", _EXPERTS, lambda _, w, g, flips: (*g.shape, w.shape[1 + flips]))
combine = _marker("combine", _EXPERTS, lambda _, w, g, flips: (*g.shape[:-1], w.shape[1 + flips]))
causal_conv, linear_attention, scan = (
    _marker(name, schema, lambda x, *_: x.shape)
    for name, schema in {
        "causal_conv": "(Tensor input, Tensor weight, Tensor? bias, int dilation)",
        "linear_attention": "(Tensor v, Tensor k, Tensor q, Tensor decay, Tensor gain, bool delta)",
        "scan": "(Tensor input, Tensor step, Tensor rates, Tensor key, Tensor query)",
    }.items()
)
# These give their operand as it is, and the result of a layer that is like an earlier one.
enter = _marker("enter", "(Tensor input, str layer)", lambda x, _: x.shape)
leave = _marker("leave", "(Tensor input, str layer)", lambda x, _: x.shape)
repeat = _marker("repeat", "(Tensor input, str earlier, str layer)", lambda x, *_: x.shape)


def delayed(x: Tensor, by: int) -> Tensor:
    """Of [1, tokens, channels]: what each token had `by` positions earlier, or zeros."""
    return (
        causal_conv(x, torch.eye(2, dtype=x.dtype)[0].expand(x.shape[-1], 2), None, by) if by else x
    )


def refuse_unknown(hook: str, given: dict[str, Any]) -> None:
    if unknown := sorted(name for name in given.keys() - _IGNORED if given[name] is not None):
        raise UnsupportedError(f"{hook} with {', '.join(unknown)}, which Kerf does not know")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    dropout: float = 0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_unknown("attention", others | {"dropout": None if module.training else dropout or None})
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        settings = (attention_mask, softcap, s_aux, sinks, position_bias, indices, dropout or None)
        # Such a model may get a causal mask here, and another when it is given a prompt's segments.
        if isinstance(key.shape[-2], torch.SymInt) or any(own is not None for own in settings):
            raise UnsupportedError("attention in which tokens see later ones")
        # The keys are no tokens, but for example one token's states in earlier layers.
        return ((query @ key.mT * scale).softmax(-1) @ value).transpose(1, 2), None
    if s_aux is not None and sinks is not None:
        raise UnsupportedError("attention with two kinds of sinks")
    extras = (sinks if s_aux is None else s_aux, position_bias, indices)
    result = attention(query, key, value, attention_mask, *extras, scale, softcap or 0.0, dropout)
    return result.transpose(1, 2).contiguous(), None


def _mix_experts(self: Any, x: Tensor, indices: Tensor, weights: Tensor, flattens: bool) -> Tensor:
    name = "gate_up_proj" if self.has_gate else "up_proj"
    weight = getattr(self, name)
    chosen = gates(weights.to(x.dtype), indices, weight.shape[0])
    inner = dispatch(x, weight, chosen, self.is_transposed)
    if self.has_bias:
        inner = inner + getattr(self, f"{name}_bias")
    # A model's own gate expects a row for each token and expert.
    rows = (self._apply_gate if self.has_gate else self.act_fn)(
        inner.flatten(0, 1) if flattens else inner
    )
    result: Tensor = combine(
        rows.view(*chosen.shape, -1), self.down_proj, chosen, self.is_transposed
    )
    return result + chosen @ self.down_proj_bias if self.has_bias else result


def _run_experts(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    flattens: bool = True,
    **others: Any,
) -> Tensor:
    refuse_unknown("experts", others)
    mix = partial(_mix_experts, self, hidden_states, flattens=flattens)
    if not self.has_post_expert_norm:
        return mix(top_k_index, top_k_weights)
    # The norm needs each chosen expert's result by itself, so each choice is a mixture of one.
    terms = (
        self._apply_post_expert_norm(mix(index, torch.ones_like(gate)), index.squeeze(-1)) * gate
        for index, gate in zip(top_k_index.split(1, -1), top_k_weights.split(1, -1), strict=True)
    )
    result: Tensor = reduce(torch.add, terms)
    return result.to(hidden_states.dtype)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, eager_mask)
ExpertsInterface.register(NAME, _run_experts)
ExpertsInterface.register(UNFLATTENED, partial(_run_experts, flattens=False))


def install(module: torch.nn.Module) -> None:
    parts = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
    # Parts may share a config, and then one that has the hook decides.
    for part in sorted(parts, key=lambda part: part._can_set_attn_implementation()):
        has_hook = part._can_set_attn_implementation()
        part.config._attn_implementation_internal = NAME if has_hook else "eager"
        part.config._experts_implementation_internal = NAME
