// RUN: kerf-opt %s | kerf-opt | FileCheck %s
// RUN: kerf-opt %s --mlir-print-op-generic | kerf-opt | FileCheck %s
// RUN: kerf-opt %s --emit-bytecode | kerf-opt | FileCheck %s

// CHECK-LABEL: @ops
func.func @ops(%ids: tensor<2x?xi64>, %x: tensor<2x?x4x8xbf16>, %kv: tensor<2x?x2x8xbf16>) {
  // CHECK: kerf.weight "w" slice [0:2, 6:8][0:8] of [8, 8] {aliases = ["v"]} : tensor<4x8xbf16>
  %w = kerf.weight "w" slice [0:2, 6:8][0:8] of [8, 8] {aliases = ["v"]} : tensor<4x8xbf16>
  // CHECK: kerf.weight "idle" slice [] of [8] : tensor<0xbf16>
  %idle = kerf.weight "idle" slice [] of [8] : tensor<0xbf16>
  %b = kerf.weight "b" : tensor<8xbf16>
  // CHECK: kerf.embedding %{{.*}}[%arg0] {first_row = 3 : i64}
  %e = kerf.embedding %w[%ids] {first_row = 3} : (tensor<4x8xbf16>, tensor<2x?xi64>) -> tensor<2x?x8xbf16>
  // CHECK: kerf.layer_norm %{{.*}}, %{{.*}}, %{{.*}} epsilon 5.0{{.*}} : tensor<2x?x8xbf16>, tensor<8xbf16>, tensor<8xbf16>
  %n = kerf.layer_norm %e, %b, %b epsilon 0.5 : tensor<2x?x8xbf16>, tensor<8xbf16>, tensor<8xbf16>
  // CHECK: kerf.rms_norm %{{[0-9]+}} epsilon
  %r = kerf.rms_norm %n epsilon 0.5 : tensor<2x?x8xbf16>
  // CHECK: kerf.add %{{.*}} : tensor<2x?x8xbf16>, tensor<8xbf16>
  %s = kerf.add %r, %b : tensor<2x?x8xbf16>, tensor<8xbf16>
  // CHECK: kerf.rotary %arg1 at %arg0 frequencies [1.000000e+00, 0.316227764]
  %q = kerf.rotary %x at %ids frequencies [1.0, 0.316227764] : tensor<2x?x4x8xbf16>, tensor<2x?xi64>
  // CHECK: kerf.attention %{{.*}} causal %arg0 {group_size = 3 : i64, head_offset = 2 : i64, window = 5 : i64}
  %a = kerf.attention %q, %kv, %kv causal %ids {group_size = 3, head_offset = 2, window = 5}
      : tensor<2x?x4x8xbf16>, tensor<2x?x2x8xbf16>, tensor<2x?xi64>
  // CHECK: kerf.slice %{{.*}} dim 2 [0:1, 3:4] :
  %c = kerf.slice %a dim 2 [0:1, 3:4] : tensor<2x?x4x8xbf16> -> tensor<2x?x2x8xbf16>
  return
}

// A split may be uneven, overlapping, segmented and empty.
// CHECK-LABEL: @layouts
// CHECK: #kerf.split<dim 1: [0:3, 5:8], [2:6], []>
func.func @layouts(%x: tensor<?x8xf32>) attributes {kerf.mesh = {tp = 3}} {
  %0 = kerf.reshard %x {kerf.layouts = [#kerf.replicated, #kerf.split<dim 1: [0:3, 5:8], [2:6], []>]} : tensor<?x8xf32>
  return
}
