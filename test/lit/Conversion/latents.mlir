// For the CPU, the linears around a latent attention become part of its kernel.
// RUN: kerf-opt %s --kerf-auto-shard='tp=2' --kerf-lower | FileCheck %s
// RUN: kerf-opt %s --kerf-auto-shard='tp=2' --kerf-lower=target=cuda | FileCheck %s --check-prefix=APART
// RUN: sed 's/{scale/{window = 4, scale/' %s | kerf-opt --kerf-auto-shard='tp=2' --kerf-lower | FileCheck %s --check-prefix=APART

// CHECK-LABEL: @main_rank0
// CHECK-NOT: kerf_rt.experts
// CHECK: kerf_rt.attention {{.*}} through({{.*}} tensor<2x8x3xf32>, tensor<2x3x8xf32>, tensor<2x5x8xf32>) -> !kerf_rt.buffer<10 x f32
// CHECK-NOT: kerf_rt.experts

// APART-LABEL: @main_rank0
// APART: kerf_rt.experts
// APART: kerf_rt.attention
// APART: kerf_rt.experts
func.func @main(%ids: tensor<?xi32>, %positions: tensor<?xi32>) -> tensor<?x8xf32> {
  %table = kerf.weight "table" : tensor<8x8xf32>
  %toQueries = kerf.weight "q" : tensor<12x8xf32>
  %toHeads = kerf.weight "kv" : tensor<32x8xf32>
  %toLogits = kerf.weight "o" : tensor<8x20xf32>
  %x = kerf.embedding %table[%ids] : (tensor<8x8xf32>, tensor<?xi32>) -> tensor<?x8xf32>
  %flat = kerf.linear %x, %toQueries : (tensor<?x8xf32>, tensor<12x8xf32>) -> tensor<?x12xf32>
  %q = kerf.reshape %flat : tensor<?x12xf32> -> tensor<?x4x3xf32>
  %folded = kerf.head_linear %q, %toHeads transposed : (tensor<?x4x3xf32>, tensor<32x8xf32>) -> tensor<?x4x8xf32>
  %latent = kerf.reshape %x : tensor<?x8xf32> -> tensor<?x1x8xf32>
  %mixed = kerf.attention %folded, %latent, %latent causal %positions {scale = 0.5 : f32} : tensor<?x4x8xf32>, tensor<?x1x8xf32>, tensor<?xi32>
  %values = kerf.head_linear %mixed, %toHeads {first_row = 3} : (tensor<?x4x8xf32>, tensor<32x8xf32>) -> tensor<?x4x5xf32>
  %joined = kerf.reshape %values : tensor<?x4x5xf32> -> tensor<?x20xf32>
  %logits = kerf.linear %joined, %toLogits : (tensor<?x20xf32>, tensor<8x20xf32>) -> tensor<?x8xf32>
  return %logits : tensor<?x8xf32>
}
