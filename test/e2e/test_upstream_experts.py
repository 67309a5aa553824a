"""Experts and adapters from JAX: their plans, and the partial sums that pass their gates."""

from functools import partial

import jax
import jax.numpy as jnp
import jax_experts
import jax_models as models
import numpy as np
import pytest
from conftest import call, plan_of
from jax_runs import assert_balanced, assert_close, run, run_lowered, write


@pytest.mark.parametrize("has_constants", [False, True])
def test_experts_whose_weights_are_gathered_are_split(has_constants, tmp_path):
    x, *weights = models.normal((5, 24), (24, 4), (4, 24, 30), (4, 30, 24))
    given = [x] if has_constants else [x, *weights]
    model = write(tmp_path, lambda x, *own: jax_experts.gathered_experts(x, *own or weights), given)
    blocks = plan_of(model, tmp_path, "--mesh", "tp=3")["blocks"]
    assert [block["kind"] for block in blocks].count("moe") == 1
    want = jax_experts.gathered_experts(x, *weights)
    for target in ("cpu", "cuda"):
        assert_close(run(model, "--mesh", "tp=3", "--target", target), want)
    assert_close(run_lowered(model, 3), want)


@pytest.mark.parametrize("mix", jax_experts.MIXES)
def test_experts_that_top_k_chooses(mix, tmp_path):
    function = partial(jax_experts.experts, jax_experts.MIXES[mix])
    arguments = models.normal((5, 24), (24, 4), (4, 24, 30), (4, 30, 24))
    model = write(tmp_path, function, arguments)
    model.write_text(jax.jit(function).lower(*arguments).as_text())
    assert plan_of(model, tmp_path, "--mesh", "tp=3")["collectives"]["all_reduce"] == 1
    for target in ("cpu", "cuda"):
        assert_close(run(model, "--mesh", "tp=3", "--target", target), function(*arguments))


@pytest.mark.parametrize("has_constants", [False, True])
@pytest.mark.parametrize(
    "experts",
    [jax_experts.expert_by_expert, jax_experts.stacked_experts, jax_experts.dispatched_experts,
     jax_experts.experts_in_groups, jax_experts.experts_added_back, jax_experts.experts_with_shares,
     jax_experts.masked_experts],
)  # fmt: skip
def test_experts_with_a_matmul_each_share_one_all_reduce(experts, has_constants, tmp_path):
    def layers(x, *own):
        for _ in range(2):
            x = experts(models.rms(x, 1), *own or weights)
        return x

    x, *weights = models.normal((5, 24), (24, 4), (4, 24, 30), (4, 30, 24))
    model = write(tmp_path, layers, [x] if has_constants else [x, *weights])
    assert call("kerf-opt", model, "--kerf-raise").stdout.count("rms_norm") == 2
    plan = plan_of(model, tmp_path, "--mesh", "tp=3")
    blocks = [block for block in plan["blocks"] if block["kind"] == "mlp"]
    assert blocks and all(block["strategy"] == "column_row" for block in blocks)
    assert plan["collectives"]["all_reduce"] == 2
    for target in ("cpu", "cuda"):
        assert_close(run(model, "--mesh", "tp=3", "--target", target), layers(x))
    assert_close(run_lowered(model, 3), layers(x))


@pytest.mark.parametrize("name", jax_experts.GATES)
def test_any_gate_lets_experts_with_biases_share_one_all_reduce(name, tmp_path):
    function = partial(jax_experts.gated_experts, jax_experts.GATES[name])
    arguments = models.normal((5, 24), (24, 4), (4, 24, 30), (4, 30, 24), (4, 24))
    model = write(tmp_path, function, arguments)
    assert plan_of(model, tmp_path, "--mesh", "tp=3")["collectives"]["all_reduce"] == 1
    for target in ("cpu", "cuda"):
        assert_close(run(model, "--mesh", "tp=3", "--target", target), function(*arguments))


