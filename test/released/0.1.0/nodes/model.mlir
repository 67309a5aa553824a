// A graph with every kind of node that a bundle of Kerf 0.1.0 can have.
!x = tensor<?x12xf32>
!q = tensor<?x3x4xf32>
!k = tensor<?x1x4xf32>
!t = tensor<3x?x4xf32>
!e = tensor<?x3x8xf32>
func.func @main(%ids: tensor<?xi64> {kerf.name = "ids"}) -> (!x, tensor<?x2xf32>, tensor<?x6xf32>) {
  %n = kerf.dim %ids dim 0 : tensor<?xi64> -> tensor<i64>
  %zero = kerf.constant dense<0> : tensor<i64>
  %some = kerf.map lt %zero, %n : (tensor<i64>, tensor<i64>) -> tensor<i1>
  kerf.require %some, "there are no ids" : tensor<i1>
  %at = kerf.iota %n : (tensor<i64>) -> tensor<?xi64>
  %table = kerf.weight "table" : tensor<23x12xf32>
  %0 = kerf.embedding %table[%ids] : (tensor<23x12xf32>, tensor<?xi64>) -> !x
  %gain = kerf.weight "gain" : tensor<12xf32>
  %1 = kerf.layer_norm %0, %gain epsilon 1.0e-5 : !x, tensor<12xf32>
  %wq = kerf.weight "q" : tensor<12x12xf32>
  %wkv = kerf.weight "kv" : tensor<12x8xf32>
  %bias = kerf.weight "bias" : tensor<12xf32>
  %q0 = kerf.linear %1, %wq, %bias : (!x, tensor<12x12xf32>, tensor<12xf32>) -> !x
  %q1 = kerf.rms_norm %q0, %gain epsilon 1.0e-5 {plus_one} : !x, tensor<12xf32>
  %kv = kerf.linear %1, %wkv transposed : (!x, tensor<12x8xf32>) -> tensor<?x8xf32>
  %k0, %v0 = kerf.split %kv dim 1 : tensor<?x8xf32> -> tensor<?x4xf32>, tensor<?x4xf32>
  %q2 = kerf.reshape %q1 : !x -> !q
  %k = kerf.reshape %k0 : tensor<?x4xf32> -> !k
  %v = kerf.reshape %v0 : tensor<?x4xf32> -> !k
  %q = kerf.rotary %q2 at %at frequencies [1.0, 0.1] : !q, tensor<?xi64>
  %a0 = kerf.attention %q, %k, %v causal %at {window = 3} : !q, !k, tensor<?xi64>
  %a1 = kerf.attention %a0, %k, %v causal %at {soft_cap = 2.0 : f32} : !q, !k, tensor<?xi64>
  %angles = kerf.weight "angles" : tensor<4xf32>
  %a2 = kerf.rotate %a1, %angles, %angles : !q, tensor<4xf32>, tensor<4xf32>
  %t = kerf.transpose %a2 [1, 0, 2] : !q -> !t
  %s = kerf.sdpa %t, %t, %t {causal, scale = 0.5 : f32} : (!t, !t, !t) -> !t
  %a3 = kerf.transpose %s [1, 0, 2] : !t -> !q
  %a = kerf.reshape %a3 : !q -> !x
  %wo = kerf.weight "o" : tensor<12x3x4xf32>
  %flat = kerf.reshape %wo : tensor<12x3x4xf32> -> tensor<12x12xf32>
  %2 = kerf.linear %a, %flat : (!x, tensor<12x12xf32>) -> !x
  %3 = kerf.add %2, %0 : !x
  %router = kerf.weight "router" : tensor<3x12xf32>
  %up = kerf.weight "up" : tensor<3x8x12xf32>
  %down = kerf.weight "down" : tensor<3x12x8xf32>
  %scores = kerf.linear %3, %router : (!x, tensor<3x12xf32>) -> tensor<?x3xf32>
  %gates = kerf.route %scores top 2 {normalize} : tensor<?x3xf32>
  %e0 = kerf.dispatch %3, %up by %gates : (!x, tensor<3x8x12xf32>, tensor<?x3xf32>) -> !e
  %e1 = kerf.activation silu %e0 : !e
  %4 = kerf.combine %e1, %down by %gates : (!e, tensor<3x12x8xf32>, tensor<?x3xf32>) -> !x
  %5 = kerf.scale %4 by 0.5 : !x
  %order = kerf.weight "order" : tensor<2xi64>
  %6 = kerf.gather %5, %order dim 1 : (!x, tensor<2xi64>) -> tensor<?x2xf32>
  %7 = kerf.cumsum %6 dim 0 : tensor<?x2xf32>
  %8 = kerf.softmax %7 dim 1 : tensor<?x2xf32>
  %9 = kerf.flatten %5 dim 0 : (!x) -> tensor<?xf32>
  %10 = kerf.unflatten %9 dim 0 : (tensor<?xf32>) -> tensor<?x6xf32>
  %11 = kerf.reduce max %10 dim 0 : tensor<?x6xf32> -> tensor<1x6xf32>
  %12 = kerf.broadcast %11, %n : (tensor<1x6xf32>, tensor<i64>) -> tensor<?x6xf32>
  %13 = kerf.concat %10, %12 dim 0 : tensor<?x6xf32>, tensor<?x6xf32> -> tensor<?x6xf32>
  %corner = kerf.weight "corner" : tensor<6x6xf32>
  %14 = kerf.matmul %13, %corner : (tensor<?x6xf32>, tensor<6x6xf32>) -> tensor<?x6xf32>
  return %5, %8, %14 : !x, tensor<?x2xf32>, tensor<?x6xf32>
}
