#ifndef KERF_OPS_TD
#define KERF_OPS_TD

include "kerf/Dialect/Kerf/KerfBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Kerf_Tensor : RankedTensorOf<[F32, BF16, F16]>;
def Kerf_StaticTensor : StaticShapeTensorOf<[F32, BF16, F16]>;
def Kerf_AnyTensor : RankedTensorOf<[F32, BF16, F16, I1, I32, I64]>;
def Kerf_Ids : RankedTensorOf<[I32, I64]>;
def Kerf_RangesArray : TypedArrayAttrBase<Kerf_RangesAttr, "ranges for each dimension">;

class Kerf_Op<string mnemonic, list<Trait> traits = []> : Op<Kerf_Dialect, mnemonic, traits> {
  let hasVerifier = 1;
  string details = "";
  // Each op needs one. test/lit/Dialect/examples.test parses them all.
  string example = ?;
  let description = details # "\n    ```mlir\n    " # example # "\n    ```\n";
}

// The result's type follows from the operands, so the builders need none.
defvar Kerf_Inferred = InferTypeOpAdaptorWithIsCompatible;

class Kerf_ShardableOp<string mnemonic, list<Trait> traits = [], list<string> methods = []>
    : Kerf_Op<mnemonic, traits # [Pure,
              DeclareOpInterfaceMethods<Kerf_ShardableOpInterface, methods>]>;

//===----------------------------------------------------------------------===//
// Weights and projections
//===----------------------------------------------------------------------===//

def Kerf_WeightOp : Kerf_Op<"weight", [Pure]> {
  let summary = "A tensor of the checkpoint, or a rank's slice of one";
  let details = [{
    The values are read at load and converted to the result's element type. If the checkpoint has
    no tensor `name`, the first of `aliases` that it has is read.

    A slice has ranges for each dimension, which lie in the stored shape and add up to the result's.
    Only a weight of floats may have one, or any of these:

    - If it is `stacked`, each index of the first dimension is a stored tensor of its own, whose
      names have that index in place of `{}`.
    - With a `quantization`, the matrix of a linear or of experts stays in that form in memory. The
      result has the type in which it is used, and may be cut anywhere.
    - With `values`, it is a table that follows from the model's config, and no checkpoint has it.
  }];
  let arguments = (ins StrAttr:$name, OptionalAttr<StrArrayAttr>:$aliases,
                       OptionalAttr<Kerf_RangesArray>:$slice,
                       OptionalAttr<DenseI64ArrayAttr>:$stored_shape,
                       OptionalAttr<Kerf_BlockScaledAttr>:$quantization, UnitAttr:$stacked,
                       OptionalAttr<FloatElementsAttr<32>>:$values);
  let useCustomPropertiesEncoding = 1;
  let builders = [OpBuilder<(ins "::mlir::Type":$type, "::llvm::StringRef":$name), [{
    build($_builder, $_state, type, name, nullptr, nullptr, nullptr, nullptr, /*stacked=*/false,
          /*values=*/nullptr);
  }]>];
  let results = (outs StaticShapeTensorOf<[F32, BF16, F16, I1, I32, I64]>:$result);
  let assemblyFormat = [{
    $name (`slice` custom<Slice>($slice)^ `of` $stored_shape)? attr-dict `:` type($result)
  }];
  let extraClassDeclaration = [{
    /// The shape in the checkpoint.
    ::llvm::ArrayRef<int64_t> getFullShape();
    /// The stored indices that the result holds along `dim`.
    Ranges getHeld(unsigned dim);
    /// The name, then its aliases.
    std::vector<std::string> getNames();
    /// Keeps only the indices `ranges` of the result's dimension `dim`.
    void narrow(unsigned dim, ::llvm::ArrayRef<Range> ranges);
  }];
  let example = [{%whole = kerf.weight "k.weight" : tensor<192x576xbf16>
    %part = kerf.weight "k.weight" slice [64:192][0:576] of [192, 576] : tensor<128x576xbf16>}];
}

