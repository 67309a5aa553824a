#ifndef KERF_BASE_TD
#define KERF_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Kerf_Dialect : Dialect {
  let name = "kerf";
  let cppNamespace = "::kerf";
  let summary = "Transformer graphs, and their sharding over ranks";
  let description = [{
    A model is a `func.func` of a few general ops on builtin tensors. Feature sizes are static;
    leading dimensions may be dynamic. A model says nothing about sharding: each op has one rule
    (`kerf-opt --kerf-print-rules` shows it), and the passes derive the rest from those rules.

    A language model takes token ids and positions, both `tensor<?xi32>`, and returns logits. Its
    function may have the attributes `kerf.context_length` (an integer) and `kerf.eos_tokens` (an
    `array<i32>`). Any other function's arguments and results may have a `kerf.name`,
    under which `kerf-run` reads and writes them. `kerf.version` on the module is the version of this format, 1 if absent.
  }];
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
  let hasRegionResultAttrVerify = 1;
  let extraClassDeclaration = [{
    void registerAttributes();
    void registerBytecode();
  }];
}

//===----------------------------------------------------------------------===//
// Enums
//===----------------------------------------------------------------------===//

class Kerf_Enum<string name, string summary, list<I32EnumAttrCase> cases>
    : I32EnumAttr<name, summary, cases> {
  let cppNamespace = "::kerf";
}

def Kerf_Activation : Kerf_Enum<"Activation", "activation function", [
  I32EnumAttrCase<"Silu", 1, "silu">,
  I32EnumAttrCase<"Gelu", 2, "gelu">,
  I32EnumAttrCase<"GeluTanh", 3, "gelu_tanh">,
  I32EnumAttrCase<"Relu", 4, "relu">,
  I32EnumAttrCase<"Tanh", 5, "tanh">,
  I32EnumAttrCase<"Sigmoid", 6, "sigmoid">]>;

// In the order of their operand counts, on which MapOp::verify relies.
def Kerf_Function : Kerf_Enum<"Function", "elementwise function", [
  I32EnumAttrCase<"Convert", 0, "convert">,
  I32EnumAttrCase<"Neg", 1, "neg">,
  I32EnumAttrCase<"Abs", 2, "abs">,
  I32EnumAttrCase<"Floor", 3, "floor">,
  I32EnumAttrCase<"Exp", 4, "exp">,
  I32EnumAttrCase<"Expm1", 5, "expm1">,
  I32EnumAttrCase<"Log", 6, "log">,
  I32EnumAttrCase<"Log1p", 7, "log1p">,
  I32EnumAttrCase<"Sqrt", 8, "sqrt">,
  I32EnumAttrCase<"Rsqrt", 9, "rsqrt">,
  I32EnumAttrCase<"Sin", 10, "sin">,
  I32EnumAttrCase<"Cos", 11, "cos">,
  I32EnumAttrCase<"Erf", 12, "erf">,
  I32EnumAttrCase<"Add", 13, "add">,
  I32EnumAttrCase<"Sub", 14, "sub">,
  I32EnumAttrCase<"Mul", 15, "mul">,
  I32EnumAttrCase<"Div", 16, "div">,
  I32EnumAttrCase<"FloorDiv", 17, "floor_div">,
  I32EnumAttrCase<"Rem", 18, "rem">,
  I32EnumAttrCase<"Pow", 19, "pow">,
  I32EnumAttrCase<"Min", 20, "min">,
  I32EnumAttrCase<"Max", 21, "max">,
  I32EnumAttrCase<"Eq", 22, "eq">,
  I32EnumAttrCase<"Ne", 23, "ne">,
  I32EnumAttrCase<"Lt", 24, "lt">,
  I32EnumAttrCase<"Le", 25, "le">,
  I32EnumAttrCase<"And", 26, "and">,
  I32EnumAttrCase<"Or", 27, "or">,
  I32EnumAttrCase<"Xor", 28, "xor">,
  I32EnumAttrCase<"Select", 29, "select">]>;

