#ifndef KERF_TRANSFORMS_PASSES_TD
#define KERF_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def PrintRulesPass : Pass<"kerf-print-rules", "::mlir::ModuleOp"> {
  let summary = "Show each op's sharding rule as a remark";
  let description = [{
    A rule lists the factors of each operand's and result's dimensions, then their sizes. `a*b` is
    a product and `a+b` a concatenation; a factor is parallel unless marked `sum`, `pooled` or `whole`.
  }];
}

def SetDTypePass : Pass<"kerf-set-dtype", "::mlir::ModuleOp"> {
  let summary = "Give all floating-point tensors one element type";
  let description = "Weights are converted when they are loaded. Other dialects' ops are refused.";
  let options = [Option<"dtype", "dtype", "std::string", [{"f32"}], "f32, bf16 or f16">];
}

def RaisePass : Pass<"kerf-raise", "::mlir::ModuleOp"> {
  let summary = "Raise idioms of small ops to norms, rotations, attention, linears and splits";
  let description = [{
    For IR that was translated op for op, as from PyTorch. It finds RMS norms, rotary encoding,
    attention written as products and a softmax, repeated key/value heads, products with weights and
    their biases, and slices that take a fused projection apart. Each pattern checks its constants;
    what does not match stays as it is, and still runs and shards by its own rules.
  }];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def DetectPatternsPass : Pass<"kerf-detect-patterns", "::mlir::ModuleOp"> {
  let summary = "Find column/row patterns and GQA blocks";
  let description = [{
    Joins the factors of the ops' rules along data flow, and takes the compatible set of patterns
    that communicates least. A linear in no pattern gets the simple shard, with a remark that names
    the op in the way. The answer does not depend on the number of ranks. It is recorded as
    `kerf.blocks` on the function, and `kerf.block` and `kerf.cuts` on the ops.
  }];
  let options = [
    Option<"simpleShard", "simple-shard", "bool", "false",
           "Split every linear by columns and all-gather">,
    Option<"expertParallel", "expert-parallel", "bool", "false",
           "Deal whole experts, instead of splitting each one's width">
  ];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def PlanPass : Pass<"kerf-plan", "::mlir::ModuleOp"> {
  let summary = "Deal each block's axes over the ranks";
  let description = [{
    Turns each op's `kerf.cuts` into `kerf.layouts`, and sets `kerf.mesh` on the function.
  }];
  let options = [
    Option<"tp", "tp", "int64_t", "1", "The number of tensor-parallel ranks">,
    Option<"minLocalSize", "min-local-size", "int64_t", "1",
           "The least that a busy rank holds of a split feature dimension">
  ];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def InsertCollectivesPass : Pass<"kerf-insert-collectives", "::mlir::ModuleOp"> {
  let summary = "Convert between layouts, in a copy of each planned function";
  let description = [{
    `@f` loses its ops' annotations, and `@f_sharded` gets an op wherever a value's layout differs
    from what its user expects. Partial sums that meet in additions share one all-reduce. An RMS
    norm of split features becomes an all-reduce of their squares. Types keep their global shapes.
  }];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def PartitionPass : Pass<"kerf-partition", "::mlir::ModuleOp"> {
  let summary = "Make one function for each rank, with local shapes";
  let description = [{
    Replaces `@f_sharded` by `@f_rank0`, `@f_rank1` and so on. Each has the signature of `@f`, and
    reads only its own slices of the weights.
  }];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def VerifyShardingPass : Pass<"kerf-verify-sharding", "::mlir::ModuleOp"> {
  let summary = "Show that the rank functions together compute the original function";
  let description = [{
    Works out from the ops alone which elements and terms of which original value each local value
    holds, and checks that all ranks issue the same collectives in the same order. It reads only
    `kerf.original`, `kerf.rank` and `kerf.mesh`, which say what each function is, and changes
    nothing. An op that it does not know must run whole on replicated operands.
  }];
}

def ExtractRankPass : Pass<"kerf-extract-rank", "::mlir::ModuleOp"> {
  let summary = "Keep one rank's functions, with only its parts of the arguments";
  let description = [{
    Removes the other ranks' functions, and the originals that nothing calls. An argument of which
    the rank reads only one slice takes that slice's type, and says which it is:

    ```mlir
    %w: tensor<7x8xf32> {kerf.part = {dim = 0, of = tensor<20x8xf32>, ranges = #kerf<ranges[7:14]>}}
    ```

    Other arguments stay whole. A dense `arith.constant` is cut to the slices that the rank reads.
  }];
  let options = [Option<"rank", "rank", "int64_t", "0", "The rank to keep">];
}

#endif // KERF_TRANSFORMS_PASSES_TD
