"""What a run of kerf.parallelize needs beside right gradients. Functions that are no tests run on
every rank."""

import copy
import math
import os
import random
import re
import runpy
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import reference
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
import training_models as models
import transformers
from conftest import call, download
from jobs import on_ranks
from torch import nn
from training_checks import (
    assert_same_weights,
    assert_step_agrees,
    check_training,
    is_first,
    load,
    tokens,
    whole_gradients,
    without_dropout,
)

import kerf
from kerf import cli

BATCH, ROOT = tokens(4, 11), Path(__file__).parents[2]


def padding(folder):
    packed = BATCH | {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]])}
    sloppy = models.padded(BATCH) | {"labels": BATCH["input_ids"]}
    batches = [models.padded(BATCH), models.padded(BATCH, left=1), sloppy, packed]
    module = load(folder)
    module.set_attn_implementation("sdpa")  # In float64, the eager one gives NaN for padding.
    check_training(module, batches, dict(mesh={"cp": 2}, microbatches=2))
    check_training(module, batches[:2], dict(mesh={"tp": 2}))


def test_padding_and_packed_documents(checkpoint):
    on_ranks(2, padding, checkpoint("qwen2"))


def own_rows(folder):
    replica = dist.get_rank() // 2

    def split(batch):
        """Uneven, and without the padding that only the other replica needs."""
        own = {name: x[:1] if replica == 0 else x[1:] for name, x in batch.items()}
        return {name: x[:, : int(own["attention_mask"].sum(1).max())] for name, x in own.items()}

    options = dict(mesh={"tp": 2, "dp": 2}, local_batch=True, zero=1)
    check_training(load(folder), [models.padded(BATCH)], options, split)
    torch.manual_seed(0)
    check_training(models.bert()[0], [models.padded(BATCH)], options, split)
    return [*kerf.parallelize(load(folder), BATCH, **options).sampler(range(10))]


def test_each_replica_may_read_only_its_own_rows(checkpoint):
    rows = on_ranks(4, own_rows, checkpoint("mistral"))
    assert rows[0] == rows[1] and rows[2] == rows[3]
    assert sorted(rows[0] + rows[2]) == [*range(10)]


def accumulate(folder):
    module, batches = load(folder), [BATCH, tokens(3, 6, 1)]
    model = kerf.parallelize(module, BATCH, mesh={"tp": 2, "dp": 2}, zero=2)
    nothing = BATCH | {"labels": torch.full_like(BATCH["labels"], -100)}
    assert model.forward_backward(**nothing).isnan() and model.clip_grad_norm_(1) == 0
    for batch in batches:
        model.forward_backward(loss_scale=0.5, **batch)
        (module(**batch).loss / 2).backward()
    assert math.isclose(model.eval()(**BATCH), module(**BATCH).loss.item(), rel_tol=1e-5)
    for order in (1, math.inf):
        want = torch.nn.utils.clip_grad_norm_(module.parameters(), math.inf, order)
        assert math.isclose(model.clip_grad_norm_(math.inf, order), want, rel_tol=1e-4)
    if got := whole_gradients(model):
        assert_same_weights(
            got, {name: x.grad for name, x in module.named_parameters(remove_duplicate=False)}
        )


def test_gradients_accumulate_and_validation_adds_none(checkpoint):
    on_ranks(4, accumulate, checkpoint("llama-tied"))


def in_bf16(folder):
    module = load(folder)
    for given, dtype in ((module, "bfloat16"), (copy.deepcopy(module).bfloat16(), None)):
        model = kerf.parallelize(given, BATCH, mesh={"tp": 2, "dp": 2}, zero=3, dtype=dtype)
        assert {x.dtype for x in model.parameters()} == {torch.float32}
        assert_step_agrees(model, copy.deepcopy(module).double(), BATCH, bound=0.08)
        assert not math.isclose(model(**BATCH), module(**BATCH).loss.item(), rel_tol=1e-6)


def test_bf16_computes_beside_f32_master_weights(checkpoint):
    on_ranks(4, in_bf16, checkpoint("llama-biased"))


