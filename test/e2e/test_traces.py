"""kerf-run --trace and kerf-diff. Here "cuda" is the host emulation."""

import json
import shutil

import pytest
import reference
import torch
from conftest import call, edit_weights, mpirun, refusal
from safetensors.torch import load_file, save_file

import kerf

PROMPTS = [[5, 17, 3, 40, 9], [8]]
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture
def trace(checkpoint, bundle, tmp_path):
    def record(name, tp=1, *flags, model="llama-tied", dtype="f32", target="cpu", **options):
        compiled = bundle(
            checkpoint(model), f"--mesh=tp={tp}", "--dtype", dtype, "--target", target
        )
        call("kerf-run", compiled, *reference.token_flags(PROMPTS), "--generate", 3, "--ignore-eos",
             "--trace", tmp_path / name, *flags, **options)  # fmt: skip
        return tmp_path / name

    return record


@pytest.fixture
def changed(checkpoint, tmp_path):
    """The flags for a checkpoint in which one element of a tensor is changed."""

    def change(name, edit):
        folder = shutil.copytree(checkpoint("llama-tied"), tmp_path / "changed")
        tensors = load_file(folder / "model.safetensors")
        tensors[name].view(-1)[-7] = edit(tensors[name].view(-1)[-7])
        save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
        return "--weights", folder

    return change


def records(folder, rank):
    return [json.loads(line) for line in (folder / f"rank-{rank}.jsonl").read_text().splitlines()]


def find(folder, rank, **fields):
    (record,) = (r for r in records(folder, rank) if fields.items() <= r.items())
    return record


