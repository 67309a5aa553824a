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

    In the examples, `!one`, `!x` and `!wide` are buffers of 1, 8 and 16 columns, `!run` is a
    sequence-parallel shard of `!x`, and `!w` is a matrix.
  }];
  let dependentDialects = ["::kerf::KerfDialect"];
  let useDefaultTypePrinterParser = 1;
}

def Runtime_Buffer : TypeDef<Runtime_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "a buffer with a row for each token";
  let description = [{
    `!kerf_rt.buffer<576 x f32>` has 576 columns, of floats or of i64. With `, outputs` it has a row only for each token
    whose logits are wanted. With `, stripe` it has only its context-parallel shard of them, and
    with `, run` only its sequence-parallel shard. With `, replicas` it has the tokens of all replicas.

    A graph's buffer says how many rows it has: `, rows 64`, or `, rows size 3` for that entry of the
    function's `kerf_rt.sizes`.
  }];
  let parameters = (ins "int64_t":$width, "::mlir::Type":$elementType, "bool":$outputs,
                        "::kerf::rt::Share":$share, "std::optional<int64_t>":$rows);
  let builders = [TypeBuilder<(ins "int64_t":$width, "::mlir::Type":$elementType, "bool":$outputs,
                                   "::kerf::rt::Share":$share), [{
    return $_get($_ctxt, width, elementType, outputs, share, std::nullopt);
  }]>];
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    BufferType withWidth(int64_t width) const {
      return get(getContext(), width, getElementType(), getOutputs(), getShare(), getRows());
    }
    int64_t getElementBytes() const { return getElementType().getIntOrFloatBitWidth() / 8; }
  }];
}

def Runtime_Parameter : StaticShapeTensorOf<[F32, BF16, F16, I64]>;
def Runtime_Array : AnyTypeOf<[Runtime_Buffer, Runtime_Parameter]>;

// Each row of the results depends on that row of the operands alone, and nothing is kept. Only such
// an op may skip the tokens whose logits nobody wants.
def RowWise : NativeOpTrait<"RowWise"> { let cppNamespace = "::kerf::rt"; }

class Runtime_Op<string mnemonic, list<Trait> traits = []> : Op<Runtime_Dialect, mnemonic, traits> {
  string details = "";
  // Each op needs one, in the types that the dialect's description names.
  string example = ?;
  let description = details # "\n    ```mlir\n    " # example # "\n    ```\n";
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Runtime_PackOp : Runtime_Op<"pack", [Pure]> {
  let summary = "A matrix or vector that is built from weights at load";
  let details = [{
    Weight `i`, transposed if `transposed[i]` and flattened for a vector, fills the rows from
    `first_rows[i]` on. Other rows are zero. The device chooses the layout in memory. A vector's
    weight may come through `kerf.reshape` and `kerf.slice`. A result of three dimensions has a
    matrix for each expert. If `quantized`, it keeps its weights' codes and scales.
  }];
  let arguments = (ins Variadic<AnyStaticShapeTensor>:$weights, DenseI64ArrayAttr:$first_rows,
                       DenseBoolArrayAttr:$transposed, UnitAttr:$quantized);
  let results = (outs Runtime_Parameter:$result);
  let hasVerifier = 1;
  let example = [{%y = kerf_rt.pack %w {first_rows = array<i64: 0>, transposed = array<i1: true>} : (!w) -> !w}];
}

def Runtime_ViewOp : Runtime_Op<"view", [Pure, RowWise]> {
  let summary = "Consecutive columns of a buffer, from `column` on";
  let arguments = (ins Runtime_Buffer:$input, I64Attr:$column);
  let results = (outs Runtime_Buffer:$result);
  let hasVerifier = 1;
  let example = [{%y = kerf_rt.view %wide {column = 8} : (!wide) -> !x}];
}

def Runtime_ConcatOp : Runtime_Op<"concat", [Pure, RowWise]> {
  let summary = "Copies its operands side by side";
  let details = [{
    Each row is cut into `repeats` equal runs, and the operands' runs take turns.
  }];
  let arguments = (ins Variadic<Runtime_Array>:$inputs, DefaultValuedAttr<I64Attr, "1">:$repeats);
  let results = (outs Runtime_Array:$result);
  let example = [{%y = kerf_rt.concat %x, %x : (!x, !x) -> !wide}];
}

def Runtime_SelectOutputsOp : Runtime_Op<"select_outputs", [Pure, RowWise]> {
  let summary = "Copies the rows of the tokens whose logits are wanted";
  let arguments = (ins Runtime_Buffer:$input);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.select_outputs %x : (!x) -> !kerf_rt.buffer<8 x f32, outputs>}];
}

