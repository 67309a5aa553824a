"""Bad input gets an error that names the cause, and no result."""

import json
import shutil

import pytest
import torch
from conftest import BIN, call, edit_json, edit_weights, mpirun, refusal

COMMANDS = [
    "kerf",
    *(f"kerf-{name}" for name in ("bench", "compile", "merge", "opt", "run", "translate")),
]
TABLE = "model.embed_tokens.weight"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("mistral"), tmp_path / "model")


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_explain_themselves(command):
    assert "Example" in call(command, "--help").stdout
    assert call(command, "--version").stdout == f"{command} 0.1.0\n"
    assert refusal(command, "--no-such-option", status=2)


@pytest.mark.parametrize(
    ("mesh", "words"),
    [("tp=0", "from 1 to 4096"), ("tp=two", "whole number"), ("2", "such as tp=2"),
     ("xp=2", "such as tp=2"), ("tp=2,tp=3", "twice"), ("tp=64,pp=65", "limit is 4096"),
     ("tp=99999999999999999999", "from 1 to 4096")],
)  # fmt: skip
def test_a_bad_mesh(mesh, words, folder):
    assert words in refusal("kerf-compile", folder, "--mesh", mesh, status=2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--tokens", "1", "--tokens", "2,61"], "request 1: token 61 at position 1 is outside the"),
     (["--tokens", "1,-1"], "outside the vocabulary"),
     (["--tokens", ",".join("1" * 1025)], "1025 tokens, which is past the context length of 1024"),
     (["--tokens", "1,2", "--max-context", "8", "--ignore-eos"], "at most 7 can be generated"),
     (["--tokens", "1", "--max-context", "2000"], "past the model's context length"),
     (["--tokens", "1", "--kv-memory", "1K"], "raise --kv-memory"),
     (["--tokens", "1", "--temperature", "-1"], "temperature must be"),
     (["--tokens", "1", "--weights", "/no/such"], "/no/such does not exist"),
     (["--tokens", "1", "--logits", "/no/such/file"], "cannot write /no/such/file"),
     (["--tokens", "1", "--gpus", "0,1"], "the bundle is for the CPU")],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_request(flags, words, folder, bundle):
    assert words in refusal("kerf-run", bundle(folder, "--mesh", "tp=2"), *flags)


@pytest.mark.parametrize("tokens", ["", "1,,2", "1.5", "a", "4294967297"])
def test_tokens_that_are_no_ids(tokens):
    assert "--tokens" in refusal("kerf-run", "bundle", "--tokens", tokens, status=2)