@pytest.mark.parametrize("values", [(), ("--trace-values",)], ids=["sketches", "values"])
@pytest.mark.parametrize(
    ("tp", "options"),
    [(3, {}), (2, {}), (16, {}), (3, {"launcher": mpirun(3)}), (2, {"dtype": "bf16"}),
     (2, {"target": "cuda"}), (4, {"target": "cuda", "dtype": "f16"})],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("model", ["llama-tied", "gpt2"])
def test_runs_agree_and_every_op_is_compared(model, tp, options, values, trace):
    one, many = trace("a", 1, *values, model=model), trace("b", tp, *values, model=model, **options)
    ops = {(r["op"], r["kind"]) for r in records(many, 0)}
    assert f"tensors of {len(ops)} ops in" in call("kerf-diff", one, many).stdout


def test_records_describe_the_tensors(trace, checkpoint):
    folder, model = trace("t", 2, "--trace-values"), reference.load(checkpoint("llama-tied"))
    attention, seen = model.model.layers[0].self_attn, {}
    attention.k_proj.register_forward_hook(lambda _, __, y: seen.setdefault("k", y[0].detach()))
    model(torch.tensor(PROMPTS[:1]))

    op = "model.layers.0.self_attn.k_proj"
    record = find(folder, 1, op=op, role="output", step=0)
    assert (record["global_shape"], record["local_shape"]) == ([6, 24], [6, 16])
    assert record["ranges"] == [[[0, 6]], [[8, 24]]] and "terms" not in record
    stored = bytearray((folder / "rank-1.f32").read_bytes())
    values = torch.frombuffer(stored, dtype=torch.float32, offset=record["values_offset"], count=96)
    # The request of one token comes first.
    torch.testing.assert_close(values.view(6, 16)[1:], seen["k"][:, 8:].float())

    weight = find(folder, 1, op=op, role="weight")
    assert weight["name"] == op + ".weight" and weight["ranges"] == [[[8, 24]], [[0, 120]]]
    for got, tensor in (record, values.double()), (weight, attention.k_proj.weight.detach()[8:]):
        want = [tensor.mean(), tensor.std(correction=0), tensor.min(), tensor.max()]
        assert [got[key] for key in ("mean", "std", "min", "max")] == pytest.approx(
            [*map(float, want)]
        )
        assert got["nan"] == got["inf"] == 0
    partial = find(folder, 1, op=DOWN, kind="linear", role="output", step=0)
    assert partial["term_count"] == 217 and partial["terms"][0][1] == 217


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_trace_does_not_change_the_logits(target, trace, tmp_path):
    trace("t", 2, "--logits", tmp_path / "traced", dtype="bf16", target=target)
    call("kerf-run", tmp_path / "bundle", *reference.token_flags(PROMPTS), "--generate", 3,
         "--ignore-eos", "--logits", tmp_path / "plain")  # fmt: skip
    assert (tmp_path / "traced").read_bytes() == (tmp_path / "plain").read_bytes()


@pytest.mark.parametrize(
    "op", [DOWN, "model.layers.0.self_attn.v_proj", "model.norm", "model.embed_tokens"]
)
def test_a_changed_weight_names_the_op_that_reads_it(op, trace, changed, tmp_path):
    first, second = trace("a"), trace("b", 3, *changed(op + ".weight", lambda x: x + 1e-3))
    text = call("kerf-diff", first, second, "--html", tmp_path / "page.html", status=1).stdout
    assert f"The first op that differs is {op} (" in text and f"its weight {op}.weight" in text
    assert text.count("<- first difference") == 1
    page = (tmp_path / "page.html").read_text()
    assert f"differs is {op} (" in page and page.count("<circle class='fault'") == 1


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("values", [(), ("--trace-values",)], ids=["sketches", "values"])
def test_a_wrong_setting_names_its_op(dtype, values, trace, checkpoint, bundle, tmp_path):
    first, folder = (
        trace("a", 1, *values),
        shutil.copytree(checkpoint("llama-tied"), tmp_path / "m"),
    )
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["factor"] = 1.0
    (folder / "config.json").write_text(json.dumps(config))
    call("kerf-run", bundle(folder, "--mesh", "tp=3", "--dtype", dtype), "--trace", tmp_path / "b",
         *reference.token_flags(PROMPTS), *values)  # fmt: skip
    text = call("kerf-diff", first, tmp_path / "b", status=1).stdout
    assert "differs is model.layers.0.self_attn.q_rotary (rotary), in step 0" in text
    assert ("differs most" in text) == bool(values)
    call("kerf-diff", first, tmp_path / "b", "--tolerance", 10)


def test_a_failed_run_leaves_its_trace(trace, changed):
    flags = "--trace-ops", "*.1.mlp.residual"
    second = trace("b", 2, *flags, *changed(DOWN + ".weight", lambda _: torch.nan), status=1)
    assert find(second, 0, role="output", step=0)["nan"] == 2
    text = call("kerf-diff", trace("a"), second, status=1).stdout
    assert "holds NaN only in B" in text and "the cause lies earlier" in text


def test_copies_that_differ_between_ranks(trace):
    first, second = trace("a"), trace("b", 2)
    lines = records(second, 1)
    keys = next(r for r in lines if r["op"].endswith("k_proj") and r["role"] == "output")
    assert len(keys["pieces"]) == 2
    keys["pieces"][0]["sketch"][0] += 1
    (second / "rank-1.jsonl").write_text("\n".join(map(json.dumps, lines)))
    text = call("kerf-diff", first, second, status=1).stdout
    assert "k_proj (linear)" in text and "ranks 0 and 1 hold different copies" in text


def test_a_refused_or_killed_run_leaves_a_usable_trace(trace, tmp_path):
    first, second = trace("a"), trace("b", 2)
    refusal("kerf-run", tmp_path / "bundle", "--tokens", 999, "--trace", second)
    assert "in 3 step(s)" in call("kerf-diff", first, second).stdout
    index, lines = second / "rank-1.index", second / "rank-1.jsonl"
    index.write_text("".join(index.read_text().splitlines(keepends=True)[:2]))
    lines.write_text(lines.read_text()[:-100])
    text = call("kerf-diff", first, second).stdout
    assert "in 2 step(s)" in text and "B ended within step 2" in text


@pytest.mark.parametrize("flags", [(), ("--trace-ops", "model.embed_tokens")], ids=str)
def test_a_wrong_sharding_never_agrees(flags, trace, checkpoint, bundle, tmp_path):
    first, model, folder = trace("a"), tmp_path / "model.mlir", checkpoint("llama-tied")
    call("kerf-translate", "--import-hf", folder, "-o", model)
    text = call("kerf-opt", model, "--kerf-auto-shard=tp=2", "--mlir-print-debuginfo").stdout
    model.write_text(text.replace("head_offset = 3", "head_offset = 2", 1))
    call("kerf-run", bundle(model, "--no-verify"), "--weights", folder, "--trace", tmp_path / "b",
         *reference.token_flags(PROMPTS), *flags)  # fmt: skip
    text = call("kerf-diff", first, tmp_path / "b", status=1).stdout
    assert "model.layers.0.self_attn on rank 1: query head 10 reads key/value head 1" in text


def test_what_a_rank_filter_hides_is_said(trace, changed):
    second = trace("b", 3, "--trace-ranks", 0, *changed(DOWN + ".weight", lambda x: x + 9))
    text = call("kerf-diff", trace("a"), second, status=1).stdout
    assert "B lacks some ranks" in text and "the cause may lie earlier" in text


def test_filters(trace):
    trace("t", 4)
    flags = ["--trace-ranks", "0,2", "--trace-steps", 1, "--trace-ops", "*.1.mlp,lm_head"]
    folder = trace("t", 3, *flags)
    assert sorted(path.name for path in folder.glob("rank-*.jsonl")) == [
        "rank-0.jsonl",
        "rank-2.jsonl",
    ]
    assert {r["step"] for r in records(folder, 2)} == {1}
    assert {r["op"].rpartition(".")[0] for r in records(folder, 2)} == {"model.layers.1.mlp", ""}
    for other in (trace("whole"), trace("alike", 3, *flags)):
        assert "in 1 step(s)" in call("kerf-diff", other, folder).stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--trace-ranks", 2], "has ranks 0 to 1"), (["--trace-steps=-1"], "steps count from 0"),
     (["--trace-ops", "layers.9"], "'layers.9' matches no op")],
)  # fmt: skip
def test_filters_that_match_nothing(flags, words, checkpoint, bundle, tmp_path):
    compiled = bundle(checkpoint("gpt2"), "--mesh", "tp=2")
    assert words in refusal("kerf-run", compiled, "--tokens", 1, "--trace", tmp_path / "t", *flags)
    assert not (tmp_path / "t").exists()


