"""An output appears whole or not at all, and what was there keeps its links and permissions."""

import json
import os
import resource
import signal
import subprocess
import time

import pytest
import torch
from conftest import BIN, call, edit_json, mpirun, refusal

import kerf

RUN = ["--tokens", "5,6,7", "--generate", 8]


def limited(size):
    return ["prlimit", f"--fsize={size}"]


def contents(folder):
    return {path: path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def compiled(checkpoint, bundle):
    return bundle(checkpoint("mistral"), "--mesh", "tp=2")


@pytest.fixture(params=["logits", "plan", "report", "translate", "opt"])
def command(request, compiled, checkpoint):
    """It ends in an option that takes a file."""
    model, ir = checkpoint("mistral"), BIN.parents[1] / "test/released/0.1.0/model.mlir"
    return {
        "logits": ["kerf-run", compiled, *RUN, "--logits"],
        "plan": ["kerf-compile", model, "--plan-json"],
        "report": ["kerf-compile", model, "--report"],
        "translate": ["kerf-translate", "--import-hf", model, "-o"],
        "opt": ["kerf-opt", ir, "-o"],
    }[request.param]


def test_a_file_is_replaced_whole_or_not_at_all(command, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (file := folder / ("x" * 250)).write_text("earlier")
    file.chmod(0o640)
    (folder / "link").symlink_to(file.name)
    before = contents(folder)
    for name in (file, folder / "link", folder / "new"):
        assert f"cannot write {name}" in refusal(*command, name, launcher=limited(100))
        assert contents(folder) == before
    call(*command, folder / "link")
    assert (folder / "link").is_symlink() and file.stat().st_size > 100
    assert file.stat().st_mode & 0o777 == 0o640 and contents(folder).keys() == before.keys()


def test_standard_output_is_written_to(checkpoint, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as stream:
        words = [BIN / "kerf-compile", checkpoint("mistral"), "--plan-json", "/dev/stdout"]
        subprocess.run(words, stdout=stream, check=True)
    assert log.read_text().startswith("earlier\n{") and "verified" in log.read_text()


def test_a_failed_pass_keeps_the_earlier_output(tmp_path):
    (file := tmp_path / "model.mlir").write_text("no IR")
    refusal("kerf-opt", file, "-o", file)
    assert file.read_text() == "no IR"


@pytest.mark.parametrize("launcher", [(), mpirun(2)], ids=["threads", "mpi"])
def test_a_trace_that_fails_at_any_point_keeps_the_earlier_one(launcher, compiled, tmp_path):
    command = ["kerf-run", compiled, "--ignore-eos", "--trace", trace := tmp_path / "trace"]
    call(*command, *RUN, "--trace-ranks", 1, launcher=launcher)
    whole = (trace / "rank-1.jsonl").stat().st_size
    call(*command, "--tokens", 9, "--generate", 1, launcher=launcher)
    (trace / "notes").write_text("mine")
    before = contents(trace)
    # Open MPI needs larger files of its own.
    for size in [] if launcher else [100, whole // 2, whole - 1]:
        assert "cannot write" in refusal(*command, *RUN, "--trace-ranks", 1, launcher=limited(size))
        assert contents(trace) == before
    call(*command, *RUN, "--trace-ranks", 1, launcher=launcher)
    names = {"notes", "rank-1.index", "rank-1.jsonl", "steps.jsonl", "trace.json"}
    assert set(os.listdir(trace)) == names and (trace / "rank-1.jsonl").stat().st_size == whole


def test_a_killed_trace_keeps_the_earlier_one_and_is_cleared_away(compiled, tmp_path):
    command = ["kerf-run", compiled, "--trace", trace := tmp_path / "trace"]
    call(*command, *RUN)
    before = contents(trace)
    endless = [*command[1:], *["--tokens", 1] * 50, "--max-batch", 1, "--generate", 1000]
    with subprocess.Popen([BIN / "kerf-run", *map(str, endless), "--ignore-eos"]) as job:
        while not list(trace.glob("rank-1.index.partial-*/*.index")) and job.poll() is None:
            time.sleep(0.01)
        job.kill()
    assert job.returncode == -signal.SIGKILL and contents(trace).items() > before.items()
    call(*command, *RUN, "--trace-ranks", 0)
    assert not list(trace.glob("*partial*"))


@pytest.mark.parametrize("left", ["", "bundle/plan.json", ".kerf-replaced/bundle/notes"])
def test_what_a_killed_compile_leaves_is_cleared_away(left, checkpoint, bundle, tmp_path):
    """In turn: before its mark, before or after the exchange, and between NFS's two renames."""
    (scratch := tmp_path / "bundle.partial-1").mkdir()
    if left:
        (scratch / ".kerf-unfinished").touch()
        (scratch / left).parent.mkdir(parents=True)
        (scratch / left).write_text("mine")
    if "replaced" in left:
        (scratch / left).with_name("bundle.json").write_text('{"format": "kerf-bundle"}')
    (tmp_path / "bundle.partial-2").mkdir()
    (tmp_path / "bundle.partial-2/mine").touch()
    compiled = bundle(checkpoint("mistral"))
    assert sorted(os.listdir(tmp_path)) == ["bundle", "bundle.partial-2"]
    assert (compiled / "notes").exists() == ("replaced" in left)


def test_a_compile_that_is_killed_while_it_removes_the_old_bundle(compiled, checkpoint, tmp_path):
    for number in range(3000):
        (compiled / f"note-{number}").touch()
    old = compiled.stat().st_ino
    command = [BIN / "kerf-compile", checkpoint("mistral"), "-o", compiled]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None and compiled.stat().st_ino == old:
            pass
        job.kill()
    call(*command)
    assert os.listdir(tmp_path) == ["bundle"] and len(list(compiled.glob("note-*"))) == 3000


def test_a_failed_save_of_a_module_keeps_the_earlier_one(tmp_path):

    small, large = (
        kerf.shard(torch.nn.Linear(size, size), (torch.ones(1, size),), target="cpu")
        for size in (2, 1000)
    )
    small.save(tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        with pytest.raises(kerf.KerfError, match="cannot write"):
            large.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    assert len({path.stat().st_mode for path in before}) == 1


@pytest.mark.parametrize(
    "change", [{"eos_tokens": [3]}, {"context_length": 1020}, {"overlap": True}, {"dtype": "f16"}]
)
def test_a_damaged_manifest_is_refused(change, compiled):
    edit_json(compiled / "bundle.json", **change)
    assert "bundle.json is damaged" in refusal("kerf-run", compiled, *RUN)


def test_a_manifest_may_be_laid_out_anew_and_name_other_weights(compiled, checkpoint):
    want, file = call("kerf-run", compiled, *RUN).stdout, compiled / "bundle.json"
    (compiled / "moved").symlink_to(checkpoint("mistral"))
    manifest = json.loads(file.read_text()) | {"weights": "moved"}
    file.write_text(json.dumps(manifest, sort_keys=True, indent=7), "utf-8-sig", newline="\r\n")
    assert call("kerf-run", compiled, *RUN).stdout == want


def test_any_flipped_bit_of_packed_weights_is_refused_or_harmless(checkpoint, bundle, tmp_path):
    packed = bundle(checkpoint("mistral"), "--mesh", "tp=2", "--pack")
    command = [BIN / "kerf-run", packed, "--tokens", "5,6,7", "--logits", tmp_path / "logits"]
    call(*command)
    want, file = (tmp_path / "logits").read_bytes(), packed / "rank-1.safetensors"
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    for place in [0, *range(1, start, 61), start, start + 999, len(content) - 1]:
        file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode or place >= start:
            assert done.returncode == 1 and "rank-1.safetensors" in done.stderr, place
        assert (tmp_path / "logits").read_bytes() == want, place