def test_missing_files(folder, bundle, tmp_path):
    assert "absent does not exist" in refusal("kerf-compile", tmp_path / "absent")
    assert "config.json" in refusal("kerf-compile", tmp_path)
    assert "is not a bundle" in refusal("kerf-run", folder, "--tokens", 1)
    assert "--random-weights" in refusal("kerf-run", bundle(folder / "config.json"), "--tokens", 1)
    compiled = bundle(folder)
    (folder / "model.safetensors").unlink()
    assert "model.safetensors" in refusal("kerf-run", compiled, "--tokens", 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda t: t.pop(TABLE), f"has no tensor {TABLE}"),
     (lambda t: t.update({TABLE: t[TABLE][:5].clone()}),
      "shape [5, 30], but the model needs [61, 30]"),
     (lambda t: t.update({TABLE: t[TABLE].to(torch.int8)}), "has type I8")],
)  # fmt: skip
def test_wrong_weights_are_refused_at_compile_and_at_load(change, words, folder, bundle, tmp_path):
    compiled = bundle(folder, "--mesh", "tp=2")
    edit_weights(folder, change)
    assert words in refusal("kerf-run", compiled, "--tokens", 1)
    assert words in refusal("kerf-compile", folder, "-o", tmp_path / "other")
    assert not list(tmp_path.glob("other*"))


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "link/../outside", "own\0"])
def test_an_index_stays_in_its_folder(name, folder, tmp_path):
    (folder / "model.safetensors").rename(tmp_path / "outside")
    (folder / "link").symlink_to(folder)
    index = {"weight_map": {TABLE: name.format(tmp_path)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "not a file of its folder" in refusal("kerf-compile", folder, "-o", tmp_path / "b")


def test_a_damaged_or_newer_bundle(folder, bundle):
    compiled = bundle(folder, "--mesh", "tp=2")
    assert "use mpirun -n 2" in refusal("kerf-run", compiled, "--tokens", 1, launcher=mpirun(3))
    shutil.copy(compiled / "rank-0.kerf", compiled / "rank-1.kerf")
    for launcher in ((), mpirun(2)):
        message = refusal("kerf-run", compiled, "--tokens", 1, launcher=launcher)
        assert "rank 1: " in message and "rank-1.kerf is damaged" in message
    edit_json(compiled / "bundle.json", version=99)
    assert "format version 99" in refusal("kerf-run", compiled, "--tokens", 1)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("sampling", [(), ("--temperature", 1, "--top-k", 5)])
def test_nan_logits_fail_only_their_request(target, sampling, folder, bundle):
    edit_weights(folder, lambda tensors: tensors[TABLE][60].fill_(float("nan")))
    compiled = bundle(folder, "--mesh", "tp=2", "--target", target)
    # One at a time, so that the second request inherits the first one's poisoned pages.
    flags = ["--tokens", "5,60,5,5,5", "--tokens", "7,8", "--generate", 1, "--max-batch", 1]
    done = call("kerf-run", compiled, *flags, *sampling, status=1)
    assert "request 0: the logits at position 4 hold NaN" in done.stderr
    failed, healthy = done.stdout.splitlines()
    assert failed == "" and healthy.isdigit()


@pytest.mark.parametrize(
    ("environment", "flags", "words"),
    [({"KERF_CUDA_BACKEND": "/no/such.so"}, [], "the CUDA back end, /no/such.so, is missing"),
     ({"KERF_CUDA_BACKEND": str(BIN.parent / "lib/libkerf_runtime.so")}, [], "is not the CUDA"),
     ({"KERF_EMULATED_DRIVER": "0"}, [], "no NVIDIA driver is installed"),
     ({"KERF_EMULATED_DRIVER": "12040"}, [], "supports CUDA 12.4, and this build needs CUDA 13"),
     ({"KERF_EMULATED_GPUS": "0"}, [], "no GPU can be used"),
     ({"KERF_EMULATED_GPUS": "2"}, [], "3 ranks on this host need a GPU each, and 2 are visible"),
     ({}, ["--gpus", "0,1"], "--gpus has 2 entries, but this host has 3 ranks"),
     ({}, ["--gpus", "0,1,16"], "there is no GPU 16"),
     ({"KERF_EMULATED_MEMORY_MIB": "33"}, [], "of memory, and GPU 0"),
     ({"KERF_EMULATED_FAULT": "corrupt"}, [], "try NCCL_P2P_DISABLE=1"),
     ({"KERF_EMULATED_FAULT": "error:2"}, [], "rank 2: NCCL failed in a collective under way"),
     ({"KERF_EMULATED_FAULT": "stall:1"}, ["--timeout", 1], "timed out after 1 s waiting for")],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)  # fmt: skip
def test_what_cuda_lacks_is_named(environment, flags, words, folder, bundle):
    compiled = bundle(folder, "--mesh", "tp=3", "--target", "cuda")
    assert words in refusal("kerf-run", compiled, "--tokens", "1,2", *flags, **environment)


def test_an_nccl_error_ends_all_processes(folder, bundle):
    compiled = bundle(folder, "--mesh", "tp=2", "--target", "cuda")
    options = {"launcher": mpirun(2), "KERF_EMULATED_FAULT": "error:1"}
    assert "rank 1: NCCL failed" in refusal("kerf-run", compiled, "--tokens", 1, **options)


def test_processes_cannot_share_a_gpu(folder, bundle):
    command = ["kerf-run", bundle(folder, "--mesh", "tp=2", "--target", "cuda"), "--tokens", 1]
    assert "need a GPU each" in refusal(*command, launcher=mpirun(2), KERF_EMULATED_GPUS="1")
    assert "run without mpirun" in refusal(*command, "--gpus", "0,0", launcher=mpirun(2))
