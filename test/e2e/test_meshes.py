"""What each axis does to the plan and to traces. test_numerics.py holds their logits."""

import json

import pytest
import reference
from cases import MODELS, OVERLAP, SEQUENCE, SHARD
from conftest import call, plan_of, refusal

import kerf

TABLE = "model.embed_tokens.weight"


@pytest.fixture
def config(tmp_path):
    """Seven layers, and a tied table that weighs nearly as much as two of them."""
    sizes = dict(vocab_size=2000, hidden_size=128, intermediate_size=256, num_attention_heads=8,
                 num_key_value_heads=2, num_hidden_layers=7)  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(MODELS["llama-tied"] | sizes))
    return tmp_path / "config.json"


def holders(plan, name):
    return [rank for rank, part in enumerate(plan["weights"][name]["ranks"]) if part]


def test_a_stage_holds_its_layers_and_both_ends_the_tied_table(config, tmp_path):
    plan = plan_of(config, tmp_path, "--mesh", "tp=2,pp=3")
    assert (plan["mesh"], plan["stages"]) == ({"tp": 2, "pp": 3}, [2, 3, 2])
    assert holders(plan, TABLE) == [0, 1, 4, 5]
    stages = [holders(plan, f"model.layers.{n}.input_layernorm.weight")[0] // 2 for n in range(7)]
    assert stages == [0, 0, 1, 1, 1, 2, 2]
    cached = [rank["kv_bytes_per_token"] for rank in plan["ranks"][::2]]
    assert cached == [128 * layers for layers in plan["stages"]]


def test_stages_by_hand(config, tmp_path):
    plan = plan_of(config, tmp_path, "--mesh", "pp=3", "--stages", "0,6,1")
    assert plan["stages"] == [0, 6, 1] and plan["ranks"][0]["weight_bytes"] == 2000 * 128 * 4
    for stages, words in {"3,4": "one for each stage of pp=3", "3,3,3": "the model's 7 layers",
                          "8,-2,1": "negative", "3,4,0": "the last stage"}.items():  # fmt: skip
        assert words in refusal("kerf-compile", config, "--mesh", "pp=3", "--stages", stages)


def test_each_axis_divides_what_it_should(config, tmp_path):
    [whole] = plan_of(config, tmp_path)["ranks"]
    weights, cached = whole["weight_bytes"], whole["kv_bytes_per_token"]
    assert plan_of(config, tmp_path, "--mesh", "dp=2")["ranks"] == [whole] * 2
    shard = whole | dict.fromkeys(["kv_bytes_per_token", "growing_bytes_per_token"], cached // 4)
    assert plan_of(config, tmp_path, "--mesh", "cp=4")["ranks"] == [shard] * 4
    shards = plan_of(config, tmp_path, "--mesh", "dp=2", SHARD)["ranks"]
    vectors = 15 * 128 * 4
    assert sum(rank["weight_bytes"] for rank in shards) == weights + vectors
    assert max(rank["weight_bytes"] for rank in shards) < 0.53 * weights


@pytest.mark.parametrize(("name", "sums"), [("gpt2", 5), ("neox", 3), ("mixtral", 5)])
def test_sequence_parallel_replaces_every_all_reduce(name, sums, checkpoint, tmp_path):
    plan = plan_of(checkpoint(name), tmp_path, "--mesh", "tp=3", SEQUENCE)
    # One for each norm, of which parallel branches have two, and one for the logits.
    assert plan["collectives"] == {"reduce_scatter": sums, "all_gather": 6}


@pytest.mark.parametrize("flag", [SEQUENCE, SHARD, OVERLAP])
def test_an_option_that_cannot_apply_gets_a_note(flag, config):
    done = call("kerf-compile", config, "--mesh", "pp=2", flag)
    assert f"{flag[2:]} is ignored" in done.stderr and "verified" in done.stdout


@pytest.mark.parametrize(
    "flags",
    [["tp=3", SEQUENCE, OVERLAP], ["pp=3"], ["cp=2,tp=2", SEQUENCE], ["dp=2,tp=2", SHARD],
     ["cp=3,pp=2,dp=2", OVERLAP, "--target=cuda"]],
    ids=" ".join,
)  # fmt: skip
@pytest.mark.parametrize("values", [(), ("--trace-values",)], ids=["sketches", "values"])
def test_traces_agree_with_one_rank(flags, values, checkpoint, bundle, tmp_path):
    for name, options in {"a": [], "b": ["--mesh", *flags]}.items():
        call("kerf-run", bundle(checkpoint("gpt2"), *options), "--generate", 3, "--ignore-eos",
             *reference.token_flags([[5, 17, 3, 40, 9], [8]]), "--trace", tmp_path / name,
             *values)  # fmt: skip
    done = call("kerf-diff", tmp_path / "a", tmp_path / "b")
    assert "agree" in done.stdout and "not compared" not in done.stdout + done.stderr


def test_a_trace_filter_may_name_an_op_of_a_later_stage(checkpoint, bundle, tmp_path):
    command = ["kerf-run", bundle(checkpoint("gpt2"), "--mesh", "pp=2"), "--tokens", 1, "--trace",
               tmp_path / "t", "--trace-ops"]  # fmt: skip
    call(*command, "lm_head")
    assert "lm_head" in (tmp_path / "t/rank-1.jsonl").read_text()
    assert "matches no op" in refusal(*command, "lm_tail")


def test_python_takes_the_axes_and_their_options(checkpoint):
    prompts = [[3] * length for length in (30, 1, 9, 2, 17)]
    with kerf.load(checkpoint("qwen2"), target="cpu") as engine:
        want = engine.generate_ids(prompts, max_new_tokens=5)
    options = dict(stages=[1, 1], sequence_parallel=True, shard_weights=True, overlap=True)
    mesh = {"tp": 2, "pp": 2, "dp": 2}
    with kerf.load(checkpoint("qwen2"), target="cpu", mesh=mesh, **options) as engine:
        assert engine.generate_ids(prompts, max_new_tokens=5) == want
        assert engine.plan["mesh"] == mesh and "reduce_scatter" in engine.plan["collectives"]
