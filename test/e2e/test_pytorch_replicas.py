"""kerf.shard with dp, which needs a module that keeps the rows of its batch apart."""

import pytest
import torch
import transformers
from torch.export import Dim

import kerf

SIZES = {0: Dim("batch"), 1: Dim("length", max=30)}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, torch.nn.Linear(6, 6)

    def forward(self, x):
        return self.function(self.linear(x))


def shard(module, *inputs, mesh=None, target="cpu"):
    mesh, sizes = mesh or {"dp": 3}, [SIZES] * len(inputs)
    return kerf.shard(module.eval(), inputs, mesh=mesh, target=target, dynamic_shapes=sizes)


@torch.no_grad()
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_bert_with_padding(target):
    config = transformers.BertConfig(
        vocab_size=53, hidden_size=24, num_hidden_layers=1, num_attention_heads=3,
        intermediate_size=20, return_dict=False, use_cache=False,
    )  # fmt: skip
    bert = transformers.BertModel(config)

    def draw(rows, length):
        mask = torch.arange(length) <= torch.randint(length, (rows, 1))
        return torch.randint(53, (rows, length)), mask.long()

    sharded = shard(bert, *draw(3, 5), mesh={"tp": 2, "dp": 2}, target=target)
    # Sizes that come again are captured and replayed, also after larger ones.
    for rows, length in [(5, 7), (5, 7), (5, 7), (1, 4), (64, 30), (5, 7), (5, 7)]:
        inputs = draw(rows, length)
        torch.testing.assert_close(sharded(*inputs), bert(*inputs))
    ids, mask = draw(4, 4)
    ids[3, 0] = 60
    with pytest.raises(kerf.KerfError, match="id 60 is outside the table"):
        sharded(ids, mask)
    torch.testing.assert_close(sharded(ids % 53, mask), bert(ids % 53, mask))


@torch.no_grad()
@pytest.mark.parametrize(
    "module",
    [
        torch.nn.TransformerEncoderLayer(6, 3, 8, batch_first=True),
        Function(lambda x: (x.transpose(0, 1).softmax(0), torch.ones(3))),
        Function(lambda x: x.flatten(0, 1).cumsum(1)),
        Function(lambda x: x + x.new_ones(x.shape[0], 1, 6)),
        Function(lambda x: x.squeeze() * 2),
    ],
)
def test_rows_that_stay_apart(module):
    sharded = shard(module, torch.randn(2, 5, 6))
    for x in torch.randn(7, 4, 6), torch.randn(2, 3, 6):
        torch.testing.assert_close(sharded(x), module(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x / x.shape[0],
        lambda x: x + torch.arange(x.shape[0])[:, None, None],
        lambda x: x.flip(0),
        lambda x: x[0],
        lambda x: x[:, 0] @ x[:, 0].T,
        lambda x: torch.cat([x, x]),
        lambda x: x.transpose(0, 1).flatten(0, 1),
        lambda x: x.transpose(0, 1).flatten(0, 1).unflatten(0, x.shape[:2]),
    ],
)
def test_rows_that_mix_are_refused(function):
    with pytest.raises(kerf.KerfError, match="dp=3 needs each op to treat the rows"):
        shard(Function(function), torch.randn(2, 5, 6))


def test_a_fixed_batch_is_refused():
    with pytest.raises(kerf.KerfError, match="first dimension is dynamic"):
        kerf.shard(torch.nn.Linear(3, 3).eval(), (torch.randn(4, 3),), mesh={"dp": 2})


def test_the_planner_takes_replicas_for_a_large_batch():
    with torch.device("meta"):
        layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).eval()
        x = torch.randn(2, 5, 256)
    options = {"devices": 4, "hardware": "rtx4090", "objective": "throughput", "target": "cuda"}
    assert kerf.shard(layer, (x,), dynamic_shapes=[SIZES], **options).plan["mesh"]["dp"] == 4


def test_a_size_may_be_a_product_of_two_others():
    class Flat(torch.nn.Linear):
        def forward(self, x, y):
            return super().forward(x) + y.reshape(x.shape)

    module, any_size = Flat(8, 8).eval(), torch.export.Dim.DYNAMIC
    example, sizes = (
        (torch.randn(4, 3, 8), torch.randn(12, 8)),
        [{0: any_size, 1: any_size}, {0: any_size}],
    )
    with kerf.shard(module, example, mesh={"tp": 2}, target="cpu", dynamic_shapes=sizes) as sharded:
        inputs = torch.randn(2, 5, 8), torch.randn(10, 8)
        torch.testing.assert_close(sharded(*inputs), module(*inputs))
        with pytest.raises(kerf.KerfError, match="must equal"):
            sharded(inputs[0], example[1])
