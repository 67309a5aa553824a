// Stand-ins for StableHLO's dialects, torch-mlir's tm_tensor and IREE's iree_linalg_ext and util,
// of which no distribution has a library for this MLIR. Their ops stay unregistered and their
// attributes are text. They read the generic form of any op, and the usual form of those that Kerf
// translates.
#include "kerf/Upstream/Upstream.h"

#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

/// Most ops are written as operands and `key = value`, then attributes, then types.
class UsualForm {
public:
  UsualForm(OpAsmParser &parser, OperationState &state)
      : parser(parser), b(parser.getBuilder()), state(state), name(state.name.stripDialect()) {}

  ParseResult parse() {
    if (llvm::is_contained({"tm_tensor", "iree_linalg_ext"}, state.name.getDialectNamespace()) &&
        name != "yield")
      return name == "scan"      ? parseAlong({"dimension", "inclusive"}, {"ins", "outs"})
             : name == "sort"    ? parseAlong({"dimension"}, {"outs"})
             : name == "scatter" ? parseScatter()
                                 : refuse();
    if (state.name.getDialectNamespace() == "util")
      return parseAsFunc();
    if (state.name.getDialectNamespace() == "sdy")
      return name == "mesh" || name == "sharding_constraint" || name == "reshard" ? parseHint()
                                                                                  : refuse();
    if (name == "constant")
      return parseConstant();
    if (name == "reduce")
      return parseReduce();
    if (name == "convolution")
      return parseConvolution();
    if (name == "custom_call")
      return parseCustomCall();
    if (name == "while")
      return parseWhile();
    if (name == "top_k")
      return parseTopK();
    if (!isKnown())
      return refuse();
    if (std::string label; name == "composite" && succeeded(parser.parseOptionalString(&label)))
      state.addAttribute("name", b.getStringAttr(label));
    if (parser.parseCommaSeparatedList([&] { return parseItem(); }) ||
        (name == "slice" && parseRanges()) || parser.parseOptionalAttrDict(state.attributes))
      return failure();
    if (!dotFields.empty())
      state.addAttribute("dot_dimension_numbers",
                         opaque("dot<" + llvm::join(dotFields, ", ") + ">"));
    return parseTypes();
  }

private:
  bool isKnown() const {
    constexpr StringRef kNames =
        "abs add and broadcast_in_dim ceil clamp compare complex composite concatenate convert "
        "cosine divide dot dot_general dynamic_broadcast_in_dim dynamic_iota dynamic_reshape "
        "dynamic_slice dynamic_update_slice erf erfc exponential exponential_minus_one floor fma "
        "get_dimension_size imag iota is_finite log log_plus_one logistic maximum minimum multiply "
        "negate not optimization_barrier or pad power real real_dynamic_slice remainder reshape "
        "return reverse round_nearest_afz round_nearest_even rsqrt select sign sine slice sqrt "
        "square subtract tanh transpose xor yield";
    StringRef plain = name;
    if (state.name.getDialectNamespace() == "chlo")
      plain.consume_front("broadcast_");
    return llvm::is_contained(llvm::split(kNames, ' '), plain);
  }

  ParseResult refuse() {
    return parser.emitError(parser.getNameLoc())
           << "can be read only in the generic form, which JAX prints with "
              "lowered.compiler_ir().operation.get_asm(print_generic_op_form=True), and "
              "any opt tool with --mlir-print-op-generic";
  }

  /// IREE's own functions, calls and returns are written as those of func are, and become those.
  ParseResult parseAsFunc() {
    if (name != "func" && name != "call" && name != "return")
      return parser.emitError(parser.getNameLoc())
             << "cannot be read; stop iree-compile at --compile-to=input";
    state.getContext()->loadDialect<func::FuncDialect>();
    state.name = OperationName(("func." + name).str(), state.getContext());
    return state.name.getParseAssemblyFn()(parser, state);
  }

  Attribute opaque(const Twine &text) {
    return OpaqueAttr::get(b.getStringAttr(state.name.getDialectNamespace()), text.str(),
                           b.getNoneType());
  }

  ParseResult parseNumbers(SmallVector<int64_t> &numbers) {
    return parser.parseCommaSeparatedList(
        AsmParser::Delimiter::Square, [&] { return parser.parseInteger(numbers.emplace_back()); });
  }

