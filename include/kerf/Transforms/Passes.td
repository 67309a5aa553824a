#ifndef KERF_TRANSFORMS_PASSES_TD
#define KERF_TRANSFORMS_PASSES_TD

include "kerf/Transforms/Options.td"

def PrintRulesPass : Pass<"kerf-print-rules", "::mlir::ModuleOp"> {
  let summary = "Show each op's sharding rule as a remark";
  let description = [{
    A rule lists the factors of each operand's and result's dimensions, then their sizes. `a*b` is
    a product and `a+b` a concatenation; a factor is parallel unless marked `sum`, `pooled` (it needs
    an all-reduced statistic) or `whole`.
  }];
}

def SetDTypePass : Pass<"kerf-set-dtype", "::mlir::ModuleOp"> {
  let summary = "Give all floating-point tensors one element type";
  let description = "Weights are converted when they are loaded. Other dialects' ops are refused.";
  let options = [Option<"dtype", "dtype", "std::string", [{"f32"}], "f32, bf16 or f16">];
}

def QuantizePass : Pass<"kerf-quantize", "::mlir::ModuleOp"> {
  let summary = "Quantise the matrices of linears and experts as they are loaded or packed";
  let description = [{
    `int4` has a scale and a zero point for each 64 inputs, and `fp8` a scale for each output. The
    embedding, the output head, routers, and matrices with very few outputs stay as they are.
  }];
  let options = [Option<"to", "to", "std::string", [{"int4"}], "int4 or fp8">];
}

