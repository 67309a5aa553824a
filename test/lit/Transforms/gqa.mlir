// Six query heads of 8 on two key/value heads, over more ranks than key/value heads.
// RUN: kerf-opt %s --kerf-auto-shard='tp=4' --verify-diagnostics | FileCheck %s --implicit-check-not=kerf.all_
// RUN: kerf-opt %s --kerf-auto-shard='tp=3' | FileCheck %s --check-prefix=ACROSS
// RUN: kerf-opt %s --kerf-auto-shard='tp=7' | FileCheck %s --check-prefix=IDLE
// RUN: kerf-opt %s --kerf-auto-shard='tp=4 min-local-size=16' | FileCheck %s --check-prefix=LEAST
// RUN: kerf-opt %s --kerf-auto-shard='tp=1' | FileCheck %s --check-prefix=ONE --implicit-check-not=kerf.all_

func.func @plain(%x: tensor<?x40xf32>, %at: tensor<?xi32>) -> tensor<?x40xf32> {
  %q_w = kerf.weight "q.w" : tensor<48x40xf32>
  %q = kerf.linear %x, %q_w : (tensor<?x40xf32>, tensor<48x40xf32>) -> tensor<?x48xf32>
  %k_w = kerf.weight "k.w" : tensor<16x40xf32>
  %k = kerf.linear %x, %k_w : (tensor<?x40xf32>, tensor<16x40xf32>) -> tensor<?x16xf32>
  %v_w = kerf.weight "v.w" : tensor<16x40xf32>
  %v = kerf.linear %x, %v_w : (tensor<?x40xf32>, tensor<16x40xf32>) -> tensor<?x16xf32>
  %qh = kerf.reshape %q : tensor<?x48xf32> -> tensor<?x6x8xf32>
  %kh = kerf.reshape %k : tensor<?x16xf32> -> tensor<?x2x8xf32>
  %vh = kerf.reshape %v : tensor<?x16xf32> -> tensor<?x2x8xf32>
  %a = kerf.attention %qh, %kh, %vh causal %at : tensor<?x6x8xf32>, tensor<?x2x8xf32>, tensor<?xi32>
  %flat = kerf.reshape %a : tensor<?x6x8xf32> -> tensor<?x48xf32>
  %o_w = kerf.weight "o.w" : tensor<40x48xf32>
  %o = kerf.linear %flat, %o_w : (tensor<?x48xf32>, tensor<40x48xf32>) -> tensor<?x40xf32>
  return %o : tensor<?x40xf32>
}

// CHECK-LABEL: @plain_rank0
// CHECK: "q.w" slice [0:16][0:40] of [48, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<16x40xf32>) -> tensor<?x16xf32>
// CHECK: "k.w" slice [0:8][0:40] of [16, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: "v.w" slice [0:8][0:40] of [16, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: kerf.attention {{.*}} {group_size = 3 : i64} : tensor<?x2x8xf32>, tensor<?x1x8xf32>
// CHECK: "o.w" slice [0:40][0:16] of [40, 48]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x16xf32>, tensor<40x16xf32>) -> tensor<?x40xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @plain_rank1
// CHECK: "q.w" slice [16:24][0:40] of [48, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: "k.w" slice [0:8][0:40] of [16, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: "v.w" slice [0:8][0:40] of [16, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: kerf.attention {{.*}} {group_size = 3 : i64, head_offset = 2 : i64} : tensor<?x1x8xf32>, tensor<?x1x8xf32>
// CHECK: "o.w" slice [0:40][16:24] of [40, 48]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<40x8xf32>) -> tensor<?x40xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @plain_rank2
// CHECK: "q.w" slice [24:40][0:40] of [48, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<16x40xf32>) -> tensor<?x16xf32>
// CHECK: "k.w" slice [8:16][0:40] of [16, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: "v.w" slice [8:16][0:40] of [16, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: kerf.attention {{.*}} {group_size = 3 : i64} : tensor<?x2x8xf32>, tensor<?x1x8xf32>
// CHECK: "o.w" slice [0:40][24:40] of [40, 48]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x16xf32>, tensor<40x16xf32>) -> tensor<?x40xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @plain_rank3
// CHECK: "q.w" slice [40:48][0:40] of [48, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: "k.w" slice [8:16][0:40] of [16, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: "v.w" slice [8:16][0:40] of [16, 40]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>) -> tensor<?x8xf32>
// CHECK: kerf.attention {{.*}} {group_size = 3 : i64, head_offset = 2 : i64} : tensor<?x1x8xf32>, tensor<?x1x8xf32>
// CHECK: "o.w" slice [0:40][40:48] of [40, 48]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<40x8xf32>) -> tensor<?x40xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

