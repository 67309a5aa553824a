// RUN: kerf-opt %s --kerf-raise | FileCheck %s

!q = tensor<?x6x?x4xf32>
!kv = tensor<?x2x?x4xf32>
!scores = tensor<?x6x?x?xf32>

// The mask stays an operand, and a finite fill keeps its value, times the later factor.
// CHECK-LABEL: @by_hand
// CHECK-NEXT: kerf.sdpa %arg0, %arg1, %arg2, %arg3 {masked_score = -2.500000e+01 : f32, scale = 2.500000e-01 : f32}
// CHECK-NEXT: return
func.func @by_hand(%q: !q, %k: !q, %v: !q, %keep: tensor<?x?xi1>) -> !q {
  %four = kerf.constant dense<4.0> : tensor<f32>
  %low = kerf.constant dense<-100.0> : tensor<f32>
  %t = kerf.transpose %k [0, 1, 3, 2] : !q -> tensor<?x6x4x?xf32>
  %0 = kerf.matmul %q, %t : (!q, tensor<?x6x4x?xf32>) -> !scores
  %1 = kerf.map select %keep, %0, %low : (tensor<?x?xi1>, !scores, tensor<f32>) -> !scores
  %2 = kerf.map div %1, %four : (!scores, tensor<f32>) -> !scores
  %3 = kerf.softmax %2 dim 3 : !scores
  %4 = kerf.matmul %3, %v : (!scores, !q) -> !q
  return %4 : !q
}

// Beside a bias, the first mask hides the product, and the second has the rest.
// CHECK-LABEL: @capped_and_biased
// CHECK: %[[TERM:.*]] = kerf.map select %arg3, %arg4
// CHECK: kerf.sdpa %arg0, %{{.*}}, %arg2, %arg3, %[[TERM]] {masked_score = 0.000000e+00 : f32, scale = 4.000000e+00 : f32, soft_cap = 4.000000e+00 : f32}
func.func @capped_and_biased(%q: !q, %t: tensor<?x6x4x?xf32>, %v: !q, %keep: tensor<?x?xi1>, %bias: !scores) -> !q {
  %four = kerf.constant dense<4.0> : tensor<f32>
  %low = kerf.constant dense<-1.0e30> : tensor<f32>
  %0 = kerf.matmul %q, %t : (!q, tensor<?x6x4x?xf32>) -> !scores
  %1 = kerf.activation tanh %0 : !scores
  %2 = kerf.map mul %1, %four : (!scores, tensor<f32>) -> !scores
  %3 = kerf.map add %2, %bias : (!scores, !scores) -> !scores
  %4 = kerf.map select %keep, %3, %low : (tensor<?x?xi1>, !scores, tensor<f32>) -> !scores
  %5 = kerf.softmax %4 dim 3 : !scores
  %6 = kerf.matmul %5, %v : (!scores, !q) -> !q
  return %6 : !q
}

// CHECK-LABEL: @softmax_over_queries
// CHECK-NOT: kerf.sdpa
func.func @softmax_over_queries(%q: !q, %t: tensor<?x6x4x?xf32>, %v: !q) -> !q {
  %0 = kerf.matmul %q, %t : (!q, tensor<?x6x4x?xf32>) -> !scores
  %1 = kerf.softmax %0 dim 2 : !scores
  %2 = kerf.matmul %1, %v : (!scores, !q) -> !q
  return %2 : !q
}

// Without a softmax, the two matmuls still read the heads in groups.
// CHECK-LABEL: @sigmoid
// CHECK: kerf.head_matmul {{.*}} : (tensor<?x6x5x4xf32>, tensor<?x2x4x5xf32>)
// CHECK-NEXT: kerf.activation sigmoid
// CHECK: kerf.head_matmul {{.*}} : (tensor<?x6x5x5xf32>, tensor<?x2x5x4xf32>)
func.func @sigmoid(%x: tensor<?x6x5x4xf32>, %y: tensor<?x2x1x5x4xf32>, %w: tensor<4x4xf32>) -> tensor<?x6x5x4xf32> {
  %q = kerf.linear %x, %w : (tensor<?x6x5x4xf32>, tensor<4x4xf32>) -> tensor<?x6x5x4xf32>
  %k = kerf.linear %y, %w : (tensor<?x2x1x5x4xf32>, tensor<4x4xf32>) -> tensor<?x2x1x5x4xf32>
  %0 = kerf.broadcast %k : (tensor<?x2x1x5x4xf32>) -> tensor<?x2x3x5x4xf32>
  %1 = kerf.reshape %0 : tensor<?x2x3x5x4xf32> -> tensor<?x6x5x4xf32>
  %2 = kerf.transpose %1 [0, 1, 3, 2] : tensor<?x6x5x4xf32> -> tensor<?x6x4x5xf32>
  %3 = kerf.matmul %q, %2 : (tensor<?x6x5x4xf32>, tensor<?x6x4x5xf32>) -> tensor<?x6x5x5xf32>
  %4 = kerf.activation sigmoid %3 : tensor<?x6x5x5xf32>
  %5 = kerf.matmul %4, %1 : (tensor<?x6x5x5xf32>, tensor<?x6x5x4xf32>) -> tensor<?x6x5x4xf32>
  return %5 : tensor<?x6x5x4xf32>
}

