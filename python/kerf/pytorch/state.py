"""Finds state that a module keeps from one call to the next.

An export shows only the first call. A call may still write attributes, to keep a table or its last
result, if a second call computes the same function and leaves the same attributes.
"""

import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from inspect import isroutine
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from kerf.errors import KerfError

# torch.export has its own checks of parameters and buffers, and hooks are no state.
_TORCH_OWN = vars(torch.nn.Module()).keys() - {"_modules"}
_LIBRARIES = {*sys.stdlib_module_names, "torch"}
_PRINTABLE = bool | int | float | complex | str | bytes | torch.dtype | torch.device | None

Attributes = dict[str, Any]


def _container_of(value: Any) -> Any:
    """Where a change to `value` would show, or None for a value that is not looked into."""
    if isinstance(value, dict | list | set | deque | tuple):
        return value
    is_library = type(value).__module__.partition(".")[0] in _LIBRARIES
    is_open = isinstance(value, torch.nn.Module | SimpleNamespace) or not is_library
    is_data = is_open and not isinstance(value, torch.Tensor | type)
    if is_data and not hasattr(value, "__dict__"):
        return {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return value.__dict__ if is_data else None


def _walk(module: torch.nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """Each reachable value with its path, and its container the first time that it is met."""
    pending: list[tuple[str, Any]] = [("", module)]
    seen: set[int] = set()
    while pending:
        path, value = pending.pop()
        container = None if id(value) in seen else _container_of(value)
        yield path, value, container
        if container is None:
            continue
        seen.add(id(value))
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if not isinstance(value, torch.nn.Module) or key not in _TORCH_OWN:
                pending.append((f"{path}.{key}", item))


def _attributes(module: torch.nn.Module) -> Attributes:
    """Tensors as they are, and for everything else something that `==` compares."""

    def summary(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value
        if hasattr(value, "__array_interface__") or isinstance(value, array):
            return value.tobytes()
        if isinstance(value, _PRINTABLE | count):
            return repr(value)
        return getattr(value, "__code__", value.__qualname__) if isroutine(value) else type(value)

    return {path: summary(value) for path, value, _ in _walk(module)}


def _differences(old: Attributes, new: Attributes) -> list[str]:
    def differs(first: Any, second: Any) -> bool:
        has_tensor = torch.is_tensor(first) or torch.is_tensor(second)
        return first is not second if has_tensor else bool(first != second)

    return sorted(p for p in old.keys() | new.keys() if differs(old.get(p), new.get(p)))


@contextmanager
def restoring(module: torch.nn.Module) -> Iterator[None]:
    """A trace would leave fake tensors in the module's lists and helper objects."""

    def content_of(container: Any) -> list[Any]:
        return list(container.items() if isinstance(container, dict) else container)

    def ids_in(container: Any, content: list[Any]) -> list[Any]:
        is_dict = isinstance(container, dict)
        return [(item[0], id(item[1])) if is_dict else id(item) for item in content]

    saved = [(own, content_of(own)) for _, _, own in _walk(module) if hasattr(own, "clear")]
    # An export really changes a tensor that is neither a parameter nor a buffer.
    registered = {*map(id, module.parameters()), *map(id, module.buffers())}
    tensors = [
        (own, own._version, own.detach().clone())
        for _, own, _ in _walk(module)
        if torch.is_tensor(own) and id(own) not in registered and not own.is_inference()
    ]
    try:
        yield
    finally:
        for tensor, version, values in tensors:
            if tensor._version != version:
                tensor.detach().copy_(values)
        for container, content in saved:
            if ids_in(container, content) != ids_in(container, content_of(container)):
                container.clear()
                is_unordered = isinstance(container, dict | set)
                (container.update if is_unordered else container.extend)(content)


class _RefusingSwaps(TorchFunctionMode):
    """An export would not record `tensor.data = other`."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise KerfError("it assigns to a tensor's .data")
        return func(*args, **(kwargs or {}))


@contextmanager
def watching(module: torch.nn.Module) -> Iterator[Attributes]:
    """Gives the attributes that a call changes with their new values, and undoes the changes."""
    changed: Attributes = {}
    before: Attributes = {}

    call = ExitStack()

    def start(*_: Any) -> None:
        before.update(_attributes(module))
        call.enter_context(_RefusingSwaps())

    def finish(*_: Any) -> None:
        call.close()
        now = {path: value for path, value, _ in _walk(module)}
        changed.update((at, now.get(at)) for at in _differences(before, _attributes(module)))

    # In an export, no hook runs after a failure, and a mode would be left on PyTorch's stack.
    with (
        call,
        restoring(module),
        module.register_forward_pre_hook(start),
        module.register_forward_hook(finish),
    ):
        yield changed


class _Twice(torch.nn.Module):
    """Returns for each of two calls its results, and the tensors that it left in `changed`."""

    def __init__(
        self, inner: torch.nn.Module, changed: list[str], report: Callable[[Attributes], None]
    ) -> None:
        super().__init__()
        self.inner, self.changed, self.report = inner, changed, report

    def forward(self, *calls: Any) -> list[Any]:
        results = []
        for args, kwargs in calls:
            results += pytree.tree_leaves(self.inner(*args, **kwargs))
            self.report(state := _attributes(self.inner))
            results += [state[at] for at in self.changed if torch.is_tensor(state.get(at))]
        return results


def _fingerprints(graph: GraphModule, inputs: Mapping[Node, Any], names: dict[Any, int]) -> Any:
    """For each output a number, which is the same for the same ops of the same inputs."""
    known = dict(inputs)
    for node in graph.graph.nodes:
        if node.op == "get_attr":
            inner = getattr(graph, node.target)
            places = enumerate(inner.graph.find_nodes(op="placeholder"))
            known[node] = _fingerprints(inner, {each: at for at, each in places}, names)
        elif node.op == "call_function":
            text = repr((node.target, map_arg((node.args, node.kwargs), known.get)))
            known[node] = f"%{names.setdefault(text, len(names))}"
    return map_arg(graph.graph.output_node().args[0], known.get)


def _input_specs(program: ExportedProgram) -> dict[Node, Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


def _describe_inputs(program: ExportedProgram) -> dict[Node, Any]:
    def describe(spec: Any) -> Any:
        constant = program.constants.get(spec.target)
        is_small = isinstance(constant, torch.Tensor) and constant.numel() <= 4096
        # Each call makes the constants in its code anew.
        return repr(constant.tolist()) if is_small and not constant.is_meta else spec.target

    return {node: describe(spec) or node.name for node, spec in _input_specs(program).items()}


def _calls_agree(program: ExportedProgram) -> bool:
    specs = _input_specs(program)
    given = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    half, names = len(given) // 2, dict[Any, int]()
    fixed = _describe_inputs(program)

    def outputs(own: list[Node]) -> Any:
        inputs = {node: f"input {at}" for at, node in enumerate(own)}
        return _fingerprints(program.graph_module, fixed | inputs, names)

    first, second = outputs(given[:half]), outputs(given[half:])
    return bool(first[: len(first) // 2] == second[len(second) // 2 :])


def require_repeatable(
    module: torch.nn.Module, first: ExportedProgram, trace: Callable[[], ExportedProgram]
) -> None:
    """Finds the state that `watching` does not put back, as in a global or an iterator."""
    cause, names = None, dict[Any, int]()
    try:
        with restoring(module):
            both = [first, trace()]
        old, new = (_fingerprints(p.graph_module, _describe_inputs(p), names) for p in both)
        if old == new:
            return
    except Exception as error:  # The module's own code may raise anything in its second call.
        cause = error
    raise KerfError(
        "the module keeps state between calls, since a second one computes something else, and a "
        "sharded module has none; pass the state in as an argument, and return the new one"
    ) from cause


def require_stateless(
    module: torch.nn.Module,
    changed: list[str],
    trace: Callable[[torch.nn.Module], ExportedProgram],
) -> None:
    """`trace` exports a module whose two arguments are each the examples' args and kwargs."""
    states: list[Attributes] = []
    cause = None
    try:
        with restoring(module):
            program = trace(_Twice(module, changed, states.append))
        # The tensors in `changed` are among the results, whose ops are compared.
        first, second = (
            {at: "tensor" if at in changed and torch.is_tensor(v) else v for at, v in state.items()}
            for state in states
        )
        if not _differences(first, second) and _calls_agree(program):
            return
    except Exception as error:  # The module's own code may raise anything in its second call.
        cause = error
    names = ", ".join(path.replace("._modules", "")[1:] for path in changed[:5])
    raise KerfError(
        f"the module keeps state between calls, in {names}, and a sharded module has none; pass "
        "the state in as an argument, and return the new one"
    ) from cause
