"""What each release stored still opens, and gives the right values. test/released has samples."""

import json
import shutil
from pathlib import Path

import pytest
import reference
import torch
from cases import Case
from conftest import BIN, call, plan_of, refusal
from safetensors.torch import load_file

import kerf

RELEASES = sorted(Path(__file__).parents[1].glob("released/*.*/"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def old(request):
    return request.param


def check_logits(model, *command):
    reference.check_run(reference.load(model), Case(2), [BIN / "kerf-run", *command])


def check_module(old, tmp_path, *command):
    files = ["--inputs", old / "module/inputs.safetensors", "--outputs", tmp_path / "out"]
    call("kerf-run", *command, *files)
    want = load_file(old / "module/outputs.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "out"), want)


def test_there_are_samples():
    assert "0.1.0" in [folder.name for folder in RELEASES]


@pytest.mark.parametrize("name", ["tp", "cuda", "pp", "cp", "dp", "experts"])
def test_a_bundle(name, old):
    model = old / ("experts" if name == "experts" else "dense")
    check_logits(model, old / f"{name}.bundle", "--weights", model)


def test_packed_weights(old, tmp_path):
    check_logits(old / "experts", old / "packed.bundle")
    with kerf.load(old / "packed.bundle") as engine:
        assert engine.plan["mesh"] == {"tp": 2}
    call("kerf-merge", old / "packed.bundle", "-o", tmp_path / "merged")
    got, want = (load_file(f / "model.safetensors") for f in (tmp_path / "merged", old / "experts"))
    assert got.keys() == want.keys()
    assert all(torch.equal(got[n].view(torch.uint8), want[n].view(torch.uint8)) for n in want)


@pytest.mark.parametrize("name", ["model.mlir", "model.mlirbc", "sharded.mlir", "sharded.mlirbc"])
def test_ir(name, old, bundle):
    check_logits(old / "dense", bundle(old / name, "--mesh", "tp=2"), "--weights", old / "dense")


def test_a_saved_module_and_its_bundles(old, bundle, tmp_path):
    compiled = bundle(old / "module/model.mlir", "--mesh", "tp=3")
    check_module(old, tmp_path, compiled, "--weights", old / "module")
    files = ["--inputs", old / "module/inputs.safetensors", "--outputs", tmp_path / "out"]
    for name, weights in ("graph", ["--weights", old / "module"]), ("packed-graph", []):
        stored = old / f"{name}.bundle"
        assert f"'kerf-compile {stored} -o NEW'" in refusal("kerf-run", stored, *weights, *files)
        call("kerf-compile", stored, "-o", tmp_path / name)
        assert "needs no upgrade" in refusal("kerf-compile", tmp_path / name)
        check_module(old, tmp_path, tmp_path / name, *weights)


def test_a_graph_of_every_node_is_upgraded(old, tmp_path):
    files = ["--inputs", old / "nodes/inputs.safetensors", "--outputs", tmp_path / "out"]
    for name in "cpu", "cuda":
        call("kerf-compile", old / f"nodes/{name}.bundle", "-o", tmp_path / name)
        call("kerf-run", tmp_path / name, "--weights", old / "nodes", *files)
        want = load_file(old / "nodes/outputs.safetensors")
        torch.testing.assert_close(load_file(tmp_path / "out"), want)


def test_the_bytecode_of_each_op_of_a_graph(old):
    text, bytecode = (call("kerf-opt", old / f"nodes/model.{end}") for end in ("mlir", "mlirbc"))
    assert "kerf.sdpa" in text.stdout and bytecode.stdout == text.stdout


def test_a_packed_graph_is_upgraded_in_place(old, tmp_path):
    shutil.copytree(old / "packed-graph.bundle", tmp_path / "own")
    assert "no other option" in refusal("kerf-compile", tmp_path / "own", "--mesh", "tp=3")
    call("kerf-compile", tmp_path / "own", "-o", tmp_path / "own")
    check_module(old, tmp_path, tmp_path / "own")
    call("kerf-merge", tmp_path / "own", "-o", tmp_path / "merged")
    got, want = (load_file(f / "model.safetensors") for f in (tmp_path / "merged", old / "module"))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_trace(old, bundle, tmp_path):
    flags = ["--generate", 2, "--trace-ops", "model.layers.1.mlp", "--trace-values"]
    compiled = bundle(old / "dense", "--mesh", "tp=3")
    call("kerf-run", compiled, "--tokens", "3,4,5", *flags, "--trace", tmp_path / "new")
    assert "agree" in call("kerf-diff", old / "trace", tmp_path / "new").stdout


def test_a_profile(old, tmp_path):
    flags = ["--devices", 2, "--hardware", old / "profile.json"]
    call("kerf-compile", old / "dense", *flags, "--choice-json", tmp_path / "choice.json")
    got, want = (json.loads((folder / "choice.json").read_text()) for folder in (tmp_path, old))
    assert got.keys() >= want.keys() and got["hardware"] == want["hardware"]
    assert got["plans"][0].keys() >= want["plans"][0].keys()


def test_results_keep_their_keys(old, bundle, tmp_path):
    want = json.loads((old / "tp.bundle/plan.json").read_text())
    got = plan_of(old / "dense/config.json", tmp_path, "--mesh", "tp=2")
    assert got.keys() >= want.keys() and got["weights"] == want["weights"]
    flags = ["--prompt", 4, "--generate", 2, "--json"]
    bench = json.loads(call("kerf-bench", bundle(old / "dense"), *flags).stdout)
    assert bench.keys() >= json.loads((old / "bench.json").read_text()).keys()
