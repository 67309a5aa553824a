// Rank functions written by hand, without any of the planner's annotations.
// RUN: kerf-opt %s --split-input-file --kerf-verify-sharding --verify-diagnostics -o /dev/null

// Accepted: a reduce-scatter and an all-gather in place of an all-reduce, and the bias added last.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole, %w: tensor<4x4xf32>, %b: tensor<4xf32>) -> !whole {
  %y = kerf.linear %x, %w, %b : (!whole, tensor<4x4xf32>, tensor<4xf32>) -> !whole
  return %y : !whole
}
func.func @f0(%x: !whole, %w: tensor<4x4xf32>, %b: tensor<4xf32>) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %part = kerf.slice %x dim 1 [0:2] : !whole -> !half
  %columns = kerf.slice %w dim 1 [0:2] : tensor<4x4xf32> -> tensor<4x2xf32>
  %term = kerf.linear %part, %columns : (!half, tensor<4x2xf32>) -> !whole
  %own = kerf.reduce_scatter %term dim 1 counts [2, 2] : !whole -> !half
  %all = kerf.all_gather %own dim 1 counts [2, 2] : !half -> !whole
  %y = kerf.add %all, %b : !whole, tensor<4xf32>
  return %y : !whole
}
func.func @f1(%x: !whole, %w: tensor<4x4xf32>, %b: tensor<4xf32>) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %part = kerf.slice %x dim 1 [2:4] : !whole -> !half
  %columns = kerf.slice %w dim 1 [2:4] : tensor<4x4xf32> -> tensor<4x2xf32>
  %term = kerf.linear %part, %columns : (!half, tensor<4x2xf32>) -> !whole
  %own = kerf.reduce_scatter %term dim 1 counts [2, 2] : !whole -> !half
  %all = kerf.all_gather %own dim 1 counts [2, 2] : !half -> !whole
  %y = kerf.add %all, %b : !whole, tensor<4xf32>
  return %y : !whole
}

// -----

// A norm over a rank's own features.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole) -> !whole {
  %y = kerf.rms_norm %x epsilon 1.0 : !whole
  return %y : !whole
}
func.func @f0(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %part = kerf.slice %x dim 1 [0:2] : !whole -> !half
  // expected-error @below {{on rank 0: normalises over features 0..1 of argument 0, but needs all 4 in order}}
  %y = kerf.rms_norm %part epsilon 1.0 : !half
  %all = kerf.all_gather %y dim 1 counts [2, 2] : !half -> !whole
  return %all : !whole
}
func.func @f1(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %part = kerf.slice %x dim 1 [2:4] : !whole -> !half
  %y = kerf.rms_norm %part epsilon 1.0 : !half
  %all = kerf.all_gather %y dim 1 counts [2, 2] : !half -> !whole
  return %all : !whole
}

// -----

// Shares gathered in the wrong order.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole) -> !whole {
  return %x : !whole
}
func.func @f0(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %part = kerf.slice %x dim 1 [2:4] : !whole -> !half
  %all = kerf.all_gather %part dim 1 counts [2, 2] : !half -> !whole
  // expected-error @below {{returns argument 0[:, {2..3, 0..1}}
  return %all : !whole
}
func.func @f1(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %part = kerf.slice %x dim 1 [0:2] : !whole -> !half
  %all = kerf.all_gather %part dim 1 counts [2, 2] : !half -> !whole
  return %all : !whole
}

// -----

// Unlike shares gathered.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole) -> !whole {
  %y = kerf.activation relu %x : !whole loc("y")
  return %y : !whole
}
func.func @f0(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %y = kerf.activation relu %x : !whole
  %part = kerf.slice %y dim 1 [0:2] : !whole -> !half
  %all = kerf.all_gather %part dim 1 counts [2, 2] : !half -> !whole
  return %all : !whole
}
func.func @f1(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %y = kerf.activation relu %x : !whole
  %part = kerf.slice %x dim 1 [2:4] : !whole -> !half
  // expected-error @below {{brings argument 0[:, 2..3], but rank 0 has y[:, 0..1]}}
  %all = kerf.all_gather %part dim 1 counts [2, 2] : !half -> !whole
  return %all : !whole
}

// -----

