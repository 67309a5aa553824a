// RUN: kerf-opt %s --kerf-raise --split-input-file --verify-diagnostics | FileCheck %s

// A rotary encoding as torch-mlir writes it, with a table of complex numbers.
// CHECK-LABEL: @rotary(
// CHECK-NOT: complex
// CHECK: kerf.rotate
// CHECK-NOT: complex
// CHECK: return
#all = affine_map<(t, p) -> (t, p)>
#pairs = affine_map<(t, p, i) -> (t, p, i)>
!numbers = tensor<3x2xcomplex<f32>>
func.func @rotary(%x: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %flat = arith.constant dense<[(1.0, 0.0), (1.0, 0.0), (0.6, 0.8), (0.8, 0.6), (0.0, 1.0), (0.6, 0.8)]> : tensor<6xcomplex<f32>>
  %table = tensor.expand_shape %flat [[0, 1]] output_shape [3, 2] : tensor<6xcomplex<f32>> into !numbers
  %pairs = tensor.expand_shape %x [[0], [1, 2]] output_shape [3, 2, 2] : tensor<3x4xf32> into tensor<3x2x2xf32>
  %room = tensor.empty() : !numbers
  %z = linalg.generic {indexing_maps = [#all], iterator_types = ["parallel", "parallel"]} outs(%room : !numbers) {
  ^bb0(%out: complex<f32>):
    %t = linalg.index 0 : index
    %p = linalg.index 1 : index
    %re = tensor.extract %pairs[%t, %p, %c0] : tensor<3x2x2xf32>
    %im = tensor.extract %pairs[%t, %p, %c1] : tensor<3x2x2xf32>
    %0 = complex.create %re, %im : complex<f32>
    linalg.yield %0 : complex<f32>
  } -> !numbers
  %turned = linalg.generic {indexing_maps = [#all, #all, #all], iterator_types = ["parallel", "parallel"]}
      ins(%z, %table : !numbers, !numbers) outs(%room : !numbers) {
  ^bb0(%a: complex<f32>, %b: complex<f32>, %out: complex<f32>):
    %0 = complex.mul %a, %b : complex<f32>
    linalg.yield %0 : complex<f32>
  } -> !numbers
  %empty = tensor.empty() : tensor<3x2x2xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(t, p, i) -> (t, p)>, #pairs], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%turned : !numbers) outs(%empty : tensor<3x2x2xf32>) {
  ^bb0(%a: complex<f32>, %out: f32):
    %i = linalg.index 2 : index
    %first = arith.cmpi eq, %i, %c0 : index
    %re = complex.re %a : complex<f32>
    %im = complex.im %a : complex<f32>
    %0 = arith.select %first, %re, %im : f32
    linalg.yield %0 : f32
  } -> tensor<3x2x2xf32>
  %result = tensor.collapse_shape %y [[0], [1, 2]] : tensor<3x2x2xf32> into tensor<3x4xf32>
  return %result : tensor<3x4xf32>
}

// -----

// CHECK-LABEL: @argument(
// CHECK: complex.re
#all = affine_map<(t) -> (t)>
func.func @argument(%z: tensor<3xcomplex<f32>>, %room: tensor<3xf32>) -> tensor<3xf32> {
  // expected-warning@+1 {{stays as it is}}
  %y = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel"]}
      ins(%z : tensor<3xcomplex<f32>>) outs(%room : tensor<3xf32>) {
  ^bb0(%a: complex<f32>, %out: f32):
    %0 = complex.re %a : complex<f32>
    linalg.yield %0 : f32
  } -> tensor<3xf32>
  return %y : tensor<3xf32>
}
