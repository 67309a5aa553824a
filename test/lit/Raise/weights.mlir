// RUN: kerf-opt %s --kerf-raise | FileCheck %s

!x = tensor<?x8xf32>
!w = tensor<4x8xf32>
!y = tensor<?x4xf32>

// CHECK-LABEL: @joined
// CHECK: %[[GATE:.*]] = kerf.weight "gate"
// CHECK: %[[UP:.*]] = kerf.weight "up"
// CHECK-DAG: %[[A:.*]] = kerf.linear %arg0, %[[GATE]]
// CHECK-DAG: %[[B:.*]] = kerf.linear %arg0, %[[UP]]
// CHECK-NEXT: return %[[A]], %[[B]]
func.func @joined(%x: !x) -> (!y, !y) {
  %gate = kerf.weight "gate" : !w
  %up = kerf.weight "up" : !w
  %both = kerf.concat %gate, %up dim 0 : !w, !w -> tensor<8x8xf32>
  %0 = kerf.linear %x, %both : (!x, tensor<8x8xf32>) -> !x
  %1:2 = kerf.split %0 dim 1 : !x -> !y, !y
  return %1#0, %1#1 : !y, !y
}

// CHECK-LABEL: @flipped_experts
// CHECK-NOT: kerf.transpose
// CHECK: kerf.dispatch {{.*}} transposed
func.func @flipped_experts(%x: !x, %gates: !y) -> tensor<?x4x3xf32> {
  %w = kerf.weight "w" : tensor<4x8x3xf32>
  %flipped = kerf.transpose %w [0, 2, 1] : tensor<4x8x3xf32> -> tensor<4x3x8xf32>
  %0 = kerf.dispatch %x, %flipped by %gates : (!x, tensor<4x3x8xf32>, !y) -> tensor<?x4x3xf32>
  return %0 : tensor<?x4x3xf32>
}