def Kerf_Reduction : Kerf_Enum<"Reduction", "reduction", [
  I32EnumAttrCase<"Sum", 0, "sum">,
  I32EnumAttrCase<"Mean", 1, "mean">,
  I32EnumAttrCase<"Max", 2, "max">,
  I32EnumAttrCase<"Min", 3, "min">]>;

def Kerf_BlockKind : Kerf_Enum<"BlockKind", "kind of block", [
  I32EnumAttrCase<"Attention", 0, "attention">,
  I32EnumAttrCase<"Mlp", 1, "mlp">,
  I32EnumAttrCase<"Linear", 2, "linear">,
  I32EnumAttrCase<"Embedding", 3, "embedding">,
  I32EnumAttrCase<"Moe", 4, "moe">]>;

def Kerf_Strategy : Kerf_Enum<"Strategy", "way to shard a block", [
  I32EnumAttrCase<"ColumnRow", 0, "column_row">,
  I32EnumAttrCase<"Simple", 1, "simple">,
  I32EnumAttrCase<"Vocabulary", 2, "vocabulary">,
  I32EnumAttrCase<"ExpertParallel", 3, "expert_parallel">,
  I32EnumAttrCase<"Row", 4, "row">]>;

def Kerf_Pin : Kerf_Enum<"Pin", "way in which an op must be split", [
  // These two split by output features. The first may be part of a pattern; the second gathers.
  I32EnumAttrCase<"Columns", 0, "columns">,
  I32EnumAttrCase<"Gathered", 1, "gathered">,
  // These two split by input features. The first may be part of a pattern; the second may not.
  I32EnumAttrCase<"Rows", 2, "rows">,
  I32EnumAttrCase<"Sliced", 3, "sliced">,
  I32EnumAttrCase<"Experts", 4, "experts">,
  // With these two the weights stay whole. The second also turns on sequence parallelism.
  I32EnumAttrCase<"Whole", 5, "whole">,
  I32EnumAttrCase<"Tokens", 6, "tokens">]>;

//===----------------------------------------------------------------------===//
// Layouts
//===----------------------------------------------------------------------===//

class Kerf_Attr<string name, string attrMnemonic> : AttrDef<Kerf_Dialect, name> {
  let mnemonic = attrMnemonic;
}

def Kerf_RangesAttr : Kerf_Attr<"Ranges", "ranges"> {
  let summary = "A set of indices along one dimension";
  let description = [{
    Half-open ranges that ascend and do not overlap, such as `[0:64, 128:192]`. `[]` is empty.
  }];
  let parameters = (ins ArrayRefParameter<"::kerf::Range">:$ranges);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    int64_t size() const { return totalSize(getRanges()); }
    /// One past the last index.
    int64_t limit() const { return getRanges().empty() ? 0 : getRanges().back().end; }
  }];
}

def Kerf_ReplicatedAttr : Kerf_Attr<"Replicated", "replicated"> {
  let summary = "The layout in which every rank holds the whole value";
}

def Kerf_PartialAttr : Kerf_Attr<"Partial", "partial"> {
  let summary = "The layout in which the value is the sum of what the ranks hold";
}

def Kerf_BalancedAttr : Kerf_Attr<"Balanced", "balanced"> {
  let summary = "The layout in which each rank holds a sequence-parallel shard of the tokens";
}

def Kerf_SplitAttr : Kerf_Attr<"Split", "split"> {
  let summary = "The layout in which each rank holds some indices of one dimension";
  let description = [{
    The ranks' sets may be uneven, overlapping, in several segments or empty:

    ```mlir
    #kerf.split<dim 0: [0:128], [64:192], []>
    ```
  }];
  let parameters = (ins "unsigned":$dim, ArrayRefParameter<"::kerf::RangesAttr">:$ranks);
  let assemblyFormat = "`<` `dim` $dim `` `:` $ranks `>`";
}

//===----------------------------------------------------------------------===//
// Quantisation
//===----------------------------------------------------------------------===//

