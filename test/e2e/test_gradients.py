"""Every gradient of kerf.parallelize against one process."""

import pytest
import training_models as models
from cases import EXPORTED, MODELS, RECURRENT, SPARSE
from jobs import on_ranks
from training_checks import check_built, ranks_of

MESHES = [
    dict(mesh={"tp": 3}, sequence_parallel=True, expert_parallel=True),
    dict(mesh={"tp": 2, "pp": 2}, microbatches=3, activation_checkpointing=True),
    dict(mesh={"tp": 2, "dp": 2}, zero=3),
    dict(mesh={"cp": 2, "tp": 2}, sequence_parallel=True),
    dict(mesh={"pp": 2, "dp": 2}, zero=2, microbatches=2),
]
FAMILIES = [
    name for name, config in (MODELS | EXPORTED).items() if "quantization_config" not in config
]
# The first cannot have their tokens split. Bloom has a backward pass of its own, and so is trained
# as any other module is.
SERIAL, GENERAL = {*RECURRENT, *SPARSE}, {"bloom"}


def label(options):
    return ",".join(f"{axis}={size}" for axis, size in options["mesh"].items())


@pytest.mark.sampled(count=6)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(family, options, id=f"{family}-{label(options)}")
        for family in FAMILIES
        for options in (MESHES[2:3] if family in GENERAL else MESHES)
        if family not in SERIAL or "cp" not in options["mesh"]
    ],
)
def test_language_models(family, options, checkpoint):
    on_ranks(ranks_of(options), check_built, models.language_model, [checkpoint(family)], options)


@pytest.mark.sampled(count=3)
@pytest.mark.parametrize(
    ("build", "attentions"),
    [(models.bert, 2), (models.classifier, 2), (models.vit, 2), (models.resnet, 0), (models.t5, 3),
     (models.balanced_experts, 2), (models.odd, 1)],
)  # fmt: skip
def test_any_module(build, attentions):
    plan = on_ranks(4, check_built, build, [], dict(mesh={"tp": 2, "dp": 2}, zero=3))[0]
    assert [block["kind"] for block in plan["blocks"]].count("attention") == attentions


def test_attention_with_a_soft_cap_a_bias_and_a_mask():
    on_ranks(2, check_built, models.capped, [], {"mesh": {"tp": 2}})


def test_ranks_share_a_key_value_head_in_attention_that_is_not_fused():
    plan = on_ranks(3, check_built, models.sinking, [], {"mesh": {"tp": 3}})[0]
    assert [rank["kv_heads"] for rank in plan["blocks"][0]["ranks"]] == [[0, 1], [0, 2], [1, 2]]


def test_a_decoder_of_ones_own_takes_every_axis():
    options = dict(mesh={"cp": 2, "pp": 2}, microbatches=2)
    assert on_ranks(4, check_built, models.decoder, [], options)[0]["stages"] == [1, 1]


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_on_random_meshes(seed):
    options = models.random_options(seed)
    on_ranks(ranks_of(options), check_built, models.random_graph, [seed], options)
