"""Checkpoints in the forms that people have. Here "cuda" is the host emulation."""

import json
import shutil

import pytest
import reference
import torch
from cases import FP8, MODELS, Case
from conftest import BIN, call, edit_json, edit_weights, plan_of, refusal
from safetensors.torch import load_file, save_file

UP = "model.layers.0.mlp.experts.3.up_proj.weight"
HEAD = "lm_head.weight"


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / "model")


@pytest.fixture
def agrees(bundle):
    def check(folder, model=None, *flags):
        compiled = bundle(folder, "--mesh", "tp=3", "--dtype", "f32", *flags)
        reference.check_run(reference.load(model or folder), Case(3), [BIN / "kerf-run", compiled])

    return check


@pytest.mark.parametrize("name", MODELS)
def test_a_config_of_old_keys_that_leaves_the_rest_to_defaults(name, checkpoint, tmp_path):
    """MODELS has such configs. What transformers saves for them has every key, in its new form."""
    (tmp_path / "old.json").write_text(json.dumps(MODELS[name]))
    shutil.copy(checkpoint(name) / "config.json", tmp_path / "new.json")
    old, new = (
        call("kerf-translate", "--import-hf", tmp_path / file).stdout
        for file in ("old.json", "new.json")
    )
    assert old == new


@pytest.mark.parametrize("family", sorted({config["model_type"] for config in MODELS.values()}))
def test_defaults_are_those_of_transformers(family, tmp_path):
    config = reference.transformers.AutoConfig.for_model(family)
    (tmp_path / "full.json").write_text(config.to_json_string(use_diff=False))
    (tmp_path / "bare.json").write_text(json.dumps({"model_type": family}))
    full, bare = (
        call("kerf-translate", "--import-hf", tmp_path / file).stdout
        for file in ("full.json", "bare.json")
    )
    assert full == bare


@pytest.mark.parametrize(
    ("name", "changes"),
    [("neox", dict(use_parallel_residual=False, attention_bias=False, tie_word_embeddings=True)),
     ("neox", dict(rotary_pct=0.33, rope_scaling={"type": "linear", "factor": 2.0})),
     ("falcon-one-kv", dict(multi_query=False, parallel_attn=False, bias=True)),
     ("falcon-grouped", dict(num_ln_in_parallel_attn=1, quantization_config=None)),
     ("gemma2", dict(attn_logit_softcapping=None, final_logit_softcapping=None)),
     ("qwen3-yarn", dict(rope_scaling={"type": "yarn", "factor": 3.0, "beta_fast": 4, "mscale": 2,
                                       "mscale_all_dim": 0.5, "truncate": False})),
     ("qwen3-yarn", dict(rope_scaling={"type": "yarn", "factor": 3.0, "truncate": None})),
     ("phi3-longrope", dict(rope_scaling=None, quantization_config=FP8)),
     ("mixtral", dict(sliding_window=7, num_experts_per_tok=5)),
     ("qwen3-moe-fp8", dict(norm_topk_prob=True, decoder_sparse_step=3, num_experts_per_tok=1))],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)  # fmt: skip
def test_other_settings(name, changes, agrees, tmp_path):
    reference.save_checkpoint(MODELS[name] | changes, tmp_path / "model")
    agrees(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "flags"),
    [("mixtral", ()), ("qwen3-moe-fp8", ("--expert-parallel",)), ("gemma3", ()), ("neox", ())],
)
def test_the_names_that_transformers_5_has_in_memory(name, flags, agrees, tmp_path):
    reference.save_checkpoint(MODELS[name], tmp_path / "model", save_original_format=False)
    agrees(tmp_path / "model", None, *flags)


