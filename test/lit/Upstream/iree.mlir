// RUN: kerf-opt %s --kerf-raise --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func public @main(
// CHECK-NEXT: %[[Y:.*]] = kerf.map exp %arg0
// CHECK-NEXT: return %[[Y]]
util.func public @main(%x: tensor<3xf32>) -> tensor<3xf32> attributes {iree.abi.stub} {
  %y = util.call @inner(%x) : (tensor<3xf32>) -> tensor<3xf32>
  util.return %y : tensor<3xf32>
}
util.func private @inner(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = math.exp %x : tensor<3xf32>
  util.return %y : tensor<3xf32>
}

// -----

// expected-error@+1 {{'util.global' cannot be read; stop iree-compile at --compile-to=input}}
util.global private @weight : tensor<3xf32>
