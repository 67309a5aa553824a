// RUN: kerf-opt %s --split-input-file --verify-diagnostics

func.func @f() {
  // expected-error @below {{ranges must ascend}}
  %0 = kerf.weight "w" slice [4:6, 0:2] of [8] : tensor<4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{has a range that ends at 9 in a dimension of size 8}}
  %0 = kerf.weight "w" slice [5:9] of [8] : tensor<4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{ranges for each dimension of its stored shape}}
  %0 = kerf.weight "w" slice [0:4] of [8, 2] : tensor<4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{expects the result to be 'tensor<4xf32>'}}
  %0 = kerf.weight "w" slice [0:4] of [8] : tensor<5xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %w: tensor<8xf32>) {
  // expected-error @below {{expects the weight to be a matrix}}
  %0 = kerf.linear %x, %w : (tensor<?x8xf32>, tensor<8xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %w: tensor<8x4xf32>) {
  // expected-error @below {{expects the input to be 'tensor<?x4xf32>'}}
  %0 = kerf.linear %x, %w : (tensor<?x8xf32>, tensor<8x4xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %w: tensor<4x8xf32>) {
  // expected-error @below {{expects the result to be 'tensor<?x4xf32>'}}
  %0 = kerf.linear %x, %w : (tensor<?x8xf32>, tensor<4x8xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %w: tensor<8x8xf32>) {
  // expected-error @below {{expects the bias to be 'tensor<8xf32>'}}
  %0 = kerf.linear %x, %w, %w : (tensor<?x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x?xf32>, %w: tensor<8x8xf32>) {
  // expected-error @below {{the last 1 static}}
  %0 = kerf.linear %x, %w : (tensor<4x?xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%i: tensor<?xi32>, %w: tensor<8xf32>) {
  // expected-error @below {{expects the table to be a matrix}}
  %0 = kerf.embedding %w[%i] : (tensor<8xf32>, tensor<?xi32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%i: tensor<?xi32>, %w: tensor<8x4xf32>) {
  // expected-error @below {{expects the result to be 'tensor<?x4xf32>'}}
  %0 = kerf.embedding %w[%i] : (tensor<8x4xf32>, tensor<?xi32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %w: tensor<4xf32>) {
  // expected-error @below {{expects the weight and bias to be 'tensor<8xf32>'}}
  %0 = kerf.rms_norm %x, %w epsilon 0.5 : tensor<?x8xf32>, tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %w: tensor<8xf32>) {
  // expected-error @below {{takes at most a weight and a bias}}
  %0 = kerf.layer_norm %x, %w, %w, %w epsilon 0.5 : tensor<?x8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{epsilon to be finite and not negative}}
  %0 = kerf.rms_norm %x epsilon -1.0 : tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4x2xf32>, %i: tensor<?xi32>) {
  // expected-error @below {{turns 4 features of a head of 2}}
  %0 = kerf.rotary %x at %i frequencies [1.0, 0.5] : tensor<?x4x2xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%x: tensor<?x4x8xf32>, %i: tensor<3xi32>) {
  // expected-error @below {{expects the positions to be 'tensor<?xi32>'}}
  %0 = kerf.rotary %x at %i frequencies [1.0] : tensor<?x4x8xf32>, tensor<3xi32>
  return
}

// -----

func.func @f(%q: tensor<?x4x8xf32>, %k: tensor<?x3x8xf32>, %i: tensor<?xi32>) {
  // expected-error @below {{4 query heads, which is no multiple of its 3}}
  %0 = kerf.attention %q, %k, %k causal %i : tensor<?x4x8xf32>, tensor<?x3x8xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%q: tensor<?x4x8xf32>, %k: tensor<?x2x4xf32>, %i: tensor<?xi32>) {
  // expected-error @below {{expects the key to be 'tensor<?x2x8xf32>'}}
  %0 = kerf.attention %q, %k, %k causal %i : tensor<?x4x8xf32>, tensor<?x2x4xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%q: tensor<?x4x8xf32>, %k: tensor<?x1x8xf32>, %i: tensor<?xi32>) {
  // expected-error @below {{reads key/value head 1, but has only 1}}
  %0 = kerf.attention %q, %k, %k causal %i {group_size = 6, head_offset = 4} : tensor<?x4x8xf32>, tensor<?x1x8xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%q: tensor<?x4x0xf32>, %i: tensor<?xi32>) {
  // expected-error @below {{has heads of size 0}}
  %0 = kerf.attention %q, %q, %q causal %i : tensor<?x4x0xf32>, tensor<?x4x0xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %y: tensor<4xf32>) {
  // expected-error @below {{expects the right operand to be 'tensor<8xf32>'}}
  %0 = kerf.add %x, %y : tensor<?x8xf32>, tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{the same number of elements}}
  %0 = kerf.reshape %x : tensor<?x8xf32> -> tensor<?x3x3xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{the same number of elements on each side of a dynamic dimension}}
  %0 = kerf.reshape %x : tensor<?x8xf32> -> tensor<8x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{has parts that add up to 7, not 8}}
  %0:2 = kerf.split %x dim 1 : tensor<?x8xf32> -> tensor<?x3xf32>, tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{expects dim 0 to be a static dimension}}
  %0:2 = kerf.split %x dim 0 : tensor<?x8xf32> -> tensor<?x8xf32>, tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{has a range that ends at 12}}
  %0 = kerf.slice %x dim 1 [4:12] : tensor<?x8xf32> -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{with a replicated operand}}
  %0 = kerf.reshard %x : tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{counts that are not negative and add up to 8}}
  %0 = kerf.all_gather %x dim 1 counts [4, 3] : tensor<?x8xf32> -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) attributes {kerf.mesh = {tp = 2}} {
  // expected-error @below {{has 3 counts for 2 ranks}}
  %0 = kerf.reduce_scatter %x dim 1 counts [4, 3, 1] : tensor<?x8xf32> -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) attributes {kerf.mesh = {tp = 2}, kerf.original = @g, kerf.rank = 1} {
  // expected-error @below {{expects this rank's part to be 'tensor<?x3xf32>'}}
  %0 = kerf.all_gather %x dim 1 counts [5, 3] : tensor<?x8xf32> -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) attributes {kerf.mesh = {tp = 2}} {
  // expected-error @below {{a split must cover a static dimension}}
  %0 = kerf.reshard %x {kerf.layouts = [#kerf.replicated, #kerf.split<dim 1: [0:3], [4:8]>]} : tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{an entry for each operand and result}}
  %0 = kerf.all_reduce %x {kerf.layouts = [#kerf.partial]} : tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{an index into its function's 'kerf.blocks'}}
  %0 = kerf.all_reduce %x {kerf.block = 0} : tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @below {{a cut must span a static dimension}}
  %0 = kerf.all_reduce %x {kerf.cuts = [#kerf.partial, #kerf.cut<dim 1: axes [0] strides [1]>]} : tensor<?x8xf32>
  return
}

// -----

// expected-error @below {{with N from 1 to 4096}}
func.func private @f() attributes {kerf.mesh = {tp = 0}}

// -----

// expected-error @below {{a rank of its 'kerf.mesh'}}
func.func private @f() attributes {kerf.mesh = {tp = 2}, kerf.original = @g, kerf.rank = 2}

// -----

// expected-error @below {{beside a 'kerf.mesh'}}
func.func private @f() attributes {kerf.original = @g}

// -----

// expected-error @below {{a positive 32-bit integer}}
func.func private @f() attributes {kerf.context_length = 0}

// -----

// expected-error @below {{an array<i32> of token ids}}
func.func private @f() attributes {kerf.eos_tokens = [2]}

// -----

// expected-error @below {{a list of blocks}}
func.func private @f() attributes {kerf.blocks = [1]}

// -----

// expected-error @below {{unknown attribute 'kerf.colour'}}
func.func private @f() attributes {kerf.colour}

// -----

// expected-error @below {{an axis has positive sizes}}
func.func private @f() attributes {a = #kerf.axis<units = 0, unit_size = 1>}

// -----

// expected-error @below {{a leader is an axis of the block}}
func.func private @f() attributes {a = #kerf.block<mlp, simple, axes = [<units = 2, unit_size = 1, leader = 0>]>}

// -----

// expected-error @below {{a positive stride for each axis}}
func.func private @f() attributes {a = #kerf.cut<dim 0: axes [0] strides [0]>}

// -----

// expected-error @below {{a newer Kerf wrote this file}}
module attributes {kerf.version = 4} {}

// -----

func.func @f() {
  // expected-error @below {{each of its names needs one}}
  %0 = kerf.weight "w" {stacked} : tensor<2x3xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{can stack at most 16384}}
  %0 = kerf.weight "w{}" {stacked} : tensor<20000x3xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{only a weight of floats}}
  %0 = kerf.weight "w{}" {stacked} : tensor<2x3xi32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs at least 3 dimension(s)}}
  %0 = kerf.weight "w{}" {stacked, quantization = #kerf.block_scaled<f8E4M3FN, [2, 2], "_s">} : tensor<2x3xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{the codes must be f8E4M3FN}}
  %0 = kerf.weight "w" {quantization = #kerf.block_scaled<f8E5M2, [2, 2], "_s">} : tensor<2x3xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{a block has positive}}
  %0 = kerf.weight "w" {quantization = #kerf.block_scaled<f8E4M3FN, [-1, 2], "_s">} : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{has no weight to add 1 to}}
  %0 = kerf.rms_norm %x epsilon 0.5 {plus_one} : tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{expects the squares to be 'tensor<?x1xf32>'}}
  %0 = kerf.sum_squares %x : tensor<?x4xf32> -> tensor<?xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{expects the squares to be 'tensor<?x1xf32>'}}
  %0 = kerf.rms_scale %x, %x size 8 epsilon 0.5 : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x1x4xf32>, %at: tensor<?xi32>) {
  // expected-error @below {{as many long frequencies}}
  %0 = kerf.rotary %x at %at frequencies [1.0] after 8 [1.0, 0.5] : tensor<?x1x4xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%x: tensor<?x1x4xf32>, %at: tensor<?xi32>) {
  // expected-error @below {{the soft cap to be finite and positive}}
  %0 = kerf.attention %x, %x, %x causal %at {soft_cap = 0.0 : f32} : tensor<?x1x4xf32>, tensor<?x1x4xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>) {
  // expected-error @below {{chooses 5 of 4 experts}}
  %0 = kerf.route %x top 5 : tensor<?x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>, %w: tensor<4x4xf32>) {
  // expected-error @below {{one matrix for each expert}}
  %0 = kerf.dispatch %x, %w by %x : (tensor<?x4xf32>, tensor<4x4xf32>, tensor<?x4xf32>) -> tensor<?x4x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>, %w: tensor<3x4x4xf32>) {
  // expected-error @below {{expects the gates to be 'tensor<?x3xf32>'}}
  %0 = kerf.dispatch %x, %w by %x : (tensor<?x4xf32>, tensor<3x4x4xf32>, tensor<?x4xf32>) -> tensor<?x3x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x4xf32>, %w: tensor<4x4x4xf32>) {
  // expected-error @below {{expects the input to be 'tensor<?x4x4xf32>'}}
  %0 = kerf.combine %x, %w by %x : (tensor<?x4xf32>, tensor<4x4x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @f(%q: tensor<?x2x4xf32>, %p: tensor<?xi32>) {
  // expected-error @below {{is chunked, and so needs a window}}
  %0 = kerf.attention %q, %q, %q causal %p {chunked} : tensor<?x2x4xf32>, tensor<?x2x4xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%q: tensor<?x2x4xf32>, %p: tensor<?xi32>) {
  // expected-error @below {{one operand for each of}}
  %0 = kerf.attention %q, %q, %q causal %p {sinks} : tensor<?x2x4xf32>, tensor<?x2x4xf32>, tensor<?xi32>
  return
}

// -----

func.func @f(%q: tensor<?x2x4xf32>, %p: tensor<?xi32>, %s: tensor<3xf32>) {
  // expected-error @below {{expects the slopes to be}}
  %0 = kerf.attention %q, %q, %q causal %p with %s {alibi} : tensor<?x2x4xf32>, tensor<?x2x4xf32>, tensor<?xi32>, tensor<3xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{plain floats of the stored shape}}
  %0 = kerf.weight "t" {values = dense<1.0> : tensor<3xf32>} : tensor<4xf32>
  return
}

// -----

func.func @main(%q: tensor<?x2x8xf32>, %k: tensor<?x1x8xf32>, %v: tensor<?x1x6xf32>, %p: tensor<?xi32>) {
  // expected-error @below {{expects the result to be 'tensor<?x2x6xf32>'}}
  %y = kerf.attention %q, %k, %v causal %p : tensor<?x2x8xf32>, tensor<?x1x8xf32>, tensor<?xi32> values tensor<?x1x6xf32> gives tensor<?x2x4xf32>
  return
}

// -----

func.func @main(%q: tensor<?x2x8xf32>, %k: tensor<?x1x8xf32>, %v: tensor<?x1x6xf32>, %p: tensor<?xi32>) {
  // expected-error @below {{expects the result to be 'tensor<?x2x8xf32>'}}
  %y = kerf.attention %q, %k, %k causal %p : tensor<?x2x8xf32>, tensor<?x1x8xf32>, tensor<?xi32> values tensor<?x1x8xf32> gives tensor<?x2x9xf32>
  return
}

// -----

func.func @main(%q: tensor<?x2x8xf32>, %k: tensor<?x1x8xf32>, %v: tensor<?x1x6xf32>, %p: tensor<?xi32>, %s: tensor<?x4xi64>) {
  // expected-error @below {{is sparse, and so can have no window}}
  %y = kerf.attention %q, %k, %k causal %p with %s {sparse, window = 2} : tensor<?x2x8xf32>, tensor<?x1x8xf32>, tensor<?xi32>, tensor<?x4xi64>
  return
}

// -----

func.func @main(%q: tensor<?x2x8xf32>, %k: tensor<?x1x8xf32>, %v: tensor<?x1x6xf32>, %p: tensor<?xi32>, %b: tensor<?x1x4xf32>) {
  // expected-error @below {{expects the relative bias to be 'tensor<?x2x4xf32>'}}
  %y = kerf.attention %q, %k, %k causal %p with %b {relative} : tensor<?x2x8xf32>, tensor<?x1x8xf32>, tensor<?xi32>, tensor<?x1x4xf32>
  return
}

// -----

func.func @main(%x: tensor<?x2x8xf32>, %w: tensor<10x8xf32>) {
  // expected-error @below {{reads past the 5 rows that a head owns}}
  %y = kerf.head_linear %x, %w {first_row = 3} : (tensor<?x2x8xf32>, tensor<10x8xf32>) -> tensor<?x2x3xf32>
  return
}

// -----

func.func @main(%q: tensor<?x2x8xf32>, %k: tensor<?x8xf32>, %w: tensor<?x2xf32>, %p: tensor<?xi32>) {
  // expected-error @below {{one or more groups of 4, and 3 more positions}}
  %y = kerf.select_keys %q, %k by %w at %p {group_size = 4 : i32} : (tensor<?x2x8xf32>, tensor<?x8xf32>, tensor<?x2xf32>, tensor<?xi32>) -> tensor<?x8xi64>
  return
}

// -----

func.func @main(%x: tensor<?x8xf32>) {
  // expected-error @below {{has 8 features, which is no multiple of 3}}
  %y = kerf.group_norm %x size 3 epsilon 1.0e-6 : tensor<?x8xf32>
  return
}

// -----

func.func @main(%x: tensor<?x8xf32>) {
  // expected-error @below {{has features beyond its 2 groups}}
  %y = kerf.group_squares %x [1:9] size 4 : tensor<?x8xf32> -> tensor<?x2xf32>
  return
}
