// DEFINE: %{lower} = kerf-opt %s --split-input-file --kerf-auto-shard=tp=3 --kerf-extract-rank=rank=2 --kerf-to-linalg
// RUN: %{lower} --verify-diagnostics | FileCheck %s --implicit-check-not=kerf.
// RUN: %{lower} --verify-diagnostics | mlir-opt --split-input-file --one-shot-bufferize=bufferize-function-boundaries

// CHECK-DAG: func.func private @kerf_all_reduce(i32, i32, memref<?xf32>) attributes {llvm.emit_c_interface}
// CHECK-DAG: func.func private @kerf_all_gather(i32, i32, memref<?xf32>, memref<?xf32>, memref<?xi64>)
// CHECK-LABEL: func.func @main_rank2(
// CHECK-SAME: tensor<?x4xbf16> {io.name = "x"}
// CHECK-SAME: tensor<2x2x4xbf16> {slice.dim = 0 : i64, slice.of = tensor<6x2x4xbf16>, slice.ranges = array<i64: 4, 6>}
// CHECK-SAME: tensor<4x4xbf16> {weight.names = ["down"], weight.ranges = [array<i64: 0, 4>, array<i64: 8, 12>], weight.shape = array<i64: 4, 12>}
// CHECK: call @kerf_all_reduce
// CHECK: call @kerf_all_gather
func.func @main(%x: tensor<?x4xbf16> {kerf.name = "x"}, %heads: tensor<6x2x4xbf16>) -> tensor<?x2xbf16> {
  %up = kerf.reshape %heads : tensor<6x2x4xbf16> -> tensor<12x4xbf16>
  %down = kerf.weight "down" : tensor<4x12xbf16>
  %head = kerf.weight "head" : tensor<2x4xbf16>
  %0 = kerf.linear %x, %up : (tensor<?x4xbf16>, tensor<12x4xbf16>) -> tensor<?x12xbf16>
  %1 = kerf.activation gelu %0 : tensor<?x12xbf16>
  %2 = kerf.linear %1, %down : (tensor<?x12xbf16>, tensor<4x12xbf16>) -> tensor<?x4xbf16>
  %3 = kerf.layer_norm %2 epsilon 1.0e-5 : tensor<?x4xbf16>
  // expected-remark@+2 {{simple shard}}
  // expected-note@+2 {{the op in the way}}
  %4 = kerf.linear %3, %head : (tensor<?x4xbf16>, tensor<2x4xbf16>) -> tensor<?x2xbf16>
  return %4 : tensor<?x2xbf16>
}

// -----

func.func @codes(%x: tensor<?x4xf32>) -> tensor<?x6xf32> {
  // expected-error@+1 {{is quantised, and upstream's dialects would take it as floats}}
  %w = kerf.weight "w" {quantization = #kerf.block_scaled<f8E4M3FN, [128, 128], "_scale_inv">} : tensor<6x4xf32>
  // expected-remark@+2 {{simple shard}}
  // expected-note@+2 {{the op in the way}}
  %0 = kerf.linear %x, %w : (tensor<?x4xf32>, tensor<6x4xf32>) -> tensor<?x6xf32>
  return %0 : tensor<?x6xf32>
}