def adapt(folder, output):
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    plan = check_training(
        peft.get_peft_model(load(folder), settings), [BATCH], dict(mesh={"tp": 2, "pp": 2})
    )
    assert [block["kind"] for block in plan["blocks"]].count("attention") == 2

    with torch.device("meta"):
        hollow = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
        hollow = peft.get_peft_model(hollow, peft.LoraConfig(r=4, target_modules=["v_proj"]))
    model = kerf.parallelize(hollow, BATCH, mesh={"tp": 2, "dp": 2}, zero=3, weights=folder)
    before = model.forward_backward(**BATCH).item()
    assert math.isclose(before, load(folder)(**BATCH).loss.item(), rel_tol=1e-5)
    assert all((x.grad is not None) == ("lora_" in name) for name, x in model.named_parameters())
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.save_pretrained(output)
    after = model(**BATCH).item()
    assert after < before and math.isclose(load(output)(**BATCH).loss.item(), after, rel_tol=1e-5)


def test_lora_trains_and_is_merged_when_saved(checkpoint, tmp_path):
    on_ranks(4, adapt, checkpoint("qwen2"), tmp_path / "merged")


def from_meta(folder, output):
    with torch.device("meta"):
        hollow = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    model = kerf.parallelize(without_dropout(hollow), BATCH, mesh={"tp": 3}, weights=folder)
    assert_step_agrees(model, load(folder).double(), BATCH)
    model.save_pretrained(output)
    assert_same_weights(load(output).state_dict(), load(folder).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gpt2", "glm4-moe"])
def test_a_module_on_the_meta_device_reads_its_shares(family, checkpoint, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "model-00001-of-00002.safetensors").write_text("older weights")
    on_ranks(3, from_meta, checkpoint(family), tmp_path)
    assert {"notes.txt", "config.json", "generation_config.json", "model.safetensors"} == {
        file.name for file in tmp_path.iterdir()
    }


def dropping(folder):
    """With one mask, the gradient predicts the loss, and only if ranks agree on what they share."""
    module = reference.load(folder).float().train()
    model = kerf.parallelize(
        module,
        BATCH,
        mesh={"tp": 2, "cp": 2},
        sequence_parallel=True,
        activation_checkpointing=True,
    )
    losses = [model.forward_backward(**BATCH).item() for _ in range(2)]
    assert losses[0] != losses[1]
    both = model, kerf.parallelize(module, BATCH, mesh={"tp": 4})
    for model in both:
        model.zero_grad()
        model._trainer.steps = 0
        model.forward_backward(**BATCH)
        norm, ends = model.clip_grad_norm_(1.0).item(), []
        for step in (0.01, -0.02, 0.01):
            for x in model.parameters():
                x.data += step * x.grad if x.numel() else 0
            model._trainer.steps = 0
            ends.append(model(**BATCH).item())
        assert math.isclose((ends[0] - ends[1]) / 0.02, norm, rel_tol=5e-3)
    assert math.isclose(model.eval()(**BATCH), module.eval()(**BATCH).loss.item(), rel_tol=1e-5)


def test_dropout_keeps_its_masks_for_the_backward_pass(checkpoint):
    on_ranks(4, dropping, checkpoint("gpt2"))


class Dropping(nn.Module):
    """Of keys that two ranks share, of heads that they split, and of a value that both have."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = nn.Linear(5, 24), nn.Linear(5, 12), nn.Linear(24, 7)

    def forward(self, x):
        q, k = (own(x).unflatten(-1, (-1, 4)).transpose(1, 2) for own in (self.q, self.k))
        k = F.dropout(k, 0.4)
        y = F.dropout(F.scaled_dot_product_attention(q, k, k, enable_gqa=True), 0.5)
        return F.dropout(self.out(y.transpose(1, 2).flatten(2)), 0.6).square().mean()


def find_masks():
    from kerf.training import foreign, marking

    masks, dropout = {}, F.dropout

    def noting(input, p):
        masks[round(p, 1)] = (y := dropout(input, p)) != 0
        return y

    torch.manual_seed(0)
    batch = {"x": torch.randn(4, 9, 5)}
    with mock.patch.dict(foreign._MARKERS, {marking.dropout: noting}):
        model = kerf.parallelize(Dropping(), batch, mesh={"tp": 2, "dp": 2})
    with mock.patch.object(F, "dropout", noting):
        model.forward_backward(**batch)
    return masks


def test_dropout_agrees_where_a_value_is_replicated_and_differs_where_it_is_split():
    first, second, other_replica, _ = on_ranks(4, find_masks)
    assert (
        first[0.4].shape[1] == 3 and first[0.4].equal(second[0.4]) and first[0.6].equal(second[0.6])
    )
    assert (first[0.5] != second[0.5]).float().mean() > 0.3
    assert all((first[p] != other_replica[p]).float().mean() > 0.3 for p in (0.4, 0.5, 0.6))


def stay_aligned(folder):
    model = kerf.parallelize(load(folder), BATCH, mesh={"tp": 2, "dp": 2}, zero=1)
    model.forward_backward(**BATCH)
    torch.optim.Adafactor(model.parameters(), lr=0.3).step()
    loss, state = model(**BATCH).item(), model.full_state_dict()
    if is_first():
        (module := load(folder)).load_state_dict(state)
        assert math.isclose(loss, module(**BATCH).loss.item(), rel_tol=1e-5)


def test_an_optimizer_of_whole_matrices_leaves_one_model(checkpoint):
    on_ranks(4, stay_aligned, checkpoint("llama-tied"))


def write_trace(options, folder, doubled=None):
    torch.manual_seed(0)
    module, batches = models.bert()
    model = kerf.parallelize(module, batches[0], **options)
    if doubled:  # What is left of an earlier step.
        x = model.get_parameter(doubled)
        x.grad = torch.full_like(x, 1e-4)
    with model.trace(folder, values=bool(options)):
        model.forward_backward(**batches[0])


def test_kerf_diff_names_the_first_gradient_that_differs(tmp_path):
    name = "bert.encoder.layer.0.output.dense.weight"
    on_ranks(1, write_trace, {}, tmp_path / "one")
    on_ranks(3, write_trace, dict(mesh={"tp": 3}), tmp_path / "three")
    on_ranks(2, write_trace, dict(mesh={"dp": 2}, zero=3), tmp_path / "faulty", name)
    assert "The traces agree" in call("kerf-diff", tmp_path / "one", tmp_path / "three").stdout
    for sound in ("one", "three"):
        verdict = call("kerf-diff", tmp_path / sound, tmp_path / "faulty", status=1).stdout
        assert f"The first op that differs is {name} (gradient)" in verdict


def disagree(folder):
    rank, module = dist.get_rank(), load(folder)

    def refused(words):
        return pytest.raises(kerf.KerfError, match=words)

    with refused("different options, first in zero"):
        kerf.parallelize(module, BATCH, zero=rank)
    with refused("rank 1 failed|zero must be a whole number"):
        kerf.parallelize(module, BATCH, zero=4 * rank)
    with refused("start it with torchrun --nproc-per-node=3"):
        kerf.parallelize(module, BATCH, mesh={"tp": 3})
    with refused("different weights, first in model.norm.weight"):
        (other := copy.deepcopy(module)).model.norm.weight.data[3] += rank
        kerf.parallelize(other, BATCH)
    with refused("rank 1 has another module"):
        (other := copy.deepcopy(module)).model.norm.variance_epsilon += rank
        kerf.parallelize(other, BATCH)
    model = kerf.parallelize(module, BATCH, mesh={"tp": 2})
    with refused("ranks 0 and 1 have different values of input_ids"):
        model.forward_backward(**tokens(4, 11, rank))
    with refused("rank 0 is in forward_backward, and rank 1 is in full_state_dict"):
        model.full_state_dict() if rank else model.forward_backward(**BATCH)
    with refused("the label 61 is neither"):
        model.forward_backward(**BATCH | {"labels": torch.full_like(BATCH["labels"], 61)})
    with refused("padding between"):
        model.forward_backward(**BATCH, attention_mask=BATCH["input_ids"] % 2)
    assert_step_agrees(model, module.double(), BATCH)

    # One rank fails in the middle of a step, and its caller carries on.
    fails = (
        mock.patch("torch.nn.functional.linear", side_effect=MemoryError) if rank else nullcontext()
    )
    start = time.monotonic()
    with pytest.raises(MemoryError if rank else RuntimeError), fails:
        model.forward_backward(**BATCH)
    time.sleep(4 * rank)
    return time.monotonic() - start


def test_ranks_that_disagree_or_fail_all_get_an_error(checkpoint):
    assert on_ranks(2, disagree, checkpoint("mistral"))[0] < 4


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function, self.calls = nn.Linear(3, 3), function, 0

    def forward(self, x):
        return self.function(self, self.layer(x))


def counting(module, y):
    module.calls += 1
    return y.sum() * module.calls


def refuse(gpt2):
    x, hooked = {"x": torch.ones(2, 3)}, Applying(lambda _, y: y.sum())
    hooked.layer.weight.register_hook(lambda gradient: -gradient)
    outside = nn.Parameter(torch.ones(3))
    for module, batch, options, words in [
        (Applying(lambda _, y: y), x, {}, "must return a scalar loss"),
        (Applying(counting), x, {}, "keeps state between calls, in .*calls"),
        (Applying(lambda _, y: y.sum() * random.random()), x, {}, "draw with torch"),
        (Applying(lambda _, y: (y * outside).sum()), x, {}, "none of its parameters"),
        (Applying(lambda own, y: y.sum() + own.layer.bias.data.mul_(2).sum()), x, {}, "in place"),
        (hooked, x, {}, "layer.weight has a hook"),
        (Applying(lambda _, y: y.sum()).half(), x, {}, 'pass dtype="bf16"'),
        (Applying(lambda _, y: y.sum()).to("meta"), x, {}, "name its checkpoint with weights="),
        (
            models.bert()[0],
            BATCH,
            {"microbatches": 2},
            "needs a causal language model(.|\n)*see later ones",
        ),
        (
            models.balanced_experts()[0],
            BATCH,
            {"sequence_parallel": True},
            "more than the mean cross-entropy",
        ),
    ]:
        with pytest.raises(kerf.KerfError, match=words):
            kerf.parallelize(module, batch, **options)
    model = kerf.parallelize(load(gpt2), BATCH)
    for batch, words in [
        (models.padded(BATCH, left=1), "pad on the right"), (tokens(1, 401), "takes 1 to 400"),
        (BATCH | {"input_ids": BATCH["input_ids"] + 140}, "has 149 rows, and so none for the id"),
    ]:  # fmt: skip
        with pytest.raises(kerf.KerfError, match=words):
            model.forward_backward(**batch)


def test_what_would_train_wrongly_is_refused(checkpoint):
    on_ranks(1, refuse, checkpoint("gpt2"))


def test_the_cases_for_a_gpu_run_from_their_stored_programs(checkpoint, tmp_path):
    on_ranks(1, save_programs, tmp_path / "programs")
    command = gpu_cases().command("tp", tmp_path / "programs", checkpoint("llama-tied"), "cpu")
    subprocess.run(command, check=True, timeout=200)


def gpu_cases():
    return SimpleNamespace(**runpy.run_path(ROOT / "test/gpu/training.py"))


def save_programs(folder):
    gpu_cases().save_programs(folder, ["tp"])


@pytest.mark.sampled(count=0)
def test_the_documented_example_follows_one_process_and_resumes(tmp_path, monkeypatch, capsys):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    page, example = (ROOT / "docs/training.md").read_text(), ROOT / "docs/examples/finetune.py"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    got = []
    for ranks, *words in re.findall(r"torchrun (\S+) docs/examples/finetune.py (\w+) (\d+)", page):
        environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
        got += subprocess.check_output(
            [*launcher, ranks, example, *words], env=environment, timeout=500
        ).split()

    def alone(module, **_):
        def forward_backward(**batch):
            (loss := module(**batch).loss).backward()
            return loss

        clip = partial(torch.nn.utils.clip_grad_norm_, [*module.parameters()])
        return mock.Mock(
            parameters=module.parameters,
            forward_backward=forward_backward,
            clip_grad_norm_=clip,
            rank=0,
        )

    with mock.patch("kerf.parallelize", alone), mock.patch("sys.argv", ["", "tp", "22"]):
        runpy.run_path(example)
    want = capsys.readouterr().out.split()
    assert [*map(float, got)] == pytest.approx([*map(float, want)], abs=1e-3)
    assert cli.main(["generate", "tuned", "What is a kerf?", "--temperature", "0"]) == 0
    assert capsys.readouterr().out.strip() == "The slit that a saw leaves."


class Branching(nn.Module):
    """A decoder as nanoGPT writes one, which does something else at some lengths."""

    def __init__(self, last=lambda x: x):
        super().__init__()
        self.last = last
        self.table, self.places = nn.Embedding(50, 12), nn.Parameter(torch.randn(32, 12))
        self.layer = nn.Sequential(nn.Linear(12, 36), nn.Dropout(0.0))
        self.out, self.head = nn.Linear(12, 12), nn.Linear(12, 50)

    def forward(self, input_ids, labels):
        rows, length = input_ids.shape
        x = self.table(input_ids) + self.places[:length]
        q, k, v = (
            own.view(rows, length, 3, 4).transpose(1, 2) for own in self.layer(x).chunk(3, 2)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).contiguous().view(rows, length, 12))
        if length == 1 or length == 9:
            x = x * 2
        logits = self.head(self.last(x))
        return logits, F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def branch(saved):
    torch.manual_seed(0)
    module = Branching()
    for options in (dict(mesh={"dp": 2}), dict(mesh={"cp": 2})):
        model = kerf.parallelize(module, tokens(3, 32), **options)
        for length in (32, 5, 9, 1):
            batch, is_refused = tokens(3, length), "cp" in options["mesh"] and length in (1, 9)
            with (
                pytest.raises(kerf.KerfError, match="changes with") if is_refused else nullcontext()
            ):
                assert math.isclose(model(**batch), module(**batch)[1].item(), rel_tol=1e-5)

    module.layer[1].p = 0.5
    model = kerf.parallelize(module, BATCH)
    model.layer.eval()
    assert math.isclose(model(**BATCH), module.eval()(**BATCH)[1].item(), rel_tol=1e-5)
    with pytest.raises(kerf.KerfError, match="full_state_dict"):
        model.state_dict()
    with pytest.raises(kerf.KerfError, match="get no gradients"):
        torch.optim.SGD(module.parameters()).step()

    optimizer, progress = torch.optim.SGD(model.parameters()), {"step": 0}
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model.save_checkpoint(saved, optimizer, scheduler, {"step": 3})
    with pytest.raises(kerf.KerfError, match="has .'ExponentialLR', 'dict'., not"):
        model.load_checkpoint(saved, optimizer, progress, scheduler)
    model.load_checkpoint(saved, optimizer, scheduler, progress)
    assert progress == {"step": 3}


def combine_rows():
    torch.manual_seed(0)
    for last in (
        lambda x: x + x.mean(0),
        lambda x: x + x.flip(0),
        lambda x: x * len(x.unbind()),
        lambda x: x / x.shape[0],
        lambda x: x * 2 if x.shape[0] > 1 else x,
    ):
        module = Branching(last)
        model = kerf.parallelize(module, tokens(3, 8), mesh={"tp": 2})
        for batch in (tokens(3, 8), tokens(4, 8), tokens(1, 8)):
            assert math.isclose(model(**batch), module(**batch)[1].item(), rel_tol=1e-5)
        with pytest.raises(kerf.KerfError, match="rows"):
            kerf.parallelize(module, tokens(4, 8), mesh={"cp": 2})
    module = Branching(lambda x: x.tanh() if x.shape[0] == 4 else x)
    model = kerf.parallelize(module, tokens(3, 8), mesh={"cp": 2})
    with pytest.raises(kerf.KerfError, match="changes with the number of rows"):
        model(**tokens(4, 8))


def test_a_decoder_whose_rows_affect_each_other_trains_as_any_other_module():
    on_ranks(2, combine_rows)


def test_branches_on_the_length_and_habits_from_one_process_are_followed_or_refused(tmp_path):
    on_ranks(2, branch, tmp_path)
