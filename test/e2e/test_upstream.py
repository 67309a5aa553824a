"""StableHLO from JAX in, and linalg out."""

import json
import math
import re
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import jax_experts
import jax_models as models
import jax_ops as ops
import numpy as np
import pytest
import reference
import torch
from conftest import BIN, call, mpirun, plan_of
from jax_runs import HERE, assert_balanced, assert_close, run, run_lowered, write
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_tensors
from safetensors.torch import save_file as save_tensors

from kerf import cli


@pytest.mark.sampled(count=20)
@pytest.mark.parametrize("seed", range(220))
def test_every_spelling_gets_balanced_heads_and_two_all_reduces(seed, tmp_path):
    how = models.spelling(seed)
    function, arguments = models.transformer(how)
    model = write(tmp_path, function, arguments, how.is_generic)
    raised = call("kerf-opt", model, "--kerf-raise").stdout
    norm = "layer_norm" if "layer" in how.norm.__name__ else "rms_norm"
    assert raised.count(f"kerf.{norm} ") >= 2 and "kerf.reduce" not in raised, how
    assert raised.count("kerf.rotate") == 2 and raised.count("kerf.sdpa") == 1, how
    ranks = 8 if how.heads == 28 else 3
    plan = plan_of(model, tmp_path, "--mesh", f"tp={ranks}")
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": 2}, how
    (attention,) = (block for block in plan["blocks"] if block["kind"] == "attention")
    counts = [rank["heads"][1] - rank["heads"][0] for rank in attention["ranks"]]
    assert max(counts) == math.ceil(how.heads / ranks), how
    target = "cuda" if seed % 4 == 0 else "cpu"
    assert_close(run(model, "--mesh", "tp=3", "--target", target), function(*arguments))


@pytest.mark.sampled(count=8)
@pytest.mark.parametrize("seed", range(55))
def test_a_dynamic_batch_and_length_change_nothing(seed, tmp_path):
    how = models.spelling(seed)
    function, arguments = models.transformer(how)
    shape = ["t, _", "_, t, _", "b, t, _"][sum(how.batch)]
    model = write(tmp_path, function, arguments, how.is_generic, shape)
    plan = plan_of(model, tmp_path, "--mesh", "tp=3")
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": 2}, how
    (attention,) = (block for block in plan["blocks"] if block["kind"] == "attention")
    counts = [rank["heads"][1] - rank["heads"][0] for rank in attention["ranks"]]
    assert max(counts) == math.ceil(how.heads / 3), how
    assert_close(run(model, "--mesh", "tp=3"), function(*arguments))
    if seed % 4 == 0:
        assert_close(run_lowered(model, 3), function(*arguments))


@pytest.mark.parametrize("name", models.VARIATIONS)
def test_other_masks_repeats_and_norms(name, tmp_path):
    how = models.spelling(0)
    vars(how).update(heads=28, kv_heads=4, batch=(2,), **models.VARIATIONS[name])
    function, arguments = models.transformer(how)
    model = write(tmp_path, function, arguments)
    raised = call("kerf-opt", model, "--kerf-raise").stdout
    assert "kerf.reduce mean" not in raised and "sdy" not in raised
    assert [raised.count(op) for op in ("kerf.rotate", "kerf.sdpa")] == [2, 1]
    assert raised.count("_norm ") == 2 + 2 * how.norms_heads
    assert_balanced(plan_of(model, tmp_path, "--mesh", "tp=8"))
    want = function(*arguments)
    for target in ("cpu", "cuda"):
        assert_close(run(model, "--mesh", "tp=3", "--target", target), want)
    assert_close(run_lowered(model, 1), want)


@pytest.mark.sampled(count=6)
@pytest.mark.parametrize("shape", [None, "b, t, _"])
@pytest.mark.parametrize("layout", ["repeated", "kgts", "tkgs"])
@pytest.mark.parametrize("name", models.WEIGHINGS)
def test_attention_that_is_no_sdpa_is_balanced_too(name, layout, shape, tmp_path):
    how = models.spelling(0)
    attend = models.in_any_layout(models.WEIGHINGS[name], layout)
    vars(how).update(heads=28, kv_heads=4, batch=(2,), attend=attend)
    function, arguments = models.transformer(how)
    model = write(tmp_path, function, arguments, first_shape=shape)
    plan = plan_of(model, tmp_path, "--mesh", "tp=8")
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": 2}
    assert_balanced(plan)
    want = function(*arguments)
    for target in ("cpu", "cuda"):
        assert_close(run(model, "--mesh", "tp=3", "--target", target), want)
    assert_close(run_lowered(model, 3), want)


