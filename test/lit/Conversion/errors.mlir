// RUN: kerf-opt %s --split-input-file --kerf-auto-shard=simple-shard --kerf-lower --verify-diagnostics

// expected-error @below {{an argument is 'tensor<?x4xi8>', and a bundle takes and gives only}}
func.func @signature(%x: tensor<?x4xi8>) -> tensor<?x4xi8> {
  return %x : tensor<?x4xi8>
}

// -----

// expected-error @below {{not these:}}
func.func @foreign_in_a_graph(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = math.exp %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @foreign(%ids: tensor<?xi32>) -> tensor<?x4xf32> {
  %w = kerf.weight "w" : tensor<4x4xf32>
  %x = kerf.embedding %w[%ids] : (tensor<4x4xf32>, tensor<?xi32>) -> tensor<?x4xf32>
  // expected-error @below {{a bundle can hold only the kerf dialect's ops}}
  %y = math.exp %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @mixes_tokens(%ids: tensor<?xi32>) -> tensor<?x4xf32> {
  %w = kerf.weight "w" : tensor<4x4xf32>
  %x = kerf.embedding %w[%ids] : (tensor<4x4xf32>, tensor<?xi32>) -> tensor<?x4xf32>
  // expected-error @below {{does not treat the tokens one by one}}
  %y = kerf.softmax %x dim 0 : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

func.func @reshaped_weight(%ids: tensor<?xi32>) -> tensor<?x4xf32> {
  %w = kerf.weight "w" : tensor<16xf32>
  %s = kerf.reshape %w : tensor<16xf32> -> tensor<4x4xf32>
  // expected-error @below {{a matrix that is not directly a kerf.weight}}
  %x = kerf.embedding %s[%ids] : (tensor<4x4xf32>, tensor<?xi32>) -> tensor<?x4xf32>
  return %x : tensor<?x4xf32>
}

// -----

func.func @tokens_as_positions(%ids: tensor<?xi32>) -> tensor<?x4xf32> {
  %w = kerf.weight "w" : tensor<4x4xf32>
  %x = kerf.embedding %w[%ids] : (tensor<4x4xf32>, tensor<?xi32>) -> tensor<?x4xf32>
  %h = kerf.reshape %x : tensor<?x4xf32> -> tensor<?x1x4xf32>
  // expected-error @below {{only for the positions of the second argument}}
  %r = kerf.rotary %h at %ids frequencies [1.0] : tensor<?x1x4xf32>, tensor<?xi32>
  return %x : tensor<?x4xf32>
}
