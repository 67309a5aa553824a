// Six query heads on two key/value heads and three ranks: rank 1 shares a head with each of the
// others. The first projection is frozen, and nothing before it is trained.
// RUN: kerf-opt %s --kerf-auto-shard='tp=3' --kerf-sink-gathers --kerf-derive-gradients='replicas=2' --kerf-verify-sharding --mlir-print-local-scope -o %t
// RUN: FileCheck %s < %t
// RUN: kerf-translate --export-training 1 < %t | FileCheck %s --check-prefix=JSON

// CHECK-LABEL: func.func @main(
// CHECK-SAME: <"frozen", ranks = [0, 3], summed = false
// CHECK-SAME: <"gain", ranks = [0, 1, 2, 3, 4, 5], summed = true
// CHECK-SAME: <"k", ranks = [0, 1, 3, 4], summed = true, ranges = {{\[}}[0:4], [0:8]]>
// CHECK-SAME: <"k", ranks = [1, 2, 4, 5], summed = true, ranges = {{\[}}[4:8], [0:8]]>
// CHECK-LABEL: @main_rank0
// CHECK: kerf.all_gather
// CHECK-NOT: kerf.backward
// CHECK: kerf.all_reduce {{.*}}kerf.backward = "all_reduce"
// CHECK: kerf.activation tanh {{.*}} tensor<?x3xf32>
// CHECK-NEXT: kerf.all_gather {{.*}}kerf.backward = "reduce_scatter"
// CHECK-NEXT: kerf.foreign "cross_entropy"

// JSON: "backward":{{\[\[}}{"collective":"reduce_scatter","axis":"tp","at":"the loss"},{"collective":"all_reduce"

// DEFINE: %{verify} = not kerf-opt --kerf-verify-sharding 2>&1 | grep -F
// Sums that are missing.
// RUN: sed 's/ranks = \[0, 1, 3, 4\]/ranks = [0, 3, 4]/' %t | %{verify} 'on rank 1: the sum of the gradient of k[0..3, 0..7] lacks rank 1'
// RUN: sed 's/ranks = \[0, 1, 3, 4\]/ranks = [0, 1]/' %t | %{verify} 'lacks rank 3'
// RUN: sed 's/4, 5\], summed = true, ranges = \[\[0:8\]\]/4, 5], summed = false, ranges = [[0:8]]/' %t | %{verify} '8 elements of the gradient of gain[0..7] are in no sum'
// RUN: sed 's/ {kerf.backward = "all_reduce"}//' %t | %{verify} 'the backward pass needs all_reduce here, but has nothing'
// RUN: sed '0,/ {kerf.backward = "all_reduce"}/s///' %t | %{verify} 'with a backward pass'
// RUN: sed 's/ {kerf.backward = "all_reduce"}//' %t | not kerf-translate --export-training 0 2>&1 | grep 'needs all_reduce'
// Sums that are done twice.
// RUN: sed 's/ranks = \[0, 1, 3, 4\]/ranks = [0, 1, 1, 3, 4]/' %t | %{verify} 'adds rank 1 twice to the gradient of k[0..3, 0..7]'
// RUN: sed 's/ranks = \[1, 2, 4, 5\], summed = true, ranges = \[\[4:8\]/ranks = [1, 2, 4, 5], summed = true, ranges = [[2:8]/' %t | %{verify} 'sums the gradient of k[2..3, 0..7] twice'
// RUN: sed 's/kerf.backward = "reduce_scatter"/kerf.backward = "all_reduce"/' %t | %{verify} 'needs reduce_scatter here, but has all_reduce'

// RUN: not kerf-opt %s --kerf-derive-gradients 2>&1 | grep 'need the rank functions'
// RUN: not kerf-translate --export-training 0 < %s 2>&1 | grep 'been through --kerf-derive-gradients'
// RUN: sed 's/attributes {kerf.trained.*}//' %s > %t.mlir && not kerf-compile %t.mlir -o %t.bundle 2>&1 | grep kerf.foreign

func.func @main(%x: tensor<?x8xf32>, %labels: tensor<?xi64>) -> tensor<f32>
    attributes {kerf.trained = ["gain", "q", "k", "o", "head"]} {
  %frozen = kerf.weight "frozen" : tensor<8x8xf32>
  %gain = kerf.weight "gain" : tensor<8xf32>
  %wq = kerf.weight "q" : tensor<24x8xf32>
  %wk = kerf.weight "k" : tensor<8x8xf32>
  %wo = kerf.weight "o" : tensor<8x24xf32>
  %head = kerf.weight "head" : tensor<9x8xf32>
  %0 = kerf.linear %x, %frozen : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
  %1 = kerf.layer_norm %0, %gain epsilon 1.0e-5 : tensor<?x8xf32>, tensor<8xf32>
  %2 = kerf.linear %1, %wq : (tensor<?x8xf32>, tensor<24x8xf32>) -> tensor<?x24xf32>
  %3 = kerf.linear %1, %wk : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
  %q = kerf.reshape %2 : tensor<?x24xf32> -> tensor<?x6x4xf32>
  %k = kerf.reshape %3 : tensor<?x8xf32> -> tensor<?x2x4xf32>
  %4 = kerf.attention %q, %k, %k causal %labels : tensor<?x6x4xf32>, tensor<?x2x4xf32>, tensor<?xi64>
  %5 = kerf.reshape %4 : tensor<?x6x4xf32> -> tensor<?x24xf32>
  %6 = kerf.linear %5, %wo : (tensor<?x24xf32>, tensor<8x24xf32>) -> tensor<?x8xf32>
  %7 = kerf.linear %6, %head : (tensor<?x8xf32>, tensor<9x8xf32>) -> tensor<?x9xf32>
  %8 = kerf.activation tanh %7 : tensor<?x9xf32>
  %loss = kerf.foreign "cross_entropy" id 0 (%8, %labels) {loss} : (tensor<?x9xf32>, tensor<?xi64>) -> tensor<f32>
  return %loss : tensor<f32>
}
