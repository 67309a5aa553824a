// Mixtures of experts. KerfOps.td includes this file.
//
// The experts are a dimension like any other, so rules can split it. That most of it is never
// computed or stored is for the lowering to see.

def Kerf_RouteOp : Kerf_ShardableOp<"route", [SameOperandsAndResultType]> {
  let summary = "Chooses experts, and gives each its gate";
  let details = [{
    The softmax of the last dimension at its `top_k` largest elements, and 0 elsewhere. Of equal
    elements the first wins. With `normalize`, the softmax is over the chosen ones alone.
  }];
  let arguments = (ins Kerf_Tensor:$input, ConfinedAttr<I64Attr, [IntPositive]>:$top_k,
                       UnitAttr:$normalize);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = "$input `top` $top_k attr-dict `:` type($input)";
  let example = [{%y = kerf.route %x top 2 {normalize} : tensor<?x8xf32>}];
}

class Kerf_ExpertOp<string mnemonic>
    : Kerf_ShardableOp<mnemonic, [Kerf_Inferred, SameOperandsAndResultElementType]> {
  let arguments = (ins Kerf_Tensor:$input, Kerf_StaticTensor:$weight, Kerf_Tensor:$gates,
                       UnitAttr:$transposed);
  let results = (outs Kerf_Tensor:$result);
  let assemblyFormat = [{
    $input `,` $weight `by` $gates (`transposed` $transposed^)? attr-dict `:`
    functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    /// The weight's dimensions for the input's features and the result's.
    unsigned getInDim() { return getTransposed() ? 1 : 2; }
    unsigned getOutDim() { return getTransposed() ? 2 : 1; }
  }];
}

def Kerf_DispatchOp : Kerf_ExpertOp<"dispatch"> {
  let summary = "A linear of one input for each chosen expert";
  let details = [{
    `input` is `[..., in]`, `weight` is `[experts, out, in]`, `gates` is `[..., experts]`, and the
    result `[..., experts, out]`. It is 0 where the gate is, and does not depend on the gate otherwise.
    If `transposed`, `weight` is `[experts, in, out]`.

    Where the gates come from `kerf.route` or `kerf.scatter`, only the chosen experts cost anything.
  }];
  let example = [{%y = kerf.dispatch %x, %experts by %gates : (tensor<?x8xf32>, tensor<4x8x8xf32>, tensor<?x4xf32>) -> tensor<?x4x8xf32>}];
}

def Kerf_CombineOp : Kerf_ExpertOp<"combine"> {
  let summary = "The sum of the chosen experts' linears, each times its gate";
  let details = [{
    `input` is `[..., experts, in]`, `weight` is `[experts, out, in]`, `gates` is `[..., experts]`,
    and the result `[..., out]`. Where the gate is 0, the input is not read. If `transposed`, `weight` is
    `[experts, in, out]`.
  }];
  let example = [{%y = kerf.combine %q, %experts by %gates : (tensor<?x4x8xf32>, tensor<4x8x8xf32>, tensor<?x4xf32>) -> tensor<?x8xf32>}];
}
