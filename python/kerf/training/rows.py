"""What each op of any module does with the batch's rows, which data parallelism splits.

A tensor with one dimension of rows is split. One without is the same on every replica. An op that
is not known to treat the rows one by one gets all of them, so the result is always the whole
batch's.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from kerf.training.calls import Rows, RowUse


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _names(
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as"
)
# Their numbers are the sizes of their results.
_SIZED = _RESHAPES | _names(
    "expand broadcast_to full zeros ones empty rand randn randint new_full new_zeros new_ones "
    "new_empty"
)
# Where their results have rows once, each row's comes from that row alone.
_ALIGNED = _names(
    "alias clone contiguous copy detach detach_ to _to_copy type_as expand_as fill where "
    "masked_fill rsub full_like zeros_like ones_like empty_like rand_like randn_like bernoulli "
    "uniform dropout feature_dropout permute transpose swapaxes t mT movedim matmul mm bmm addmm "
    "baddbmm stack one_hot view_as_real view_as_complex __and__ __or__ __xor__ __invert__ softplus "
    "hardtanh relu6 mish elu leaky_relu hardswish hardsigmoid log_sigmoid stop_gradient gates "
    "dispatch combine"
)
# So too, but they may need a dimension or the last few whole.
_ALONG = _names(
    "softmax _softmax log_softmax _log_softmax logsumexp cumsum cumprod sum mean amax amin max min "
    "any all argmax argmin var std linalg_vector_norm topk sort argsort cat concat slice narrow "
    "select split split_with_sizes chunk unbind flip roll diff glu index_select repeat_interleave "
    "slice_scatter select_scatter gather scatter scatter_add cosine_similarity"
)
_LAST_TWO = _names("scaled_dot_product_attention triu tril")
# Only the first operand may have rows, and in the second list only as its first dimension.
_OF_FIRST = _names("linear layer_norm native_layer_norm rms_norm")
_OF_IMAGES = _names(
    "conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d "
    "group_norm max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d pad adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d "
    "upsample_nearest2d constant_pad_nd upsample_bilinear2d upsample_bicubic2d pixel_shuffle "
    "im2col prelu _native_batch_norm_legit_no_training"
)
_LOSSES = _names(
    "cross_entropy_loss nll_loss nll_loss_nd mse_loss l1_loss smooth_l1_loss huber_loss kl_div "
    "binary_cross_entropy binary_cross_entropy_with_logits"
)


class Use(NamedTuple):
    kind: RowUse
    # For each tensor among its results.
    results: list[Rows | None]


def named_arguments(node: Node, given: Any = None) -> dict[str, Any]:
    """By the op's schema, with its defaults. `given` takes the place of the node's own."""
    args, kwargs = given or (node.args, node.kwargs)
    schema: Any = getattr(node.target, "_schema")  # noqa: B009
    arguments = {own.name: kwargs.get(own.name, own.default_value) for own in schema.arguments}
    return arguments | dict(zip(arguments, args, strict=False))


def op_name(node: Node) -> str:
    """Of an op of PyTorch's or a marker of Kerf's; else empty."""
    is_known = getattr(node.target, "namespace", None) in ("aten", "kerf")
    return str(node.target).split(".")[1] if is_known else ""


def _expression(size: Any) -> Any:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def _shapes(node: Node) -> list[list[Any]]:
    tensors = filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val")))
    return [[*map(_expression, x.shape)] for x in tensors]


class RowUses:
    """`symbol` is the export's for the number of rows."""

    def __init__(self, graph: Graph, symbol: Any) -> None:
        self._symbol = symbol
        self.uses: dict[Node, Use] = {}
        self._counters = {own for node in graph.nodes for own in self._find_counters(node)}
        for node in graph.nodes:
            if node.target is operator.getitem and (source := self.uses.get(node.args[0])):
                before = pytree.tree_leaves(node.args[0].meta["val"][: node.args[1]])
                self.uses[node] = Use(
                    "apart", source.results[sum(map(torch.is_tensor, before)) :][:1]
                )
            elif node.op != "output":
                self.uses[node] = self._classify(node)

    def rows_of(self, node: Node) -> Rows | None:
        return next(iter(self.uses[node].results), None) if _shapes(node) else None

    def _mentions(self, node: Node) -> bool:
        sizes = [size for shape in _shapes(node) for size in shape]
        number = getattr(getattr(node.meta.get("val"), "node", None), "expr", None)
        return any(
            size is not None and self._symbol in size.free_symbols for size in (*sizes, number)
        )

    def _split_dim(self, shape: list[Any]) -> int | None:
        dims = [dim for dim, size in enumerate(shape) if self._symbol in size.free_symbols]
        rest = sympy.cancel(shape[dims[0]] / self._symbol) if len(dims) == 1 else self._symbol
        return dims[0] if self._symbol not in rest.free_symbols and rest.is_integer else None

    def _find_counters(self, node: Node) -> list[Node]:
        """A count of the rows, with its views, if it only picks each row out of a tensor's."""
        if op_name(node) != "arange" or _shapes(node) != [[self._symbol]] or len(node.args) > 1:
            return []
        views = [node]
        for own in views:
            for user in own.users:
                name = op_name(user)
                if name in _RESHAPES | {"to", "_to_copy", "alias"} or (
                    name == "slice" and _shapes(user) == _shapes(own)
                ):
                    views.append(user)
                elif not name.startswith("_assert") and not (
                    name == "index" and self._picks_rows(user, own)
                ):
                    return []
        return views

    def _picks_rows(self, index: Node, counter: Node) -> bool:
        arguments: Any = index.args
        x, indices = arguments
        dim = self._split_dim(shape := _shapes(x)[0])
        is_there = [own is counter for own in indices] == [at == dim for at in range(len(indices))]
        return (
            x is not counter
            and dim is not None
            and shape[dim] == self._symbol
            and is_there
            and self._split_dim(_shapes(index)[0]) is not None
        )

    def _classify(self, node: Node) -> Use:
        dims = [*map(self._split_dim, _shapes(node))]
        fresh = [None if dim is None else Rows(dim) for dim in dims]
        given = [own for own in node.all_input_nodes if self._mentions(own)]
        is_size = hasattr(node.meta.get("val"), "node") and op_name(node) not in (
            "item",
            "_local_scalar_dense",
        )
        if (
            node.op != "call_function"
            or is_size
            or node in self._counters
            or not (given or self._mentions(node))
        ):
            return Use("apart", fresh)
        split = {own: rows for own in given if (rows := self.rows_of(own))}
        name, numbers = op_name(node), [own for own in given if not _shapes(own)]
        if not name or len(split) + len(numbers) < len(given) or (numbers and name not in _SIZED):
            return Use("whole", fresh)
        if (kind := self._reduction(node, split)) and not self._mentions(node):
            return Use(kind, fresh)
        outer = self._outer(node, split, dims[0]) if dims and dims[0] is not None else None
        is_partly_split = None in dims and name not in _OF_IMAGES
        if outer is None or is_partly_split or not self._keeps_rows_apart(node, split):
            return Use("whole", fresh)
        return Use("apart", [None if dim is None else Rows(dim, outer) for dim in dims])

    def _reduction(self, node: Node, split: dict[Node, Rows]) -> RowUse | None:
        name = op_name(node)
        if name in ("sum", "mean"):
            return "sum" if name == "sum" else "mean"
        if name in _LOSSES and self._pairs_rows(node, split):
            kinds: list[RowUse | None] = [None, "mean", "sum"]
            return kinds[named_arguments(node)["reduction"]]  # type: ignore[no-any-return]
        return None

    def _pairs_rows(self, node: Node, split: dict[Node, Rows]) -> bool:
        """For a loss: whether its input and its target have the same rows in front."""
        both = [split.get(own) for own in node.args[:2] if isinstance(own, Node)]
        ranks = {len(_shapes(own)[0]) for own in split}
        is_aligned = len(ranks) == 1 or (
            len(split) == 2 and "ignore_index" in named_arguments(node)
        )
        return (
            is_aligned
            and len({*split.values(), *both}) == 1
            and both[0] is not None
            and both[0].dim == 0
        )

    def _outer(self, node: Node, split: dict[Node, Rows], dim: int) -> Any:
        """What lies outside the rows in the result's dimension. None if the operands disagree."""
        if op_name(node) not in _RESHAPES or not split:
            outers = {rows.outer for rows in split.values()} or {1}
            return outers.pop() if len(outers) == 1 else None
        (x, rows), shape = next(iter(split.items())), _shapes(node)[0]
        outer = sympy.cancel(
            math.prod(_shapes(x)[0][: rows.dim])
            * sympy.sympify(rows.outer)
            / math.prod(shape[:dim])
        )
        fits = outer.is_integer and sympy.cancel(shape[dim] / self._symbol / outer).is_integer
        return outer if fits else None

    def _keeps_rows_apart(self, node: Node, split: dict[Node, Rows]) -> bool:
        name, arguments = op_name(node), named_arguments(node)
        first = node.args[0] if node.args else None
        if name in _ALONG and "other" not in arguments:
            return all(self._along_others(node, arguments, split))
        if name in _SIZED | _ALIGNED or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            return True
        if name in _LAST_TWO:
            return all(rows.dim < len(_shapes(own)[0]) - 2 for own, rows in split.items())
        if name in _OF_FIRST | _OF_IMAGES:
            return (
                [*split] == [first]
                and (name in _OF_FIRST or [*split.values()][0].dim == 0)
                and self._has_same_rows(node, split)
            )
        if name == "einsum":
            terms, _, result = arguments["equation"].replace(" ", "").partition("->")
            letters = {
                term[0]
                for term, own in zip(terms.split(","), arguments["tensors"], strict=True)
                if own in split
            }
            return (
                letters == {result[:1]}
                and all(rows.dim == 0 for rows in split.values())
                and self._split_dim(_shapes(node)[0]) == 0
            )
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            return (
                "batch_first" in arguments
                and first in split
                and split[first].dim == 1 - arguments["batch_first"]  # type: ignore[index]
            )
        if name == "index" and first in split:
            dim, indices = split[first].dim, arguments["indices"]  # type: ignore[index]
            is_plain = all(own is None or own.meta["val"].dtype != torch.bool for own in indices)
            return is_plain and (
                dim >= len(indices) or indices[dim] is None or indices[dim] in self._counters
            )
        return (
            name in ("embedding", "index")
            and first not in split
            and not arguments.get("scale_grad_by_freq")
        ) or (name in _LOSSES and self._pairs_rows(node, split))

    def _has_same_rows(self, node: Node, split: dict[Node, Rows]) -> bool:
        ((x, rows),) = split.items()
        return bool(_shapes(node)[0][rows.dim] == _shapes(x)[0][rows.dim])

    def _along_others(
        self, node: Node, arguments: dict[str, Any], split: dict[Node, Rows]
    ) -> Iterator[bool]:
        name, dims = op_name(node), arguments.get("dim", arguments.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        if (
            name == "slice"
            and arguments["start"] in (0, None)
            and _shapes(node) == _shapes(node.all_input_nodes[0])
        ):
            return
        yield bool(dims)
        if name in ("gather", "scatter", "scatter_add"):  # An index pairs with the same place.
            yield all(own in split for own in node.all_input_nodes)
        for own, rows in split.items():
            is_index = name == "index_select" and own is not node.args[0]
            yield is_index or all(dim % len(_shapes(own)[0]) != rows.dim for dim in dims or ())
