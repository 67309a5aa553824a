"""Writes `kerf.foreign` for the ops that PyTorch is to run as themselves.

Those are the ops that Kerf does not know, and those whose translation has other derivatives than
PyTorch's at some points.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional
from torch.utils import _pytree as pytree

from kerf.pytorch import layers
from kerf.pytorch.builder import (
    Builder,
    Shape,
    UnsupportedError,
    Value,
    common_shape,
    names,
    quoted,
    types,
)
from kerf.pytorch.reshaping import unsqueeze
from kerf.pytorch.table import TRANSLATORS, Translator
from kerf.pytorch.table import Call as OpCall
from kerf.training import marking
from kerf.training.calls import Call, Operand
from kerf.training.rows import named_arguments, op_name

# Their translations have kinks elsewhere, or a branch that overflows where it is not taken.
_KINKED = {
    "clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6", "leaky_relu", "elu", "softplus",
    "mish", "fmod", "hardswish", "hardsigmoid", "log_sigmoid",
}  # fmt: skip
_MARKERS: dict[Any, Callable[..., Any]] = {
    marking.stop_gradient: lambda input: input.detach(),
    marking.dropout: functional.dropout,
}


def is_elementwise(node: Node) -> bool:
    """Whether it is to be an elementwise `kerf.foreign`."""
    name, tags = op_name(node), getattr(node.target, "tags", ())
    is_pure = name and not name.endswith("_") and torch.Tag.nondeterministic_seeded not in tags
    is_unknown = is_pure and torch.Tag.pointwise in tags and name not in TRANSLATORS
    return bool(is_unknown or name in _KINKED or node.target in _MARKERS) and torch.is_tensor(
        node.meta.get("val")
    )


def _with_names(function: Any, **arguments: Any) -> Any:
    """An op's overload takes no keyword that is `self`."""
    schema = function._schema.arguments
    by_place = [arguments.pop(own.name) for own in schema if not own.kwarg_only]
    return function(*by_place, **arguments)


def _with_results(function: Any, operands: Sequence[Any], settings: Mapping[str, Any]) -> Any:
    return function(*operands, **settings)


class ForeignOps:
    """`calls` says what each op that it has written is to run."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def write(
        self, b: Builder, callee: str, call: Call, operands: Sequence[Value],
        results: Sequence[tuple[Shape, str]], flags: Sequence[str] = (),
    ) -> list[Value]:  # fmt: skip
        name = f"%{len(b.lines)}"
        values = [Value(f"{name}#{number}", *result) for number, result in enumerate(results)]
        b.write(
            f"{name}:{len(values)} = kerf.foreign {quoted(callee)} id {len(self.calls)} "
            f"({names(operands)}) {{{', '.join(flags)}}} : ({types(operands)}) -> ({types(values)})"
        )
        self.calls.append(call)
        return values

    def describe(
        self, b: Builder, node: Node, given: Any, sizes: Mapping[Any, Any]
    ) -> tuple[Call, list[Value]]:
        """`given` are its translated args and kwargs. `sizes` replaces symbols in those."""
        operands: list[Value] = []

        def place(leaf: Any) -> Any:
            if not isinstance(leaf, Value | sympy.Basic):
                return leaf
            operands.append(leaf if isinstance(leaf, Value) else b.tensor(leaf.xreplace(sizes)))
            kinds = {"i64": int, "i1": bool, "f32": float}
            return Operand(
                len(operands) - 1, None if isinstance(leaf, Value) else kinds[operands[-1].dtype]
            )

        target: Any = node.target
        args, kwargs = pytree.tree_map(place, given)
        if target is marking.own_function:
            function, arguments = marking.OWN_FUNCTIONS[args[1]], {"tensors": args[0]}
        elif isinstance(target, torch._ops.OpOverload):
            if op_name(node).startswith("as_strided"):
                raise UnsupportedError("whose strides are those of the trace")
            # A rank's tensors have other strides than the trace's.
            target = (
                torch.ops.aten.reshape.default
                if op_name(node) in ("view", "_unsafe_view") and target._overloadname == "default"
                else target
            )
            function = _MARKERS.get(target) or partial(_with_names, target)
            arguments = dict(
                zip(
                    (own.name for own in target._schema.arguments),
                    named_arguments(node, (args, kwargs)).values(),
                    strict=True,
                )
            )
        else:
            function, arguments = (
                partial(_with_results, target),
                {"operands": args, "settings": kwargs},
            )
        may_draw = torch.Tag.nondeterministic_seeded in getattr(
            target, "tags", [torch.Tag.nondeterministic_seeded]
        )
        is_random = (
            may_draw
            or target is marking.dropout
            or (getattr(target, "namespace", "") != "aten" and target is not marking.stop_gradient)
        )
        return Call(
            function,
            arguments,
            is_random=is_random,
            has_own_backward=target is marking.own_function,
        ), operands

    def elementwise(
        self, b: Builder, callee: str, call: Call, operands: Sequence[Value], dtype: str
    ) -> Value:
        """`b` may be the builder of a language model."""
        plain: Builder = getattr(b, "plain", b)
        flags = ["elementwise"] + ["stops_gradient"] * (callee == "detach")

        def write(*own: Value) -> Value:
            shape = common_shape(*(x.shape for x in own))
            return self.write(plain, callee, call, own, [(shape, dtype)], flags)[0]

        if plain is b:
            return write(*operands)
        shape, tokens = common_shape(*(x.shape for x in operands)), b
        call.follows_batch = not all(isinstance(size, int) for size in shape)
        return tokens.on_rows(operands, [shape], [], write)[0]  # type: ignore[attr-defined, no-any-return]

    def table(self, base: Mapping[str, Translator]) -> dict[str, Translator]:
        """With translators that keep the derivatives too."""

        def look_up(b: Builder, c: OpCall) -> Any:
            if c.scale_grad_by_freq:
                raise UnsupportedError("with scale_grad_by_freq")
            rows = base["embedding"](b, c)
            if c.padding_idx < 0:
                return rows
            call = Call(
                _without_padding, {"rows": Operand(0), "ids": Operand(1), "padding": c.padding_idx}
            )
            return self.elementwise(
                b, "padding_idx", call, [rows, unsqueeze(b, c.indices, -1)], rows.dtype
            )

        def length(b: Builder, c: OpCall) -> Any:
            # The root of 0 has no derivative, and PyTorch takes 0 for it.
            total = base["sum"](
                b,
                OpCall(
                    "sum",
                    {"self": b.map("pow", "f32", b.map("abs", "f32", c.x), c.ord), "dim": c.dim},
                    [(c.result_shape, "f32")],
                ),
            )
            is_zero = b.map("eq", "i1", total, 0)
            root = b.map("pow", "f32", b.map("select", "f32", is_zero, 1, total), 1 / c.ord)
            return b.map("select", c.result_dtype, is_zero, 0, root)

        def norm(b: Builder, c: OpCall) -> Any:
            return length(b, c) if 1 <= c.ord < torch.inf else _refuse(f"of order {c.ord}")

        own = {"embedding": look_up, "linalg_vector_norm": norm}
        if "scaled_dot_product_attention" in base:
            own["scaled_dot_product_attention"] = layers.attend
        return {**base, **own}


def _refuse(reason: str) -> Any:
    raise UnsupportedError(reason)


def _without_padding(rows: Tensor, ids: Tensor, padding: int) -> Tensor:
    return rows.detach().where(ids == padding, rows)


def callee_of(node: Node) -> str:
    if node.target is marking.stop_gradient:
        return "detach"
    return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")
