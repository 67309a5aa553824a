"""Attention that is written as a loop over its heads, in JAX and in PyTorch."""

import jax
import jax.numpy as jnp
import jax_models as models
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from conftest import call, plan_of
from jax_models import SIZE, WIDTH
from jax_runs import assert_balanced, assert_close, run, run_lowered, write
from torch import nn
from torch.export import Dim

import kerf

HEADS, KV_HEADS = 28, 4


def rotated(x):
    return models.halves(x[..., None, :])[..., 0, :]


def attend(q, k, v, slope=0.0, weigh=jax.nn.softmax):
    back = jnp.arange(q.shape[-2])[:, None] - jnp.arange(q.shape[-2])
    scores = rotated(models.rms(q, 1)) @ rotated(k).mT / 2 - slope * back
    return weigh(jnp.where(back >= 0, scores, -1e10)) @ v


def in_groups(queries, keys, values, one=attend):
    members = len(queries) // len(keys)
    return [one(q, keys[n // members], values[n // members]) for n, q in enumerate(queries)]


def split(x, *matrices):
    return (jnp.split(x @ own, own.shape[1] // SIZE, -1) for own in matrices)


def indexed(x, *matrices):
    tensors = ((x @ own).reshape(*x.shape[:-1], -1, SIZE) for own in matrices)
    return ([own[..., n, :] for n in range(own.shape[-2])] for own in tensors)


def fused(x, matrix):
    heads = jnp.split(x @ matrix, HEADS + 2 * KV_HEADS, -1)
    return heads[:HEADS], heads[HEADS:-KV_HEADS], heads[-KV_HEADS:]


def own_matrices(x, *matrices):
    heads = [x @ own for own in matrices]
    return heads[:HEADS], heads[HEADS:-KV_HEADS], heads[-KV_HEADS:]


APART = [(WIDTH, n * SIZE) for n in (HEADS, KV_HEADS, KV_HEADS)]
PROJECTIONS = {
    split: APART,
    indexed: APART,
    fused: [(WIDTH, (HEADS + 2 * KV_HEADS) * SIZE)],
    own_matrices: [(WIDTH, SIZE)] * (HEADS + 2 * KV_HEADS),
}
LOOPS = {
    "concatenated": lambda *heads: jnp.concatenate(in_groups(*heads), -1),
    "stacked": lambda *heads: jnp.stack(in_groups(*heads), -2),
    "slopes": lambda q, k, v: jnp.concatenate(
        [attend(own, k[n // 7], v[n // 7], 0.9**n) for n, own in enumerate(q)], -1
    ),
    "sigmoid": lambda *heads: jnp.concatenate(
        in_groups(*heads, lambda *own: attend(*own, weigh=jax.nn.sigmoid)), -1
    ),
}


def layer(project, loop):
    def function(x, out, *matrices):
        return x + loop(*project(x, *matrices)).reshape(*x.shape[:-1], -1) @ out

    return function


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("batch", [(), (2,), "dynamic", "constants"], ids=str)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("project", PROJECTIONS)
def test_a_loop_over_heads_is_balanced(project, loop, batch, tmp_path):
    rows = (2, 5) if batch else (5,)
    x, *weights = models.normal((*rows, WIDTH), (HEADS * SIZE, WIDTH), *PROJECTIONS[project])
    function = layer(project, LOOPS[loop])
    model = write(
        tmp_path,
        lambda x, *own: function(x, *own or weights),
        [x] if batch == "constants" else [x, *weights],
        first_shape="b, t, _" if batch == "dynamic" else None,
    )
    plan, want = plan_of(model, tmp_path, "--mesh", "tp=8"), function(x, *weights)
    assert {name: n for name, n in plan["collectives"].items() if n} == {"all_reduce": 1}
    assert_balanced(plan)
    for target in ("cpu", "cuda"):
        assert_close(run(model, "--mesh", "tp=3", "--target", target), want)
    assert_close(run_lowered(model, 3), want)


UNLIKE = {
    "reversed": lambda q, k, v: in_groups(q[::-1], k, v),
    "tiled": lambda q, k, v: [attend(own, k[n % 4], v[n % 4]) for n, own in enumerate(q)],
    "one differs": lambda q, k, v: [*in_groups(q, k, v)[:-1], attend(q[-1], k[0], -v[3])],
    "scaled apart": lambda q, k, v: [own * (n + 2) for n, own in enumerate(in_groups(q, k, v))],
    "chained": lambda q, k, v: [(one := attend(q[0], k[0], v[0])), attend(one, k[1], v[1])] * 14,
    "shared queries": lambda q, k, v: [attend(q[0], *own) for own in zip(k, v, strict=True)] * 7,
    "shared keys": lambda q, k, v: [attend(own, k[0], v[n // 7]) for n, own in enumerate(q)],
}


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("project", [split, own_matrices])
@pytest.mark.parametrize("loop", UNLIKE)
def test_heads_that_are_not_alike_are_still_right(loop, project, tmp_path):
    arguments = models.normal((2, 5, WIDTH), (HEADS * SIZE, WIDTH), *PROJECTIONS[project])
    function = layer(project, lambda *heads: jnp.concatenate(UNLIKE[loop](*heads), -1))
    assert_close(run(write(tmp_path, function, arguments), "--mesh", "tp=3"), function(*arguments))


def test_branches_with_heads_of_their_own_stay_apart(tmp_path):
    def function(x, out, *matrices):
        heads = [(x @ own).reshape(2, 5, -1, SIZE) for own in matrices]
        branches = [models.by_einsum(*heads[n : n + 3]).reshape(2, 5, -1) for n in (0, 3)]
        return jnp.concatenate(branches, -1) @ out

    arguments = models.normal((2, 5, WIDTH), (2 * HEADS * SIZE, WIDTH), *APART * 2)
    raised = call("kerf-opt", write(tmp_path, function, arguments), "--kerf-raise").stdout
    assert raised.count("kerf.sdpa") == 2


def test_groups_of_heads_take_turns_on_the_ranks():
    class Grouped(nn.Module):
        def __init__(self):
            super().__init__()
            self.groups, self.out = (
                nn.ModuleList(nn.Linear(16, 8) for _ in range(4)),
                nn.Linear(32, 16),
            )

        def forward(self, x):
            groups = (own(x).unflatten(-1, (2, 4)).transpose(1, 2) for own in self.groups)
            mixed = [F.scaled_dot_product_attention(own, own, own) for own in groups]
            return self.out(torch.cat(mixed, 1).transpose(1, 2).flatten(2))

    module, x = Grouped().eval(), torch.randn(2, 5, 16)
    sharded = kerf.shard(module, (x,), mesh={"tp": 4}, target="cpu")
    torch.testing.assert_close(sharded(x), module(x))
    assert len({rank["weight_bytes"] for rank in sharded.plan["ranks"][1:]}) == 1


class Head(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused = is_fused
        self.projections = nn.ModuleList(nn.Linear(64, n) for n in ([48] if is_fused else [16] * 3))
        self.norm, self.turns = nn.LayerNorm(16), nn.Buffer(torch.randn(2, 16))
        nn.init.normal_(self.norm.weight)
        nn.init.normal_(self.norm.bias)
        self.sees = nn.Buffer(torch.ones(32, 32).tril())

    def forward(self, x):
        q, k, v = (part for own in self.projections for part in own(x).split(16, -1))
        q, (first, second) = self.norm(q), k.chunk(2, -1)
        k = k * self.turns[0] + torch.cat([-second, first], -1) * self.turns[1]
        if self.is_fused:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        hidden = self.sees[: x.shape[1], : x.shape[1]] == 0
        return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v


class Heads(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.heads, self.out = nn.ModuleList(Head(is_fused) for _ in range(5)), nn.Linear(80, 64)

    def forward(self, x):
        return x + self.out(torch.cat([head(x) for head in self.heads], -1))


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize(("ranks", "target"), [(3, "cpu"), (7, "cpu"), (2, "cuda")])
@pytest.mark.parametrize("shapes", [None, [{0: Dim("batch"), 1: Dim("length", max=31)}]])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_rank_holds_only_the_modules_of_its_heads(is_fused, shapes, ranks, target):
    module, x = nn.Sequential(Heads(is_fused), Heads(is_fused)).eval(), torch.randn(2, 7, 64)
    sharded = kerf.shard(module, (x,), mesh={"tp": ranks}, dynamic_shapes=shapes, target=target)
    torch.testing.assert_close(sharded(x), module(x))
    assert sharded.plan["collectives"] == {"all_reduce": 2}
    for name, weight in sharded.plan["weights"].items():
        if "projections" in name:
            assert sum(part is not None for part in weight["ranks"]) == 1, name


def test_the_modules_of_heads_can_be_quantised():
    module, x = Heads(is_fused=False).eval(), torch.randn(2, 7, 64)
    plain, small = (
        kerf.shard(module, (x,), mesh={"tp": 2}, target="cpu", quantize=own)
        for own in (None, "fp8")
    )
    sizes = [sum(rank["weight_bytes"] for rank in own.plan["ranks"]) for own in (plain, small)]
    assert sizes[1] < 0.6 * sizes[0]
    torch.testing.assert_close(small(x), module(x), rtol=0, atol=0.05)


def test_heads_whose_keys_differ_in_length_stay_apart():
    class TwoMemories(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries = nn.ModuleList(nn.Linear(8, 4) for _ in range(2))

        def forward(self, x, *memories):
            pairs = zip(self.queries, memories, strict=True)
            return torch.cat([F.scaled_dot_product_attention(q(x), m, m) for q, m in pairs], -1)

    module, inputs = (
        TwoMemories().eval(),
        tuple(torch.randn(2, *own) for own in [(3, 8), (5, 4), (6, 4)]),
    )
    shapes = [None, ({1: Dim("first")}, {1: Dim("second")})]
    sharded = kerf.shard(module, inputs, mesh={"tp": 2}, dynamic_shapes=shapes, target="cpu")
    torch.testing.assert_close(sharded(*inputs), module(*inputs))
