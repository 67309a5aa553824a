// A remark stands once for all layers.
// RUN: kerf-compile %s --mesh tp=2 2>&1 | FileCheck %s

// CHECK: layers.0.q_proj: this linear fits no column/row pattern
// CHECK-NOT: q_proj: this linear
// CHECK: the same holds 1 more time(s), in other layers
func.func @main(%x: tensor<4x8xf32>, %w: tensor<8x8xf32>) -> tensor<4x8xf32> {
  %0 = kerf.linear %x, %w : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32> loc("layers.0.q_proj")
  %1 = kerf.softmax %0 dim 1 : tensor<4x8xf32>
  %2 = kerf.linear %1, %w : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32> loc("layers.1.q_proj")
  %3 = kerf.softmax %2 dim 1 : tensor<4x8xf32>
  return %3 : tensor<4x8xf32>
}