// Ranks that disagree on the counts.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole) -> !whole {
  return %x : !whole
}
func.func @f0(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %part = kerf.slice %x dim 1 [0:2] : !whole -> !half
  %all = kerf.all_gather %part dim 1 counts [2, 2] : !half -> !whole
  return %all : !whole
}
func.func @f1(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %part = kerf.slice %x dim 1 [1:4] : !whole -> tensor<?x3xf32>
  // expected-error @below {{along dim 1 with counts 1, 3}}
  %all = kerf.all_gather %part dim 1 counts [1, 3] : tensor<?x3xf32> -> !whole
  return %all : !whole
}

// -----

// An axis that the mesh lacks.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole) -> !whole {
  return %x : !whole
}
func.func @f0(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  // expected-error @below {{the mesh has no axis 'dp'}}
  %y = kerf.all_reduce %x {axis = "dp"} : !whole
  return %x : !whole
}
func.func @f1(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %y = kerf.all_reduce %x {axis = "dp"} : !whole
  return %x : !whole
}

// -----

// A replicated operand added twice.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole, %z: !whole) -> !whole {
  %y = kerf.add %x, %z : !whole
  return %y : !whole
}
func.func @f0(%x: !whole, %z: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %y = kerf.add %x, %z : !whole
  return %y : !whole
}
func.func @f1(%x: !whole, %z: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %y = kerf.add %x, %z : !whole
  // expected-error @below {{adds all of argument 0 twice}}
  %again = kerf.add %y, %x : !whole
  return %again : !whole
}

// -----

// A lookup that does not know where its rows start.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%t: tensor<6x4xf32>, %ids: tensor<?xi32>) -> !whole {
  %y = kerf.embedding %t[%ids] : (tensor<6x4xf32>, tensor<?xi32>) -> !whole
  return %y : !whole
}
func.func @f0(%t: tensor<6x4xf32>, %ids: tensor<?xi32>) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %rows = kerf.slice %t dim 0 [0:3] : tensor<6x4xf32> -> tensor<3x4xf32>
  %y = kerf.embedding %rows[%ids] : (tensor<3x4xf32>, tensor<?xi32>) -> !whole
  %sum = kerf.all_reduce %y : !whole
  return %sum : !whole
}
func.func @f1(%t: tensor<6x4xf32>, %ids: tensor<?xi32>) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %rows = kerf.slice %t dim 0 [3:6] : tensor<6x4xf32> -> tensor<3x4xf32>
  // expected-error @below {{holds the rows of ids from 3 on, but its first_row is 0}}
  %y = kerf.embedding %rows[%ids] : (tensor<3x4xf32>, tensor<?xi32>) -> !whole
  %sum = kerf.all_reduce %y : !whole
  return %sum : !whole
}

// -----

// An op with no rule on a share, though it would do no harm.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole) -> !whole {
  %y = tensor.cast %x : !whole to !whole
  return %y : !whole
}
func.func @f0(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %part = kerf.slice %x dim 1 [0:2] : !whole -> !half
  // expected-error @below {{must run whole on replicated operands, but it reads argument 0[:, 0..1]}}
  %y = tensor.cast %part : !half to !half
  %all = kerf.all_gather %y dim 1 counts [2, 2] : !half -> !whole
  return %all : !whole
}
func.func @f1(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %part = kerf.slice %x dim 1 [2:4] : !whole -> !half
  %y = tensor.cast %part : !half to !half
  %all = kerf.all_gather %y dim 1 counts [2, 2] : !half -> !whole
  return %all : !whole
}

// -----

// Regions are compared too.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole) -> !whole {
  %y = scf.execute_region -> !whole {
    %inner = math.exp %x : !whole
    scf.yield %inner : !whole
  }
  return %y : !whole
}
func.func @f0(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %y = scf.execute_region -> !whole {
    %inner = math.exp %x : !whole
    scf.yield %inner : !whole
  }
  return %y : !whole
}
func.func @f1(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  // expected-error @below {{on rank 1: the original has no such op}}
  %y = scf.execute_region -> !whole {
    %inner = math.log %x : !whole
    scf.yield %inner : !whole
  }
  return %y : !whole
}

// -----

// A side effect left out.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func private @log(!whole)
func.func @f(%x: !whole) -> !whole {
  func.call @log(%x) : (!whole) -> ()
  return %x : !whole
}
func.func @f0(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  func.call @log(%x) : (!whole) -> ()
  return %x : !whole
}
func.func @f1(%x: !whole) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  // expected-error @below {{returns without running call}}
  return %x : !whole
}

// -----

