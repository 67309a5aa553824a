// RUN: kerf-opt %s -canonicalize -split-input-file | FileCheck %s

!t = tensor<?x8xf32>
// CHECK-LABEL: @nothing_changes
// CHECK-NEXT: return %arg0
func.func @nothing_changes(%x: !t) -> !t {
  %0 = kerf.reshape %x : !t -> tensor<?x2x4xf32>
  %1 = kerf.flatten %0 dim 0 : (tensor<?x2x4xf32>) -> tensor<?x4xf32>
  %2 = kerf.unflatten %1 dim 0 : (tensor<?x4xf32>) -> tensor<?x2x4xf32>
  %3 = kerf.reshape %2 : tensor<?x2x4xf32> -> !t
  %4 = kerf.transpose %3 [1, 0] : !t -> tensor<8x?xf32>
  %5 = kerf.transpose %4 [1, 0] : tensor<8x?xf32> -> !t
  %6 = kerf.slice %5 dim 1 [0:8] : !t -> !t
  %7 = kerf.split %6 dim 1 : !t -> !t
  %8 = kerf.concat %7 dim 1 : !t -> !t
  %9 = kerf.scale %8 by 1.0 : !t
  %10 = kerf.map convert %9 : (!t) -> !t
  %11 = kerf.broadcast %10 : (!t) -> !t
  return %11 : !t
}

// CHECK-LABEL: @equal_types_are_not_enough
// CHECK-NEXT: kerf.transpose
// CHECK-NEXT: kerf.map neg
// CHECK-NEXT: kerf.scale
func.func @equal_types_are_not_enough(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = kerf.transpose %x [1, 0] : tensor<8x8xf32> -> tensor<8x8xf32>
  %1 = kerf.map neg %0 : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %2 = kerf.scale %1 by 2.0 : tensor<8x8xf32>
  return %2 : tensor<8x8xf32>
}

// CHECK-LABEL: @weights
// CHECK-NEXT: %[[W:.*]] = kerf.weight "w" slice [0:8][2:6] of [8, 6]
// CHECK-NEXT: kerf.linear %arg0, %[[W]] transposed {kerf.pin = "rows"}
func.func @weights(%x: !t) -> tensor<?x4xf32> {
  %w = kerf.weight "w" : tensor<8x6xf32>
  %0:2 = kerf.split %w dim 1 : tensor<8x6xf32> -> tensor<8x2xf32>, tensor<8x4xf32>
  %1 = kerf.transpose %0#1 [1, 0] : tensor<8x4xf32> -> tensor<4x8xf32>
  %2 = kerf.linear %x, %1 {kerf.pin = "rows"} : (!t, tensor<4x8xf32>) -> tensor<?x4xf32>
  return %2 : tensor<?x4xf32>
}

// -----

// The verifier pairs the ops of a rank with those of the original, so neither changes.
// CHECK-COUNT-2: kerf.scale
func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = kerf.scale %x by 1.0 : tensor<8xf32>
  return %0 : tensor<8xf32>
}
func.func @f_rank0(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {kerf.mesh = {tp = 1}, kerf.original = @f, kerf.rank = 0} {
  %0 = kerf.scale %x by 1.0 : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// A module's ops may read each other in a circle.
// CHECK: kerf.require
%0 = kerf.reshape %1 : tensor<1xi1> -> tensor<i1>
%1 = kerf.reshape %0 : tensor<i1> -> tensor<1xi1>
kerf.require %0, "m" : tensor<i1>
