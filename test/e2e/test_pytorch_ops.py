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
from kerf.pytorch.table import INFERENCE, TRANSLATORS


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


def put(x, index, values, adds=False):
    if adds:
        return x.index_put(index, values, accumulate=True)
    y = x.clone()
    y[index] = values
    return y


def image(x):
    return x.unflatten(-1, (2, 6)).transpose(1, 2)


SOME, TWICE = torch.tensor([5, 0, -1]), torch.tensor([2, 7, 2])
EDGES = torch.tensor([0.0, -0.0, 1, -1, 1e-20, 3e38, math.inf, -math.inf, math.nan])
KERNEL = torch.arange(36.0).sin().view(2, 2, 3, 3)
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
        F.one_hot(x.argmax(-1), 12), *(ints(x) + 2**60).sort(stable=True),
        *ints(x).int().sort(descending=True, stable=True),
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
        x.gather(2, (ints(x).abs()[0, :, :5] % 12).expand(x.shape[0], -1, -1)),
        x.gather(1, SOME[1:2, None].expand(2, 3, 4)), x.gather(-1, TWICE.expand(*x.shape[:2], 3)),
        written(x), without_autocast(x),
    ],
    "windows": lambda x: [
        x.unfold(1, 3, 2), x.unfold(-1, 4, 1), F.pad(x, (-1, 2, 1, -2), value=3),
        *(F.pad(image(x), (2, 3, 1, 0), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (-1, 2), "circular"), F.pad(x, (3, -2), "circular"),
        F.conv_transpose3d(image(x)[0, :, None], KERNEL[..., None], stride=(4, 2, 1)),
        F.avg_pool1d(x, 3, 2), F.avg_pool1d(x, 4, 3, 1, True), F.max_pool1d(x, 3, 2, 1, 2),
        F.avg_pool2d(image(x), (3, 2), 2, 1, count_include_pad=False), F.max_pool2d(image(x), 3),
        F.max_pool3d(image(x)[:, None], 2, 1), F.adaptive_avg_pool1d(x.mT, 1),
        F.adaptive_avg_pool2d(image(x), (4, 11)), F.pixel_shuffle(x.mT[..., None], 2),
        F.conv_transpose2d(image(x), KERNEL, x[0, 0, :2], (2, 3), 1, (1, 0), dilation=(1, 2)),
        F.conv_transpose1d(x.mT[:, :2], KERNEL[:, :, 0], stride=3, groups=2),
    ],
    "resampling": lambda x: [
        *(F.interpolate(image(x), (5, 11), mode=own) for own in ("nearest", "bilinear", "bicubic")),
        F.interpolate(image(x), scale_factor=2, mode="bilinear", align_corners=True),
        F.interpolate(x.mT, 10, mode="linear"),
        F.interpolate(x, scale_factor=1.7), (x * 2).floor().div(2).round(), (x * 9).round(),
        *(
            F.grid_sample(image(x).log(), x.unflatten(-1, (6, 2)), mode, edge, edge == "border")
            for mode in ("bilinear", "nearest") for edge in ("zeros", "border")
        ),
    ],
    "channels": lambda x: [
        F.batch_norm(x.mT, x[0, 0], x[0, 1].exp(), x[1, 0], x[1, 1]),
        F.batch_norm(x[0], x[0, 0], x[0, 1].exp()), F.group_norm(x.mT, 3, x[0, 0], x[0, 1]),
        F.group_norm(image(x) + 100, 2, eps=0.1) / 100,
    ],
    "writes": lambda x: [
        put(x, (..., SOME), x[..., :3] * 2), put(x, (slice(None), SOME), x[0, 0]),
        put(x, (SOME[1:], slice(None), SOME[:, None]), x[0, :, 0]), put(x, x > 0, 7.0),
        put(x, x[..., 0] > 0, x[0, 0]), put(x, (slice(None), x[0] > 0), -1.0),
        put(ints(x), (..., SOME), 2**40 + 1), put(x[0, 0], (TWICE,), x[1, 0, :3], adds=True),
        x.index_add(2, TWICE, x[..., 3:6], alpha=2), x.index_copy(1, SOME[:2], -x[:, :2]),
        x.index_fill(2, SOME, 3), x * ints(x).max().item() + x.sum().item() / 9,
    ],
    "segments": lambda x: [
        *(
            x.scatter_reduce(2, ints(x).abs() % 7, x.flip(2), kind, include_self=keeps)
            for kind in ("sum", "mean", "amax", "amin") for keeps in (False, True)
        ),
        *(ints(x).scatter_reduce(2, ints(x).abs() % 5, -ints(x), own) for own in ("amax", "amin")),
        x.scatter_reduce(2, ints(x).abs() % 7, (x + 2).log(), "amax"),
    ],
    "angles": lambda x: [
        x.clamp(-1.4, 1.4).tan(), (x * x * x * 99).atan(), x.asin(), x.acos(), ints(x).atan(),
        x.atan2(x.flip(2)), EDGES.atan2(EDGES[:, None]), EDGES.acos(), EDGES.asin() * 1e20,
    ],
    "products": lambda x: [
        torch.einsum("bhld,lrd->bhlr", image(x), x[0].unflatten(-1, (2, 6))),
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
        equal_nan=group in ("choices", "resampling", "segments", "angles"),
    )


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_bad_indices_and_divisors(target):
    module = Applying(lambda x: torch.arange(5)[x] + 7 // x)
    sharded = kerf.shard(module, (torch.tensor([1, 2]),), mesh={"tp": 2}, target=target)
    for bad, words in ([1, 5], "outside"), ([-6, 1], "outside"), ([0, 1], "divided by 0"):
        with pytest.raises(kerf.KerfError, match=words):
            sharded(torch.tensor(bad))
    assert sharded(torch.tensor([-5, 4])).tolist() == [-2, 5]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64], ids=str)
