"""Checkpoints in each published layout, and --quantize."""

import itertools
import json
import shutil
from functools import cache

import layouts
import pytest
import reference
import torch
from cases import EXPORTED, INT4, LAYOUTS, MODELS, QUANTIZABLE, SHARD, Case, compressed
from conftest import BIN, call, edit_json, edit_weights, plan_of, refusal
from safetensors.torch import load_file

import kerf

# At these sizes, three and seven ranks cut groups, and seven also cut packed words.
CASES = [Case(1, "bf16"), Case(3, longest_prompt=70), Case(7), Case(2, "f16", longest_prompt=70),
         Case(2, dp=2, compile_flags=(SHARD, "--expert-parallel"))]  # fmt: skip
DOWN = "model.layers.1.mlp.down_proj."
GPTQ = LAYOUTS["gptq-reordered"]


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    @cache
    def save(model, layout):
        folder = tmp_path_factory.mktemp(layout)
        config = (QUANTIZABLE | MODELS | EXPORTED)[model] | {"quantization_config": LAYOUTS[layout]}
        reference.save_checkpoint(config, folder)
        return folder

    return save


@pytest.fixture
def copy_of(quantized, tmp_path):
    return lambda layout: shutil.copytree(quantized("dense", layout), tmp_path / "model")


def agrees(compiled, folder, case=None):
    reference.check_run(reference.load(folder), case or Case(1), [BIN / "kerf-run", compiled])


def merges_to(compiled, folder, tmp_path):
    call("kerf-merge", compiled, "-o", tmp_path / "merged")
    before, after = (load_file(own / "model.safetensors") for own in (folder, tmp_path / "merged"))

    def content(tensor):
        return tensor.dtype, tensor.shape, bytes(tensor.reshape(-1).view(torch.uint8).numpy())

    assert {n: content(t) for n, t in after.items()} == {n: content(t) for n, t in before.items()}


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES, ids=Case.name)
@pytest.mark.parametrize("model", QUANTIZABLE)
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "mxfp4"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_each_layout_runs_packed_and_merges(
    target, layout, model, case, quantized, bundle, tmp_path
):
    folder = quantized(model, layout)
    if model == "experts" and case.dtype != "f32":  # No expert can be left out by rounding.
        folder = shutil.copytree(folder, tmp_path / "model")
        for config in folder.rglob("config.json"):
            edit_json(config, num_experts_per_tok=QUANTIZABLE[model]["num_experts"])
    compiled = bundle(folder, *case.compile_arguments(target), "--pack")
    agrees(compiled, folder, case)
    merges_to(compiled, folder, tmp_path)


@pytest.mark.parametrize(
    ("model", "layout", "target"),
    [("experts", "awq", "cpu"), ("dense", "gptq-reordered", "cuda"), ("experts", "nvfp4", "cuda"),
     ("glm4-moe", "packed-int4", "cpu"), ("deepseek-v3", "packed-int4", "cuda"),
     ("deepseek-v3", "fp8-by-row", "cpu"), ("gpt-oss-mxfp4", "mxfp4", "cpu"),
     ("gpt2", "gptq-reordered", "cpu")],
)  # fmt: skip
def test_the_export_reads_them_too(model, layout, target, quantized, tmp_path):
    folder, compiled = quantized(model, layout), tmp_path / "bundle"
    plan = kerf.compile(folder, compiled, mesh={"tp": 3}, target=target, dtype="f32", pack=True,
                        frontend="export")  # fmt: skip
    agrees(compiled, folder)
    merges_to(compiled, folder, tmp_path)
    if layout in ("awq", "nvfp4", "mxfp4"):  # The config alone says as much.
        alone = kerf.compile(folder / "config.json", mesh={"tp": 3}, dtype="f32", frontend="export")
        assert alone["weights"] == plan["weights"]


