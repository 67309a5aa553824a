"""Checkpoints of kerf.parallelize. Functions that are no tests run on every rank."""

import json
import os
from unittest import mock

import pytest
import reference
import torch
from jobs import on_ranks
from training_checks import (
    assert_same_weights,
    load,
    tokens,
)

import kerf

BATCH = tokens(4, 11)


def run_steps(folder, options, saved, first, count, kind=torch.optim.AdamW, drops=False):
    torch.manual_seed(first)
    module = reference.load(folder).float().train() if drops else load(folder)
    model = kerf.parallelize(module, BATCH, **options)
    decayed = [
        {
            "params": [x for x in model.parameters() if (x.ndim > 1) == is_matrix],
            "weight_decay": is_matrix / 10,
        }
        for is_matrix in (True, False)
    ]
    optimizer = kind(decayed, lr=0.01, **{"eps": 1e-4} if kind is torch.optim.AdamW else {})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if first:
        model.load_checkpoint(saved, optimizer, scheduler)
    losses = []
    for _ in range(count):
        losses.append(model.forward_backward(**tokens(4, 9, int(torch.randint(99, ())))).item())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.save_checkpoint(saved, optimizer, scheduler)
    return losses, model.full_state_dict()


def test_a_checkpoint_resumes_on_any_mesh(checkpoint, tmp_path):
    folder = checkpoint("llama-tied")
    want, weights = on_ranks(1, run_steps, folder, {}, tmp_path / "alone", 0, 6)[0]
    meshes = [
        (4, dict(mesh={"tp": 2, "pp": 2})),
        (4, dict(mesh={"tp": 2, "dp": 2}, zero=3)),
        (1, {}),
    ]
    for first, (ranks, options) in zip((0, 2, 4), meshes, strict=True):
        losses, got = on_ranks(ranks, run_steps, folder, options, tmp_path / "saved", first, 2)[0]
        assert losses == pytest.approx(want[first : first + 2], rel=1e-5)
    assert_same_weights(got, weights, rtol=1e-4, atol=1e-5)
    assert len([*(tmp_path / "saved").glob("save-*")]) == 1


def resume_exactly(folder, scratch):
    settings = torch.optim.Adafactor, True
    options = dict(mesh={"tp": 2})
    want = run_steps(folder, options, scratch / "whole", 0, 3, *settings)[0]
    got = [
        run_steps(folder, options, scratch / "saved", *steps, *settings)[0]
        for steps in ((0, 2), (2, 1))
    ]
    assert got[0] + got[1] == want
    with pytest.raises(kerf.KerfError, match="depends on how the parameter is split"):
        run_steps(folder, dict(mesh={"dp": 2}), scratch / "saved", 3, 1, *settings)
    with pytest.raises(kerf.KerfError, match="has the state of Adafactor, not of AdamW"):
        run_steps(folder, options, scratch / "saved", 3, 1)


def test_dropout_and_a_factored_optimizer_resume_exactly(checkpoint, tmp_path):
    on_ranks(2, resume_exactly, checkpoint("gpt2"), tmp_path)


def die_in_save(folder, saved, victim):
    model = kerf.parallelize(load(folder), BATCH)
    model.save_checkpoint(saved)
    for x in model.parameters():
        x.data += 1
    with mock.patch(victim, lambda *_, **__: os._exit(9)):
        model.save_checkpoint(saved)


def resume_or_refuse(folder, other, saved):
    model, want = kerf.parallelize(load(folder), BATCH), load(folder).state_dict()
    for x in model.parameters():
        x.data.zero_()
    model.load_checkpoint(saved)
    with pytest.raises(kerf.KerfError, match="the module has no|it has no"):
        kerf.parallelize(load(other), BATCH).load_checkpoint(saved)
    for file in (saved / json.loads((saved / "checkpoint.json").read_text())["save"]).glob(
        "*.distcp"
    ):
        os.truncate(file, file.stat().st_size // 2)
    for broken, words in ((saved, "cannot resume from"), (folder, "has no checkpoint.json")):
        with pytest.raises(kerf.KerfError, match=words):
            model.load_checkpoint(broken)
    assert_same_weights(model.full_state_dict(), want, rtol=0, atol=0)
    model.save_checkpoint(saved)


@pytest.mark.parametrize(
    "victim",
    ["torch.distributed.checkpoint.FileSystemWriter.finish", "kerf.training.checkpoints.replacing"],
)
def test_a_save_that_is_killed_leaves_the_last_one_whole(victim, checkpoint, tmp_path):
    with pytest.raises(AssertionError, match="did not end"):
        on_ranks(1, die_in_save, checkpoint("mistral"), tmp_path, victim)
    assert len([*tmp_path.glob("save-*")]) == 2
    on_ranks(1, resume_or_refuse, checkpoint("mistral"), checkpoint("gpt2"), tmp_path)
    assert len([*tmp_path.glob("save-*")]) == 1