@pytest.mark.parametrize("attend", [models.in_two_parts, models.with_one_query, models.in_pages])
def test_other_layouts_of_attention_are_balanced(attend, tmp_path):
    how = models.spelling(0)
    vars(how).update(heads=28, kv_heads=4, batch=(2,), attend=attend)
    function, arguments = models.transformer(how)
    model = write(tmp_path, function, arguments)
    assert_balanced(plan_of(model, tmp_path, "--mesh", "tp=8"))
    assert_close(run(model, "--mesh", "tp=3"), function(*arguments))
    assert_close(run_lowered(model, 1), function(*arguments))


@pytest.mark.parametrize("norm", models.NORMS)
@pytest.mark.parametrize("attend", [models.built_in, models.in_groups])
def test_a_norm_of_each_head_after_attention_keeps_them_balanced(attend, norm, tmp_path):
    how, (gain,) = models.spelling(0), models.normal(models.SIZE)
    vars(how).update(heads=28, kv_heads=4, batch=(2,), attend=lambda *x: norm(attend(*x), gain))
    function, arguments = models.transformer(how)
    model = write(tmp_path, function, arguments)
    assert_balanced(plan_of(model, tmp_path, "--mesh", "tp=8"))
    assert_close(run(model, "--mesh", "tp=3"), function(*arguments))


@pytest.mark.parametrize("order", [1, -1])
def test_gated_branches_of_a_deep_and_wide_model_verify(order, tmp_path):
    def model(x, gate, up, down):
        for _ in range(60):
            h = models.rms(x, 1)
            first, second, third = (jax.nn.silu(h @ up + n) @ down for n in range(3))
            x += math.prod([x, x @ gate][::order]) + math.prod([first, x][::order]) + second + third
        return x

    shapes = (2, 4096), (4096, 4096), (4096, 11008), (11008, 4096)
    given = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    (tmp_path / "model.mlir").write_text(jax.jit(model).lower(*given).as_text())
    assert plan_of(tmp_path / "model.mlir", tmp_path, "--mesh", "tp=3")["collectives"]["all_reduce"]


def test_relative_keys_keep_the_heads_apart(tmp_path):
    how = models.spelling(0)
    vars(how).update(heads=7, kv_heads=7, batch=(2,), attend=models.with_relative_keys)
    function, arguments = models.transformer(how)
    model = write(tmp_path, function, arguments)
    counts = plan_of(model, tmp_path, "--mesh", "tp=3")["collectives"]
    assert {name: n for name, n in counts.items() if n} == {"all_reduce": 2}
    assert_close(run(model, "--mesh", "tp=3"), function(*arguments))


def test_attention_on_a_grid_of_patches_is_fused(tmp_path):
    arguments = models.normal((2, 2, 3, 9), (9, 24), *[(24, 24)] * 4)
    model = write(tmp_path, models.on_a_grid, arguments)
    assert call("kerf-opt", model, "--kerf-raise").stdout.count("kerf.sdpa") == 1
    assert_close(run(model, "--mesh", "tp=3"), models.on_a_grid(*arguments))


def test_latent_attention_is_split_by_heads(tmp_path):
    arguments = models.normal((2, 5, 24), (24, 56), (24, 6), (6, 56), (24, 4), (28, 24))
    model = write(tmp_path, models.latent, arguments)
    blocks = plan_of(model, tmp_path, "--mesh", "tp=3")["blocks"]
    (ranks,) = (block["ranks"] for block in blocks if block["kind"] == "attention")
    assert [rank["heads"] for rank in ranks] == [[0, 3], [3, 5], [5, 7]]
    assert_close(run(model, "--mesh", "tp=3"), models.latent(*arguments))


def test_weights_are_masked_again_where_a_later_fill_hid_minus_infinity(tmp_path):
    def weigh(scores, sees):
        padded = jax.numpy.where(np.arange(5) > 1, jax.numpy.where(sees, scores, -np.inf), -1e9)
        return jax.numpy.where(sees, jax.nn.softmax(padded), 0)

    how = models.spelling(0)
    vars(how).update(attend=models.in_any_layout(weigh, "repeated"))
    function, arguments = models.transformer(how)
    assert_close(run(write(tmp_path, function, arguments), "--mesh", "tp=2"), function(*arguments))


