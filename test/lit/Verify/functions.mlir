// RUN: kerf-opt %s --split-input-file --kerf-verify-sharding --verify-diagnostics

// expected-error @below {{there are no rank functions to verify}}
module {
  func.func @f() { return }
}

// -----

// expected-error @below {{@f0 cannot be verified without its original, @f}}
func.func @f0() attributes {kerf.mesh = {tp = 1}, kerf.original = @f, kerf.rank = 0} { return }

// -----

// expected-error @below {{@f has no function for rank 1}}
func.func @f() { return }
func.func @f0() attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} { return }

// -----

func.func @f() { return }
func.func @f0() attributes {kerf.mesh = {tp = 1}, kerf.original = @f, kerf.rank = 0} { return }
// expected-error @below {{is a second function for rank 0}}
func.func @g0() attributes {kerf.mesh = {tp = 1}, kerf.original = @f, kerf.rank = 0} { return }

// -----

func.func @f() { return }
func.func @f0() attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} { return }
// expected-error @below {{is one of 3 ranks, and another is one of 2}}
func.func @f1() attributes {kerf.mesh = {tp = 3}, kerf.original = @f, kerf.rank = 1} { return }

// -----

func.func @f() { return }
// expected-error @below {{is not one block with the signature of @f}}
func.func @f0(%x: i32) attributes {kerf.mesh = {tp = 1}, kerf.original = @f, kerf.rank = 0} { return }

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{is in a function for one device}}
  %y = kerf.all_reduce %x : tensor<4xf32>
  return
}
func.func @f0(%x: tensor<4xf32>) attributes {kerf.mesh = {tp = 1}, kerf.original = @f, kerf.rank = 0} {
  return
}
