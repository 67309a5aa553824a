// RUN: kerf-opt %s --kerf-auto-shard='tp=3' --verify-diagnostics | FileCheck %s --implicit-check-not=kerf.all_
// RUN: kerf-opt %s --kerf-auto-shard='tp=3 simple-shard' --verify-diagnostics | FileCheck %s --check-prefix=SIMPLE --implicit-check-not=kerf.all_reduce

func.func @plain(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %gate_w = kerf.weight "gate.w" : tensor<20x8xf32>
  %gate = kerf.linear %x, %gate_w : (tensor<?x8xf32>, tensor<20x8xf32>) -> tensor<?x20xf32>
  %up_w = kerf.weight "up.w" : tensor<20x8xf32>
  %up = kerf.linear %x, %up_w : (tensor<?x8xf32>, tensor<20x8xf32>) -> tensor<?x20xf32>
  %act = kerf.activation silu %gate : tensor<?x20xf32>
  %h = kerf.mul %act, %up : tensor<?x20xf32>
  %down_w = kerf.weight "down.w" : tensor<8x20xf32>
  %down = kerf.linear %h, %down_w : (tensor<?x20xf32>, tensor<8x20xf32>) -> tensor<?x8xf32>
  return %down : tensor<?x8xf32>
}

// CHECK-LABEL: @plain_rank0
// CHECK: "gate.w" slice [0:7][0:8] of [20, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<7x8xf32>) -> tensor<?x7xf32>
// CHECK: "up.w" slice [0:7][0:8] of [20, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<7x8xf32>) -> tensor<?x7xf32>
// CHECK: kerf.mul {{.*}} : tensor<?x7xf32>
// CHECK: "down.w" slice [0:8][0:7] of [8, 20]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x7xf32>, tensor<8x7xf32>) -> tensor<?x8xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @plain_rank1
// CHECK: "gate.w" slice [7:14][0:8] of [20, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<7x8xf32>) -> tensor<?x7xf32>
// CHECK: "up.w" slice [7:14][0:8] of [20, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<7x8xf32>) -> tensor<?x7xf32>
// CHECK: kerf.mul {{.*}} : tensor<?x7xf32>
// CHECK: "down.w" slice [0:8][7:14] of [8, 20]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x7xf32>, tensor<8x7xf32>) -> tensor<?x8xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @plain_rank2
// CHECK: "gate.w" slice [14:20][0:8] of [20, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<6x8xf32>) -> tensor<?x6xf32>
// CHECK: "up.w" slice [14:20][0:8] of [20, 8]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<6x8xf32>) -> tensor<?x6xf32>
// CHECK: kerf.mul {{.*}} : tensor<?x6xf32>
// CHECK: "down.w" slice [0:8][14:20] of [8, 20]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x6xf32>, tensor<8x6xf32>) -> tensor<?x8xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

func.func @biased(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %gate_w = kerf.weight "gate.w" : tensor<20x8xf32>
  %gate_b = kerf.weight "gate.b" : tensor<20xf32>
  %gate = kerf.linear %x, %gate_w, %gate_b : (tensor<?x8xf32>, tensor<20x8xf32>, tensor<20xf32>) -> tensor<?x20xf32>
  %up_w = kerf.weight "up.w" : tensor<20x8xf32>
  %up_b = kerf.weight "up.b" : tensor<20xf32>
  %up = kerf.linear %x, %up_w, %up_b : (tensor<?x8xf32>, tensor<20x8xf32>, tensor<20xf32>) -> tensor<?x20xf32>
  %act = kerf.activation silu %gate : tensor<?x20xf32>
  %h = kerf.mul %act, %up : tensor<?x20xf32>
  %down_w = kerf.weight "down.w" : tensor<8x20xf32>
  %down_b = kerf.weight "down.b" : tensor<8xf32>
  %down = kerf.linear %h, %down_w, %down_b : (tensor<?x20xf32>, tensor<8x20xf32>, tensor<8xf32>) -> tensor<?x8xf32>
  return %down : tensor<?x8xf32>
}

// CHECK-LABEL: @biased_rank0
// CHECK: "gate.w" slice [0:7][0:8] of [20, 8]
// CHECK: "gate.b" slice [0:7] of [20]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<7x8xf32>, tensor<7xf32>) -> tensor<?x7xf32>
// CHECK: "up.w" slice [0:7][0:8] of [20, 8]
// CHECK: "up.b" slice [0:7] of [20]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<7x8xf32>, tensor<7xf32>) -> tensor<?x7xf32>
// CHECK: kerf.mul {{.*}} : tensor<?x7xf32>
// CHECK: "down.w" slice [0:8][0:7] of [8, 20]
// CHECK-NEXT: "down.b" : tensor<8xf32>
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x7xf32>, tensor<8x7xf32>, tensor<8xf32>) -> tensor<?x8xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @biased_rank1
// CHECK: "gate.w" slice [7:14][0:8] of [20, 8]
// CHECK: "gate.b" slice [7:14] of [20]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<7x8xf32>, tensor<7xf32>) -> tensor<?x7xf32>
// CHECK: "up.w" slice [7:14][0:8] of [20, 8]
// CHECK: "up.b" slice [7:14] of [20]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<7x8xf32>, tensor<7xf32>) -> tensor<?x7xf32>
// CHECK: kerf.mul {{.*}} : tensor<?x7xf32>
// CHECK: "down.w" slice [0:8][7:14] of [8, 20]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x7xf32>, tensor<8x7xf32>) -> tensor<?x8xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// CHECK-LABEL: @biased_rank2
// CHECK: "gate.w" slice [14:20][0:8] of [20, 8]
// CHECK: "gate.b" slice [14:20] of [20]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<6x8xf32>, tensor<6xf32>) -> tensor<?x6xf32>
// CHECK: "up.w" slice [14:20][0:8] of [20, 8]
// CHECK: "up.b" slice [14:20] of [20]
// CHECK: kerf.linear {{.*}} : (tensor<?x8xf32>, tensor<6x8xf32>, tensor<6xf32>) -> tensor<?x6xf32>
// CHECK: kerf.mul {{.*}} : tensor<?x6xf32>
// CHECK: "down.w" slice [0:8][14:20] of [8, 20]
// CHECK-NEXT: kerf.linear {{.*}} : (tensor<?x6xf32>, tensor<8x6xf32>) -> tensor<?x8xf32>
// CHECK-NEXT: kerf.all_reduce
// CHECK-NEXT: return

// SIMPLE-LABEL: @plain_rank0
// SIMPLE-COUNT-2: kerf.all_gather {{.*}} counts [7, 7, 6]
// SIMPLE: kerf.all_gather {{.*}} counts [3, 3, 2]
