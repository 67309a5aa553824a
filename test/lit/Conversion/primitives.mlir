// RUN: kerf-opt %s --split-input-file --kerf-auto-shard=tp=1 --kerf-lower | FileCheck %s

// A chain of elementwise ops is one kernel, and what depends only on weights gives a tensor, at load.
// CHECK-LABEL: @main_rank0
// CHECK: %[[LOADED:.*]] = kerf_rt.formula {{.*}} -> tensor<8xf32>
// CHECK: kerf_rt.embed
// CHECK-NOT: kerf_rt.{{formula|elementwise}}
// CHECK: kerf_rt.along mean
// CHECK-NOT: kerf_rt.{{formula|elementwise}}
// CHECK: kerf_rt.formula {{.*}}%[[LOADED]]
// CHECK-NOT: kerf_rt.{{formula|elementwise}}
// CHECK: return
!x = tensor<?x8xf32>
func.func @main(%ids: tensor<?xi32>) -> !x {
  %table = kerf.weight "table" : tensor<8x8xf32>
  %log = kerf.weight "log" : tensor<8xf32>
  %gain = kerf.map exp %log : (tensor<8xf32>) -> tensor<8xf32>
  %x = kerf.embedding %table[%ids] : (tensor<8x8xf32>, tensor<?xi32>) -> !x
  %mean = kerf.reduce mean %x dim 1 : !x -> tensor<?x1xf32>
  %0 = kerf.map sub %x, %mean : (!x, tensor<?x1xf32>) -> !x
  %1 = kerf.activation tanh %0 : !x
  %2 = kerf.map mul %1, %gain : (!x, tensor<8xf32>) -> !x
  return %2 : !x
}

// -----

// Gates from any router leave room for only the chosen experts.
// CHECK-LABEL: @main_rank0
// CHECK: kerf_rt.along top_k
// CHECK: kerf_rt.along scatter
// CHECK: kerf_rt.experts {{.*}}slots = 2 {{.*}} -> !kerf_rt.buffer<6 x f32
!x = tensor<?x8xf32>
!best = tensor<?x2xi64>
!stack = tensor<8x3x8xf32>
func.func @main(%ids: tensor<?xi32>) -> !x {
  %table = kerf.weight "table" : tensor<8x8xf32>
  %up = kerf.weight "up" : !stack
  %down = kerf.weight "down" : !stack
  %x = kerf.embedding %table[%ids] : (tensor<8x8xf32>, tensor<?xi32>) -> !x
  %best = kerf.top_k %x : !x -> !best
  %scores = kerf.take_along %x at %best dim 1 : (!x, !best) -> tensor<?x2xf32>
  %gates = kerf.scatter %scores at %best : (tensor<?x2xf32>, !best) -> !x
  %0 = kerf.dispatch %x, %up by %gates : (!x, !stack, !x) -> tensor<?x8x3xf32>
  %1 = kerf.combine %0, %down by %gates transposed : (tensor<?x8x3xf32>, !stack, !x) -> !x
  return %1 : !x
}
