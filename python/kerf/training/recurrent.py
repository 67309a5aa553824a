"""Convolutions and recurrences over whole rows of tokens, in PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from kerf.training.attention import heads_read
from kerf.training.context import Context
from kerf.training.ops import Op, Run, runs

_CHUNK = 64


def _by_rows(context: Context, x: Tensor) -> Tensor:
    return x.reshape(context.tokens.rows, context.tokens.length, *x.shape[1:])


def _in_chunks(
    advance: Callable[..., tuple[Tensor, Tensor]], state: Tensor, tokens: Sequence[Tensor], dim: int
) -> Tensor:
    """Only the states between chunks are kept for the backward pass."""
    results = []
    if tokens[0].shape[dim] > _CHUNK:
        advance = partial(checkpoint, advance, use_reentrant=False)
    for chunk in zip(*(own.split(_CHUNK, dim) for own in tokens), strict=True):
        result, state = advance(state, *chunk)
        results.append(result)
    return torch.cat(results, dim)


@runs("causal_conv")
def _convolution(op: Op) -> Run:
    dilation = op.settings.get("dilation", 1)

    def convolve(context: Context, x: Tensor, _: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        taps, length = weight.shape[1], context.tokens.length
        rows = functional.pad(_by_rows(context, x).float(), (0, 0, (taps - 1) * dilation, 0))
        terms = [rows[:, tap * dilation :][:, :length] * weight[:, tap] for tap in range(taps)]
        return sum([*terms[1:], *bias], terms[0]).flatten(0, 1).to(op.dtype)

    return convolve


def _linear_chunk(
    is_delta: bool, state: Tensor, value: Tensor, key: Tensor, query: Tensor, decay: Tensor,
    gain: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Tokens are [rows, heads, tokens, features], where a decay or a gain may have one feature."""
    count, total = value.shape[2], decay.cumsum(2)
    is_later = torch.ones(count, count, dtype=torch.bool, device=value.device).triu(1)
    # What is left at each token of what each earlier one wrote.
    left = (total[:, :, :, None] - total[:, :, None]).masked_fill(is_later[..., None], -torch.inf)
    left = left.exp()

    def overlaps(reader: Tensor) -> Tensor:
        if decay.shape[-1] == 1:
            return reader @ key.mT * left[..., 0]
        return (reader[:, :, :, None] * key[:, :, None] * left).sum(-1)

    updates = gain * (value - key * total.exp() @ state if is_delta else value)
    if is_delta:
        solve = partial(torch.linalg.solve_triangular, upper=False, unitriangular=True)
        updates = solve((gain * overlaps(key)).tril(-1), updates)
    result = query * total.exp() @ state + overlaps(query) @ updates
    return result, total[:, :, -1:].exp().mT * state + (key * left[:, :, -1]).mT @ updates


@runs("linear_attention")
def _linear_attention(op: Op) -> Run:
    def attend(
        context: Context, value: Tensor, key: Tensor, query: Tensor, *rest: Tensor
    ) -> Tensor:
        if not (heads := value.shape[1]):
            return value
        key, query = (heads_read(op, x, heads, 1) for x in (key, query))
        tokens = [
            _by_rows(context, torch.atleast_3d(x).float()).transpose(1, 2)
            for x in (value, key, query, *rest[:2])
        ]
        state = tokens[0].new_zeros(context.tokens.rows, heads, key.shape[-1], value.shape[-1])
        result = _in_chunks(partial(_linear_chunk, "delta" in op.settings), state, tokens, 2)
        return result.transpose(1, 2).flatten(0, 1).to(op.dtype)

    return attend


def _scan_chunk(
    rates: Tensor, state: Tensor, x: Tensor, step: Tensor, key: Tensor, query: Tensor
) -> tuple[Tensor, Tensor]:
    decays, updates = (step[..., None] * rates).exp(), (step * x)[..., None] * key[:, :, None]
    states = []
    for decay, update in zip(decays.unbind(1), updates.unbind(1), strict=True):
        states.append(state := decay * state + update)
    return (torch.stack(states, 1) @ query[..., None])[..., 0], state


@runs("selective_scan")
def _selective_scan(op: Op) -> Run:
    def scan(context: Context, x: Tensor, step: Tensor, rates: Tensor, *rest: Tensor) -> Tensor:
        tokens = [_by_rows(context, own.float()) for own in (x, step, *rest[:2])]
        state = tokens[0].new_zeros(context.tokens.rows, *rates.shape)
        result = _in_chunks(partial(_scan_chunk, rates.float()), state, tokens, 1)
        return result.flatten(0, 1).to(op.dtype)

    return scan
