// Ops beyond a language model's: what graphs from PyTorch need. KerfOps.td includes this file.

def Kerf_Size : 0DTensorOf<[I64]>;

//===----------------------------------------------------------------------===//
// Scalars and sizes
//===----------------------------------------------------------------------===//

def Kerf_ConstantOp : Kerf_Op<"constant", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "One number";
  let details = [{
    It stays f32 under `--dtype`. Larger constants are weights.
  }];
  let arguments = (ins ElementsAttr:$value);
  let results = (outs 0DTensorOf<[F32, I1, I64]>:$result);
  let assemblyFormat = "attr-dict $value";
  let example = [{%y = kerf.constant dense<0.5> : tensor<f32>}];
}

def Kerf_DimOp : Kerf_Op<"dim", [Pure]> {
  let summary = "The size of a dimension";
  let arguments = (ins Kerf_AnyTensor:$input, I64Attr:$dim);
  let results = (outs Kerf_Size:$result);
  let assemblyFormat = "$input `dim` $dim attr-dict `:` type($input) `->` type($result)";
  let example = [{%y = kerf.dim %x dim 0 : tensor<?x8xf32> -> tensor<i64>}];
}

def Kerf_IotaOp : Kerf_Op<"iota", [Pure]> {
  let summary = "The numbers from 0 up";
  let details = [{
    `sizes` has their count if that is dynamic.
  }];
  let arguments = (ins Variadic<Kerf_Size>:$sizes);
  let results = (outs 1DTensorOf<[I64]>:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf.iota %size : (tensor<i64>) -> tensor<?xi64>}];
}

def Kerf_RequireOp : Kerf_Op<"require"> {
  let summary = "Refuses the function's inputs unless a condition holds";
  let arguments = (ins 0DTensorOf<[I1]>:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict `:` type($condition)";
  let hasVerifier = 0;
  let example = [{kerf.require %holds, "the length must be even" : tensor<i1>}];
}

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

def Kerf_MapOp : Kerf_ShardableOp<"map"> {
  let summary = "A function of one, two or three operands, element by element";
  let details = [{
    Shapes are aligned at their ends, and a static size of 1 is repeated, as in NumPy. The function
    is computed in 64-bit integers if no operand or result is a float, and else in f32. A float
    becomes an integer by rounding towards 0, and any number but 0 becomes true.

    | Operands | Functions |
    | --- | --- |
    | 1 | `convert`, `neg`, `abs`, `floor`, `exp`, `expm1`, `log`, `log1p`, `sqrt`, `rsqrt`, `sin`, `cos`, `erf` |
    | 2 | `add`, `sub`, `mul`, `div`, `floor_div`, `rem` (with the divisor's sign), `pow`, `min`, `max`, `eq`, `ne`, `lt`, `le`, `and`, `or`, `xor` |
    | 3 | `select` |

    `and`, `or` and `xor` take only integers; `div` and `exp` to `erf` give only floats.
  }];
  let arguments = (ins Kerf_Function:$function, Variadic<Kerf_AnyTensor>:$inputs);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$function operands attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf.map lt %x, %gain : (tensor<?x8xf32>, tensor<8xf32>) -> tensor<?x8xi1>}];
  let hasFolder = 1;
}

def Kerf_ReduceOp : Kerf_ShardableOp<"reduce", [Kerf_Inferred, SameOperandsAndResultElementType]> {
  let summary = "The `sum`, `mean`, `max` or `min` along a dimension, which keeps a size of 1";
  let arguments = (ins Kerf_Reduction:$kind, Kerf_AnyTensor:$input, I64Attr:$dim);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$kind $input `dim` $dim attr-dict `:` type($input) `->` type($result)";
  let example = [{%y = kerf.reduce mean %x dim 1 : tensor<?x8xf32> -> tensor<?x1xf32>}];
}

class Kerf_AlongOp<string mnemonic, Type tensor>
    : Kerf_ShardableOp<mnemonic, [SameOperandsAndResultType]> {
  let arguments = (ins tensor:$input, I64Attr:$dim);
  let results = (outs tensor:$result);
  let assemblyFormat = "$input `dim` $dim attr-dict `:` type($input)";
}

def Kerf_CumsumOp : Kerf_AlongOp<"cumsum", Kerf_AnyTensor> {
  let summary = "Running sums along a dimension";
  let example = [{%y = kerf.cumsum %x dim 1 : tensor<?x8xf32>}];
}

def Kerf_SoftmaxOp : Kerf_AlongOp<"softmax", Kerf_Tensor> {
  let summary = "Softmax along a dimension";
  let example = [{%y = kerf.softmax %x dim 1 : tensor<?x8xf32>}];
}

def Kerf_MatmulOp : Kerf_ShardableOp<"matmul", [Kerf_Inferred, SameOperandsAndResultElementType]> {
  let summary = "A batched matmul of two activations";
  let details = [{
    The leading dimensions are repeated as in `kerf.map`. Unlike a linear's, its sum is never split.
  }];
  let arguments = (ins Kerf_Tensor:$lhs, Kerf_Tensor:$rhs);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf.matmul %weight, %experts : (tensor<16x8xf32>, tensor<4x8x8xf32>) -> tensor<4x16x8xf32>}];
}

