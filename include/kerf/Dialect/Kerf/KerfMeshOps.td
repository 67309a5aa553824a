// What the rank functions of a language model need beyond tensor parallelism. KerfOps.td includes
// this file.

def Kerf_ShareOp : Kerf_Op<"share", [Pure, SameOperandsAndResultType]> {
  let summary = "This rank's part of the tokens";
  let description = [{
    | Along | A rank has |
    | --- | --- |
    | `dp` | the requests that its replica was dealt |
    | `cp` | a *stripe*: the tokens whose position, modulo the ranks, is its index |
    | `tp` | a *run* of consecutive ones; the first ranks' runs are one longer |

    Shares nest in that order. An op on a share of the tokens gives that share of its result.
  }];
  let arguments = (ins Kerf_AnyTensor:$input, StrAttr:$axis);
  let results = (outs Kerf_AnyTensor:$result);
  let assemblyFormat = "$input `along` $axis attr-dict `:` type($input)";
}

def Kerf_PartialAttentionOp : Kerf_Op<"partial_attention", [Pure,
    AllTypesMatch<["query", "result"]>, AllTypesMatch<["key", "value"]>,
    AllElementTypesMatch<["query", "key"]>]> {
  let summary = "`kerf.attention` of all tokens to this rank's stripe of them";
  let description = [{
    `key` and `value` are shares along `cp`. For each head, `log_mass` is the logarithm of the sum of
    the exponentials of its scores. Only one `kerf.merge_attention` may read the results.
  }];
  let arguments = Kerf_AttentionOp.arguments;
  let results = (outs Kerf_Tensor:$result, RankedTensorOf<[F32]>:$log_mass);
  let assemblyFormat = [{
    $query `,` $key `,` $value `causal` $positions attr-dict `:` type($query) `,` type($key) `,`
    type($positions) `->` type($log_mass)
  }];
  let extraClassDeclaration = Kerf_AttentionOp.extraClassDeclaration;
}

def Kerf_MergeAttentionOp : Kerf_Op<"merge_attention", [Kerf_CollectiveOpInterface,
    AllTypesMatch<["input", "result"]>]> {
  let summary = "This rank's stripe of the attention to all keys";
  let description = [{
    The sum of the ranks' partial results, each times the softmax over the ranks of `log_mass`.
  }];
  let arguments = (ins Kerf_Tensor:$input, RankedTensorOf<[F32]>:$log_mass);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "operands attr-dict `:` type($input) `,` type($log_mass)";
  let extraClassDeclaration = [{ static ::llvm::StringRef getAxis() { return "cp"; } }];
}

def Kerf_SendOp : Kerf_Op<"send"> {
  let summary = "Hands a value to the next rank along `pp`";
  let arguments = (ins Kerf_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Kerf_ReceiveOp : Kerf_Op<"receive"> {
  let summary = "What the previous rank along `pp` sends";
  let description = "`stripe` and `run` say that it is a share along `cp` and along `tp`.";
  let arguments = (ins UnitAttr:$stripe, UnitAttr:$run);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Kerf_AwaitOp : Kerf_Op<"await", [SameOperandsAndResultType]> {
  let summary = "The result of a collective, which runs beside the ops between the two";
  let description = "Nothing else may read that collective.";
  let arguments = (ins Kerf_Tensor:$input);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}