def test_a_buffer_may_hold_integers(dtype, target):
    module = Applying(lambda x: x * module.table[:2, 1:] + module.table.sum())
    module.table = nn.Buffer(torch.arange(-4, 8).view(3, 4).to(dtype))
    x = torch.randn(2, 3)
    sharded = kerf.shard(module, (x,), mesh={"tp": 2}, target=target)
    torch.testing.assert_close(sharded(x), module(x))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_value_may_decide_a_size(target):
    def ends(x):
        span = x[0].item()
        return (torch.arange(9)[4 - span : 4 + span] * x[1]).sum()

    sharded = kerf.shard(Applying(ends), (torch.tensor([2, 5]),), target=target)
    for x in torch.tensor([[0, 3], [1, 3], [4, 3], [7, 3]]):
        assert sharded(x) == ends(x)


@pytest.mark.parametrize(
    ("function", "other", "words"),
    [(lambda x, n: x[:n] + x, 1, "another size"), (lambda x, n: x[:n].squeeze(), 1, "squeeze")],
)
def test_what_the_export_assumed_of_a_slice_is_checked(function, other, words):
    module, x = Applying(lambda x: function(x, x[0].item())), torch.tensor([4, 7, 8, 9])
    sharded = kerf.shard(module, (x,), target="cpu")
    assert sharded(x).tolist() == module(x).tolist()
    with pytest.raises(kerf.KerfError, match=words):
        sharded(torch.tensor([other, 7, 8, 9]))


@pytest.mark.parametrize(("factor", "shapes"), [(1.05, None), (2.05, None), (1.7, [{2: Dim.AUTO}])])
def test_a_scale_factor_that_pytorch_may_ignore_is_refused(factor, shapes):
    module = Applying(lambda x: F.interpolate(x, scale_factor=factor))
    with pytest.raises(kerf.KerfError, match="give it a size"):
        kerf.shard(module, (torch.ones(1, 1, 10, 10),), dynamic_shapes=shapes, target="cpu")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resampling(mode, target):
    sizes = [{"size": own} for own in [(5, 7), (30, 3), (16, 40), (1, 2)]]
    settings = [*sizes, {"scale_factor": 0.3}, {"scale_factor": (1.7, 0.5)}]
    module = Applying(
        lambda x: [F.interpolate(x, **own, mode=mode, antialias=True) for own in settings]
    )
    x = torch.randn(2, 3, 16, 23)
    x[0, 0, 5, 7] = math.nan
    torch.testing.assert_close(
        kerf.shard(module, (x,), target=target)(x), module(x), rtol=0, atol=2e-5, equal_nan=True
    )


def test_a_table_in_f64_keeps_its_precision(tmp_path):
    def placed(x):
        angles = torch.arange(3, dtype=torch.float64, device=x.device) + 1e9
        for _ in range(400):
            angles = angles + 1
        literal = torch.tensor([1e9 + 1], dtype=torch.float64)
        return x + angles.sin().to(x.dtype) + (angles > 1e9 + 400) + literal.cos().type_as(x)

    x = torch.randn(2, 3)
    sharded = kerf.shard(Applying(placed), (x,), mesh={"tp": 2}, target="cpu")
    torch.testing.assert_close(sharded(x), placed(x))
    sharded.save(tmp_path / "saved")
    with pytest.raises(kerf.KerfError, match="float64"):
        kerf.shard(Applying(lambda x: (x.double() + 1e9).sin().float()), (x,), target="cpu")


@pytest.mark.parametrize(
    "check",
    [
        lambda x: torch._check(x.max().item() < 5),
        lambda x: torch._check(x.max().item() == 4),
        lambda x: torch._check((x < 5).all().item()),
        lambda x: torch._check_tensor_all(x < 5),
        lambda x: torch._check((x.max() / 2).item() == 2.0),
    ],
)
def test_a_check_of_a_value_is_made_in_every_call(check):
    sharded = kerf.shard(Applying(lambda x: check(x) or x + 1), (torch.arange(2, 5),), target="cpu")
    assert sharded(torch.tensor([4, 0, 1])).tolist() == [5, 1, 2]
    with pytest.raises(kerf.KerfError, match="assertion"):
        sharded(torch.tensor([0, 5, 1]))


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
        op for op in TRANSLATORS | INFERENCE if not re.match(r"_|sym_|lift_|native_|detach_", op)
    } <= listed