def Runtime_ShareOp : Runtime_Op<"share", [Pure, RowWise]> {
  let summary = "Copies the rows of the result's share";
  let arguments = (ins Runtime_Buffer:$input);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.share %x : (!x) -> !run}];
}

def Runtime_EmbedOp : Runtime_Op<"embed", [Pure]> {
  let summary = "`kerf.embedding` of the step's tokens, of its positions, or of a graph's `ids`";
  let arguments = (ins Runtime_Parameter:$table, UnitAttr:$positions, I64Attr:$first_row,
                       Optional<Runtime_Buffer>:$ids);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.embed %w {first_row = 0} : (!w) -> !x}];
}

def Runtime_LinearOp : Runtime_Op<"linear", [Pure, RowWise]> {
  let summary = "`kerf.linear` of each row";
  let details = [{
    If it is `fused`, the kernel before it is a norm or an elementwise op whose result is `input`. A
    device may then compute each row of that as the linear comes to it.
  }];
  let arguments = (ins Runtime_Buffer:$input, Runtime_Parameter:$weight,
                       Optional<Runtime_Parameter>:$bias, UnitAttr:$fused);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.linear %x, %w : (!x, !w) -> !x}];
}

def Runtime_NormOp : Runtime_Op<"norm", [Pure, RowWise, AttrSizedOperandSegments]> {
  let summary = "An RMS norm, or a layer norm if `centered`, of each `size` columns";
  let details = [{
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
  let example = [{%y, %sum = kerf_rt.norm %x plus %x [] {size = 8, epsilon = 1.0e-6 : f32} : (!x, !x) -> (!x, !x)}];
}

def Runtime_SumSquaresOp : Runtime_Op<"sum_squares", [Pure, RowWise]> {
  let summary = "`kerf.sum_squares` of each row";
  let arguments = (ins Runtime_Buffer:$input);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.sum_squares %x : (!x) -> !one}];
}

def Runtime_LocalArgmaxOp : Runtime_Op<"nominate", [Pure, RowWise]> {
  let summary = "A rank's highest logit and its token, for a distributed argmax";
  let details = [{
    The result has two columns for each rank. The other ranks' are zero, so an all-reduce collects
    all the candidates. The input's first column is the logit of `first_token`.
  }];
  let arguments = (ins Runtime_Buffer:$input, I64Attr:$first_token, I64Attr:$rank);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.nominate %x {first_token = 8, rank = 1} : (!x) -> !kerf_rt.buffer<4 x f32>}];
}

def Runtime_RouteOp : Runtime_Op<"route", [Pure, RowWise]> {
  let summary = "`kerf.route` of each row";
  let arguments = (ins Runtime_Buffer:$input, I64Attr:$top_k, UnitAttr:$normalize);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.route %x {top_k = 2} : (!x) -> !x}];
}

def Runtime_ExpertsOp : Runtime_Op<"experts", [Pure, RowWise]> {
  let summary = "`kerf.dispatch`, or `kerf.combine` if it `combines`, with rows grouped by expert";
  let details = [{
    The side that is per expert has room for `slots` of them in a row. If those are fewer than the
    experts, they hold the row's chosen ones in order. Without `gates` it is `kerf.head_linear`: both
    sides have a slot for each matrix.
  }];
  let arguments = (ins Runtime_Buffer:$input, Runtime_Parameter:$weight,
                       Optional<Runtime_Buffer>:$gates, I64Attr:$slots, UnitAttr:$combines);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.experts %x, %experts, %x {slots = 2} : (!x, tensor<8x8x8xf32>, !x) -> !wide}];
}

