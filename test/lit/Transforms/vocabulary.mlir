// A tied weight has one layout and one copy, for a vocabulary that the ranks do not divide.
// RUN: kerf-opt %s --kerf-auto-shard='tp=3' | FileCheck %s
// RUN: kerf-opt %s --kerf-set-dtype='dtype=bf16' | FileCheck %s --check-prefix=BF16 --implicit-check-not=xf32
// RUN: not kerf-opt %s --kerf-set-dtype='dtype=i4' 2>&1 | grep "dtype 'i4' is not f32, bf16 or f16"

// CHECK-LABEL: @tied_rank2
// CHECK-NEXT: %[[TABLE:.*]] = kerf.weight "table" slice [8:11][0:4]
// CHECK-NEXT: kerf.embedding %[[TABLE]][%arg0] {first_row = 8 : i64}
// CHECK-NEXT: %[[X:.*]] = kerf.all_reduce
// CHECK-NEXT: kerf.linear %[[X]], %[[TABLE]]
// CHECK-NEXT: kerf.all_gather {{.*}} counts [4, 4, 3]
// BF16: @tied(%arg0: tensor<?xi32>) -> tensor<?x11xbf16>
func.func @tied(%ids: tensor<?xi32>) -> tensor<?x11xf32> {
  %table = kerf.weight "table" : tensor<11x4xf32>
  %x = kerf.embedding %table[%ids] : (tensor<11x4xf32>, tensor<?xi32>) -> tensor<?x4xf32>
  %y = kerf.linear %x, %table : (tensor<?x4xf32>, tensor<11x4xf32>) -> tensor<?x11xf32>
  return %y : tensor<?x11xf32>
}