  ParseResult parseConstant() {
    TypedAttr value;
    if (parser.parseOptionalAttrDict(state.attributes) ||
        parser.parseAttribute(value, "value", state.attributes))
      return failure();
    state.addTypes(value.getType());
    return success();
  }

  /// `@target(%x, %y) {attributes} : types`
  ParseResult parseCustomCall() {
    StringAttr target;
    if (parser.parseSymbolName(target, "call_target_name", state.attributes) ||
        parser.parseOperandList(operands, AsmParser::Delimiter::Paren) ||
        parser.parseOptionalAttrDict(state.attributes))
      return failure();
    return parseTypes();
  }

  /// `@mesh = <["x"=2]>` or `%x <@mesh, [{"x", ?}, {}]> : type`. Nothing reads what is in brackets.
  ParseResult parseHint() {
    StringAttr symbol;
    if ((name == "mesh"
             ? parser.parseSymbolName(symbol, "sym_name", state.attributes) || parser.parseEqual()
             : failed(parser.parseOperand(operands.emplace_back()))) ||
        parser.parseLess())
      return failure();
    for (std::string word; failed(parser.parseOptionalGreater());) {
      APInt number;
      if (parser.parseOptionalLSquare() && parser.parseOptionalRSquare() &&
          parser.parseOptionalLBrace() && parser.parseOptionalRBrace() &&
          parser.parseOptionalLParen() && parser.parseOptionalRParen() &&
          parser.parseOptionalComma() && parser.parseOptionalEqual() &&
          parser.parseOptionalColon() && parser.parseOptionalQuestion() &&
          parser.parseOptionalSymbolName(symbol) && parser.parseOptionalKeywordOrString(&word) &&
          parser.parseInteger(number))
        return failure();
    }
    return failure(parser.parseOptionalAttrDict(state.attributes) ||
                   (name != "mesh" && parseTypes()));
  }

  /// `(%carried = %first, ...) : types cond {...} do {...}`
  ParseResult parseWhile() {
    SmallVector<OpAsmParser::Argument> carried;
    if (parser.parseAssignmentList(carried, operands) ||
        parser.parseOptionalColonTypeList(state.types) ||
        parser.resolveOperands(operands, state.types, parser.getNameLoc(), state.operands) ||
        parser.parseOptionalAttrDictWithKeyword(state.attributes))
      return failure();
    for (auto [argument, type] : llvm::zip(carried, state.types))
      argument.type = type;
    return failure(parser.parseKeyword("cond") || parser.parseRegion(*state.addRegion(), carried) ||
                   parser.parseKeyword("do") || parser.parseRegion(*state.addRegion(), carried));
  }

  /// `(%x, k = 2) : type -> (types)`
  ParseResult parseTopK() {
    IntegerAttr count;
    return failure(parser.parseLParen() || parser.parseOperand(operands.emplace_back()) ||
                   parser.parseComma() || parser.parseKeyword("k") || parser.parseEqual() ||
                   parser.parseAttribute(count, b.getI64Type(), "k", state.attributes) ||
                   parser.parseRParen() || parser.parseOptionalAttrDict(state.attributes) ||
                   parseTypes());
  }

  ParseResult parseItem() {
    OpAsmParser::UnresolvedOperand operand;
    if (OptionalParseResult parsed = parser.parseOptionalOperand(operand); parsed.has_value()) {
      operands.push_back(operand);
      return *parsed;
    }
    StringRef key;
    if (parser.parseKeyword(&key))
      return failure();
    if (succeeded(parser.parseOptionalEqual()))
      return parseSetting(key);
    if (name != "compare")
      return refuse();
    if (operands.empty())
      state.addAttribute("comparison_direction", opaque("comparison_direction " + key));
    else
      state.addAttribute("compare_type", opaque("comparison_type " + key));
    return success();
  }

