"""Every logit against transformers. Here "cuda" is the host emulation; test/gpu/run uses a GPU."""

import pytest
import reference
from cases import COMBINED_CASES, MODELS, OVERLAP, SHARD, Case, cases_of
from conftest import BIN, call, mpirun

ON_EIGHT = [COMBINED_CASES[0], Case(2, pp=2, dp=2, compile_flags=(SHARD, OVERLAP))]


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
