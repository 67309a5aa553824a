"""Exports a module as a function from a batch's tensors to its loss."""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from kerf.errors import KerfError
from kerf.pytorch import aliases, state
from kerf.pytorch.export import decompose, masks_stay_masks, sizes_stay_free
from kerf.training.marking import Traceable, mark_graph, marking_functions
from kerf.training.rows import op_name
from kerf.training.skeleton import pretrained_parts

# What the export calls the module.
PREFIX = "inner."


@dataclass
class Batch:
    """A call's keyword arguments, taken apart. `others` has None in the place of each tensor."""

    names: list[str]
    tensors: list[Tensor]
    others: list[Any]
    places: list[int]
    structure: Any

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "Batch":
        paths, structure = pytree.tree_flatten_with_path(dict(sorted(arguments.items())))
        leaves = [
            torch.from_numpy(x.copy()) if isinstance(x, numpy.ndarray) else x for _, x in paths
        ]
        places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        first_keys: list[Any] = [path[0] for path, _ in paths]
        names = [first_keys[at].key + pytree.keystr(paths[at][0][1:]) for at in places]
        others = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return Batch(names, [leaves[place].detach() for place in places], others, places, structure)

    def arguments(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        given = dict(zip(self.places, tensors, strict=True))
        leaves = [given.get(*pair) for pair in enumerate(self.others)]
        return pytree.tree_unflatten(leaves, self.structure)  # type: ignore[no-any-return]

    @property
    def rows(self) -> int:
        """The first size that most of its tensors have, or 0."""
        sizes = [len(x) for x in self.tensors if x.ndim]
        return max(sizes, key=lambda size: (sizes.count(size), size), default=0)

    @property
    def form(self) -> str:
        """All but its sizes and its tensors' values."""
        tensors = [f"{x.ndim} dimensions of {x.dtype}" for x in self.tensors]
        return repr(self.arguments(tensors))  # type: ignore[arg-type]


def _loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple):  # Such as the logits and the loss.
        scalars = [x for x in loss if torch.is_tensor(x) and not x.ndim]
        loss = scalars[0] if len(scalars) == 1 else loss
    if not torch.is_tensor(loss) or loss.ndim or not loss.is_floating_point():
        what = (
            f"a tensor of {loss.ndim} dimension(s)"
            if torch.is_tensor(loss)
            else type(loss).__name__
        )
        raise KerfError(
            f"the module must return a scalar loss, or an object with one as `loss`, and it gives "
            f"{what}; a model of transformers needs `labels` for that"
        )
    return loss


class _Loss(nn.Module):
    """`ties` are pairs of a tensor's number and a dimension, whose sizes are equal."""

    def __init__(
        self, inner: nn.Module, arguments: Callable[..., Any], ties: Any, longest: int | None
    ) -> None:
        super().__init__()
        self.inner, self.arguments, self.ties, self.longest = inner, arguments, ties, longest

    def forward(self, *tensors: Tensor) -> Tensor:
        for first, other, dim in self.ties:
            assert tensors[first].shape[dim] == tensors[other].shape[dim]
        if self.longest:
            assert tensors[0].shape[1] <= self.longest
        with Traceable():
            return _loss_of(self.inner(**self.arguments(tensors)))


def _ties(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int, int]]:
    firsts: dict[tuple[int, int], int] = {}
    for number, x in enumerate(tensors):
        for dim, size in enumerate(x.shape):
            if (first := firsts.setdefault((dim, size), number)) != number:
                yield first, number, dim


@contextmanager
def _refusing_other_randomness() -> Iterator[None]:
    def states() -> Any:
        return random.getstate(), numpy.random.get_state()[1:3].__repr__()

    before = states()
    yield
    if states() != before:
        raise KerfError(
            "the module draws from Python's or NumPy's random numbers, which a trace would fix for "
            "good; draw with torch instead"
        )


