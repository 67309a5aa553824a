// RUN: kerf-opt %s --kerf-auto-shard=tp=2 --kerf-verify-sharding | FileCheck %s

// The second bias is a partial sum, so it is reduced before the first rank adds it.
// CHECK-LABEL: @residual_rank0
// CHECK: %[[SUM:.*]] = kerf.all_reduce
// CHECK: kerf.linear %[[SUM]]
// CHECK-NEXT: kerf.linear %{{.*}}, %{{.*}}, %[[SUM]]
!x = tensor<8xf32>
!inner = tensor<20xf32>
func.func @residual(%x: !x, %up: tensor<20x8xf32>, %down: tensor<8x20xf32>) -> !x {
  %0 = kerf.linear %x, %up : (!x, tensor<20x8xf32>) -> !inner
  %1 = kerf.linear %0, %down, %x : (!inner, tensor<8x20xf32>, !x) -> !x
  %2 = kerf.linear %1, %up : (!x, tensor<20x8xf32>) -> !inner
  %3 = kerf.linear %2, %down, %1 : (!inner, tensor<8x20xf32>, !x) -> !x
  return %3 : !x
}