@pytest.mark.parametrize("name", models.UPDATES)
def test_only_the_new_keys_of_a_returned_cache_are_gathered(name, tmp_path):
    function, arguments = models.decoding(models.UPDATES[name])
    model = write(tmp_path, function, arguments)
    assert_balanced(plan_of(model, tmp_path, "--mesh", "tp=8"))
    passes = "--kerf-raise", "--kerf-auto-shard=tp=8", "--kerf-extract-rank=rank=0"
    gathered = re.findall(
        r"all_gather.*-> tensor<(\w+)xf32>", call("kerf-opt", model, *passes).stdout
    )
    assert [math.prod(map(int, own.split("x"))) for own in gathered] == [2 * 4 * models.SIZE] * 2
    for flags in ("tp=8", "tp=3 --target cuda", "tp=5 --min-local-size 8"):
        run(model, "--mesh", *flags.split())
        for number, want in enumerate(function(*arguments)):
            assert_close(load_file(tmp_path / "out")[f"output.{number}"], want)


@pytest.mark.parametrize("shape", ["b, t, _", "b, 2 * t + 1, _"])
def test_a_length_that_is_a_sum_keeps_the_heads_balanced(shape, tmp_path):
    how = models.spelling(1)
    vars(how).update(heads=28, kv_heads=4, batch=(2,))
    layer, arguments = models.transformer(how)

    def function(x, *weights):
        return layer(jax.numpy.concatenate([x[:, :1] * 2, x, x[:, 1:]], 1), *weights)

    model = write(tmp_path, function, arguments, first_shape=shape)
    assert_balanced(plan_of(model, tmp_path, "--mesh", "tp=8"))
    assert_close(run(model, "--mesh", "tp=3"), function(*arguments))


@pytest.mark.parametrize("fill", [-1e9, -1e30])
@pytest.mark.parametrize("added", [-1e9, -3e38])
def test_a_query_that_one_mask_leaves_keys_and_the_other_none(fill, added, tmp_path):
    def mask(scores, _, sees):
        return jax.numpy.where(sees | np.eye(5, dtype=bool), scores, fill) + np.eye(5)[0] * added

    how = models.spelling(0)
    vars(how).update(attend=models.masked(mask))
    function, arguments = models.transformer(how)
    assert_close(run(write(tmp_path, function, arguments), "--mesh", "tp=2"), function(*arguments))


@pytest.mark.parametrize("norm", models.NORMS)
def test_one_token_makes_the_residual_stream_a_vector(norm, tmp_path):
    def function(x, gain, up, down):
        for _ in range(3):
            x += jax.nn.silu(norm(x, gain) @ up) @ down
        return x

    arguments = models.normal(24, 24, (24, 30), (30, 24))
    model = write(tmp_path, function, arguments)
    assert call("kerf-opt", model, "--kerf-raise").stdout.count("_norm ") == 3
    assert_close(run(model, "--mesh", "tp=3"), function(*arguments))


@pytest.mark.parametrize("norm", models.NORMS_OF_COLUMNS)
@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_features_may_come_before_the_tokens(norm, batch, tmp_path):
    function, arguments = models.in_columns(norm, batch)
    model = write(tmp_path, function, arguments)
    raised = call("kerf-opt", model, "--kerf-raise").stdout
    assert [raised.count(op) for op in ("_norm ", "kerf.sdpa", "kerf.reduce")] == [4, 2, 0]
    plan = plan_of(model, tmp_path, "--mesh", "tp=8")
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": 4}
    for block in (own["ranks"] for own in plan["blocks"] if own["kind"] == "attention"):
        assert {rank["heads"][1] - rank["heads"][0] for rank in block} == {3, 4}
    assert_close(run(model, "--mesh", "tp=3"), function(*arguments))


