// RUN: kerf-opt %s --split-input-file --kerf-raise --verify-diagnostics | FileCheck %s

// torch-mlir lists each element. The heads only count up, so nothing is gathered along them.
// CHECK-LABEL: @by_elements(
// CHECK: kerf.gather {{.*}} : (tensor<3x2xf32>, tensor<5xi64>) -> tensor<3x5xf32>
// CHECK: kerf.map select
func.func @by_elements(%cache: tensor<3x5xf32>, %new: tensor<3x2xf32>, %at: tensor<2xi64>) -> tensor<3x5xf32> {
  %heads = arith.constant dense<[0, 1, 2]> : tensor<3xi64>
  %all = tensor.empty() : tensor<3x2xi64>
  %0 = linalg.broadcast ins(%heads : tensor<3xi64>) outs(%all : tensor<3x2xi64>) dimensions = [1]
  %1 = linalg.broadcast ins(%at : tensor<2xi64>) outs(%all : tensor<3x2xi64>) dimensions = [0]
  %2 = kerf.reshape %0 : tensor<3x2xi64> -> tensor<6x1xi64>
  %3 = kerf.reshape %1 : tensor<3x2xi64> -> tensor<6x1xi64>
  %4 = tensor.concat dim(1) %2, %3 : (tensor<6x1xi64>, tensor<6x1xi64>) -> tensor<6x2xi64>
  %5 = kerf.reshape %new : tensor<3x2xf32> -> tensor<6x1x1xf32>
  %6 = tm_tensor.scatter {dimension_map = array<i64: 0, 1>} unique_indices(true) ins(%5, %4 : tensor<6x1x1xf32>, tensor<6x2xi64>) outs(%cache : tensor<3x5xf32>) {
  ^bb0(%given: f32, %old: f32):
    tm_tensor.yield %given : f32
  } -> tensor<3x5xf32>
  return %6 : tensor<3x5xf32>
}

// -----

// CHECK-LABEL: @one_window(
// CHECK: kerf.concat {{.*}} dim 0 : tensor<2x4xf32>, tensor<1x4xf32>, tensor<2x4xf32>
func.func @one_window(%cache: tensor<5x4xf32>, %new: tensor<1x1x4xf32>) -> tensor<5x4xf32> {
  %at = arith.constant dense<2> : tensor<1x1xi32>
  %0 = iree_linalg_ext.scatter dimension_map = [0] unique_indices(true) ins(%new, %at : tensor<1x1x4xf32>, tensor<1x1xi32>) outs(%cache : tensor<5x4xf32>) {
  ^bb0(%given: f32, %old: f32):
    iree_linalg_ext.yield %given : f32
  } -> tensor<5x4xf32>
  return %0 : tensor<5x4xf32>
}

// -----

// CHECK-LABEL: @rows(
// CHECK: kerf.require {{.*}} "a scatter's index is negative, or past the end"
// CHECK: kerf.map select
func.func @rows(%x: tensor<2x5x4xf32>, %at: tensor<2x3xi32>, %new: tensor<2x3x4xf32>) -> tensor<2x5x4xf32> {
  %0 = tosa.scatter %x, %at, %new : (tensor<2x5x4xf32>, tensor<2x3xi32>, tensor<2x3x4xf32>) -> tensor<2x5x4xf32>
  return %0 : tensor<2x5x4xf32>
}

// -----

// torch-mlir's TOSA writes into the flat tensor.
// CHECK-LABEL: @flattened(
// CHECK: kerf.map select {{.*}}, %arg0 : {{.*}} -> tensor<3x5xf32>
func.func @flattened(%cache: tensor<3x5xf32>, %new: tensor<1x3x1xf32>, %vectors: tensor<3x2xi32>) -> tensor<1x15x1xf32> {
  %flat = kerf.reshape %cache : tensor<3x5xf32> -> tensor<1x15x1xf32>
  %strides = "tosa.const"() <{values = dense<[[5, 1]]> : tensor<1x2xi32>}> : () -> tensor<1x2xi32>
  %shift = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
  %0 = tosa.mul %vectors, %strides, %shift : (tensor<3x2xi32>, tensor<1x2xi32>, tensor<1xi8>) -> tensor<3x2xi32>
  %1 = tosa.reduce_sum %0 {axis = 1 : i32} : (tensor<3x2xi32>) -> tensor<3x1xi32>
  %2 = kerf.reshape %1 : tensor<3x1xi32> -> tensor<1x3xi32>
  %3 = tosa.scatter %flat, %2, %new : (tensor<1x15x1xf32>, tensor<1x3xi32>, tensor<1x3x1xf32>) -> tensor<1x15x1xf32>
  return %3 : tensor<1x15x1xf32>
}

