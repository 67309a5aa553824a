"""A JAX model, sharded by kerf-opt and compiled by stock MLIR. Each rank builds its own part.

mpirun -n 3 python from_jax.py KERF_PREFIX, where that folder has Kerf's bin/ and lib/.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

PREFIX = Path(sys.argv[1]).resolve()
RANK, RANKS = os.environ["OMPI_COMM_WORLD_RANK"], os.environ["OMPI_COMM_WORLD_SIZE"]
random = np.random.default_rng(0)
x = random.standard_normal((5, 32), np.float32)
wq, wk, wv, wo, up, down = (
    random.standard_normal(shape, np.float32) / 6
    for shape in [(32, 32), (32, 16), (32, 16), (32, 32), (32, 50), (50, 32)]
)


def layer(x):
    """4 heads in 2 groups, and 50 features: neither divides by 3."""
    q, k, v = ((x @ w).reshape(5, -1, 8) for w in (wq, wk, wv))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(5, -1) @ wo
    return x + jax.nn.gelu(x @ up) @ down


class Matrix(ctypes.Structure):
    """MLIR's descriptor of a memref of two dimensions."""

    _fields_ = [("pointers", ctypes.c_void_p * 2), ("offset", ctypes.c_int64),
                ("sizes", ctypes.c_int64 * 2), ("strides", ctypes.c_int64 * 2)]  # fmt: skip


llvm = Path(str(shutil.which("mlir-opt-22"))).resolve().parents[1] / "lib"
with tempfile.TemporaryDirectory() as folder:
    steps = [
        [PREFIX / "bin/kerf-opt", "--kerf-raise", f"--kerf-auto-shard=tp={RANKS}",
         "--kerf-verify-sharding", f"--kerf-extract-rank=rank={RANK}", "--kerf-to-linalg"],
        ["mlir-opt-22",
         "--one-shot-bufferize=bufferize-function-boundaries "
         "function-boundary-type-conversion=identity-layout-map",
         "--buffer-deallocation-pipeline", "--convert-linalg-to-loops", "--convert-scf-to-cf",
         "--expand-strided-metadata", "--lower-affine", "--llvm-request-c-wrappers",
         "--convert-math-to-llvm", "--convert-math-to-libm", "--convert-to-llvm",
         "--reconcile-unrealized-casts"],
        ["mlir-translate-22", "--mlir-to-llvmir"],
        ["clang-22", "-O2", "-w", "-shared", "-fPIC", "-x", "ir", "-", "-o", f"{folder}/rank.so",
         f"-L{PREFIX}/lib", f"-L{llvm}", f"-Wl,-rpath,{PREFIX}/lib:{llvm}",
         "-lkerf_collectives_mpi", "-lmlir_c_runner_utils", "-lm"],
    ]  # fmt: skip
    text = jax.export.export(jax.jit(layer))(x).mlir_module()  # The weights are constants.
    for step in steps:
        text = subprocess.check_output(step, input=text, text=True)
    compiled = ctypes.CDLL(f"{folder}/rank.so")[f"_mlir_ciface_main_rank{RANK}"]

result, given = Matrix(), Matrix((x.ctypes.data,) * 2, 0, x.shape, (x.shape[1], 1))
compiled(ctypes.byref(result), ctypes.byref(given))
got = np.ctypeslib.as_array(
    ctypes.cast(result.pointers[1], ctypes.POINTER(ctypes.c_float)), x.shape
)
np.testing.assert_allclose(got, layer(x), atol=2e-5)
print(f"rank {RANK} matches JAX")
