"""Models that come from transformers' own code. Here "cuda" is the host emulation."""

import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import pytest
import reference
import torch
import transformers
from architectures import SAMPLE, small_config
from cases import EXPORTED, MODELS, SHORT_STEPS, Case, cases_of
from conftest import BIN, call, edit_json, edit_weights, mpirun, plan_of, refusal
from safetensors.torch import load_file

import kerf
from kerf import cli
from kerf.frontends import export_ir

THREE = Case(3, run_flags=SHORT_STEPS)


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory):
    """From a model's name and a type to its IR."""

    @cache
    def export(name, dtype="f32"):
        file = tmp_path_factory.mktemp(name) / "model.mlir"
        words = ["export", checkpoint(name), "--frontend=export", "--dtype", dtype, "-o", file]
        assert cli.main([*map(str, words)]) == 0
        return file

    return export


def check(folder, bundle, case=THREE):
    launcher = mpirun(case.ranks()) if case.mpi else []
    reference.check_run(reference.load(folder), case, [*launcher, BIN / "kerf-run", bundle])


def saved(tmp_path, config, **saving):
    reference.save_checkpoint(config, tmp_path / "model", **saving)
    return tmp_path / "model"


def config_file(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path / "config.json"


@pytest.mark.parametrize("kind", SAMPLE)
def test_every_op_that_an_export_has(kind, tmp_path, bundle):
    folder, file = saved(tmp_path, small_config(kind)), tmp_path / "model.mlir"
    assert cli.main(["export", str(folder), "--frontend=export", "-o", str(file)]) == 0
    for target, case in (("cpu", Case(3, pp=2, run_flags=SHORT_STEPS)), ("cuda", Case(2))):
        check(folder, bundle(file, "--weights", folder, *case.compile_arguments(target)), case)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for name in EXPORTED for case in cases_of(name)],
    ids=lambda value: value if isinstance(value, str) else value.name(),
)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_every_axis(target, name, case, checkpoint, exported, bundle):
    flags = case.compile_arguments(target)
    # On IR, that option would also narrow what the model computes in f32.
    flags = [word for word in flags if word not in ("--dtype", case.dtype)]
    compiled = bundle(exported(name, case.dtype), "--weights", checkpoint(name), *flags)
    check(checkpoint(name), compiled, case)


@pytest.mark.parametrize("name", MODELS)
def test_the_export_equals_the_importer(name, checkpoint, exported, bundle, tmp_path):
    folder = checkpoint(name)
    want = plan_of(folder, tmp_path, "--mesh=tp=3")
    compiled = bundle(exported(name), "--mesh=tp=3", "--weights", folder)
    got = json.loads((compiled / "plan.json").read_text())
    assert got["collectives"] == want["collectives"]
    assert got["weights"].keys() == want["weights"].keys()
    check(folder, compiled)


@pytest.mark.parametrize("name", ["llama-tied", "gemma2", "gpt2"])
def test_the_export_reaches_the_importers_kernels(name, checkpoint, exported, tmp_path):
    def kernels(file):
        passes = ["--kerf-auto-shard=tp=2", "--kerf-lower"]
        words = call("kerf-opt", file, *passes).stdout.split()
        return sorted(w for w in words if w in ("kerf_rt.linear", "kerf_rt.norm", "kerf_rt.rotary"))

    call("kerf-translate", "--import-hf", checkpoint(name), "-o", tmp_path / "imported.mlir")
    assert kernels(exported(name)) == kernels(tmp_path / "imported.mlir") != []


@pytest.mark.parametrize(
    "config",
    [MODELS["llama-biased"] | {"hidden_act": "relu2"},
     MODELS["mistral"] | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}],
    ids=["activation", "dynamic"],
)  # fmt: skip
def test_a_setting_that_an_importer_refuses_goes_to_the_export(config, tmp_path):
    folder = saved(tmp_path, config)
    with pytest.raises(kerf.KerfError):
        kerf.compile(folder, frontend="importer")
    kerf.compile(folder, tmp_path / "bundle", mesh={"tp": 3})
    check(folder, tmp_path / "bundle")