def test_what_cannot_be_traced_or_compared(trace, tmp_path):
    first, compiled = trace("a"), tmp_path / "bundle"
    assert "is not a trace" in refusal("kerf-run", compiled, "--tokens", 1, "--trace", compiled)
    assert "is not a trace" in refusal("kerf-diff", first, compiled)
    assert "does not exist" in refusal("kerf-diff", first, tmp_path / "absent")
    apart = [trace(op, 1, "--trace-ops", op) for op in ("model.norm", "lm_head")]
    assert "no op's output in common" in refusal("kerf-diff", *apart)
    assert "same --tokens" in refusal("kerf-diff", first, trace("b", 1, "--step-tokens", 2))

    second = trace("b")
    text = (second / "rank-0.jsonl").read_text()
    for damaged in (text[:-40], text.replace('"sketch"', '"x"'), text.replace("[0,6]", "[0,7]")):
        (second / "rank-0.jsonl").write_text(damaged)
        assert "rank-0.jsonl:" in refusal("kerf-diff", first, second)
    (second / "rank-0.jsonl").write_text("".join(text.splitlines(keepends=True)[:50]))
    assert "is cut short: it has 50 of" in refusal("kerf-diff", first, second)
    header = json.loads((second / "trace.json").read_text())
    (second / "trace.json").write_text(json.dumps(header | {"version": 2}))
    assert "upgrade Kerf" in refusal("kerf-diff", first, second)


@pytest.mark.parametrize(
    ("model", "flags"),
    [("olmo2", ()), ("neox", ()), ("gemma2", ()), ("mixtral", ()),
     ("mixtral", ("--simple-shard",)), ("qwen3-moe-fp8", ("--expert-parallel",))],
)  # fmt: skip
def test_split_norms_and_experts_are_traced(model, flags, trace, checkpoint, bundle, tmp_path):
    one = trace("one", model=model)
    compiled = bundle(checkpoint(model), "--mesh=tp=3", *flags)
    call("kerf-run", compiled, *reference.token_flags(PROMPTS), "--generate", 3, "--ignore-eos",
         "--trace", tmp_path / "three")  # fmt: skip
    call("kerf-diff", one, tmp_path / "three")
    seen = [{r["name"] for r in records(folder, 0)} for folder in (one, tmp_path / "three")]
    assert seen[0] <= seen[1]


@pytest.mark.parametrize("model", ["mixtral", "llama4", "gpt-oss"])
def test_experts_on_other_replicas_are_traced(model, checkpoint, tmp_path):
    for name, mesh in {"one": {"tp": 1}, "four": {"tp": 2, "dp": 2}}.items():
        kerf.compile(checkpoint(model), tmp_path / "b", mesh=mesh, shard_experts=name == "four")
        call("kerf-run", tmp_path / "b", *reference.token_flags(PROMPTS), "--generate", 3,
             "--ignore-eos", "--trace", tmp_path / name)  # fmt: skip
    call("kerf-diff", tmp_path / "one", tmp_path / "four")


@pytest.mark.parametrize(("mesh", "target"), [({"tp": 3, "dp": 2}, "cpu"), ({"tp": 2}, "cuda")])
def test_a_fused_latent_attention_is_compared_with_others(mesh, target, checkpoint, tmp_path):
    for name, options in {"one": {}, "other": dict(mesh=mesh, target=target)}.items():
        kerf.compile(checkpoint("deepseek-v3"), tmp_path / "b", dtype="f32", **options)
        call("kerf-run", tmp_path / "b", *reference.token_flags(PROMPTS), "--generate", 3,
             "--ignore-eos", "--trace", tmp_path / name)  # fmt: skip
    call("kerf-diff", tmp_path / "one", tmp_path / "other")
    assert {"attention", "head_linear"} <= {r["kind"] for r in records(tmp_path / "one", 0)}


def test_a_changed_expert_is_found(trace, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "changed")
    experts = "model.layers.1.block_sparse_moe.experts"
    edit_weights(folder, lambda tensors: tensors[f"{experts}.4.w2.weight"][3].neg_())
    one, other = (
        trace("one", model="mixtral"),
        trace("two", 2, "--weights", folder, model="mixtral"),
    )
    assert f"its weight {experts}.{{}}.w2.weight" in call("kerf-diff", one, other, status=1).stdout
