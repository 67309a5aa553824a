"""Finds the sizes 0 and 1 at which a module acts differently from its export.

torch.export traces every dynamic size as if it were 2 or more, and records no condition for that.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from kerf.pytorch.state import restoring

# Above so many dynamic sizes, they are made small one at a time and all at once.
_COMBINED_SIZES = 3


class _WithTracedRanks(torch.fx.Interpreter):
    """In PyTorch, a bare squeeze() would act on the small size too. In Kerf's IR it does not."""

    def run_node(self, n: torch.fx.Node) -> Any:
        result, traced = super().run_node(n), n.meta.get("val")
        if torch.is_tensor(result) and torch.is_tensor(traced) and result.ndim != traced.ndim:
            raise ValueError(n.name)
        return result


def _groups(symbols: list[Any]) -> Iterator[tuple[Any, ...]]:
    many = len(symbols) > _COMBINED_SIZES
    for count in (1, len(symbols)) if many else range(1, len(symbols) + 1):
        yield from combinations(symbols, count)


def _shrunk(example: Any, traced: Any, sizes: Mapping[Any, int]) -> Any:
    if not isinstance(example, torch.Tensor):
        return example
    for dim, size in enumerate(traced.shape):
        if isinstance(size, torch.SymInt):
            small = size.node.expr.subs(sizes)
            example = example.narrow(dim, 0, int(small)) if small.is_Integer else example
    return example.detach().clone(memory_format=torch.contiguous_format)


def _agree(got: Any, want: Any) -> bool:
    got, want = ([leaf for leaf in pytree.tree_leaves(x) if leaf is not None] for x in (got, want))
    with suppress(AssertionError):
        torch.testing.assert_close(got, want, equal_nan=True, **_tolerances(want))
        return True
    return False


def _tolerances(results: list[Any]) -> dict[str, Any]:
    """The module may take a fused path of PyTorch's that the export does not."""
    floats = [x for x in results if torch.is_tensor(x) and x.is_floating_point() and not x.is_meta]
    share = max((torch.finfo(x.dtype).eps ** 0.5 for x in floats), default=0)
    sizes = [float(x.nan_to_num(0, 0, 0).abs().max()) for x in floats if x.numel()]
    return {"rtol": share, "atol": share * max(sizes, default=0)}


def find_unlike_sizes(
    module: torch.nn.Module, program: ExportedProgram, args: Any, kwargs: Any
) -> list[Any]:
    """Conditions on the export's symbols, each of which rules out some such sizes."""
    specs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    traced = [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    sizes: list[Any] = [n for x in traced if torch.is_tensor(x) for n in x.shape]
    sizes = [n for n in sizes if not isinstance(n, int)]
    symbols = sorted({symbol for n in sizes for symbol in n.node.expr.free_symbols}, key=str)
    examples, structure = pytree.tree_flatten((args, kwargs))
    if not symbols:
        return []
    exported, unlike = _WithTracedRanks(program.module(check_guards=False)), []
    for small in (dict.fromkeys(group, size) for group in _groups(symbols) for size in (1, 0)):
        inputs = [_shrunk(*pair, small) for pair in zip(examples, traced, strict=True)]
        own_args, own_kwargs = pytree.tree_unflatten(inputs, structure)
        results = []
        # Where the module itself fails, there is no result to miss.
        with suppress(Exception), restoring(module), torch.no_grad():
            results.append(module(*own_args, **own_kwargs))
            results.append(exported.run(*inputs, enable_io_processing=False))
        if len(results) == 1 or (results and not _agree(results[1], results[0])):
            unlike.append(sympy.Or(*(sympy.Ne(*pair, evaluate=False) for pair in small.items())))
    return unlike
