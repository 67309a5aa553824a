#ifndef KERF_RUNTIME_ENUMS_TD
#define KERF_RUNTIME_ENUMS_TD

include "mlir/IR/EnumAttr.td"

def Runtime_Role : I32EnumAttr<"Role", "what a tensor is to an op", [
    I32EnumAttrCase<"Input", 0, "input">, I32EnumAttrCase<"Weight", 1, "weight">,
    I32EnumAttrCase<"Output", 2, "output">]> {
  let cppNamespace = "::kerf::rt";
}

def Runtime_Share : I32EnumAttr<"Share", "which tokens a buffer has", [
    I32EnumAttrCase<"Whole", 0, "whole">, I32EnumAttrCase<"ContextShard", 1, "stripe">,
    I32EnumAttrCase<"SequenceShard", 2, "run">, I32EnumAttrCase<"AllReplicas", 3, "replicas">]> {
  let cppNamespace = "::kerf::rt";
}

// In the order of Program.fbs. The first four are those of kerf.reduce.
def Runtime_AlongKind : I32EnumAttr<"AlongKind", "op along a dimension", [
    I32EnumAttrCase<"Sum", 0, "sum">, I32EnumAttrCase<"Mean", 1, "mean">,
    I32EnumAttrCase<"Max", 2, "max">, I32EnumAttrCase<"Min", 3, "min">,
    I32EnumAttrCase<"Cumsum", 4, "cumsum">, I32EnumAttrCase<"Softmax", 5, "softmax">,
    I32EnumAttrCase<"TopK", 6, "top_k">, I32EnumAttrCase<"Scatter", 7, "scatter">,
    I32EnumAttrCase<"Take", 8, "take">, I32EnumAttrCase<"Dot", 9, "dot">,
    I32EnumAttrCase<"Gather", 10, "gather">]> {
  let cppNamespace = "::kerf::rt";
}

#endif // KERF_RUNTIME_ENUMS_TD
