// RUN: kerf-opt %s --kerf-print-rules --verify-diagnostics

!heads = tensor<?x4x8xf32>
func.func @rules(%x: tensor<?x32xf32>, %w: tensor<48x32xf32>, %t: tensor<32x48xf32>, %b: tensor<48xf32>,
                 %g: tensor<32xf32>, %ids: tensor<?xi32>, %q: !heads, %k: tensor<?x2x8xf32>, %m: tensor<6x4xf32>) {
  // expected-remark @below {{(a b), param(c b), param(c) -> (a c) where a=? b=32:sum c=48}}
  %0 = kerf.linear %x, %w, %b : (tensor<?x32xf32>, tensor<48x32xf32>, tensor<48xf32>) -> tensor<?x48xf32>
  // expected-remark @below {{(a b), param(b c) -> (a c)}}
  %1 = kerf.linear %x, %t transposed : (tensor<?x32xf32>, tensor<32x48xf32>) -> tensor<?x48xf32>
  // expected-remark @below {{param(b c), (a) -> (a c) where a=? b=48:sum c=32}}
  %2 = kerf.embedding %w[%ids] : (tensor<48x32xf32>, tensor<?xi32>) -> tensor<?x32xf32>
  // expected-remark @below {{(a b), param(b) -> (a b) where a=? b=32:pooled}}
  %3 = kerf.rms_norm %x, %g epsilon 0.5 : tensor<?x32xf32>, tensor<32xf32>
  // expected-remark @below {{(a b c) -> (a b c) where a=? b=4 c=8:whole}}
  %4 = kerf.layer_norm %q epsilon 0.5 : !heads
  // expected-remark @below {{(a b c), (a) -> (a b c) where a=? b=4 c=8:whole}}
  %5 = kerf.rotary %q at %ids frequencies [1.0] : !heads, tensor<?xi32>
  // expected-remark @below {{(a b d), (a c d), (a c d), (a) -> (a b d) where a=?:whole b=4 c=2 d=8:whole, heads b read c}}
  %6 = kerf.attention %q, %k, %k causal %ids : !heads, tensor<?x2x8xf32>, tensor<?xi32>
  // expected-remark @below {{(a b), (a b) -> (a b) where a=? b=32, additive}}
  %7 = kerf.add %x, %x : tensor<?x32xf32>
  // expected-remark @below {{(a b), (b) -> (a b) where a=? b=32}}
  %8 = kerf.mul %x, %g : tensor<?x32xf32>, tensor<32xf32>
  // expected-remark @below {{(a b) -> (a b)}}
  %9 = kerf.activation gelu %x : tensor<?x32xf32>
  // expected-remark @below {{(a b) -> (a b)}}
  %10 = kerf.scale %x by 2.0 : tensor<?x32xf32>
  // expected-remark @below {{(a b*c) -> (a b c) where a=? b=4 c=8}}
  %11 = kerf.reshape %x : tensor<?x32xf32> -> !heads
  // expected-remark @below {{(a b*c) -> (a b c) where a=? b=1 c=32}}
  %12 = kerf.reshape %x : tensor<?x32xf32> -> tensor<?x1x32xf32>
  // expected-remark @below {{(a*b e) -> (a*c d) where a=2 b=3:whole c=2:whole d=6:whole e=4:whole}}
  %13 = kerf.reshape %m : tensor<6x4xf32> -> tensor<4x6xf32>
  // expected-remark @below {{(a b+c) -> (a b), (a c) where a=? b=24 c=8}}
  %14:2 = kerf.split %x dim 1 : tensor<?x32xf32> -> tensor<?x24xf32>, tensor<?x8xf32>
  // expected-remark @below {{(a b c), (a d c) -> (a b+d c) where a=? b=4 c=8 d=2}}
  %15 = kerf.concat %q, %k dim 1 : !heads, tensor<?x2x8xf32> -> tensor<?x6x8xf32>
  return
}

func.func @experts(%x: tensor<?x4xf32>, %logits: tensor<?x5xf32>, %up: tensor<5x6x4xf32>, %down: tensor<5x4x6xf32>) {
  // expected-remark @below {{(a b) -> (a b) where a=? b=5:whole, chooses}}
  %0 = kerf.route %logits top 2 : tensor<?x5xf32>
  // expected-remark @below {{(a b), param(d c b), gate(a d) -> (a d c) where a=? b=4:sum c=6 d=5, experts d}}
  %1 = kerf.dispatch %x, %up by %0 : (tensor<?x4xf32>, tensor<5x6x4xf32>, tensor<?x5xf32>) -> tensor<?x5x6xf32>
  // expected-remark @below {{(a d b), param(d c b), gate(a d) -> (a c) where a=? b=6:sum c=4 d=5:sum, experts d}}
  %2 = kerf.combine %1, %down by %0 : (tensor<?x5x6xf32>, tensor<5x4x6xf32>, tensor<?x5xf32>) -> tensor<?x4xf32>
  return
}

func.func @masked(%keeps: tensor<4xi1>, %x: tensor<3x4xf32>) {
  %zero = kerf.constant dense<0.0> : tensor<f32>
  // expected-remark @below {{(b), (), (a b) -> (a b) where a=3 b=4, masks operand 2}}
  %0 = kerf.map select %keeps, %zero, %x : (tensor<4xi1>, tensor<f32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  return
}
