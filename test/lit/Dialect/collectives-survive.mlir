// A rank that lost a collective would leave the others waiting.
// RUN: kerf-opt %s --cse --canonicalize | FileCheck %s

// CHECK-COUNT-2: kerf.all_reduce
// CHECK-NEXT: kerf.all_gather
// CHECK-NEXT: kerf.reduce_scatter
// CHECK-NEXT: return
func.func @unused(%x: tensor<?x8xf32>) {
  %0 = kerf.all_reduce %x : tensor<?x8xf32>
  %1 = kerf.all_reduce %x : tensor<?x8xf32>
  %2 = kerf.all_gather %x dim 1 counts [5, 3] : tensor<?x8xf32> -> tensor<?x8xf32>
  %3 = kerf.reduce_scatter %x dim 1 counts [8, 0] : tensor<?x8xf32> -> tensor<?x8xf32>
  %4 = kerf.scale %x by 2.0 : tensor<?x8xf32>
  return
}