// In the order of Encoding::Layout.
def Kerf_StoredLayout : Kerf_Enum<"StoredLayout", "layout of a quantised weight in a checkpoint", [
  I32EnumAttrCase<"Plain", 0, "plain">,
  I32EnumAttrCase<"Packed", 1, "packed">,
  I32EnumAttrCase<"Blocks", 2, "blocks">,
  I32EnumAttrCase<"Awq", 3, "awq">,
  I32EnumAttrCase<"Gptq", 4, "gptq">,
  I32EnumAttrCase<"GptqV2", 5, "gptq_v2">]> {
  let genSpecializedAttr = 0;
}

def Kerf_BlockScaledAttr : Kerf_Attr<"BlockScaled", "block_scaled"> {
  let summary = "A weight that is stored as codes, with a scale for each block of them";
  let description = [{
    A value is its code, less a zero point, times the scale of its block. The codes are `f8E4M3FN`,
    `f4E2M1FN`, `ui4` or `ui8`. The blocks tile the last two dimensions, and those at the edges may
    be smaller. A side of 0 covers the whole matrix. The scales are in the tensor that `suffix` names.

    - `layout` says which tensors the checkpoint has, and how they pack their entries.
    - `scales` is their type, by default `f32`. With `f8E4M3FN`, the matrix also has one factor.
    - Without `zeros`, the zero point of an integer is the middle of its range.
    - If it is `reordered`, a table gives each input's block.
    - If it is `transposed`, the weight is `[inputs, outputs]`. A block is outputs by inputs anyway.
    - With `from_floats`, the checkpoint has floats, which are quantised as they are read.

    ```mlir
    #kerf.block_scaled<f8E4M3FN, [128, 128], "_scale_inv">
    #kerf.block_scaled<ui4, [1, 128], "scales", layout = awq, scales = f16, zeros = true>
    ```
  }];
  let parameters = (ins "::mlir::Type":$codes, "int64_t":$rows, "int64_t":$columns,
                        "::mlir::StringAttr":$suffix,
                        DefaultValuedParameter<"StoredLayout", "StoredLayout::Plain">:$layout,
                        OptionalParameter<"::mlir::Type">:$scales,
                        DefaultValuedParameter<"bool", "false">:$zeros,
                        DefaultValuedParameter<"bool", "false">:$reordered,
                        DefaultValuedParameter<"bool", "false">:$transposed,
                        DefaultValuedParameter<"bool", "false">:$from_floats);
  let assemblyFormat = [{
    `<` $codes `,` `[` $rows `,` $columns `]` `,` $suffix
    (`,` struct($layout, $scales, $zeros, $reordered, $transposed, $from_floats)^)? `>`
  }];
  let genVerifyDecl = 1;
}

//===----------------------------------------------------------------------===//
// What detection hands to planning
//===----------------------------------------------------------------------===//