// -----

// CHECK-LABEL: @adds(
// CHECK: %[[SUMS:.*]] = kerf.scatter {{.*}} -> tensor<1x5xf32>
// CHECK: kerf.add
func.func @adds(%x: tensor<5xf32>, %at: tensor<3x1xi32>, %new: tensor<3xf32>) -> tensor<5xf32> {
  %0 = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false) ins(%new, %at : tensor<3xf32>, tensor<3x1xi32>) outs(%x : tensor<5xf32>) {
  ^bb0(%given: f32, %old: f32):
    %1 = arith.addf %given, %old : f32
    tm_tensor.yield %1 : f32
  } -> tensor<5xf32>
  return %0 : tensor<5xf32>
}

// -----

func.func @doubles(%x: tensor<5xf32>, %at: tensor<3x1xi32>, %new: tensor<3xf32>) -> tensor<5xf32> {
  // expected-warning @below {{it does more than replace elements or add to them}}
  %0 = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false) ins(%new, %at : tensor<3xf32>, tensor<3x1xi32>) outs(%x : tensor<5xf32>) {
  ^bb0(%given: f32, %old: f32):
    %1 = arith.addf %given, %given : f32
    tm_tensor.yield %1 : f32
  } -> tensor<5xf32>
  return %0 : tensor<5xf32>
}

// -----

func.func @overlaps(%x: tensor<5xf32>, %at: tensor<3x1xi32>, %new: tensor<3x2xf32>) -> tensor<5xf32> {
  // expected-warning @below {{must have one index or all of a static dimension}}
  %0 = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false) ins(%new, %at : tensor<3x2xf32>, tensor<3x1xi32>) outs(%x : tensor<5xf32>) {
  ^bb0(%given: f32, %old: f32):
    %1 = arith.addf %given, %old : f32
    tm_tensor.yield %1 : f32
  } -> tensor<5xf32>
  return %0 : tensor<5xf32>
}

// -----

func.func @flat(%x: tensor<1x1048576x1xf32>, %at: tensor<1x512xi32>, %new: tensor<1x512x1xf32>) -> tensor<1x1048576x1xf32> {
  // expected-warning @below {{more than 2^26}}
  %0 = tosa.scatter %x, %at, %new : (tensor<1x1048576x1xf32>, tensor<1x512xi32>, tensor<1x512x1xf32>) -> tensor<1x1048576x1xf32>
  return %0 : tensor<1x1048576x1xf32>
}

// -----

// An assignment to a slice, as a list of its elements.
// CHECK-LABEL: @slice(
// CHECK: %[[KEPT:.*]] = kerf.slice %arg0 dim 1 [0:3]
// CHECK: kerf.concat %[[KEPT]], %arg1 dim 1
func.func @slice(%x: tensor<2x5xf32>, %new: tensor<2x2xf32>) -> tensor<1x10x1xf32> {
  %flat = kerf.reshape %x : tensor<2x5xf32> -> tensor<1x10x1xf32>
  %list = kerf.reshape %new : tensor<2x2xf32> -> tensor<1x4x1xf32>
  %rows = arith.constant dense<[[[0], [0]], [[1], [1]]]> : tensor<2x2x1xi32>
  %columns = arith.constant dense<[[[3], [4]], [[3], [4]]]> : tensor<2x2x1xi32>
  %strides = arith.constant dense<[5, 1]> : tensor<2xi32>
  %0 = kerf.concat %rows, %columns dim 2 : tensor<2x2x1xi32>, tensor<2x2x1xi32> -> tensor<2x2x2xi32>
  %1 = kerf.map mul %0, %strides : (tensor<2x2x2xi32>, tensor<2xi32>) -> tensor<2x2x2xi32>
  %2 = kerf.reduce sum %1 dim 2 : tensor<2x2x2xi32> -> tensor<2x2x1xi32>
  %3 = kerf.reshape %2 : tensor<2x2x1xi32> -> tensor<1x4xi32>
  %4 = tosa.scatter %flat, %3, %list : (tensor<1x10x1xf32>, tensor<1x4xi32>, tensor<1x4x1xf32>) -> tensor<1x10x1xf32>
  return %4 : tensor<1x10x1xf32>
}
