"""IR that no importer would write must compute the same at any tp as on one rank.

KERF_RANDOM_GRAPHS sets how many are tried. A test's number is its seed.
"""

import math
import os
import random
from dataclasses import dataclass

import pytest
from conftest import call
from safetensors.torch import load_file

VOCABULARY = 23


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    per_token: bool = True

    @property
    def type(self):
        return f"tensor<{'?x' * self.per_token}{''.join(f'{n}x' for n in self.shape)}f32>"


class Graph:
    def __init__(self, seed):
        self.random, self.lines, self.weights = random.Random(seed), [], {}
        table = self.weight(VOCABULARY, 12)
        embedded = Value("", (12,)).type
        x = self.op(f"embedding {table.name}[%ids] : ({table.type}, !ids) -> {embedded}", (12,))
        self.values = [self.norm(x)]
        steps = [self.linear] * 3 + [self.activation, self.combine, self.combine, self.reshape]
        steps += [self.split, self.concat, self.norm, self.attention, self.attention, self.bias]
        for _ in range(self.random.randint(3, 14)):
            source = (
                self.values[-1] if self.random.random() < 0.8 else self.random.choice(self.values)
            )
            self.values.append(self.random.choice(steps)(source))
        logits = self.linear(self.flat(self.values[-1]), VOCABULARY)
        self.text = "\n".join([
            "!ids = tensor<?xi32>", f"func.func @main(%ids: !ids, %at: !ids) -> {logits.type} {{",
            *self.lines, f"return {logits.name} : {logits.type}", "}",
        ])  # fmt: skip

    def op(self, text, shape, per_token=True):
        value = Value(f"%v{len(self.lines)}", tuple(shape), per_token)
        self.lines.append(f"{value.name} = kerf.{text}")
        return value

    def weight(self, *shape):
        if shape not in self.weights or self.random.random() < 0.7:
            text = f'weight "w{len(self.lines)}" : {Value("", shape, False).type}'
            self.weights[shape] = self.op(text, shape, False)
        return self.weights[shape]

    def linear(self, x, outputs=None):
        outputs = outputs or self.random.choice([5, 12, 12, 24, x.shape[-1]])
        transposed, shape = self.random.random() < 0.3, (*x.shape[:-1], outputs)
        operands = [x, self.weight(*(outputs, x.shape[-1])[:: -1 if transposed else 1])]
        operands += [self.weight(outputs)] if self.random.random() < 0.4 else []
        names, types = (", ".join(getattr(v, f) for v in operands) for f in ("name", "type"))
        text = f"linear {names} {'transposed' * transposed} : ({types}) -> {Value('', shape).type}"
        y = self.op(text, shape)
        if self.random.random() < 0.6:
            return y
        return self.op(f"scale {y.name} by 4.0 : {y.type}", shape)

    def activation(self, x):
        function = self.random.choice(["silu", "gelu", "tanh", "sigmoid"])
        return self.op(f"activation {function} {x.name} : {x.type}", x.shape)

    def binary(self, x, y):
        kind = self.random.choice(["add", "add", "mul"])
        return self.op(f"{kind} {x.name}, {y.name} : {x.type}, {y.type}", x.shape)

    def like(self, shape):
        """An earlier value of this shape, or a new branch that ends in it."""
        known = [value for value in self.values if value.shape == shape]
        if known and self.random.random() < 0.5:
            return self.random.choice(known)
        branch = self.flat(self.random.choice(self.values))
        branch = self.linear(branch) if self.random.random() < 0.5 else branch
        return self.reshape(self.linear(branch, math.prod(shape)), shape)

    def combine(self, x):
        return self.binary(x, self.like(x.shape))

    def bias(self, x):
        return self.binary(x, self.weight(*x.shape[self.random.randrange(len(x.shape)) :]))

    def reshape(self, x, shape=None):
        if shape is None:
            shape = [math.prod(x.shape)]
            for _ in range(self.random.randint(0, 2)):
                major = self.random.choice([n for n in range(1, 7) if shape[-1] % n == 0])
                shape[-1:] = [major, shape[-1] // major]
        if tuple(shape) == x.shape:
            return x
        return self.op(f"reshape {x.name} : {x.type} -> {Value('', shape).type}", shape)

    def flat(self, x):
        return self.reshape(x, (math.prod(x.shape),))

    def parts(self, x, dim, sizes):
        shapes = [(*x.shape[:dim], size, *x.shape[dim + 1 :]) for size in sizes]
        parts = [Value(f"%v{len(self.lines)}_{i}", shape) for i, shape in enumerate(shapes)]
        names, types = (", ".join(getattr(v, f) for v in parts) for f in ("name", "type"))
        self.lines.append(f"{names} = kerf.split {x.name} dim {dim + 1} : {x.type} -> {types}")
        return parts

    def split(self, x):
        dim = self.random.randrange(len(x.shape))
        size = x.shape[dim]
        if size == 1:
            return x
        cut = self.random.choice([size // 2, self.random.randrange(1, size)])
        first, second = self.parts(x, dim, [cut, size - cut])
        return self.binary(first, second) if 2 * cut == size else self.join(second, first, dim)

    def join(self, x, y, dim):
        shape = (*x.shape[:dim], x.shape[dim] + y.shape[dim], *x.shape[dim + 1 :])
        types = f"{x.type}, {y.type} -> {Value('', shape).type}"
        return self.op(f"concat {x.name}, {y.name} dim {dim + 1} : {types}", shape)

    def concat(self, x):
        return self.join(x, self.like(x.shape), self.random.randrange(len(x.shape)))

    def norm(self, x):
        kind = self.random.choice(["rms_norm", "layer_norm"])
        return self.op(f"{kind} {x.name} epsilon 1.0e-3 : {x.type}", x.shape)

    def attention(self, x):
        x, kv, group = self.flat(x), self.random.randint(1, 3), self.random.randint(1, 3)
        counts, style = (kv * group, kv, kv), self.random.randrange(3)
        if style == 0:
            qkv = [self.linear(x, count * 4) for count in counts]
        elif style == 1:
            qkv = self.parts(self.linear(x, sum(counts) * 4), 0, [4 * n for n in counts])
        else:  # Interleaved by group.
            stacked = self.reshape(self.linear(x, sum(counts) * 4), (kv, group + 2, 4))
            qkv = self.parts(stacked, 1, [group, 1, 1])
        q, k, v = (self.reshape(y, (n, 4)) for y, n in zip(qkv, counts, strict=True))
        if self.random.random() < 0.5:
            q = self.op(f"rotary {q.name} at %at frequencies [0.5] : {q.type}, !ids", q.shape)
        operands = f"{q.name}, {k.name}, {v.name} causal %at {{scale = 3.0 : f32}}"
        return self.op(f"attention {operands} : {q.type}, {k.type}, !ids", q.shape)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERF_RANDOM_GRAPHS", "100"))))
def test_sharding_keeps_the_function(seed, bundle, tmp_path):
    graph, model, dump = Graph(seed), tmp_path / "model.mlir", tmp_path / "logits.safetensors"
    model.write_text(graph.text)

    def logits(*flags):
        call("kerf-run", bundle(model, *flags), "--random-weights", "--tokens", "3,22,0,11,7",
             "--generate", 1, "--logits", dump)  # fmt: skip
        return load_file(dump)["logits.0"].clone()

    want = logits()
    got = logits(
        "--mesh", f"tp={graph.random.choice([2, 3, 4, 7])}",
        "--target", "cuda" if seed % 4 == 3 else "cpu",
        "--min-local-size", graph.random.choice([1, 1, 1, 6]),
    )  # fmt: skip
    assert (got - want).norm() <= 1e-4 * want.norm()
