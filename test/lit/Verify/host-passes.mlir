// After CSE, a sum that the ranks leave partial has a second reader in the original.
// RUN: kerf-opt %s --kerf-auto-shard='tp=3' -cse --kerf-verify-sharding | FileCheck %s

// CHECK-LABEL: @f_rank1
// CHECK-COUNT-2: kerf.all_reduce
!x = tensor<?x8xf32>
!w = tensor<8x8xf32>
func.func @f(%x: !x, %a: !w, %b: !w) -> !x {
  %0 = kerf.linear %x, %a : (!x, !w) -> !x
  %1 = kerf.linear %0, %b : (!x, !w) -> !x
  %2 = kerf.linear %x, %a : (!x, !w) -> !x
  %3 = kerf.linear %2, %b : (!x, !w) -> !x
  %4 = kerf.linear %x, %b : (!x, !w) -> !x
  %5 = kerf.linear %4, %a : (!x, !w) -> !x
  %first = kerf.add %1, %x : !x
  %second = kerf.add %3, %x : !x
  %sum = kerf.add %first, %5 : !x
  %y = kerf.mul %sum, %second : !x
  return %y : !x
}
