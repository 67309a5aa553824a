"""Products, lookups, norms and attention."""

import math

from kerf.pytorch.builder import (
    FLOATS,
    Builder,
    UnsupportedError,
    Value,
    common_shape,
    f32,
    is_static,
    spliced,
)
from kerf.pytorch.reshaping import reshape, unsqueeze
from kerf.pytorch.table import Call, side_of, translates

# PyTorch takes that of f32 for 16-bit inputs too.
_DEFAULT_EPSILON = 2.0**-23


def _multiply(b: Builder, left: Value, right: Value) -> Value:
    if left.dtype not in FLOATS:
        raise UnsupportedError("of integers")
    left = unsqueeze(b, left, 0) if left.rank == 1 else left
    right = unsqueeze(b, right, 1) if right.rank == 1 else right
    return b.matmul(left, right)


@translates("matmul mm bmm")
def _matmul(b: Builder, c: Call) -> Value:
    return reshape(b, _multiply(b, c.x, c.other or c.mat2), c.result_shape)


@translates("addmm baddbmm")
def _add_product(b: Builder, c: Call) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else b.map("mul", x.dtype, x, factor)

    product = scaled(_multiply(b, c.mat1 or c.batch1, c.mat2 or c.batch2), c.alpha)
    return b.map("add", c.result_dtype, product, scaled(c.x, c.beta)) if c.beta != 0 else product


def _arrange(b: Builder, x: Value, letters: str, groups: list[str]) -> Value:
    """With a dimension for each group of `letters`; one that `x` lacks has size 1."""
    sizes = dict(zip(letters, x.shape, strict=True))
    order = [letters.index(letter) for letter in "".join(groups) if letter in sizes]
    shape = (math.prod(sizes.get(letter, 1) for letter in group) for group in groups)
    return reshape(b, b.transpose(x, order), shape)


def _keep_only(b: Builder, x: Value, letters: str, needed: str) -> tuple[Value, str]:
    for dim, letter in enumerate(letters):
        x = x if letter in needed else b.reduce("sum", x, dim)
    kept = "".join(letter for letter in letters if letter in needed)
    return reshape(b, x, (x.shape[letters.index(letter)] for letter in kept)), kept


@translates("einsum")
def _einsum(b: Builder, c: Call) -> Value:
    """As products whose batch dimensions stay apart, so that attention keeps its usual form."""
    given, arrow, wanted = c.equation.replace(" ", "").partition("->")
    pairs = list(zip(given.split(","), c.tensors, strict=True))
    spare = "".join(map(str, range(max(x.rank - len(t) + 3 if "." in t else 0 for t, x in pairs))))
    terms = [t.replace("...", spare[len(spare) + len(t) - 3 - x.rank :]) for t, x in pairs]
    once = "".join(
        sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    )
    wanted = wanted.replace("...", spare) if arrow else spare + once
    if any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedError("of a diagonal")
    x, own = c.tensors[0], terms[0]
    for index in range(1, len(terms)):
        later = wanted + "".join(terms[index + 1 :])
        x, own = _keep_only(b, x, own, later + terms[index])
        y, other = _keep_only(b, c.tensors[index], terms[index], later + own)
        depth = "".join(letter for letter in own if letter not in later)
        shared = "".join(letter for letter in own if letter in other and letter not in depth)
        rows, columns = (
            "".join(n for n in term if n not in shared + depth) for term in (own, other)
        )
        # With a table for each query, as of relative positions, the heads are no matrix's rows.
        is_per_row = len(rows) > 1 and [n for n in own if n not in depth][-1] in shared
        shared, rows = (rows + shared, "") if is_per_row else (shared, rows)
        batch = [*shared, *rows[:-1], *columns[:-1]]
        left = _arrange(b, x, own, [*batch, rows[-1:], depth])
        right = _arrange(b, y, other, [*batch, depth, columns[-1:]])
        if left.shape[-1] != right.shape[-2]:
            raise UnsupportedError("that repeats a dimension which it sums over")
        x, own = _multiply(b, left, right), "".join(batch) + rows[-1:] + columns[-1:]
        sizes = (
            size for size, group in zip(x.shape, [*batch, rows, columns], strict=True) if group
        )
        x = reshape(b, x, sizes)
    return _arrange(b, *_keep_only(b, x, own, wanted), list(wanted))


