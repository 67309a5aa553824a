// RUN: kerf-opt %s --split-input-file --kerf-raise --verify-diagnostics | FileCheck %s
// RUN: kerf-opt %s --split-input-file --kerf-raise --kerf-auto-shard=tp=2 --kerf-verify-sharding \
// RUN:   --kerf-extract-rank=rank=1 2>/dev/null | FileCheck %s --check-prefix=RANK

// A rank takes the same part of each layer's weights.
// CHECK-LABEL: @layers(
// CHECK-COUNT-4: kerf.linear
// CHECK-NOT: scf.for
// RANK-LABEL: @layers_rank1(
// RANK-SAME: tensor<2x8x10xf32> {kerf.part = {dim = 2 : i64, of = tensor<2x8x20xf32>, ranges = #kerf<ranges[10:20]>}}
// RANK-SAME: tensor<2x10x8xf32> {kerf.part = {dim = 1 : i64
// RANK-COUNT-2: kerf.all_reduce
!x = tensor<4x8xf32>
!inner = tensor<4x20xf32>
func.func @layers(%x: !x, %ups: tensor<2x8x20xf32>, %downs: tensor<2x20x8xf32>) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zeros = arith.constant dense<0.0> : !inner
  %y = scf.for %n = %c0 to %c2 step %c1 iter_args(%h = %x) -> !x {
    %back = arith.subi %c1, %n : index
    %up = tensor.extract_slice %ups[%n, 0, 0] [1, 8, 20] [1, 1, 1] : tensor<2x8x20xf32> to tensor<8x20xf32>
    %down = tensor.extract_slice %downs[%back, 0, 0] [1, 20, 8] [1, 1, 1] : tensor<2x20x8xf32> to tensor<20x8xf32>
    %0 = linalg.matmul ins(%h, %up : !x, tensor<8x20xf32>) outs(%zeros : !inner) -> !inner
    %1 = math.tanh %0 : !inner
    %2 = linalg.matmul ins(%1, %down : !inner, tensor<20x8xf32>) outs(%h : !x) -> !x
    scf.yield %2 : !x
  }
  return %y : !x
}

// -----

// What comes before the test runs once more than the body.
// CHECK-LABEL: @twice(
// CHECK-NEXT: kerf.map exp
// CHECK-NEXT: kerf.map sin
// CHECK-NEXT: kerf.map exp
// CHECK-NEXT: kerf.map cos
// CHECK-NEXT: kerf.map exp
// CHECK-NEXT: return
!x = tensor<3xf32>
func.func @twice(%x: !x) -> !x {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %y:2 = scf.while (%n = %c0, %h = %x) : (i32, !x) -> (!x, i32) {
    %0 = math.exp %h : !x
    %goes = arith.cmpi sle, %n, %c1 : i32
    scf.condition(%goes) %0, %n : !x, i32
  } do {
  ^bb0(%h: !x, %n: i32):
    %isFirst = arith.cmpi eq, %n, %c0 : i32
    %0 = scf.if %isFirst -> !x {
      %1 = math.sin %h : !x
      scf.yield %1 : !x
    } else {
      %1 = math.cos %h : !x
      scf.yield %1 : !x
    }
    %next = arith.addi %n, %c1 : i32
    scf.yield %next, %0 : i32, !x
  }
  return %y#0 : !x
}

// -----

// The first trip is certain and the second is not, so the loop stays whole.
// CHECK-LABEL: @open(
// CHECK-NOT: kerf.map exp
// CHECK: "stablehlo.while"
!x = tensor<3xf32>
func.func @open(%x: !x, %given: tensor<i1>) -> !x {
  %true = stablehlo.constant dense<true> : tensor<i1>
  // expected-warning@+1 {{'stablehlo.while' stays as it is: what it runs does not follow from integer constants}}
  %y:2 = stablehlo.while(%goes = %true, %h = %x) : tensor<i1>, !x
  cond {
    stablehlo.return %goes : tensor<i1>
  } do {
    %0 = stablehlo.exponential %h : !x
    stablehlo.return %given, %0 : tensor<i1>, !x
  }
  return %y#1 : !x
}

// CHECK-LABEL: @endless(
// CHECK: "stablehlo.while"
func.func @endless(%x: !x) -> !x {
  %true = stablehlo.constant dense<true> : tensor<i1>
  // expected-warning@+1 {{Kerf unrolls at most 262144 ops}}
  %y = stablehlo.while(%h = %x) : !x
  cond {
    stablehlo.return %true : tensor<i1>
  } do {
    stablehlo.return %h : !x
  }
  return %y : !x
}
