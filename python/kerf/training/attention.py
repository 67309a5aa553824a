"""Attention in PyTorch: by its fused kernel where that can, and else written out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from kerf.training.context import Context
from kerf.training.ops import Op, Run, runs

# Written out, so many queries at a time have their scores in memory.
_QUERIES = 512
_LOWEST = torch.finfo(torch.float32).min


def heads_read(op: Op, x: Tensor, heads: int, dim: int) -> Tensor:
    """For each of so many query heads, its key/value head."""
    group = op.settings.get("group_size") or heads // x.shape[dim]
    if group == 1 and x.shape[dim] == heads:
        return x
    read = torch.arange(heads, device=x.device) + op.settings.get("head_offset", 0)
    return x.index_select(dim, read // group)


def _start_dropout(op: Op, context: Context, *numbers: int) -> float:
    if dropout := op.settings.get("kerf.dropout"):
        context.reseed(dropout["id"], *context.batch_numbers, *op.seed_numbers(context), *numbers)
    return dropout["p"] if dropout else 0


def _fused(op: Op, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
    heads, kv_heads = query.shape[-3], key.shape[-3]
    group = op.settings.get("group_size") or heads // kv_heads
    is_regular = not op.settings.get("head_offset") and heads == group * kv_heads
    # On a GPU, only the kernel that takes 16 bits and no mask reads grouped heads.
    suits = query.is_cpu or (settings["attn_mask"] is None and query.dtype != torch.float32)
    if kv_heads != heads and is_regular and suits:
        settings["enable_gqa"] = True
    else:
        key, value = (heads_read(op, x, heads, -3) for x in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, **settings)


def _scores(op: Op, query: Tensor, key: Tensor) -> Tensor:
    scores: Tensor = (query @ key.mT).float() * op.settings["scale"]
    cap: float = op.settings.get("soft_cap", 0)
    return (scores / cap).tanh() * cap if cap else scores


def _raised_weights(op: Op, query: Tensor, key: Tensor, masks: list[Tensor]) -> Tensor:
    """For the settings that PyTorch's attention lacks. Raising makes them only without `causal`."""
    scores, filled = _scores(op, query, key), float(op.settings.get("masked_score", "-inf"))
    for mask in masks:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, filled)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


@runs("head_matmul")
def _head_matmul(op: Op) -> Run:
    return lambda _, query, key: query @ heads_read(op, key, query.shape[-3], -3)


@runs("sdpa")
def _sdpa(op: Op) -> Run:
    scale, is_causal = op.settings["scale"], "causal" in op.settings

    def attend(context: Context, query: Tensor, key: Tensor, value: Tensor, *given: Tensor) -> Any:
        if not query.shape[-3]:
            return query.new_zeros((*query.shape[:-1], value.shape[-1]))
        dropout = _start_dropout(op, context)
        masks = [mask.to(query.device)[(None,) * (query.ndim - mask.ndim)] for mask in given]
        if op.settings.keys() & {"masked_score", "soft_cap"} or len(masks) > 1:
            key, value = (heads_read(op, x, query.shape[-3], -3) for x in (key, value))
            return _raised_weights(op, query, key, masks).to(value.dtype) @ value
        mask = masks[0] if masks else None
        if mask is not None and mask.is_floating_point():
            mask = mask.to(query.dtype)
        return _fused(
            op, query, key, value, attn_mask=mask, dropout_p=dropout, is_causal=is_causal,
            scale=scale,
        )  # fmt: skip

    return attend


def _visible(op: Op, context: Context, queries: Tensor, keys: Tensor) -> Tensor:
    """As [rows or 1, 1, queries, keys], for tokens in these columns."""
    documents, window = context.tokens.documents, op.settings.get("window")
    back = queries[:, None] - keys
    visible = (back >= 0)[None]
    if window:
        visible &= back <= (queries[:, None] % window if "chunked" in op.settings else window - 1)
    if documents is not None:
        own, others = documents[:, queries, None], documents[:, None, keys]
        # A padding token's own result may count, and it reads the real tokens before it.
        visible = visible & ((own == others) | (own == 0)) & (others != 0)
    return visible[:, None]


