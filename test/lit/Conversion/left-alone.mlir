// What merging and fusing must not touch.
// RUN: kerf-opt %s --kerf-merge-linears --kerf-fuse-kernels | FileCheck %s

!x = !kerf_rt.buffer<8 x f32>
!w = tensor<8x8xf32>

// The table is also the embedding's, so only the other two become one product.
// CHECK-LABEL: @shared_weight
// CHECK: %[[X:[0-9]+]] = kerf_rt.embed %[[TABLE:[0-9]+]]
// CHECK-NEXT: kerf_rt.linear %[[X]], %[[TABLE]] : {{.*}} -> !kerf_rt.buffer<8 x f32>
// CHECK-NEXT: kerf_rt.linear %[[X]], {{.*}} -> !kerf_rt.buffer<16 x f32>
// CHECK-NOT: kerf_rt.linear
func.func @shared_weight() -> !x {
  %w0 = kerf.weight "table" : !w
  %w1 = kerf.weight "a" : !w
  %w2 = kerf.weight "b" : !w
  %p0 = kerf_rt.pack %w0 {first_rows = array<i64: 0>, transposed = array<i1: false>} : (!w) -> !w
  %p1 = kerf_rt.pack %w1 {first_rows = array<i64: 0>, transposed = array<i1: false>} : (!w) -> !w
  %p2 = kerf_rt.pack %w2 {first_rows = array<i64: 0>, transposed = array<i1: false>} : (!w) -> !w
  %x = kerf_rt.embed %p0 {first_row = 0 : i64} : (!w) -> !x
  %0 = kerf_rt.linear %x, %p0 : (!x, !w) -> !x
  %1 = kerf_rt.linear %x, %p1 : (!x, !w) -> !x
  %2 = kerf_rt.linear %x, %p2 : (!x, !w) -> !x
  %3 = kerf_rt.elementwise %0, %1 : (!x, !x) -> !x
  %4 = kerf_rt.elementwise %3, %2 : (!x, !x) -> !x
  return %4 : !x
}

// Codes merge only with codes whose scales have the same blocks.
// CHECK-LABEL: @mixed_quantizations
// CHECK: %[[X:[0-9]+]] = kerf_rt.embed
// CHECK-NEXT: kerf_rt.linear %[[X]], {{.*}} -> !kerf_rt.buffer<8 x f32>
// CHECK-NEXT: kerf_rt.linear %[[X]], {{.*}} -> !kerf_rt.buffer<8 x f32>
// CHECK-NEXT: kerf_rt.linear %[[X]], {{.*}} -> !kerf_rt.buffer<16 x f32>
// CHECK-NOT: kerf_rt.linear
#coarse = #kerf.block_scaled<f8E4M3FN, [8, 8], "_scale">
#fine = #kerf.block_scaled<f8E4M3FN, [4, 4], "_scale">
func.func @mixed_quantizations() -> !kerf_rt.buffer<32 x f32> {
  %table = kerf.weight "table" : !w
  %w0 = kerf.weight "plain" : !w
  %w1 = kerf.weight "coarse" {quantization = #coarse} : !w
  %w2 = kerf.weight "fine" {quantization = #fine} : !w
  %w3 = kerf.weight "also_fine" {quantization = #fine} : !w
  %p = kerf_rt.pack %table {first_rows = array<i64: 0>, transposed = array<i1: false>} : (!w) -> !w
  %p0 = kerf_rt.pack %w0 {first_rows = array<i64: 0>, transposed = array<i1: false>} : (!w) -> !w
  %p1 = kerf_rt.pack %w1 {first_rows = array<i64: 0>, quantized, transposed = array<i1: false>}
      : (!w) -> !w
  %p2 = kerf_rt.pack %w2 {first_rows = array<i64: 0>, quantized, transposed = array<i1: false>}
      : (!w) -> !w
  %p3 = kerf_rt.pack %w3 {first_rows = array<i64: 0>, quantized, transposed = array<i1: false>}
      : (!w) -> !w
  %x = kerf_rt.embed %p {first_row = 0 : i64} : (!w) -> !x
  %0 = kerf_rt.linear %x, %p0 : (!x, !w) -> !x
  %1 = kerf_rt.linear %x, %p1 : (!x, !w) -> !x
  %2 = kerf_rt.linear %x, %p2 : (!x, !w) -> !x
  %3 = kerf_rt.linear %x, %p3 : (!x, !w) -> !x
  %all = kerf_rt.concat %0, %1, %2, %3 : (!x, !x, !x, !x) -> !kerf_rt.buffer<32 x f32>
  return %all : !kerf_rt.buffer<32 x f32>
}

// Only an all-reduce whose one reader is the next kernel may be fused.
// CHECK-LABEL: @all_reduces
// CHECK: kerf_rt.all_reduce %{{[0-9]+}} {fused}
// CHECK-COUNT-2: kerf_rt.all_reduce %{{[a-z_0-9]+}} :
func.func @all_reduces() -> !x {
  %w = kerf.weight "table" : !w
  %g = kerf.weight "gain" : tensor<8xf32>
  %p = kerf_rt.pack %w {first_rows = array<i64: 0>, transposed = array<i1: false>} : (!w) -> !w
  %gain = kerf_rt.pack %g {first_rows = array<i64: 0>, transposed = array<i1: false>}
      : (tensor<8xf32>) -> tensor<8xf32>
  %x = kerf_rt.embed %p {first_row = 0 : i64} : (!w) -> !x

  %direct = kerf_rt.all_reduce %x : (!x) -> !x
  %sum0 = kerf_rt.elementwise %direct, %x : (!x, !x) -> !x
  %norm0 = kerf_rt.norm %sum0[%gain] {epsilon = 1.0e-6 : f32, size = 8 : i64}
      : (!x, tensor<8xf32>) -> !x

  %read_twice = kerf_rt.all_reduce %norm0 : (!x) -> !x
  %sum1 = kerf_rt.elementwise %read_twice, %x : (!x, !x) -> !x
  %norm1 = kerf_rt.norm %sum1[%gain] {epsilon = 1.0e-6 : f32, size = 8 : i64}
      : (!x, tensor<8xf32>) -> !x

  %waiting = kerf_rt.all_reduce %norm1 : (!x) -> !x
  %between = kerf_rt.linear %read_twice, %p : (!x, !w) -> !x
  %sum2 = kerf_rt.elementwise %waiting, %between : (!x, !x) -> !x
  %norm2 = kerf_rt.norm %sum2[%gain] {epsilon = 1.0e-6 : f32, size = 8 : i64}
      : (!x, tensor<8xf32>) -> !x
  return %norm2 : !x
}