  ParseResult parseSetting(StringRef key) {
    if (key == "algorithm")
      return parseAlgorithm();
    if (key == "precision")
      return parsePrecision();
    if (key == "batching_dims" || key == "contracting_dims")
      return parseDotFields(key.drop_back(StringRef("dims").size()));
    StringRef attribute = llvm::StringSwitch<StringRef>(key)
                              .Case("dim", name.ends_with("iota") ? "iota_dimension" : "dimension")
                              .Case("dims", name == "transpose" ? "permutation"
                                            : name == "reverse" ? "dimensions"
                                                                : "broadcast_dimensions")
                              .Case("sizes", "slice_sizes")
                              .Case("low", "edge_padding_low")
                              .Case("high", "edge_padding_high")
                              .Case("interior", "interior_padding")
                              .Default("");
    SmallVector<int64_t> numbers;
    if (attribute.empty())
      return refuse();
    if (key == "dim" ? parser.parseInteger(numbers.emplace_back()) : parseNumbers(numbers))
      return failure();
    state.addAttribute(attribute, key == "dim" ? Attribute(b.getI64IntegerAttr(numbers[0]))
                                               : b.getDenseI64ArrayAttr(numbers));
    return success();
  }

  ParseResult parsePrecision() {
    SmallVector<Attribute> precisions;
    auto parseOne = [&] {
      StringRef word;
      ParseResult parsed = parser.parseKeyword(&word);
      precisions.push_back(opaque("precision " + word));
      return parsed;
    };
    ParseResult parsed = parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseOne);
    state.addAttribute("precision_config", b.getArrayAttr(precisions));
    return parsed;
  }

  /// `<lhs_precision_type = bf16, ..., allow_imprecise_accumulation = false>`
  ParseResult parseAlgorithm() {
    SmallVector<std::string> fields;
    auto parseField = [&]() -> ParseResult {
      StringRef key, word;
      int64_t number = 0;
      if (parser.parseKeyword(&key) || parser.parseEqual() ||
          (failed(parser.parseOptionalKeyword(&word)) && parser.parseInteger(number)))
        return failure();
      fields.push_back((key + " = " + (word.empty() ? std::to_string(number) : word.str())).str());
      return success();
    };
    ParseResult parsed =
        parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater, parseField);
    state.addAttribute("algorithm", opaque("dot_algorithm<" + llvm::join(fields, ", ") + ">"));
    return parsed;
  }

  /// `[0, 1] x [0, 2]`
  ParseResult parseDotFields(StringRef kind) {
    for (StringRef side : {"lhs_", "rhs_"}) {
      SmallVector<int64_t> dims;
      if ((side == "rhs_" && parser.parseKeyword("x")) || parseNumbers(dims))
        return failure();
      auto words = llvm::map_range(dims, [](int64_t dim) { return std::to_string(dim); });
      dotFields.push_back((side + kind + "dimensions = [" + llvm::join(words, ", ") + "]").str());
    }
    return success();
  }

  /// `[0:5, 1:8:2]`
  ParseResult parseRanges() {
    SmallVector<int64_t> firsts, limits, steps;
    auto parseOne = [&] {
      steps.push_back(1);
      return failure(parser.parseInteger(firsts.emplace_back()) || parser.parseColon() ||
                     parser.parseInteger(limits.emplace_back()) ||
                     (succeeded(parser.parseOptionalColon()) && parser.parseInteger(steps.back())));
    };
    ParseResult parsed = parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseOne);
    state.addAttribute("start_indices", b.getDenseI64ArrayAttr(firsts));
    state.addAttribute("limit_indices", b.getDenseI64ArrayAttr(limits));
    state.addAttribute("strides", b.getDenseI64ArrayAttr(steps));
    return parsed;
  }

  /// A function's type, or a list whose last type stands for all that are left.
  ParseResult parseTypes() {
    SmallVector<Type> types;
    if (parser.parseColonTypeList(types) || parser.parseOptionalArrowTypeList(state.types))
      return failure();
    if (auto function = dyn_cast<FunctionType>(types[0])) {
      state.addTypes(function.getResults());
      types.assign(function.getInputs().begin(), function.getInputs().end());
    } else {
      if (state.types.empty() && name != "return" && name != "yield")
        state.addTypes(ArrayRef(types).take_back(name == "select" ? 1 : types.size()));
      if (auto number = dyn_cast<ComplexType>(getElementTypeOrSelf(types.back()));
          number && name == "complex" && isa<ShapedType>(types.back()))
        types.back() = cast<ShapedType>(types.back()).clone(number.getElementType());
      types.resize(operands.size(), Type(types.back()));
    }
    return parser.resolveOperands(operands, types, parser.getNameLoc(), state.operands);
  }

  /// `(%x init: %zero) applies stablehlo.add across dimensions = [1] : types`, or without `applies`
  /// and with `reducer(%a: type, %b: type) {...}` at the end.
  ParseResult parseReduce() {
    SmallVector<OpAsmParser::UnresolvedOperand> inits;
    auto parseInput = [&] {
      return failure(parser.parseLParen() || parser.parseOperand(operands.emplace_back()) ||
                     parser.parseKeyword("init") || parser.parseColon() ||
                     parser.parseOperand(inits.emplace_back()) || parser.parseRParen());
    };
    StringRef combiner;
    SmallVector<int64_t> dims;
    if (parser.parseCommaSeparatedList(parseInput) ||
        (succeeded(parser.parseOptionalKeyword("applies")) && parser.parseKeyword(&combiner)) ||
        parser.parseKeyword("across") || parser.parseKeyword("dimensions") || parser.parseEqual() ||
        parseNumbers(dims) || parser.parseOptionalAttrDict(state.attributes))
      return failure();
    state.addAttribute("dimensions", b.getDenseI64ArrayAttr(dims));
    operands.append(inits);
    if (parseTypes())
      return failure();
    Region &body = *state.addRegion();
    if (!combiner.empty())
      return buildReducer(body, combiner);
    SmallVector<OpAsmParser::Argument> arguments(operands.size());
    if (parser.parseKeyword("reducer"))
      return failure();
    for (size_t input : llvm::seq(inits.size()))
      if (parser.parseLParen() || parser.parseArgument(arguments[input], /*allowType=*/true) ||
          parser.parseComma() ||
          parser.parseArgument(arguments[inits.size() + input], /*allowType=*/true) ||
          parser.parseRParen())
        return failure();
    return parser.parseRegion(body, arguments);
  }

  /// `(%x, %kernel) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {stride = [2], ...}`
  ParseResult parseConvolution() {
    std::string text;
    auto parseLabel = [&]() -> ParseResult {
      int64_t side = 0;
      StringRef letter;
      if (failed(parser.parseOptionalKeyword(&letter)) && parser.parseInteger(side))
        return failure();
      text += (text.ends_with('[') ? "" : ", ") +
              (letter.empty() ? std::to_string(side) : letter.str());
      return success();
    };
    auto parseLabels = [&](const char *opening) {
      text += opening;
      return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseLabel);
    };
    if (parser.parseOperandList(operands, AsmParser::Delimiter::Paren) ||
        parser.parseKeyword("dim_numbers") || parser.parseEqual() || parseLabels("conv<[") ||
        parser.parseKeyword("x") || parseLabels("]x[") || parser.parseArrow() ||
        parseLabels("]->[") || parser.parseComma() || parser.parseKeyword("window") ||
        parser.parseEqual() ||
        parser.parseCommaSeparatedList(AsmParser::Delimiter::Braces,
                                       [&] { return parseWindow(); }) ||
        parser.parseOptionalAttrDict(state.attributes))
      return failure();
    state.addAttribute("dimension_numbers", opaque(text + "]>"));
    return parseTypes();
  }

  /// `dimension(1) inclusive(true) ins(%x : type) outs(%y, %sum : types) {...} -> types`
  ParseResult parseAlong(ArrayRef<StringRef> settings, ArrayRef<StringRef> lists) {
    for (StringRef key : settings)
      if (Attribute value; parser.parseKeyword(key) || parser.parseLParen() ||
                           parser.parseAttribute(value, key, state.attributes) ||
                           parser.parseRParen())
        return failure();
    SmallVector<Type> types;
    for (StringRef key : lists)
      if (parser.parseKeyword(key) || parser.parseLParen() || parser.parseOperandList(operands) ||
          parser.parseColonTypeList(types) || parser.parseRParen())
        return failure();
    return failure(parser.resolveOperands(operands, types, parser.getNameLoc(), state.operands) ||
                   parser.parseRegion(*state.addRegion()) || parser.parseArrow() ||
                   parser.parseTypeList(state.types));
  }

  /// `{dimension_map = array<i64: 0>} unique_indices(true) ins(...`, or `dimension_map = [0] ...`
  ParseResult parseScatter() {
    if (succeeded(parser.parseOptionalKeyword("dimension_map"))) {
      Attribute list = parser.parseEqual() ? nullptr : DenseI64ArrayAttr::parse(parser, Type());
      if (!list)
        return failure();
      state.addAttribute("dimension_map", list);
    }
    return failure(parser.parseOptionalAttrDict(state.attributes) ||
                   parseAlong({"unique_indices"}, {"ins", "outs"}));
  }

  ParseResult parseWindow() {
    StringRef key;
    ArrayAttr list;
    if (parser.parseKeyword(&key) || parser.parseEqual() || parser.parseAttribute(list))
      return failure();
    SmallVector<int64_t> numbers;
    for (Attribute entry : list) {
      for (Attribute one :
           isa<ArrayAttr>(entry) ? cast<ArrayAttr>(entry).getValue() : ArrayRef(entry)) {
        auto number = dyn_cast<IntegerAttr>(one);
        if (!number || number.getValue().getBitWidth() > 64)
          return refuse();
        numbers.push_back(number.getValue().getSExtValue());
      }
    }
    if (key == "reverse")
      state.addAttribute("window_reversal",
                         b.getDenseBoolArrayAttr(llvm::map_to_vector(
                             numbers, [](int64_t number) { return number != 0; })));
    else if (key == "pad" && numbers.size() == 2 * list.size())
      state.addAttribute("padding", b.getI64TensorAttr(numbers).reshape(RankedTensorType::get(
                                        {std::ssize(list), 2}, b.getI64Type())));
    else if (key == "stride" || key == "lhs_dilate" || key == "rhs_dilate")
      state.addAttribute(key == "stride" ? "window_strides" : key.drop_back().str() + "ion",
                         b.getDenseI64ArrayAttr(numbers));
    else
      return refuse();
    return success();
  }

  ParseResult buildReducer(Region &body, StringRef combiner) {
    if (!combiner.starts_with("stablehlo."))
      return refuse();
    Type type = state.operands.back().getType();
    Location at = state.location;
    OpBuilder builder(b.getContext());
    Block *block = builder.createBlock(&body, {}, {type, type}, {at, at});
    Operation *result = builder.create(at, b.getStringAttr(combiner), block->getArguments(), type);
    builder.create(at, b.getStringAttr("stablehlo.return"), result->getResults());
    return success();
  }

  OpAsmParser &parser;
  Builder &b;
  OperationState &state;
  StringRef name;
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  SmallVector<std::string> dotFields;
};

