// Each pass alone, through printed IR, on stacked q, k and v beside a parallel MLP.
// RUN: kerf-opt %s --kerf-detect-patterns -o %t.detected
// RUN: FileCheck %s --check-prefix=DETECT < %t.detected
// RUN: kerf-opt %t.detected --kerf-plan='tp=2' -o %t.planned
// RUN: FileCheck %s --check-prefix=PLAN < %t.planned
// RUN: kerf-opt %t.planned --kerf-insert-collectives -o %t.sharded
// RUN: FileCheck %s --check-prefix=COLLECT --implicit-check-not=kerf.all_ < %t.sharded
// RUN: kerf-opt %t.sharded --kerf-partition -o %t.ranks
// RUN: FileCheck %s --check-prefix=RANKS --implicit-check-not=kerf.layouts < %t.ranks
// RUN: kerf-opt %s --kerf-auto-shard='tp=2' | diff - %t.ranks

// RUN: not kerf-opt %s --kerf-plan 2>&1 | grep '@f needs --kerf-detect-patterns before'
// RUN: not kerf-opt %t.detected --kerf-insert-collectives 2>&1 | grep '@f needs --kerf-plan before'
// RUN: not kerf-opt %t.planned --kerf-partition 2>&1 | grep '@f needs --kerf-insert-collectives'
// RUN: not kerf-opt %t.ranks --kerf-auto-shard 2>&1 | grep '@f_rank0 is already sharded'
// RUN: not kerf-opt %s --kerf-auto-shard='tp=0' 2>&1 | grep 'tp must be from 1 to 4096, not 0'
// RUN: not kerf-opt %s --kerf-auto-shard='min-local-size=0' 2>&1 | grep 'min-local-size must be'

!x = tensor<?x16xf32>
func.func @f(%x: !x, %at: tensor<?xi32>) -> !x {
  %qkv_w = kerf.weight "qkv" : tensor<16x40xf32>
  %qkv = kerf.linear %x, %qkv_w transposed : (!x, tensor<16x40xf32>) -> tensor<?x40xf32>
  %heads = kerf.reshape %qkv : tensor<?x40xf32> -> tensor<?x5x8xf32>
  %q, %k, %v = kerf.split %heads dim 1 : tensor<?x5x8xf32> -> tensor<?x3x8xf32>, tensor<?x1x8xf32>, tensor<?x1x8xf32>
  %a = kerf.attention %q, %k, %v causal %at : tensor<?x3x8xf32>, tensor<?x1x8xf32>, tensor<?xi32>
  %flat = kerf.reshape %a : tensor<?x3x8xf32> -> tensor<?x24xf32>
  %o_w = kerf.weight "o" : tensor<16x24xf32>
  %o = kerf.linear %flat, %o_w : (tensor<?x24xf32>, tensor<16x24xf32>) -> !x
  %first = kerf.add %x, %o : !x
  %mlp_w = kerf.weight "mlp" : tensor<6x16xf32>
  %up = kerf.linear %x, %mlp_w : (!x, tensor<6x16xf32>) -> tensor<?x6xf32>
  %down = kerf.linear %up, %mlp_w transposed : (tensor<?x6xf32>, tensor<6x16xf32>) -> !x
  %second = kerf.add %first, %down : !x
  return %second : !x
}

// DETECT: #kerf.block<attention, column_row, axes = [<units = 3, unit_size = 8, heads = 3>, <units = 1, unit_size = 8, kv_heads = 1, leader = 0>]>
// DETECT-SAME: #kerf.block<mlp, column_row, axes = [<units = 6, unit_size = 1>]>
// DETECT: transposed {kerf.block = 0 : i64, kerf.cuts = [#kerf.replicated, #kerf.cut<dim 1: axes[0, 1, 1] strides[8, 8, 8]>,

// PLAN: deals = [<dim 0: [0:2], [2:3]>, <dim 0: [0:1], [0:1]>]
// PLAN-SAME: kerf.mesh = {tp = 2 : i64}
// PLAN: transposed {kerf.layouts = [#kerf.replicated, #kerf.split<dim 1: [0:16, 24:40], [16:40]>,
// PLAN: kerf.linear {{.*}}#kerf.split<dim 1: [0:16], [16:24]>, #kerf.partial]

// The two branches share one all-reduce, and only the first rank adds the residual.
// COLLECT-LABEL: @f_sharded
// COLLECT: kerf.reshard %arg0 {kerf.layouts = [#kerf.replicated, #kerf.partial]}
// COLLECT-COUNT-2: kerf.add {{.*}} [#kerf.partial, #kerf.partial, #kerf.partial]
// COLLECT-NEXT: kerf.all_reduce

// RANKS-LABEL: func.func @f(
// RANKS: kerf.weight "qkv" : tensor<16x40xf32>
// RANKS-LABEL: @f_rank0
// RANKS-SAME: kerf.mesh = {tp = 2 : i64}, kerf.original = @f, kerf.rank = 0
// RANKS: "qkv" slice [0:16][0:16, 24:40] of [16, 40] : tensor<16x32xf32>
// RANKS: kerf.add %arg0,
// RANKS-LABEL: @f_rank1
// RANKS: "qkv" slice [0:16][16:40]
// RANKS: {group_size = 3 : i64, head_offset = 2 : i64}
// RANKS-NOT: kerf.add %arg0,
// RANKS-COUNT-1: "mlp" slice [3:6][0:16]
// RANKS-NOT: kerf.weight
// RANKS: kerf.add
// RANKS-NEXT: kerf.all_reduce
