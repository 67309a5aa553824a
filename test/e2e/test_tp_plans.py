"""kerf-compile --tp-plan."""

import json

import pytest
import reference
from cases import MODELS, Case
from conftest import BIN, call, plan_of, refusal

LAYER = "model.layers.0."


@pytest.fixture
def pins(tmp_path):
    def write(plan):
        (tmp_path / "pins.json").write_text(json.dumps(plan))
        return ["--mesh", "tp=3", "--tp-plan", tmp_path / "pins.json"]

    return write


def split_dimensions(plan, name):
    weight = plan["weights"][name]
    sizes = zip(weight["shape"], weight["ranks"][0], strict=True)
    return [dim for dim, (size, held) in enumerate(sizes) if held != [[0, size]]]


@pytest.mark.parametrize("name", MODELS)
def test_the_plans_of_transformers_run(name, checkpoint, bundle, pins):
    model = reference.load(checkpoint(name))
    if not (plan := model.config.get_text_config().base_model_tp_plan):
        plan = {"lm_head": "colwise_gather_output"}
    made = bundle(checkpoint(name), *pins(plan))
    reference.check_run(model, Case(3), [BIN / "kerf-run", made])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("key", "style", "dimensions"),
    [("mlp.up_proj", "rowwise_split_input", [1]), ("mlp.up_proj", "rowwise_rep", [1]),
     ("mlp.down_proj", "colwise_gather_output", [0]), ("mlp.down_proj", "colwise_rep", [0]),
     ("self_attn.k_proj", "replicate", []), ("self_attn.o_proj", "colwise", [0]),
     ("self_attn.q_proj", "rowwise", [1]), ("input_layernorm", "sequence_parallel", []),
     ("embed_tokens", "embedding_colwise", [1]), ("embed_tokens", "embedding_rowwise", [0]),
     ("embed_tokens", "replicate", [])],
)  # fmt: skip
def test_a_style_pins_its_weight(key, style, dimensions, target, checkpoint, bundle, pins):
    name = ("model." if key == "embed_tokens" else LAYER) + key
    made = bundle(checkpoint("llama-biased"), *pins({name: style}), "--target", target)
    plan = json.loads((made / "plan.json").read_text())
    assert split_dimensions(plan, f"{name}.weight") == dimensions
    assert split_dimensions(plan, "model.layers.1.mlp.down_proj.weight") == [1]
    model = reference.load(checkpoint("llama-biased"))
    reference.check_run(model, Case(3), [BIN / "kerf-run", made])


def test_experts_are_assigned_whole(checkpoint, pins, tmp_path):
    flags = pins({"layers.1.mlp.experts": "grouped_gemm"})
    blocks = plan_of(checkpoint("mixtral"), tmp_path, *flags)["blocks"]
    strategies = [block["strategy"] for block in blocks if block["kind"] == "moe"]
    assert strategies == ["column_row", "expert_parallel"]


def test_the_cost_stands_beside_kerfs_own(checkpoint, pins):
    flags = pins({"layers.*.mlp.up_proj": "colwise_gather_output"})
    text = call("kerf-compile", checkpoint("qwen2"), *flags, "--hardware", "h100").stdout
    assert "Kerf's own plan: " in text and "% shorter" in text


@pytest.mark.parametrize(
    ("plan", "words"),
    [({"layers.*.mlp.up_prj": "colwise"}, "matches no weight of the model; the closest name is"),
     ({"layers.*.mlp.up_proj": "diagonal"}, 'unknown style "diagonal"'),
     ({"norm": "colwise"}, "to which colwise cannot apply"),
     ({"0.mlp.*": "colwise", "*.mlp.up_proj": "rowwise"}, "different styles"),
     ({"model_type": "qwen2"}, "a config without a tp_plan"),
     (["colwise"], "object")],
)  # fmt: skip
def test_a_bad_plan_is_named(plan, words, checkpoint, pins):
    assert words in refusal("kerf-compile", checkpoint("qwen2"), *pins(plan))
