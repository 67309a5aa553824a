#ifndef KERF_RUNTIME_OPS_TD
#define KERF_RUNTIME_OPS_TD

include "kerf/Dialect/Kerf/KerfBase.td"
include "kerf/Dialect/Runtime/RuntimeEnums.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Runtime_Dialect : Dialect {
  let name = "kerf_rt";
  let cppNamespace = "::kerf::rt";
  let summary = "One rank's step, as kernels on buffers";
  let description = [{
    Each op is one kernel of the runtime, and each result that is no view is a buffer of its own,
    which `--kerf-plan-arena` places. Token ids, positions and the key/value cache belong to the
    step, so they are no operands. This dialect is internal to the compiler: store model IR or
    bundles instead.
  }];
  let dependentDialects = ["::kerf::KerfDialect"];
  let useDefaultTypePrinterParser = 1;
}

def Runtime_Buffer : TypeDef<Runtime_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "a buffer with a row for each token";
  let description = [{
    `!kerf_rt.buffer<576 x f32>` has 576 columns. With `, outputs` it has a row only for each token
    whose logits are wanted. With `, stripe` it has only its context-parallel shard of them, and
    with `, run` only its sequence-parallel shard.
  }];
  let parameters = (ins "int64_t":$width, "::mlir::FloatType":$elementType, "bool":$outputs,
                        "::kerf::rt::Share":$share);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    BufferType withWidth(int64_t width) const {
      return get(getContext(), width, getElementType(), getOutputs(), getShare());
    }
    int64_t getElementBytes() const { return getElementType().getIntOrFloatBitWidth() / 8; }
  }];
}

def Runtime_Parameter : StaticShapeTensorOf<[F32, BF16, F16]>;

// Each row of the results depends on that row of the operands alone, and nothing is kept. Only such
// an op may skip the tokens whose logits nobody wants.
def RowWise : NativeOpTrait<"RowWise"> { let cppNamespace = "::kerf::rt"; }

