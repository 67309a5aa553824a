// RUN: kerf-opt %s --kerf-raise=explain -verify-diagnostics
// RUN: grep -v // %s | kerf-opt --kerf-raise 2>&1 | FileCheck %s
// CHECK-NOT: remark

!t = tensor<2x4x4xf32>
func.func @returns_its_weights(%q: !t, %k: !t, %v: !t) -> (!t, !t) {
  %0 = kerf.matmul %q, %k : (!t, !t) -> !t
  %1 = kerf.softmax %0 dim 2 : !t
  // expected-remark@+1 {{not raised to attention: something else also reads the softmax}}
  %2 = kerf.matmul %1, %v : (!t, !t) -> !t
  return %2, %1 : !t, !t
}

func.func @sums_its_magnitudes(%x: !t) -> !t {
  %0 = kerf.map abs %x : (!t) -> !t
  %1 = kerf.reduce sum %0 dim 2 : !t -> tensor<2x4x1xf32>
  %2 = kerf.map rsqrt %1 : (tensor<2x4x1xf32>) -> tensor<2x4x1xf32>
  // expected-remark@+1 {{not raised to an RMS norm: the root is not of the mean or sum of x * x}}
  %3 = kerf.map mul %x, %2 : (!t, tensor<2x4x1xf32>) -> !t
  return %3 : !t
}

func.func @multiplies_activations(%x: !t, %z: tensor<4x4xf32>) -> !t {
  %y = kerf.activation tanh %z : tensor<4x4xf32>
  // expected-remark@+1 {{not raised to a linear: its matrix is no weight}}
  %0 = kerf.matmul %x, %y : (!t, tensor<4x4xf32>) -> !t
  return %0 : !t
}
