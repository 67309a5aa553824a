"""Whole numbers and branches that a module derives from a dynamic size through floats."""

import math

import pytest
import torch
from test_pytorch_ops import Applying
from torch.export import Dim

import kerf

ROUNDINGS = [math.trunc, math.floor, math.ceil, round]
FORMS = {
    "fractions": lambda n: [n * own for own in (0.7, 0.29, 0.1, 1 / 3, 1.1, 0.07, 0.5, 2.0)],
    "negative": lambda n: [n * -0.7, (300 - n) * 1.1, (n - 300) / 7, n / -4],
    "quotients": lambda n: [n / 49, (n - 3) / 2 + 1, n / 4 * 0.5, 9000 / n, n / 2.5, n // 2.0 / 3],
    "sums": lambda n: [(n + 0.5) * 0.25, n * 16385.0 * n + 1],
    "eighths": lambda n: [n / 8 * 1.25, n / 4 * 3, n / 8 * 1.1, math.trunc(n * 0.7) * 0.7],
    "roots": lambda n: [n**0.5, torch.sym_sqrt(n * n * 81 - 1)],
}


def sharded_for_any_size(function, example, target="cpu"):
    module = Applying(lambda x: function(x.shape[0]))
    return kerf.shard(module, (torch.ones(example),), dynamic_shapes=[{0: Dim.AUTO}], target=target)


@pytest.mark.parametrize(("target", "sizes"), [("cpu", range(2, 800)), ("cuda", [90, 100, 400])])
@pytest.mark.parametrize("form", FORMS)
def test_rounding_is_as_in_python(form, target, sizes):
    def rounded(n):
        return [rounding(own) for own in FORMS[form](n) for rounding in ROUNDINGS]

    sharded = sharded_for_any_size(rounded, 53, target)
    for size in sizes:
        assert sharded(torch.ones(size)) == rounded(size), size


def test_a_rounded_size_may_be_a_shape():
    sharded = sharded_for_any_size(
        lambda n: torch.ones(math.ceil(n / 3), math.ceil(math.trunc(n * 0.7))), 50
    )
    assert sharded(torch.ones(90)).shape == (30, 62)


@pytest.mark.parametrize(
    "holds",
    [
        lambda n: n * 0.7 < 63,
        lambda n: n * 1.1 <= 110,
        lambda n: n / 3 != 30.0,
        lambda n: n < 90.5,
        lambda n: n / 2 < 1e30,
    ],
)
def test_a_branch_is_taken_as_in_python(holds):
    sharded = sharded_for_any_size(lambda n: torch.ones(n) * (2 if holds(n) else 3), 53)
    for size in range(80, 110):
        if holds(size):
            assert sharded(torch.ones(size)).tolist() == [2] * size
        else:
            with pytest.raises(kerf.KerfError, match="traced for sizes"):
                sharded(torch.ones(size))


@pytest.mark.parametrize(
    ("form", "close"),
    [
        (lambda n: n / 49 * 49.0 / 2, 2),
        (lambda n: n * 0.7 * 5, 90),
        (lambda n: n * 1.25 * 0.7, 72),
        (lambda n: n * 0.7 * 10 / 9, 90),
    ],
)
def test_a_call_that_f32_cannot_decide_fails(form, close):
    sharded = sharded_for_any_size(lambda n: math.floor(form(n)), 53)
    assert sharded(torch.ones(91)) == math.floor(form(91))
    with pytest.raises(kerf.KerfError, match="needs f64"):
        sharded(torch.ones(close))


def test_a_branch_on_merged_constants_fails_where_they_could_differ():
    sharded = sharded_for_any_size(lambda n: torch.ones(n) * (2 if n * 1.25 * 1.1 <= 55 else 3), 33)
    assert sharded(torch.ones(39)).tolist() == [2] * 39
    with pytest.raises(kerf.KerfError, match="needs f64"):
        sharded(torch.ones(40))


@pytest.mark.parametrize("form", [lambda n: n / 2 % 2, lambda n: 1 if n / 2 % 2 == 0 else 2])
def test_a_remainder_of_floats_is_refused(form):
    with pytest.raises(kerf.KerfError, match=r"remainder of floats|a branch on"):
        sharded_for_any_size(lambda n: torch.ones(3) * form(n), 8)