def Runtime_ElementwiseOp : Runtime_Op<"elementwise", [Pure, RowWise]> {
  let summary = "`function(input * scale)`, plus `other`, or times it if `multiply`";
  let details = [{
    `other` is a buffer, or a vector that repeats along each row.
  }];
  let arguments = (ins Runtime_Buffer:$input,
                       Optional<Runtime_Array>:$other,
                       OptionalAttr<Kerf_Activation>:$function,
                       DefaultValuedAttr<F32Attr, "1.0">:$scale, UnitAttr:$multiply);
  let results = (outs Runtime_Buffer:$result);
  let assemblyFormat = "($function^)? operands attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf_rt.elementwise silu %x, %x {multiply} : (!x, !x) -> !x}];
}

def Runtime_IdsOp : Runtime_Op<"ids", [Pure]> {
  let summary = "The step's tokens, or its positions, as a column of integers";
  let arguments = (ins UnitAttr:$positions);
  let results = (outs Runtime_Buffer:$result);
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
  let example = [{%y = kerf_rt.ids {positions} : !kerf_rt.buffer<1 x i64>}];
}

def Runtime_FormulaOp : Runtime_Op<"formula", [Pure, RowWise]> {
  let summary = "A fused chain of elementwise functions, on strided operands";
  let details = [{
    `layouts` has an entry for each input and then for the result: a number, or for the next operand
    an array of its offset and each dimension's size and stride. `steps` has four numbers for each
    function: which it is, and its operands, counted through the inputs and the earlier steps. It is
    computed in f32 unless `integral`. A result that is no buffer is computed once, at load.

    A language model's layouts are those of one row. A graph's cover the buffer, and have two numbers
    for an offset or a stride: rows, then columns. A negative one is the complement of an entry of
    `kerf_rt.sizes`, and so is a number of the type `index`, without the complement.
  }];
  let arguments = (ins Variadic<Runtime_Array>:$inputs, ArrayAttr:$layouts, DenseI8ArrayAttr:$steps,
                       UnitAttr:$integral);
  let results = (outs Runtime_Array:$result);
  let example = [{%y = kerf_rt.formula %x {layouts = [array<i64: 0, 8, 1>, 2.0 : f32, array<i64: 0, 8, 1>], steps = array<i8: 13, 0, 1, 0>} : (!x) -> !x}];
}

def Runtime_AlongOp : Runtime_Op<"along", [Pure, RowWise]> {
  let summary = "A reduction, scan, choice or product along each operand's last dimension";
  let details = [{
    `layouts` is as in `kerf_rt.formula`. The input of a `gather` has a further dimension for each index.
  }];
  let arguments = (ins Runtime_AlongKind:$kind, Variadic<Runtime_Array>:$inputs, ArrayAttr:$layouts);
  let results = (outs Runtime_Array:$result);
  let assemblyFormat = "$kind operands attr-dict `:` functional-type(operands, results)";
  let example = [{%y = kerf_rt.along mean %x {layouts = [array<i64: 0, 8, 1>, array<i64: 0, 1, 1>]} : (!x) -> !one}];
}

def Runtime_AssembleOp : Runtime_Op<"assemble", [Pure]> {
  let summary = "Copies parts of a graph's buffers to places in a new one";
  let details = [{
    `layouts` has two entries for each part, as in `kerf_rt.formula`: where it is, and where it goes.
  }];
  let arguments = (ins Variadic<Runtime_Array>:$inputs, ArrayAttr:$layouts);
  let results = (outs Runtime_Array:$result);
  let example = [{%y = kerf_rt.assemble %x {layouts = [array<i64: 0, 0, 8, 0, 1>, array<i64: 0, 8, 8, 0, 1>]} : (!x) -> !wide}];
}

def Runtime_DenseAttentionOp : Runtime_Op<"dense_attention", [Pure]> {
  let summary = "`kerf.sdpa`, in a graph";
  let details = [{
    `layouts` has those of the queries, the keys, the values, both masks and the result. If it
    `may_round`, the model is in bf16, and the matmuls may round their inputs to that.
  }];
  let arguments = (ins Variadic<Runtime_Array>:$inputs, ArrayAttr:$layouts, I64Attr:$group_size,
                       I64Attr:$head_offset, F32Attr:$scale, F32Attr:$masked_score, UnitAttr:$causal,
                       UnitAttr:$may_round, OptionalAttr<F32Attr>:$soft_cap);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.dense_attention %x, %x, %x {layouts = [], group_size = 1, head_offset = 0, scale = 0.35 : f32, masked_score = 0.0 : f32} : (!x, !x, !x) -> !x}];
}