@pytest.mark.sampled(count=6)
@pytest.mark.parametrize("seed", range(55))
def test_a_scan_over_stacked_layers_is_sharded_as_the_layers_are(seed, tmp_path):
    how = models.spelling(seed)
    function, arguments = models.scanned(how)
    shape = ["t, _", "_, t, _", "b, t, _"][sum(how.batch)] if seed % 3 == 0 else None
    model = write(tmp_path, function, arguments, how.is_generic, shape)
    plan = plan_of(model, tmp_path, "--mesh", "tp=3")
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": 6}, how
    blocks = [block["ranks"] for block in plan["blocks"] if block["kind"] == "attention"]
    most = [max(rank["heads"][1] - rank["heads"][0] for rank in ranks) for ranks in blocks]
    assert most == [math.ceil(how.heads / 3)] * 3, how
    assert_close(run(model, "--mesh", "tp=3"), function(*arguments))
    if seed % 4 == 0:
        assert_close(run_lowered(model, 3), function(*arguments))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_outputs_of_a_scan_are_joined_once(reverse, tmp_path):
    def function(x, rows):
        return jax.lax.scan(lambda y, row: (y * row, y), x, rows, reverse=reverse)[1]

    model = write(tmp_path, function, models.normal((2, 3), (50, 3)))
    raised = call("kerf-opt", model, "--kerf-raise").stdout
    assert raised.count("kerf.concat") == 1 and "select" not in raised


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_activations_of_masked_values_are_zero(target, tmp_path):
    def function(x):
        return jnp.stack([jax.nn.sigmoid(x), jax.nn.silu(x)])

    x = np.float32([[-1e3, -1e9, -1e30, np.finfo(np.float32).min]])
    np.testing.assert_array_equal(run(write(tmp_path, function, [x]), "--target", target), 0)


def test_a_rank_holds_only_its_share_of_the_constants(tmp_path):
    x, table, up, bias, down = models.normal((2, 96), (600, 96), (96, 600), 600, (600, 96))

    def function(x):
        return jax.nn.relu((x + jnp.asarray(table)[x.argmax(-1) * 6]) @ up + bias) @ down

    model, whole = write(tmp_path, function, [x]), 3 * up.nbytes
    assert_close(run(model, "--mesh", "tp=4"), function(x))
    sizes = [file.stat().st_size for file in (tmp_path / "bundle").glob("rank-*")]
    held = [rank["weight_bytes"] for rank in plan_of(model, tmp_path, "--mesh", "tp=4")["ranks"]]
    assert len(sizes) == 4 and all(0.2 * whole < size < 0.3 * whole for size in sizes + held)


@pytest.mark.parametrize("name", jax_experts.LAYOUTS)
def test_a_rank_gets_a_part_of_each_weight(name, tmp_path):
    function, shapes = jax_experts.LAYOUTS[name]
    model = write(tmp_path, function, arguments := models.normal(*shapes))
    passes = "--kerf-raise", "--kerf-auto-shard=tp=3", "--kerf-extract-rank=rank=1"
    assert call("kerf-opt", model, *passes).stdout.count("kerf.part") == len(shapes) - 1
    assert_close(run_lowered(model, 3), function(*arguments))


def test_a_weight_of_equal_elements_takes_another_dtype(tmp_path):
    x, up = models.normal((3, 24), (24, 30))

    def function(x):
        return jnp.tanh(x @ up) @ np.full((30, 24), 0.25, np.float32)

    model = write(tmp_path, function, [x])
    call("kerf-compile", model, "--dtype", "bf16", "--mesh", "tp=2", "-o", tmp_path / "bundle")
    save_tensors({"x": torch.tensor(x).bfloat16()}, tmp_path / "in")
    call("kerf-run", tmp_path / "bundle", "--inputs", tmp_path / "in", "--outputs", tmp_path / "y")
    got = load_tensors(tmp_path / "y")["output.0"].float()
    np.testing.assert_allclose(got, function(x), atol=0.02)


def test_a_norm_waits_for_a_weight_that_is_computed_at_load(tmp_path):
    x, weight = models.normal((10, 32), (32,))

    def function(x):
        return models.rms(x, jnp.exp(weight))

    assert_close(run(write(tmp_path, function, [x]), "--target", "cuda"), function(x))


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_of_integers_sees_every_bit(descending, tmp_path):
    dice, limits = np.random.default_rng(0), np.iinfo(np.int64)
    powers = [sign * 2**n + more for sign in (1, -1) for n in range(63) for more in (-1, 0, 1)]
    keys = dice.choice([limits.min, limits.max, *powers], (3, 1024))
    with jax.enable_x64():

        def function(keys):
            return jnp.argsort(keys, descending=descending).astype(np.float32)

        model, want = write(tmp_path, function, [keys]), function(keys)
    np.testing.assert_array_equal(run(model, "--mesh", "tp=2"), want)
    np.testing.assert_array_equal(run_lowered(model, 1), want)


