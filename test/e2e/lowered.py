"""Runs one rank of sharded IR through --kerf-to-linalg and stock MLIR, alone or under mpirun.

usage: lowered.py BIN SHARDED.mlir TENSORS.safetensors RESULT.npy
The tensors are the arguments, as input.0, input.1, ..., and the weights.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

TO_LLVM = [
    "--one-shot-bufferize=bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map",
    "--buffer-deallocation-pipeline", "--convert-bufferization-to-memref",
    "--convert-linalg-to-loops", "--convert-scf-to-cf", "--expand-strided-metadata",
    "--lower-affine", "--llvm-request-c-wrappers", "--convert-math-to-funcs", "--convert-scf-to-cf",
    "--convert-math-to-llvm", "--convert-math-to-libm", "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]  # fmt: skip


def indices(bounds):
    ends = [*map(int, re.findall(r"-?\d+", bounds.removeprefix("i64")))]
    runs = [np.arange(*pair) for pair in zip(ends[::2], ends[1::2], strict=True)]
    return np.concatenate([np.arange(0), *runs])


def argument(number, text, tensors):
    """`text` is its type and attributes."""
    if names := re.search(r"weight.names = \[(.*?)\]", text):
        names = re.findall(r'"(.*?)"', names[1])
        if "weight.stacked" in text:
            stored = (names[0].format(index) for index in range(len(tensors)))
            x = np.stack([tensors[name] for name in stored if name in tensors])
        else:
            x = next(tensors[name] for name in names if name in tensors)
        ranges = re.search(r"weight.ranges = \[(.*?)\]", text)
        for dim, bounds in enumerate(re.findall(r"array<(.*?)>", ranges[1]) if ranges else ()):
            x = x.take(indices(bounds), dim)
        return x.astype(np.float32)
    x = tensors[f"input.{number}"]
    if dim := re.search(r"slice.dim = (\d+)", text):
        x = x.take(indices(re.search(r"slice.ranges = array<(.*?)>", text)[1]), int(dim[1]))
    return x


def describe(x):
    numbers = [x.ctypes.data] * 2 + [0, *x.shape, *(step // x.itemsize for step in x.strides)]
    return (ctypes.c_int64 * len(numbers))(*numbers)


def main(tools, sharded, tensors, result):
    rank, lib = os.environ.get("OMPI_COMM_WORLD_RANK", "0"), Path(tools).parent / "lib"
    text = subprocess.check_output(
        [f"{tools}/kerf-opt", sharded, f"--kerf-extract-rank=rank={rank}", "--kerf-to-linalg"],
        text=True,
    )
    assert not re.search(r"kerf[.<]", re.sub(r'".*?"', "", text))
    name, given, gives = re.search(
        rf"@(\w+_rank{rank})\((.*)\) -> \(?tensor<(.*?)f32>", text
    ).groups()
    library = f"{result}.{rank}.so"
    for step in (
        ["mlir-opt-22", *TO_LLVM],
        ["mlir-translate-22", "--mlir-to-llvmir"],
        ["clang-22", "-w", "-shared", "-fPIC", "-x", "ir", "-", "-o", library, f"-L{lib}",
         "-L/usr/lib/llvm-22/lib", f"-Wl,-rpath,{lib}:/usr/lib/llvm-22/lib",
         "-lkerf_collectives_mpi", "-lmlir_c_runner_utils", "-lm"],
    ):  # fmt: skip
        text = subprocess.check_output(step, input=text, text=True)
    stored = load_file(tensors)
    arrays = [
        argument(number, own, stored).copy()
        for number, own in enumerate(re.split(r"%arg\d+: ", given)[1:])
    ]
    dims = gives.count("x")
    out = (ctypes.c_int64 * (3 + 2 * dims))()
    ctypes.CDLL(library)[f"_mlir_ciface_{name}"](out, *map(describe, arrays))
    if rank == "0":
        values = ctypes.cast(out[1], ctypes.POINTER(ctypes.c_float))
        np.save(result, np.ctypeslib.as_array(values, out[3 : 3 + dims]))


if __name__ == "__main__":
    main(*sys.argv[1:])
