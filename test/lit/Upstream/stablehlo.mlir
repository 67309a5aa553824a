// RUN: kerf-opt %s --split-input-file --kerf-raise --verify-diagnostics | FileCheck %s
// RUN: mlir-opt %s --split-input-file --verify-diagnostics --load-dialect-plugin=%plugin \
// RUN:   --load-pass-plugin=%plugin --pass-pipeline='builtin.module(kerf-raise)' | FileCheck %s

// PyTorch's attention gives zeros to a query that sees no key. Here the keys come first.
// CHECK-LABEL: @guarded(
// CHECK-NOT: kerf.reduce
// CHECK: kerf.sdpa %arg0, %arg1, %arg2 {scale = 1.0
// CHECK-NOT: @softmax
!q = tensor<2x3x4xf32>
!s = tensor<2x3x3xf32>
func.func @guarded(%q: !q, %k: !q, %v: !q) -> !q {
  %0 = stablehlo.dot_general %k, %q, batching_dims = [0] x [0], contracting_dims = [2] x [2],
      precision = [DEFAULT, DEFAULT] : (!q, !q) -> !s
  %scores = stablehlo.transpose %0, dims = [0, 2, 1] : (!s) -> !s
  %1 = call @softmax(%scores) : (!s) -> !s
  %lowest = stablehlo.constant dense<0xFF800000> : !s
  %zeros = stablehlo.constant dense<0.0> : !s
  %true = stablehlo.constant dense<true> : tensor<i1>
  %2 = stablehlo.compare EQ, %scores, %lowest, FLOAT : (!s, !s) -> tensor<2x3x3xi1>
  %3 = stablehlo.reduce(%2 init: %true) applies stablehlo.and across dimensions = [2]
      : (tensor<2x3x3xi1>, tensor<i1>) -> tensor<2x3xi1>
  %4 = stablehlo.broadcast_in_dim %3, dims = [0, 1] : (tensor<2x3xi1>) -> tensor<2x3x3xi1>
  %5 = stablehlo.select %4, %zeros, %1 : tensor<2x3x3xi1>, !s
  %6 = "stablehlo.dot_general"(%5, %v) <{dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [0],
      rhs_batching_dimensions = [0], lhs_contracting_dimensions = [2], rhs_contracting_dimensions = [1]>}> : (!s, !q) -> !q
  return %6 : !q
}

func.func private @softmax(%x: !s) -> !s {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.exponential %x : !s
  %1 = stablehlo.reduce(%0 init: %zero) across dimensions = [2] : (!s, tensor<f32>) -> tensor<2x3xf32>
   reducer(%a: tensor<f32>, %b: tensor<f32>) {
    %sum = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }
  %2 = stablehlo.broadcast_in_dim %1, dims = [0, 1] : (tensor<2x3xf32>) -> !s
  %3 = stablehlo.divide %0, %2 : !s
  return %3 : !s
}

// -----

// CHECK-LABEL: @scan(
// CHECK-NEXT: kerf.cumsum %arg0 dim 1
func.func @scan(%x: tensor<2x7xi64>, %sums: tensor<2xi64>) -> tensor<2x7xi64> {
  %0:2 = tm_tensor.scan dimension(1) inclusive(true) ins(%x : tensor<2x7xi64>) outs(%x, %sums : tensor<2x7xi64>, tensor<2xi64>) {
  ^bb0(%a: i64, %b: i64):
    %1 = arith.addi %a, %b : i64
    tm_tensor.yield %1 : i64
  } -> tensor<2x7xi64>, tensor<2xi64>
  return %0#0 : tensor<2x7xi64>
}

// CHECK-LABEL: @recursive(
// CHECK: call @recursive
func.func @recursive(%x: tensor<3xf32>) -> tensor<3xf32> {
  // expected-warning@+1 {{'stablehlo.cbrt' stays as it is: Kerf does not read 'stablehlo.cbrt'}}
  %0 = "stablehlo.cbrt"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  // expected-warning@+1 {{its operands, attributes and results do not fit each other}}
  %1 = stablehlo.transpose %0, dims = [4] : (tensor<3xf32>) -> tensor<3xf32>
  // expected-warning@+1 {{it lacks the integers 'dimension'}}
  %2 = "stablehlo.concatenate"(%1) : (tensor<3xf32>) -> tensor<3xf32>
  %3 = call @recursive(%2) : (tensor<3xf32>) -> tensor<3xf32>
  return %3 : tensor<3xf32>
}

// -----

// CHECK-LABEL: @best(
// CHECK-NEXT: kerf.top_k %arg0 : tensor<?x5xf32> -> tensor<?x2xi64>
// CHECK-NEXT: kerf.take_along
func.func @best(%x: tensor<?x5xf32>) -> tensor<?x2xf32> {
  %values, %indices = chlo.top_k(%x, k = 2) : tensor<?x5xf32> -> (tensor<?x2xf32>, tensor<?x2xi32>)
  return %values : tensor<?x2xf32>
}

