// RUN: kerf-opt %s --kerf-auto-shard='tp=3' --verify-diagnostics | FileCheck %s --implicit-check-not=kerf.all_

func.func @plain(%x: tensor<?x8xf32>) -> tensor<?x10xf32> {
  %y_w = kerf.weight "lone.w" : tensor<10x8xf32>
  // expected-remark @below {{gets the simple shard: its output features leave the function through 'func.return'}}
  %y = kerf.linear %x, %y_w : (tensor<?x8xf32>, tensor<10x8xf32>) -> tensor<?x10xf32>
  // expected-note @below {{the op in the way}}
  return %y : tensor<?x10xf32>
}

// CHECK-LABEL: @plain_rank0
// CHECK: "lone.w" slice [0:4][0:8] of [10, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<4x8xf32>) -> tensor<?x4xf32>
// CHECK-NEXT: kerf.all_gather {{.*}} dim 1 counts [4, 3, 3] : tensor<?x4xf32> -> tensor<?x10xf32>

// CHECK-LABEL: @plain_rank1
// CHECK: "lone.w" slice [4:7][0:8] of [10, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<3x8xf32>) -> tensor<?x3xf32>
// CHECK-NEXT: kerf.all_gather {{.*}} dim 1 counts [4, 3, 3] : tensor<?x3xf32> -> tensor<?x10xf32>

// CHECK-LABEL: @plain_rank2
// CHECK: "lone.w" slice [7:10][0:8] of [10, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<3x8xf32>) -> tensor<?x3xf32>
// CHECK-NEXT: kerf.all_gather {{.*}} dim 1 counts [4, 3, 3] : tensor<?x3xf32> -> tensor<?x10xf32>

func.func @biased(%x: tensor<?x8xf32>) -> tensor<?x10xf32> {
  %y_w = kerf.weight "lone.w" : tensor<10x8xf32>
  %y_b = kerf.weight "lone.b" : tensor<10xf32>
  // expected-remark @below {{gets the simple shard: its output features leave the function through 'func.return'}}
  %y = kerf.linear %x, %y_w, %y_b : (tensor<?x8xf32>, tensor<10x8xf32>, tensor<10xf32>) -> tensor<?x10xf32>
  // expected-note @below {{the op in the way}}
  return %y : tensor<?x10xf32>
}

// CHECK-LABEL: @biased_rank0
// CHECK: "lone.w" slice [0:4][0:8] of [10, 8]
// CHECK: "lone.b" slice [0:4] of [10]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<4x8xf32>, tensor<4xf32>) -> tensor<?x4xf32>
// CHECK-NEXT: kerf.all_gather {{.*}} dim 1 counts [4, 3, 3] : tensor<?x4xf32> -> tensor<?x10xf32>

// CHECK-LABEL: @biased_rank1
// CHECK: "lone.w" slice [4:7][0:8] of [10, 8]
// CHECK: "lone.b" slice [4:7] of [10]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<3x8xf32>, tensor<3xf32>) -> tensor<?x3xf32>
// CHECK-NEXT: kerf.all_gather {{.*}} dim 1 counts [4, 3, 3] : tensor<?x3xf32> -> tensor<?x10xf32>

// CHECK-LABEL: @biased_rank2
// CHECK: "lone.w" slice [7:10][0:8] of [10, 8]
// CHECK: "lone.b" slice [7:10] of [10]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<3x8xf32>, tensor<3xf32>) -> tensor<?x3xf32>
// CHECK-NEXT: kerf.all_gather {{.*}} dim 1 counts [4, 3, 3] : tensor<?x3xf32> -> tensor<?x10xf32>
