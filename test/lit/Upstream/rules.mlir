// Ops of other dialects that are not raised.
// DEFINE: %{shard} = kerf-opt %s --split-input-file --kerf-auto-shard=tp=2
// RUN: kerf-opt %s --split-input-file --kerf-print-rules 2>&1 >/dev/null | FileCheck %s --check-prefix=RULES
// RUN: %{shard} --kerf-verify-sharding --verify-diagnostics | FileCheck %s
// The verifier notices a rank that reads other features of the gains, or runs another body.
// RUN: %{shard} | sed '/@gated_rank1/,$s/%arg2 dim 0 .3:6./%arg2 dim 0 [2:5]/' \
// RUN:   | not kerf-opt --split-input-file --kerf-verify-sharding 2>&1 | grep "'linalg.generic'.*rank 1"
// RUN: %{shard} | sed '/@gated_rank1/,$s/math.atan2/math.powf/' \
// RUN:   | not kerf-opt --split-input-file --kerf-verify-sharding 2>&1 | grep "'linalg.generic'.*rank 1"

// RULES: remark: (a b) -> (a b) where a=5 b=6
// RULES: remark: (a b), (b), (a b) -> (a b) where a=5:whole b=6
// CHECK-LABEL: @gated_rank1(
// CHECK-NOT: kerf.all_gather
// CHECK: math.cbrt {{.*}} tensor<5x3xf32>
// CHECK: linalg.generic {{.*}} outs({{.*}} : tensor<5x3xf32>)
// CHECK-NOT: kerf.all_gather
// CHECK: kerf.all_reduce
func.func @gated(%x: tensor<5x4xf32>, %up: tensor<6x4xf32>, %gains: tensor<6xf32>, %down: tensor<4x6xf32>) -> tensor<5x4xf32> {
  %0 = kerf.linear %x, %up : (tensor<5x4xf32>, tensor<6x4xf32>) -> tensor<5x6xf32>
  %1 = math.cbrt %0 : tensor<5x6xf32>
  %empty = tensor.empty() : tensor<5x6xf32>
  %2 = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>],
                       iterator_types = ["parallel", "parallel"]}
      ins(%1, %gains : tensor<5x6xf32>, tensor<6xf32>) outs(%empty : tensor<5x6xf32>) {
  ^bb0(%a: f32, %gain: f32, %out: f32):
    %i = linalg.index 0 : index
    %n = arith.index_cast %i : index to i32
    %y = math.atan2 %a, %gain : f32
    %z = math.fpowi %y, %n : f32, i32
    linalg.yield %z : f32
  } -> tensor<5x6xf32>
  %3 = kerf.linear %2, %down : (tensor<5x6xf32>, tensor<4x6xf32>) -> tensor<5x4xf32>
  return %3 : tensor<5x4xf32>
}

// -----

// RULES: remark: (a c), (c b), (a b) -> (a b) where a=5 b=6 c=4:whole
func.func @unraised(%x: tensor<5x4xf32>, %w: tensor<4x6xf32>, %init: tensor<5x6xf32>) -> tensor<5x6xf32> {
  %0 = math.exp %x : tensor<5x4xf32>
  // expected-warning@+1 {{nothing is split, so each of the 2 ranks does all the work: 'linalg.matmul' is in the way}}
  %1 = linalg.matmul ins(%0, %w : tensor<5x4xf32>, tensor<4x6xf32>) outs(%init : tensor<5x6xf32>) -> tensor<5x6xf32>
  return %1 : tensor<5x6xf32>
}
