"""Experts, their gates, adapters and stacked weights in JAX, each spelled in many ways."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax_models import SIZE, WIDTH, built_in, halves, normal, rms


def experts(mix, x, router, up, down):
    """Each token takes 2 of them."""
    best, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
    gates = (jax.nn.one_hot(chosen, len(up)) * best[..., None]).sum(-2)
    return x + mix(jax.nn.silu(jnp.einsum("td,edf->tef", x, up)), down, gates)


def expert_by_expert(x, router, up, down):
    gates = jax.nn.softmax(x @ router)
    return x + sum(gates[:, n, None] * (jax.nn.silu(x @ up[n]) @ down[n]) for n in range(len(up)))


def experts_with_shares(x, router, up, down):
    """The best two gates are divided by their sum, as in Mixtral."""
    best, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
    shares = best / (best.sum(-1, keepdims=True) + 1e-20) * 2.5
    gates = [jnp.where(chosen == n, shares, 0).sum(-1, keepdims=True) for n in range(len(up))]
    return x + sum(gate * (jax.nn.silu(x @ up[n]) @ down[n]) for n, gate in enumerate(gates))


def masked_experts(x, router, up, down):
    gates, chosen = jax.nn.softmax(x @ router), (x @ router).argmax(-1, keepdims=True)
    for n, result in enumerate([jax.nn.silu(x @ up[n]) @ down[n] for n in range(len(up))]):
        if n % 2:
            x += jnp.where(chosen == n, result * gates[:, n, None], 0)
        else:
            x += jnp.where(chosen != n, 0, result) * gates[:, n, None]
    return x


def gated_experts(gate, x, router, up, down, biases):
    gates = gate(x @ router)
    results = (jax.nn.silu(x @ up[n]) @ down[n] + biases[n] for n in range(len(up)))
    return x + sum(gates[:, n, None] * result for n, result in enumerate(results))


def chosen_by_sort(scores):
    chosen = jnp.argsort(-scores)[:, :2]
    best = jnp.take_along_axis(jax.nn.softmax(scores), chosen, -1)
    return jnp.put_along_axis(jnp.zeros_like(scores), chosen, best, -1, inplace=False)


def chosen_by_einsum(scores):
    best, chosen = lax.top_k(scores, 2)
    return jnp.einsum("tk,tke->te", jax.nn.softmax(best), jax.nn.one_hot(chosen, 4))


# Each makes the gates of four experts from their scores.
GATES = {
    "sort": chosen_by_sort,
    "einsum": chosen_by_einsum,
    "clamped sum": lambda s: (p := jax.nn.sigmoid(s)) / jnp.maximum(p.sum(-1, keepdims=True), 1e-9),
    "steady sigmoid": lambda s: jnp.where(s >= 0, 1, e := jnp.exp(-abs(s))) / (1 + e),
}
# Each makes infinite factors of zeros and halves.
INFINITE_FACTORS = {
    "inverse": lambda s: 1 / s,
    "constant": lambda s: np.inf,
    "selected": lambda s: jnp.where(s > 0, jax.nn.sigmoid(s), -np.inf),
    "overflowing": lambda s: jax.nn.sigmoid(s) * 1e30 * jnp.tanh(s + 1) * 1e30,
    "over another sum": lambda s: jax.nn.sigmoid(s) / jnp.tanh(s).sum(-1, keepdims=True),
    "over a sum that cancels": lambda s: (
        (t := jnp.tanh(jnp.concatenate([s + 1, -s - 1], -1))) / t.sum(-1, keepdims=True)
    )[:, :1],
}


def stacked_experts(x, router, up, down):
    results = jnp.stack([jax.nn.silu(x @ up[n]) @ down[n] for n in range(len(up))], -1)
    return x + (results * jax.nn.softmax(x @ router)[:, None]).sum(-1)


def places_of(x, router, capacity=2):
    """For each token, expert and place in its buffer: the token's gate, if it goes there."""
    gates = jax.nn.softmax(x @ router)
    chosen = jax.nn.one_hot(gates.argmax(-1), gates.shape[-1], dtype=int)
    return gates[..., None] * jax.nn.one_hot(chosen.cumsum(-2) * chosen - 1, capacity)


