// RUN: kerf-opt %s --kerf-raise | FileCheck %s

// As torch-mlir does, it works out a size that might be -1, and checks it. That all folds away, and
// so does a slice of everything.
// CHECK-LABEL: @inferred(
// CHECK-NEXT: kerf.reshape %arg0 : tensor<6x?x?xf32> -> tensor<2x3x?x?xf32>
// CHECK-NEXT: return
func.func @inferred(%x: tensor<6x?x?xf32>) -> tensor<2x3x?x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %rows = tensor.dim %x, %c1 : tensor<6x?x?xf32>
  %columns = tensor.dim %x, %c2 : tensor<6x?x?xf32>
  %all = arith.muli %rows, %columns : index
  %rest = arith.divsi %all, %rows : index
  %open = arith.cmpi slt, %columns, %c0 : index
  %last = arith.select %open, %c0, %rest : index
  %fits = arith.cmpi eq, %last, %columns : index
  cf.assert %fits, "the sizes differ"
  %whole = tensor.extract_slice %x[0, 0, 0] [6, %rows, %last] [1, 1, 1] : tensor<6x?x?xf32> to tensor<6x?x?xf32>
  %shape = tensor.from_elements %c2, %c3, %rows, %last : tensor<4xindex>
  %y = tensor.reshape %whole(%shape) : (tensor<6x?x?xf32>, tensor<4xindex>) -> tensor<2x3x?x?xf32>
  return %y : tensor<2x3x?x?xf32>
}

// With the sizes swapped, the elements move.
// CHECK-LABEL: @swapped(
// CHECK: kerf.unflatten
func.func @swapped(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %x, %c1 : tensor<?x?xf32>
  %shape = tensor.from_elements %columns, %rows : tensor<2xindex>
  %y = tensor.reshape %x(%shape) : (tensor<?x?xf32>, tensor<2xindex>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}

// A check that the sizes do not settle stays.
// CHECK-LABEL: @checked(
// CHECK: kerf.require {{.*}} "Expected value >= 1."
// CHECK: kerf.gather
func.func @checked(%x: tensor<?xf32>) -> tensor<?xf32> {
  %one = stablehlo.constant dense<1> : tensor<i32>
  %ones = stablehlo.constant dense<1> : tensor<1xi32>
  %size = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %holds = stablehlo.compare GE, %size, %one, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
  stablehlo.custom_call @shape_assertion(%holds, %size) {error_message = "Expected value >= 1. Obtained dimension variables: {0}"}
      : (tensor<i1>, tensor<i32>) -> ()
  %limit = stablehlo.reshape %size : (tensor<i32>) -> tensor<1xi32>
  %y = stablehlo.real_dynamic_slice %x, %ones, %limit, %ones
      : (tensor<?xf32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// CHECK-LABEL: @narrowed(
// CHECK: kerf.require {{.*}} "a tensor.cast says that dimension 0 has the size 1, and it has another"
func.func @narrowed(%x: tensor<?x4xf32>) -> tensor<1x4xf32> {
  %y = tensor.cast %x : tensor<?x4xf32> to tensor<1x4xf32>
  return %y : tensor<1x4xf32>
}

// torch-mlir's broadcast, which may ask for a size in its body.
// CHECK-LABEL: @repeated(
// CHECK-NOT: kerf.gather
// CHECK: kerf.broadcast
func.func @repeated(%x: tensor<?xf32>) -> tensor<3x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %size = tensor.dim %x, %c0 : tensor<?xf32>
  %empty = tensor.empty(%size) : tensor<3x?xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} outs(%empty : tensor<3x?xf32>) {
  ^bb0(%out: f32):
    %j = linalg.index 1 : index
    %own = tensor.dim %x, %c0 : tensor<?xf32>
    %single = arith.cmpi eq, %own, %c1 : index
    %at = arith.select %single, %c0, %j : index
    %element = tensor.extract %x[%at] : tensor<?xf32>
    linalg.yield %element : f32
  } -> tensor<3x?xf32>
  return %y : tensor<3x?xf32>
}

// The indices are the whole dimension twice, so the gather stays.
// CHECK-LABEL: @tiled(
// CHECK: kerf.gather
func.func @tiled(%x: tensor<?xf32>) -> tensor<?xf32> {
  %size = kerf.dim %x dim 0 : tensor<?xf32> -> tensor<i64>
  %all = kerf.iota %size : (tensor<i64>) -> tensor<?xi64>
  %twice = kerf.broadcast %all : (tensor<?xi64>) -> tensor<2x?xi64>
  %flat = kerf.flatten %twice dim 0 : (tensor<2x?xi64>) -> tensor<?xi64>
  %y = kerf.gather %x, %flat dim 0 : (tensor<?xf32>, tensor<?xi64>) -> tensor<?xf32>
  %z = arith.negf %y : tensor<?xf32>
  return %z : tensor<?xf32>
}
