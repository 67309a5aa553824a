"""Checkpoints as they come, end tokens, sampling, and the other ways to run a bundle."""

import json
import shutil
from collections import Counter

import pytest
import reference
import torch
from cases import Case
from conftest import BIN, call
from safetensors.torch import load_file, save_file


def generate(bundle, prompts, *flags):
    output = call("kerf-run", bundle, *reference.token_flags(prompts), *flags).stdout
    return reference.parse_lines(output)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama-tied"), tmp_path / "model")


def test_several_files_of_mixed_types_under_other_names(folder, bundle):
    model = reference.load(folder)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    (folder / "model.safetensors").unlink()
    files = {}
    for index, dtype in enumerate((torch.float32, torch.bfloat16, torch.float16)):
        part = {n.removeprefix("model."): t.to(dtype) for n, t in list(tensors.items())[index::3]}
        save_file(part, folder / f"part{index}.safetensors")
        files |= dict.fromkeys(part, f"part{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    reference.check_run(model, Case(2), [BIN / "kerf-run", bundle(folder, "--mesh", "tp=2")])


def test_a_stored_head_that_differs_is_not_tied(folder, bundle):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    reference.check_run(reference.load(folder), Case(1), [BIN / "kerf-run", bundle(folder)])


def test_end_tokens_come_from_the_generation_config(folder, bundle):
    [free] = generate(bundle(folder), [[4, 5]], "--ignore-eos")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [178, free[3]]}))
    compiled = bundle(folder)
    assert generate(compiled, [[4, 5]]) == [free[: free.index(free[3]) + 1]]
    assert generate(compiled, [[4, 5]], "--ignore-eos") == [free]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_sampling_follows_the_distribution(target, folder, bundle):
    with torch.no_grad():
        top = (reference.load(folder)(torch.tensor([[9]])).logits[0, 0] / 0.5).topk(6)
    shares = top.values.softmax(0)
    kept = int((shares.cumsum(0) < 0.8).sum()) + 1
    want = dict(
        zip(top.indices.tolist(), (shares[:kept] / shares[:kept].sum()).tolist(), strict=False)
    )
    compiled, draws = bundle(folder, "--mesh", "tp=2", "--target", target), 600
    flags = ["--generate", 1, "--temperature", 0.5, "--top-k", 6, "--top-p", 0.8]
    tokens = generate(compiled, [[9]] * draws, *flags)
    counts = Counter(token for [token] in tokens)
    assert counts.keys() == want.keys() and 1 < kept < 6
    for token, share in want.items():
        assert abs(counts[token] - draws * share) < 4 * (draws * share * (1 - share)) ** 0.5
    assert generate(compiled, [[9]] * 20, *flags, "--seed", 5) == tokens[5:25]


def test_stop_tokens_end_a_request(folder, bundle):
    compiled = bundle(folder)
    [free] = generate(compiled, [[4, 5]], "--ignore-eos")
    stopped = generate(compiled, [[4, 5]], "--ignore-eos", "--stop", free[3])
    assert stopped == [free[: free.index(free[3]) + 1]]


def test_the_benchmark_reports_both_rates(folder, bundle):
    flags = ["--prompt", 20, "--generate", 3, "--batch", 2, "--threads", 3, "--json"]
    result = json.loads(call("kerf-bench", bundle(folder, "--mesh", "tp=2"), *flags).stdout)
    assert result["prefill_tokens_per_s"] > 0 and result["decode_tokens_per_s"] > 0
    assert (result["batch"], result["ranks"], result["threads"]) == (2, 2, 3)
