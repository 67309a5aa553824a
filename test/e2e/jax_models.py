"""One layer of a transformer in the ways that people write it in JAX."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, SIZE, INNER = 24, 4, 30


def rms(x, gain):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * gain


def rms_of_flax(x, gain):
    return x * (lax.rsqrt(jnp.mean(lax.square(x), -1)[..., None] + 1e-6) * gain)


def rms_by_division(x, gain):
    return gain * (x / jnp.sqrt((x**2).sum(-1)[..., None] / x.shape[-1] + 1e-6))


def layer_norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def layer_norm_of_flax(x, gain):
    mean = x.mean(-1)
    variance = jnp.maximum(0.0, lax.square(x).mean(-1) - lax.square(mean))
    return (x - mean[..., None]) * (lax.rsqrt(variance[..., None] + 1e-5) * gain)


NORMS = [rms, rms_of_flax, rms_by_division, layer_norm, layer_norm_of_flax]


# Rotations and attentions take [..., tokens, heads, size].
def angles(x):
    return (jnp.arange(x.shape[-3])[:, None] * 100.0 ** -jnp.arange(0, 1, 2 / SIZE))[:, None]


def quarter_turn(x):
    both, (a, b) = jnp.concatenate([angles(x)] * 2, -1), jnp.split(x, 2, -1)
    return x * jnp.cos(both) + jnp.concatenate([-b, a], -1) * jnp.sin(both)


def halves(x):
    cos, sin, (a, b) = jnp.cos(angles(x)), jnp.sin(angles(x)), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def pairs(x):
    cos, sin, a, b = jnp.cos(angles(x)), jnp.sin(angles(x)), x[..., ::2], x[..., 1::2]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def every_two(x):
    cos, sin = jnp.cos(angles(x)[..., np.arange(SIZE) // 2]), jnp.sin(angles(x).repeat(2, -1))
    turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * cos + turned * sin


def unstacked(x):
    cos, sin = (turn(angles(x)[:, 0]) for turn in (jnp.cos, jnp.sin))
    both = x.swapaxes(-2, -3).reshape(*x.shape[:-3], x.shape[-2], x.shape[-3], -1, 2)
    a, b = both[..., 0], both[..., 1]
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).swapaxes(-3, -4).reshape(x.shape)


def by_roll(x):
    cos, sin = jnp.tile(jnp.cos(angles(x)), 2), jnp.tile(jnp.sin(angles(x)), 2)
    return x * cos + jnp.roll(x, SIZE // 2, -1) * np.repeat([-1.0, 1], SIZE // 2) * sin


def by_flip(x):
    cos, sin = jnp.tile(jnp.cos(angles(x)), 2), jnp.sin(angles(x))
    swapped = jnp.flip(x.reshape(*x.shape[:-1], 2, -1), -2).reshape(x.shape)
    return 0.5 * x * cos - swapped * jnp.concatenate([sin, -sin], -1)


def by_matrices(x):
    cos, sin = jnp.cos(angles(x)), jnp.sin(angles(x))
    matrices = jnp.stack([cos, -sin, sin, cos], -1).reshape(*cos.shape, 2, 2)
    return (matrices * x.reshape(*x.shape[:-1], -1, 1, 2)).sum(-1).reshape(x.shape)


def deinterleaved(x):
    cos, sin, a, b = jnp.cos(angles(x)), jnp.sin(angles(x)), x[..., ::2], x[..., 1::2]
    return jnp.concatenate([b * cos - a * sin, a * cos + b * sin], -1)


def in_part(x):
    cos, sin = jnp.cos(angles(x)[..., :1]), jnp.sin(angles(x)[..., :1])
    a, b = x[..., :1], x[..., 1:2]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 2:]], -1)


ROTATIONS = [quarter_turn, halves, pairs, every_two, unstacked]


def causal(q):
    return jnp.tril(jnp.ones((q.shape[-3],) * 2, bool))


def repeated(q, k, v):
    return (jnp.repeat(x, q.shape[-2] // k.shape[-2], -2) for x in (k, v))


def built_in(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def by_einsum(q, k, v):
    k, v = repeated(q, k, v)
    scores = jnp.einsum("...thd,...shd->...hts", q / SIZE**0.5, k)
    weights = jax.nn.softmax(jnp.where(causal(q), scores, -jnp.inf))
    return jnp.einsum("...hts,...shd->...thd", weights, v)


def by_matmul(q, k, v):
    mask = jnp.where(causal(q), 0.0, -1e9)
    q, k, v = (x.swapaxes(-2, -3) for x in (q, *repeated(q, k, v)))
    powers = jnp.exp(q @ (k * 0.5).mT + mask)
    return ((powers * (1 / powers.sum(-1, keepdims=True))) @ v).swapaxes(-2, -3)


def in_groups(q, k, v):
    groups = q.reshape(*k.shape[:-1], -1, SIZE) * 0.5
    scores = jnp.einsum("...tkgd,...skd->...tkgs", groups, k)
    weights = jax.nn.softmax(jnp.where(causal(q)[:, None, None], scores, -1e30))
    return jnp.einsum("...tkgs,...skd->...tkgd", weights, v).reshape(q.shape)


def keys_first(q, k, v):
    k, v = repeated(q, k, v)
    scores = jnp.einsum("...shd,...thd->...sth", k, q) / 2
    weights = jax.nn.softmax(jnp.where(causal(q).T[..., None], scores, -1e30), -3)
    return jnp.einsum("...shd,...sth->...thd", v, weights)


def head_by_head(q, k, v):
    def one(q, k, v):
        return jax.nn.softmax(jnp.where(mask, q @ k.mT / 2, -1e30)) @ v

    mask = causal(q)
    return jax.vmap(one, -2, -2)(q, *repeated(q, k, v))


def with_where(q, k, v):
    k, v = repeated(q, k, v)
    weights = jax.nn.softmax(jnp.einsum("...thd,...shd->...hts", q, k) / 2, where=causal(q))
    return jnp.einsum("...hts,...shd->...thd", weights, v)


def by_logsumexp(q, k, v):
    groups = q.reshape(*k.shape[:-1], -1, SIZE)
    scores = jnp.where(causal(q), jnp.einsum("...tkgd,...skd->...kgts", groups, k) / 2, -jnp.inf)
    weights = jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True))
    return jnp.einsum("...kgts,...skd->...tkgd", weights, v).reshape(q.shape)


def by_log_softmax(q, k, v):
    k, v = (x[..., jnp.arange(q.shape[-2]) // (q.shape[-2] // k.shape[-2]), :] for x in (k, v))
    logs = jax.nn.log_softmax(jnp.einsum("...thd,...shd->...hts", q, k) / 2, where=causal(q))
    return jnp.einsum("...hts,...shd->...thd", jnp.exp(logs), v)


def divided_last(q, k, v):
    groups = q.reshape(*k.shape[:-1], -1, SIZE)
    scores = jnp.einsum("...tkgd,...skd->...tkgs", groups, k) / 2
    powers = jnp.exp(scores - scores.max(-1, keepdims=True)) * causal(q)[:, None, None]
    mixed = jnp.einsum("...tkgs,...skd->...tkgd", powers, v)
    return (mixed / powers.sum(-1)[..., None]).reshape(q.shape)


def by_sums(q, k, v):
    k, v = (x[..., None, :, :, :] for x in repeated(q, k, v))
    scores = (q[..., None, :, :] * k).sum(-1) / 2
    powers = jnp.where(causal(q)[..., None], jnp.exp(scores), 0)
    return (powers[..., None] * v).sum(-3) * (1 / powers.sum(-2))[..., None]


ATTENTIONS = [built_in, by_einsum, by_matmul, in_groups, keys_first, head_by_head, with_where,
              by_logsumexp, by_log_softmax, divided_last, by_sums]  # fmt: skip


def masked(mask, repeat=repeated):
    """Attention whose scores go through `mask`, which also gets a bias and who sees whom. The
    first query sees nobody, and its scores are large."""

    def attend(q, k, v):
        k, v = repeat(q, k, v)
        tokens, heads = q.shape[-3:-1]
        first = np.arange(tokens)[:, None] == 0
        scores = jnp.einsum("...thd,...shd->...hts", q * np.where(first, 100, 1)[..., None], k)
        weights = jax.nn.softmax(mask(scores, *normal((heads, tokens, tokens)), causal(q) & ~first))
        return jnp.einsum("...hts,...shd->...thd", weights, v)

    return attend


def in_any_layout(weigh, layout):
    """Attention whose weights are any function of its scores, along the last dimension."""

    def attend(q, k, v):
        if layout == "repeated":
            k, v = repeated(q, k, v)
            weights = weigh(jnp.einsum("...thd,...shd->...hts", q, k), causal(q))
            return jnp.einsum("...hts,...shd->...thd", weights, v)
        groups = q.reshape(*k.shape[:-1], -1, SIZE)
        sees = causal(q) if layout == "kgts" else causal(q)[:, None, None]
        weights = weigh(jnp.einsum(f"...tkgd,...skd->...{layout}", groups, k), sees)
        return jnp.einsum(f"...{layout},...skd->...tkgd", weights, v).reshape(q.shape)

    return attend


def in_two_parts(q, k, v):
    """As with a cache and new keys: two matmuls on each side of one softmax."""
    groups = q.reshape(*k.shape[:-1], -1, SIZE)
    parts = [jnp.einsum("btkgd,bskd->bkgts", groups, own) for own in (k[:, :2], k[:, 2:])]
    weights = jnp.split(jax.nn.softmax(jnp.concatenate(parts, -1)), [2], -1)
    both = zip(weights, (v[:, :2], v[:, 2:]), strict=True)
    return sum(jnp.einsum("bkgts,bskd->btkgd", *own) for own in both).reshape(q.shape)


def with_one_query(q, k, v):
    k, v = repeated(q, k, v)
    weights = jax.nn.softmax(jnp.einsum("thd,bshd->bhts", q[0], k))
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def in_pages(q, k, v):
    k, v = (x[:, :4].reshape(2, 2, 2, -1, SIZE)[:, ::-1].reshape(2, 4, -1, SIZE) for x in (k, v))
    return jax.nn.dot_product_attention(q, k, v, mask=np.tri(5, 4, dtype=bool))


def with_relative_keys(q, k, v):
    """As in DeBERTa: each query also meets a key for its distance to each other token."""
    k, v = repeated(q, k, v)
    to_all = jnp.einsum("bthd,rhd->bhtr", q, *normal(q.shape[1:])).reshape(-1, 5, 5)
    back = jnp.broadcast_to(
        jnp.clip(jnp.arange(5)[:, None] - jnp.arange(5) + 2, 0, 4), to_all.shape
    )
    scores = jnp.einsum("bthd,bshd->bhts", q, k)
    scores += jnp.take_along_axis(to_all, back, -1, mode="clip").reshape(scores.shape)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)


def on_a_grid(patches, *weights):
    """The tokens are the rows and columns of an image."""
    x = (patches @ weights[0]).reshape(2, 6, WIDTH)
    q, k, v = ((rms(x, 1) @ own).reshape(2, 6, -1, SIZE) for own in weights[1:4])
    return x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ weights[4]


def with_sink(scores, sees):
    shape = *scores.shape[:-1], 1
    sinks = jnp.sin(sum(lax.broadcasted_iota(float, shape, dim) for dim in range(scores.ndim)))
    return jax.nn.softmax(jnp.concatenate([jnp.where(sees, scores, -1e9), sinks], -1))[..., :-1]


def by_stick_breaking(scores, sees):
    logs = jnp.where(sees, jax.nn.log_sigmoid(-scores), 0)
    return jnp.exp(scores + logs.sum(-1, keepdims=True) - logs.cumsum(-1) + logs) * sees


WEIGHINGS = {
    "sink": with_sink,
    "sigmoid": lambda scores, sees: jax.nn.sigmoid(scores - 1) * sees,
    "cap last": lambda s, sees: jax.nn.softmax(3 * jnp.tanh(jnp.where(sees, s, -1e9))),
    "stick breaking": by_stick_breaking,
}


def latent(x, query, down, up, shared, out):
    """The keys of all heads end in the same features."""
    q = (x @ query).reshape(2, 5, -1, 2 * SIZE)
    k, v = jnp.split((rms(x @ down, 1) @ up).reshape(2, 5, -1, 2 * SIZE), 2, -1)
    k = jnp.concatenate([k, jnp.broadcast_to(halves((x @ shared)[:, :, None]), k.shape)], -1)
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 8)
    return jnp.einsum("bhts,bshd->bthd", weights, v).reshape(2, 5, -1) @ out


def decoding(update):
    """A step that returns its KV cache, with its arguments."""

    def step(x, keys, values, place, fused, out):
        parts = jnp.split(x @ fused, np.cumsum([28, 4]) * SIZE, -1)
        q, k, v = (own.reshape(*x.shape[:-1], -1, SIZE) for own in parts)
        keys, values = update(keys, halves(k), place), update(values, v, place)
        mixed = jax.nn.dot_product_attention(halves(q), keys, values)
        return mixed.reshape(*x.shape[:-1], -1) @ out, keys, values

    x, keys, fused, out = normal(
        (2, 1, WIDTH), (2, 9, 4, SIZE), (WIDTH, 36 * SIZE), (28 * SIZE, WIDTH)
    )
    return step, [x, keys, keys[::-1].copy(), np.array(3, np.int32), fused, out]


UPDATES = {
    "none": lambda cache, new, _: new,
    "appended": lambda cache, new, _: jnp.concatenate([cache, new], 1),
    "at a constant": lambda cache, new, _: jnp.asarray(cache).at[:, 3:4].set(new),
    "at each row's own": lambda cache, new, place: (
        jnp.asarray(cache).at[jnp.arange(2)[:, None], place + jnp.arange(2)[:, None]].set(new)
    ),
    "row by row": lambda cache, new, place: jax.vmap(
        lambda own, row, at: lax.dynamic_update_slice(own, row, (at, 0, 0))
    )(cache, new, place * jnp.arange(2)),
    "at an input": lambda cache, new, place: lax.dynamic_update_slice(cache, new, (0, place, 0, 0)),
}


def plainly(scores, _, sees):
    return jnp.where(sees, scores, -1e9)


def stacked(q, k, v):
    return (jnp.stack([x] * (q.shape[-2] // k.shape[-2]), -2).reshape(q.shape) for x in (k, v))


def taken(q, k, v):
    owners = jnp.arange(q.shape[-2]) // (q.shape[-2] // k.shape[-2])
    return (jnp.take(x, owners, -2) for x in (k, v))


def constrained(x, gain):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "model")
    layout = jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "model"))
    return rms(lax.with_sharding_constraint(x, layout), gain)


def as_complex(turns):
    def rotate(x):
        turned = lax.complex(x[..., ::2], x[..., 1::2]) * turns(x)
        return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape)

    return rotate


TURNS = np.exp(1j * np.arange(9 * SIZE // 2, dtype=np.float32)).reshape(9, 1, -1)
# Each changes one part of a spelling.
VARIATIONS = {
    "bias and mask": {"attend": masked(lambda s, bias, sees: jnp.where(sees, s + bias, -1e13))},
    "mask and bias": {"attend": masked(lambda s, bias, sees: jnp.where(sees, s, -1e30) - bias)},
    "bias and -1e9": {"attend": masked(lambda s, bias, sees: jnp.where(sees, s + bias, -1e9))},
    "mask as a factor": {"attend": masked(lambda s, _, sees: s * sees - 1e10 * (1 - sees))},
    "table as a factor": {
        "attend": masked(lambda s, bias, _: (s + bias) * np.tri(5) - 1e4 * (1 - np.tri(5)))
    },
    "two masks": {
        "attend": masked(lambda s, bias, sees: jnp.where(bias > 1, -1e4, jnp.where(sees, s, -1e4)))
    },
    "soft cap": {"attend": masked(lambda s, _, sees: jnp.where(sees, 3 * jnp.tanh(s / 4), -1e30))},
    "built-in bias": {
        "attend": lambda q, k, v: jax.nn.dot_product_attention(
            q, k, v, *normal((q.shape[-2], 5, 5)), is_causal=True
        )
    },
    "stacked heads": {"attend": masked(plainly, stacked)},
    "taken heads": {"attend": masked(plainly, taken)},
    "gain first": {"norm": lambda x, g: g * x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))},
    "gain and division": {
        "norm": lambda x, g: g * (x - x.mean(-1)[..., None]) / jnp.sqrt(x.var(-1)[..., None] + 1e-5)
    },
    "sum of squares": {
        "norm": lambda x, g: g * x * lax.rsqrt(jnp.einsum("...d,...d->...", x, x) + 0.1)[..., None]
    },
    **{
        own.__name__: {"rotate": own}
        for own in (by_roll, by_flip, by_matrices, deinterleaved, in_part)
    },
    "fused by group": {"weights": "by group"},
    "complex angles": {"rotate": as_complex(lambda x: jnp.exp(1j * angles(x)))},
    "complex table": {"rotate": as_complex(lambda x: jnp.take(TURNS, jnp.arange(5) + 2, 0))},
    "constraint": {"norm": constrained},
}
WEIGHTS = ["matrices", "transposed", "by head", "fused"]


def spelling(seed):
    """The first 55 seeds have every attention with every norm."""
    dice = np.random.default_rng(seed)
    heads, kv_heads = [(6, 2), (28, 4), (5, 5), (4, 1)][dice.integers(4)]
    return SimpleNamespace(
        attend=ATTENTIONS[seed % 11], norm=NORMS[seed % 5], rotate=ROTATIONS[dice.integers(5)],
        heads=heads, kv_heads=kv_heads, weights=WEIGHTS[dice.integers(4)],
        batch=[(), (1,), (2,)][dice.integers(3)], norms_heads=dice.random() < 0.3,
        has_constants=dice.random() < 0.3, is_generic=dice.random() < 0.3,
    )  # fmt: skip


def transformer(how):
    """A function and its arguments."""
    counts = how.heads, how.kv_heads, how.kv_heads
    shapes = {
        "matrices": [(WIDTH, n * SIZE) for n in counts] + [(how.heads * SIZE, WIDTH)],
        "transposed": [(n * SIZE, WIDTH) for n in counts] + [(WIDTH, how.heads * SIZE)],
        "by head": [(n, WIDTH, SIZE) for n in counts] + [(how.heads, SIZE, WIDTH)],
        "fused": [(WIDTH, sum(counts) * SIZE), (how.heads * SIZE, WIDTH)],
    }[how.weights.replace("by group", "fused")]
    x, *weights = normal(
        (*how.batch, 5, WIDTH), WIDTH, WIDTH, SIZE, (WIDTH, INNER), (INNER, WIDTH), *shapes
    )

    def project(h, *matrices):
        if how.weights == "by head":
            return [jnp.einsum("...d,hdk->...hk", h, w) for w in matrices]
        if how.weights == "by group":
            groups = (h @ matrices[0]).reshape(*h.shape[:-1], how.kv_heads, -1, SIZE)
            flat = [groups[..., :-2, :], groups[..., -2, :], groups[..., -1, :]]
        elif how.weights == "fused":
            flat = jnp.split(h @ matrices[0], np.cumsum(counts[:2]) * SIZE, -1)
        else:
            flat = [h @ w if how.weights == "matrices" else (w @ h.mT).mT for w in matrices]
        return [own.reshape(*h.shape[:-1], -1, SIZE) for own in flat]

    def layer(x, first, second, of_heads, up, down, *rest):
        q, k, v = project(how.norm(x, first), *rest[:-1])
        if how.norms_heads:
            q, k = rms(q, of_heads), rms(k, of_heads)
        mixed = how.attend(how.rotate(q), how.rotate(k), v)
        if how.weights == "by head":
            x += jnp.einsum("...hk,hkd->...d", mixed, rest[-1])
        else:
            out = rest[-1].T if how.weights == "transposed" else rest[-1]
            x += mixed.reshape(*x.shape[:-1], -1) @ out
        return x + jax.nn.silu(how.norm(x, second) @ up) @ down + of_heads[0]

    return (lambda x: layer(x, *weights), [x]) if how.has_constants else (layer, [x, *weights])


NORMS_OF_COLUMNS = [
    lambda x, g: x * lax.rsqrt(jnp.mean(x * x, -2, keepdims=True) + 1e-6) * g[:, None],
    lambda x, g: (
        g[:, None] * (x - x.mean(-2)[..., None, :]) / jnp.sqrt(x.var(-2) + 1e-5)[..., None, :]
    ),
    lambda x, g: layer_norm_of_flax(x.mT, g).mT,
]


def in_columns(norm, batch):
    """Two layers in which each token is a column, and their arguments."""

    def attend(h, query, key, value):
        q, k, v = ((w @ h).reshape(*batch, -1, SIZE, 5) for w in (query, key, value))
        scores = jnp.repeat(k, 7, -3).mT @ q / 2
        weights = jax.nn.softmax(jnp.where(np.tri(5, dtype=bool).T, scores, -1e30), -2)
        return (jnp.repeat(v, 7, -3) @ weights).reshape(*batch, -1, 5)

    def model(x, *weights):
        for gain, *qkv, out, up, down in (weights[:7], weights[7:]):
            x += out @ attend(norm(x, gain), *qkv)
            x += down @ jax.nn.silu(up @ norm(x, gain))
        return x

    matrices = [(n * SIZE, WIDTH) for n in (28, 4, 4)]
    layer = [WIDTH, *matrices, (WIDTH, 28 * SIZE), (INNER, WIDTH), (WIDTH, INNER)]
    return model, normal((*batch, WIDTH, 5), *layer * 2)


def scanned(how, layers=3):
    """The same layer several times, as a scan over stacked weights."""
    layer, (x, *one) = transformer(SimpleNamespace(**vars(how) | {"has_constants": False}))
    stacks = [w / 4 for w in normal(*((layers, *w.shape) for w in one))]

    def model(x, *stacks):
        return lax.scan(lambda x, own: (layer(x, *own), None), x, stacks)[0]

    return (lambda x: model(x, *stacks), [x]) if how.has_constants else (model, [x, *stacks])


def normal(*shapes):
    dice = np.random.default_rng(0)
    return [dice.standard_normal(shape, np.float32) / 2 for shape in shapes]
