"""Convolutions and complex rotary encodings through kerf.shard, and models that need them."""

import pytest
import torch
import transformers
from conftest import download
from test_pytorch_ops import Applying
from torch import nn
from torch.export import Dim
from torch.nn import functional as F  # noqa: N812

import kerf


def assert_close(got, want):
    assert got.shape == want.shape and (got - want).norm() <= 3e-5 * want.norm()


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@torch.no_grad()
def test_convolutions_of_any_length(target):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv1d(3, 8, 3, padding=1), nn.GELU(),
        nn.Conv1d(8, 12, 4, stride=2, dilation=2, bias=False),
        nn.Conv1d(12, 12, 4, padding="same", groups=12), nn.Unflatten(1, (2, 6)),
        nn.Conv2d(2, 6, (3, 2), (2, 1), (1, 2), groups=2), nn.Conv2d(6, 5, 3, padding="valid"),
    ).eval()  # fmt: skip
    sizes = [{0: Dim.AUTO, 2: Dim.AUTO}]
    with kerf.shard(
        module, (torch.randn(2, 3, 30),), mesh={"tp": 3}, dynamic_shapes=sizes, target=target
    ) as sharded:
        for x in (torch.randn(2, 3, 30), torch.randn(3, 3, 41)):
            assert_close(sharded(x), module(x))


class Turning(nn.Module):
    """Attention as Meta's Llama writes it."""

    def __init__(self, has_table):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 24), nn.Linear(16, 8), nn.Linear(16, 8)
        self.out, self.table = nn.Linear(24, 16), self.turns(20) if has_table else None

    def turns(self, length):
        angles = torch.outer(torch.arange(length).float(), torch.tensor([1.0, 0.1]))
        return torch.polar(torch.ones_like(angles), angles)

    def forward(self, x):
        length = x.shape[1]
        turns = (self.turns(length) if self.table is None else self.table[:length]).view(
            1, -1, 1, 2
        )
        q, k, v = (own(x).unflatten(-1, (-1, 4)) for own in (self.q, self.k, self.v))
        q, k = (
            torch.view_as_real(torch.view_as_complex(own.unflatten(-1, (2, 2))) * turns).flatten(3)
            for own in (q, k)
        )
        heads = (own.transpose(1, 2) for own in (q, k, v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("has_table", [False, True])
@torch.no_grad()
def test_complex_rotary_keeps_the_heads_split(has_table):
    module, sizes = Turning(has_table).eval(), [{1: Dim("length", max=19)}]
    with kerf.shard(
        module, (torch.randn(2, 5, 16),), mesh={"tp": 3}, dynamic_shapes=sizes
    ) as sharded:
        assert sharded.plan["collectives"] == {"all_reduce": 1}
        assert_close(sharded(x := torch.randn(2, 9, 16)), module(x))


@torch.no_grad()
def test_the_result_is_a_module_that_others_can_hold():
    module, x, seen = nn.Linear(4, 6).eval(), torch.randn(3, 4), []
    with kerf.shard(module, (x,), mesh={"tp": 2}) as sharded:
        sharded.register_forward_hook(lambda *given: seen.append(given[2].shape))
        whole = nn.Sequential(sharded, nn.ReLU()).eval()
        assert_close(whole(x), module(x).relu())
        assert seen == [(3, 6)] and "'tp': 2" in repr(whole) and not whole.state_dict()


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "google-t5/t5-small"])
@torch.no_grad()
def test_published_encoder_decoders(name):
    torch.manual_seed(0)
    module = transformers.AutoModel.from_pretrained(download(name), use_cache=False).eval()
    inputs = {"decoder_input_ids": torch.randint(1000, (1, 6))}
    if "whisper" in name:
        inputs["input_features"] = torch.randn(1, 80, 3000)
    else:
        inputs["input_ids"] = torch.randint(1000, (1, 9))
    with kerf.shard(module, (), inputs, mesh={"tp": 3}, target="cpu") as sharded:
        assert_close(sharded(**inputs)[0], module(**inputs)[0])
        kinds = [block["kind"] for block in sharded.plan["blocks"]]
        assert kinds.count("attention") == (12 if "whisper" in name else 18)


class WideAngles(nn.Module):
    def __init__(self):
        super().__init__()
        table = torch.arange(6, dtype=torch.float64) + 1 / 3
        self.table = nn.Buffer(table, persistent=False)

    def forward(self, positions):
        frequencies = 1 / 10 ** (torch.arange(0, 12, 2, dtype=torch.float64) / 7)
        angles = torch.outer(positions, frequencies)
        counted = self.table * torch.arange(0, positions.shape[0], dtype=torch.float64)[:, None]
        return [
            torch.stack([-own for own in angles.sin().chunk(2, 1)]).float(),
            self.table[positions.long() % 6].float(),
            angles.cos().repeat_interleave(2, 1).float(),
            torch.cat([angles, counted], -1).sin().to(torch.float32) + self.table.float().sum(),
            (positions.double()[:, None] * self.table).float() / 1e6,
        ]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_angles_in_f64_keep_their_precision(dtype, target):
    module, positions = WideAngles(), (torch.linspace(-3, 100, 300) ** 3).to(dtype)
    shapes = [{0: Dim.AUTO}]
    sharded = kerf.shard(module, (positions[:9],), dynamic_shapes=shapes, target=target)
    torch.testing.assert_close(sharded(positions), module(positions), rtol=0, atol=5e-5)
    with pytest.raises(kerf.KerfError, match=r"below 2\^24"):
        sharded(positions + 2**23)


def test_angles_in_f64_are_not_narrowed_to_16_bits():
    module = Applying(lambda x: (x * torch.tensor([0.1], dtype=torch.float64)).cos().float())
    with pytest.raises(kerf.KerfError, match="computes in f64"):
        kerf.shard(module, (torch.ones(3),), dtype="bf16", target="cpu")


@pytest.mark.parametrize(
    "function",
    [
        lambda angles: (angles.sin() - 0.5).float(),
        lambda angles: angles.long(),
        lambda angles: angles > 3,
        lambda angles: angles.cos(),
        lambda angles: torch.ones(1) * angles[0].item(),
    ],
)
def test_other_arithmetic_in_f64_is_refused(function):
    module = Applying(lambda x: function(x * torch.arange(3, dtype=torch.float64)))
    with pytest.raises(kerf.KerfError, match="float64"):
        kerf.shard(module, (torch.ones(3),), target="cpu")


def test_complex_tensors_can_be_split_and_joined():
    def function(x):
        first, second = torch.view_as_complex(x).split([1, 3], 1)
        turned = torch.cat([second.flip(1), first.conj() * first], 1)
        return torch.view_as_real(torch.stack(turned.unbind(), 1))

    x = torch.randn(3, 4, 2)
    torch.testing.assert_close(kerf.shard(Applying(function), (x,), target="cpu")(x), function(x))
