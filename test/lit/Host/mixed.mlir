// Several functions, other dialects, and weights as arguments and constants.
// DEFINE: %{shard} = --kerf-auto-shard='tp=2'
// DEFINE: %{upstream} = -inline -canonicalize -cse -symbol-dce
// RUN: kerf-opt %s %{shard} --kerf-verify-sharding --kerf-extract-rank='rank=1' | FileCheck %s
// RUN: kerf-opt %s %{upstream} %{shard} --kerf-verify-sharding | FileCheck %s --check-prefix=BEFORE
// RUN: kerf-opt %s %{shard} %{upstream} --kerf-verify-sharding | FileCheck %s --check-prefix=AFTER
// RUN: not kerf-opt %s %{shard} --kerf-extract-rank='rank=2' 2>&1 | grep 'no function of rank 2'
// RUN: not kerf-compile %s -o %t 2>&1 | FileCheck %s --check-prefix=BUNDLE

!x = tensor<?x2xf32>
!h = tensor<?x4xf32>

// The callee stays, since the rank's @main calls it.
// CHECK: func.func private @mlp(
// CHECK-LABEL: func.func @mlp_rank1(
// CHECK-SAME: tensor<2x2xf32> {kerf.part = {dim = 1 : i64, of = tensor<2x4xf32>, ranges = #kerf<ranges[2:4]>}}
// CHECK: arith.constant dense<{{\[\[}}5.0{{.*}}, 6.0{{.*}}], [7.0{{.*}}, 8.0{{.*}}]]> : tensor<2x2xf32>
// CHECK: kerf.all_reduce
func.func private @mlp(%x: !x, %down: tensor<2x4xf32>) -> !x {
  %up = arith.constant dense<[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]]> : tensor<4x2xf32>
  %0 = kerf.linear %x, %up : (!x, tensor<4x2xf32>) -> !h
  %1 = kerf.activation relu %0 : !h
  %2 = kerf.linear %1, %down : (!h, tensor<2x4xf32>) -> !x
  return %2 : !x
}

func.func private @log(!x)

// The weight is used in two ways, so it stays whole. So does the product in the region.
// CHECK-NOT: func.func @main(
// CHECK-LABEL: func.func @main_rank1(
// CHECK-SAME: %arg1: tensor<2x4xf32>,
// CHECK: call @mlp(
// CHECK: kerf.all_gather
// CHECK: scf.if
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x4xf32>, tensor<2x4xf32>)

// BEFORE-LABEL: func.func @main_rank1(
// BEFORE: kerf.all_reduce
// BEFORE: call @log
// BEFORE-COUNT-2: kerf.all_gather

// AFTER-LABEL: func.func @main_rank1(
// AFTER-NOT: call @mlp
// AFTER: call @log
// AFTER-COUNT-2: kerf.all_gather

// BUNDLE: a bundle can hold only the kerf dialect's ops, and not these:
// BUNDLE-NEXT: func.call
// BUNDLE: scf.if
func.func @main(%x: !x, %w: tensor<2x4xf32>, %flag: i1) -> !x {
  %0 = func.call @mlp(%x, %w) : (!x, tensor<2x4xf32>) -> !x
  func.call @log(%0) : (!x) -> ()
  %1 = math.tanh %0 : !x
  %2 = kerf.linear %1, %w transposed : (!x, tensor<2x4xf32>) -> !h
  %3 = math.sin %2 : !h
  %4 = scf.if %flag -> !x {
    %5 = kerf.linear %3, %w : (!h, tensor<2x4xf32>) -> !x
    scf.yield %5 : !x
  } else {
    scf.yield %x : !x
  }
  %6 = kerf.linear %3, %w : (!h, tensor<2x4xf32>) -> !x
  %7 = kerf.mul %4, %6 : !x
  return %7 : !x
}