@pytest.mark.parametrize("name", ops.DYNAMIC_OPS)
def test_ops_with_dynamic_sizes(name, tmp_path):
    function, (x, table) = ops.DYNAMIC_OPS[name], models.normal((4, 6, 2), (7, 2))
    model = write(tmp_path, function, [x, table], first_shape="b, t, _")
    assert_close(run(model, "--mesh", "tp=2"), function(x, table))
    assert_close(run_lowered(model, 1), function(x, table))
    if name == "cumsum":  # In linalg it is a loop of a dynamic length, which is not read.
        return
    call("kerf-opt", model, "--kerf-raise", "--kerf-to-linalg", "-o", tmp_path / "linalg.mlir")
    assert_close(run(tmp_path / "linalg.mlir", "--mesh", "tp=2"), function(x, table))


@pytest.mark.parametrize("shape", [None, "n, _"])
def test_an_empty_update_changes_nothing(shape, tmp_path):
    def function(new, x, place):
        x = jax.lax.dynamic_update_slice(jax.numpy.concatenate([x, new]), new[1:, :1], (place, 0))
        return x.at[place + (new[1:, 0] > 0)].set(new[1:])

    arguments = [*models.normal((1, 2), (4, 2)), np.array(1, np.int32)]
    model = write(tmp_path, function, arguments, first_shape=shape)
    assert_close(run(model, "--mesh", "tp=1"), np.concatenate(arguments[1::-1]))


@pytest.mark.parametrize("name", ops.OPS)
def test_ops_in_and_out_again(name, tmp_path):
    arguments = [*models.normal((4, 6), (7, 6)), ops.IDS]
    want = jax.jit(ops.OPS[name])(*arguments)
    model = write(tmp_path, ops.OPS[name], arguments)
    assert_close(run(model, "--mesh", "tp=2"), want)
    assert_close(run_lowered(model, 1), want)
    call("kerf-opt", model, "--kerf-raise", "--kerf-to-linalg", "-o", tmp_path / "linalg.mlir")
    assert_close(run(tmp_path / "linalg.mlir", "--mesh", "tp=2"), want)


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("seed", range(30))
def test_fused_linalg_is_raised_again_and_runs_under_mpirun(seed, tmp_path):
    function, arguments = models.transformer(models.spelling(seed))
    plain = call(
        "kerf-opt", write(tmp_path, function, arguments), "--kerf-raise", "--kerf-to-linalg"
    )
    fuse = ["mlir-opt-22", "--linalg-fuse-elementwise-ops", "--canonicalize", "--cse"]
    subprocess.run(
        [*fuse, "-o", tmp_path / "fused.mlir"], input=plain.stdout, text=True, check=True
    )
    assert_close(run_lowered(tmp_path / "fused.mlir", 3), function(*arguments))


@pytest.mark.sampled(count=5)
@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [("llama-tied", 3, "simple-shard"), ("gpt2", 5, ""), ("gemma2", 2, ""), ("olmo2", 3, ""),
     ("neox", 1, ""), ("mixtral", 3, "expert-parallel"), ("gpt-oss", 2, ""), ("bloom", 1, ""),
     ("llama4", 1, ""), ("deepseek-v3", 3, ""), ("qwen3.5", 2, ""), ("nemotron-h", 3, ""),
     ("jamba", 2, ""), ("inkling2", 1, "")],
)  # fmt: skip
def test_a_language_model_in_linalg_gives_the_logits_of_transformers(
    family, ranks, options, checkpoint, tmp_path
):
    folder, model = checkpoint(family), tmp_path / "model.mlir"
    assert cli.main(["export", str(folder), "--dtype", "f32", "-o", str(model)]) == 0
    requests = [torch.arange(3, 40, 2), torch.arange(5, 12)]
    tensors = {name: x.float() for name, x in load_tensors(folder / "model.safetensors").items()}
    tensors["input.0"] = torch.cat(requests).int()
    tensors["input.1"] = torch.cat([torch.arange(len(own)) for own in requests]).int()
    save_file({name: x.numpy() for name, x in tensors.items()}, tmp_path / "in")
    with torch.no_grad():
        want = torch.cat([reference.load(folder)(own[None]).logits[0] for own in requests])
    assert_close(run_lowered(model, ranks, options), want.numpy())