def test_files_as_the_hub_cache_has_them(copy_of, checkpoint, agrees, tmp_path):
    """Links, several files with odd offsets, stray tensors, and a config from Python on Windows."""
    folder, blobs = copy_of("qwen3-moe-fp8"), tmp_path / "blobs"
    blobs.mkdir()
    tensors = load_file(folder / "model.safetensors") | {"rotary_emb.inv_freq": torch.ones(3)}
    tensors |= {name: t.double() for name, t in tensors.items() if "inv_freq" in name}
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, blobs / file)
        data = (blobs / file).read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        (blobs / file).write_bytes(
            (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
        )
        (folder / file).symlink_to(f"../blobs/{file}")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    edit_json(folder / "config.json", limit=float("inf"), sliding_window=None, dtype=None)
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf" + (folder / "config.json").read_bytes())
    agrees(folder, checkpoint("qwen3-moe-fp8"))


def set_nan(tensors):
    tensors[UP].view(torch.uint8)[5, 5] = 0xFF


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda t: t.pop(UP), f"has no tensor {UP}"),
     (lambda t: t.pop(f"{UP}_scale_inv"), f"has no tensor {UP}_scale_inv"),
     (lambda t: t.update({f"{UP}_scale_inv": torch.ones(1)}), "but the model needs [2, 2]"),
     (lambda t: t.update({f"{UP}_scale": t.pop(f"{UP}_scale_inv")}), "up_proj.weight_scale"),
     (lambda t: t.update({UP: t[UP].float()}) or t.pop(f"{UP}_scale_inv"),
      "has type F32, but the model takes it as F8_E4M3"),
     (lambda t: t.update({UP: t[UP].float().to(torch.float8_e5m2)}), "has type F8_E5M2")],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)  # fmt: skip
def test_a_wrong_tensor_is_named_at_compile_and_at_load(change, words, copy_of, bundle, tmp_path):
    folder = copy_of("qwen3-moe-fp8")
    compiled = bundle(folder, "--mesh", "tp=2")
    edit_weights(folder, change)
    assert words in refusal("kerf-run", compiled, "--tokens", 1)
    assert words in refusal("kerf-compile", folder, "-o", tmp_path / "other")
    assert not list(tmp_path.glob("other*"))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_nan_code_is_refused_at_load(target, copy_of, bundle):
    folder = copy_of("qwen3-moe-fp8")
    edit_weights(folder, set_nan)
    message = refusal("kerf-run", bundle(folder, "--target", target), "--tokens", 1)
    assert f"{UP} holds NaN" in message


def test_an_infinite_scale_is_refused_at_load(copy_of, bundle):
    folder = copy_of("qwen3-moe-fp8")
    edit_weights(folder, lambda tensors: tensors[f"{UP}_scale_inv"].fill_(float("inf")))
    assert f"{UP}_scale_inv holds NaN or inf" in refusal("kerf-run", bundle(folder), "--tokens", 1)


def test_fp8_tensors_need_their_config(copy_of, tmp_path):
    folder = copy_of("qwen3-fp8")
    edit_json(folder / "config.json", quantization_config=None)
    assert "a quantization_config" in refusal("kerf-compile", folder, "-o", tmp_path / "b")


def test_scales_follow_their_weights(checkpoint, tmp_path):
    plan = plan_of(checkpoint("qwen3-fp8"), tmp_path, "--mesh", "tp=3", "--dtype", "f32")
    name = "model.layers.0.self_attn.o_proj.weight"
    assert [rank[1] for rank in plan["weights"][name]["ranks"]] == [
        [[0, 32]],
        [[32, 64]],
        [[64, 96]],
    ]
    scales = plan["weights"][f"{name}_scale_inv"]
    assert scales["shape"] == [2, 4]
    assert [rank[1] for rank in scales["ranks"]] == [[[0, 2]], [[1, 3]], [[2, 4]]]
    stored = load_file(checkpoint("qwen3-fp8") / "model.safetensors")
    whole = plan_of(checkpoint("qwen3-fp8"), tmp_path, "--dtype", "f32")
    assert whole["ranks"][0]["weight_bytes"] == sum(t.nbytes for t in stored.values())


def test_whole_experts_are_assigned_evenly(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(MODELS["mixtral"] | {"num_local_experts": 256})
    )
    plan = plan_of(tmp_path, tmp_path, "--mesh", "tp=3", "--expert-parallel")
    block = next(block for block in plan["blocks"] if block["kind"] == "moe")
    assert block["strategy"] == "expert_parallel"
    assert [rank["experts"] for rank in block["ranks"]] == [[0, 86], [86, 171], [171, 256]]
    weight = plan["weights"]["model.layers.1.block_sparse_moe.experts.86.w2.weight"]
    assert weight == {"shape": [32, 52], "ranks": [None, [[[0, 32]], [[0, 52]]], None]}
    assert plan["collectives"] == {"all_gather": 1, "all_reduce": 5}


