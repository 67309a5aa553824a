"""Encoders and encoder-decoders with their published weights, through kerf.shard at tp=3."""

import pytest
import torch
import transformers
from conftest import download

import kerf


def ids(*shape):
    return torch.randint(5, 2000, shape)


def padding():
    return (torch.arange(19) < torch.tensor([[19], [11]])).long()


MODELS = {
    "google-bert/bert-base-uncased": lambda: {"input_ids": ids(2, 19), "attention_mask": padding()},
    "google/vit-base-patch16-224": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "google-t5/t5-small": lambda: {
        "input_ids": ids(2, 19),
        "attention_mask": padding(),
        "decoder_input_ids": ids(2, 7),
    },
    "openai/whisper-tiny": lambda: {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": ids(1, 7),
    },
}


@torch.no_grad()
@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("name", MODELS)
def test_the_outputs_are_pytorchs(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(download(name))
    config.use_cache = False
    model = transformers.AutoModel.from_pretrained(download(name), config=config).float().eval()
    with kerf.shard(model, (), MODELS[name](), mesh={"tp": 3}, target="cpu") as sharded:
        inputs = MODELS[name]()
        got, want = sharded(**inputs).last_hidden_state, model(**inputs).last_hidden_state
        assert (got - want).norm() <= 1e-4 * want.norm()
        held = max(rank["weight_bytes"] for rank in sharded.plan["ranks"])
        assert held < 0.4 * sum(parameter.nbytes for parameter in model.parameters())