def Kerf_HeadMatmulOp : Kerf_ShardableOp<"head_matmul", [Kerf_Inferred, SameOperandsAndResultElementType],
                                         ["localize"]> {
  let summary = "A matmul for each head, as in an attention that is not `kerf.sdpa`";
  let details = [{
    `query` is `[..., heads, rows, depth]`, and holds the queries or the attention weights. `key` is
    `[..., kv_heads, depth, columns]`, and holds the keys or the values. Heads are grouped as in
    `kerf.attention`, so ranks may share a key/value head whatever ops lie between the two matmuls.
    The leading dimensions are repeated as in `kerf.map`.
  }];
  let arguments = (ins Kerf_Tensor:$query, Kerf_Tensor:$key,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$group_size,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$head_offset);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = Kerf_HeadAccessors<-3>.text;
  let example = [{%y = kerf.head_matmul %heads, %experts {group_size = 1} : (tensor<2x?x8xf32>, tensor<4x8x8xf32>) -> tensor<2x?x8xf32>}];
}

def Kerf_RotateOp : Kerf_ShardableOp<"rotate", [AllTypesMatch<["input", "result"]>]> {
  let summary = "Rotary position encoding by given cosines and sines";
  let details = [{
    With `a` and `b` the halves of the last dimension, it is `input * cos + concat(-b, a) * sin`.
    `cos` and `sin` have all of that dimension, and are repeated along others as in `kerf.map`.
  }];
  let arguments = (ins Kerf_Tensor:$input, Kerf_Tensor:$cos, Kerf_Tensor:$sin);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "operands attr-dict `:` type($input) `,` type($cos) `,` type($sin)";
  let example = [{%y = kerf.rotate %q, %cos, %sin : tensor<?x4x8xf32>, tensor<8xf32>, tensor<8xf32>}];
}

def Kerf_SdpaOp : Kerf_ShardableOp<"sdpa", [Kerf_Inferred, AllElementTypesMatch<["query", "key", "value", "result"]>],
                                   ["localize"]> {
  let summary = "Grouped-query attention of any queries to any keys, without a cache";
  let details = [{
    `query` is `[..., heads, queries, size]`, `key` is `[..., kv_heads, keys, size]`, and `value`
    differs from `key` at most in its last size. Heads are grouped as in `kerf.attention`.

    Scores are multiplied by `scale`, and with a `soft_cap` c, a score s then becomes
    `c * tanh(s / c)`. `masks` may have one of i1 and then one of floats, each repeated to
    `[..., heads, queries, keys]` as in `kerf.map`. Where the first is false, the score becomes
    `masked_score`, by default minus infinity. The second is then added. If `causal`, query `i` sees
    only keys 0 to `i`. A query that sees no key gives zeros.
  }];
  let arguments = (ins Kerf_Tensor:$query, Kerf_Tensor:$key, Kerf_Tensor:$value,
                       Variadic<RankedTensorOf<[F32, BF16, F16, I1]>>:$masks, F32Attr:$scale,
                       UnitAttr:$causal, OptionalAttr<F32Attr>:$masked_score,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$group_size,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$head_offset,
                       OptionalAttr<F32Attr>:$soft_cap);
  let results = (outs Kerf_Tensor:$result);
  let useCustomPropertiesEncoding = 1;
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = Kerf_HeadAccessors<-3>.text # [{
    /// The mask of i1, and the one of floats. Each may be null.
    ::mlir::Value getKept();
    ::mlir::Value getBias();
  }];
  let example = [{%y = kerf.sdpa %heads, %heads, %heads {causal, scale = 0.35 : f32} : (tensor<2x?x8xf32>, tensor<2x?x8xf32>, tensor<2x?x8xf32>) -> tensor<2x?x8xf32>}];
}

//===----------------------------------------------------------------------===//
// Shapes
//===----------------------------------------------------------------------===//

def Kerf_TransposeOp : Kerf_ShardableOp<"transpose", [Kerf_Inferred, SameOperandsAndResultElementType]> {
  let summary = "Dimension `i` of the result is dimension `permutation[i]` of the input";
  let arguments = (ins Kerf_AnyTensor:$input, DenseI64ArrayAttr:$permutation);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$input $permutation attr-dict `:` type($input) `->` type($result)";
  let example = [{%y = kerf.transpose %q [1, 0, 2] : tensor<?x4x8xf32> -> tensor<4x?x8xf32>}];
  let hasFolder = 1;
  let hasCanonicalizeMethod = 1;
}

def Kerf_BroadcastOp : Kerf_ShardableOp<"broadcast", [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Repeats a tensor along new leading dimensions, and along those of size 1";
  let details = [{
    `sizes` has the size of each such dimension that is dynamic.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, Variadic<Kerf_Size>:$sizes);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf.broadcast %gain, %size : (tensor<8xf32>, tensor<i64>) -> tensor<?x8xf32>}];
  let hasFolder = 1;
}