def test_bf16_keeps_its_norms_and_its_heads_balanced(tmp_path):
    how = models.spelling(0)
    vars(how).update(heads=28, kv_heads=4, norm=models.rms, rotate=lambda x: x, has_constants=False)
    function, arguments = models.transformer(how)
    model = write(tmp_path, function, [x.astype(jax.numpy.bfloat16) for x in arguments])
    assert "algorithm" in model.read_text()
    assert call("kerf-opt", model, "--kerf-raise").stdout.count("_norm ") == 4
    assert_balanced(plan_of(model, tmp_path, "--mesh", "tp=8"))


def test_the_documented_example_matches_jax_on_three_ranks():
    root = HERE.parents[1]
    (line,) = re.findall(r"mpirun -n 3 python (.*)", (root / "docs/mlir.md").read_text())
    example = shlex.split(line)[0]
    command = [*mpirun("3"), sys.executable, root / example, BIN.parent]
    assert subprocess.check_output(command, text=True, timeout=200).count("matches JAX") == 3


def test_code_for_another_rank_ends_the_job(tmp_path):
    function, arguments = models.transformer(models.spelling(0))
    run_lowered(write(tmp_path, function, arguments), 2)
    files = [tmp_path / name for name in ("sharded.mlir", "in", "alone.npy")]
    done = subprocess.run(
        [sys.executable, HERE / "lowered.py", BIN, *files], capture_output=True, text=True
    )
    assert done.returncode and "process 0 of 1 runs the code of rank 0 of 2" in done.stderr
    assert not files[-1].exists()


def test_damaged_stablehlo_gets_a_diagnostic_and_never_a_crash(tmp_path):
    dice, variants = np.random.default_rng(0), []
    arguments = [*models.normal((4, 6), (7, 6)), ops.IDS]
    cases = [(own, arguments) for own in ops.OPS.values()]
    layer = models.transformer(models.spelling(0))
    how = models.spelling(0)
    vars(how).update(models.VARIATIONS["complex angles"] | models.VARIATIONS["constraint"])
    for function, given, *shape in [*cases, layer, (*layer, "t, _"), models.scanned(how)]:
        for is_generic in (False, True):
            text = write(tmp_path, function, given, is_generic, *shape).read_text()
            # Numbers that are in no type or name, and the names of ops.
            places = [
                *re.finditer(r"(?<=[\[ ])\d+(?=[,\]>:]| :)|(?<=stablehlo\.)\w+(?=[\" ])", text)
            ]
            for place in (places[n] for n in dice.integers(len(places), size=40)):
                others = [own[0] for own in places if own[0].isdigit() == place[0].isdigit()]
                others += ["-1", "9", str(2**62)] * 9 * place[0].isdigit()
                variants.append(text[: place.start()] + dice.choice(others) + text[place.end() :])
    (tmp_path / "all.mlir").write_text("\n// -----\n".join(variants))
    passes = "--kerf-raise", "--kerf-auto-shard=tp=2", "--kerf-verify-sharding", "--kerf-to-linalg"
    done = call("kerf-opt", tmp_path / "all.mlir", "--split-input-file", *passes, status=1)
    assert done.stderr.count("stays as it is") > 100
    assert not re.search(r"error: 'kerf\.(?!weight)", done.stderr), json.dumps(done.stderr[-2000:])


def test_a_slice_with_strides_is_inserted(tmp_path):
    (model := tmp_path / "model.mlir").write_text("""
func.func @main(%x: tensor<3x8x9xf32>, %new: tensor<2x3x2xf32>) -> tensor<3x8x9xf32> {
  %0 = tensor.insert_slice %new into %x[1, 1, 4] [2, 3, 2] [1, 3, 4]
      : tensor<2x3x2xf32> into tensor<3x8x9xf32>
  return %0 : tensor<3x8x9xf32>
}""")
    x, new = models.normal((3, 8, 9), (2, 3, 2))
    save_file({"input.0": x, "input.1": new}, tmp_path / "in")
    x[1:, 1::3, 4::4] = new
    np.testing.assert_array_equal(run(model, "--mesh", "tp=1"), x)
