"""Each of PyTorch's ops that Kerf translates, on x of [batch, length, 12]."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.export import Dim

import kerf
from kerf.pytorch import choices, export


def ints(x):
    return (x * 5).long()


def written(x):
    y = torch.zeros_like(x)
    y[..., ::2], y[:, 0] = x[..., 1::2], 3
    y[..., 1:4] += x[..., :3]
    return y.relu_()


def without_autocast(x):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        return x + 1


def attention(x, fill, mask):
    q = x.unflatten(-1, (3, 4)).transpose(1, 2)
    return (((q @ q[:, :1].mT).masked_fill(mask[:, None, None], fill) * 0.3).softmax(-1)) @ q[
        :, 1:2
    ]


GROUPS = {
    "unary": lambda x: [
        -x, x.abs().sqrt(), x.floor(),
        x.ceil(), x.abs().log2(), x.exp(), x.expm1(), x.abs().log(), x.abs().log1p(),
        x.abs().rsqrt(), x.sin(), x.cos(), x.erf(), x.square(), x.reciprocal(), x.sign(),
        x.log().isnan(), (1 / x.floor()).isinf(), x.bool(),
    ],
    "activations": lambda x: [
        F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.tanh(), x.sigmoid(),
        F.leaky_relu(x, 0.2), F.elu(x, 0.5), F.selu(x), F.celu(x, 2.0), F.softplus(30 * x),
        F.mish(x), F.relu6(5 * x), F.hardtanh(x), F.hardswish(3 * x), F.hardsigmoid(3 * x),
        F.glu(x), F.logsigmoid(x), F.softsign(x), F.prelu(x, x[0, 0, :1]), F.log_softmax(x, 1),
        x.softmax(0),
    ],
    "binary": lambda x: [
        2 - x, x.add(x[:1], alpha=3), x.sub(x[..., :1], alpha=2), x / x[:, :1], x // 0.3, x % -0.7,
        x.fmod(0.7), x**3, 2**x, x.minimum(-x), x.max(x * x), x.clamp(-1, 0.5), x.clamp(min=0),
        torch.where(x > 0, x, 7.0), x.masked_fill(x <= 0, -math.inf), (x >= 1) | (x < -1),
        (x > 0) ^ (x > 1), ~(x == x), x.logical_and(x > 0),
    ],
    "integers": lambda x: [
        ints(x) // 3, ints(x) % -4, ints(x) ** 3, ints(x).div(3, rounding_mode="trunc"),
        ints(x) / 2, ints(x) & 6, ~ints(x), ints(x).relu(), ints(x).cumsum(1), (x > 0).sum(),
        ints(x).int() + 1, ints(x) * 2**40 + 1, torch.arange(3, 3 * x.shape[1], 2),
        torch.arange(0, 1, 0.25), x * x.shape[1] ** -0.5, x / math.prod(x.shape),
    ],
    "reductions": lambda x: [
        x.argmax(1), ints(x).argmin(), x.log().argmax(-1, keepdim=True),
        x.sum(), x.mean((0, 2), keepdim=True), x.amax(1), x.min(-1).values, x.max(), x.var(1),
        x.std(-1, unbiased=False), (x > 1).any(1), (x > -2).all(), x.cumsum(0), x.norm(dim=-1),
        F.normalize(x, dim=1), x.diff(dim=1, prepend=x[:, :1]),
        F.layer_norm(x.unflatten(-1, (3, 4)), (3, 4)), F.rms_norm(x, [12], x[0, 0]),
    ],
    "choices": lambda x: [
        *x.topk(3), *x.topk(2, largest=False), *x.log().sort(stable=True), x.argsort(),
        *x.floor().sort(descending=True, stable=True), *x.mT.topk(12, 1), *x.floor().max(1),
        *ints(x).min(0, keepdim=True), *x.log().min(-1), *x[0, 0, 0].max(0),
        F.one_hot(x.argmax(-1), 12),
        torch.zeros_like(x).scatter_(-1, x.topk(2).indices, x.exp()),
        x.scatter(2, ints(x).abs()[..., :5] % 12, -math.inf),
        (ints(x) + 2**40).scatter(2, ints(x).abs() % 3, ints(x) + 2**50),
        x.mT.scatter_add(1, ints(x).abs().mT % 12, x.mT),
    ],
    "shapes": lambda x: [
        torch.eye(x.shape[1], 5),
        x.flatten(), x.flatten(1), x.view(-1, 4), x.transpose(0, 1).reshape(x.shape[0], -1, 3),
        x.permute(2, 0, 1).flatten(0, 1), x[0].T, x.movedim(0, 2), x[:, None].expand(-1, 3, -1, -1),
        x.repeat(2, 1, 2, 3), x.repeat_interleave(2, 1), torch.stack([x, -x], 1),
        torch.cat([x[:, :1], x], 1), torch.cat(x.chunk(5, -1)[::-1], 2),
        F.pad(x, (1, 0, 0, 2), value=4), x.new_ones(x.shape[1], 2), torch.full_like(x, 2.5),
        x.triu(1), x.tril(-1),
    ],
    "indexing": lambda x: [
        x[:, -1], x[1, :, 3], x[:, 1:], x[:, -2:], x[:, :-1], x[..., 1:11:3], x.flip(1, 2),
        x.roll(5, 2), x[:, torch.tensor([1, 0, -1])],
        x[torch.tensor([0, 1]), :, torch.tensor([[3], [4]])], x.gather(2, ints(x).abs() % 12),
        x.index_select(1, torch.tensor([1, 1])), F.embedding(ints(x).abs() % 4, x[0, 0].view(4, 3)),
        written(x), without_autocast(x),
    ],
    "products": lambda x: [
        x @ x.mT, x @ x[0, 0], x[0, 0] @ x.mT,
        torch.baddbmm(x[:, :1, :1], x, x.mT, beta=2, alpha=3), torch.einsum("bid,bjd->ij", x, x),
        torch.einsum("...d,e,d", x, x[0, 0, :5], x[0, 1]), torch.einsum("bid,cjd->jbc", x, x),
        F.linear(x, x[0, 0].view(1, 12), x[0, 0, :1]),
        F.conv1d(x[:, :1], x[0, 0].view(2, 1, 6)[..., :5], stride=5),
        F.scaled_dot_product_attention(x, x, x[..., :5], is_causal=True),
        F.scaled_dot_product_attention(x, x, x, x[..., :1] > 0),
        attention(x, -1e9, x[:, :, 0] * 0 + x[:, :1, 0] > 0), attention(x, -0.5, x[..., 0] > 0),
    ],
}  # fmt: skip


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(("dynamic", "target"), [(False, "cpu"), (True, "cpu"), (True, "cuda")])
@pytest.mark.parametrize("group", GROUPS)
def test_ops(group, dynamic, target):
    torch.manual_seed(0)
    module, shapes = (
        Applying(GROUPS[group]),
        [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] if dynamic else None,
    )
    sharded = kerf.shard(
        module, (torch.randn(3, 7, 12),), mesh={"tp": 2}, dynamic_shapes=shapes, target=target
    )
    x = torch.randn(4, 9, 12) if dynamic else torch.randn(3, 7, 12)
    torch.testing.assert_close(
        *(dict(enumerate(own(x))) for own in (sharded, module)),
        rtol=1e-5,
        atol=1e-5,
        equal_nan=group == "choices",
    )


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_bad_indices_and_divisors(target):
    module = Applying(lambda x: torch.arange(5)[x] + 7 // x)
    sharded = kerf.shard(module, (torch.tensor([1, 2]),), mesh={"tp": 2}, target=target)
    for bad, words in ([1, 5], "outside"), ([-6, 1], "outside"), ([0, 1], "divided by 0"):
        with pytest.raises(kerf.KerfError, match=words):
            sharded(torch.tensor(bad))
    assert sharded(torch.tensor([-5, 4])).tolist() == [-2, 5]


def test_an_output_argument_is_written():
    def doubled(x):
        y = torch.zeros(2, 3)
        torch.mul(x, 2, out=y[0])
        return y + 1

    sharded = kerf.shard(Applying(doubled), (torch.ones(3),), target="cpu")
    assert sharded(torch.arange(3.0)).tolist() == [[1, 3, 5], [1, 1, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_default_epsilon(dtype):
    norm, x = nn.RMSNorm(12).to(dtype), (torch.randn(2, 12) / 1000).to(dtype)
    torch.testing.assert_close(kerf.shard(norm, (x,), target="cpu")(x), norm(x))


def test_a_branch_on_a_size_is_checked():
    module = Applying(lambda x: (x + 1 if x.shape[0] % 4 == 0 else x * 2, x.shape[0]))
    sharded = kerf.shard(module, (torch.ones(5),), dynamic_shapes=[{0: Dim.AUTO}], target="cpu")
    doubled, length = sharded(torch.arange(3.0))
    assert doubled.tolist() == [0, 2, 4] and repr(length) == "3"
    with pytest.raises(kerf.KerfError, match=r"traced for sizes with .*x.shape\[0\], 4"):
        sharded(torch.ones(8))


def test_the_docs_list_every_op():
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    listed = set(re.findall(r"`(\w+)`", page.partition("## Ops")[2]))
    assert {
        op
        for op in export.TRANSLATORS | choices.TABLE
        if not re.match(r"_|sym_|lift_|native_|detach_", op)
    } <= listed
