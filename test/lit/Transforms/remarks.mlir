// Why a linear gets the simple shard.
// RUN: kerf-opt %s --kerf-auto-shard='tp=2' --verify-diagnostics

!x = tensor<?x12xf32>
!w = tensor<12x12xf32>
func.func @reasons(%x: !x, %w: !w, %at: tensor<?xi32>) {
  // expected-remark @below {{its output features are needed whole by 'kerf.rms_norm'}}
  %0 = kerf.linear %x, %w : (!x, !w) -> !x
  // expected-note @below {{the op in the way}}
  %1 = kerf.rms_norm %0 epsilon 0.5 : !x

  // expected-remark @below {{reach an op with no sharding rule, 'tensor.cast'}}
  %2 = kerf.linear %x, %w : (!x, !w) -> !x
  // expected-note @below {{the op in the way}}
  %3 = tensor.cast %2 : !x to !x

  // expected-remark @below {{are contracted by no linear after 'kerf.linear'}}
  %4 = kerf.linear %x, %w : (!x, !w) -> !x

  // expected-remark @below {{are divided in two ways that do not line up at 'kerf.reshape'}}
  %5 = kerf.linear %x, %w : (!x, !w) -> !x
  // expected-note @below {{the op in the way}}
  %6 = kerf.reshape %5 : !x -> tensor<?x3x4xf32>
  %7 = kerf.reshape %5 : !x -> tensor<?x4x3xf32>

  // expected-remark @below {{would be split in two ways at once by 'kerf.linear'}}
  %8 = kerf.linear %x, %w : (!x, !w) -> !x
  // expected-remark @+2 {{would be split in two ways at once}}
  // expected-note @below {{the op in the way}}
  %9 = kerf.linear %8, %w : (!x, !w) -> !x
  %10 = kerf.add %8, %9 : !x

  // expected-remark @below {{are needed in one piece after 'kerf.linear'}}
  %11 = kerf.linear %x, %w : (!x, !w) -> !x
  %12 = kerf.reshape %11 : !x -> tensor<?x1x12xf32>
  %13 = kerf.rms_norm %12 epsilon 0.5 : tensor<?x1x12xf32>
  %14 = kerf.reshape %13 : tensor<?x1x12xf32> -> !x
  // expected-remark @below {{are contracted by no linear}}
  %15 = kerf.linear %14, %w : (!x, !w) -> !x
  return
}

!q = tensor<?x4x3xf32>
!k = tensor<?x2x3xf32>
func.func @heads(%x: !x, %w: !w, %half: tensor<6x12xf32>, %q: !q, %k: !k, %at: tensor<?xi32>) {
  // expected-remark @below {{cannot be assigned as one run of heads for each rank of 'kerf.attention'}}
  %0 = kerf.linear %x, %half : (!x, tensor<6x12xf32>) -> tensor<?x6xf32>
  %1 = kerf.reshape %0 : tensor<?x6xf32> -> !k
  %2 = kerf.concat %1, %k dim 1 : !k, !k -> !q
  // expected-note @below {{the op in the way}}
  %3 = kerf.attention %2, %k, %k causal %at : !q, !k, tensor<?xi32>

  // expected-remark @below {{are key/value heads, which ranks may share, but are summed over by 'kerf.linear'}}
  %4 = kerf.linear %x, %half : (!x, tensor<6x12xf32>) -> tensor<?x6xf32>
  %5 = kerf.reshape %4 : tensor<?x6xf32> -> !k
  %6 = kerf.attention %q, %5, %5 causal %at : !q, !k, tensor<?xi32>
  // expected-remark @+2 {{are contracted by no linear}}
  // expected-note @below {{the op in the way}}
  %7 = kerf.linear %4, %half transposed : (tensor<?x6xf32>, tensor<6x12xf32>) -> !x
  return
}

func.func @nested(%x: !x, %w: !w) -> !x {
  %0 = scf.execute_region -> !x {
    // expected-remark @below {{stays whole on every rank, since it lies inside 'scf.execute_region'}}
    %1 = kerf.linear %x, %w : (!x, !w) -> !x
    scf.yield %1 : !x
  }
  return %0 : !x
}
