// kerf-compile plans beside the verifier, so it checks first that the ranks have one mesh.
// RUN: kerf-opt %s --kerf-auto-shard='tp=2 dp=2' | sed '/@main_rank0/s/dp = 2/dp = 1/' > %t.mlir
// RUN: not kerf-compile %t.mlir 2>&1 | FileCheck %s
// RUN: not kerf-compile %t.mlir --no-verify 2>&1 | FileCheck %s

// CHECK: has the mesh tp=2 for rank 0, and tp=2,dp=2 for rank 1
func.func @main(%ids: tensor<?xi32>) -> tensor<?x8xf32> {
  %table = kerf.weight "table" : tensor<8x8xf32>
  %x = kerf.embedding %table[%ids] : (tensor<8x8xf32>, tensor<?xi32>) -> tensor<?x8xf32>
  return %x : tensor<?x8xf32>
}