def Kerf_LinearOp : Kerf_ShardableOp<"linear", [Kerf_Inferred, SameOperandsAndResultElementType]> {
  let summary = "A matrix product over the last dimension, plus an optional bias";
  let details = [{
    `input` is `[..., in]`, `bias` is `[out]` and the result `[..., out]`. `weight` is `[out, in]`,
    or `[in, out]` if `transposed`.
  }];
  let arguments = (ins Kerf_Tensor:$input, Kerf_StaticTensor:$weight,
                       Optional<Kerf_StaticTensor>:$bias, UnitAttr:$transposed);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = [{
    operands (`transposed` $transposed^)? attr-dict `:` functional-type(operands, results)
  }];
  let example = [{%y = kerf.linear %x, %weight, %bias : (tensor<?x8xf32>, tensor<16x8xf32>, tensor<16xf32>) -> tensor<?x16xf32>}];
  let hasCanonicalizeMethod = 1;
}

def Kerf_EmbeddingOp : Kerf_ShardableOp<"embedding",
    [Kerf_Inferred, Kerf_ReadsIds, AllElementTypesMatch<["table", "result"]>], ["localize"]> {
  let summary = "Looks up rows of a table";
  let details = [{
    `table` is `[rows, width]`, and the result has the shape of `ids`, then `width`. Id `i` reads
    row `i - first_row`, or gives zeros if the table has no such row.
  }];
  let arguments = (ins Kerf_StaticTensor:$table, Kerf_Ids:$ids,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$first_row);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$table `[` $ids `]` attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf.embedding %weight[%ids] : (tensor<16x8xf32>, tensor<?xi32>) -> tensor<?x8xf32>}];
}

//===----------------------------------------------------------------------===//
// Norms and rotary encoding
//===----------------------------------------------------------------------===//

class Kerf_NormOp<string mnemonic> : Kerf_ShardableOp<mnemonic,
    [SameOperandsAndResultElementType, AllTypesMatch<["input", "result"]>]> {
  let arguments = (ins Kerf_Tensor:$input, Variadic<Kerf_StaticTensor>:$affine, F32Attr:$epsilon,
                       UnitAttr:$plus_one);
  let useCustomPropertiesEncoding = 1;
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = [{
    $input (`,` $affine^)? `epsilon` $epsilon attr-dict `:` type($input) (`,` type($affine)^)?
  }];
}

def Kerf_RmsNormOp : Kerf_NormOp<"rms_norm"> {
  let summary = "Divides the last dimension by its root mean square";
  let details = [{
    `x / sqrt(mean(x * x) + epsilon) * weight + bias`. `affine` is nothing, a weight, or a weight
    and a bias, each a vector as long as the last dimension. `epsilon` is finite and not negative.
    With `plus_one`, it multiplies by `1 + weight`, which a 16-bit weight could not hold exactly.
  }];
  let example = [{%y = kerf.rms_norm %x, %gain epsilon 1.0e-6 : tensor<?x8xf32>, tensor<8xf32>}];
}

def Kerf_LayerNormOp : Kerf_NormOp<"layer_norm"> {
  let summary = "Brings the last dimension to mean 0 and variance 1";
  let details = [{
    As `kerf.rms_norm`, of `x - mean(x)`.
  }];
  let example = [{%y = kerf.layer_norm %x, %gain, %shift epsilon 1.0e-5 : tensor<?x8xf32>, tensor<8xf32>, tensor<8xf32>}];
}

def Kerf_SumSquaresOp : Kerf_Op<"sum_squares", [Kerf_Inferred, Pure]> {
  let summary = "The sum of the squares along the last dimension, which keeps a size of 1";
  let details = [{
    Sharding makes this and `kerf.rms_scale` of a `kerf.rms_norm` whose features are split. A model
    has neither. The sum is f32 whatever the input is, since f16 would overflow.
  }];
  let arguments = (ins Kerf_Tensor:$input);
  let results = (outs RankedTensorOf<[F32]>:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let example = [{%y = kerf.sum_squares %x : tensor<?x8xf32> -> tensor<?x1xf32>}];
}

def Kerf_RmsScaleOp : Kerf_Op<"rms_scale", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "`kerf.rms_norm` of some of `size` features, given the sum of all their squares";
  let arguments = (ins Kerf_Tensor:$input, RankedTensorOf<[F32]>:$squares,
                       Variadic<Kerf_StaticTensor>:$affine,
                       ConfinedAttr<I64Attr, [IntPositive]>:$size, F32Attr:$epsilon,
                       UnitAttr:$plus_one);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = [{
    operands `size` $size `epsilon` $epsilon attr-dict `:` functional-type(operands, results)
  }];
  let example = [{%y = kerf.rms_scale %x, %squares size 16 epsilon 1.0e-6 : (tensor<?x8xf32>, tensor<?x1xf32>) -> tensor<?x8xf32>}];
}

