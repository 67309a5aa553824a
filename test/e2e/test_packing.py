"""kerf-compile --pack and kerf-merge."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
import reference
import torch
from cases import MODELS, SHARD, WITH_EXPERTS, Case
from conftest import BIN, call, edit_json, edit_weights, mpirun, refusal
from safetensors import safe_open
from safetensors.torch import load_file, save_file

MESHES = [Case(3), Case(2, pp=2, dp=2, compile_flags=(SHARD,))]
BY_EXPERT = Case(3, compile_flags=("--expert-parallel",))


def stored(folder):
    """Each tensor's type, shape and bytes."""
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist())
        for file in folder.glob("model*.safetensors")
        for name, tensor in load_file(file).items()
    }


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def merged(packed):
    call("kerf-merge", packed, "-o", packed.parent / "merged")
    return packed.parent / "merged"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama-tied"), tmp_path / "model")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A table of 640 MB, which is more than packing may hold. Its file is sparse."""
    folder = tmp_path_factory.mktemp("large")
    shape = [2_500_000, 64]
    header = {"table": {"dtype": "F32", "shape": shape, "data_offsets": [0, 640_000_000]}}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + 640_000_000)
    (folder / "model.mlir").write_text("""
!table = tensor<2500000x64xf32>
func.func @main(%ids: tensor<1x2xi64>) -> tensor<1x2x64xf32> {
  %table = kerf.weight "table" : !table
  %0 = kerf.embedding %table[%ids] : (!table, tensor<1x2xi64>) -> tensor<1x2x64xf32>
  return %0 : tensor<1x2x64xf32>
}""")
    return [folder / "model.mlir", "--weights", folder, "--mesh", "tp=2", "--pack"]


@pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for name in MODELS for case in MESHES + [BY_EXPERT] * (name in WITH_EXPERTS)],
    ids=lambda value: value if isinstance(value, str) else value.name(),
)
def test_a_moved_bundle_runs_and_merges(name, case, checkpoint, bundle, tmp_path):
    original, target = checkpoint(name), "cuda" if case.dp > 1 else "cpu"
    copy = shutil.copytree(original, tmp_path / "model")
    packed = bundle(copy, *case.compile_arguments(target), "--pack").rename(tmp_path / "moved")
    shutil.rmtree(copy)
    reference.check_run(reference.load(original), case, [BIN / "kerf-run", packed])
    assert stored(merged(packed)) == stored(original)
    assert (tmp_path / "merged/config.json").read_text() == (original / "config.json").read_text()


