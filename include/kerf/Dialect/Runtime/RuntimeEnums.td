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
    I32EnumAttrCase<"SequenceShard", 2, "run">]> {
  let cppNamespace = "::kerf::rt";
}

#endif // KERF_RUNTIME_ENUMS_TD
