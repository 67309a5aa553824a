"""Marks convolutions and recurrences, in place of the functions that transformers has kernels for.

Each has the signature of the function that it replaces, and leaves all that treats a token by
itself to ordinary ops.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from kerf.language import hooks


def _refuse_unknown(op: str, given: dict[str, Any], gives_state: bool = False) -> None:
    # A layer of a hybrid model also gets the rotary tables that its attention layers need.
    settings = given | {"position_embeddings": None, "a final state": gives_state or None}
    hooks.refuse_unknown(op, settings)


def _convolve(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None,
    activation: str | None = None, dilation: int = 1, **others: Any,
) -> Tensor:  # fmt: skip
    _refuse_unknown("a convolution", others)
    result: Tensor = hooks.causal_conv(hidden_states.transpose(1, 2), weight, bias, dilation)
    return (ACT2FN[activation](result) if activation else result).transpose(1, 2)


def _convolve_dynamically(
    x: Tensor, static_weight: Tensor, dynamic_weights: Tensor, **others: Any
) -> Any:
    """Each token adds its own number, for each head, to each tap's weights."""
    _refuse_unknown("a convolution", others)
    heads, tokens = dynamic_weights.shape[2], x.transpose(1, 2)
    terms = (
        torch.unflatten(hooks.delayed(tokens, by), -1, (heads, -1))
        * (static_weight[by].float().view(heads, -1) + dynamic_weights[..., by, None].float())
        for by in range(len(static_weight))
    )
    return reduce(torch.add, terms).flatten(-2)


def _unit(x: Tensor, length: float) -> Tensor:
    """An L2 norm, written as the RMS norm that has a tuned kernel."""
    size = x.shape[-1]
    factor: float = length * size**-0.5
    return functional.rms_norm(x, (size,), eps=1e-6 / size) * factor


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 0,
    *, use_qk_l2norm_in_kernel: bool = False, output_final_state: bool = False, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    _refuse_unknown("the delta rule", others, output_final_state)
    scale = query.shape[-1] ** -0.5
    if use_qk_l2norm_in_kernel:
        query, key = _unit(query, scale), _unit(key, 1)
    else:
        query = query * scale
    return hooks.linear_attention(value, key, query, g, beta, True), None


def _steps(dt: Tensor, bias: Tensor | None, has_softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias.float()
    return functional.softplus(dt) if has_softplus else dt


def _mamba2_scan(
    x: Tensor, dt: Tensor, rates: Tensor, key: Tensor, query: Tensor, /, chunk_size: int = 0,
    *, D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, torch.inf), return_final_states: bool = False,
    **others: Any,
) -> Tensor:  # fmt: skip
    _refuse_unknown("a scan", others, return_final_states)
    dt = _steps(dt, dt_bias, dt_softplus)
    if not dt_softplus or tuple(dt_limit) != (0, torch.inf):
        dt = dt.clamp(*dt_limit)
    result: Tensor = hooks.linear_attention(x, key, query, dt * rates, dt, False).float()
    return result if D is None else result + x * D.float()[:, None]


def _mamba_scan(
    x: Tensor, dt: Tensor, rates: Tensor, key: Tensor, query: Tensor, /,
    *, D: Tensor | None = None, z: Tensor | None = None, delta_bias: Tensor | None = None,
    delta_softplus: bool = False, return_last_state: bool = False,
    use_mambapy: bool = False, use_associative_scan: bool = False, **others: Any,
) -> Tensor:  # fmt: skip
    """The tokens are the last dimension. The options for other algorithms change no result."""
    _refuse_unknown("a scan", others, return_last_state)
    x, dt, key, query = (own.transpose(1, 2) for own in (x, dt, key, query))
    result: Tensor = hooks.scan(x, _steps(dt, delta_bias, delta_softplus), rates, key, query)
    result = result if D is None else result + x * D
    return (result if z is None else result * functional.silu(z.transpose(1, 2))).transpose(1, 2)


FUNCTIONS = {
    "causal_conv1d_fn": _convolve,
    "dynamic_causal_conv1d_fn": _convolve_dynamically,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba_selective_scan": _mamba_scan,
}
