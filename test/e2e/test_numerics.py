"""Every logit against transformers. Here "cuda" is the host emulation; test/gpu/run uses a GPU."""

import shutil

import pytest
import reference
from cases import COMBINED_CASES, MODELS, OVERLAP, SHARD, Case, cases_of
from conftest import BIN, call, edit_weights, mpirun

ON_EIGHT = [COMBINED_CASES[0], Case(2, pp=2, dp=2, compile_flags=(SHARD, OVERLAP))]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for name in MODELS for case in cases_of(name)],
    ids=lambda value: value if isinstance(value, str) else value.name(),
)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_logits_equal_transformers(target, name, case, checkpoint, bundle):
    compiled = bundle(checkpoint(name), *case.compile_arguments(target))
    command = [*(mpirun(case.ranks()) if case.mpi else []), BIN / "kerf-run", compiled]
    reference.check_run(reference.load(checkpoint(name)), case, command)


@pytest.mark.parametrize(
    ("case", "gpus"),
    [(Case(3), "0,0,0"), (Case(3), "1,0,1"), *((case, "0," * 7 + "1") for case in ON_EIGHT)],
    ids=lambda value: value if isinstance(value, str) else value.name(),
)
def test_ranks_can_share_a_gpu(case, gpus, checkpoint, bundle):
    folder = checkpoint("llama-biased")
    command = [BIN / "kerf-run", bundle(folder, *case.compile_arguments("cuda")), "--gpus", gpus]
    reference.check_run(reference.load(folder), case, command)


def test_bf16_products_can_keep_f32_inputs(checkpoint, bundle, monkeypatch):
    monkeypatch.setenv("KERF_CPU_BF16", "0")
    folder, case = checkpoint("llama-tied"), Case(2, "bf16", longest_prompt=150)
    compiled = bundle(folder, *case.compile_arguments("cpu"))
    reference.check_run(reference.load(folder), case, [BIN / "kerf-run", compiled])
    assert "with bf16" not in call("kerf-bench", compiled, "--repeat", 1).stdout


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_ranks_that_tie_pick_the_lowest_token(target, checkpoint, bundle, tmp_path):
    def repeat_rows(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:32].repeat(3, 1)

    folder = shutil.copytree(checkpoint("llama-biased"), tmp_path / "model")
    edit_weights(folder, repeat_rows)
    compiled = bundle(folder, "--mesh", "tp=3", "--target", target)
    done = call("kerf-run", compiled, "--tokens", "70,40", "--ignore-eos")
    assert max(*reference.parse_lines(done.stdout)) < 32


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("kerf.add %", "kerf.mul %"), ("window = 6", "window = 7"), ("k_proj.bias", "v_proj.bias")],
)
def test_the_check_notices_a_planted_fault(right, wrong, checkpoint, bundle, tmp_path):
    folder, model = checkpoint("qwen2"), tmp_path / "model.mlir"
    text = call("kerf-translate", "--import-hf", folder).stdout
    model.write_text(text.replace(right, wrong))
    command = [BIN / "kerf-run", bundle(model, "--mesh", "tp=3"), "--weights", folder]
    with pytest.raises(AssertionError, match="is off by"):
        reference.check_run(reference.load(folder), Case(3), command)