// Of equal elements, this takes the last.
!f = tensor<f32>
!i = tensor<i32>
func.func @noArgmax(%x: tensor<5xf32>) -> !i {
  %places = stablehlo.iota dim = 0 : tensor<5xi32>
  %lowest = stablehlo.constant dense<0xFF800000> : !f
  %zero = stablehlo.constant dense<0> : !i
  // expected-warning@+1 {{it reduces several tensors, and is no argmax or argmin}}
  %0:2 = stablehlo.reduce(%x init: %lowest), (%places init: %zero) across dimensions = [0]
      : (tensor<5xf32>, tensor<5xi32>, !f, !i) -> (!f, !i)
   reducer(%a: !f, %b: !f) (%m: !i, %n: !i) {
    %1 = stablehlo.compare GT, %a, %b, FLOAT : (!f, !f) -> tensor<i1>
    %2 = stablehlo.select %1, %a, %b : tensor<i1>, !f
    %3 = stablehlo.select %1, %m, %n : tensor<i1>, !i
    stablehlo.return %2, %3 : !f, !i
  }
  return %0#1 : !i
}

// -----

// CHECK-NOT: sdy
// CHECK-LABEL: @turned(
// CHECK-NOT: sdy
// CHECK: kerf.mul %arg0, %arg0
// CHECK: kerf.mul %arg1, %arg1
// CHECK: kerf.map sub
// CHECK-NOT: stablehlo
!x = tensor<3xf32>
!z = tensor<3xcomplex<f32>>
sdy.mesh @mesh = <["data"=2, "model"=4]>
func.func @turned(%x: !x {sdy.sharding = #sdy.sharding<@mesh, [{"data"}]>}, %y: !x) -> !x {
  %0 = stablehlo.complex %x, %y : !z
  %1 = stablehlo.multiply %0, %0 : !z
  %2 = stablehlo.real %1 : (!z) -> !x
  %3 = sdy.sharding_constraint %2 <@mesh, [{"model":(1)2, ?}]> : !x
  return %3 : !x
}

// CHECK-LABEL: @windows(
// CHECK: kerf.map select
// CHECK: "stablehlo.scatter"
#window = #stablehlo.scatter<update_window_dims = [0], scatter_dims_to_operand_dims = [0]>
func.func @windows(%x: tensor<7xf32>, %at: tensor<1xi32>, %y: !x) -> tensor<7xf32> {
  %0 = "stablehlo.scatter"(%x, %at, %y) <{scatter_dimension_numbers = #window}> ({
  ^bb0(%old: tensor<f32>, %new: tensor<f32>):
    stablehlo.return %new : tensor<f32>
  }) : (tensor<7xf32>, tensor<1xi32>, !x) -> tensor<7xf32>
  // expected-warning@+1 {{it does more than replace elements}}
  %1 = "stablehlo.scatter"(%0, %at, %y) <{scatter_dimension_numbers = #window}> ({
  ^bb0(%old: tensor<f32>, %new: tensor<f32>):
    stablehlo.return %old : tensor<f32>
  }) : (tensor<7xf32>, tensor<1xi32>, !x) -> tensor<7xf32>
  return %1 : tensor<7xf32>
}

// -----

func.func @endless(%x: tensor<3xf32>) -> tensor<3xf32> {
  // expected-error@+1 {{the function ends without a return}}
  %0 = stablehlo.abs %x : tensor<3xf32>
}

// -----

func.func @usual(%x: tensor<3xf32>) -> tensor<3xf32> {
  // expected-error@+1 {{'stablehlo.cbrt' can be read only in the generic form, which JAX prints with}}
  %0 = stablehlo.cbrt %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}

// -----

// As torch-mlir writes a top-k.
// CHECK-LABEL: @sort(
// CHECK: %[[ORDER:.*]] = kerf.top_k %arg0
// CHECK: kerf.take_along %arg1 at %[[ORDER]] dim 1
func.func @sort(%x: tensor<3x5xf32>, %places: tensor<3x5xi64>) -> tensor<3x5xi64> {
  %0:2 = tm_tensor.sort dimension(1) outs(%x, %places : tensor<3x5xf32>, tensor<3x5xi64>) {
  ^bb0(%a: f32, %b: f32, %i: i64, %j: i64):
    %1 = arith.cmpf oge, %a, %b : f32
    tm_tensor.yield %1 : i1
  } -> tensor<3x5xf32>, tensor<3x5xi64>
  return %0#1 : tensor<3x5xi64>
}

// -----

func.func @by_magnitude(%x: tensor<5xf32>) -> tensor<5xf32> {
  // expected-warning @below {{it does more than compare its first tensor's elements}}
  %0 = "stablehlo.sort"(%x) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %1 = stablehlo.abs %a : tensor<f32>
    %2 = stablehlo.compare LT, %1, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %2 : tensor<i1>
  }) : (tensor<5xf32>) -> tensor<5xf32>
  return %0 : tensor<5xf32>
}