def dispatched_experts(x, router, up, down):
    places = places_of(x, router)
    inner = jax.nn.silu(jnp.einsum("tec,td->ecd", (places > 0) * 1.0, x) @ up)
    return x + jnp.einsum("tec,ecd->td", places, inner @ down)


def experts_in_groups(x, router, up, down):
    groups = jnp.stack([x, -x])
    places = places_of(groups, router)
    taken = jnp.einsum("gtec,gtd->egcd", (places > 0) * 1.0, groups)
    inner = jax.nn.silu(jnp.einsum("egcd,efd->egcf", taken, down)) * (taken @ up[:, None])
    return jnp.einsum("gtec,egcd->gtd", places, jnp.einsum("egcf,edf->egcd", inner, up)).sum(0)


def experts_added_back(x, router, up, down):
    """Each expert chooses its tokens."""
    gates, tokens = lax.top_k(jax.nn.softmax(x @ router).T, 3)
    results = jax.nn.silu(jnp.asarray(x)[tokens] @ up) @ down
    return jnp.asarray(x).at[tokens].add(results * gates[..., None])


def gathered_experts(x, router, up, down):
    best, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
    inner = jax.nn.silu(jnp.einsum("td,tkdf->tkf", x, jnp.asarray(up)[chosen]))
    return x + jnp.einsum("tkf,tkfd,tk->td", inner, jnp.asarray(down)[chosen], best)


MIXES = {
    "at once": lambda h, w, gates: jnp.einsum("tef,efd,te->td", h, w, gates),
    "by einsum": lambda h, w, g: jnp.einsum("ted,te->td", jnp.einsum("tef,efd->ted", h, w), g),
    "by a sum": lambda h, w, gates: (gates.T[..., None] * (h.swapaxes(0, 1) @ w)).sum(0),
    "unweighted": lambda h, w, g: jnp.einsum("tef,efd->tde", h * g[..., None], w).sum(-1),
}


# Each computes a matrix from a weight and two factors of low rank.
ADAPTERS = {
    "merged": lambda w, a, b: w + 0.5 * (a @ b),
    "merged as in PyTorch": lambda w, a, b: (w.T + b.T @ a.T).T,
    "renormalised": lambda w, a, b: (w := w + a @ b) / jnp.linalg.norm(w, axis=0),
    "normalised": lambda w, a, b: b[0] * w * lax.rsqrt((w * w).sum(0)),
}


def adapted(project, rank=2):
    """A layer whose matmuls with weights are `project(x, w, a, b)`, and its arguments."""

    def layer(x, *weights):
        query, key, value, out, up, down = (weights[n : n + 3] for n in range(0, 18, 3))
        h, rows = rms(x, 1), x.shape[:2]
        q, k, v = (project(h, *own).reshape(*rows, -1, SIZE) for own in (query, key, value))
        x += project(built_in(halves(q), halves(k), v).reshape(*rows, -1), *out)
        return x + project(jax.nn.silu(project(rms(x, 1), *up)), *down)

    inner = 28 * SIZE
    sizes = [(WIDTH, inner), *[(WIDTH, 4 * SIZE)] * 2, (inner, WIDTH), (WIDTH, 99), (99, WIDTH)]
    shapes = [shape for m, n in sizes for shape in ((m, n), (m, rank), (rank, n))]
    return layer, [x / 2 for x in normal((2, 5, WIDTH), *shapes)]


def gated_by_stack(x, both, down):
    first, second = jnp.unstack(jnp.einsum("td,ndf->tnf", x, both), axis=1)
    return (jax.nn.gelu(first) * second) @ down


def scanned_along_columns(x, ups, downs):
    stacks = [own.swapaxes(0, 1) for own in (ups, downs)]
    return lax.scan(lambda y, own: (y + jax.nn.relu(y @ own[0]) @ own[1], None), x, stacks)[0]


def narrowed_lookup(x, table):
    return table.astype(jnp.bfloat16)[x.argmax(-1)].astype(x.dtype)


# Each with the shapes of an input and of its weights.
LAYOUTS = {
    "gate and up in a stack": (gated_by_stack, [(5, WIDTH), (2, WIDTH, 31), (31, WIDTH)]),
    "layers in the middle": (scanned_along_columns, [(5, WIDTH), (WIDTH, 2, 31), (31, 2, WIDTH)]),
    "a converted table": (narrowed_lookup, [(5, 300), (300, WIDTH)]),
}
