// Causal attention, and the ops that its latent and sparse forms need. KerfOps.td includes this file.

// For an op whose heads are in dimension `dim`, counted from the end.
class Kerf_HeadAccessors<int dim, string heads = "Query"> {
  string text = "static constexpr int kHeadDim = " # dim # ";" # [{
    int64_t getHeads() { return get}] # heads # [{().getType().getShape().end()[kHeadDim]; }
    int64_t getKvHeads() { return getKey().getType().getShape().end()[kHeadDim]; }
    /// `group_size`, or its default.
    int64_t getEffectiveGroupSize() {
      return getGroupSize().value_or(getHeads() && getKvHeads() ? getHeads() / getKvHeads() : 1);
    }
  }];
}

def Kerf_AttentionOp : Kerf_ShardableOp<"attention", [
    AllElementTypesMatch<["query", "key", "value", "result"]>, Kerf_SequenceOpInterface],
    ["localize"]> {
  let summary = "Causal grouped-query attention over a ragged batch";
  let details = [{
    `query` is `[..., tokens, heads, size]`, `key` is `[..., tokens, kv_heads, size]`, and
    `positions` is `[..., tokens]`. `value` and the result are like `key` and `query`, but may have
    another last size; their types are then written too.

    A request's tokens are adjacent and count up from position 0. Each attends to itself and the
    earlier ones of its request, the last `window` at most. If `chunked`, the window starts at a
    multiple of its size. Scores are multiplied by `scale`, by default `1 / sqrt(size)`. With a
    `soft_cap` c, a score s then becomes `c * tanh(s / c)`.

    `extras` has an operand for each of these that is set, in this order:

    | Set | Operand | Meaning |
    | --- | --- | --- |
    | `alibi` | `[heads]` | a score falls by this for each position that its key lies back |
    | `sinks` | `[heads]` or `[..., tokens, heads]` | one more score in the softmax, whose value is zero |
    | `relative` | `[..., tokens, heads, n]` | added to the scores of the keys that lie 0 to n - 1 positions back |
    | `sparse` | the result of `kerf.select_keys` | the only positions that a token attends to |

    If `key` and `value` are the same tensor of one head, that is a *latent*. It is cached once, and
    the result may have only its first features. Attentions with the same key, value and window
    share one cache.

    Query head `h` reads key/value head `(h + head_offset) / group_size`, which must exist. A model
    leaves both out: `heads` is then a multiple of `kv_heads`, and `group_size` their quotient.
  }];
  let arguments = (ins Kerf_Tensor:$query, Kerf_Tensor:$key, Kerf_Tensor:$value,
                       Kerf_Ids:$positions, Variadic<Kerf_AnyTensor>:$extras,
                       OptionalAttr<F32Attr>:$scale,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$window,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$group_size,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$head_offset,
                       OptionalAttr<F32Attr>:$soft_cap, UnitAttr:$chunked, UnitAttr:$alibi,
                       UnitAttr:$sinks, UnitAttr:$relative, UnitAttr:$sparse);
  let useCustomPropertiesEncoding = 1;
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = [{
    $query `,` $key `,` $value `causal` $positions (`with` $extras^)? attr-dict `:` type($query)
    `,` type($key) `,` type($positions) (`,` type($extras)^)? ``
    custom<ValueTypes>(ref(type($query)), ref(type($key)), type($value), type($result))
  }];
  let extraClassDeclaration = Kerf_HeadAccessors<-2>.text # [{
    int64_t getHeadSize() { return getQuery().getType().getShape().back(); }
    int64_t getValueSize() { return getResult().getType().getShape().back(); }
    bool isLatent() { return getKey() == getValue() && getKvHeads() == 1; }
    /// `scale`, or its default.
    float getEffectiveScale();
    SequenceState getState();
    /// Each is null if it has none.
    ::mlir::Value getSlopes() { return getAlibi() ? getExtras().front() : nullptr; }
    ::mlir::Value getSinkScores() { return getSinks() ? getExtras()[getAlibi()] : nullptr; }
    ::mlir::Value getRelativeBias() {
      return getRelative() ? getExtras()[getAlibi() + getSinks()] : nullptr;
    }
    ::mlir::Value getSelection() { return getSparse() ? getExtras().back() : nullptr; }
    /// The first op of its block whose cache it can read. That may be itself.
    ::mlir::Operation *getCacheOwner();
  }];
  let example = [{%y = kerf.attention %q, %k, %v causal %positions {window = 4096} : tensor<?x4x8xf32>, tensor<?x2x8xf32>, tensor<?xi32>}];
}

def Kerf_HeadLinearOp : Kerf_ShardableOp<"head_linear", [SameOperandsAndResultElementType]> {
  let summary = "A linear of each head with its own rows of a matrix";
  let details = [{
    `input` is `[..., heads, in]` and the result `[..., heads, out]`. Each head owns an equal run of
    the rows of `weight`. Its matrix starts at `first_row` of that run, and is `[out, in]`, or
    `[in, out]` if `transposed`.
  }];
  let arguments = (ins Kerf_Tensor:$input, Kerf_StaticTensor:$weight,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$first_row,
                       UnitAttr:$transposed);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = [{
    operands (`transposed` $transposed^)? attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    int64_t getHeads() { return getInput().getType().getShape().end()[-2]; }
    /// The rows that a head owns, and those of them that its matrix has.
    int64_t getOwnedRows() { return getHeads() ? getWeight().getType().getDimSize(0) / getHeads() : 0; }
    int64_t getUsedRows() {
      return (getTransposed() ? getInput() : getResult()).getType().getShape().back();
    }
  }];
  let example = [{%y = kerf.head_linear %q, %weight {first_row = 1} : (tensor<?x4x8xf32>, tensor<16x8xf32>) -> tensor<?x4x3xf32>}];
}

def Kerf_SelectKeysOp : Kerf_ShardableOp<"select_keys", [
    AllElementTypesMatch<["query", "key"]>, Kerf_SequenceOpInterface]> {
  let summary = "An indexer, which picks the positions that sparse attention reads";
  let details = [{
    `query` is `[tokens, heads, size]`, `key` is `[tokens, size]` and `weights` is `[tokens, heads]`.
    A token scores each key up to its own with the sum over the heads of `weight * relu(query @ key)`.
    The result has the best keys' positions in ascending order, and then -1. Its last size says how
    many. NaN is the best, and of equal scores the first wins.

    With a `group_size` g, the key of every g-th token stands for the g positions that end with it.
    The positions after the last whole group are always taken, and the result has g - 1 places for them.
  }];
  let arguments = (ins Kerf_Tensor:$query, Kerf_Tensor:$key, Kerf_Tensor:$weights, Kerf_Ids:$positions,
                       DefaultValuedAttr<ConfinedAttr<I32Attr, [IntPositive]>, "1">:$group_size);
  let results = (outs RankedTensorOf<[I64]>:$result);
  let assemblyFormat = [{
    $query `,` $key `by` $weights `at` $positions attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = "SequenceState getState();";
  let example = [{%best = kerf.select_keys %q, %x by %gates at %positions : (tensor<?x4x8xf32>, tensor<?x8xf32>, tensor<?x4xf32>, tensor<?xi32>) -> tensor<?x64xi64>
    %y = kerf.attention %q, %k, %v causal %positions with %best {sparse} : tensor<?x4x8xf32>, tensor<?x2x8xf32>, tensor<?xi32>, tensor<?x64xi64>}];
}