// -----

// The reducer is read as a part of the call, wherever it stands.
// CHECK-NOT: @reducer
// CHECK-LABEL: @dynamic_cumsum(
// CHECK: kerf.cumsum %arg0 dim 0
func.func @reducer(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.add %a, %b : tensor<f32>
  return %0 : tensor<f32>
}
func.func @dynamic_cumsum(%x: tensor<?xf32>, %window: tensor<1xi32>, %padding: tensor<1x2xi32>) -> tensor<?xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %one = stablehlo.constant dense<1> : tensor<1xi32>
  %0 = stablehlo.custom_call @stablehlo.dynamic_reduce_window(%x, %zero, %window, %one, %one, %one, %padding) {called_computations = [@reducer]}
    : (tensor<?xf32>, tensor<f32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>, tensor<1x2xi32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}

// -----

func.func @compares_in_a_circle(%x: tensor<5xf32>) -> tensor<5xf32> {
  // expected-warning @below {{it does more than compare its first tensor's elements}}
  %0 = "stablehlo.sort"(%x) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %1 = "stablehlo.select"(%2, %a, %1) : (tensor<i1>, tensor<f32>, tensor<f32>) -> tensor<f32>
    %2 = stablehlo.compare LT, %1, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %2 : tensor<i1>
  }) : (tensor<5xf32>) -> tensor<5xf32>
  return %0 : tensor<5xf32>
}

// -----

// torch-mlir's dynamic shapes, with a mask that it stores in bytes.
// CHECK-LABEL: @shapes(
// CHECK-NOT: shape.
// CHECK: kerf.map select
// CHECK-NOT: shape.
// CHECK: return
func.func @shapes(%x: tensor<?x3xf32>, %y: tensor<3xf32>) -> tensor<?x3xf32> {
  %bytes = stablehlo.constant dense<[0, 1, 200]> : tensor<3xui8>
  %mask = stablehlo.convert %bytes : (tensor<3xui8>) -> tensor<3xi1>
  %0 = shape.shape_of %x : tensor<?x3xf32> -> tensor<2xindex>
  %1 = shape.const_shape [3] : tensor<1xindex>
  %2 = shape.cstr_broadcastable %1, %0 : tensor<1xindex>, tensor<2xindex>
  %3 = shape.assuming %2 -> (tensor<?x3xf32>) {
    %4 = shape.broadcast %1, %0 : tensor<1xindex>, tensor<2xindex> -> tensor<2xindex>
    %5 = stablehlo.dynamic_broadcast_in_dim %y, %4, dims = [1] : (tensor<3xf32>, tensor<2xindex>) -> tensor<?x3xf32>
    %6 = stablehlo.dynamic_broadcast_in_dim %mask, %4, dims = [1] : (tensor<3xi1>, tensor<2xindex>) -> tensor<?x3xi1>
    %7 = stablehlo.select %6, %x, %5 : tensor<?x3xi1>, tensor<?x3xf32>
    shape.assuming_yield %7 : tensor<?x3xf32>
  }
  return %3 : tensor<?x3xf32>
}

// -----

// Bytes that are added could wrap round.
func.func @sum_of_bytes() -> tensor<2xf32> {
  %0 = stablehlo.constant dense<[1, 200]> : tensor<2xui8>
  // expected-warning @below {{Kerf has only ranked tensors of}}
  %1 = stablehlo.add %0, %0 : tensor<2xui8>
  // expected-warning @below {{Kerf has only ranked tensors of}}
  %2 = stablehlo.convert %1 : (tensor<2xui8>) -> tensor<2xf32>
  return %2 : tensor<2xf32>
}

// -----

// Either dynamic size may be the one that is 1.
// CHECK-LABEL: @count_of_broadcast(
// CHECK: kerf.map select
func.func @count_of_broadcast(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<i64> {
  %0 = shape.shape_of %x : tensor<?xf32> -> tensor<1xindex>
  %1 = shape.shape_of %y : tensor<?xf32> -> tensor<1xindex>
  %2 = shape.broadcast %0, %1 : tensor<1xindex>, tensor<1xindex> -> tensor<1xindex>
  %3 = shape.num_elements %2 : tensor<1xindex> -> index
  %4 = arith.index_cast %3 : index to i64
  %5 = tensor.from_elements %4 : tensor<i64>
  return %5 : tensor<i64>
}

// -----

// CHECK-LABEL: @not_reversed(
// CHECK: kerf.linear
func.func @not_reversed(%x: tensor<1x4x4x3xf32>, %w: tensor<2x2x3x5xf32>) -> tensor<1x2x2x5xf32> {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f],
    window = {stride = [2, 2], reverse = [false, false]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x4x4x3xf32>, tensor<2x2x3x5xf32>) -> tensor<1x2x2x5xf32>
  return %0 : tensor<1x2x2x5xf32>
}
