"""Recurrent state, latents and indexers: what the plan says, and that requests stay apart."""

import json

import pytest
import reference
import torch
from cases import EXPORTED, MODELS, RECURRENT
from conftest import call, plan_of, refusal
from safetensors.torch import load_file

import kerf
from kerf import cli

PROMPTS = [
    [3 + (7 * request + token) % 80 for token in range(5 + 9 * request)] for request in range(5)
]


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def hybrid(request, checkpoint, tmp_path_factory):
    """A bundle with slots and pages, and its plan."""
    folder = tmp_path_factory.mktemp("hybrid") / "bundle"
    return folder, kerf.compile(checkpoint("qwen3.5"), folder, mesh={"tp": 2}, target=request.param)


@pytest.mark.parametrize("memory", ["1G", "60K"])
def test_a_request_has_its_own_state_whatever_memory_there_is(memory, hybrid):
    """The small cache has few slots, and so few pages that requests are preempted."""

    def generate(prompts, *flags):
        flags = [*reference.token_flags(prompts), "--generate=60", "--ignore-eos", *flags]
        return reference.parse_lines(call("kerf-run", hybrid[0], *flags).stdout)

    alone = [generate([prompt])[0] for prompt in PROMPTS]
    assert generate(PROMPTS, "--kv-memory", memory, "--step-tokens=16") == alone


@pytest.mark.parametrize(("name", "target"), [("glm-dsa", "cpu"), ("qwen4", "cuda")])
def test_latents_and_indexers_survive_preemption_and_cancelling(name, target, checkpoint, tmp_path):
    plan = kerf.compile(checkpoint(name), tmp_path / "b", mesh={"tp": 2}, target=target)
    rank = plan["ranks"][0]
    options = dict(max_new_tokens=40, ignore_eos=True)
    with kerf.load(tmp_path / "b") as engine:
        alone = [engine.generate_ids([prompt], **options)[0] for prompt in PROMPTS]
    # Room for the longest request twice, and not for all five.
    memory = 192 * rank["kv_bytes_per_token"] + 8 * rank["state_bytes_per_request"]
    with kerf.load(tmp_path / "b", kv_memory=memory, step_tokens=16) as engine:
        other = engine.submit(PROMPTS[3], max_new_tokens=100, ignore_eos=True)
        other.wait(tokens=3)
        other.cancel()
        assert engine.generate_ids(PROMPTS, **options) == alone


def test_each_rank_caches_the_latent_and_no_heads(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config := EXPORTED["deepseek-v3"]))
    latent = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    plan = kerf.compile(tmp_path, mesh={"tp": 3}, dtype="f32")
    block = next(block for block in plan["blocks"] if block["kind"] == "attention")
    assert [rank["kv_heads"] for rank in block["ranks"]] == [[0, 1]] * 3
    for rank in plan["ranks"]:
        assert rank["kv_bytes_per_token"] == 4 * latent * config["num_hidden_layers"]


def test_long_latent_caches_get_data_parallel_attention(tmp_path):
    config = dict(model_type="deepseek_v3", num_hidden_layers=8, first_k_dense_replace=1,
                  max_position_embeddings=65536, dtype="bfloat16")  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    work = dict(objective="throughput", batch=256, prompt=4000, generate=12000)
    kerf.compile(tmp_path, devices=4, hardware="h100", choice_json=tmp_path / "c", **work)
    assert "--shard-experts" in json.loads((tmp_path / "c").read_text())["plans"][0]["options"]


def test_the_search_moves_only_experts_that_can_move(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type="jetmoe", dtype="bfloat16")))
    work = dict(objective="throughput", choice_json=tmp_path / "c")
    kerf.compile(tmp_path, devices=7, hardware="h100", **work)
    assert "--shard-experts" not in (tmp_path / "c").read_text()


def test_experts_that_are_read_twice_are_counted_once(tmp_path):
    config = dict(model_type="ergo", num_hidden_layers=2, num_experts=32, dtype="bfloat16")
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = dict(mesh={"dp": 4}, shard_experts=True, choice_json=tmp_path / "c")
    plan = kerf.compile(tmp_path, hardware="h100", **options)
    predicted = json.loads((tmp_path / "c").read_text())["ranks"][0]["weight_bytes"]
    assert predicted == pytest.approx(plan["ranks"][0]["weight_bytes"], rel=0.01)


