// Candidates that share a linear or a weight.
// RUN: kerf-opt %s --kerf-auto-shard='tp=2' --verify-diagnostics | FileCheck %s

// Of a chain's two pairs, the one around the wider value moves less.
// CHECK-LABEL: @chain_rank1
// CHECK: "a" slice [4:8][0:4]
// CHECK: kerf.all_gather {{.*}} -> tensor<?x8xf32>
// CHECK: "b" slice [16:32][0:8]
// CHECK: "c" slice [0:4][16:32]
// CHECK-NEXT: kerf.linear
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return
func.func @chain(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %a = kerf.weight "a" : tensor<8x4xf32>
  // expected-remark @below {{reach an op that a better pattern splits another way, 'kerf.linear'}}
  %0 = kerf.linear %x, %a : (tensor<?x4xf32>, tensor<8x4xf32>) -> tensor<?x8xf32>
  %b = kerf.weight "b" : tensor<32x8xf32>
  // expected-note @below {{the op in the way}}
  %1 = kerf.linear %0, %b : (tensor<?x8xf32>, tensor<32x8xf32>) -> tensor<?x32xf32>
  %c = kerf.weight "c" : tensor<4x32xf32>
  %2 = kerf.linear %1, %c : (tensor<?x32xf32>, tensor<4x32xf32>) -> tensor<?x4xf32>
  return %2 : tensor<?x4xf32>
}

// Each use of a square weight gets its own slice: rows, then columns.
// CHECK-LABEL: @square_rank1
// CHECK-DAG: %[[ROWS:.*]] = kerf.weight "w" slice [4:8][0:8]
// CHECK-DAG: %[[COLUMNS:.*]] = kerf.weight "w" slice [0:8][4:8]
// CHECK: %[[H:.*]] = kerf.linear %arg0, %[[ROWS]]
// CHECK-NEXT: kerf.linear %[[H]], %[[COLUMNS]]
// CHECK-NEXT: kerf.all_reduce
!x = tensor<?x8xf32>
!w = tensor<8x8xf32>
func.func @square(%x: !x) -> !x {
  %w = kerf.weight "w" : !w
  %0 = kerf.linear %x, %w : (!x, !w) -> !x
  %1 = kerf.linear %0, %w : (!x, !w) -> !x
  return %1 : !x
}

// With no norm, the residual stream is a candidate too, and loses to the blocks on it.
// CHECK-LABEL: @residual_rank0
// CHECK-COUNT-2: kerf.all_reduce {{.*}} : tensor<?x8xf32>
// CHECK-NOT: kerf.all_reduce
// CHECK: kerf.all_gather
!h = tensor<?x32xf32>
func.func @residual(%x: !x, %up: tensor<32x8xf32>, %down: tensor<8x32xf32>, %head: !w) -> !x {
  %0 = kerf.linear %x, %up : (!x, tensor<32x8xf32>) -> !h
  %1 = kerf.linear %0, %down : (!h, tensor<8x32xf32>) -> !x
  %2 = kerf.add %x, %1 : !x
  %3 = kerf.linear %2, %up : (!x, tensor<32x8xf32>) -> !h
  %4 = kerf.linear %3, %down : (!h, tensor<8x32xf32>) -> !x
  %5 = kerf.add %2, %4 : !x
  // expected-remark @below {{leave the function}}
  %6 = kerf.linear %5, %head : (!x, !w) -> !x
  // expected-note @below {{the op in the way}}
  return %6 : !x
}