@pytest.mark.parametrize("name", ["neox", "falcon-one-kv", "falcon-grouped"])
def test_parallel_branches_share_an_all_reduce(name, checkpoint, tmp_path):
    plan = plan_of(checkpoint(name), tmp_path, "--mesh", "tp=5")
    assert plan["collectives"] == {"all_gather": 1, "all_reduce": 3}
    heads = [end - begin for begin, end in (rank["heads"] for rank in plan["blocks"][1]["ranks"])]
    assert max(heads) == -(-sum(heads) // 5)


def test_expert_parallel_without_experts_gets_a_note(checkpoint):
    done = call("kerf-compile", checkpoint("olmo2"), "--mesh", "tp=2", "--expert-parallel")
    assert "expert-parallel is ignored" in done.stderr and "verified" in done.stdout


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("step", [6, 64])
def test_a_request_that_outgrows_the_trained_length(target, step, checkpoint, bundle, tmp_path):
    """Each token's logits are those of transformers on the text so far, as in its `generate`."""
    folder, prompt = checkpoint("phi3-longrope"), list(range(3, 21))
    command = ["kerf-run", bundle(folder, "--mesh", "tp=2", "--target", target), "--ignore-eos",
               *reference.token_flags([prompt, [5]]), "--generate", 6,
               "--step-tokens", step]  # fmt: skip
    output = call(*command, "--logits", tmp_path / "logits").stdout
    assert call(*command).stdout == output
    text, model = prompt + reference.parse_lines(output)[0][:-1], reference.load(folder)
    with torch.no_grad():
        short, long = (model(torch.tensor([part])).logits[0] for part in (text[:20], text))
    got = load_file(tmp_path / "logits")["logits.0"].double()
    torch.testing.assert_close(got, torch.cat([short, long[20:]]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3-moe-fp8", "olmo2", "gemma2", "falcon-grouped"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_checkpoint_as_a_graph(name, target, checkpoint, bundle, tmp_path):
    text = call("kerf-translate", "--import-hf", checkpoint(name)).stdout
    named = text.replace("%arg0: tensor<?xi32>", '%arg0: tensor<?xi32> {kerf.name = "ids"}')
    (tmp_path / "model.mlir").write_text(named)
    ids = torch.arange(11, dtype=torch.int32)
    save_file({"ids": ids + 7, "input.1": ids}, tmp_path / "in")
    compiled = bundle(tmp_path / "model.mlir", "--mesh", "tp=3", "--target", target)
    call("kerf-run", compiled, "--weights", checkpoint(name), "--inputs", tmp_path / "in",
         "--outputs", tmp_path / "out")  # fmt: skip
    with torch.no_grad():
        want = reference.load(checkpoint(name))(ids[None].long() + 7).logits[0].float()
    torch.testing.assert_close(load_file(tmp_path / "out")["output.0"], want, rtol=1e-4, atol=1e-4)


def test_random_weights_are_the_same_for_every_mesh_and_target(checkpoint, bundle, tmp_path):
    logits = []
    for flags in ([], ["--mesh=tp=3"], ["--mesh=tp=2", "--expert-parallel", "--target=cuda"]):
        compiled = bundle(checkpoint("qwen3-moe-fp8") / "config.json", *flags)
        call("kerf-run", compiled, "--random-weights", "--tokens", "1,2,3", "--generate", 1,
             "--logits", tmp_path / "logits")  # fmt: skip
        logits.append(load_file(tmp_path / "logits")["logits.0"].clone())
    for other in logits[1:]:
        torch.testing.assert_close(other, logits[0])


def test_a_bundle_that_ties_refuses_a_head_of_its_own(copy_of, bundle):
    folder = copy_of("llama-tied")
    command = ["kerf-run", bundle(folder / "config.json"), "--weights", folder, "--tokens", 1]
    want = call(*command).stdout
    edit_weights(folder, lambda t: t.update({HEAD: t["model.embed_tokens.weight"].clone()}))
    assert call(*command).stdout == want
    edit_weights(folder, lambda t: t[HEAD][-1, -1].add_(1))
    assert f"different values for model.embed_tokens.weight and {HEAD}" in refusal(*command)


def test_a_broken_link_to_the_generation_config_is_named(copy_of):
    file = copy_of("gpt2") / "generation_config.json"
    file.unlink()
    file.symlink_to("gone")
    assert f"cannot open {file}" in refusal("kerf-compile", file.parent)


@pytest.mark.parametrize("change", [{"head_dim": 8}, {"transformers_weights": "tuned.safetensors"}])
def test_a_rare_key_that_changes_the_model_is_refused(change, copy_of):
    folder = copy_of("neox")
    edit_json(folder / "config.json", **change)
    assert f"{next(iter(change))} is" in refusal("kerf-compile", folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_fp8_codes_in_a_wider_type_keep_their_scales(dtype, copy_of, agrees):
    folder = copy_of("qwen3-moe-fp8")
    edit_weights(
        folder, lambda t: t.update({n: v.to(dtype) for n, v in t.items() if v.element_size() == 1})
    )
    agrees(folder, None, "--pack")


def test_scales_that_may_have_been_applied_are_refused(copy_of, bundle, tmp_path):
    folder = copy_of("qwen3-moe-fp8")
    exact = load_file(folder / "exact/model.safetensors")
    edit_weights(folder, lambda tensors: tensors.update(exact))
    assert "is no such code" in refusal("kerf-run", bundle(folder), "--tokens", 1)
    edit_json(folder / "config.json", quantization_config=None)
    assert "_scale_inv holds scales" in refusal("kerf-compile", folder, "-o", tmp_path / "b")


def test_unused_tensors_are_named(copy_of):
    folder = copy_of("llama-biased")
    edit_weights(folder, lambda t: t.update({"model.rotary_emb.inv_freq": torch.ones(2)}))
    assert call("kerf-compile", folder).stderr == ""
    edit_json(folder / "config.json", mlp_bias=False)
    assert "model.layers.0.mlp.up_proj.bias and 1 like it" in call("kerf-compile", folder).stderr
    edit_json(folder / "config.json", mlp_bias=True, num_hidden_layers=1)
    assert call("kerf-compile", folder).stderr.endswith("checkpoint: model.layers.1.*\n")


@pytest.mark.parametrize(
    ("name", "words"),
    [("adapter_config.json", "belongs to an adapter"),
     ("model.layers.0.self_attn.q_proj.lora_A.weight", "belongs to an adapter"),
     ("score.weight", "is the head of a classifier"),
     ("model.layers.1.mlp.up_proj.weight_scale", "holds scales")],
)  # fmt: skip
def test_what_would_make_it_another_model_is_refused(name, words, copy_of, bundle, tmp_path):
    folder = copy_of("llama-tied")
    compiled = bundle(folder, "--mesh", "pp=2")
    if name.endswith(".json"):
        (folder / name).write_text("{}")
    else:
        edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(2, 2)}))
    output = ["-o", tmp_path / "other"]
    for command in (
        ["kerf-run", compiled, "--tokens", 1],
        ["kerf-compile", folder, *output],
        ["kerf-compile", folder / "config.json", "--weights", folder, "--pack", *output],
    ):
        assert f"{name} {words}" in refusal(*command)


def test_a_folder_with_only_an_adapter(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "merge_and_unload" in refusal("kerf-compile", tmp_path)


@pytest.mark.parametrize(
    ("name", "scaling", "length"),
    [("mistral", {"type": "linear", "factor": 4.0}, 128),
     ("neox", {"type": "yarn", "factor": 4.0}, 128),
     ("qwen2", {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}, 128),
     ("qwen2", {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8}, 32),
     ("gemma3-text", {"rope_type": "linear", "factor": 8.0}, 32)],
)  # fmt: skip
def test_scaling_lengthens_the_context(name, scaling, length, bundle, tmp_path):
    config = MODELS[name] | {"max_position_embeddings": 32, "rope_scaling": scaling}
    reference.save_checkpoint(config, tmp_path / "model")
    compiled, prompt = bundle(tmp_path / "model", "--dtype", "f32"), list(range(3, 35)) * 4
    flags = [*reference.token_flags([prompt[:length]]), "--generate", 1]
    call("kerf-run", compiled, *flags, "--logits", tmp_path / "logits")
    with torch.no_grad():
        want = reference.load(tmp_path / "model")(torch.tensor([prompt[:length]])).logits[0]
    got = load_file(tmp_path / "logits")["logits.0"].double()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert json.loads((compiled / "bundle.json").read_text())["context_length"] == length