func.func @biased(%x: tensor<?x40xf32>, %at: tensor<?xi32>) -> tensor<?x40xf32> {
  %q_w = kerf.weight "q.w" : tensor<48x40xf32>
  %q_b = kerf.weight "q.b" : tensor<48xf32>
  %q = kerf.linear %x, %q_w, %q_b : (tensor<?x40xf32>, tensor<48x40xf32>, tensor<48xf32>) -> tensor<?x48xf32>
  %k_w = kerf.weight "k.w" : tensor<16x40xf32>
  %k_b = kerf.weight "k.b" : tensor<16xf32>
  %k = kerf.linear %x, %k_w, %k_b : (tensor<?x40xf32>, tensor<16x40xf32>, tensor<16xf32>) -> tensor<?x16xf32>
  %v_w = kerf.weight "v.w" : tensor<16x40xf32>
  %v_b = kerf.weight "v.b" : tensor<16xf32>
  %v = kerf.linear %x, %v_w, %v_b : (tensor<?x40xf32>, tensor<16x40xf32>, tensor<16xf32>) -> tensor<?x16xf32>
  %qh = kerf.reshape %q : tensor<?x48xf32> -> tensor<?x6x8xf32>
  %kh = kerf.reshape %k : tensor<?x16xf32> -> tensor<?x2x8xf32>
  %vh = kerf.reshape %v : tensor<?x16xf32> -> tensor<?x2x8xf32>
  %a = kerf.attention %qh, %kh, %vh causal %at : tensor<?x6x8xf32>, tensor<?x2x8xf32>, tensor<?xi32>
  %flat = kerf.reshape %a : tensor<?x6x8xf32> -> tensor<?x48xf32>
  %o_w = kerf.weight "o.w" : tensor<40x48xf32>
  %o_b = kerf.weight "o.b" : tensor<40xf32>
  %o = kerf.linear %flat, %o_w, %o_b : (tensor<?x48xf32>, tensor<40x48xf32>, tensor<40xf32>) -> tensor<?x40xf32>
  return %o : tensor<?x40xf32>
}

// CHECK-LABEL: @biased_rank0
// CHECK: "q.w" slice [0:16][0:40] of [48, 40]
// CHECK: "q.b" slice [0:16] of [48]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<16x40xf32>, tensor<16xf32>) -> tensor<?x16xf32>
// CHECK: "k.w" slice [0:8][0:40] of [16, 40]
// CHECK: "k.b" slice [0:8] of [16]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: "v.w" slice [0:8][0:40] of [16, 40]
// CHECK: "v.b" slice [0:8] of [16]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: kerf.attention {{.*}} {group_size = 3 : i64} : tensor<?x2x8xf32>, tensor<?x1x8xf32>
// CHECK: "o.w" slice [0:40][0:16] of [40, 48]
// CHECK-NEXT: "o.b" : tensor<40xf32>
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x16xf32>, tensor<40x16xf32>, tensor<40xf32>) -> tensor<?x40xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @biased_rank1
// CHECK: "q.w" slice [16:24][0:40] of [48, 40]
// CHECK: "q.b" slice [16:24] of [48]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: "k.w" slice [0:8][0:40] of [16, 40]
// CHECK: "k.b" slice [0:8] of [16]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: "v.w" slice [0:8][0:40] of [16, 40]
// CHECK: "v.b" slice [0:8] of [16]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: kerf.attention {{.*}} {group_size = 3 : i64, head_offset = 2 : i64} : tensor<?x1x8xf32>, tensor<?x1x8xf32>
// CHECK: "o.w" slice [0:40][16:24] of [40, 48]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<40x8xf32>) -> tensor<?x40xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @biased_rank2
// CHECK: "q.w" slice [24:40][0:40] of [48, 40]
// CHECK: "q.b" slice [24:40] of [48]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<16x40xf32>, tensor<16xf32>) -> tensor<?x16xf32>
// CHECK: "k.w" slice [8:16][0:40] of [16, 40]
// CHECK: "k.b" slice [8:16] of [16]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: "v.w" slice [8:16][0:40] of [16, 40]
// CHECK: "v.b" slice [8:16] of [16]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: kerf.attention {{.*}} {group_size = 3 : i64} : tensor<?x2x8xf32>, tensor<?x1x8xf32>
// CHECK: "o.w" slice [0:40][24:40] of [40, 48]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x16xf32>, tensor<40x16xf32>) -> tensor<?x40xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @biased_rank3
// CHECK: "q.w" slice [40:48][0:40] of [48, 40]
// CHECK: "q.b" slice [40:48] of [48]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: "k.w" slice [8:16][0:40] of [16, 40]
// CHECK: "k.b" slice [8:16] of [16]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: "v.w" slice [8:16][0:40] of [16, 40]
// CHECK: "v.b" slice [8:16] of [16]
// CHECK: kerf.linear {{.*}} : (tensor<?x40xf32>, tensor<8x40xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK: kerf.attention {{.*}} {group_size = 3 : i64, head_offset = 2 : i64} : tensor<?x1x8xf32>, tensor<?x1x8xf32>
// CHECK: "o.w" slice [0:40][40:48] of [40, 48]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<40x8xf32>) -> tensor<?x40xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// The middle rank's queries belong to two groups, so it holds both key/value heads.
// ACROSS-LABEL: @plain_rank1
// ACROSS: "q.w" slice [16:32][0:40]
// ACROSS: "k.w" : tensor<16x40xf32>
// ACROSS: {group_size = 3 : i64, head_offset = 2 : i64} : tensor<?x2x8xf32>, tensor<?x2x8xf32>

// A rank with no heads holds nothing, and adds zeros.
// IDLE-LABEL: @plain_rank6
// IDLE: "k.w" slice [][0:40]
// IDLE: kerf.linear {{.*}} : (tensor<?x0xf32>, tensor<40x0xf32>) -> tensor<?x40xf32>
// IDLE-NEXT: kerf.all_reduce

// Two heads at least: three ranks work, and each holds both key/value heads.
// LEAST-LABEL: @plain_rank0
// LEAST: "q.w" slice [0:16][0:40]
// LEAST: "k.w" : tensor<16x40xf32>
// LEAST-LABEL: @plain_rank3
// LEAST: "q.w" slice [][0:40]

// ONE-LABEL: @plain_rank0
// ONE: "q.w" : tensor<48x40xf32>
