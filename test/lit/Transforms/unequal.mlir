// RUN: kerf-opt %s --kerf-auto-shard='tp=2 split=3,1' --kerf-verify-sharding | FileCheck %s --check-prefix=SPLIT
// RUN: kerf-opt %s --kerf-auto-shard='tp=2' --kerf-verify-sharding | FileCheck %s --check-prefix=EQUAL
// RUN: kerf-opt %s --kerf-auto-shard='tp=2 memory=24G,8G' 2>&1 | FileCheck %s --check-prefixes=CHOSEN,SPLIT
// RUN: echo '{"a.up": "replicate", "b.down": "colwise_gather_output"}' > %t.json
// RUN: kerf-opt %s --kerf-read-tp-plan=file=%t.json | FileCheck %s --check-prefix=PINS
// RUN: kerf-opt %s --kerf-auto-shard='tp=2 tp-plan=%t.json' --kerf-verify-sharding | FileCheck %s --check-prefix=PINNED

func.func @main(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %0 = kerf.weight "a.up.weight" : tensor<13x4xf32>
  %1 = kerf.linear %x, %0 : (tensor<?x4xf32>, tensor<13x4xf32>) -> tensor<?x13xf32>
  %2 = kerf.weight "a.down.weight" : tensor<4x13xf32>
  %3 = kerf.linear %1, %2 : (tensor<?x13xf32>, tensor<4x13xf32>) -> tensor<?x4xf32>
  %4 = kerf.weight "b.up.weight" : tensor<13x4xf32>
  %5 = kerf.linear %3, %4 : (tensor<?x4xf32>, tensor<13x4xf32>) -> tensor<?x13xf32>
  %6 = kerf.weight "b.down.weight" : tensor<4x13xf32>
  %7 = kerf.linear %5, %6 : (tensor<?x13xf32>, tensor<4x13xf32>) -> tensor<?x4xf32>
  return %7 : tensor<?x4xf32>
}

// CHOSEN: chosen: --mesh tp=2 --split 3,1

// SPLIT-LABEL: @main_rank0
// SPLIT: "a.up.weight" slice [0:10][0:4]

// The odd feature goes to each rank in turn.
// EQUAL-LABEL: @main_rank0
// EQUAL: "a.up.weight" slice [0:7][0:4]
// EQUAL: "b.up.weight" slice [0:6][0:4]

// PINS: kerf.linear {{.*}}kerf.pin = "whole"
// PINS: kerf.linear {{.*}}kerf.pin = "gathered"

// PINNED-LABEL: @main_rank0
// PINNED: "a.up.weight" : tensor<13x4xf32>
// PINNED: "b.down.weight" slice [0:2][0:13]