def Runtime_InputOp : Runtime_Op<"input"> {
  let summary = "An argument of a graph, dense and row-major";
  let arguments = (ins I64Attr:$index);
  let results = (outs Runtime_Buffer:$result);
  let assemblyFormat = "$index attr-dict `:` qualified(type($result))";
  let example = [{%y = kerf_rt.input 0 : !kerf_rt.buffer<16 x f32, rows size 2>}];
}

def Runtime_OutputOp : Runtime_Op<"output"> {
  let summary = "The next result of a graph, dense and row-major";
  let arguments = (ins Runtime_Buffer:$input, DenseI64ArrayAttr:$shape);
  let example = [{kerf_rt.output %wide {shape = array<i64: -1, 16>} : (!wide) -> ()}];
}

def Runtime_MeasureOp : Runtime_Op<"measure"> {
  let summary = "Makes an integer on the device the `entry` of `kerf_rt.sizes`";
  let arguments = (ins Runtime_Buffer:$input, I32Attr:$entry);
  let example = [{%count = kerf_rt.input 0 : !kerf_rt.buffer<8 x i64, rows 1>
    kerf_rt.measure %count {entry = 0 : i32} : (!kerf_rt.buffer<8 x i64, rows 1>) -> ()}];
}

def Runtime_CheckOp : Runtime_Op<"check"> {
  let summary = "Refuses a graph's inputs unless each integer is from `least` to `most`";
  let details = [{
    If `message` has two parts, the integer goes between them. Before lowering, it has no layout.
  }];
  let arguments = (ins Variadic<AnyType>:$inputs, ArrayAttr:$layouts, I64Attr:$least, I64Attr:$most,
                       StrArrayAttr:$message);
  let example = [{kerf_rt.check %one {layouts = [array<i64: 0, 0>], least = 1, most = 1, message = ["the mask is empty"]} : (!one) -> ()}];
}

def Runtime_RotaryOp : Runtime_Op<"rotary", [Pure]> {
  let summary = "`kerf.rotary` at the step's positions";
  let arguments = (ins Runtime_Buffer:$input, I64Attr:$head_size, DenseF32ArrayAttr:$frequencies,
                       F32Attr:$rotary_scale, OptionalAttr<DenseF32ArrayAttr>:$long_frequencies,
                       OptionalAttr<I32Attr>:$long_after, UnitAttr:$interleaved);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.rotary %x {head_size = 4, frequencies = array<f32: 1.0, 0.01>, rotary_scale = 1.0 : f32} : (!x) -> !x}];
}

def Runtime_ConvolutionOp : Runtime_Op<"convolution"> {
  let summary = "`kerf.causal_conv`, with each request's last inputs in a slot";
  let details = [{
    `weight` has the channels of one tap after another. It and `bias` are of f32.
  }];
  let arguments = (ins Runtime_Buffer:$input, Runtime_Parameter:$weight,
                       Optional<Runtime_Parameter>:$bias, I32Attr:$taps, I32Attr:$dilation);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.convolution %x, %w {taps = 8 : i32, dilation = 1 : i32} : (!x, !w) -> !x}];
}

def Runtime_RecurrenceOp : Runtime_Op<"recurrence"> {
  let summary = "`kerf.linear_attention`, with each request's state in a slot";
  let details = [{
    With `rates`, it is `kerf.selective_scan`: each head has one column, and its decay is multiplied
    by a rate for each of the key's features. They have the heads of one feature after another.
  }];
  let arguments = (ins Runtime_Buffer:$value, Runtime_Buffer:$key, Runtime_Buffer:$query,
                       Runtime_Buffer:$decay, Runtime_Buffer:$gain, Optional<Runtime_Parameter>:$rates,
                       I64Attr:$key_size, I64Attr:$value_size, I64Attr:$group_size,
                       I64Attr:$head_offset, UnitAttr:$delta);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.recurrence %wide, %x, %x, %one, %one {key_size = 8, value_size = 16, group_size = 1, head_offset = 0} : (!wide, !x, !x, !one, !one) -> !wide}];
}