// A term of a sum inside a region is not that sum.
func.func @f(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %0 = scf.execute_region -> tensor<4xf32> {
    %sum = kerf.add %x, %y : tensor<4xf32>
    scf.yield %sum : tensor<4xf32>
  }
  return %0 : tensor<4xf32>
}
func.func @f0(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32>
    attributes {kerf.mesh = {tp = 1}, kerf.original = @f, kerf.rank = 0} {
  // expected-error @below {{the original has no such op}}
  %0 = scf.execute_region -> tensor<4xf32> {
    %sum = kerf.add %x, %y : tensor<4xf32>
    scf.yield %x : tensor<4xf32>
  }
  return %0 : tensor<4xf32>
}

// -----

// Unlike operands may have unlike sizes, even if nothing reads their sum.
func.func @f(%x: tensor<?xf32>, %y: tensor<?xf32>) { return }
func.func @f0(%x: tensor<?xf32>, %y: tensor<?xf32>)
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %0 = kerf.all_reduce %x : tensor<?xf32>
  return
}
func.func @f1(%x: tensor<?xf32>, %y: tensor<?xf32>)
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  // expected-error @below {{brings argument 1, but rank 0 has argument 0}}
  %0 = kerf.all_reduce %y : tensor<?xf32>
  return
}

// -----

// A product of two partial sums lacks the terms that cross ranks.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole, %w: tensor<4x4xf32>) -> !whole {
  %y = kerf.linear %x, %w : (!whole, tensor<4x4xf32>) -> !whole
  %z = kerf.mul %y, %y : !whole
  return %z : !whole
}
func.func @f0(%x: !whole, %w: tensor<4x4xf32>) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %part = kerf.slice %x dim 1 [0:2] : !whole -> !half
  %columns = kerf.slice %w dim 1 [0:2] : tensor<4x4xf32> -> tensor<4x2xf32>
  %y = kerf.linear %part, %columns : (!half, tensor<4x2xf32>) -> !whole
  // expected-error @below {{on rank 0: reads a partial sum of}}
  %z = kerf.mul %y, %y : !whole
  %all = kerf.all_reduce %z : !whole
  return %all : !whole
}
func.func @f1(%x: !whole, %w: tensor<4x4xf32>) -> !whole
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %part = kerf.slice %x dim 1 [2:4] : !whole -> !half
  %columns = kerf.slice %w dim 1 [2:4] : tensor<4x4xf32> -> tensor<4x2xf32>
  %y = kerf.linear %part, %columns : (!half, tensor<4x2xf32>) -> !whole
  %z = kerf.mul %y, %y : !whole
  %all = kerf.all_reduce %z : !whole
  return %all : !whole
}

// -----

// A whole part of a concatenation would be summed over the ranks too.
!whole = tensor<?x4xf32>
!half = tensor<?x2xf32>
func.func @f(%x: !whole, %w: tensor<4x4xf32>) -> tensor<?x8xf32> {
  %y = kerf.linear %x, %w : (!whole, tensor<4x4xf32>) -> !whole
  %z = kerf.concat %y, %x dim 1 : !whole, !whole -> tensor<?x8xf32>
  return %z : tensor<?x8xf32>
}
func.func @f0(%x: !whole, %w: tensor<4x4xf32>) -> tensor<?x8xf32>
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 0} {
  %part = kerf.slice %x dim 1 [0:2] : !whole -> !half
  %columns = kerf.slice %w dim 1 [0:2] : tensor<4x4xf32> -> tensor<4x2xf32>
  %y = kerf.linear %part, %columns : (!half, tensor<4x2xf32>) -> !whole
  %z = kerf.concat %y, %x dim 1 : !whole, !whole -> tensor<?x8xf32>
  %all = kerf.all_reduce %z : tensor<?x8xf32>
  return %all : tensor<?x8xf32>
}
func.func @f1(%x: !whole, %w: tensor<4x4xf32>) -> tensor<?x8xf32>
    attributes {kerf.mesh = {tp = 2}, kerf.original = @f, kerf.rank = 1} {
  %part = kerf.slice %x dim 1 [2:4] : !whole -> !half
  %columns = kerf.slice %w dim 1 [2:4] : tensor<4x4xf32> -> tensor<4x2xf32>
  %y = kerf.linear %part, %columns : (!half, tensor<4x2xf32>) -> !whole
  %z = kerf.concat %y, %x dim 1 : !whole, !whole -> tensor<?x8xf32>
  // expected-error @below {{adds all of argument 0, which rank 0 has added already}}
  %all = kerf.all_reduce %z : tensor<?x8xf32>
  return %all : tensor<?x8xf32>
}
