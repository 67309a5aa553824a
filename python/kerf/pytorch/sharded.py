"""A module whose calls run on Kerf's ranks."""

import ctypes
import json
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.utils import _pytree as pytree

from kerf import native
from kerf.errors import KerfError
from kerf.options import CompileOptions
from kerf.pytorch.export import DTYPES, Translation, export
from kerf.tools import compile_bundle, run_tool

# In the order of kerf_dtype.
_STORED_TYPES = dict(zip(DTYPES, ("F32", "BF16", "F16", "I64", "I32", "BOOL"), strict=True))


def as_tensor(value: Any) -> Any:
    """A copy of a NumPy array, and anything else as it is."""
    is_array = hasattr(value, "__array_interface__") and type(value).__name__ == "ndarray"
    return torch.from_numpy(value.copy()) if is_array else value


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().contiguous()


def _write_safetensors(tensors: Mapping[str, torch.Tensor], file: Path) -> None:
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.numel() * tensor.element_size()]
        header[name] = {
            "dtype": _STORED_TYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for tensor in map(_on_host, tensors.values()):
            stream.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


class ShardedModule:
    """Make one with `kerf.shard`. It has its own copy of the weights, and gives no gradients."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any,
        options: CompileOptions,
        engine_options: native.EngineOptions,
    ) -> None:
        args, kwargs = pytree.tree_map(as_tensor, (args, dict(kwargs)))
        self._program = export(module, args, kwargs, dynamic_shapes)
        translation = Translation(self._program)
        self._weights = translation.weights
        self._api, self._handle = native.library(), ctypes.c_void_p()
        self._destroy: weakref.finalize[Any, Any] | None = None
        self.target, self.rank = options.target, 0
        self.ir = run_tool("kerf-opt", ["--kerf-raise", "--mlir-print-debuginfo"], translation.text)
        with tempfile.TemporaryDirectory(prefix="kerf-") as scratch:
            folder, bundle = Path(scratch), Path(scratch, "bundle")
            own_weights = not engine_options.weights and not self._is_meta()
            self._save(folder, with_weights=own_weights)
            self.plan_table = compile_bundle(
                folder / "model.mlir", options.flags, bundle, remarks=False
            )
            self.plan: dict[str, Any] = json.loads((bundle / "plan.json").read_text("utf-8"))
            if own_weights:
                engine_options.weights = os.fsencode(folder)
            if engine_options.weights:
                self._start(bundle, engine_options, options)

    def _is_meta(self) -> bool:
        return any(tensor.is_meta for tensor in self._weights.values())

    def _start(
        self, bundle: Path, engine_options: native.EngineOptions, options: CompileOptions
    ) -> None:
        info = native.GraphInfo()
        self._api.kerf_graph_create(os.fsencode(bundle), engine_options, self._handle)
        self._destroy = weakref.finalize(self, self._api.kerf_graph_destroy, self._handle)
        self._api.kerf_graph_get_info(self._handle, info)
        self.rank = info.rank
        if info.rank == 0:
            options.announce(info.ranks, info.device.decode())

    def _save(self, folder: Path, *, with_weights: bool) -> None:
        (folder / "model.mlir").write_text(self.ir, "utf-8")
        if with_weights:
            _write_safetensors(self._weights, folder / "model.safetensors")

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes model.mlir and, unless the module is on the meta device, model.safetensors."""
        path = Path(folder)
        if (path / "model.safetensors").exists() and not (path / "model.mlir").exists():
            raise KerfError(f"{path} holds other weights; name a new folder")
        path.mkdir(parents=True, exist_ok=True)
        self._save(path, with_weights=not self._is_meta())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What the module returns, on the device of the first input. It takes NumPy arrays too."""
        args, kwargs = pytree.tree_map(as_tensor, (args, kwargs))
        handle, inputs = self._open_handle(), self._flatten(args, kwargs)
        device = inputs[0].device if inputs else "cpu"
        outputs = iter(self._run(handle, [_on_host(tensor) for tensor in inputs]))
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
                    )
                tensors.append(leaf)
            elif isinstance(leaf, torch.Tensor) or leaf != arg.value:
                raise KerfError(f"'{arg.name}' was {arg.value!r} in the example, and cannot change")
        return tensors

    def _run(self, handle: ctypes.c_void_p, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        described = [
            native.Tensor(
                dtype=list(DTYPES).index(tensor.dtype),
                dims=tensor.ndim,
                shape=(ctypes.c_int64 * tensor.ndim)(*tensor.shape),
                data=tensor.data_ptr() or None,
            )
            for tensor in inputs
        ]
        results, info, outputs = ctypes.c_void_p(), native.GraphInfo(), []
        self._api.kerf_graph_get_info(handle, info)
        self._api.kerf_graph_run(
            handle, (native.Tensor * len(inputs))(*described), len(inputs), results
        )
        try:
            for index in range(info.output_count):
                own = native.Tensor()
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
