"""A few of the architectures that encoders.py tries, with a dynamic batch and length."""

import encoders
import pytest
import torch

import kerf

# Each has something that the others lack, and how many attentions it has.
ATTENTIONS = {"deberta-v2": 2, "imagegpt": 2, "wav2vec2-bert": 2, "wav2vec2-conformer": 2, "pvt": 8,
              "swin": 8, "detr": 6, "xlm": 2}  # fmt: skip


@torch.no_grad()
@pytest.mark.sampled(count=3)
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_the_heads_are_split_and_other_sizes_match(kind):
    model, free = encoders.small_model(kind), torch.export.Dim.AUTO
    inputs = encoders.inputs_of(model)
    inputs.pop("use_cache", None)
    sizes = {name: {0: free, 1: free} for name in inputs}
    with kerf.shard(model, (), inputs, dynamic_shapes=sizes, mesh={"tp": 3}, target="cpu") as own:
        kinds = [block["kind"] for block in own.plan["blocks"]]
        assert kinds.count("attention") == ATTENTIONS[kind]
        others = encoders.inputs_of(model, batch=3, tokens=13)
        assert encoders.error_of(own, model, {name: others[name] for name in inputs}) < 1e-4
