"""Exports a module, with only such ops as have a translator where that can be done."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from kerf.errors import KerfError
from kerf.pytorch import aliases, complex_numbers, resampling, state
from kerf.pytorch.float_sizes import noting_merged_constants
from kerf.pytorch.table import INFERENCE, TRANSLATORS, Translator
from kerf.pytorch.walk import aten_name, has_translator, is_scalar


def _unknown_ops(program: ExportedProgram, translators: Mapping[str, Translator]) -> Iterator[Any]:
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, GraphModule) else ():
            is_known = has_translator(node, translators) or aten_name(node) in complex_numbers.OPS
            if aten_name(node) and not is_known and not is_scalar(node):
                yield node.target


def _apart(inputs: Any) -> Any:
    """An export takes a tensor that is given twice for one input."""
    seen: set[int] = set()

    def copy_if_seen(tensor: torch.Tensor) -> torch.Tensor:
        is_seen = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if is_seen else tensor

    return pytree.tree_map_only(torch.Tensor, copy_if_seen, inputs)


def masks_stay_masks() -> AbstractContextManager[Any]:
    """torch.nn reads a mask's values to see if it is causal, which no export can follow."""
    name = "torch.nn.modules.transformer._detect_is_causal_mask"
    return mock.patch(name, lambda mask, is_causal=None, size=None: bool(is_causal), create=True)


@contextmanager
def sizes_stay_free() -> Iterator[None]:
    """Where opt_einsum is installed, einsum picks its order by the sizes, which fixes them. What
    the export does to floats of sizes is noted too."""
    with mock.patch("torch.backends.opt_einsum.enabled", False), noting_merged_constants():
        yield


def _trace(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    with masks_stay_masks(), sizes_stay_free(), warnings.catch_warnings():
        # state.py decides whether that matters.
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        return torch.export.export(
            module, *_apart((args, dict(kwargs))), dynamic_shapes=dynamic_shapes
        )


def _write_attention_out(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """For a language model, in which each query sees a key. PyTorch's own decomposition hides the
    softmax and the repeated heads among other ops."""
    if enable_gqa:
        count = query.shape[-3] // key.shape[-3]
        key, value = (
            x.unsqueeze(-3).expand(*x.shape[:-2], count, -1, -1).flatten(-4, -3)
            for x in (key, value)
        )
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        places = torch.arange(query.shape[-2], device=query.device)
        attn_mask = places <= places[:, None]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    weights = scores.softmax(-1)
    return (torch.dropout(weights, dropout_p, train=True) if dropout_p else weights) @ value


def decompose(
    program: ExportedProgram,
    translators: Mapping[str, Translator] = TRANSLATORS,
    more: Mapping[Any, Any] | None = None,
) -> ExportedProgram:
    """Only ops without a translator are decomposed. That also makes ops in place functional. `more`
    has decompositions beside the default ones."""
    views = aliases.expose_aliases(program.graph_module)
    tried: set[Any] = set()
    # A decomposition may give ops that need another.
    while unknown := {*_unknown_ops(program, translators), *views} - tried:
        tried |= unknown
        table = torch.export.default_decompositions()
        table[torch.ops.aten.scaled_dot_product_attention.default] = _write_attention_out
        table.update(more or {})
        wanted = {op: table[op] for op in unknown if op in table}
        if _write_attention_out in wanted.values():  # Its result has other strides.
            for view in program.graph.find_nodes(
                op="call_function", target=torch.ops.aten.view.default
            ):
                view.target = torch.ops.aten.reshape.default
            program.graph_module.recompile()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = program.run_decompositions(wanted)
    return program


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The module's own code may raise anything.
        hint = "\nFor a transformers model, set config.use_cache = False." * ("Cache" in str(error))
        raise KerfError(f"torch.export cannot trace the module: {error}{hint}") from error


def export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    trace = partial(_trace, module, args, kwargs, dynamic_shapes)
    with _explaining_failure(), state.watching(module) as changed:
        program = trace()
    if changed:
        calls = ((args, dict(kwargs)),) * 2
        state.require_stateless(
            module, [*changed], lambda twice: decompose(_trace(twice, calls, {}, None))
        )
    state.require_repeatable(module, program, trace)
    resampling.check_scale_factors(program.graph_module)
    with _explaining_failure():
        return decompose(program, TRANSLATORS | INFERENCE, resampling.decompositions())