def Kerf_GroupNormOp : Kerf_ShardableOp<"group_norm", [SameOperandsAndResultType]> {
  let summary = "`kerf.rms_norm` of each `size` consecutive features";
  let details = [{
    Unlike a norm of reshaped features, it may be split anywhere, also inside a group.
  }];
  let arguments = (ins Kerf_Tensor:$input, ConfinedAttr<I64Attr, [IntPositive]>:$size,
                       F32Attr:$epsilon);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$input `size` $size `epsilon` $epsilon attr-dict `:` type($input)";
  let example = [{%y = kerf.group_norm %x size 4 epsilon 1.0e-6 : tensor<?x8xf32>}];
}

def Kerf_GroupSquaresOp : Kerf_Op<"group_squares", [Pure]> {
  let summary = "For each group of `size` features, the sum of the squares of those in `input`";
  let details = [{
    Sharding makes this and `kerf.group_scale` of a `kerf.group_norm` that is split inside a group.
    `features` says which ones `input` has.
  }];
  let arguments = (ins Kerf_Tensor:$input, Kerf_RangesAttr:$features,
                       ConfinedAttr<I64Attr, [IntPositive]>:$size);
  let results = (outs RankedTensorOf<[F32]>:$result);
  let assemblyFormat = [{
    $input ` ` `` $features `size` $size attr-dict `:` type($input) `->` type($result)
  }];
  let example = [{%y = kerf.group_squares %x [2:10] size 4 : tensor<?x8xf32> -> tensor<?x4xf32>}];
}

def Kerf_GroupScaleOp : Kerf_Op<"group_scale", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "`kerf.group_norm` of some `features`, given each group's sum of squares";
  let arguments = (ins Kerf_Tensor:$input, RankedTensorOf<[F32]>:$squares, Kerf_RangesAttr:$features,
                       ConfinedAttr<I64Attr, [IntPositive]>:$size, F32Attr:$epsilon);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = [{
    $input ` ` `` $features `,` $squares `size` $size `epsilon` $epsilon attr-dict `:` type($input)
    `,` type($squares)
  }];
  let example = [{%y = kerf.group_scale %x [2:10], %gates size 4 epsilon 1.0e-6 : tensor<?x8xf32>, tensor<?x4xf32>}];
}

def Kerf_RotaryOp : Kerf_ShardableOp<"rotary", [Kerf_ReadsIds, AllTypesMatch<["input", "result"]>]> {
  let summary = "Rotary position encoding";
  let details = [{
    `input` is `[..., heads, size]` and `positions` is `[...]`. With n `frequencies`, features `i`
    and `i + n` of each head turn by the angle `position * frequencies[i]` and are multiplied by
    `scale`. 2n is at most `size`; later features pass unchanged. If `interleaved`, the pairs are
    features `2i` and `2i + 1` instead.

    All tokens of a request that has more than `long_after` turn by `long_frequencies` instead.
  }];
  let arguments = (ins Kerf_Tensor:$input, Kerf_Ids:$positions, DenseF32ArrayAttr:$frequencies,
                       DefaultValuedAttr<F32Attr, "1.0">:$scale,
                       OptionalAttr<DenseF32ArrayAttr>:$long_frequencies,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$long_after,
                       UnitAttr:$interleaved);
  let useCustomPropertiesEncoding = 1;
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = [{
    $input `at` $positions `frequencies` custom<ExactFloats>($frequencies)
    (`after` $long_after^ custom<ExactFloats>($long_frequencies))? attr-dict `:`
    type($input) `,` type($positions)
  }];
  let example = [{%y = kerf.rotary %q at %positions frequencies [1.0, 0.1, 0.01, 0.001] : tensor<?x4x8xf32>, tensor<?xi32>}];
}