def Runtime_AttentionOp : Runtime_Op<"attention", [AttrSizedOperandSegments]> {
  let summary = "Appends keys and values to a cache, and attends to that";
  let details = [{
    With `frequencies`, it first applies `kerf.rotary` to the queries and keys. A `window` of 0 is
    no limit. If it `reuses`, it only reads the cache of the earlier op with the same `cache`. If
    `latent`, the values are the first columns of the keys, and are not cached.

    Along cp, the keys and values are a context-parallel shard, as in `kerf.partial_attention`. Then,
    and for sinks, it also gives each head's log-sum-exp.

    `linears` are the `kerf.head_linear`s around a latent attention: that of the queries, its
    transpose, and that of the result. `shared_query` has the features that go round the first.
  }];
  let arguments = (ins Runtime_Buffer:$query, Runtime_Buffer:$key, Runtime_Buffer:$value,
                       Optional<Runtime_Parameter>:$slopes, Optional<Runtime_Buffer>:$relative_bias,
                       Optional<Runtime_Buffer>:$selection, Variadic<Runtime_Parameter>:$linears,
                       Optional<Runtime_Buffer>:$shared_query, I64Attr:$value_size, UnitAttr:$latent,
                       I64Attr:$head_size, I64Attr:$group_size, I64Attr:$head_offset,
                       I64Attr:$window, F32Attr:$scale, TypeAttr:$cache_type,
                       OptionalAttr<DenseF32ArrayAttr>:$frequencies,
                       DefaultValuedAttr<F32Attr, "1.0">:$rotary_scale,
                       OptionalAttr<DenseF32ArrayAttr>:$long_frequencies,
                       OptionalAttr<I32Attr>:$long_after, UnitAttr:$interleaved,
                       OptionalAttr<F32Attr>:$soft_cap, UnitAttr:$chunked,
                       OptionalAttr<I64Attr>:$cache, UnitAttr:$reuses);
  let results = (outs Runtime_Buffer:$result, Optional<Runtime_Buffer>:$log_sum_exp);
  let assemblyFormat = [{
    $query `,` $key `,` $value (`slopes` $slopes^)? (`plus` $relative_bias^)? (`only` $selection^)?
    (`through` `(` $linears^ `)`)? (`and` $shared_query^)?
    attr-dict `:` functional-type(operands, results)
  }];
  let example = [{%y = kerf_rt.attention %wide, %x, %x {head_size = 8, value_size = 8, group_size = 2, head_offset = 0, window = 0, scale = 0.35 : f32, cache_type = bf16} : (!wide, !x, !x) -> !wide}];
}

def Runtime_SelectKeysOp : Runtime_Op<"select_keys"> {
  let summary = "`kerf.select_keys`, which appends its keys to a cache";
  let arguments = (ins Runtime_Buffer:$query, Runtime_Buffer:$key, Runtime_Buffer:$weights,
                       I32Attr:$group_size, TypeAttr:$cache_type);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.select_keys %x, %x, %one {group_size = 1 : i32, cache_type = bf16} : (!x, !x, !one) -> !kerf_rt.buffer<64 x i64>}];
}

def Runtime_AttentionMergeOp : Runtime_Op<"reweigh", [Pure, RowWise]> {
  let summary = "Multiplies each head of a partial attention by this rank's part of the softmax";
  let details = [{
    The softmax is over the log-sum-exps of all context-parallel ranks, and the sink.
  }];
  let arguments = (ins Runtime_Buffer:$input, Runtime_Buffer:$log_sum_exps,
                       Optional<Runtime_Array>:$sinks, I64Attr:$head_size);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.reweigh %x, %one {head_size = 8} : (!x, !one) -> !x}];
}

def Runtime_AllReduceOp : Runtime_Op<"all_reduce", [RowWise]> {
  let summary = "`kerf.all_reduce`";
  let details = [{
    If it is `fused`, only the next kernel reads the result, and that is a norm with a residual. The
    norm may then sum the ranks' inputs itself.
  }];
  let arguments = (ins Runtime_Buffer:$input, DefaultValuedStrAttr<StrAttr, "tp">:$axis,
                       UnitAttr:$fused);
  let results = (outs Runtime_Buffer:$result);
  let example = [{%y = kerf_rt.all_reduce %x : (!x) -> !x}];
}

