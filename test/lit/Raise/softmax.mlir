// RUN: kerf-opt %s --kerf-raise | FileCheck %s

!x = tensor<3x5xf32>
!row = tensor<3x1xf32>
!mask = tensor<3x5xi1>

// CHECK-LABEL: @masked_powers
// CHECK: %[[MASKED:.*]] = kerf.map select %arg1, %arg0,
// CHECK-NEXT: kerf.softmax %[[MASKED]] dim 1
func.func @masked_powers(%x: !x, %keep: !mask) -> !x {
  %zero = kerf.constant dense<0.0> : tensor<f32>
  %0 = kerf.map exp %x : (!x) -> !x
  %1 = kerf.map select %keep, %0, %zero : (!mask, !x, tensor<f32>) -> !x
  %2 = kerf.reduce sum %1 dim 1 : !x -> !row
  %3 = kerf.map div %1, %2 : (!x, !row) -> !x
  return %3 : !x
}

// Only the sum is masked, so the results need not add up to 1.
// CHECK-LABEL: @masked_sum
// CHECK-NOT: kerf.softmax
func.func @masked_sum(%x: !x, %keep: !mask) -> !x {
  %zero = kerf.constant dense<0.0> : tensor<f32>
  %0 = kerf.map exp %x : (!x) -> !x
  %1 = kerf.map select %keep, %0, %zero : (!mask, !x, tensor<f32>) -> !x
  %2 = kerf.reduce sum %1 dim 1 : !x -> !row
  %3 = kerf.map div %0, %2 : (!x, !row) -> !x
  return %3 : !x
}

// The second adds another shift than it took.
// CHECK-LABEL: @logarithms
// CHECK: %[[SOFTMAX:.*]] = kerf.softmax %arg0 dim 1
// CHECK-NOT: kerf.softmax
// CHECK: return %[[SOFTMAX]],
func.func @logarithms(%x: !x, %shift: !row, %other: !row) -> (!x, !x) {
  %0 = kerf.map sub %x, %shift : (!x, !row) -> !x
  %1 = kerf.map exp %0 : (!x) -> !x
  %2 = kerf.reduce sum %1 dim 1 : !x -> !row
  %log = kerf.map log %2 : (!row) -> !row
  %3 = kerf.map add %log, %shift : (!row, !row) -> !row
  %4 = kerf.map sub %x, %3 : (!x, !row) -> !x
  %5 = kerf.map exp %4 : (!x) -> !x
  %6 = kerf.map add %log, %other : (!row, !row) -> !row
  %7 = kerf.map sub %x, %6 : (!x, !row) -> !x
  %8 = kerf.map exp %7 : (!x) -> !x
  return %5, %8 : !x, !x
}

// CHECK-LABEL: @divided_last
// CHECK-NEXT: %[[WEIGHTS:.*]] = kerf.softmax %arg0 dim 1
// CHECK-NEXT: kerf.linear %[[WEIGHTS]], %arg1
// CHECK-NEXT: return
func.func @divided_last(%x: !x, %values: tensor<5x4xf32>) -> tensor<3x4xf32> {
  %0 = kerf.map exp %x : (!x) -> !x
  %1 = kerf.reduce sum %0 dim 1 : !x -> !row
  %2 = kerf.matmul %0, %values : (!x, tensor<5x4xf32>) -> tensor<3x4xf32>
  %3 = kerf.map div %2, %1 : (tensor<3x4xf32>, !row) -> tensor<3x4xf32>
  return %3 : tensor<3x4xf32>
}

// Weights that are zeroed by another mask than the scores had are no attention.
// CHECK-LABEL: @zeroed_again
// CHECK-COUNT-1: kerf.sdpa %arg0, %{{.*}}, %arg2, %arg3
// CHECK-NOT: kerf.sdpa
!q = tensor<2x3x4xf32>
!v = tensor<2x5x4xf32>
!s = tensor<2x3x5xf32>
func.func @zeroed_again(%q: !q, %k: tensor<2x4x5xf32>, %v: !v, %keep: !mask, %other: !mask, %r: !q) -> (!q, !q) {
  %zero = kerf.constant dense<0.0> : tensor<f32>
  %never = kerf.constant dense<0xFF800000> : tensor<f32>
  %0 = kerf.matmul %q, %k : (!q, tensor<2x4x5xf32>) -> !s
  %1 = kerf.map select %keep, %0, %never : (!mask, !s, tensor<f32>) -> !s
  %2 = kerf.softmax %1 dim 2 : !s
  %3 = kerf.map select %keep, %2, %zero : (!mask, !s, tensor<f32>) -> !s
  %4 = kerf.matmul %3, %v : (!s, !v) -> !q
  %5 = kerf.matmul %r, %k : (!q, tensor<2x4x5xf32>) -> !s
  %6 = kerf.map select %keep, %5, %never : (!mask, !s, tensor<f32>) -> !s
  %7 = kerf.softmax %6 dim 2 : !s
  %8 = kerf.map select %other, %7, %zero : (!mask, !s, tensor<f32>) -> !s
  %9 = kerf.matmul %8, %v : (!s, !v) -> !q
  return %4, %9 : !q, !q
}
