// RUN: kerf-opt %s --split-input-file --verify-diagnostics

func.func @share(%x: tensor<?x4xf32>) {
  // expected-error @+1 {{expects the axis dp, cp or tp}}
  %0 = kerf.share %x along "pp" : tensor<?x4xf32>
  return
}

// -----

func.func @send(%x: tensor<3x4xf32>) {
  // expected-error @+1 {{expects a tensor whose first dimension, alone, is dynamic}}
  kerf.send %x : tensor<3x4xf32>
  return
}

// -----

func.func @early(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %0 = kerf.all_reduce %x : tensor<?x4xf32>
  // expected-error @+1 {{expects the result of a collective that nothing else reads}}
  %1 = kerf.await %0 : tensor<?x4xf32>
  return %0 : tensor<?x4xf32>
}

// -----

func.func @unmerged(%x: tensor<?x1x4xf32>, %at: tensor<?xi32>) -> tensor<?x1x4xf32> {
  // expected-error @+1 {{expects one kerf.merge_attention, and nothing else, to read its results}}
  %0:2 = kerf.partial_attention %x, %x, %x causal %at : tensor<?x1x4xf32>, tensor<?x1x4xf32>, tensor<?xi32> -> tensor<?x1xf32>
  return %0#0 : tensor<?x1x4xf32>
}

// -----

func.func @merge(%x: tensor<?x1x4xf32>, %mass: tensor<?x1xf32>) {
  // expected-error @+1 {{expects the results of one kerf.partial_attention}}
  %0 = kerf.merge_attention %x, %mass : tensor<?x1x4xf32>, tensor<?x1xf32>
  return
}

// -----

// expected-error @+1 {{within that many ranks}}
func.func @large() attributes {kerf.mesh = {tp = 64, dp = 65}} {
  return
}