class StandIn : public Dialect {
public:
  StandIn(StringRef name, MLIRContext *context, TypeID id) : Dialect(name, context, id) {
    allowUnknownOperations();
    allowUnknownTypes();
  }

  Attribute parseAttribute(DialectAsmParser &parser, Type type) const override {
    return OpaqueAttr::get(StringAttr::get(getContext(), getNamespace()),
                           parser.getFullSymbolSpec(), type ? type : NoneType::get(getContext()));
  }

  std::optional<ParseOpHook> getParseOperationHook(StringRef) const override { return parseUsual; }

private:
  static ParseResult parseUsual(OpAsmParser &parser, OperationState &state) {
    return UsualForm(parser, state).parse();
  }
};

constexpr std::array<StringLiteral, 6> kStandIns{"stablehlo",       "chlo", "tm_tensor", "sdy",
                                                 "iree_linalg_ext", "util"};

template <size_t Number>
struct StandInFor : StandIn {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(StandInFor)
  explicit StandInFor(MLIRContext *context)
      : StandIn(getDialectNamespace(), context, resolveTypeID()) {}
  static StringRef getDialectNamespace() { return kStandIns[Number]; }

  static void addTo(DialectRegistry &registry) {
    if (!registry.getDialectAllocator(getDialectNamespace()))
      registry.insert<StandInFor>();
  }
};

} // namespace

void registerStandInDialects(DialectRegistry &registry) {
  StandInFor<0>::addTo(registry);
  StandInFor<1>::addTo(registry);
  StandInFor<2>::addTo(registry);
  StandInFor<3>::addTo(registry);
  StandInFor<4>::addTo(registry);
  StandInFor<5>::addTo(registry);
}

} // namespace kerf
