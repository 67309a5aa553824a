// RUN: kerf-opt %s --kerf-auto-shard=tp=2 --kerf-verify-sharding --kerf-extract-rank=rank=1 | FileCheck %s

!x = tensor<3x8xf32>
!inner = tensor<3x20xf32>
!up = tensor<20x8xf32>
!down = tensor<8x20xf32>

// Two branches share an all-reduce, though each is weighed first.
// CHECK-LABEL: @weighed_rank1
// CHECK-NOT: all_reduce
// CHECK: kerf.add
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return
func.func @weighed(%x: !x, %score: tensor<3x1xf32>, %a: !up, %b: !down, %c: !up, %d: !down) -> !x {
  %0 = kerf.linear %x, %a : (!x, !up) -> !inner
  %1 = kerf.linear %0, %b : (!inner, !down) -> !x
  %gate = kerf.activation sigmoid %score : tensor<3x1xf32>
  %2 = kerf.map mul %gate, %1 : (tensor<3x1xf32>, !x) -> !x
  %3 = kerf.linear %x, %c : (!x, !up) -> !inner
  %4 = kerf.linear %3, %d : (!inner, !down) -> !x
  %5 = kerf.scale %4 by 0.5 : !x
  %6 = kerf.add %2, %5 : !x
  return %6 : !x
}

// A factor that may be large waits for the whole sum.
// CHECK-LABEL: @unbounded_rank1
// CHECK: kerf.all_reduce
// CHECK-NEXT: kerf.map mul
// CHECK: kerf.all_reduce
// CHECK-NEXT: kerf.scale
func.func @unbounded(%x: !x, %any: tensor<3x1xf32>, %a: !up, %b: !down, %c: !up, %d: !down) -> !x {
  %0 = kerf.linear %x, %a : (!x, !up) -> !inner
  %1 = kerf.linear %0, %b : (!inner, !down) -> !x
  %2 = kerf.map mul %any, %1 : (tensor<3x1xf32>, !x) -> !x
  %3 = kerf.linear %x, %c : (!x, !up) -> !inner
  %4 = kerf.linear %3, %d : (!inner, !down) -> !x
  %5 = kerf.scale %4 by 1.0e5 : !x
  %6 = kerf.add %2, %5 : !x
  %7 = kerf.linear %x, %a : (!x, !up) -> !inner
  %8 = kerf.linear %7, %d : (!inner, !down) -> !x
  %9 = kerf.add %6, %8 : !x
  return %9 : !x
}

// Only one factor of a product may be partial, which would save nothing here.
// CHECK-LABEL: @multiplied_rank1
// CHECK-COUNT-2: kerf.all_reduce
// CHECK-NEXT: kerf.mul
// CHECK-NEXT: return
func.func @multiplied(%x: !x, %a: !up, %b: !down, %c: !up, %d: !down) -> !x {
  %0 = kerf.linear %x, %a : (!x, !up) -> !inner
  %1 = kerf.linear %0, %b : (!inner, !down) -> !x
  %2 = kerf.linear %x, %c : (!x, !up) -> !inner
  %3 = kerf.linear %2, %d : (!inner, !down) -> !x
  %4 = kerf.mul %1, %3 : !x
  return %4 : !x
}

// A linear that only makes a weight is arithmetic on weights, and stays whole.
// CHECK-LABEL: @merged_rank1
// CHECK-NOT: all_gather
// CHECK: kerf.all_reduce
// CHECK-NEXT: return
func.func @merged(%x: !x, %up: !up, %a: tensor<20x2xf32>, %b: tensor<8x2xf32>, %down: !down) -> !x {
  %0 = kerf.linear %a, %b : (tensor<20x2xf32>, tensor<8x2xf32>) -> !up
  %1 = kerf.add %up, %0 : !up
  %2 = kerf.linear %x, %1 : (!x, !up) -> !inner
  %3 = kerf.linear %2, %down : (!inner, !down) -> !x
  return %3 : !x
}