def Kerf_AxisAttr : Kerf_Attr<"Axis", "axis"> {
  let summary = "Something that a block can split over the ranks";
  let description = [{
    There are `units` of it, each of `unit_size` features: the graph's `min_local_size`. Where it
    runs through an attention's query or key/value heads, `heads` or `kv_heads` is their number. A
    key/value axis names the query axis that it follows as its `leader`, by index in the block.
  }];
  let parameters = (ins "int64_t":$units, "int64_t":$unit_size,
                        DefaultValuedParameter<"int64_t", "0">:$heads,
                        DefaultValuedParameter<"int64_t", "0">:$kv_heads,
                        OptionalParameter<"std::optional<unsigned>">:$leader);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Kerf_BlockAttr : Kerf_Attr<"Block", "block"> {
  let summary = "Ops that are sharded together";
  let description = [{
    `kerf.blocks` on a function lists its blocks in graph order, and `kerf.block` on an op is an
    index into that list. `reason` says why a linear fits no pattern. Planning adds `deals`: for
    each axis, the units that are assigned to each rank.
  }];
  let parameters = (ins "::kerf::BlockKind":$kind, "::kerf::Strategy":$strategy,
                        ArrayRefParameter<"::kerf::AxisAttr">:$axes,
                        OptionalArrayRefParameter<"::kerf::SplitAttr">:$deals,
                        OptionalParameter<"::mlir::StringAttr">:$reason);
  let assemblyFormat = [{
    `<` $kind `,` $strategy `,` `axes` `=` `[` $axes `]` (` ` `deals` `=` `[` $deals^ `]`)?
    (`because` $reason^)? `>`
  }];
  let genVerifyDecl = 1;
}

def Kerf_CutAttr : Kerf_Attr<"Cut", "cut"> {
  let summary = "A split layout that awaits the assignment of its block's axes to ranks";
  let description = [{
    Dimension `dim` is a sequence of segments. Segment `i` runs through all units of axis
    `axes[i]`, with `strides[i]` indices for each. Stacked q, k and v with heads of 64 are:

    ```mlir
    #kerf.cut<dim 1: axes[0, 1, 1] strides[64, 64, 64]>
    ```
  }];
  let parameters = (ins "unsigned":$dim, ArrayRefParameter<"int64_t">:$axes,
                        ArrayRefParameter<"int64_t">:$strides);
  let assemblyFormat = "`<` `dim` $dim `` `:` `axes` `[` $axes `]` `strides` `[` $strides `]` `>`";
  let genVerifyDecl = 1;
}

//===----------------------------------------------------------------------===//
// Training
//===----------------------------------------------------------------------===//

def Kerf_WeightPartAttr : Kerf_Attr<"WeightPart", "weight_part"> {
  let summary = "Elements of a weight that the same ranks keep in training";
  let description = [{
    `ranges` has an entry for each dimension. If the part is `summed`, its gradient is the sum of
    what those ranks compute. A frozen weight, or one that the loss does not depend on, is not.

    ```mlir
    #kerf.weight_part<"k.weight", ranks = [0, 1], summed = true, ranges = [[64:128], [0:576]]>
    ```
  }];
  let parameters = (ins "::mlir::StringAttr":$weight, ArrayRefParameter<"int64_t">:$ranks,
                        "bool":$summed, OptionalArrayRefParameter<"::kerf::RangesAttr">:$ranges);
  let assemblyFormat = [{
    `<` $weight `,` `ranks` `=` `[` $ranks `]` `,` `summed` `=` $summed
    (`,` `ranges` `=` `[` $ranges^ `]`)? `>`
  }];
}

//===----------------------------------------------------------------------===//
// Interfaces
//===----------------------------------------------------------------------===//

def Kerf_ShardableOpInterface : OpInterface<"ShardableOpInterface"> {
  let cppNamespace = "::kerf";
  let description = [{
    An op that says how it may be split. An op without this interface runs whole on every rank.
  }];
  let methods = [
    InterfaceMethod<"Which factors make up each dimension, and what each factor allows.",
      "::kerf::ShardingRule", "getShardingRule">,
    InterfaceMethod<[{
        Sets the attributes that tell a rank's copy of `original` where its operands lie.
        `firstIndex(operand, dim)` is the global index of the first local one.
      }],
      "void", "localize",
      (ins "::mlir::Operation *":$original,
           "::llvm::function_ref<int64_t(unsigned, unsigned)>":$firstIndex),
      "", "return;">
  ];
}

def Kerf_SequenceOpInterface : OpInterface<"SequenceOpInterface"> {
  let cppNamespace = "::kerf";
  let description = [{
    An op whose result for a token depends on earlier tokens of the same request. When a model is
    served, such an op must see every token, and keeps state from one step to the next.
  }];
  let methods = [
    InterfaceMethod<"Each token's position in its request. A new request starts at 0.",
      "::mlir::Value", "getPositions">,
    InterfaceMethod<"What it keeps.", "::kerf::SequenceState", "getState">
  ];
}

// The op's kernel reads the step's own token ids or positions, so it runs on all the step's rows.
def Kerf_ReadsIds : NativeOpTrait<"ReadsIds"> { let cppNamespace = "::kerf"; }

def Kerf_CollectiveOpInterface : OpInterface<"CollectiveOpInterface"> {
  let cppNamespace = "::kerf";
  let description = "An op that all ranks along a mesh axis must issue, in the same order.";
  let methods = [InterfaceMethod<"The mesh axis.", "::llvm::StringRef", "getAxis">];
}

#endif // KERF_BASE_TD