@pytest.mark.parametrize(
    ("dtype", "weight", "factor"),
    [
        (np.float16, 256, lambda s: 8),
        (np.float16, 256, lambda s: 8 * jax.nn.sigmoid(s)),
        (np.float32, 1, lambda s: 1e38),
    ],
)
def test_terms_that_cancel_do_not_overflow(dtype, weight, factor, tmp_path):
    def branches(x, scores, up, down):
        first, second = (jax.nn.relu(x @ up[n]) @ down[n] for n in range(2))
        return first * factor(scores) + second

    down = np.ones((2, 6, 16))
    down[0, :2], down[0, 2:] = 2 * weight, -weight
    arguments = [np.ones((2, 16)), np.full((2, 1), 20), np.ones((2, 16, 6)), down]
    model = write(tmp_path, branches, [x.astype(dtype) for x in arguments])
    assert (run(model, "--mesh", "tp=3", "--target", "cuda") == 6 * 16).all()


@pytest.mark.parametrize("name", jax_experts.INFINITE_FACTORS)
def test_an_infinite_factor_multiplies_the_whole_sum(name, tmp_path):
    def branches(x, scores, up, down):
        first, second = (jax.nn.silu(x @ up[n]) @ down[n] for n in range(2))
        return jax_experts.INFINITE_FACTORS[name](scores) * first + second

    x, *weights = models.normal((4, 24), (2, 24, 30), (2, 30, 24))
    arguments = [x, np.float32([[0], [0.5], [0], [0.5]]), *weights]
    want = branches(*map(jnp.asarray, arguments))
    assert np.isinf(want).any() and not np.isnan(want).any()
    got = run(write(tmp_path, branches, arguments), "--mesh", "tp=3")
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [*jax_experts.ADAPTERS, "apart"])
def test_adapters_keep_the_heads_balanced(name, tmp_path):
    def project(x, w, a, b):
        return (
            x @ w + 0.5 * (x @ a @ b)
            if name == "apart"
            else x @ jax_experts.ADAPTERS[name](w, a, b)
        )

    function, arguments = jax_experts.adapted(project)
    model = write(tmp_path, function, arguments)
    plan = plan_of(model, tmp_path, "--mesh", "tp=8")
    # The first factor of an adapter beside a row-parallel linear is one too.
    count = 4 if name == "apart" else 2
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": count}
    assert_balanced(plan)
    for target in ("cpu", "cuda"):
        assert_close(run(model, "--mesh", "tp=3", "--target", target), function(*arguments))
    assert_close(run_lowered(model, 3), function(*arguments))


@pytest.mark.parametrize("shape", [None, "b, t, _"])
def test_adapters_in_a_scan_keep_the_heads_balanced(shape, tmp_path):
    layer, (x, *weights) = jax_experts.adapted(lambda x, w, a, b: x @ (w + a @ b))

    def layers(x, *stacks):
        return jax.lax.scan(lambda y, own: (layer(y, *own), None), x, stacks)[0]

    arguments = [x, *(np.stack([w, -w / 2]) for w in weights)]
    model = write(tmp_path, layers, arguments, first_shape=shape)
    plan = plan_of(model, tmp_path, "--mesh", "tp=8")
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": 4}
    for block in plan["blocks"][::2]:
        assert_balanced({"blocks": [block]})
    assert_close(run(model, "--mesh", "tp=3"), layers(*arguments))


def test_layers_that_share_merged_adapters_keep_the_heads_balanced(tmp_path):
    layer, arguments = jax_experts.adapted(lambda x, w, a, b: x @ (w + a @ b))

    def layers(x, *weights):
        return layer(layer(x, *weights), *weights)

    model = write(tmp_path, layers, arguments)
    plan = plan_of(model, tmp_path, "--mesh", "tp=8")
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": 4}
    for block in plan["blocks"][::2]:
        assert_balanced({"blocks": [block]})
    assert_close(run(model, "--mesh", "tp=3"), layers(*arguments))
