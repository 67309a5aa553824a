// Each idiom, and beside it what differs only in a constant and so must stay.
// RUN: kerf-opt %s --kerf-raise | FileCheck %s

!x = tensor<?x8xf32>
!m = tensor<?x1xf32>
!s = tensor<f32>
!half = tensor<?x4xf32>

// CHECK-LABEL: @norm
// CHECK: kerf.rms_norm %arg0, %arg1 epsilon 2.5
// CHECK-NOT: kerf.rms_norm
// CHECK: kerf.reduce mean
// CHECK: %[[OF_SUM:.*]] = kerf.rms_norm %arg0 epsilon 3.125
// CHECK-NEXT: kerf.scale %[[OF_SUM]] by 0.3535
func.func @norm(%x: !x, %w: tensor<8xf32>) -> (!x, !x, !x) {
  %two = kerf.constant dense<2> : tensor<i64>
  %four = kerf.constant dense<4> : tensor<i64>
  %eps = kerf.constant dense<0.25> : !s
  %squares = kerf.map pow %x, %two : (!x, tensor<i64>) -> !x
  %0 = kerf.reduce mean %squares dim 1 : !x -> !m
  %1 = kerf.map add %eps, %0 : (!s, !m) -> !m
  %2 = kerf.map rsqrt %1 : (!m) -> !m
  %3 = kerf.map mul %2, %x : (!m, !x) -> !x
  %norm = kerf.map mul %w, %3 : (tensor<8xf32>, !x) -> !x

  %fourth = kerf.map pow %x, %four : (!x, tensor<i64>) -> !x
  %4 = kerf.reduce mean %fourth dim 1 : !x -> !m
  %5 = kerf.map add %4, %eps : (!m, !s) -> !m
  %6 = kerf.map rsqrt %5 : (!m) -> !m
  %other_power = kerf.map mul %x, %6 : (!x, !m) -> !x

  %7 = kerf.reduce sum %squares dim 1 : !x -> !m
  %8 = kerf.map add %7, %eps : (!m, !s) -> !m
  %9 = kerf.map rsqrt %8 : (!m) -> !m
  %of_sum = kerf.map mul %x, %9 : (!x, !m) -> !x
  return %norm, %other_power, %of_sum : !x, !x, !x
}

// CHECK-LABEL: @norm_across_heads
// CHECK-NEXT: kerf.rms_norm %arg0
// CHECK-NEXT: kerf.reshape
func.func @norm_across_heads(%x: !x) -> tensor<?x2x4xf32> {
  %0 = kerf.map mul %x, %x : (!x, !x) -> !x
  %1 = kerf.reduce mean %0 dim 1 : !x -> !m
  %2 = kerf.map rsqrt %1 : (!m) -> !m
  %3 = kerf.reshape %2 : !m -> tensor<?x1x1xf32>
  %heads = kerf.reshape %x : !x -> tensor<?x2x4xf32>
  %4 = kerf.map mul %heads, %3 : (tensor<?x2x4xf32>, tensor<?x1x1xf32>) -> tensor<?x2x4xf32>
  return %4 : tensor<?x2x4xf32>
}

// CHECK-LABEL: @rotation
// CHECK: kerf.rotate %arg0, %arg1, %arg2
// CHECK-NOT: kerf.rotate
// CHECK: kerf.concat
// CHECK-NOT: kerf.rotate
func.func @rotation(%x: !x, %cos: tensor<8xf32>, %sin: tensor<8xf32>) -> (!x, !x) {
  %a = kerf.slice %x dim 1 [0:4] : !x -> !half
  %b = kerf.slice %x dim 1 [4:8] : !x -> !half
  %straight = kerf.map mul %x, %cos : (!x, tensor<8xf32>) -> !x
  %0 = kerf.map neg %b : (!half) -> !half
  %1 = kerf.concat %0, %a dim 1 : !half, !half -> !x
  %2 = kerf.map mul %1, %sin : (!x, tensor<8xf32>) -> !x
  %forwards = kerf.map add %straight, %2 : (!x, !x) -> !x
  %3 = kerf.map neg %a : (!half) -> !half
  %4 = kerf.concat %3, %b dim 1 : !half, !half -> !x
  %5 = kerf.map mul %4, %sin : (!x, tensor<8xf32>) -> !x
  %unswapped = kerf.map add %straight, %5 : (!x, !x) -> !x
  return %forwards, %unswapped : !x, !x
}

// Even and odd features that end up as halves, turned the other way, before two that stay.
// CHECK-LABEL: @rotation_in_part
// CHECK: %[[X:.*]] = kerf.concat {{.*}} -> tensor<?x8xf32>
// CHECK: %[[BACK:.*]] = kerf.scale %arg2 by -1.0
// CHECK: %[[Y:.*]] = kerf.rotate %[[X]],
// CHECK-NEXT: kerf.concat %[[Y]],
func.func @rotation_in_part(%x: tensor<?x10xf32>, %cos: !half, %sin: !half) -> tensor<?x10xf32> {
  %a = kerf.slice %x dim 1 [0:1, 2:3, 4:5, 6:7] : tensor<?x10xf32> -> !half
  %b = kerf.slice %x dim 1 [1:2, 3:4, 5:6, 7:8] : tensor<?x10xf32> -> !half
  %rest = kerf.slice %x dim 1 [8:10] : tensor<?x10xf32> -> tensor<?x2xf32>
  %0 = kerf.map mul %a, %cos : (!half, !half) -> !half
  %1 = kerf.map mul %sin, %b : (!half, !half) -> !half
  %2 = kerf.map add %0, %1 : (!half, !half) -> !half
  %3 = kerf.map mul %b, %cos : (!half, !half) -> !half
  %4 = kerf.map mul %a, %sin : (!half, !half) -> !half
  %5 = kerf.map sub %3, %4 : (!half, !half) -> !half
  %6 = kerf.concat %2, %5, %rest dim 1 : !half, !half, tensor<?x2xf32> -> tensor<?x10xf32>
  return %6 : tensor<?x10xf32>
}

// CHECK-LABEL: @addmm
// CHECK: %[[W:.*]] = kerf.weight "w" slice [8:16][0:8] of [16, 8]
// CHECK-NEXT: %[[Y:.*]] = kerf.linear %arg0, %[[W]], %arg1 :
// CHECK-NEXT: kerf.split %[[Y]] dim 1
// CHECK-NEXT: kerf.mul
func.func @addmm(%x: !x, %bias: tensor<8xf32>) -> !half {
  %all = kerf.weight "w" : tensor<16x8xf32>
  %w = kerf.slice %all dim 0 [8:16] : tensor<16x8xf32> -> tensor<8x8xf32>
  %t = kerf.transpose %w [1, 0] : tensor<8x8xf32> -> tensor<8x8xf32>
  %0 = kerf.matmul %x, %t : (!x, tensor<8x8xf32>) -> !x
  %1 = kerf.map add %0, %bias : (!x, tensor<8xf32>) -> !x
  %b = kerf.slice %1 dim 1 [4:8] : !x -> !half
  %a = kerf.slice %1 dim 1 [0:4] : !x -> !half
  %2 = kerf.map mul %a, %b : (!half, !half) -> !half
  return %2 : !half
}