// Heads repeated as 0 0 0 1 1 1 are a grouping; as 0 1 0 1 0 1 they are not.
// CHECK-LABEL: @repeats
// CHECK-NEXT: kerf.sdpa %arg0, %arg1, %arg1
// CHECK: %[[TILED:.*]] = kerf.reshape {{.*}} -> tensor<?x6x?x4xf32>
// CHECK-NEXT: kerf.sdpa %arg0, %[[TILED]], %[[TILED]]
func.func @repeats(%q: !q, %k: !kv) -> (!q, !q) {
  %0 = kerf.reshape %k : !kv -> tensor<?x2x1x?x4xf32>
  %1 = kerf.broadcast %0 : (tensor<?x2x1x?x4xf32>) -> tensor<?x2x3x?x4xf32>
  %2 = kerf.reshape %1 : tensor<?x2x3x?x4xf32> -> !q
  %grouped = kerf.sdpa %q, %2, %2 {scale = 0.5 : f32} : (!q, !q, !q) -> !q
  %3 = kerf.reshape %k : !kv -> tensor<?x1x2x?x4xf32>
  %4 = kerf.broadcast %3 : (tensor<?x1x2x?x4xf32>) -> tensor<?x3x2x?x4xf32>
  %5 = kerf.reshape %4 : tensor<?x3x2x?x4xf32> -> !q
  %tiled = kerf.sdpa %q, %5, %5 {scale = 0.5 : f32} : (!q, !q, !q) -> !q
  return %grouped, %tiled : !q, !q
}

// CHECK-LABEL: @batch_times_heads
// CHECK-NEXT: kerf.sdpa %arg0, %arg0, %arg0
// CHECK-NEXT: return
func.func @batch_times_heads(%q: !q) -> !q {
  %flat = kerf.flatten %q dim 0 : (!q) -> tensor<?x?x4xf32>
  %t = kerf.transpose %flat [0, 2, 1] : tensor<?x?x4xf32> -> tensor<?x4x?xf32>
  %0 = kerf.matmul %flat, %t : (tensor<?x?x4xf32>, tensor<?x4x?xf32>) -> tensor<?x?x?xf32>
  %1 = kerf.softmax %0 dim 2 : tensor<?x?x?xf32>
  %2 = kerf.matmul %1, %flat : (tensor<?x?x?xf32>, tensor<?x?x4xf32>) -> tensor<?x?x4xf32>
  %3 = kerf.unflatten %2 dim 0 : (tensor<?x?x4xf32>) -> !q
  return %3 : !q
}

// A key's part that all heads share is repeated right before it joins the others.
// CHECK-LABEL: @shared_part(
// CHECK: %[[COPIES:.*]] = kerf.broadcast %{{.*}} : (tensor<7x1x4xf32>) -> tensor<7x6x4xf32>
// CHECK-NEXT: kerf.concat %arg0, %[[COPIES]]
func.func @shared_part(%own: tensor<7x6x8xf32>, %shared: tensor<7x4xf32>) -> tensor<7x6x12xf32> {
  %0 = kerf.broadcast %shared : (tensor<7x4xf32>) -> tensor<1x6x7x4xf32>
  %1 = kerf.reshape %0 : tensor<1x6x7x4xf32> -> tensor<6x7x4xf32>
  %2 = kerf.transpose %1 [1, 0, 2] : tensor<6x7x4xf32> -> tensor<7x6x4xf32>
  %3 = kerf.concat %own, %2 dim 2 : tensor<7x6x8xf32>, tensor<7x6x4xf32> -> tensor<7x6x12xf32>
  return %3 : tensor<7x6x12xf32>
}

// Flax can keep the softmax and the values in f32.
// CHECK-LABEL: @wider_values
// CHECK: kerf.sdpa {{.*}} : (tensor<2x5x4xf32>, tensor<2x5x4xf32>, tensor<2x5x4xf32>)
func.func @wider_values(%q: tensor<2x5x4xf16>, %k: tensor<2x4x5xf16>, %v: tensor<2x5x4xf32>) -> tensor<2x5x4xf32> {
  %0 = kerf.matmul %q, %k : (tensor<2x5x4xf16>, tensor<2x4x5xf16>) -> tensor<2x5x5xf16>
  %1 = kerf.map convert %0 : (tensor<2x5x5xf16>) -> tensor<2x5x5xf32>
  %2 = kerf.softmax %1 dim 2 : tensor<2x5x5xf32>
  %3 = kerf.matmul %2, %v : (tensor<2x5x5xf32>, tensor<2x5x4xf32>) -> tensor<2x5x4xf32>
  return %3 : tensor<2x5x4xf32>
}
