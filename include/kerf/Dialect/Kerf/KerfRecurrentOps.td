// Ops that mix tokens through a state of a fixed size. Each request starts with a state of zeros,
// at its position 0, and the state is kept in f32.

class Kerf_RecurrentOp<string mnemonic, string like, list<string> methods = []>
    : Kerf_ShardableOp<mnemonic, [AllTypesMatch<[like, "result"]>, Kerf_SequenceOpInterface],
                       methods> {
  let results = (outs Kerf_Tensor:$result);
  let extraClassDeclaration = "SequenceState getState();";
}

def Kerf_CausalConvOp : Kerf_RecurrentOp<"causal_conv", "input"> {
  let summary = "A convolution of each channel with its own earlier tokens";
  let details = [{
    `input` is `[tokens, channels]`, `weight` is `[channels, taps]` and `bias` is `[channels]`. The
    last tap weighs the token itself, and each earlier one a token `dilation` positions further back.
    Before position 0 there are zeros.
  }];
  let arguments = (ins Kerf_Tensor:$input, Kerf_Ids:$positions, Kerf_StaticTensor:$weight,
                       Optional<Kerf_StaticTensor>:$bias,
                       DefaultValuedAttr<ConfinedAttr<I32Attr, [IntPositive]>, "1">:$dilation);
  let assemblyFormat = [{
    $input `,` $weight (`,` $bias^)? `at` $positions attr-dict `:` type($input) `,`
    type($positions) `,` type($weight) (`,` type($bias)^)?
  }];
  let example = [{%taps = kerf.weight "taps" : tensor<8x4xf32>
    %y = kerf.causal_conv %x, %taps at %positions : tensor<?x8xf32>, tensor<?xi32>, tensor<8x4xf32>}];
}

def Kerf_LinearAttentionOp : Kerf_RecurrentOp<"linear_attention", "value", ["localize"]> {
  let summary = "Gated linear attention: the scan of Mamba 2, or the gated delta rule";
  let details = [{
    `value` is `[tokens, heads, value_size]`, and `key` and `query` are `[tokens, key_heads, size]`.
    `gain` is `[tokens, heads]`. So is `decay`, or it has a number for each of a key's features too.
    Each head has a state `S` of `size` rows and `value_size` columns, and each token does this:

        S = exp(decay) * S
        S = S + outer(key, gain * (value - key @ S if delta else value))
        result = query @ S

    Head `h` reads key head `(h + head_offset) / group_size`, as in `kerf.attention`.
  }];
  let arguments = (ins Kerf_Tensor:$value, Kerf_Tensor:$key, Kerf_Tensor:$query, Kerf_Tensor:$decay,
                       Kerf_Tensor:$gain, Kerf_Ids:$positions, UnitAttr:$delta,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$group_size,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$head_offset);
  let assemblyFormat = [{
    $value `,` $key `,` $query `decay` $decay `gain` $gain `at` $positions attr-dict `:`
    type($value) `,` type($key) `,` type($query) `,` type($decay) `,` type($gain) `,` type($positions)
  }];
  let extraClassDeclaration = Kerf_HeadAccessors<-2, "Value">.text # "SequenceState getState();";
  let example = [{%y = kerf.linear_attention %q, %k, %v decay %gates gain %gates at %positions {delta} : tensor<?x4x8xf32>, tensor<?x2x8xf32>, tensor<?x2x8xf32>, tensor<?x4xf32>, tensor<?x4xf32>, tensor<?xi32>}];
}

def Kerf_SelectiveScanOp : Kerf_RecurrentOp<"selective_scan", "input"> {
  let summary = "The scan of Mamba 1";
  let details = [{
    `input` and `step` are `[tokens, channels]`, `rates` is `[channels, size]`, and `key` and `query`
    are `[tokens, size]`. Mamba calls the last four Δ, A, B and C. Each channel has a state `s` of
    `size` numbers, and each token does this:

        s = exp(step * rates) * s + step * input * key
        result = dot(query, s)
  }];
  let arguments = (ins Kerf_Tensor:$input, Kerf_Tensor:$step, Kerf_StaticTensor:$rates,
                       Kerf_Tensor:$key, Kerf_Tensor:$query, Kerf_Ids:$positions);
  let assemblyFormat = [{
    $input `,` $step `,` $rates `,` $key `,` $query `at` $positions attr-dict `:` type($input) `,`
    type($step) `,` type($rates) `,` type($key) `,` type($query) `,` type($positions)
  }];
  let example = [{%rates = kerf.weight "rates" : tensor<8x4xf32>
    %y = kerf.selective_scan %x, %x, %rates, %gates, %gates at %positions : tensor<?x8xf32>, tensor<?x8xf32>, tensor<8x4xf32>, tensor<?x4xf32>, tensor<?x4xf32>, tensor<?xi32>}];
}