def _written_out(
    op: Op, context: Context, dropout: float, keys: Tensor, key: Tensor, value: Tensor,
    queries: Tensor, query: Tensor, extras: dict[str, Tensor],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and the log-sum-exp of the scores. `queries` and `keys` are their columns."""
    scores = _scores(op, query, key)
    back = queries[:, None] - keys
    if "alibi" in extras:
        scores = scores - extras["alibi"][:, None, None] * back
    if "relative" in extras:
        table = functional.pad(extras["relative"][:, :, queries], (0, 1))
        scores = scores + table.take_along_dim(back.clamp(0, table.shape[-1] - 1)[None, None], -1)
    visible = _visible(op, context, queries, keys)
    if "sparse" in extras:
        chosen = extras["sparse"][:, queries] + 1
        marks = visible.new_zeros((len(chosen), len(queries), len(keys) + 1))
        visible = visible & marks.scatter(-1, chosen, True)[:, None, :, 1:]
    scores = scores.masked_fill(~visible, _LOWEST)
    total = scores.logsumexp(-1)
    if (sinks := extras.get("sinks")) is not None:
        total = total.logaddexp(sinks[:, None] if sinks.ndim == 1 else sinks[:, :, queries])
    weights = (scores - total[..., None]).exp().masked_fill(~visible, 0)
    return functional.dropout(weights, dropout).to(value.dtype) @ value, total


@runs("attention partial_attention")
def _attention(op: Op) -> Run:
    is_partial = op.kind == "partial_attention"
    names = [name for name in ("alibi", "sinks", "relative", "sparse") if name in op.settings]

    def attend(context: Context, *operands: Tensor) -> list[Tensor]:
        rows, length = context.tokens.rows, context.tokens.length
        shard, heads = context.ranks.index("cp"), operands[0].shape[1]
        if not heads:
            empty = operands[0].new_zeros((rows * length, *op.shape[1:]))
            return [empty, empty.float().sum(-1)][: 1 + is_partial]

        def heads_first(x: Tensor) -> Tensor:
            if x.ndim == 1:
                return x
            x = x.reshape(rows, len(x) // rows, *x.shape[1:])
            return x.transpose(1, 2) if x.is_floating_point() else x

        query, key, value = map(heads_first, operands[:3])
        extras = dict(zip(names, map(heads_first, operands[4:]), strict=True))
        dropout = _start_dropout(op, context, shard)
        columns = torch.arange(length, device=context.device)
        if is_partial or names or "soft_cap" in op.settings:
            if shard > 0:  # The merge must count a sink once.
                extras.pop("sinks", None)
            key, value = (heads_read(op, x, heads, 1) for x in (key, value))
            keys = columns[shard :: context.ranks.sizes["cp"]]
            part: Callable[..., Any] = partial(_written_out, op, context, dropout, keys, key, value)
            if length > _QUERIES:
                part = partial(checkpoint, part, use_reentrant=False)
            chunks = zip(columns.split(_QUERIES), query.split(_QUERIES, 2), strict=True)
            parts = zip(*(part(*chunk, extras) for chunk in chunks), strict=True)
            results = [torch.cat(own, 2) for own in parts][: 1 + is_partial]
        else:
            is_plain = (
                context.tokens.documents is None and op.settings.get("window", length) >= length
            )
            mask = None if is_plain else _visible(op, context, columns, columns)
            settings = {"is_causal": is_plain, "scale": op.settings["scale"], "dropout_p": dropout}
            results = [_fused(op, query, key, value, attn_mask=mask, **settings)]
        return [own.transpose(1, 2).flatten(0, 1) for own in results]

    return attend


@runs("select_keys")
def _select_keys(op: Op) -> Run:
    """Unlike in serving, the columns are in no order, and -1 may stand anywhere."""
    size = op.settings.get("group_size", 1)
    count = (op.shape[-1] - size + 1) // size

    @torch.no_grad()
    def select(context: Context, *operands: Tensor) -> Tensor:
        rows, length = context.tokens.rows, context.tokens.length
        query, key, weights = (x.float().reshape(rows, length, *x.shape[1:]) for x in operands[:3])
        columns = torch.arange(length, device=context.device)
        ends, within, chosen = columns[size - 1 :: size], columns.new_tensor(range(size)), []
        for own in columns.split(_QUERIES):
            products = (query[:, own] @ key[:, None, ends].mT).relu()
            scores = (products * weights[:, own, :, None]).sum(2)
            scores = scores.masked_fill(~_visible(op, context, own, ends)[:, 0], -torch.inf)
            best = scores.sort(descending=True, stable=True).indices[..., :count]
            rest = ((own + 1) // size * size)[:, None] + within[:-1]
            chosen.append(
                torch.cat([(ends[best, None] - within).flatten(2), rest.expand(rows, -1, -1)], -1)
            )
        # Attention sees no later key, even if it is chosen.
        found = torch.cat(chosen, 1).flatten(0, 1)
        return functional.pad(
            found.where(found < length, -1), (0, op.shape[-1] - found.shape[1]), value=-1
        )

    return select
