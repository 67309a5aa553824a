// RUN: kerf-opt %s --kerf-auto-shard=tp=2 --kerf-lower 2>/dev/null | kerf-opt | FileCheck %s

!x = tensor<?x?x32xf32>
!h = tensor<?x?x2x16xf32>
!t = tensor<?x2x?x16xf32>
!w = tensor<32x32xf32>

// CHECK-LABEL: func.func @main_rank0()
// The two inputs must have the same sizes, so all rows are counted by one entry.
// CHECK-SAME: its operands need the same size
// What depends only on weights is a vector, and so is computed at load.
// CHECK: %[[GAIN:.*]] = kerf_rt.formula {{.*}} -> tensor<32xf32>
// CHECK: kerf_rt.input 0
// The three linears are one, and attention reads and writes the heads where they lie.
// CHECK: kerf_rt.linear {{.*}} -> !kerf_rt.buffer<48 x f32, rows size [[ROWS:[0-9]+]]>
// CHECK-NOT: kerf_rt.assemble
// CHECK: %[[HEADS:.*]] = kerf_rt.dense_attention
// CHECK-NEXT: kerf_rt.linear %[[HEADS]]
// CHECK-NEXT: kerf_rt.all_reduce {{.*}} {fused,
// CHECK-NEXT: kerf_rt.norm {{.*}} plus {{.*}}, rows size [[ROWS]]>)
// Three elementwise ops are one kernel.
// CHECK-NEXT: kerf_rt.formula
// CHECK-NEXT: kerf_rt.assemble
// CHECK-NEXT: kerf_rt.output
func.func @main(%x: !x, %other: !x) -> !x {
  %wq = kerf.weight "q" : !w
  %wk = kerf.weight "k" : !w
  %wv = kerf.weight "v" : !w
  %wo = kerf.weight "o" : !w
  %log = kerf.weight "log_gain" : tensor<32xf32>
  %gain = kerf.map exp %log : (tensor<32xf32>) -> tensor<32xf32>
  %difference = kerf.map sub %x, %other : (!x, !x) -> !x
  %residual = kerf.rms_norm %difference epsilon 1.0e-5 : !x
  %q0 = kerf.linear %x, %wq : (!x, !w) -> !x
  %k0 = kerf.linear %x, %wk : (!x, !w) -> !x
  %v0 = kerf.linear %x, %wv : (!x, !w) -> !x
  %q1 = kerf.reshape %q0 : !x -> !h
  %k1 = kerf.reshape %k0 : !x -> !h
  %v1 = kerf.reshape %v0 : !x -> !h
  %q = kerf.transpose %q1 [0, 2, 1, 3] : !h -> !t
  %k = kerf.transpose %k1 [0, 2, 1, 3] : !h -> !t
  %v = kerf.transpose %v1 [0, 2, 1, 3] : !h -> !t
  %a0 = kerf.sdpa %q, %k, %v {scale = 0.25 : f32} : (!t, !t, !t) -> !t
  %a1 = kerf.transpose %a0 [0, 2, 1, 3] : !t -> !h
  %a = kerf.reshape %a1 : !h -> !x
  %o = kerf.linear %a, %wo : (!x, !w) -> !x
  %sum = kerf.add %o, %residual : !x
  %y = kerf.layer_norm %sum, %gain epsilon 1.0e-5 : !x, tensor<32xf32>
  %0 = kerf.map sin %y : (!x) -> !x
  %1 = kerf.activation gelu %0 : !x
  %2 = kerf.map max %1, %other : (!x, !x) -> !x
  return %2 : !x
}
