// The faults that other engines have shipped, planted one at a time in a correct sharding.
// RUN: kerf-opt %s --kerf-auto-shard='tp=3' --mlir-print-debuginfo --mlir-print-local-scope -o %t
// RUN: kerf-opt %t --kerf-verify-sharding -o /dev/null

// DEFINE: %{rank1} = /@block_rank1/,/return/
// DEFINE: %{refused} = not kerf-opt --kerf-verify-sharding 2>&1 | FileCheck %s --check-prefix

// RUN: sed '%{rank1} s/head_offset = 4/head_offset = 0/' %t | %{refused} HEADS
// HEADS: faults.mlir:[[#]]:[[#]]: error: 'kerf.attention' (attn) on rank 1: query heads 6..7 read key/value head 0, but belong to head 1

// RUN: sed '%{rank1} s/head_offset = 4 : i64/&, window = 9/' %t | %{refused} WINDOW
// WINDOW: (attn) on rank 1: has other attributes than attn in the original

// The fused weight cut as one matrix.
// RUN: sed '%{rank1} s/\[16:32, 48:64\]/[16:48]/' %t | %{refused} FUSED
// FUSED: 'kerf.attention' (attn) on rank 1: operand 1 holds q[:, 8..9, :], but should hold k

// RUN: sed '%{rank1} s/\[0:8\]\[16:32\]/[0:8][12:28]/' %t | %{refused} SHIFTED
// SHIFTED: 'kerf.linear' (o) on rank 1: pairs flat[:, 16..31] with o.w[:, 12..27], which do not line up

// RUN: sed -E '%{rank1} s/^(.*linear %%[0-9]+, %%[0-9]+)( : .*8x16xf32>)(.*)/%%b = kerf.weight "o.b" : tensor<8xf32>\n\1, %%b\2, tensor<8xf32>\3/' %t | %{refused} BIAS
// BIAS: 'kerf.all_reduce' (o) on rank 1: adds the bias of o, which rank 0 has added already

// RUN: sed -E 's/(linear %%[0-9]+, %%[0-9]+), %%[0-9]+( : .*8x16xf32>), tensor<8xf32>/\1\2/' %t | %{refused} NO-BIAS
// NO-BIAS: 'kerf.rms_norm' (norm) on rank 0: reads a partial sum of o that lacks the bias of o

// RUN: sed -E 's/^ *(%%[0-9]+) = kerf.all_reduce (%%[0-9]+)(.*)/%%once = kerf.all_reduce \2\3\n\1 = kerf.all_reduce %%once\3/' %t | %{refused} TWICE
// TWICE: 'kerf.all_reduce' (o) on rank 1: adds all of o, which rank 0 has added already

// RUN: sed -E 's/kerf.all_reduce (%%[0-9]+)/kerf.slice \1 dim 1 [0:8]/; s/(slice .* : )(tensor<.x8xf32>)/\1\2 -> \2/' %t > %t.dropped
// RUN: cat %t.dropped | %{refused} DROPPED
// DROPPED: 'kerf.rms_norm' (norm) on rank 0: reads a partial sum of o that lacks input features 16..47 of o

// RUN: sed -E '%{rank1} s/kerf.all_reduce (%%[0-9]+)/kerf.activation relu \1/' %t | %{refused} DEADLOCK
// DEADLOCK: on rank 1: returns while rank 0 issues all_reduce of tensor<?x8xf32> (o), so the ranks would deadlock

// RUN: sed '%{rank1} s/"qkv.w"/"other.w"/' %t | %{refused} WEIGHT
// WEIGHT: on rank 1: the original reads no weight "other.w" of this shape and type

// kerf-compile takes sharded IR, and verifies it too.
// RUN: kerf-compile %t | grep '^verified'
// RUN: not kerf-compile %t.dropped 2>&1 | FileCheck %s --check-prefix=DROPPED
// RUN: kerf-compile %t.dropped --no-verify | grep '^NOT verified'
// RUN: not kerf-compile %t --mesh tp=2 2>&1 | grep 'is already sharded, for tp=3'

// Twelve query heads of 4 on two key/value heads, so rank 1 straddles both groups.
func.func @block(%x: tensor<?x8xf32>, %at: tensor<?xi32>) -> tensor<?x8xf32> {
  %w = kerf.weight "qkv.w" : tensor<64x8xf32>
  %qkv = kerf.linear %x, %w : (tensor<?x8xf32>, tensor<64x8xf32>) -> tensor<?x64xf32> loc("qkv")
  %p:3 = kerf.split %qkv dim 1 : tensor<?x64xf32> -> tensor<?x48xf32>, tensor<?x8xf32>, tensor<?x8xf32> loc("parts")
  %q = kerf.reshape %p#0 : tensor<?x48xf32> -> tensor<?x12x4xf32> loc("q")
  %k = kerf.reshape %p#1 : tensor<?x8xf32> -> tensor<?x2x4xf32> loc("k")
  %v = kerf.reshape %p#2 : tensor<?x8xf32> -> tensor<?x2x4xf32> loc("v")
  %a = kerf.attention %q, %k, %v causal %at : tensor<?x12x4xf32>, tensor<?x2x4xf32>, tensor<?xi32> loc("attn"("faults.mlir":1:1))
  %flat = kerf.reshape %a : tensor<?x12x4xf32> -> tensor<?x48xf32> loc("flat")
  %o_w = kerf.weight "o.w" : tensor<8x48xf32>
  %o_b = kerf.weight "o.b" : tensor<8xf32>
  %o = kerf.linear %flat, %o_w, %o_b : (tensor<?x48xf32>, tensor<8x48xf32>, tensor<8xf32>) -> tensor<?x8xf32> loc("o")
  %y = kerf.rms_norm %o epsilon 1.0e-6 : tensor<?x8xf32> loc("norm")
  return %y : tensor<?x8xf32>
}
