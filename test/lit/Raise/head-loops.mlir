// RUN: kerf-opt %s --kerf-raise | FileCheck %s
// RUN: kerf-opt %s --kerf-raise --kerf-raise | FileCheck %s
// RUN: kerf-opt %s --kerf-raise --kerf-auto-shard=tp=2 --kerf-verify-sharding \
// RUN:   --kerf-extract-rank=rank=1 | FileCheck %s --check-prefix=RANK

!x = tensor<3x?x8xf32>
!w = tensor<4x8xf32>
!h = tensor<3x?x4xf32>

// CHECK-LABEL: @joined
// CHECK: kerf.sdpa {{.*}} -> tensor<3x2x?x4xf32>
// CHECK-NOT: kerf.sdpa
// RANK-LABEL: @joined_rank1
// RANK-DAG: kerf.weight "first" slice [][0:8]
// RANK-DAG: kerf.weight "second" {{.*}}tensor<4x8xf32>
// RANK: kerf.sdpa {{.*}} -> tensor<3x1x?x4xf32>
func.func @joined(%x: !x, %out: tensor<8x8xf32>) -> !x {
  %first = kerf.weight "first" : !w
  %second = kerf.weight "second" : !w
  %0 = kerf.linear %x, %first : (!x, !w) -> !h
  %1 = kerf.sdpa %0, %0, %0 {scale = 0.5 : f32} : (!h, !h, !h) -> !h
  %2 = kerf.linear %x, %second : (!x, !w) -> !h
  %3 = kerf.sdpa %2, %2, %2 {scale = 0.5 : f32} : (!h, !h, !h) -> !h
  %4 = kerf.concat %1, %3 dim 2 : !h, !h -> !x
  %5 = kerf.linear %4, %out : (!x, tensor<8x8xf32>) -> !x
  return %5 : !x
}

// CHECK-LABEL: @one_is_returned
// CHECK-COUNT-2: kerf.sdpa
// RANK-LABEL: @one_is_returned_rank1
func.func @one_is_returned(%x: !x, %first: !w, %second: !w) -> (!x, !h) {
  %0 = kerf.linear %x, %first : (!x, !w) -> !h
  %1 = kerf.sdpa %0, %0, %0 {scale = 0.5 : f32} : (!h, !h, !h) -> !h
  %2 = kerf.linear %x, %second : (!x, !w) -> !h
  %3 = kerf.sdpa %2, %2, %2 {scale = 0.5 : f32} : (!h, !h, !h) -> !h
  %4 = kerf.concat %1, %3 dim 2 : !h, !h -> !x
  return %4, %3 : !x, !h
}

// CHECK-LABEL: @scales_differ
// CHECK-COUNT-2: kerf.sdpa
func.func @scales_differ(%x: !x, %first: !w, %second: !w) -> !x {
  %0 = kerf.linear %x, %first : (!x, !w) -> !h
  %1 = kerf.sdpa %0, %0, %0 {scale = 0.5 : f32} : (!h, !h, !h) -> !h
  %2 = kerf.linear %x, %second : (!x, !w) -> !h
  %3 = kerf.sdpa %2, %2, %2 {scale = 0.25 : f32} : (!h, !h, !h) -> !h
  %4 = kerf.concat %1, %3 dim 2 : !h, !h -> !x
  return %4 : !x
}