class Runtime_CountedOp<string mnemonic> : Runtime_Op<mnemonic, [RowWise]> {
  let summary = "`kerf." # mnemonic # "` along the columns";
  let details = [{
    `staging` is scratch space, in which each rank's columns are contiguous.
  }];
  let arguments = (ins Runtime_Buffer:$input, DenseI64ArrayAttr:$counts,
                       DefaultValuedStrAttr<StrAttr, "tp">:$axis);
  let results = (outs Runtime_Buffer:$result, Runtime_Buffer:$staging);
}

def Runtime_AllGatherOp : Runtime_CountedOp<"all_gather"> {
  let example = [{%y, %staging = kerf_rt.all_gather %x {counts = array<i64: 8, 8>} : (!x) -> (!wide, !kerf_rt.buffer<32 x f32>)}];
}
def Runtime_ReduceScatterOp : Runtime_CountedOp<"reduce_scatter"> {
  let example = [{%y, %staging = kerf_rt.reduce_scatter %wide {counts = array<i64: 8, 8>} : (!wide) -> (!x, !kerf_rt.buffer<32 x f32>)}];
}

class Runtime_RowsOp<string mnemonic, string original> : Runtime_Op<mnemonic, [RowWise]> {
  let summary = "`kerf." # original # "` along the tokens";
  let details = [{
    Along cp, `staging` is scratch space in which each rank's rows are adjacent.
  }];
  let arguments = (ins Runtime_Buffer:$input);
  let results = (outs Runtime_Buffer:$result, Optional<Runtime_Buffer>:$staging);
}

def Runtime_GatherRowsOp : Runtime_RowsOp<"gather_rows", "all_gather"> {
  let example = [{%y = kerf_rt.gather_rows %run : (!run) -> !x}];
}
def Runtime_ScatterRowsOp : Runtime_RowsOp<"scatter_rows", "reduce_scatter"> {
  let example = [{%y = kerf_rt.scatter_rows %x : (!x) -> !run}];
}

def Runtime_GatherWeightOp : Runtime_Op<"gather_weight"> {
  let summary = "`kerf.all_gather` of the replicas' rows of a matrix, or experts";
  let details = [{
    `--kerf-plan-arena` gives it a `slot`, which it shares with earlier ones.
  }];
  let arguments = (ins Runtime_Parameter:$shard, DenseI64ArrayAttr:$counts,
                       OptionalAttr<I64Attr>:$slot);
  let results = (outs Runtime_Parameter:$result);
  let example = [{%y = kerf_rt.gather_weight %w {counts = array<i64: 8, 0>} : (!w) -> !w}];
}

def Runtime_SendOp : Runtime_Op<"send"> {
  let summary = "`kerf.send`";
  let arguments = (ins Runtime_Buffer:$input);
  let example = [{kerf_rt.send %x : (!x) -> ()}];
}

def Runtime_ReceiveOp : Runtime_Op<"receive"> {
  let summary = "`kerf.receive`";
  let results = (outs Runtime_Buffer:$result);
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
  let example = [{%y = kerf_rt.receive : !x}];
}

def Runtime_AwaitOp : Runtime_Op<"await", [RowWise]> {
  let summary = "`kerf.await`. The result is its operand's memory";
  let arguments = (ins Runtime_Array:$input);
  let results = (outs Runtime_Array:$result);
  let example = [{%sum = kerf_rt.all_reduce %x : (!x) -> !x
    %y = kerf_rt.await %sum : (!x) -> !x}];
}

def Runtime_ProbeOp : Runtime_Op<"probe", [RowWise]> {
  let summary = "Records a tensor, if the run is traced";
  let details = [{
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
  let example = [{kerf_rt.probe output %one : !one {op_name = "mean", kind = "reduce", order = 3, index = 0, tensor = "mean", shape = array<i64: -1>, ranges = [#kerf<ranges[]>], terms = #kerf<ranges[0:1]>, term_count = 1, cut_dim = 0, cuts = array<i64>} }];
}

#endif // KERF_RUNTIME_OPS_TD
