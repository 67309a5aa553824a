"""Ops that stand around a transformer, as JAX writes them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

IDS = np.array([[3, 0, -2], [6, 9, 1]], np.int32)


def grouped(x, kernel, groups, stride=1):
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, kernel, [stride], [(1, 2)], None, [2], layout, groups)


# Each takes x of [4, 6], a table of [7, 6] and those ids.
OPS = {
    "lookup": lambda x, table, ids: table[ids] @ x.T,
    "take": lambda x, table, ids: jnp.take(table, ids, 0, fill_value=2) + x[0],
    "take_along": lambda x, table, ids: jnp.take_along_axis(x[:2], ids % 6, 1) + table[0, 0],
    "points": lambda x, table, ids: table[ids[0], ids[1] % 6] + x[1, 2],
    "window": lambda x, table, ids: (
        lax.dynamic_slice(table, (ids[1, 0], ids[0, 0]), (4, 2)) + x[:, :2]
    ),
    "update": lambda x, table, ids: lax.dynamic_update_slice(
        table, x[:, :3], (ids[0, 0], ids[1, 1])
    ),
    "shapes": lambda x, table, ids: (
        jnp.pad(x[::-1, 1::2], ((1, 2), (3, 0))) + jnp.roll(table, 2) + ids[0, 0]
    ),
    "crossed": lambda x, table, ids: (
        x.T.reshape(4, 6) * jnp.tile(table[:2, :3], (2, 2)) + ids.sum()
    ),
    "integers": lambda x, table, ids: (
        ids // 4 + lax.rem(ids, -4) * lax.div(ids, -4) + x[0, 0] * table[0, 0]
    ),
    "logic": lambda x, table, ids: jnp.where(
        (x > 0).any(0) & ~(table <= -1).all(0), jnp.sign(x), ids.max()
    ),
    "functions": lambda x, table, ids: (
        jax.nn.gelu(x, approximate=False)
        + jax.nn.softplus(x)
        + jnp.ceil(x)
        + jnp.clip(x, -0.2, 0.3)
        + jax.nn.log_softmax(x, 0)
        + jnp.fmod(x, 0.3)
        + jnp.tanh(table.min()) * ids.min()
    ),
    "rounding": lambda x, table, ids: (
        jnp.stack(
            [own(jnp.floor(x * 8) / 4) + own(table[:4] * 9) for own in (jnp.round, lax.round)]
        )
        + ids[0, 0]
    ),
    "signed zeros": lambda x, table, ids: jnp.tanh(1 / jnp.round(x * 0)) + table[ids[0, 1]],
    "groups": lambda x, table, ids: (
        grouped(table[None], x.reshape(2, 2, 6), 3)
        + grouped(table[None], x[:2, None], 6) * ids[0, 0]
    ),
    "convolution": lambda x, table, ids: (
        lax.conv_general_dilated(
            table.reshape(1, 7, 3, 2),
            x.reshape(2, 2, 2, 3),
            (2, 1),
            ((1, 2), (0, 1)),
            None,
            (2, 1),
            ("NHWC", "HWIO", "NCHW"),
        )
        + ids[0, 0]
    ),
    "choices": lambda x, table, ids: (
        jnp.add(*lax.top_k(x, 3))
        + jnp.floor(table).argmax(0)[:3] * 10
        + jnp.log(x).argmin(1)[:, None] * ids[0, 0]
    ),
    "sorts": lambda x, table, ids: (
        jnp.sort(x, 0)
        + jnp.argsort(jnp.where(x > 0.2, jnp.inf, jnp.log(x))) * 49
        + jnp.argsort(jnp.floor(table))[:4] * ids[0, 0]
        + jnp.argsort(jnp.log(x), descending=True) * 7
    ),
    "choices of integers": lambda x, table, ids: (
        (ids == 9).argmax(1)[:, None] * 1000
        + (ids % 2).argmin(0) * 100
        + (ids * 0 + np.iinfo(np.int32).min).argmax()
        + (ids % 2 + np.iinfo(np.int32).min).argmin() * 7
        + (ids + 2**30).argmax(0) * x[0, 0] * table[0, 0]
    ),
    "sorts of integers": lambda x, table, ids: (
        jnp.argsort(ids.reshape(-1) % 3) * 100
        + jnp.argsort((table * 2).astype(int) + 2**30, descending=True) * 10
        + jnp.sort(ids.reshape(-1)) * x[0]
        + jnp.concatenate(lax.top_k((table * 3).astype(int), 3), 1)
    ),
    "added": lambda x, table, ids: (
        table.at[ids[1] // 7 + 1]
        .add(x[:3])
        .at[ids[1]]
        .add(x[1:])
        .at[:, ids[0] % 2]
        .add(2)
        .at[ids[0], ids[1]]
        .add(x[0, :3])
        .at[ids[0, 0]]
        .add(x[0])
        .at[jnp.arange(7)[:, None], table.argsort()[:, :2] // 2]
        .add(table[:, 4:])
        + jax.ops.segment_sum(x.T, ids.reshape(-1), 7).sum(1)[:, None]
        + jax.vmap(lambda row: row.at[ids[1] % 2].add(row[:3]))(table)
    ),
    "added in one window": lambda x, table, ids: (
        table.at[1:5].add(x).at[:, :2].add(1.0).at[ids[1, 1]].add(1.0)
        + jnp.bincount(ids.reshape(-1) % 4, length=6).at[2].add(ids[0, 0] * 5)
    ),
    "loops": lambda x, table, ids: (
        lax.scan(lambda y, row: (y * row + 1, y.sum(0)), x, table, reverse=True)[1]
        + lax.fori_loop(1, 4, lambda n, y: lax.cond(n % 2, jnp.sin, jnp.cos, y * n), table)
        + lax.while_loop(lambda y: y[0] < 9, lambda y: (y[0] * 2, y[1] + ids[0, 0]), (1, 0))[1]
    ),
    "flags": lambda x, table, ids: lax.scan(
        lambda y, own: (
            lax.cond(own[0] & (own[1] % 2 == 0), jnp.sin, jnp.cos, y * ids[0, 0]),
            None,
        ),
        x + table[0],
        (np.array([True, True, False, True]), jnp.arange(4)),
    )[0],
    "turns": lambda x, table, ids: (
        lambda turns: lax.scan(
            lambda y, row: ((lax.complex(y, y * row) * turns).imag, None), x, table
        )[0]
    )(jnp.exp(1j * x * ids[0, 0])),
    "set": lambda x, table, ids: (
        table.at[2:6, :3].set(x[:, :3]).at[ids[0, 0]].set(x[0]).at[ids[1, 1]].set(x[1])
    ),
    "scatter": lambda x, table, ids: (
        table.at[ids[1]].set(x[:3]).at[ids[0], ids[1] % 6].set(x[3, :3]).at[:, ids[0]].set(2)
    ),
    "runs": lambda x, table, ids: (
        table.at[np.arange(2, 6)].set(x).at[ids[0, 0], np.arange(1, 4)].set(x[0, :3])
        + table.at[np.arange(5, 9)].set(x).at[np.arange(3), np.arange(2, 5)].set(x[1, :3])
        + table.at[np.arange(1, 5), np.arange(3, 6)[:, None]].add(x[:, :3].T)
    ),
    "windows": lambda x, table, ids: (
        lax.scatter(
            table,
            ids.T,
            x.reshape(-1)[:12].reshape(3, 2, 2),
            lax.ScatterDimensionNumbers((1, 2), (), (0, 1)),
        )
        + jnp.zeros((7, 6)).at[jnp.arange(7)[:, None], table.argsort()[:, :2]].set(table[:, 4:])
    ),
    "bytes": lambda x, table, ids: (
        x * jnp.asarray(np.arange(-120, 120, 10, np.int8)).reshape(4, 6).astype(float)
        + jnp.asarray(np.arange(6, dtype=np.int8))[::-1].astype(bool)
        + jnp.asarray(np.arange(250, 256, dtype=np.uint8)).astype(float) * table[0] * ids[0, 0]
    ),
    "outer": lambda x, table, ids: jnp.tanh(jnp.tensordot(x[:1], table[0], 0)) + ids[0, 0],
    "cumsum": lambda x, table, ids: x.cumsum(1) + table.cumsum(0)[3:] * ids.cumsum()[4],
    "products": lambda x, table, ids: (
        jnp.einsum("ab,cb,ce->ae", x, table, table) + jnp.outer(x[:, 0], table[0]) + ids[0] @ ids[1]
    ),
}
# Each takes x of [b, t, 2], whose first sizes are dynamic, and a table of [7, 2].
DYNAMIC_OPS = {
    "lookup": lambda x, table: table[(x[..., 0] > 0) * 3] + x,
    "positions": lambda x, table: x + table[jnp.arange(x.shape[1])],
    "twice": lambda x, table: x[0][jnp.tile(jnp.arange(x.shape[1]), 2)].sum(0) + table[0],
    "choices": lambda x, table: lax.top_k(x @ table.T, 2)[0] + x.argmax(-1)[..., None],
    "argmax": lambda x, table: (
        jnp.log(x).argmax(1) * 216
        + jnp.floor(x).argmin(1) * 36
        + (x > 0).argmax(1) * 6
        + (x * 3).astype(int).argmin(1) * table[0]
    ),
    "loop": lambda x, table: lax.scan(lambda y, row: (y * row + 1, y), x, table)[1],
    "reversed": lambda x, table: x[:, ::-1, ::-1] * table[0],
    "cumsum": lambda x, table: x.cumsum(1) + (x[:, 0, 0] > 0).cumsum()[:, None, None] * table[0],
    "update": lambda x, table: lax.dynamic_update_slice(
        x, x[:, 1:] * table[0], (0, (table[0, 0] < 9) * 1, 0)
    ),
    "scatter": lambda x, table: (
        jnp.asarray(x).at[jnp.arange(x.shape[0]), x[:, 0].argmax(-1)].set(table[0])
    ),
    "added": lambda x, table: jax.vmap(
        jax.vmap(lambda row: jnp.asarray(table[:, 0]).at[(row > 0) * 3].add(row))
    )(x),
    "convolution": lambda x, table: grouped(x, table[:6].reshape(2, 1, 6), 2, stride=2),
    "last": lambda x, table: x[:, -1] @ table.T,
    "shifted": lambda x, table: jnp.concatenate([x[:, 1:], x[:, :1]], 1) * table[0],
    "mean": lambda x, table: x.mean(1) + x.reshape(-1, 2).max(0) * table[1],
    "swapped": lambda x, table: x.reshape(x.shape[1], x.shape[0], 2)[:, ::2] + table[2],
}