def _linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank != 2 or not all(map(is_static, weight.shape)) or x.dtype not in FLOATS:
        raise UnsupportedError("with a weight that is no static matrix of floats")
    return b.linear(x, weight, *([b.broadcast(bias, weight.shape[:1])] if bias else []))


@translates("linear")
def _own_linear(b: Builder, c: Call) -> Value:
    return _linear(b, c.x, c.weight, c.bias)


@translates("conv1d conv2d conv3d convolution")
def _patches(b: Builder, c: Call) -> Value:
    """A convolution whose windows tile the input is a linear of each patch."""
    outputs, channels, *kernel = c.weight.shape
    count = len(kernel)
    strides = [side_of(c.stride, side, 1) for side in range(count)]
    is_padded = c.padding != "valid" if isinstance(c.padding, str) else any(c.padding)
    if strides != kernel or is_padded or set(c.dilation) != {1} or c.groups != 1 or c.transposed:
        raise UnsupportedError("other than of patches: stride = kernel, no padding, one group")
    x, first = c.x, c.x.rank - count
    for dim, size in enumerate(kernel, first):
        x = b.narrow(x, dim, 0, c.result_shape[dim] * size)
    grid = c.result_shape[first:]
    x = reshape(
        b, x, (*x.shape[:first], *(n for pair in zip(grid, kernel, strict=True) for n in pair))
    )
    batch, places, within = range(first - 1), range(first, x.rank, 2), range(first + 1, x.rank, 2)
    x = b.transpose(x, [*batch, *places, first - 1, *within])
    width = channels * math.prod(kernel)
    x = reshape(b, x, (*x.shape[: first - 1], *grid, width))
    y = _linear(b, x, reshape(b, c.weight, (outputs, width)), c.bias)
    return b.transpose(y, [*batch, y.rank - 1, *range(first - 1, y.rank - 1)])


@translates("embedding")
def _embedding(b: Builder, c: Call) -> Value:
    table, ids = c.weight, c.indices
    if table.dtype not in FLOATS or not all(map(is_static, table.shape)):
        return b.gather(table, 0, [ids])
    return b.embedding(table, ids)


@translates("layer_norm native_layer_norm rms_norm")
def _norm(b: Builder, c: Call) -> Value | list[Value | None]:
    size = math.prod(c.normalized_shape)
    if not is_static(size):
        raise UnsupportedError("over a dynamic size")
    x = reshape(b, c.x, (*c.x.shape[: -len(c.normalized_shape)], size))
    weight = c.weight or (c.bias and b.broadcast(b.tensor(1.0), (size,)))
    affine = [reshape(b, b.convert(v, x.dtype), (size,)) for v in (weight, c.bias) if v]
    y = b.norm(
        c.op.removeprefix("native_"), x, affine, _DEFAULT_EPSILON if c.eps is None else c.eps
    )
    y = reshape(b, b.convert(y, c.result_dtype), c.result_shape)
    return [y, None, None] if c.op == "native_layer_norm" else y


@translates("scaled_dot_product_attention")
def _attention(b: Builder, c: Call) -> Value:
    if c.dropout_p > 0:
        raise UnsupportedError("with dropout; call the module's eval() first")
    return attend(b, c)


def attend(b: Builder, c: Call) -> Value:
    if not is_static(c.query.shape[-1]) or not is_static(c.value.shape[-1]):
        raise UnsupportedError("with a dynamic head size")
    shape, operands = c.result_shape, [c.query, c.key, c.value, *filter(None, [c.attn_mask])]
    if len(shape) < 3 or not is_static(shape[-3]):
        shape = spliced(shape, len(shape) - 2, [1], 0)
        operands = [unsqueeze(b, x, -3) if x.rank > 1 else x for x in operands]
    kv_heads = common_shape((1,), *(x.shape[-3:-2] for x in operands[1:3]))[0]
    for index, heads in enumerate([shape[-3], kv_heads, kv_heads]):
        operands[index] = b.broadcast(
            operands[index], (*shape[:-3], heads, *operands[index].shape[-2:])
        )
    scale = 1 / math.sqrt(c.query.shape[-1]) if c.scale is None else c.scale
    if not isinstance(scale, int | float):
        raise UnsupportedError("with a dynamic scale")
    settings = [f"scale = {f32(scale)} : f32", *["causal"] * c.is_causal, *b.dropout(c.dropout_p)]
    words = f"{{{', '.join(settings)}}}"
    return reshape(b, b.call("sdpa", operands, shape, c.result_dtype, words), c.result_shape)