def test_llama4_experts_may_be_stored_as_linears(checkpoint, tmp_path):
    def take_apart(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            experts, _, kind = name.rpartition(".")
            stack = tensors.pop(name).mT
            parts = {"gate_proj": 0, "up_proj": 1} if kind == "gate_up_proj" else {kind: 0}
            for index, (part, place) in itertools.product(range(len(stack)), parts.items()):
                matrix = stack[index].chunk(len(parts))[place]
                tensors[f"{experts}.{index}.{part}.weight"] = matrix.contiguous().clone()

    folder = shutil.copytree(checkpoint("llama4"), tmp_path / "model")
    edit_weights(folder, take_apart)
    reference.quantize(folder, LAYOUTS["packed-int4"])
    kerf.compile(folder, tmp_path / "split", mesh={"tp": 3}, dtype="f32")

    def join(tensors):
        for name, whole in list(load_file(checkpoint("llama4") / "model.safetensors").items()):
            if ".experts." in name:
                experts, _, kind = name.rpartition(".")
                parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
                own = [
                    [f"{experts}.{at}.{part}.weight" for part in parts] for at in range(len(whole))
                ]
                matrices = [torch.cat([tensors.pop(part) for part in names]).T for names in own]
                tensors[name] = torch.stack(matrices)

    edit_weights(folder / "exact", join)
    agrees(tmp_path / "split", folder)


def test_a_rank_holds_its_share_of_the_file(quantized, tmp_path):
    folder = quantized("dense", "awq")
    stored = load_file(folder / "model.safetensors")
    plan = plan_of(folder, tmp_path, "--dtype", "f32")
    assert plan["ranks"][0]["weight_bytes"] == sum(tensor.nbytes for tensor in stored.values())
    assert {name: weight["shape"] for name, weight in plan["weights"].items()} == {
        name: list(tensor.shape) for name, tensor in stored.items()
    }


@pytest.mark.parametrize(
    ("width", "ends"), [(3328, [1152, 2304, 3328]), (3200, [1088, 2176, 3200])]
)
def test_cuts_are_at_the_edges_of_groups_unless_that_costs_balance(width, ends, tmp_path):
    config = QUANTIZABLE["dense"] | {"intermediate_size": width, "num_hidden_layers": 1}
    (tmp_path / "c.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "awq"}})
    )
    weights = plan_of(tmp_path / "c.json", tmp_path, "--mesh", "tp=3")["weights"]
    assert [
        rank[0][0][1] for rank in weights["model.layers.0.mlp.down_proj.qweight"]["ranks"]
    ] == ends


@pytest.mark.parametrize(
    ("layout", "file", "content"),
    [("gptq-reordered", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
     ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
     ("nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})],
)  # fmt: skip
def test_the_settings_may_be_in_a_file_of_their_own(layout, file, content, copy_of, bundle):
    folder = copy_of(layout)
    edit_json(folder / "config.json", quantization_config=None)
    (folder / file).write_text(json.dumps(content), "utf-8-sig")
    agrees(bundle(folder, "--mesh", "tp=2", "--dtype", "f32"), folder)


def test_layers_may_have_layouts_of_their_own_or_none(copy_of, bundle):
    folder = copy_of("gptq-reordered")
    own = {"bits": 8, "group_size": 16}
    stored, values = layouts.write(GPTQ | own, DOWN + "weight", (64, 176), 0.1)
    exact = load_file(folder / "exact/model.safetensors")

    def mix(tensors):
        tensors |= {name: tensor.contiguous() for name, tensor in stored.items()}
        for name in [
            name for name in tensors if "0.self_attn.k_proj." in name and "bias" not in name
        ]:
            del tensors[name]
        tensors |= {name: t.clone() for name, t in exact.items() if "0.self_attn.k_proj." in name}

    edit_weights(folder, mix)
    edit_weights(folder / "exact", lambda tensors: tensors.update({DOWN + "weight": values}))
    edit_json(
        folder / "config.json", quantization_config=GPTQ | {"dynamic": {r"+:.*\.1\.mlp\.down": own}}
    )
    agrees(bundle(folder, "--mesh", "tp=3", "--dtype", "f32"), folder)


def test_the_most_specific_target_decides(copy_of, bundle):
    folder, table = copy_of("packed-int4"), "model.embed_tokens.weight"
    other = compressed("pack-quantized", **INT4 | {"group_size": 16}, symmetric=False)
    written = [
        layouts.write(other, *own)
        for own in [(DOWN + "weight", (64, 176), 0.1), (table, (83, 64), 1)]
    ]

    def replace(tensors):
        del tensors[table]
        tensors |= {name: part.contiguous() for own in written for name, part in own[0].items()}

    edit_weights(folder, replace)
    exact = {DOWN + "weight": written[0][1], table: written[1][1]}
    edit_weights(folder / "exact", lambda tensors: tensors.update(exact))
    groups = {
        "a": LAYOUTS["packed-int4"]["config_groups"]["all"] | {"targets": ["re:.*_proj", "Linear"]},
        "b": other["config_groups"]["all"] | {"targets": [DOWN[:-1], "Embedding"]},
    }
    settings = other | {"config_groups": groups, "ignore": ["re:.*(?<!mlp)gate"]}
    edit_json(folder / "config.json", quantization_config=settings)
    agrees(bundle(folder, "--mesh", "tp=3", "--dtype", "f32", "--pack"), folder)


@pytest.mark.parametrize(
    ("layout", "change", "words"),
    [("awq", lambda t: t.pop(DOWN + "scales"), f"has no tensor {DOWN}scales"),
     ("awq", lambda t: t.pop(DOWN + "qzeros"), f"has no tensor {DOWN}qzeros"),
     ("awq", lambda t: t.pop(DOWN + "qweight"), f"has no tensor {DOWN}qweight"),
     ("awq", lambda t: t.update({DOWN + "scales": t[DOWN + "scales"].T.contiguous()}),
      f"{DOWN}scales has shape [64, 6], but the model needs [6, 64]"),
     ("awq", lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(176)}),
      "act.scales holds scales that the model does not apply"),
     ("gptq-reordered", lambda t: t.pop(DOWN + "g_idx"), f"has no tensor {DOWN}g_idx"),
     ("gptq-8", lambda t: t[DOWN + "g_idx"].__setitem__(0, 1), "g_idx puts input 0 in group 1"),
     ("packed-int4", lambda t: t.update({DOWN + "weight_zero_point": torch.full((8, 6), 7).int()}),
      "weight_zero_point holds zero points"),
     ("nvfp4", lambda t: t.pop(DOWN + "weight_scale_2"), f"has no tensor {DOWN}weight_scale_2"),
     ("packed-int4", lambda t: t.update({DOWN + "weight_packed": t[DOWN + "weight_packed"].long()}),
      "has type I64, but the model takes it as I32")],
    ids=lambda value: value[-16:] if isinstance(value, str) else "",
)  # fmt: skip
def test_a_wrong_tensor_is_named_at_compile_and_at_load(
    layout, change, words, copy_of, bundle, tmp_path
):
    folder = copy_of(layout)
    compiled = bundle(folder, "--mesh", "tp=2")
    edit_weights(folder, change)
    assert words in refusal("kerf-run", compiled, "--tokens", 1)
    assert words in refusal("kerf-compile", folder, "-o", tmp_path / "other")


def test_weights_in_the_other_gptq_format_are_refused(copy_of, bundle):
    folder = copy_of("gptq-8")
    compiled = bundle(folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    (folder / "config.json").write_text(json.dumps(config))
    assert "has the format gptq_v2" in refusal("kerf-run", compiled, "--tokens", 1)


@pytest.mark.parametrize(
    ("layout", "name", "value", "words"),
    [("awq", "scales", float("inf"), "NaN or infinity"),
     ("gptq-reordered", "g_idx", 6, "the group 6"),
     ("nvfp4", "weight_scale", float("nan"), "NaN"),
     ("nvfp4", "weight_scale_2", float("nan"), "the factor"),
     ("fp8-e8m0", "weight_scale_inv", float("nan"), "NaN"),
     ("packed-nvfp4", "weight_global_scale", 0.0, "the factor 0")],
)  # fmt: skip
def test_a_number_that_no_sound_file_has_is_named(layout, name, value, words, copy_of, bundle):
    def spoil(tensors):
        tensor = tensors[DOWN + name]
        tensors[DOWN + name] = torch.full(tensor.shape, value).to(tensor.dtype)

    folder = copy_of(layout)
    edit_weights(folder, spoil)
    assert f"{DOWN}{name} holds {words}" in refusal("kerf-run", bundle(folder), "--tokens", 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
     ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
     ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
     ({"quantization_config": {"bits": 4}}, "the layout is unknown"),
     ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
     ({"quantization_config": GPTQ | {"bits": 3}}, "bits is 3"),
     ({"quantization_config": GPTQ | {"checkpoint_format": "marlin"}}, "marlin"),
     ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, "4_AWQ"),
     ({"quantization_config": LAYOUTS["int8"] | {"transform_config": {"config_groups": {"R": 1}}}},
      "rotations")],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
@pytest.mark.parametrize("family", ["llama", "olmo"])
def test_other_layouts_are_refused_by_name(family, settings, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | settings))
    with pytest.raises(kerf.KerfError, match=f"{words}.*Use a checkpoint in AWQ"):
        kerf.compile(tmp_path)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").touch()
    for model in (tmp_path / "model.gguf", tmp_path):
        assert "not read GGUF. Use a checkpoint in" in refusal(
            "kerf-compile", model, "-o", tmp_path / "b"
        )


def decoded(tensors, name):
    """From compressed-tensors' definition."""
    scales = tensors[f"{name}_scale"].double()
    if name in tensors:
        return tensors[name].double() * scales, scales
    rows, columns = tensors[f"{name}_shape"][-2:].tolist()

    def nibbles(words):
        return torch.stack([words >> 4 * at & 15 for at in range(8)], -1).flatten(-2)

    zeros = nibbles(tensors[f"{name}_zero_point"].mT).mT[..., :rows, :]
    zeros, scales = (own.repeat_interleave(64, -1)[..., :columns] for own in (zeros, scales))
    return (nibbles(tensors[f"{name}_packed"])[..., :columns] - zeros) * scales, scales


@pytest.mark.parametrize("codes", ["int4", "fp8"])
@pytest.mark.parametrize(("model", "target"), [("llama-tied", "cpu"), ("mixtral", "cuda")])
def test_quantize_gives_the_nearest_codes_on_any_mesh(
    model, target, codes, checkpoint, bundle, tmp_path
):
    flags = [checkpoint(model), "--quantize", codes, "--dtype", "f32", "--target", target]
    call("kerf-merge", bundle(*flags, "--mesh", "tp=3", "--pack"), "-o", tmp_path / "merged")
    stored = load_file(tmp_path / "merged/model.safetensors")
    exact = shutil.copytree(checkpoint(model), tmp_path / "exact")

    def round_all(tensors):
        for name, tensor in tensors.items():
            is_wide = tensor.ndim == 1 or any(word in name for word in ("embed", "head", "gate."))
            assert (f"{name}_scale" not in stored) == is_wide, name
            if not is_wide:
                values, scales = decoded(stored, name)
                # The scale is rounded, which can leave the ends of the range a little outside.
                step = (
                    scales * 1.13 if codes == "int4" else (tensor.abs() / 8).maximum(scales / 512)
                )
                assert ((values - tensor).abs() <= step / 2 * 1.001).all(), name
                tensors[name] = values.float()

    edit_weights(exact, round_all)
    agrees(tmp_path / "bundle", exact)
    shutil.rmtree(tmp_path / "bundle")
    agrees(bundle(*flags, "--mesh", "tp=7"), exact)
    agrees(bundle(tmp_path / "merged", "--mesh", "tp=2", "--dtype", "f32"), exact)


@pytest.mark.parametrize("codes", ["int4", "fp8"])
@pytest.mark.parametrize("model", ["gpt2", "gpt-oss", "dbrx"])
def test_quantize_takes_transposed_weights(model, codes, checkpoint, tmp_path):
    def logits(source, **options):
        kerf.compile(source, tmp_path / "bundle", dtype="f32", **options)
        call(
            "kerf-run",
            tmp_path / "bundle",
            "--tokens",
            "5,9,2",
            "--generate",
            1,
            "--logits",
            tmp_path / "l",
        )
        return load_file(tmp_path / "l")["logits.0"].clone()

    wide, narrow = (
        logits(checkpoint(model)),
        logits(checkpoint(model), quantize=codes, mesh={"tp": 3}),
    )
    assert 1e-3 < (narrow - wide).norm() / wide.norm() < 0.5
    torch.testing.assert_close(
        logits(checkpoint(model), quantize=codes, pack=True), narrow, atol=1e-4, rtol=0
    )
    call("kerf-merge", tmp_path / "bundle", "-o", tmp_path / "merged")
    shutil.rmtree(tmp_path / "bundle")
    stored = load_file(tmp_path / "merged/model.safetensors")
    assert any("mlp." in name and name.endswith("_scale") for name in stored)
    torch.testing.assert_close(logits(tmp_path / "merged"), narrow, atol=1e-4, rtol=0)


def test_quantize_refuses_codes_and_numbers_that_are_not_finite(
    quantized, checkpoint, bundle, tmp_path
):
    assert "quantised already" in refusal(
        "kerf-compile", quantized("dense", "awq"), "--quantize", "int4"
    )
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors[DOWN + "weight"].__setitem__((3, 3), float("nan")))
    words = f"{DOWN}weight holds NaN or infinity"
    assert words in refusal(
        "kerf-compile", folder, "--quantize=fp8", "--pack", "-o", tmp_path / "b"
    )
    assert not list(tmp_path.glob("b*"))
    assert words in refusal("kerf-run", bundle(folder, "--quantize=int4"), "--tokens", 1)