def Kerf_FlattenOp : Kerf_ShardableOp<"flatten", [SameOperandsAndResultElementType]> {
  let summary = "Makes several dimensions from `dim` on into one that is dynamic";
  let details = [{
    This and `kerf.unflatten` do what `kerf.reshape` cannot: change dynamic sizes.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, I64Attr:$dim);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "operands `dim` $dim attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = [{
    /// The sizes of the dimensions that become one.
    ::llvm::ArrayRef<int64_t> getFactors();
  }];
  let example = [{%y = kerf.flatten %q dim 0 : (tensor<?x4x8xf32>) -> tensor<?x8xf32>}];
}

def Kerf_UnflattenOp : Kerf_ShardableOp<"unflatten", [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Makes the dynamic dimension `dim` into several";
  let details = [{
    `sizes` has the dynamic ones' sizes, except the first's.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, Variadic<Kerf_Size>:$sizes, I64Attr:$dim);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "operands `dim` $dim attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = [{
    /// The sizes of the dimensions that it becomes.
    ::llvm::ArrayRef<int64_t> getFactors();
  }];
  let example = [{%y = kerf.unflatten %x dim 0 : (tensor<?x8xf32>) -> tensor<?x4x8xf32>}];
  let hasFolder = 1;
}

def Kerf_GatherOp : Kerf_ShardableOp<"gather", [Kerf_Inferred, AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Indexes consecutive dimensions from `dim` on with tensors";
  let details = [{
    The indices are repeated to one shape as in `kerf.map`, which takes the place of those
    dimensions. A negative index counts from the end; one outside the input is an error.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, Variadic<Kerf_Ids>:$indices, I64Attr:$dim);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "operands `dim` $dim attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf.gather %weight, %ids dim 0 : (tensor<16x8xf32>, tensor<?xi32>) -> tensor<?x8xf32>}];
}

//===----------------------------------------------------------------------===//
// Choices
//===----------------------------------------------------------------------===//

def Kerf_TopKOp : Kerf_ShardableOp<"top_k"> {
  let summary = "The indices of the largest elements of the last dimension, from the largest down";
  let details = [{
    The result's last size says how many. NaN is the largest, and of equal elements the first wins.
  }];
  let arguments = (ins Kerf_Tensor:$input);
  let results = (outs RankedTensorOf<[I64]>:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let example = [{%y = kerf.top_k %x : tensor<?x8xf32> -> tensor<?x2xi64>}];
}

def Kerf_ScatterOp : Kerf_ShardableOp<"scatter", [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Adds each element to zeros, at its index of the last dimension";
  let details = [{
    `indices` has the input's shape. An index outside the result is an error.
  }];
  let arguments = (ins Kerf_Tensor:$input, Kerf_Ids:$indices);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$input `at` $indices attr-dict `:` functional-type(operands, results)";
  let example = [{%best = kerf.top_k %x : tensor<?x8xf32> -> tensor<?x4xi64>
    %y = kerf.scatter %gates at %best : (tensor<?x4xf32>, tensor<?x4xi64>) -> tensor<?x8xf32>}];
}

def Kerf_TakeAlongOp : Kerf_ShardableOp<"take_along", [Kerf_Inferred, AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Picks elements along a dimension, each by an index of its own";
  let details = [{
    `dim` is a static dimension of the result, whose size is that of the indices. In the others, both
    operands are repeated as in `kerf.map`. A negative index counts from the end; one outside the
    input is an error.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, Kerf_Ids:$indices, I64Attr:$dim);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$input `at` $indices `dim` $dim attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = [{
    /// `dim` in one of the operands, which may have fewer dimensions than the result.
    size_t getDimOf(::mlir::Value operand);
  }];
  let example = [{%best = kerf.top_k %x : tensor<?x8xf32> -> tensor<?x2xi64>
    %y = kerf.take_along %x at %best dim 1 : (tensor<?x8xf32>, tensor<?x2xi64>) -> tensor<?x2xf32>}];
}

//===----------------------------------------------------------------------===//
// Training
//===----------------------------------------------------------------------===//

def Kerf_ForeignOp : Kerf_ShardableOp<"foreign"> {
  let summary = "An op that the host runs, as PyTorch does in training";
  let details = [{
    `id` is the host's number for this call, and `callee` only names it for people. It runs whole
    on every rank, and no bundle can hold it.

    - If it is `elementwise`, it may be split as a `kerf.map` is.
    - No gradient passes through one that `stops_gradient`.
    - A `loss` can read its first operand in parts along the last dimension, so that an all-gather
      which only it reads need not run.
  }];
  let arguments = (ins StrAttr:$callee, I64Attr:$id, Variadic<Kerf_AnyTensor>:$inputs,
                       UnitAttr:$elementwise, UnitAttr:$stops_gradient, UnitAttr:$loss);
  let results = (outs Variadic<Kerf_AnyTensor>:$outputs);
  let assemblyFormat = "$callee `id` $id `(` $inputs `)` attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf.foreign "aten.hardswish" id 7 (%x) {elementwise} : (tensor<?x8xf32>) -> tensor<?x8xf32>}];
}