def _is_setting(module: nn.Module, path: str, value: Any) -> bool:
    """Whether an attribute that a call wrote is no state. The first call may fill in a flag or a
    name, or list the parameters. transformers' own classes also keep tables."""
    owner = dict(module.named_modules()).get(path.replace("._modules", "")[1:].rpartition(".")[0])
    is_table = torch.is_tensor(value) and type(owner).__module__.startswith("transformers.")
    return is_table or isinstance(value, bool | str | nn.Parameter)


def export(
    module: nn.Module,
    arguments: Callable[..., Any],
    tensors: Sequence[Tensor],
    dynamic: Any,
    longest: int | None = None,
) -> ExportedProgram:
    """`arguments` gives the module's from the tensors, and `dynamic` the dimensions that may vary.
    It may use the module up."""
    for part in pretrained_parts(module):
        part.config.use_cache = False
    traced = _Loss(module, arguments, [*_ties(tensors)], longest)
    shapes = tuple(
        {dim: Dim.AUTO for dim in range(x.ndim) if dynamic(dim) and x.shape[dim] > 1}
        for x in tensors
    )
    with (
        masks_stay_masks(),
        sizes_stay_free(),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        with _refusing_other_randomness(), marking_functions(), state.watching(traced) as changed:
            program = torch.export.export(
                traced, tuple(tensors), dynamic_shapes=[shapes] if tensors else None
            )
        if not all(_is_setting(traced, *change) for change in changed.items()):
            calls: Any = ((tuple(tensors), {}),) * 2
            state.require_stateless(
                traced, [*changed], lambda twice: decompose(torch.export.export(twice, calls))
            )
    if names := [
        name for name, x in program.constants.items() if torch.is_tensor(x) and x.requires_grad
    ]:
        raise KerfError(
            f"the module reads {names[0].removeprefix(PREFIX)}, which needs a gradient, and is "
            "none of its parameters"
        )
    mark_graph(program)
    return program


def without_changes(program: ExportedProgram) -> ExportedProgram:
    """With no op that works in place, and no region of autocast. That takes a second trace."""

    def needs_it(node: Node) -> bool:
        is_mutable = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        # These change their running statistics without declaring it.
        is_norm = op_name(node) in ("batch_norm", "instance_norm")
        return (is_mutable and op_name(node) != "detach_") or is_norm or node.op == "get_attr"

    if any(map(needs_it, program.graph.nodes)):
        aliases.expose_aliases(program.graph_module)
        with warnings.catch_warnings(action="ignore"):
            program = program.run_decompositions({})
        mark_graph(program)
    return program


def user_inputs(program: ExportedProgram) -> list[Node]:
    inputs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    return [node for node, spec in inputs if spec.kind == InputKind.USER_INPUT]


class Sizes:
    """The shapes of the inputs for which a trace holds."""

    def __init__(self, program: ExportedProgram) -> None:
        examples = [node.meta["val"] for node in user_inputs(program)]
        self.sizes = [
            sympy.sympify(n if isinstance(n, int) else n.node.expr)
            for x in examples
            for n in x.shape
        ]
        symbols = {symbol for size in self.sizes for symbol in size.free_symbols}
        self._conditions: list[Any] = []
        if known := next((x.fake_mode.shape_env for x in examples if symbols), None):
            asserted = [own for some in known.deferred_runtime_asserts.values() for own in some]
            conditions = (known.replace(own.expr) for own in (*known.guards, *asserted))
            self._conditions = [own for own in conditions if own.free_symbols <= symbols]
            self._conditions += [own >= known.var_to_range[own].lower for own in symbols]
            self._conditions += [
                own <= bound
                for own in symbols
                if (bound := known.var_to_range[own].upper).is_Integer
            ]

    def hold_for(self, shapes: Sequence[Sequence[int]]) -> bool:
        actual = [sympy.Integer(size) for shape in shapes for size in shape]
        given = {size: own for size, own in zip(self.sizes, actual, strict=True) if size.is_Symbol}
        conditions = [*map(sympy.Eq, self.sizes, actual), *self._conditions]
        return all(own.xreplace(given) in (True, sympy.true) for own in conditions)
