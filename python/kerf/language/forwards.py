"""Forward passes that take the place of a module's own, each with the reason."""

import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kerf.language import hooks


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


def _dbrx_experts(self: Any, hidden_states: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """It has no hook, and loops over the experts, whose matrices it keeps one below the other."""
    mlp, tokens = self.mlp, hidden_states.flatten(0, 1)
    gate, up, down = (w.unflatten(0, (self.num_experts, -1)) for w in (mlp.w1, mlp.v1, mlp.w2))
    chosen = hooks.gates(weights, indices, self.num_experts)
    inner = mlp.activation_fn(hooks.dispatch(tokens, gate, chosen, False))
    inner = inner * hooks.dispatch(tokens, up, chosen, False)
    result: Tensor = hooks.combine(inner, down, chosen, True)
    return result.view(hidden_states.shape)


def _jetmoe_dispatch(experts: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The results of the first linear, the gates, and the chosen experts in their order."""
    tokens, router = x.flatten(0, 1), experts.router
    scores, indices = router.layer(tokens).float().topk(router.top_k)
    chosen = hooks.gates(scores.softmax(-1).type_as(x), indices, router.num_experts)
    return hooks.dispatch(tokens, experts.input_linear.weight, chosen, False), chosen, indices


def _jetmoe_experts(self: Any, layer_input: Tensor) -> Any:
    """It has no hook, and sorts the tokens by their experts."""
    inner, chosen, _ = _jetmoe_dispatch(self, layer_input)
    gate, up = inner.chunk(2, dim=-1)
    result = hooks.combine(self.activation(gate) * up, self.output_linear.weight, chosen, False)
    return (result + self.bias).view(layer_input.shape)


def _jetmoe_attention(
    self: Any, hidden_states: Tensor, attention_mask: Tensor, position_embeddings: Any, **_: Any
) -> tuple[Tensor, None, None]:
    """Its queries come from experts, as above. Its own code also caches a copy of the keys for each
    chosen expert, where here their queries are a group."""
    experts, heads = self.experts, (self.num_key_value_heads, self.head_dim)
    inner, chosen, indices = _jetmoe_dispatch(experts, hidden_states)
    # The heads are the batch of both matmuls, which keeps them apart for splitting.
    picks = (indices[:, None, :, None] == torch.arange(experts.num_experts)).type_as(inner)
    query = (picks @ inner.unflatten(-1, heads).transpose(1, 2)).flatten(1, 2).transpose(0, 1)[None]
    key, value = (
        own.unflatten(-1, heads).transpose(1, 2) for own in self.kv_proj(hidden_states).chunk(2, -1)
    )
    rotate = sys.modules[type(self).__module__].apply_rotary_pos_emb
    query, key = rotate(query, key, *position_embeddings)
    mixed = hooks.attend(self, query, key, value, attention_mask, scaling=self.scaling)[0]
    by_expert = (picks.mT @ mixed[0].unflatten(1, (heads[0], -1))).transpose(1, 2).flatten(-2)
    result = hooks.combine(by_expert, experts.output_linear.weight, chosen, False)
    return (result + experts.bias).view(hidden_states.shape), None, None


def _by_heads(x: Tensor, matrices: Tensor) -> Tensor:
    """Each head of [1, tokens, features] times its own matrix, of [heads, in, out]."""
    return (torch.unflatten(x, -1, (len(matrices), 1, -1)) @ matrices).flatten(2)


def _recurrent_gemma(
    self: Any, input_states: Tensor, position_ids: Tensor, *_: Any, **__: Any
) -> Any:
    """It has no hooks, and loops over the tokens. Each channel is a head with a state of one."""
    unit, conv = self.rg_lru, self.conv_1d
    x = hooks.causal_conv(self.linear_x(input_states), conv.weight.squeeze(1), conv.bias, 1)
    admits = (_by_heads(x, unit.input_gate_weight) + unit.input_gate_bias.flatten()).sigmoid()
    fades = _by_heads(x, unit.recurrent_gate_weight) + unit.recurrent_gate_bias.flatten()
    decay = -8 * fades.float().sigmoid() * functional.softplus(unit.recurrent_param.float())
    gain = torch.where(position_ids[..., None] == 0, 1, (-(2 * decay).expm1()).sqrt())
    one = x.new_ones(*x.shape[:2], 1, 1)
    states = hooks.linear_attention((x * admits)[..., None], one, one, decay, gain, False)
    return self.linear_out(states[..., 0] * self.act_fn(self.linear_y(input_states))), None


def _zaya_projections(self: Any, hidden_states: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """It has no hooks, and pads and shifts the tokens. A padding token still gets each bias."""
    first, second, size = self.conv_qk_depthwise, self.conv_qk_grouped, self.head_dim

    def convolve(x: Tensor, channels: slice) -> Tensor:
        x = hooks.causal_conv(x, first.weight[channels].squeeze(1), None, 1)
        taps = second.weight[channels].unflatten(0, (-1, size)).unbind(-1)
        terms = (
            _by_heads(hooks.delayed(x, by) + first.bias[channels], tap.mT)
            for by, tap in enumerate(reversed(taps))
        )
        return torch.unflatten(reduce(torch.add, terms, second.bias[channels]), -1, (-1, size))

    query, key = self.q_proj(hidden_states), self.k_proj(hidden_states)
    groups = (self.num_key_value_heads, -1, size)
    means = (query.unflatten(-1, groups) + key.unflatten(-1, groups)) * 0.5
    later = self.v_proj_delayed
    delayed = hooks.delayed(functional.linear(hidden_states, later.weight), 1)
    halves = (
        self.v_proj_current(hidden_states),
        delayed if later.bias is None else delayed + later.bias,
    )
    return (
        convolve(query, slice(query.shape[-1])) + means.flatten(2, 3),
        convolve(key, slice(query.shape[-1], None)) + means.mean(-2),
        torch.cat(halves, -1).unflatten(-1, (-1, size)),
    )


# By the name of the class.
FORWARDS: dict[str, Callable[..., Any]] = {
    "DbrxExperts": _dbrx_experts,
    "JetMoeAttention": _jetmoe_attention,
    "JetMoeMoE": _jetmoe_experts,
    "Llama4TextMoe": _llama4_experts,
    "MiniMaxLightningAttention": _minimax_lightning,
    "PhimoeRotaryEmbedding": _phimoe_rotary,
    "RecurrentGemmaRecurrentBlock": _recurrent_gemma,
    "ZayaCCAProjection": _zaya_projections,
}