//===----------------------------------------------------------------------===//
// Elementwise
//===----------------------------------------------------------------------===//

class Kerf_BinaryOp<string mnemonic> : Kerf_ShardableOp<mnemonic,
    [SameOperandsAndResultElementType, AllTypesMatch<["lhs", "result"]>]> {
  let details = [{
    `rhs` has the shape of `lhs` or of its last dimensions, and is repeated along the others. Its
    type is written only where it differs.
  }];
  let arguments = (ins Kerf_Tensor:$lhs, Kerf_Tensor:$rhs);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` custom<OneOrTwoTypes>(type($lhs), type($rhs))";
}

def Kerf_AddOp : Kerf_BinaryOp<"add"> {
  let summary = "Elementwise sum";
  let example = [{%y = kerf.add %x, %shift : tensor<?x8xf32>, tensor<8xf32>}];
}
def Kerf_MulOp : Kerf_BinaryOp<"mul"> {
  let summary = "Elementwise product";
  let example = [{%y = kerf.mul %x, %x : tensor<?x8xf32>}];
}

def Kerf_ActivationOp : Kerf_ShardableOp<"activation", [SameOperandsAndResultType]> {
  let summary = "An elementwise function";
  let details = [{
    One of `silu`, `gelu` (exact), `gelu_tanh`, `relu`, `tanh` and `sigmoid`.
  }];
  let arguments = (ins Kerf_Activation:$function, Kerf_Tensor:$input);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$function $input attr-dict `:` type($input)";
  let hasVerifier = 0;
  let example = [{%y = kerf.activation silu %x : tensor<?x8xf32>}];
}

def Kerf_ScaleOp : Kerf_ShardableOp<"scale", [SameOperandsAndResultType]> {
  let summary = "Multiplies by a constant";
  let arguments = (ins Kerf_Tensor:$input, F32Attr:$factor);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$input `by` $factor attr-dict `:` type($input)";
  let hasVerifier = 0;
  let example = [{%y = kerf.scale %x by 0.125 : tensor<?x8xf32>}];
  let hasFolder = 1;
}

//===----------------------------------------------------------------------===//
// Shapes
//===----------------------------------------------------------------------===//

def Kerf_ReshapeOp : Kerf_ShardableOp<"reshape", [SameOperandsAndResultElementType]> {
  let summary = "The same elements in row-major order, under another shape";
  let details = [{
    Both shapes have the same dynamic dimensions in order, and as many elements before, between and
    after them.
  }];
  let arguments = (ins Kerf_AnyTensor:$input);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let example = [{%y = kerf.reshape %x : tensor<?x8xf32> -> tensor<?x2x4xf32>}];
  let hasFolder = 1;
}

def Kerf_SplitOp : Kerf_ShardableOp<"split", [SameOperandsAndResultElementType]> {
  let summary = "Cuts a static dimension into consecutive parts";
  let details = [{
    The results' sizes along `dim` add up to the input's; the others are equal.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, I64Attr:$dim);
  let results = (outs Variadic<Kerf_AnyTensor>:$parts);
  let assemblyFormat = "$input `dim` $dim attr-dict `:` type($input) `->` type($parts)";
  let example = [{%a, %b = kerf.split %x dim 1 : tensor<?x8xf32> -> tensor<?x6xf32>, tensor<?x2xf32>}];
  let hasFolder = 1;
  let hasCanonicalizeMethod = 1;
}

def Kerf_ConcatOp : Kerf_ShardableOp<"concat", [Kerf_Inferred, SameOperandsAndResultElementType]> {
  let summary = "Joins tensors along a dimension";
  let details = [{
    The inverse of `kerf.split`, except that the dimension may be dynamic.
  }];
  let arguments = (ins Variadic<Kerf_AnyTensor>:$parts, I64Attr:$dim);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$parts `dim` $dim attr-dict `:` type($parts) `->` type($result)";
  let example = [{%y = kerf.concat %q, %k dim 1 : tensor<?x4x8xf32>, tensor<?x2x8xf32> -> tensor<?x6x8xf32>}];
  let hasFolder = 1;
}

//===----------------------------------------------------------------------===//
// Between layouts
//===----------------------------------------------------------------------===//

def Kerf_ReshardOp : Kerf_Op<"reshard", [Pure, SameOperandsAndResultType]> {
  let summary = "Makes a replicated value split, balanced or partial, without communication";
  let details = [{
    Its `kerf.layouts` say which. Partitioning removes it: for a split or a balanced one, each rank takes its part;
    for a partial sum, the first rank takes the value and the others nothing.
  }];
  let arguments = (ins Kerf_AnyTensor:$input);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
  let example = [{%y = kerf.reshard %x {kerf.layouts = [#kerf.replicated, #kerf.partial]} : tensor<?x8xf32>}];
}

def Kerf_SliceOp : Kerf_ShardableOp<"slice", [Kerf_Inferred, SameOperandsAndResultElementType]> {
  let summary = "Keeps some indices of a static dimension";
  let details = [{
    `ranges` lie in dimension `dim` of the input, and add up to the result's.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, I64Attr:$dim, Kerf_RangesAttr:$ranges);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$input `dim` $dim ` ` `` $ranges attr-dict `:` type($input) `->` type($result)";
  let example = [{%y = kerf.slice %x dim 1 [0:2, 4:7] : tensor<?x8xf32> -> tensor<?x5xf32>}];
  let hasFolder = 1;
  let hasCanonicalizeMethod = 1;
}

// Collectives declare no effects, which MLIR reads as unknown ones: no pass may drop, merge or
// reorder them, since the other ranks would then wait for ever.
class Kerf_CollectiveOp<string mnemonic, list<Trait> traits>
    : Kerf_Op<mnemonic, traits # [Kerf_CollectiveOpInterface]> {
  dag common = (ins Kerf_Tensor:$input, DefaultValuedStrAttr<StrAttr, "tp">:$axis);
  let results = (outs Kerf_Tensor:$result);
}

def Kerf_AllReduceOp : Kerf_CollectiveOp<"all_reduce", [SameOperandsAndResultType]> {
  let summary = "The sum of all ranks' operands";
  let arguments = common;
  let assemblyFormat = "$input attr-dict `:` type($input)";
  let hasVerifier = 0;
  let example = [{%y = kerf.all_reduce %x : tensor<?x8xf32>}];
}

class Kerf_CountedCollectiveOp<string mnemonic>
    : Kerf_CollectiveOp<mnemonic, [SameOperandsAndResultElementType]> {
  let details = [{
    Rank `r` has `counts[r]` consecutive indices of dimension `dim`, and the counts add up to the
    whole. Before partitioning, both types have the whole size. Along the tokens of a language
    model, `counts` is empty, and each rank has those that `kerf.share` gives it.
  }];
  let arguments = !con(common, (ins I64Attr:$dim, DenseI64ArrayAttr:$counts));
  let assemblyFormat = [{
    $input `dim` $dim `counts` $counts attr-dict `:` type($input) `->` type($result)
  }];
}

def Kerf_AllGatherOp : Kerf_CountedCollectiveOp<"all_gather"> {
  let summary = "Joins all ranks' operands, in rank order";
  let example = [{%y = kerf.all_gather %x dim 1 counts [8, 7] : tensor<?x8xf32> -> tensor<?x15xf32>}];
}

def Kerf_ReduceScatterOp : Kerf_CountedCollectiveOp<"reduce_scatter"> {
  let summary = "Each rank's part of the sum of all ranks' operands";
  let example = [{%y = kerf.reduce_scatter %x dim 1 counts [5, 3] : tensor<?x8xf32> -> tensor<?x5xf32>}];
}

include "kerf/Dialect/Kerf/KerfAttentionOps.td"
include "kerf/Dialect/Kerf/KerfExpertOps.td"
include "kerf/Dialect/Kerf/KerfMeshOps.td"
include "kerf/Dialect/Kerf/KerfRecurrentOps.td"
include "kerf/Dialect/Kerf/KerfTensorOps.td"

#endif // KERF_OPS_TD
