// RUN: kerf-opt %s --kerf-raise | FileCheck %s
// RUN: kerf-compile %s --mesh tp=2 -o %t

// CHECK-LABEL: @main(
// CHECK-NEXT: %[[N:.*]] = kerf.rms_norm %arg0 epsilon 2.5
// CHECK-NEXT: %[[L:.*]] = kerf.linear %[[N]], %arg1 :
// CHECK-NEXT: %[[S:.*]] = kerf.softmax %[[L]] dim 2
// CHECK-NEXT: return %[[S]]
!x = tensor<1x5x4xf32>
!y = tensor<1x5x6xf32>
!s = tensor<1x5x1xf32>
!one = tensor<1x1x1xf32>
func.func @main(%x: !x, %w: tensor<6x4xf32>) -> !y {
  %shift = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %quarter = "tosa.const"() <{values = dense<0.25> : !one}> : () -> !one
  %shape = tosa.const_shape {values = dense<[1, 4, 6]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %0 = tosa.mul %x, %x, %shift : (!x, !x, tensor<1xi8>) -> !x
  %1 = tosa.reduce_sum %0 {axis = 2 : i32} : (!x) -> !s
  %2 = tosa.mul %1, %quarter, %shift : (!s, !one, tensor<1xi8>) -> !s
  %3 = tosa.add %2, %quarter : (!s, !one) -> !s
  %4 = tosa.rsqrt %3 : (!s) -> !s
  %5 = tosa.mul %x, %4, %shift : (!x, !s, tensor<1xi8>) -> !x
  %6 = tosa.transpose %w {perms = array<i32: 1, 0>} : (tensor<6x4xf32>) -> tensor<4x6xf32>
  %7 = tosa.reshape %6, %shape : (tensor<4x6xf32>, !tosa.shape<3>) -> tensor<1x4x6xf32>
  %8 = tosa.matmul %5, %7, %zero, %zero : (!x, tensor<1x4x6xf32>, tensor<1xf32>, tensor<1xf32>) -> !y
  %9 = tosa.reduce_max %8 {axis = 2 : i32} : (!y) -> !s
  %10 = tosa.sub %8, %9 : (!y, !s) -> !y
  %11 = tosa.exp %10 : (!y) -> !y
  %12 = tosa.reduce_sum %11 {axis = 2 : i32} : (!y) -> !s
  %13 = tosa.reciprocal %12 : (!s) -> !s
  %14 = tosa.mul %11, %13, %shift : (!y, !s, tensor<1xi8>) -> !y
  return %14 : !y
}

// CHECK-LABEL: @dynamic(
// CHECK: kerf.require {{.*}} "dimension 0 of input 1 must equal dimension 0 of input 0"
// CHECK-NEXT: kerf.add %arg0, %arg1
func.func private @dynamic(%x: tensor<?x4xf32>, %y: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %0 = tosa.add %x, %y : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return %0 : tensor<?x4xf32>
}

// CHECK-LABEL: @unranked(
// CHECK-NEXT: tosa.transpose
func.func private @unranked(%x: tensor<*xf32>) -> tensor<4x3xf32> {
  %0 = tosa.transpose %x {perms = array<i32: 1, 0>} : (tensor<*xf32>) -> tensor<4x3xf32>
  return %0 : tensor<4x3xf32>
}

// CHECK-LABEL: @truths(
// CHECK-NOT: xi8>
// CHECK: kerf.gather
func.func @truths(%mask: tensor<1x6x1xi1>, %places: tensor<1x4xi32>) -> tensor<1x4x1xi1> {
  %0 = tosa.cast %mask : (tensor<1x6x1xi1>) -> tensor<1x6x1xi8>
  %1 = tosa.gather %0, %places : (tensor<1x6x1xi8>, tensor<1x4xi32>) -> tensor<1x4x1xi8>
  %2 = tosa.cast %1 : (tensor<1x4x1xi8>) -> tensor<1x4x1xi1>
  return %2 : tensor<1x4x1xi1>
}

// It comes through a linalg.generic with two results.
// CHECK-LABEL: @argmax(
// CHECK: kerf.top_k %{{.*}} : tensor<3x5xf32> -> tensor<3x1xi64>
func.func @argmax(%x: tensor<5x3xf32>) -> tensor<3xi32> {
  %0 = tosa.argmax %x {axis = 0 : i32} : (tensor<5x3xf32>) -> tensor<3xi32>
  return %0 : tensor<3xi32>
}

// A float would round large integers, so they are compared.
// CHECK-LABEL: @argmax_of_integers(
// CHECK-NOT: xf32>
// CHECK: kerf.reduce max
// CHECK: kerf.reduce min
func.func @argmax_of_integers(%x: tensor<5x3xi32>) -> tensor<3xi32> {
  %0 = tosa.argmax %x {axis = 0 : i32} : (tensor<5x3xi32>) -> tensor<3xi32>
  return %0 : tensor<3xi32>
}

// torch-mlir gathers from the flat tensor. Its rows, which may be heads, stay apart here.
// CHECK-LABEL: @rows(
// CHECK: kerf.gather %arg0, %{{.*}} dim 1 : (tensor<2x5xf32>, tensor<3xi64>)
func.func @rows(%x: tensor<2x5xf32>, %at: tensor<3x1xi32>) -> tensor<1x6x1xf32> {
  %flat = kerf.reshape %x : tensor<2x5xf32> -> tensor<1x10x1xf32>
  %rows = arith.constant dense<[[[0], [0], [0]], [[1], [1], [1]]]> : tensor<2x3x1xi32>
  %columns = kerf.broadcast %at : (tensor<3x1xi32>) -> tensor<2x3x1xi32>
  %strides = arith.constant dense<[5, 1]> : tensor<2xi32>
  %0 = kerf.concat %rows, %columns dim 2 : tensor<2x3x1xi32>, tensor<2x3x1xi32> -> tensor<2x3x2xi32>
  %1 = kerf.map mul %0, %strides : (tensor<2x3x2xi32>, tensor<2xi32>) -> tensor<2x3x2xi32>
  %2 = kerf.reduce sum %1 dim 2 : tensor<2x3x2xi32> -> tensor<2x3x1xi32>
  %3 = kerf.reshape %2 : tensor<2x3x1xi32> -> tensor<1x6xi32>
  %4 = tosa.gather %flat, %3 : (tensor<1x10x1xf32>, tensor<1x6xi32>) -> tensor<1x6x1xf32>
  return %4 : tensor<1x6x1xf32>
}

// CHECK-LABEL: @one_of_a_resource(
// CHECK-NOT: tosa.slice
func.func @one_of_a_resource() -> tensor<1xf32> {
  %all = "tosa.const"() <{values = dense_resource<gains> : tensor<3xf32>}> : () -> tensor<3xf32>
  %one = tosa.const_shape {values = dense<1> : tensor<1xindex>} : () -> !tosa.shape<1>
  %0 = tosa.slice %all, %one, %one : (tensor<3xf32>, !tosa.shape<1>, !tosa.shape<1>) -> tensor<1xf32>
  return %0 : tensor<1xf32>
}
{-# dialect_resources: {builtin: {gains: "0x040000000000803F0000004000004040"}} #-}
