"""Writes a JAX function as StableHLO, and runs that as a bundle or in linalg."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from conftest import BIN, call, mpirun
from jax.interpreters import mlir
from safetensors.numpy import load_file, save_file

HERE = Path(__file__).parent


def write(folder, function, arguments, is_generic=False, first_shape=None):
    stated = list(arguments)
    if first_shape:
        sizes = jax.export.symbolic_shape(first_shape, like=stated[0].shape)
        stated[0] = jax.ShapeDtypeStruct(sizes, stated[0].dtype)
    exported = jax.export.export(jax.jit(function, keep_unused=True))(*stated)
    (folder / "model.mlir").write_text(text := exported.mlir_module())
    if is_generic:
        with mlir.make_ir_context():
            text = mlir.ir.Module.parse(text).operation.get_asm(print_generic_op_form=True)
        (folder / "model.mlir").write_text(text)
    save_file({f"input.{n}": x for n, x in enumerate(arguments)}, folder / "in")
    return folder / "model.mlir"


def run(model, *flags):
    folder = model.parent
    assert call("kerf-compile", model, *flags, "-o", folder / "bundle").stderr.count("stays") == 0
    call("kerf-run", folder / "bundle", "--inputs", folder / "in", "--outputs", folder / "out")
    return load_file(folder / "out")["output.0"]


def run_lowered(model, ranks, *options):
    sharded, result = model.with_name("sharded.mlir"), model.with_name("result.npy")
    shard = " ".join([f"--kerf-auto-shard=tp={ranks}", *options])
    call("kerf-opt", model, "--kerf-raise", shard, "--kerf-verify-sharding", "-o", sharded)
    command = [sys.executable, HERE / "lowered.py", BIN, sharded, model.with_name("in"), result]
    subprocess.run([*map(str, [*mpirun(ranks) * (ranks > 1), *command])], check=True, timeout=200)
    return np.load(result)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max())


def assert_balanced(plan):
    """Of 28 query heads and 4 key/value heads on 8 ranks."""
    (ranks,) = (block["ranks"] for block in plan["blocks"] if block["kind"] == "attention")
    assert {rank["heads"][1] - rank["heads"][0] for rank in ranks} == {3, 4}
    assert {rank["kv_heads"][1] - rank["kv_heads"][0] for rank in ranks} == {1}