class Runtime_Op<string mnemonic, list<Trait> traits = []> : Op<Runtime_Dialect, mnemonic, traits> {
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Runtime_PackOp : Runtime_Op<"pack", [Pure]> {
  let summary = "A matrix or vector that is built from weights at load";
  let description = [{
    Weight `i`, transposed if `transposed[i]` and flattened for a vector, fills the rows from
    `first_rows[i]` on. Other rows are zero. The device chooses the layout in memory. A vector's
    weight may come through `kerf.reshape` and `kerf.slice`. A result of three dimensions has a
    matrix for each expert. If `quantized`, it keeps its weights' codes and scales.
  }];
  let arguments = (ins Variadic<Runtime_Parameter>:$weights, DenseI64ArrayAttr:$first_rows,
                       DenseBoolArrayAttr:$transposed, UnitAttr:$quantized);
  let results = (outs Runtime_Parameter:$result);
  let hasVerifier = 1;
}

def Runtime_ViewOp : Runtime_Op<"view", [Pure, RowWise]> {
  let summary = "Consecutive columns of a buffer, from `column` on";
  let arguments = (ins Runtime_Buffer:$input, I64Attr:$column);
  let results = (outs Runtime_Buffer:$result);
  let hasVerifier = 1;
}

def Runtime_ConcatOp : Runtime_Op<"concat", [Pure, RowWise]> {
  let summary = "Copies its operands side by side";
  let arguments = (ins Variadic<Runtime_Buffer>:$inputs);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_SelectOutputsOp : Runtime_Op<"select_outputs", [Pure, RowWise]> {
  let summary = "Copies the rows of the tokens whose logits are wanted";
  let arguments = (ins Runtime_Buffer:$input);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_ShareOp : Runtime_Op<"share", [Pure, RowWise]> {
  let summary = "Copies the rows of the result's share";
  let arguments = (ins Runtime_Buffer:$input);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_EmbedOp : Runtime_Op<"embed", [Pure]> {
  let summary = "`kerf.embedding` of the step's tokens, or of its positions";
  let arguments = (ins Runtime_Parameter:$table, UnitAttr:$positions, I64Attr:$first_row);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_LinearOp : Runtime_Op<"linear", [Pure, RowWise]> {
  let summary = "`kerf.linear` of each row";
  let arguments = (ins Runtime_Buffer:$input, Runtime_Parameter:$weight,
                       Optional<Runtime_Parameter>:$bias);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_NormOp : Runtime_Op<"norm", [Pure, RowWise, AttrSizedOperandSegments]> {
  let summary = "An RMS norm, or a layer norm if `centered`, of each `size` columns";
  let description = [{
    With a `residual`, it first adds that to the input, and returns the sum too. With `squares`, it
    is `kerf.rms_scale` of `squares_size` features.
  }];
  let arguments = (ins Runtime_Buffer:$input, Optional<Runtime_Buffer>:$residual,
                       Optional<Runtime_Buffer>:$squares, Variadic<Runtime_Parameter>:$affine,
                       I64Attr:$size, F32Attr:$epsilon, UnitAttr:$centered, UnitAttr:$plus_one,
                       DefaultValuedAttr<I64Attr, "0">:$squares_size);
  let results = (outs Runtime_Buffer:$result, Optional<Runtime_Buffer>:$sum);
  let assemblyFormat = [{
    $input (`plus` $residual^)? (`over` $squares^)? `[` $affine `]` attr-dict `:`
    functional-type(operands, results)
  }];
}

def Runtime_SumSquaresOp : Runtime_Op<"sum_squares", [Pure, RowWise]> {
  let summary = "`kerf.sum_squares` of each row";
  let arguments = (ins Runtime_Buffer:$input);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_LocalArgmaxOp : Runtime_Op<"nominate", [Pure, RowWise]> {
  let summary = "A rank's highest logit and its token, for a distributed argmax";
  let description = [{
    The result has two columns for each rank. The other ranks' are zero, so an all-reduce collects
    all the candidates. The input's first column is the logit of `first_token`.
  }];
  let arguments = (ins Runtime_Buffer:$input, I64Attr:$first_token, I64Attr:$rank);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_RouteOp : Runtime_Op<"route", [Pure, RowWise]> {
  let summary = "`kerf.route` of each row";
  let arguments = (ins Runtime_Buffer:$input, I64Attr:$top_k, UnitAttr:$normalize);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_ExpertsOp : Runtime_Op<"experts", [Pure, RowWise]> {
  let summary = "`kerf.dispatch`, or `kerf.combine` if it `combines`, with rows grouped by expert";
  let description = [{
    The side that is per expert has room for `slots` of them in a row. If those are fewer than the
    experts, they hold the row's chosen ones in order.
  }];
  let arguments = (ins Runtime_Buffer:$input, Runtime_Parameter:$weight, Runtime_Buffer:$gates,
                       I64Attr:$slots, UnitAttr:$combines);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_ElementwiseOp : Runtime_Op<"elementwise", [Pure, RowWise]> {
  let summary = "`function(input * scale)`, plus `other`, or times it if `multiply`";
  let description = "`other` is a buffer, or a vector that repeats along each row.";
  let arguments = (ins Runtime_Buffer:$input,
                       Optional<AnyTypeOf<[Runtime_Buffer, Runtime_Parameter]>>:$other,
                       OptionalAttr<Kerf_Activation>:$function,
                       DefaultValuedAttr<F32Attr, "1.0">:$scale, UnitAttr:$multiply);
  let results = (outs Runtime_Buffer:$result);
  let assemblyFormat = "($function^)? operands attr-dict `:` functional-type(operands, results)";
}

def Runtime_RotaryOp : Runtime_Op<"rotary", [Pure]> {
  let summary = "`kerf.rotary` at the step's positions";
  let arguments = (ins Runtime_Buffer:$input, I64Attr:$head_size, DenseF32ArrayAttr:$frequencies,
                       F32Attr:$rotary_scale, OptionalAttr<DenseF32ArrayAttr>:$long_frequencies,
                       OptionalAttr<I32Attr>:$long_after);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_AttentionOp : Runtime_Op<"attention"> {
  let summary = "Appends keys and values to a cache of its own, and attends to that";
  let description = [{
    With `frequencies`, it first applies `kerf.rotary` to the queries and keys. A `window` of 0 is
    no limit.
  }];
  let arguments = (ins Runtime_Buffer:$query, Runtime_Buffer:$key, Runtime_Buffer:$value,
                       I64Attr:$head_size, I64Attr:$group_size, I64Attr:$head_offset,
                       I64Attr:$window, F32Attr:$scale, TypeAttr:$cache_type,
                       OptionalAttr<DenseF32ArrayAttr>:$frequencies,
                       DefaultValuedAttr<F32Attr, "1.0">:$rotary_scale,
                       OptionalAttr<DenseF32ArrayAttr>:$long_frequencies,
                       OptionalAttr<I32Attr>:$long_after, OptionalAttr<F32Attr>:$soft_cap);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_PartialAttentionOp : Runtime_Op<"partial_attention"> {
  let summary = "`kerf_rt.attention` with the cache of one context-parallel rank, as `kerf.partial_attention`";
  let arguments = (ins Runtime_Buffer:$query, Runtime_Buffer:$key, Runtime_Buffer:$value,
                       I64Attr:$head_size, I64Attr:$group_size, I64Attr:$head_offset,
                       I64Attr:$window, F32Attr:$scale, TypeAttr:$cache_type,
                       OptionalAttr<F32Attr>:$soft_cap);
  let results = (outs Runtime_Buffer:$result, Runtime_Buffer:$log_sum_exp);
}

def Runtime_AttentionMergeOp : Runtime_Op<"reweigh", [Pure, RowWise]> {
  let summary = "Multiplies each head of a partial attention by this rank's part of the softmax";
  let arguments = (ins Runtime_Buffer:$input, Runtime_Buffer:$log_sum_exps, I64Attr:$head_size);
  let results = (outs Runtime_Buffer:$result);
}

def Runtime_AllReduceOp : Runtime_Op<"all_reduce", [RowWise]> {
  let summary = "`kerf.all_reduce`";
  let description = [{
    If it is `fused`, only the next kernel reads the result, and that is a norm with a residual. The
    norm may then sum the ranks' inputs itself.
  }];
  let arguments = (ins Runtime_Buffer:$input, DefaultValuedStrAttr<StrAttr, "tp">:$axis,
                       UnitAttr:$fused);
  let results = (outs Runtime_Buffer:$result);
}

class Runtime_CountedOp<string mnemonic> : Runtime_Op<mnemonic, [RowWise]> {
  let summary = "`kerf." # mnemonic # "` along the columns";
  let description = "`staging` is scratch space, in which each rank's columns are contiguous.";
  let arguments = (ins Runtime_Buffer:$input, DenseI64ArrayAttr:$counts,
                       DefaultValuedStrAttr<StrAttr, "tp">:$axis);
  let results = (outs Runtime_Buffer:$result, Runtime_Buffer:$staging);
}

def Runtime_AllGatherOp : Runtime_CountedOp<"all_gather">;
def Runtime_ReduceScatterOp : Runtime_CountedOp<"reduce_scatter">;

class Runtime_RowsOp<string mnemonic, string original> : Runtime_Op<mnemonic, [RowWise]> {
  let summary = "`kerf." # original # "` along the tokens";
  let description = "Along cp, `staging` is scratch space in which each rank's rows are adjacent.";
  let arguments = (ins Runtime_Buffer:$input);
  let results = (outs Runtime_Buffer:$result, Optional<Runtime_Buffer>:$staging);
}

def Runtime_GatherRowsOp : Runtime_RowsOp<"gather_rows", "all_gather">;
def Runtime_ScatterRowsOp : Runtime_RowsOp<"scatter_rows", "reduce_scatter">;

def Runtime_GatherWeightOp : Runtime_Op<"gather_weight"> {
  let summary = "`kerf.all_gather` of the replicas' rows of a matrix, or experts";
  let description = "`--kerf-plan-arena` gives it a `slot`, which it shares with earlier ones.";
  let arguments = (ins Runtime_Parameter:$shard, DenseI64ArrayAttr:$counts,
                       OptionalAttr<I64Attr>:$slot);
  let results = (outs Runtime_Parameter:$result);
}

def Runtime_SendOp : Runtime_Op<"send"> {
  let summary = "`kerf.send`";
  let arguments = (ins Runtime_Buffer:$input);
}

def Runtime_ReceiveOp : Runtime_Op<"receive"> {
  let summary = "`kerf.receive`";
  let results = (outs Runtime_Buffer:$result);
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
}

def Runtime_AwaitOp : Runtime_Op<"await", [RowWise]> {
  let summary = "`kerf.await`. The result is its operand's memory";
  let arguments = (ins AnyTypeOf<[Runtime_Buffer, Runtime_Parameter]>:$input);
  let results = (outs AnyTypeOf<[Runtime_Buffer, Runtime_Parameter]>:$result);
}

def Runtime_ProbeOp : Runtime_Op<"probe", [RowWise]> {
  let summary = "Records a tensor, if the run is traced";
  let description = [{
    `value` is an operand or a result of an op of the original function.

    | Attributes | Say |
    | --- | --- |
    | `op_name`, `kind`, `order` | the op's name, its mnemonic, and its place in the function |
    | `role`, `index` | which of its operands or results this is |
    | `tensor`, `shape`, `ranges` | the original value, and the indices of it that this rank holds |
    | `terms`, `term_count` | for a partial sum, which of its terms this rank holds |
    | `cut_dim`, `cuts` | where the parts of other ranks begin or end inside this one |
    | `argument`, `share` | after lowering, a probe of token ids or positions has these and no operand |
  }];
  let arguments = (ins Optional<AnyType>:$value, StrAttr:$op_name, StrAttr:$kind, I64Attr:$order,
                       Runtime_Role:$role, I64Attr:$index, StrAttr:$tensor,
                       DenseI64ArrayAttr:$shape,
                       TypedArrayAttrBase<Kerf_RangesAttr, "ranges for each dimension">:$ranges,
                       Kerf_RangesAttr:$terms, I64Attr:$term_count, I64Attr:$cut_dim,
                       DenseI64ArrayAttr:$cuts, UnitAttr:$is_matrix,
                       OptionalAttr<I64Attr>:$argument, OptionalAttr<Runtime_Share>:$share);
  let assemblyFormat = "$role ($value^ `:` type($value))? attr-dict";
}

#endif // KERF_RUNTIME_OPS_TD