def RaisePass : Pass<"kerf-raise", "::mlir::ModuleOp"> {
  let summary = "Raise idioms of small ops to norms, rotations, attention, linears and splits";
  let description = [{
    Ops of linalg, TOSA, StableHLO, tensor, arith and math first become primitive kerf ops, with
    calls inlined and layouts normalised. One that cannot stays, with a warning.

    Among the primitive ops it finds norms, rotary encoding, softmax, attention written as matmuls and a softmax, repeated key/value heads, matmuls with weights and
    their biases, and slices that take a fused projection apart. Each pattern checks its constants;
    what does not match stays as it is, and still runs and shards by its own rules.
  }];
  let options = [Option<"explain", "explain", "bool", "false",
                        "Say in a remark why each idiom that almost matched did not">];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def ToLinalgPass : Pass<"kerf-to-linalg", "::mlir::ModuleOp"> {
  let summary = "Lower to linalg on tensors, with a call for each collective";
  let description = [{
    Composite ops are decomposed, and no op, type or attribute of Kerf's is left. Each weight of a
    checkpoint becomes an argument. The calls are those of `kerf/collectives.h`.
  }];
}

def ReadTpPlanPass : Pass<"kerf-read-tp-plan", "::mlir::ModuleOp"> {
  let summary = "Pin ops to the styles of a transformers tp_plan";
  let description = [{
    Each op that a key names gets a `kerf.pin`, which detection then obeys: `columns`, `gathered`,
    `rows`, `sliced`, `experts`, `whole` or `tokens`. No other pass reads names.
  }];
  let options = [Option<"file", "file", "std::string", "", "A JSON object from names to styles">];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def DetectPatternsPass : Pass<"kerf-detect-patterns", "::mlir::ModuleOp"> {
  let summary = "Find column/row patterns and GQA blocks";
  let description = [{
    Joins the factors of the ops' rules along data flow, and takes the compatible set of patterns
    that communicates least. A linear in no pattern gets the simple shard, with a remark that names
    the op in the way. The answer does not depend on the number of ranks. It is recorded as
    `kerf.blocks` on the function, and `kerf.block` and `kerf.cuts` on the ops.

    With `reproducible`, no sum is split: a pattern's last linears get the simple shard, and its
    norms stay whole. The function gets `kerf.reproducible`, which the later passes obey and
    `--kerf-verify-sharding` checks.
  }];
  let options = [SimpleShard, ExpertParallel, Reproducible];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def PlanPass : Pass<"kerf-plan", "::mlir::ModuleOp"> {
  let summary = "Assign each block's heads and features to the tensor-parallel ranks";
  let description = [{
    Turns each op's `kerf.cuts` into `kerf.layouts`, and sets `kerf.mesh` on the function. What does
    not divide goes to other ranks in each block.
  }];
  let options = [Tp, MinLocalSize, Split, WholeGroups];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def FindLayersPass : Pass<"kerf-find-layers", "::mlir::ModuleOp"> {
  let summary = "Number the layers of each language model, for stages and for sharded weights";
  let description = [{
    A layer starts at the last place before a sequence op where only one computed value is alive.
    Each op gets a `kerf.layer`: 0 in the embedding, then from 1 on, and one more in the head. It must run
    before `--kerf-insert-collectives`, and `--kerf-replicate` removes the numbers.
  }];
}

def InsertCollectivesPass : Pass<"kerf-insert-collectives", "::mlir::ModuleOp"> {
  let summary = "Convert between layouts, in a copy of each planned function";
  let description = [{
    `@f` loses its ops' annotations, and `@f_sharded` gets an op wherever a value's layout differs
    from what its user expects. Partial sums that meet in additions share one all-reduce. An RMS
    norm of split features becomes an all-reduce of their squares. Types keep their global shapes.

    With `sequence-parallel`, the ops between a language model's blocks work on a shard of the tokens,
    so a reduce-scatter and an all-gather take the place of each all-reduce.
  }];
  let options = [SequenceParallel];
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

def SplitContextPass : Pass<"kerf-split-context", "::mlir::ModuleOp"> {
  let summary = "Add context parallelism: each rank computes and caches every n-th position";
  let description = [{
    An attention gathers its queries, attends to the rank's own keys, and merges the ranks' results.
    This and the next two passes each multiply the rank functions, and must run in this order.
  }];
  let options = [Cp];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def SplitStagesPass : Pass<"kerf-split-stages", "::mlir::ModuleOp"> {
  let summary = "Add pipeline parallelism: each rank runs some consecutive layers";
  let description = [{
    A stage receives what is alive at its start, reads only its own weights, and sends what later
    ones need. Only the last returns a result. The original gets the layers of each as `kerf.stages`.
  }];
  let options = [Pp, Stages];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def ReplicatePass : Pass<"kerf-replicate", "::mlir::ModuleOp"> {
  let summary = "Add data parallelism: each replica takes some of the requests";
  let description = [{
    With `shard-weights`, a replica keeps only its part of each matrix. A layer's all-gathers start
    where the layer before it does, and each is awaited at its first use.

    With `shard-experts`, it keeps only some of the experts instead. Their inputs are all-gathered
    from all replicas, and their results reduce-scattered.
  }];
  let options = [Dp, ShardWeights, ShardExperts];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def OverlapPass : Pass<"kerf-overlap", "::mlir::ModuleOp"> {
  let summary = "Await each collective of a language model as late as its readers allow";
  let description = [{
    Ops that do not depend on a collective move in front of its `kerf.await`. A bundle with such
    awaits also runs a long prefill as two micro-batches, which take turns at each collective.
  }];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def SinkGathersPass : Pass<"kerf-sink-gathers", "::mlir::ModuleOp"> {
  let summary = "Gather the logits only where the loss or the caller reads them";
  let description = [{
    In each rank function, an all-gather along `tp` moves past a soft cap, a conversion or any other
    ops that treat its features alike, if they lead only to a `kerf.foreign` loss or to the result.
    A trainer can then compute the loss from the parts.
  }];
}

def DeriveGradientsPass : Pass<"kerf-derive-gradients", "::mlir::ModuleOp"> {
  let summary = "Say where the backward pass communicates, and which ranks sum each gradient";
  let description = [{
    For each function with `kerf.trained`, which lists the weights to train. Its first result is
    differentiated. Each collective on a path from such a weight to that result gets its adjoint as
    `kerf.backward`. Every rank then has a term of the gradient of what it holds, so the function
    gets `kerf.weight_parts`, which says who holds what. With `replicas`, the ranks are repeated
    for data parallelism, as the outermost axis.
  }];
  let options = [Option<"replicas", "replicas", "int64_t", "1", "The data-parallel replicas">];
  let dependentDialects = ["::kerf::KerfDialect"];
}

def VerifyShardingPass : Pass<"kerf-verify-sharding", "::mlir::ModuleOp"> {
  let summary = "Show that the rank functions together compute the original function";
  let description = [{
    Works out from the ops alone which elements and terms of which original value each local value
    holds, and checks that all ranks issue the same collectives in the same order. It reads only
    `kerf.original`, `kerf.rank` and `kerf.mesh`, which say what each function is, and changes
    nothing. An op that it does not know must run whole on replicated operands.

    For a function with `kerf.trained`, it also checks that no sum of a gradient is missing or done
    twice.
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
