"""A module whose calls run on Kerf's ranks."""

import ctypes
import hashlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.utils import _pytree as pytree

from kerf import capi, native
from kerf.errors import KerfError
from kerf.files import read_object, replacing, scratch_folder
from kerf.options import CompileOptions
from kerf.pytorch.export import export
from kerf.pytorch.small_sizes import find_unlike_sizes
from kerf.pytorch.stored import StoredWeights, save_tensors
from kerf.pytorch.translation import Translation
from kerf.pytorch.walk import DTYPES, DTYPES_BY_NAME
from kerf.tools import compile_bundle, run_tool


def as_tensor(value: Any) -> Any:
    """A copy of a NumPy array, and anything else as it is."""
    is_array = hasattr(value, "__array_interface__") and type(value).__name__ == "ndarray"
    return torch.from_numpy(value.copy()) if is_array else value


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KerfError(f"cannot write {folder}: {error.strerror or error}") from error


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().contiguous()


def _digest_of(tensors: Mapping[str, torch.Tensor]) -> bytes:
    digest = hashlib.sha1()
    for tensor in map(_dense, tensors.values()):
        digest.update((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return digest.digest()


def _describe(tensors: Sequence[torch.Tensor]) -> "ctypes.Array[capi.Tensor]":
    """For dense tensors, which must outlive the result."""
    described = [
        capi.Tensor(
            dtype=list(DTYPES).index(tensor.dtype),
            dims=tensor.ndim,
            shape=(ctypes.c_int64 * tensor.ndim)(*tensor.shape),
            data=tensor.data_ptr() or None,
        )
        for tensor in tensors
    ]
    return (capi.Tensor * len(described))(*described)


class _WithoutGradient(torch.autograd.Function):
    """Keeps results in the autograd graph, so that a backward pass fails and cannot skip them."""

    @staticmethod
    def forward(_: Any, run: Callable[[], list[torch.Tensor]], *sources: torch.Tensor) -> Any:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise KerfError("a sharded module gives no gradients; call it under torch.no_grad()")


class ShardedModule(torch.nn.Module):
    """Make one with `kerf.shard`. Its ranks have a copy of the weights, so it has no parameters. It
    gives no gradients."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any,
        options: CompileOptions,
        engine_options: capi.EngineOptions,
        weights: Path | None,
    ) -> None:
        super().__init__()
        self.training = False
        args, kwargs = pytree.tree_map(as_tensor, (args, dict(kwargs)))
        self._program = export(module, args, kwargs, dynamic_shapes)
        self._stored = StoredWeights(module, weights) if weights else None
        translation = Translation(
            self._program,
            find_unlike_sizes(module, self._program, args, kwargs),
            self._stored.find if self._stored else lambda name, _: [name],
        )
        narrows = DTYPES_BY_NAME.get((options.dtype or "").lower(), torch.float32) != torch.float32
        if narrows and translation.has_doubles:
            raise KerfError(
                f"the module computes in f64, which dtype={options.dtype} would round; "
                "convert its weights in PyTorch, and leave dtype out"
            )
        if self._stored:
            self._stored.check_unused()
        self._weights = translation.weights
        self._api, self._handle = native.library(), ctypes.c_void_p()
        self._destroy: weakref.finalize[Any, Any] | None = None
        self.target, self.rank = options.target, 0
        self.ir = run_tool("kerf-opt", ["--kerf-raise", "--mlir-print-debuginfo"], translation.text)
        with scratch_folder() as folder, _writing(folder):
            (folder / "model.mlir").write_text(self.ir, "utf-8")
            bundle = folder / "bundle"
            self.plan_table = compile_bundle(
                folder / "model.mlir", options.flags, bundle, remarks=False
            )
            self.plan: dict[str, Any] = read_object(bundle / "plan.json")
            if not self._has_values():
                return
            if self._stored:
                engine_options.weights = os.fsencode(self._stored.folder)
            else:
                self._digest = _digest_of(self._weights)
            given = self._stored.unsaved if self._stored else self._weights
            tensors = [*map(_dense, given.values())]
            engine_options.tensors, engine_options.tensor_count = _describe(tensors), len(tensors)
            engine_options.tensor_names = (ctypes.c_char_p * len(given))(*map(str.encode, given))
            self._start(bundle, engine_options, options)

    def _has_values(self) -> bool:
        return bool(self._stored) or not any(tensor.is_meta for tensor in self._weights.values())

    def _start(
        self, bundle: Path, engine_options: capi.EngineOptions, options: CompileOptions
    ) -> None:
        info = capi.GraphInfo()
        self._api.kerf_graph_create(os.fsencode(bundle), engine_options, self._handle)
        self._destroy = weakref.finalize(self, self._api.kerf_graph_destroy, self._handle)
        self._api.kerf_graph_get_info(self._handle, info)
        self.rank = info.rank
        if info.rank == 0:
            options.announce(info.ranks, info.device.decode())

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes model.mlir and, if it has weights to run with, those as model.safetensors."""
        path = Path(folder)
        files = [path / "model.mlir", path / "model.safetensors"]
        if files[1].exists() and not (files[0].exists() and self._has_values()):
            raise KerfError(f"{path} holds other weights; name a new folder")
        tensors = self._weights
        if self._stored:
            tensors = {name: self._stored.read(name) for name in tensors}
        elif self._has_values() and _digest_of(tensors) != self._digest:
            raise KerfError(
                "the module's weights have changed since kerf.shard copied them; "
                "shard it again to save it"
            )
        with _writing(path):
            path.mkdir(parents=True, exist_ok=True)
            with replacing(*files[: 1 + self._has_values()]) as staged:
                staged[0].write_text(self.ir, "utf-8")
                if self._has_values():
                    save_tensors(tensors, staged[1])

    def extra_repr(self) -> str:
        return f"mesh={self.plan['mesh']}, target={self.target!r}"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module returns, on the device of the first input. It takes NumPy arrays too."""
        args, kwargs = pytree.tree_map(as_tensor, (args, kwargs))
        handle, inputs = self._open_handle(), self._flatten(args, kwargs)
        device = inputs[0].device if inputs else "cpu"
        sources = [*inputs, *islice((w for w in self._weights.values() if w.requires_grad), 1)]
        results = _WithoutGradient.apply(partial(self._run, handle, inputs), *sources)  # type: ignore[no-untyped-call]
        for result in filter(lambda result: result.requires_grad, results):
            # It requires a gradient only so that a backward pass fails, and NumPy makes none.
            result.numpy = result.detach().numpy
        outputs = iter(results)
        leaves: list[Any] = []
        for spec in self._program.graph_signature.output_specs:
            if isinstance(spec.arg, TensorArgument):
                leaves.append(next(outputs).to(device))
            else:
                leaves.append(
                    spec.arg.value
                    if isinstance(spec.arg, ConstantArgument)
                    else next(outputs).item()
                )
        return pytree.tree_unflatten(leaves, self._program.call_spec.out_spec)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        expected = self._program.call_spec.in_spec
        example_args, example_kwargs = pytree.tree_unflatten([0] * expected.num_leaves, expected)
        ordered = {key: kwargs[key] for key in example_kwargs if key in kwargs} | kwargs
        leaves, structure = pytree.tree_flatten((args, ordered))
        if structure != expected:
            raise TypeError(
                f"the arguments must be like the examples: {len(example_args)} by position, and "
                f"{list(example_kwargs) or 'none'} by name"
            )
        specs = self._program.graph_signature.input_specs
        tensors = []
        for leaf, arg in zip(
            leaves, (s.arg for s in specs if s.kind == InputKind.USER_INPUT), strict=True
        ):
            if not isinstance(arg, ConstantArgument):
                if not isinstance(leaf, torch.Tensor) or leaf.dtype not in DTYPES or leaf.is_meta:
                    raise TypeError(
                        f"'{arg.name}' must be a tensor with values, of the example's type"
                        + (f", not of {leaf.dtype}" if isinstance(leaf, torch.Tensor) else "")
                    )
                tensors.append(leaf)
            elif isinstance(leaf, torch.Tensor) or leaf != arg.value:
                raise KerfError(f"'{arg.name}' was {arg.value!r} in the example, and cannot change")
        return tensors

    def _run(self, handle: ctypes.c_void_p, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [*map(_dense, inputs)]
        results, info, outputs = ctypes.c_void_p(), capi.GraphInfo(), []
        self._api.kerf_graph_get_info(handle, info)
        self._api.kerf_graph_run(handle, _describe(inputs), len(inputs), results)
        try:
            for index in range(info.output_count):
                own = capi.Tensor()
                self._api.kerf_outputs_get(results, index, own)
                outputs.append(
                    torch.empty(own.shape[: own.dims], dtype=list(DTYPES)[own.dtype], device="cpu")
                )
                ctypes.memmove(outputs[-1].data_ptr(), own.data, outputs[-1].nbytes)
        finally:
            self._api.kerf_outputs_release(results)
        return outputs

    def serve(self) -> None:
        """For MPI processes other than rank 0: works for that one until it closes its module."""
        self._api.kerf_graph_serve(self._open_handle())

    def _open_handle(self) -> ctypes.c_void_p:
        if self._destroy is None:
            raise KerfError("the module is on the meta device; to run it, give kerf.shard weights=")
        if not self._destroy.alive:
            raise KerfError("the sharded module is closed")
        return self._handle

    def close(self) -> None:
        if self._destroy:
            self._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
