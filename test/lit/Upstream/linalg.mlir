// RUN: kerf-opt %s --split-input-file --kerf-raise --verify-diagnostics | FileCheck %s

#rows = affine_map<(m, n, k) -> (m, k)>
#weight = affine_map<(m, n, k) -> (n, k)>
#result = affine_map<(m, n, k) -> (m, n)>

// A producer that was fused into a matmul, whose result starts as the bias.
// CHECK-LABEL: @fused(
// CHECK-NEXT: %[[X:.*]] = kerf.activation tanh %arg0
// CHECK-NEXT: %[[Y:.*]] = kerf.linear %[[X]], %arg1, %arg2 :
// CHECK-NEXT: return %[[Y]]
func.func @fused(%x: tensor<?x4xf32>, %w: tensor<6x4xf32>, %bias: tensor<6xf32>) -> tensor<?x6xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x4xf32>
  %empty = tensor.empty(%rows) : tensor<?x6xf32>
  %init = linalg.broadcast ins(%bias : tensor<6xf32>) outs(%empty : tensor<?x6xf32>) dimensions = [0]
  %0 = linalg.generic {indexing_maps = [#rows, #weight, #result], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%x, %w : tensor<?x4xf32>, tensor<6x4xf32>) outs(%init : tensor<?x6xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %t = math.tanh %a : f32
    %p = arith.mulf %t, %b : f32
    %s = arith.addf %sum, %p : f32
    linalg.yield %s : f32
  } -> tensor<?x6xf32>
  return %0 : tensor<?x6xf32>
}

// -----

// CHECK-LABEL: @choice(
// CHECK-NEXT: %[[Y:.*]] = kerf.concat %arg0, %arg1 dim 1
// CHECK-NEXT: return %[[Y]]
func.func @choice(%a: tensor<3x2xf32>, %b: tensor<3x4xf32>) -> tensor<3x6xf32> {
  %c2 = arith.constant 2 : index
  %empty = tensor.empty() : tensor<3x6xf32>
  %0 = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      outs(%empty : tensor<3x6xf32>) {
  ^bb0(%out: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %first = arith.cmpi ult, %j, %c2 : index
    %x = scf.if %first -> f32 {
      %own = tensor.extract %a[%i, %j] : tensor<3x2xf32>
      scf.yield %own : f32
    } else {
      %k = arith.subi %j, %c2 : index
      %own = tensor.extract %b[%i, %k] : tensor<3x4xf32>
      scf.yield %own : f32
    }
    linalg.yield %x : f32
  } -> tensor<3x6xf32>
  return %0 : tensor<3x6xf32>
}

// CHECK-LABEL: @inserted(
// CHECK-NEXT: %[[Y:.*]] = kerf.concat %arg0, %arg1 dim 1
// CHECK-NEXT: return %[[Y]]
func.func @inserted(%a: tensor<3x2xf32>, %b: tensor<3x4xf32>) -> tensor<3x6xf32> {
  %empty = tensor.empty() : tensor<3x6xf32>
  %0 = tensor.insert_slice %a into %empty[0, 0] [3, 2] [1, 1] : tensor<3x2xf32> into tensor<3x6xf32>
  %1 = tensor.insert_slice %b into %0[0, 2] [3, 4] [1, 1] : tensor<3x4xf32> into tensor<3x6xf32>
  return %1 : tensor<3x6xf32>
}

// Neither a fused repetition nor a fused reshape needs a gather.
// CHECK-LABEL: @fused_views(
// CHECK-NOT: kerf.gather
// CHECK: kerf.{{.*}}add
// CHECK-NOT: kerf.gather
// CHECK: return
func.func @fused_views(%a: tensor<2x4xf32>, %b: tensor<24xf32>) -> tensor<6x4xf32> {
  %empty = tensor.empty() : tensor<6x4xf32>
  %0 = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i floordiv 3, j)>, affine_map<(i, j) -> (i * 4 + j)>,
                                        affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%a, %b : tensor<2x4xf32>, tensor<24xf32>) outs(%empty : tensor<6x4xf32>) {
  ^bb0(%x: f32, %y: f32, %out: f32):
    %s = arith.addf %x, %y : f32
    linalg.yield %s : f32
  } -> tensor<6x4xf32>
  return %0 : tensor<6x4xf32>
}

// -----

// CHECK-LABEL: @product(
// CHECK: linalg.reduce
func.func @product(%x: tensor<3x4xf32>, %init: tensor<3xf32>) -> tensor<3xf32> {
  // expected-warning@+1 {{'linalg.reduce' stays as it is: it reduces in another way than by a sum}}
  %0 = linalg.reduce { arith.mulf } ins(%x : tensor<3x4xf32>) outs(%init : tensor<3xf32>) dimensions = [1]
  return %0 : tensor<3xf32>
}

func.func @bytes(%x: tensor<3xi8>) -> tensor<3xf32> {
  // expected-warning@+1 {{stays as it is: Kerf has only ranked tensors of f32}}
  %0 = arith.sitofp %x : tensor<3xi8> to tensor<3xf32>
  return %0 : tensor<3xf32>
}

// CHECK-LABEL: @doubles(
// CHECK-NEXT: kerf.mul %arg0, %arg0 : tensor<3xf32>
func.func @doubles(%x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = arith.extf %x : tensor<3xf32> to tensor<3xf64>
  // expected-warning@+1 {{other f64 values in f32}}
  %1 = arith.mulf %0, %0 : tensor<3xf64>
  %2 = arith.truncf %1 : tensor<3xf64> to tensor<3xf32>
  return %2 : tensor<3xf32>
}

// Without a sign, -1 would be the greatest.
func.func @unsigned_maximum(%x: tensor<3xi32>, %y: tensor<3xi32>) -> tensor<3xi32> {
  // expected-warning@+1 {{Kerf does not read 'arith.maxui'}}
  %0 = arith.maxui %x, %y : tensor<3xi32>
  return %0 : tensor<3xi32>
}

func.func @unsigned_argmax(%x: tensor<3xi32>, %least: tensor<i32>) -> tensor<i32> {
  %zero = arith.constant dense<0> : tensor<i32>
  // expected-warning@+1 {{is no argmax or argmin}}
  %0:2 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>, affine_map<(i) -> ()>], iterator_types = ["reduction"]}
      ins(%x : tensor<3xi32>) outs(%least, %zero : tensor<i32>, tensor<i32>) {
  ^bb0(%own: i32, %best: i32, %place: i32):
    %1 = linalg.index 0 : index
    %2 = arith.index_cast %1 : index to i32
    %3 = arith.cmpi ugt, %own, %best : i32
    %4 = arith.select %3, %own, %best : i32
    %5 = arith.select %3, %2, %place : i32
    linalg.yield %4, %5 : i32, i32
  } -> (tensor<i32>, tensor<i32>)
  return %0#1 : tensor<i32>
}

// As an i32, this byte would be -56 and not 200.
func.func @unsigned_bytes() -> tensor<2xf32> {
  %0 = arith.constant dense<[1, -56]> : tensor<2xi8>
  // expected-warning@+1 {{stays as it is: Kerf has only ranked tensors of f32}}
  %1 = arith.uitofp %0 : tensor<2xi8> to tensor<2xf32>
  return %1 : tensor<2xf32>
}
