// RUN: kerf-opt %s | FileCheck %s

// A byte for each element, as later versions of MLIR print it, and a bit, as this one does.
// CHECK-COUNT-2: dense<{{.}}[true, false, false, true, true], [false, false, false, false, true]]>
// CHECK: dense<[1, 0]> : tensor<2xi8>
%bytes = arith.constant dense<"0x01000001010000000001"> : tensor<2x5xi1>
%bits = arith.constant dense<"0x1902"> : tensor<2x5xi1>
%others = arith.constant dense<"0x0100"> : tensor<2xi8>