def test_a_cancelled_request_leaves_nothing_in_its_slot(hybrid):
    with kerf.load(hybrid[0], max_batch=1) as engine:
        want = engine.generate_ids(PROMPTS[:1], max_new_tokens=9, ignore_eos=True)
        other = engine.submit(PROMPTS[3], max_new_tokens=400, ignore_eos=True)
        other.wait(tokens=3)
        other.cancel()
        assert engine.generate_ids(PROMPTS[:1], max_new_tokens=9, ignore_eos=True) == want


def test_a_cache_without_room_for_one_slot_is_refused(hybrid):
    assert "raise --kv-memory" in refusal("kerf-run", hybrid[0], "--tokens=1", "--kv-memory=4K")


def test_the_plan_counts_each_ranks_slot(hybrid):
    # Three of the value heads, two of the key heads, and the convolution's last three inputs.
    floats = 3 * 20 * 12 + 3 * (2 * 2 * 20 + 3 * 12)
    for rank in hybrid[1]["ranks"]:
        assert rank["state_bytes_per_request"] == 4 * floats
        assert rank["growing_bytes_per_token"] == rank["kv_bytes_per_token"] == 4 * 2 * 16
    assert hybrid[1]["collectives"] == {"all_gather": 1, "all_reduce": 5}


def test_a_windows_cache_stops_growing(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["gemma2"]))
    (rank,) = plan_of(tmp_path / "config.json", tmp_path, "--dtype=f32")["ranks"]
    layer = 4 * 2 * 2 * 16
    assert rank["kv_bytes_per_token"] == 2 * layer
    assert (rank["growing_bytes_per_token"], rank["state_bytes_per_request"]) == (layer, 5 * layer)


def test_the_planner_counts_slots_and_leaves_cp_out(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RECURRENT["mamba2"]))
    with pytest.raises(kerf.KerfError, match="cannot be split along cp, since each token needs"):
        kerf.compile(tmp_path, mesh={"cp": 2})
    plan = kerf.compile(tmp_path, devices=2, hardware="h100", batch=6, choice_json=tmp_path / "c")
    choice = json.loads((tmp_path / "c").read_text())
    assert all("cp" not in each["mesh"] for each in choice["plans"])
    slots = 1 + 6 // plan["mesh"].get("dp", 1)
    assert choice["ranks"][0]["cache_bytes"] == slots * plan["ranks"][0]["state_bytes_per_request"]


def test_the_engine_gives_the_batch_that_the_planner_counted(tmp_path):
    # The engine rounds smaller heads up to these, which real models have.
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    reference.save_checkpoint(RECURRENT["qwen3.5"] | sizes, tmp_path / "model")
    options = {"mesh": {"tp": 1}, "hardware": "h100", "batch": 6, "prompt": 8, "generate": 8}
    kerf.compile(tmp_path / "model", tmp_path / "b", choice_json=tmp_path / "c", **options)
    choice = json.loads((tmp_path / "c").read_text())
    assert "run it with --max-batch 6" in choice["notes"]
    flags = [*["--tokens=1,2"] * 6, "--generate=1", "--max-batch=6", "--trace", tmp_path / "trace"]
    call("kerf-run", tmp_path / "b", *flags, "--kv-memory", choice["ranks"][0]["cache_bytes"])
    assert len((tmp_path / "trace/steps.jsonl").read_text().splitlines()) == 1


def test_the_table_has_the_size_of_recurrent_heads(checkpoint, capfd):
    assert cli.main(["compile", str(checkpoint("mamba2")), "--mesh=tp=2"]) == 0
    table = capfd.readouterr().out
    assert "5 heads of 16 on 1 kv" in table and "state per request" in table


@pytest.mark.parametrize(("step", "threads"), [(700, 2), (250, 4), (3, 2)])
def test_long_latent_prompts_match_in_chunks_of_any_length(step, threads, tmp_path):
    """Long chunks expand the cached latents, several segments of them, and short ones do not."""
    config = EXPORTED["deepseek-v3"] | dict(kv_lora_rank=80, max_position_embeddings=2048)
    reference.save_checkpoint(config, tmp_path / "model")
    kerf.compile(tmp_path / "model", tmp_path / "b", mesh={"tp": 2}, dtype="f32")
    prompt = [3 + token * token % 79 for token in range(1300)]
    call("kerf-run", tmp_path / "b", *reference.token_flags([prompt]), "--generate=1",
         f"--step-tokens={step}", f"--threads={threads}", "--logits", tmp_path / "l")  # fmt: skip
    with torch.no_grad():
        want = reference.load(tmp_path / "model")(torch.tensor([prompt])).logits[0]
    errors = (load_file(tmp_path / "l")["logits.0"] - want).norm(dim=1) / want.norm(dim=1)
    assert errors.max() < reference.WORST_BOUNDS["f32"]
