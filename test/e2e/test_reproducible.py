"""With --reproducible, a request's logits have the same bits on every mesh and in every batch."""

import json
import random
from dataclasses import replace

import pytest
import reference
import torch
from cases import EXPORTED, MODELS, REPRODUCIBLE_CASES, Case
from conftest import BIN, call, download, mpirun, plan_of, refusal
from safetensors.torch import load_file

import kerf
from kerf import cli

PROMPT, *OTHERS = (random.Random(n).choices(range(60), k=n) for n in (70, *range(2, 30, 3)))


def run(bundle, prompts, *flags, launcher=()):
    """The last prompt's new tokens and its logits."""
    dump = bundle.parent / "logits"
    words = [*reference.token_flags(prompts), *flags, "--ignore-eos", "--logits", dump]
    lines = reference.parse_lines(call("kerf-run", bundle, *words, launcher=launcher).stdout)
    return lines[-1], load_file(dump)[f"logits.{len(prompts) - 1}"].clone().view(torch.int32)


@pytest.mark.sampled(count=8)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("model", MODELS | EXPORTED)
def test_the_same_bits(model, dtype, target, checkpoint, bundle, tmp_path):
    folder = checkpoint(model)
    source = folder / "config.json"
    if model in EXPORTED:
        source = tmp_path / "model.mlir"
        assert cli.main(["export", str(folder), "--dtype", dtype, "-o", str(source)]) == 0

    def compiled(case):
        flags = replace(case, dtype=dtype).compile_arguments(target)
        if model in EXPORTED:  # Its type is that of the export.
            flags = [flag for flag in flags if flag not in ("--dtype", dtype)]
        return bundle(source, "--weights", folder, *flags, "--reproducible")

    tokens, want = run(compiled(Case(1)), [PROMPT], "--generate=5", "--threads=1")
    assert torch.equal(run(tmp_path / "bundle", [PROMPT + tokens[:-1]], "--generate=1")[1], want)
    for number, case in enumerate(REPRODUCIBLE_CASES):
        prompts, launcher = [*OTHERS[: 3 * number % 10], PROMPT], mpirun(case.ranks()) * case.mpi
        _, got = run(compiled(case), prompts, "--generate=5", *case.run_flags, launcher=launcher)
        assert torch.equal(got, want), case.name()
    if dtype == "f32":
        reference.check_run(reference.load(folder), Case(3), [BIN / "kerf-run", compiled(Case(3))])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_no_shortcut_changes_a_bit(target, checkpoint):
    folder, options = checkpoint("qwen2"), dict(target=target, dtype="bf16", reproducible=True)
    sampling = dict(temperature=0.4, top_logprobs=2, max_new_tokens=30, ignore_eos=True)

    def scores(engine, others):
        requests = [engine.submit(prompt, seed=1, **sampling) for prompt in [*others, PROMPT]]
        assert all(request.wait().reason for request in requests)
        return requests[-1].logprobs(), engine.score([PROMPT])

    with kerf.load(folder, prefix_cache=False, speculate="off", **options) as engine:
        want = scores(engine, [])
    with kerf.load(folder, mesh={"tp": 3}, speculate=folder, kv_memory=30_000, **options) as engine:
        assert scores(engine, [*OTHERS, PROMPT[:50]]) == want
        stats = engine.stats()
    assert stats.preemptions and stats.cached_prompt_tokens and stats.accepted_draft_tokens


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("ranks", range(2, 10))
def test_a_published_model(ranks, bundle):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    _, want = run(bundle(folder, "--reproducible"), [PROMPT], "--generate=200")
    split = bundle(folder, "--reproducible", f"--mesh=tp={ranks}")
    for prompts in ([PROMPT], [*(OTHERS * 2)[:15], PROMPT]):
        assert torch.equal(run(split, prompts, "--generate=200")[1], want)


def test_the_plan_and_the_bundle_say_so(checkpoint, bundle, tmp_path):
    folder, flags = checkpoint("mixtral"), ["--mesh=tp=4", "--reproducible"]
    plan, usual = plan_of(folder, tmp_path, *flags), plan_of(folder, tmp_path, flags[0])
    assert plan["reproducible"] and plan["collectives"] == {"all_gather": 9, "all_reduce": 1}
    assert plan["ranks"][0]["weight_bytes"] < 1.1 * usual["ranks"][0]["weight_bytes"]
    assert "each of 4 column/row blocks" in call("kerf-compile", folder, *flags).stdout
    assert json.loads((bundle(folder, *flags) / "bundle.json").read_text())["reproducible"]
    chosen = call("kerf-compile", folder, "--devices=4", "--hardware=h100", "--reproducible").stdout
    assert "cp=" not in chosen and "--reproducible" in chosen


@pytest.mark.parametrize("flags", [["--mesh=cp=2"], ["--mesh=dp=2", "--shard-experts"]])
def test_what_cannot_keep_the_promise_is_refused(flags, checkpoint):
    message = refusal("kerf-compile", checkpoint("mixtral"), "--reproducible", *flags)
    assert "cannot be reproducible, since it splits" in message


@pytest.mark.parametrize(("model", "axes"), [("gpt2", "tp=2"), ("olmo2", "tp=3"), ("gpt2", "cp=2")])
def test_the_verifier_finds_a_split_sum(model, axes, checkpoint, tmp_path):
    call("kerf-translate", "--import-hf", checkpoint(model), "-o", file := tmp_path / "m.mlir")
    text = call("kerf-opt", file, f"--kerf-auto-shard={axes}").stdout
    file.write_text(text.replace("kerf.context_length", "kerf.reproducible, kerf.context_length"))
    assert "is not reproducible" in refusal("kerf-opt", file, "--kerf-verify-sharding")