def test_a_model_that_takes_images_is_its_language_model(tmp_path):
    """The prompts have the image token, for which the model looks up its padding token."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = dict(model_type="gemma4", text_config=small_config("gemma4_text"), vision_config=sizes)
    folder = saved(tmp_path, config | {"image_token_id": 7, "video_token_id": 100})
    plan = kerf.compile(folder, tmp_path / "bundle", mesh={"tp": 3})
    assert plan["blocks"][0]["strategy"] == "vocabulary"
    check(folder, tmp_path / "bundle", Case(3, longest_prompt=300))


@pytest.mark.parametrize("kind", ["deepseek_v2", "phimoe"])
def test_rotary_encodings_are_found_in_16_bits(kind, tmp_path):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 20, "rope_theta": 50.0}
    rope |= dict.fromkeys(["short_factor", "long_factor"], [1.5] * 8)
    rope |= dict.fromkeys(["short_mscale", "long_mscale"], 1.25)
    settings = {"rope_parameters": rope} if kind == "phimoe" else {}
    folder = saved(tmp_path, small_config(kind, **settings))
    assert "kerf.rotary" in export_ir(folder, "export", "bf16")
    kerf.compile(folder, tmp_path / "bundle", mesh={"tp": 3})
    check(folder, tmp_path / "bundle")


def test_a_bundle_that_ties_its_head_takes_either_name_and_refuses_two_tensors(tmp_path):
    folder = saved(tmp_path, small_config("granite", tie_word_embeddings=True))
    kerf.compile(folder, tmp_path / "bundle")
    folder = shutil.copytree(folder, tmp_path / "other")
    command = ["kerf-run", tmp_path / "bundle", "--tokens=3,4,5", "--weights", folder]
    want, table = call(*command).stdout, "model.embed_tokens.weight"
    edit_weights(folder, lambda t: t.update({"lm_head.weight": t.pop(table)}))
    assert call(*command).stdout == want
    edit_weights(folder, lambda t: t.update({table: -t["lm_head.weight"]}))
    assert "different values" in refusal(*command)
    (tmp_path / "tied.mlir").write_text(export_ir(tmp_path / "model", "export", None))
    flags = ["--weights", folder, "-o", tmp_path / "bundle"]
    assert "different values" in refusal("kerf-compile", tmp_path / "tied.mlir", *flags)


def test_a_packed_bundle_has_the_config_that_it_was_exported_from(checkpoint, tmp_path):
    folder = checkpoint("bloom")
    config = json.loads((folder / "config.json").read_text()) | {"layer_norm_epsilon": 0.5}
    kerf.compile(config_file(tmp_path, config), tmp_path / "bundle", weights=folder, pack=True)
    assert json.loads((tmp_path / "bundle/config.json").read_text()) == config


def test_a_config_that_is_not_valid_does_not_go_to_the_export(tmp_path):
    with pytest.raises(kerf.KerfError, match="rms_norm_eps is -1"):
        kerf.compile(config_file(tmp_path, MODELS["mistral"] | {"rms_norm_eps": -1}))


@pytest.mark.filterwarnings("ignore:the weights in")
@pytest.mark.parametrize(
    ("name", "words"), [("pytorch_model.bin", "save_pretrained"), ("model.safetensors", "git lfs")]
)
def test_weights_that_cannot_be_read_stop_only_a_bundle(name, words, tmp_path):
    config_file(tmp_path, EXPORTED["bloom"])
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert kerf.compile(tmp_path)["blocks"]
    with pytest.raises(kerf.KerfError, match=words):
        kerf.compile(tmp_path, tmp_path / "bundle")


def test_a_packed_export_needs_no_checkpoint_and_merges_back(checkpoint, tmp_path):
    original = checkpoint("gpt-oss")
    folder = shutil.copytree(original, tmp_path / "model")
    words = ["compile", folder, "--mesh", "tp=3", "--pack", "-o", tmp_path / "bundle"]
    assert cli.main([*map(str, words)]) == 0
    shutil.rmtree(folder)
    check(original, tmp_path / "bundle")
    call("kerf-merge", tmp_path / "bundle", "-o", folder)
    got, want = (load_file(own / "model.safetensors") for own in (folder, original))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("name", EXPORTED)
def test_traces_agree_across_meshes(name, checkpoint, exported, bundle, tmp_path):
    for ranks in (1, 3):
        compiled = bundle(exported(name), "--weights", checkpoint(name), f"--mesh=tp={ranks}")
        call(
            "kerf-run", compiled, "--tokens=5,9,3", "--generate=2", "--trace", tmp_path / f"{ranks}"
        )
    call("kerf-diff", tmp_path / "1", tmp_path / "3")


def test_the_engine_loads_an_exported_model(checkpoint):
    folder, prompt = checkpoint("glm4-moe"), [5, 9, 3]
    with kerf.load(folder, mesh={"tp": 2}, target="cpu") as engine:
        (tokens,) = engine.generate_ids([prompt], max_new_tokens=5, ignore_eos=True)
    logits = reference.load(folder)(torch.tensor([prompt + tokens[:-1]])).logits[0]
    assert logits[-5:].argmax(1).tolist() == tokens


def test_a_bundle_from_a_config_alone_takes_the_saved_weights(checkpoint, tmp_path):
    folder = checkpoint("glm4-moe")
    kerf.compile(folder / "config.json", tmp_path / "bundle", mesh={"tp": 3})
    command = [BIN / "kerf-run", tmp_path / "bundle", "--weights", folder]
    reference.check_run(reference.load(folder), THREE, command)


def test_a_checkpoint_in_shards_with_the_modules_own_names(tmp_path):
    saving = {"save_original_format": False, "max_shard_size": "100KB"}
    folder = saved(tmp_path, EXPORTED["glm4-moe"], **saving)
    kerf.compile(folder, tmp_path / "bundle", mesh={"tp": 3})
    check(folder, tmp_path / "bundle")


def test_a_router_stays_whole_and_the_plan_says_why(checkpoint, exported, tmp_path):
    plan = plan_of(exported("glm4-moe"), tmp_path, "--mesh=tp=3")
    assert plan["collectives"] == {"all_gather": 1, "all_reduce": 5}
    assert plan["whole"] == {"its weight is under 1/32 of a layer's": ["model.layers.1.mlp.gate"]}
    table = call("kerf-compile", exported("glm4-moe"), "--mesh=tp=3").stdout
    assert "whole on every rank: model.layers.1.mlp.gate, since" in table


@pytest.mark.parametrize(
    ("name", "key"), [("glm4-moe", "n_routed_experts"), ("llama4", "num_local_experts")]
)
def test_only_the_chosen_experts_are_computed_and_counted(name, key, tmp_path):
    def decode(experts):
        sizes = {key: experts, "intermediate_size": 2048, "moe_intermediate_size": 2048}
        file = config_file(tmp_path, EXPORTED[name] | sizes | {"hidden_size": 1024})
        kerf.compile(file, mesh={"tp": 2}, hardware="h100", prompt=1, choice_json=tmp_path / "c")
        return json.loads((tmp_path / "c").read_text())["plans"][0]["per_token_s"]

    assert decode(64) < 1.05 * decode(8)


def test_layers_that_share_a_cache_hold_it_once(tmp_path):
    def cached(shared):
        file = config_file(tmp_path, small_config("gemma4_text", num_kv_shared_layers=shared))
        return kerf.compile(file)["ranks"][0]["kv_bytes_per_token"]

    assert 2 * cached(2) == cached(0)


@pytest.mark.parametrize(
    ("config", "words"),
    [(lambda: small_config("gemma3_text", use_bidirectional_attention=True), "see later ones"),
     (lambda: {"model_type": "paligemma"}, "see later ones"),
     (lambda: small_config("llama", is_causal=False), "see later ones"),
     (lambda: small_config("rwkv"), r"request's length.*: in rwkv\.blocks\.0"),
     (lambda: MODELS["falcon-one-kv"] | {"alibi": True}, "give that type as --dtype"),
     (lambda: small_config("olmo", num_key_value_heads=3), "no multiple of its 3 key/value heads"),
     (lambda: small_config("olmo", rope_scaling={"type": "linear", "factor": 1e999}), "context"),
     (lambda: {"model_type": "t5"}, "an encoder and a decoder; run it with kerf.shard"),
     (lambda: {"model_type": "vit"}, "no causal language model"),
     (lambda: {"model_type": "new", "auto_map": {}}, "never runs the code in a model repository"),
     (lambda: small_config("olmo", hidden_size="wide"), "hidden_size"),
     (lambda: small_config("olmo", num_hidden_layers=10**6), "the limit is 4096"),
     (lambda: small_config("olmo", quantization_config={"quant_method": "hqq"}), 'is "hqq"')],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)  # fmt: skip
def test_refusals_name_the_cause(config, words, tmp_path):
    with pytest.raises(kerf.KerfError, match=words):
        kerf.compile(config_file(tmp_path, config()), tmp_path / "bundle", frontend="export")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [("zaya", "aten.conv1d across tokens: in model.layers.0.self_attn"),
     ("dbrx", r"depends on values: in transformer\.blocks\.0\.ffn\.experts")],
)  # fmt: skip
def test_code_without_a_hook_or_a_replacement_is_named(name, words, tmp_path, monkeypatch):
    monkeypatch.setattr("kerf.language.quirks.FORWARDS", {})
    with pytest.raises(kerf.KerfError, match=words):
        kerf.compile(config_file(tmp_path, EXPORTED[name]))


@pytest.mark.parametrize(
    ("layer", "config"),
    [("gemma2.modeling_gemma2.Gemma2DecoderLayer", MODELS["gemma2"]),
     ("qwen3_5.modeling_qwen3_5.Qwen3_5DecoderLayer",
      EXPORTED["qwen3.5"] | {"layer_types": ["linear_attention", "full_attention"] * 3})],
    ids=["windows", "hybrid"],
)  # fmt: skip
def test_each_kind_of_layer_is_traced_once(layer, config, monkeypatch, tmp_path):
    folder, calls = saved(tmp_path, config | {"num_hidden_layers": 6}), []
    layer = resolve_name(f"transformers.models.{layer}")
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    kerf.compile(folder, tmp_path / "bundle", frontend="export", mesh={"tp": 3})
    assert len(calls) == 2
    check(folder, tmp_path / "bundle")


def test_an_unknown_argument_of_a_hook_is_refused(monkeypatch, tmp_path):
    attention = transformers.models.olmo.modeling_olmo.OlmoAttention
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *a, **k: forward(*a, **k, novelty=2))
    with pytest.raises(kerf.KerfError, match="with novelty.*: in model.layers.0.self_attn"):
        kerf.compile(config_file(tmp_path, small_config("olmo")))


def test_a_repositorys_code_is_never_run(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("bloom"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(
        folder / "config.json", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}
    )
    assert kerf.compile(folder)["blocks"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda t, name: t.pop(name), "experts"),
     (lambda t, name: t.update({name: t[name][:5]}), "shape")],
    ids=["missing", "misshapen"],
)  # fmt: skip
@pytest.mark.parametrize("expert", [0, 7])
def test_a_damaged_expert_is_named(change, words, expert, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("glm4-moe"), tmp_path / "model")
    edit_weights(folder, lambda t: change(t, f"model.layers.1.mlp.experts.{expert}.up_proj.weight"))
    with pytest.raises(kerf.KerfError, match=words):
        kerf.compile(folder, tmp_path / "bundle")


def test_without_pytorch_only_the_export_is_refused(checkpoint):
    program = "import sys; sys.modules['torch'] = None; import kerf.cli; sys.exit(kerf.cli.main())"

    def compile_model(name):
        command = [sys.executable, "-c", program, "compile", checkpoint(name)]
        return subprocess.run(
            command, capture_output=True, text=True, cwd=Path(kerf.__path__[0]).parent
        )

    assert compile_model("mistral").returncode == 0
    refused = compile_model("bloom")
    assert refused.returncode == 1 and "pip install 'kerf[torch]'" in refused.stderr
    assert "kerf compile" in refusal("kerf-compile", checkpoint("bloom"))
