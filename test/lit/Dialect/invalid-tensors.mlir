// RUN: kerf-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{expects dim 2 to be a dimension}}
  %0 = kerf.softmax %x dim 2 : tensor<?x4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{expects 1 size(s), but has 0}}
  %0 = kerf.iota : () -> tensor<?xi64>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{expects 2 operand(s) for add}}
  %0 = kerf.map add %x : (tensor<?x4xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xi64>) {
  // expected-error @below {{result of exp to be floats}}
  %0 = kerf.map exp %x : (tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{expects integers for xor}}
  %0 = kerf.map xor %x, %x : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>, %y: tensor<2x4xf32>) {
  // expected-error @below {{cannot be repeated to one shape}}
  %0 = kerf.map add %x, %y : (tensor<?x4xf32>, tensor<2x4xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xi64>) {
  // expected-error @below {{expects floats for a mean}}
  %0 = kerf.reduce mean %x dim 0 : tensor<4xi64> -> tensor<1xi64>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{expects the right operand to be}}
  %0 = kerf.matmul %x, %x : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<3xf32>) {
  // expected-error @below {{one even size}}
  %0 = kerf.rotate %x, %x, %x : tensor<3xf32>, tensor<3xf32>, tensor<3xf32>
  return
}

// -----

func.func @f(%q: tensor<?x5x4xf32>) {
  // expected-error @below {{static numbers of heads}}
  %0 = kerf.sdpa %q, %q, %q {scale = 1.0 : f32} : (tensor<?x5x4xf32>, tensor<?x5x4xf32>, tensor<?x5x4xf32>) -> tensor<?x5x4xf32>
  return
}

// -----

func.func @f(%q: tensor<2x5x4xf32>, %m: tensor<5xi1>, %bias: tensor<5xf32>) {
  // expected-error @below {{at most a mask of i1, and then one of floats}}
  %0 = kerf.sdpa %q, %q, %q, %bias, %m {scale = 1.0 : f32} : (tensor<2x5x4xf32>, tensor<2x5x4xf32>, tensor<2x5x4xf32>, tensor<5xf32>, tensor<5xi1>) -> tensor<2x5x4xf32>
  return
}

// -----

func.func @f(%q: tensor<3x5x4xf32>, %k: tensor<2x4x5xf32>) {
  // expected-error @below {{no multiple of its 2 key/value heads}}
  %0 = kerf.head_matmul %q, %k : (tensor<3x5x4xf32>, tensor<2x4x5xf32>) -> tensor<3x5x5xf32>
  return
}

// -----

func.func @f(%q: tensor<2x5x4xf32>) {
  // expected-error @below {{the key}}
  %0 = kerf.head_matmul %q, %q : (tensor<2x5x4xf32>, tensor<2x5x4xf32>) -> tensor<2x5x4xf32>
  return
}

// -----

func.func @f(%q: tensor<2x5x4xf32>, %m: tensor<4xi1>) {
  // expected-error @below {{cannot repeat the mask}}
  %0 = kerf.sdpa %q, %q, %q, %m {scale = 1.0 : f32} : (tensor<2x5x4xf32>, tensor<2x5x4xf32>, tensor<2x5x4xf32>, tensor<4xi1>) -> tensor<2x5x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{expects a permutation}}
  %0 = kerf.transpose %x [1, 1] : tensor<?x4xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{cannot repeat the input}}
  %0 = kerf.broadcast %x : (tensor<?x4xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @below {{one of them dynamic}}
  %0 = kerf.flatten %x dim 0 : (tensor<2x4xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @f(%x: tensor<?xf32>) {
  // expected-error @below {{expects 1 size(s)}}
  %0 = kerf.unflatten %x dim 0 : (tensor<?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{at least one index}}
  %0 = kerf.gather %x dim 0 : (tensor<?x4xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{the same dynamic dimensions}}
  %0 = kerf.reshape %x : tensor<?x4xf32> -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{expects the result to be}}
  %0 = kerf.concat %x, %x dim 0 : tensor<?x4xf32>, tensor<?x4xf32> -> tensor<6x4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{only a weight of floats}}
  %0 = kerf.weight "w" slice [0:2] of [4] : tensor<2xi64>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{chooses 5 of 4 elements}}
  %0 = kerf.top_k %x : tensor<?x4xf32> -> tensor<?x5xi64>
  return
}

// -----

func.func @f(%x: tensor<?x2xf32>, %i: tensor<?x3xi64>) {
  // expected-error @below {{the indices}}
  %0 = kerf.scatter %x at %i : (tensor<?x2xf32>, tensor<?x3xi64>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x2xf32>, %i: tensor<?x2xi64>) {
  // expected-error @below {{dim 0 to be a static dimension}}
  %0 = kerf.take_along %x at %i dim 0 : (tensor<?x2xf32>, tensor<?x2xi64>) -> tensor<?x2xf32>
  return
}
