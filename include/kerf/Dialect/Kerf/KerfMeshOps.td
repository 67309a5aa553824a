// What the rank functions of a language model need beyond tensor parallelism. KerfOps.td includes
// this file.

def Kerf_ShareOp : Kerf_Op<"share", [Pure, SameOperandsAndResultType]> {
  let summary = "This rank's part of the tokens";
  let details = [{
    | Along | A rank has |
    | --- | --- |
    | `dp` | the requests that are assigned to its replica |
    | `cp` | a *context-parallel shard*: the tokens whose position, modulo the ranks, is its index |
    | `tp` | a *sequence-parallel shard*: consecutive tokens, and one more on the first ranks |

    Shares nest in that order, and a collective without counts undoes or makes one. An op on a share of the tokens gives that share of its result.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, StrAttr:$axis);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$input `along` $axis attr-dict `:` type($input)";
  let example = [{%y = kerf.share %x along "tp" : tensor<?x8xf32>}];
}

def Kerf_PartialAttentionOp : Kerf_Op<"partial_attention", [Pure, Kerf_SequenceOpInterface,
    AllElementTypesMatch<["query", "key", "value", "result"]>]> {
  let summary = "`kerf.attention` of all tokens to this rank's context-parallel shard of them";
  let details = [{
    `key` and `value` are shares along `cp`. For each head, `log_mass` is the log-sum-exp
    of its scores, without a sink, which the merge adds. Only one `kerf.merge_attention` may read the results.
  }];
  let arguments = Kerf_AttentionOp.arguments;
  let useCustomPropertiesEncoding = 1;
  let results = (outs Kerf_Tensor:$result, RankedTensorOf<[F32]>:$log_mass);
  let assemblyFormat = [{
    $query `,` $key `,` $value `causal` $positions (`with` $extras^)? attr-dict `:` type($query)
    `,` type($key) `,` type($positions) (`,` type($extras)^)? ``
    custom<ValueTypes>(ref(type($query)), ref(type($key)), type($value), type($result))
    `->` type($log_mass)
  }];
  let extraClassDeclaration = Kerf_AttentionOp.extraClassDeclaration;
  let example = [{%o, %lse = kerf.partial_attention %q, %k, %v causal %positions : tensor<?x4x8xf32>, tensor<?x2x8xf32>, tensor<?xi32> -> tensor<?x4xf32>
    %y = kerf.merge_attention %o, %lse : tensor<?x4x8xf32>, tensor<?x4xf32>}];
}

def Kerf_MergeAttentionOp : Kerf_Op<"merge_attention", [Kerf_CollectiveOpInterface,
    AllTypesMatch<["input", "result"]>]> {
  let summary = "Merges partial attentions, and gives this rank its context-parallel shard";
  let details = [{
    The sum of the ranks' partial results, each times the softmax over the ranks of `log_mass`.
  }];
  let arguments = (ins Kerf_Tensor:$input, RankedTensorOf<[F32]>:$log_mass);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "operands attr-dict `:` type($input) `,` type($log_mass)";
  let extraClassDeclaration = [{ static ::llvm::StringRef getAxis() { return "cp"; } }];
  let example = [{%o, %lse = kerf.partial_attention %q, %k, %v causal %positions : tensor<?x4x8xf32>, tensor<?x2x8xf32>, tensor<?xi32> -> tensor<?x4xf32>
    %y = kerf.merge_attention %o, %lse : tensor<?x4x8xf32>, tensor<?x4xf32>}];
}

def Kerf_SendOp : Kerf_Op<"send"> {
  let summary = "Hands a value to the next rank along `pp`";
  let arguments = (ins Kerf_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input)";
  let example = [{kerf.send %x : tensor<?x8xf32>}];
}

def Kerf_ReceiveOp : Kerf_Op<"receive"> {
  let summary = "What the previous rank along `pp` sends";
  let details = [{
    `stripe` and `run` say that it is a share along `cp` and along `tp`.
  }];
  let arguments = (ins UnitAttr:$stripe, UnitAttr:$run);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
  let example = [{%y = kerf.receive : tensor<?x8xf32>}];
}

def Kerf_AwaitOp : Kerf_Op<"await", [SameOperandsAndResultType]> {
  let summary = "The result of a collective, which runs beside the ops between the two";
  let details = [{
    Nothing else may read that collective.
  }];
  let arguments = (ins Kerf_Tensor:$input);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
  let example = [{%sum = kerf.all_reduce %x : tensor<?x8xf32>
    %y = kerf.await %sum : tensor<?x8xf32>}];
}