def test_what_no_rank_reads_is_kept(folder, bundle):
    def add(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors |= {"count": torch.tensor(3), "flags": torch.rand(5) < 0.5, "none": torch.ones(0)}

    edit_weights(folder, add)
    packed = bundle(folder, "--mesh", "tp=16", "--dtype", "bf16", "--pack")
    assert stored(merged(packed)) == stored(folder)


def test_a_file_says_what_it_holds(folder, bundle):
    packed, whole = (
        bundle(folder, "--mesh", "tp=2", "--pack"),
        load_file(folder / "model.safetensors"),
    )
    with safe_open(packed / "rank-1.safetensors", "pt") as file:
        layouts = json.loads(file.metadata()["kerf.layouts"])
        assert layouts.keys() == whole.keys()
        for name, layout in layouts.items():
            part = whole[name]
            for dim, ranges in enumerate(layout["ranges"]):
                part = part.index_select(dim, torch.cat([torch.arange(*run) for run in ranges]))
            assert torch.equal(file.get_tensor(name), part)
    size = (folder / "model.safetensors").stat().st_size
    assert (packed / "rank-1.safetensors").stat().st_size < 0.6 * size


def test_packing_twice_gives_the_same_bytes(folder, bundle):
    first = contents(bundle(folder, "--mesh", "tp=3", "--pack"))
    assert contents(bundle(folder, "--mesh", "tp=3", "--pack")) == first
    assert not (bundle(folder, "--pack") / "rank-1.safetensors").exists()


def test_a_packed_bundle_loses_nothing(folder, bundle, tmp_path):
    packed = bundle(folder, "--pack")
    assert "would be lost" in refusal("kerf-compile", packed / "config.json", "-o", packed)
    edit_json(packed / "config.json", note="mine")
    assert "config.json was changed" in refusal("kerf-compile", folder, "--pack", "-o", packed)
    assert "config.json has changed" in call("kerf-merge", packed, "-o", tmp_path / "out").stderr
    assert stored(tmp_path / "out") == stored(folder)


def test_what_is_not_packed_is_named(folder, tmp_path):
    (folder / "my notes.txt").touch()
    (folder / "templates").mkdir()
    done = call("kerf-compile", folder, "--pack", "-o", tmp_path / "bundle")
    assert "not packed: my notes.txt, templates" in done.stderr


def test_a_replaced_folder_keeps_its_mode_and_its_shell(folder, bundle, monkeypatch):
    bundle(folder).chmod(0o2750)
    assert bundle(folder).stat().st_mode & 0o7777 == 0o2750
    monkeypatch.chdir(bundle(folder))
    call("kerf-compile", folder, "--mesh", "tp=2", "-o", ".")
    assert sorted(os.listdir()) == ["bundle.json", "plan.json", "rank-0.kerf", "rank-1.kerf"]
    assert sorted(os.listdir("..")) == ["bundle", "model"]


def test_a_mount_point_is_refused_at_once(folder, tmp_path):
    (tmp_path / "out").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {tmp_path}/out && "$0" "$@"']
    if subprocess.run([*mount, "true"], capture_output=True).returncode != 0:
        pytest.skip("no mount namespace can be made here")
    words = refusal("kerf-compile", folder, "--pack", "-o", tmp_path / "out", launcher=mount)
    assert "is a mount point" in words


def test_a_host_needs_only_its_own_files(folder, bundle, tmp_path):
    packed, request = bundle(folder, "--mesh", "tp=2", "--pack"), ["--tokens", "1,2,3"]
    for rank in (0, 1):
        others = shutil.ignore_patterns(f"rank-{1 - rank}.*", "rest.*")
        shutil.copytree(packed, tmp_path / f"host{rank}", ignore=others)
    second = [":", "-n", 1, BIN / "kerf-run", tmp_path / "host1", *request]
    apart = call("kerf-run", tmp_path / "host0", *request, *second, launcher=mpirun(1))
    assert apart.stdout == call("kerf-run", packed, *request).stdout
    assert "rank-1" in refusal("kerf-merge", tmp_path / "host0", "-o", tmp_path / "merged")


def test_a_graph_in_bounded_memory(large, tmp_path):
    packed = tmp_path / "bundle"
    # A child of this process would start with this one's peak, so a small one measures.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = call("kerf-compile", *large, "-o", packed, launcher=["python3", "-c", measure])
    assert int(done.stdout.split()[-1]) < 512_000
    save_file({"input0": torch.tensor([[5, 2_400_000]])}, tmp_path / "in")
    call("kerf-run", packed, "--inputs", tmp_path / "in", "--outputs", tmp_path / "out")
    assert torch.equal(*load_file(tmp_path / "out").values(), torch.zeros(1, 2, 64))
    shutil.rmtree(packed)


def test_a_kill_leaves_the_earlier_bundle(large, folder, bundle, tmp_path):
    earlier = bundle(folder, "--mesh", "tp=2", "--pack")
    before = contents(earlier)
    process = subprocess.Popen([BIN / "kerf-compile", *large, "-o", earlier])
    while not any(file.stat().st_size > 1e6 for file in tmp_path.glob("bundle.*/*/*.safetensors")):
        assert process.poll() is None
        time.sleep(0.001)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert contents(earlier) == before
    assert stored(merged(earlier)) == stored(folder)
    bundle(folder, "--pack")
    assert not list(tmp_path.glob("bundle.*")), "the next compile clears what the killed one left"


def test_a_full_disk_leaves_the_earlier_bundle(folder, bundle, tmp_path):
    earlier = bundle(folder, "--mesh", "tp=2", "--pack")
    before = contents(earlier)
    limited = ["prlimit", "--fsize=200000"]
    assert "cannot write" in refusal(
        "kerf-compile", folder, "--pack", "-o", earlier, launcher=limited
    )
    assert "cannot write" in refusal(
        "kerf-merge", earlier, "-o", tmp_path / "out", launcher=limited
    )
    assert contents(earlier) == before
    assert sorted(os.listdir(tmp_path)) == ["bundle", "model"]


def test_other_folders_are_never_overwritten(folder, bundle):
    before = contents(folder)
    assert "not a bundle" in refusal("kerf-compile", folder, "--pack", "-o", folder)
    assert "new or empty" in refusal("kerf-merge", bundle(folder, "--pack"), "-o", folder)
    assert contents(folder) == before


def test_packing_needs_weights(folder, bundle, tmp_path):
    config, out = folder / "config.json", tmp_path / "out"
    assert "--weights DIR" in refusal("kerf-compile", config, "--pack", "-o", out)
    assert "holds no weights" in refusal("kerf-merge", bundle(folder), "-o", out)
    assert stored(merged(bundle(config, "--pack", "--weights", folder))) == stored(folder)
    edit_json(config, intermediate_size=216)
    assert "has shape" in refusal("kerf-compile", config, "--pack", "--weights", folder, "-o", out)


@pytest.mark.parametrize("source", ["rank", "plan", "weights"])
def test_a_foreign_file_is_refused(source, folder, bundle, tmp_path):
    packed = bundle(folder, "--mesh", "tp=2", "--pack").rename(tmp_path / "packed")
    if source == "weights":
        edit_weights(folder, lambda tensors: tensors["model.norm.weight"].add_(1))
    other = bundle(folder, "--mesh", "tp=3" if source == "plan" else "tp=2", "--pack")
    shutil.copy(other / f"rank-{int(source != 'rank')}.safetensors", packed / "rank-1.safetensors")
    words = "rank-1.safetensors belongs to another rank, plan or checkpoint"
    assert words in refusal("kerf-run", packed, "--tokens", 1)
    assert words in refusal("kerf-merge", packed, "-o", tmp_path / "out")


def test_a_damaged_file_is_refused(folder, bundle, tmp_path):
    packed = bundle(folder, "--mesh", "tp=2", "--pack")
    file = packed / "rank-1.safetensors"
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert "checksum is wrong" in refusal("kerf-merge", packed, "-o", tmp_path / "out")
    file.write_bytes(data[:-1])
    assert "rank-1.safetensors" in refusal("kerf-run", packed, "--tokens", 1)
    assert not (tmp_path / "out").exists()
