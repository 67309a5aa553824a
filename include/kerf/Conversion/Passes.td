#ifndef KERF_CONVERSION_PASSES_TD
#define KERF_CONVERSION_PASSES_TD

include "mlir/Pass/PassBase.td"

def AddProbesPass : Pass<"kerf-add-probes", "::mlir::ModuleOp"> {
  let summary = "Mark each op's inputs, weights and outputs for `kerf-run --trace`";
  let description = [{
    Each `kerf_rt.probe` says what its operand holds of the original function, as the verifier
    derives it. Probes do not change how the other ops are merged or fused.
  }];
  let dependentDialects = ["::kerf::rt::RuntimeDialect"];
}

def LowerToRuntimePass : Pass<"kerf-lower-to-runtime", "::mlir::func::FuncOp"> {
  let summary = "Lower a language model's rank functions to `kerf_rt`";
  let description = [{
    The function takes token ids and positions and returns logits, and each activation has one
    dynamic dimension, its first. Reshapes vanish and splits become views. Activations are f32 on
    the CPU; on CUDA they have the model's type, except that the logits of a linear are f32.
    Between a dispatch and a combine, buffers have room only for the experts that a token chose.
  }];
  let options = [Option<"target", "target", "std::string", [{"cpu"}], "cpu or cuda">];
  let dependentDialects = ["::kerf::rt::RuntimeDialect"];
}

def LowerGraphPass : Pass<"kerf-lower-graph", "::mlir::ModuleOp"> {
  let summary = "Lower the rank functions of a graph, which is any other function, to `kerf_rt`";
  let description = [{
    Each size becomes a formula of the inputs' sizes, and what ops need of those becomes a
    requirement that the runtime checks. Transposes, slices, broadcasts and most reshapes become
    strides. A chain of elementwise ops becomes one formula, an op that depends only on weights runs
    at load, and one without a kernel is decomposed.
  }];
  let options = [Option<"target", "target", "std::string", [{"cpu"}], "cpu or cuda">];
  let dependentDialects = ["::kerf::rt::RuntimeDialect"];
}

def SelectOutputsPass : Pass<"kerf-select-outputs", "::mlir::func::FuncOp"> {
  let summary = "After the last op that needs all tokens, compute only those with wanted logits";
  let description = [{
    In a prefill this spares the output head and the last MLP for all but each request's last
    token. It must run before any pass that removes ops, so that all ranks switch at the same place.
  }];
}

def MergeLinearsPass : Pass<"kerf-merge-linears", "::mlir::func::FuncOp"> {
  let summary = "Run linears that share an input as one matmul";
  let description = [{
    Each part starts at a multiple of 8 columns, so uneven shards keep 16-byte alignment. A weight
    that is also used elsewhere is left alone, since merging would store it twice.
  }];
}

def FuseKernelsPass : Pass<"kerf-fuse-kernels", "::mlir::func::FuncOp"> {
  let summary = "Fuse all-reduce + residual + norm, activation * gate, and rotary + attention";
  let description = [{
    For the CPU, it also fuses a norm or an elementwise op with the linear right after it.
  }];
  let options = [Option<"target", "target", "std::string", [{"cpu"}], "cpu or cuda">];
}

def SplitSamplingPass : Pass<"kerf-split-sampling", "::mlir::ModuleOp"> {
  let summary = "Pick greedy tokens by a distributed argmax, without gathering the vocabulary";
  let description = [{
    Where every rank ends by gathering its logits, each also finds its own best token, and two
    numbers a rank are exchanged. Those ops are marked `kerf_rt.only = "greedy"`, and the gather
    `kerf_rt.only = "logits"`. A step runs the first if all its requests are greedy and nobody wants
    their logits, and else the second.
  }];
}

def PlanArenaPass : Pass<"kerf-plan-arena", "::mlir::func::FuncOp"> {
  let summary = "Place the buffers in an arena for each number of rows, by liveness";
  let description = [{
    A language model has one for tokens and one for outputs. Offsets and sizes are in bytes for each
    row, so one plan serves any step and any inputs. A result never
    overlaps its op's operands. Ops that only probes need are marked `kerf_rt.traced`, and their
    buffers come after all others.
  }];
}

#endif // KERF_CONVERSION_PASSES_TD
