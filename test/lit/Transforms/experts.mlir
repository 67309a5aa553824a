// Five experts, of which a token takes two.
// RUN: kerf-opt %s --kerf-auto-shard='tp=2' --kerf-verify-sharding | FileCheck %s --check-prefix=WIDTH --implicit-check-not=kerf.all_
// RUN: kerf-opt %s --kerf-auto-shard='tp=2 expert-parallel' --kerf-verify-sharding -o %t
// RUN: FileCheck %s --check-prefix=WHOLE --implicit-check-not=kerf.all_ < %t
// RUN: sed 's/dim 1 \[3:5\]/dim 1 [2:4]/' %t | not kerf-opt --kerf-verify-sharding 2>&1 | FileCheck %s --check-prefix=GATES
// RUN: sed 's/kerf.all_reduce \(%[0-9]*\)/kerf.scale \1 by 1.0/' %t | not kerf-opt --kerf-verify-sharding
// RUN: kerf-opt %s --kerf-auto-shard='tp=2 expert-parallel simple-shard' 2>&1 | grep 'expert-parallel is ignored'

!x = tensor<?x4xf32>
!gates = tensor<?x5xf32>
!each = tensor<?x5x6xf32>
func.func @main(%x: !x) -> !x {
  %router = kerf.weight "router" : tensor<5x4xf32>
  %logits = kerf.linear %x, %router : (!x, tensor<5x4xf32>) -> !gates
  %gates = kerf.route %logits top 2 : !gates
  %up = kerf.weight "up.{}" {stacked} : tensor<5x6x4xf32>
  %0 = kerf.dispatch %x, %up by %gates : (!x, tensor<5x6x4xf32>, !gates) -> !each
  %1 = kerf.activation silu %0 : !each
  %down = kerf.weight "down.{}" {stacked} : tensor<5x4x6xf32>
  %2 = kerf.combine %1, %down by %gates : (!each, tensor<5x4x6xf32>, !gates) -> !x
  return %2 : !x
}

// WIDTH: #kerf.block<moe, column_row
// WIDTH: kerf.all_reduce
// WIDTH-LABEL: @main_rank1
// WIDTH: "router" : tensor<5x4xf32>
// WIDTH: "up.{}" slice [0:5][3:6][0:4]
// WIDTH: "down.{}" slice [0:5][0:4][3:6]
// WIDTH: kerf.all_reduce

// WHOLE: #kerf.block<moe, expert_parallel
// WHOLE: kerf.all_reduce
// WHOLE-LABEL: @main_rank1
// WHOLE: %[[OWN:.*]] = kerf.slice {{.*}} dim 1 [3:5]
// WHOLE: "up.{}" slice [3:5][0:6][0:4]
// WHOLE: kerf.combine {{.*}} by %[[OWN]]
// WHOLE-NEXT: kerf.all_reduce

// GATES: 'kerf.dispatch' on rank 1: pairs up.{}[3..4, :, :] with {{.*}}[:, 2..3], which do not line up
