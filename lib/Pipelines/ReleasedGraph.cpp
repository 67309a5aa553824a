// Each node becomes the op that it was written from, and the rank functions are lowered as any.
#include "ReleasedGraph.h"

#include "kerf/Dialect/Diagnostics.h"
#include "kerf/Dialect/Kerf/Quantization.h"
#include "kerf/Dialect/Runtime/Runtime.h"
#include "kerf/Target/Program.h"

#include "format/Graph_generated.h"
#include "format/Packed.h"
#include "support/Error.h"

#include "mlir/AsmParser/AsmParser.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/IR/Verifier.h"

using namespace mlir;
namespace fs = std::filesystem;

namespace kerf {
namespace {

void expectNode(bool holds) {
  if (!holds)
    fail(ErrorCode::InvalidFile, "the bundle is damaged: a node does not fit its operands");
}

class NodeReader {
public:
  NodeReader(const fb::Graph &graph, func::FuncOp function)
      : graph(graph), b(ImplicitLocOpBuilder::atBlockEnd(function.getLoc(), &function.front())),
        values(function.getArguments()) {
    for (const fb::Node *each : *graph.nodes()) {
      node = each;
      b.setLoc(NameLoc::get(b.getStringAttr(node->name()->str())));
      values.push_back(read());
    }
    SmallVector<Value> results = valuesOf(*graph.outputs());
    func::ReturnOp::create(b, results);
    function.setType(
        b.getFunctionType(function.getArgumentTypes(), ValueRange(results).getTypes()));
  }

  static RankedTensorType typeOf(MLIRContext *context, std::string_view element, Shape shape) {
    std::ranges::replace(shape, -1, ShapedType::kDynamic);
    expectNode(parseScalarType(element) && llvm::all_of(shape, [](int64_t size) {
                 return size >= 0 || ShapedType::isDynamic(size);
               }));
    return RankedTensorType::get(shape, parseType(element, context));
  }

private:
  template <typename List>
  static auto at(const List *list, size_t index) {
    expectNode(index < list->size());
    return list->Get(index);
  }
  int64_t integer(size_t index) const { return at(node->integers(), index); }
  Attribute integerAt(size_t index) { return b.getI64IntegerAttr(integer(index)); }
  Attribute realAt(size_t index) { return b.getF32FloatAttr(at(node->reals(), index)); }
  Attribute flagAt(size_t index) { return integer(index) ? b.getUnitAttr() : Attribute(); }

  SmallVector<Value> valuesOf(const flatbuffers::Vector<int32_t> &numbers) const {
    SmallVector<Value> list;
    for (size_t number : numbers) {
      expectNode(number < values.size());
      list.push_back(values[number]);
    }
    return list;
  }

  static Ranges rangesOf(const flatbuffers::Vector<const fb::Range *> *stored) {
    Ranges ranges;
    for (const fb::Range *range : *stored) {
      expectNode(range->begin() >= (ranges.empty() ? 0 : ranges.back().end) &&
                 range->end() >= range->begin());
      appendRange(ranges, {range->begin(), range->end()});
    }
    return ranges;
  }

  Value slice(Value whole, size_t dim, const Ranges &ranges) {
    expectNode(dim < shapeOf(whole).size());
    return SliceOp::create(b, resized(whole, dim, totalSize(ranges)), whole, dim,
                           RangesAttr::get(b.getContext(), ranges));
  }

  Value reshape(Value value, ArrayRef<int64_t> shape) {
    return ReshapeOp::create(b, cast<ShapedType>(value.getType()).clone(shape), value);
  }

  /// The rows of experts count on from one matrix to the next, and each has the same.
  static std::array<Ranges, 2> expertsAndRows(const Ranges &flat, int64_t height) {
    std::array<Ranges, 2> held;
    for (Range range : flat) {
      for (int64_t expert = range.begin / height; expert * height < range.end; ++expert) {
        if (held[0].empty() || held[0].back().end <= expert)
          appendRange(held[0], {expert, expert + 1});
        if (expert == held[0].front().begin)
          appendRange(held[1], {std::max<int64_t>(range.begin - expert * height, 0),
                                std::min(range.end - expert * height, height)});
      }
    }
    return held;
  }

  const fb::Piece &piece() const {
    return *at(at(graph.parameters(), node->parameter())->pieces(), 0);
  }

  WeightOp wholeWeight(Type element) {
    Shape shape(piece().shape()->begin(), piece().shape()->end());
    countElements(shape);
    auto weight =
        WeightOp::create(b, RankedTensorType::get(shape, element), at(piece().names(), 0)->str());
    SmallVector<StringRef> aliases;
    for (const flatbuffers::String *name : llvm::drop_begin(*piece().names()))
      aliases.push_back(name->string_view());
    if (!aliases.empty())
      weight.setAliasesAttr(b.getStrArrayAttr(aliases));
    weight.setStacked(piece().stacked());
    if (const fb::Quantization *blocks = piece().quantization())
      setEncoding(weight, {.block = {blocks->block_rows(), blocks->block_columns()},
                           .suffix = blocks->suffix()->str()});
    return weight;
  }

  Value vector(RankedTensorType type) {
    WeightOp weight = wholeWeight(type.getElementType());
    if (type.getElementType().isInteger())
      return weight;
    Value flat = reshape(weight, weight.getType().getNumElements());
    return reshape(slice(flat, 0, rangesOf(piece().rows())), type.getShape());
  }

  /// As the checkpoint has it, and so perhaps transposed.
  Value matrix(Type element) {
    if (Value known = matrices.lookup(node->parameter()))
      return known;
    const fb::Parameter &parameter = *at(graph.parameters(), node->parameter());
    WeightOp weight = wholeWeight(element);
    Shape shape = shapeOf(weight).vec();
    SmallVector<Ranges> held{rangesOf(piece().rows()), rangesOf(piece().columns())};
    expectNode(shape.size() >= 2 && countElements(shape) > 0);
    std::swap(held[0], held[piece().transposed()]);
    if (shape.size() > 2 && parameter.matrices() < 0) {
      Value flat = reshape(weight, {shape[0], countElements(shape) / shape[0]});
      return matrices[node->parameter()] = slice(slice(flat, 0, held[0]), 1, held[1]);
    }
    if (shape.size() > 2) {
      auto [experts, rows] = expertsAndRows(held[0], shape[1]);
      // Where it has no rows at all, only the sizes matter.
      if (experts.empty()) {
        appendRange(experts, {0, parameter.matrices()});
        appendRange(rows, {0, parameter.rows()});
      }
      held = {experts, rows, held[1]};
    }
    for (auto [dim, ranges] : llvm::enumerate(held)) {
      expectNode(ranges.empty() || ranges.back().end <= shape[dim]);
      weight.narrow(dim, ranges);
    }
    return matrices[node->parameter()] = weight;
  }

  Value constant(RankedTensorType type) {
    Type element = type.getElementType();
    return ConstantOp::create(
        b, DenseElementsAttr::get(type, element.isF32() ? realAt(0)
                                                        : b.getIntegerAttr(element, integer(0))));
  }

  /// The mnemonic of the node's op, and its attributes, of which some may be null.
  std::pair<StringRef, SmallVector<std::pair<StringRef, Attribute>>> describe() {
    StringRef op = node->op()->string_view(),
              text = node->text() ? node->text()->string_view() : "";
    Shape integers(node->integers()->begin(), node->integers()->end());
    std::vector<float> reals(node->reals()->begin(), node->reals()->end());
    auto named = [&]<typename Attr>(Attr, auto value) -> Attribute {
      expectNode(value.has_value());
      return Attr::get(b.getContext(), *value);
    };
    if (op == "map")
      return {op, {{"function", named(FunctionAttr(), symbolizeFunction(text))}}};
    if (op == "activation" && text == "identity")
      return {"scale", {{"factor", realAt(0)}}};
    if (op == "activation")
      return {op, {{"function", named(ActivationAttr(), symbolizeActivation(text))}}};
    if (op == "scan" && (text == "cumsum" || text == "softmax"))
      return {text, {{"dim", integerAt(0)}}};
    if (op == "scan")
      return {"reduce",
              {{"kind", named(ReductionAttr(), symbolizeReduction(text))}, {"dim", integerAt(0)}}};
    if (op == "norm")
      return {integer(0) ? "layer_norm" : "rms_norm",
              {{"epsilon", realAt(0)}, {"plus_one", flagAt(1)}}};
    if (op == "rms_scale")
      return {op, {{"size", integerAt(0)}, {"epsilon", realAt(0)}, {"plus_one", flagAt(1)}}};
    if (op == "linear")
      return {op, {{"transposed", flagAt(0)}}};
    if (op == "embedding")
      return {op, {{"first_row", integerAt(0)}}};
    if (op == "route")
      return {op, {{"top_k", integerAt(0)}, {"normalize", flagAt(1)}}};
    if (op == "rotary")
      return {op,
              {{"scale", realAt(0)},
               {"frequencies", b.getDenseF32ArrayAttr(ArrayRef(reals).drop_front())}}};
    if (op == "sdpa")
      return {op,
              {{"group_size", integerAt(0)},
               {"head_offset", integerAt(1)},
               {"causal", flagAt(2)},
               {"scale", realAt(0)},
               {"masked_score", node->inputs()->size() > 3 && std::isfinite(at(node->reals(), 1))
                                    ? realAt(1)
                                    : nullptr}}};
    if (op == "attention")
      return {op,
              {{"group_size", integerAt(0)},
               {"head_offset", integerAt(1)},
               {"window", integer(2) ? integerAt(2) : nullptr},
               {"scale", realAt(0)},
               {"soft_cap", at(node->reals(), 1) != 0 ? realAt(1) : nullptr}}};
    if (op == "transpose")
      return {op, {{"permutation", b.getDenseI64ArrayAttr(integers)}}};
    if (op == "all_gather" || op == "reduce_scatter")
      return {op,
              {{"dim", integerAt(0)},
               {"counts", b.getDenseI64ArrayAttr(ArrayRef(integers).drop_front())}}};
    if (llvm::is_contained({"concat", "dim", "flatten", "gather", "unflatten"}, op))
      return {op, {{"dim", integerAt(0)}}};
    expectNode(llvm::is_contained({"all_reduce", "broadcast", "combine", "dispatch", "iota",
                                   "matmul", "reshape", "rotate", "sum_squares"},
                                  op));
    return {op, {}};
  }

  Value read() {
    std::string_view op = node->op()->string_view();
    RankedTensorType type = typeOf(b.getContext(), node->type()->string_view(),
                                   {node->shape()->begin(), node->shape()->end()});
    if (op == "weight")
      return vector(type);
    if (op == "constant")
      return constant(type);
    SmallVector<Value> inputs = valuesOf(*node->inputs());
    expectNode(!inputs.empty() || (op == "iota" && node->parameter() < 0));
    if (op == "require") {
      RequireOp::create(b, inputs[0], node->text() ? node->text()->string_view() : "");
      return inputs[0];
    }
    if (op == "slice") {
      Ranges ranges;
      for (size_t place = 1; place < node->integers()->size(); place += 2)
        appendRange(ranges, {integer(place), integer(place + 1)});
      return slice(inputs[0], integer(0), ranges);
    }
    if (node->parameter() >= 0)
      inputs.insert(inputs.begin() + 1, matrix(type.getElementType()));
    if (op == "embedding")
      std::ranges::reverse(inputs);
    auto [mnemonic, attributes] = describe();
    OperationState state(b.getLoc(), ("kerf." + mnemonic).str(), inputs, type);
    for (auto [name, value] : attributes)
      if (value)
        state.addAttribute(name, value);
    Operation *made = b.create(state);
    if (op == "embedding" && inputs.size() == 2 && integer(1) >= 0)
      rt::addCheckOfIds(cast<EmbeddingOp>(made), integer(1));
    return made->getResult(0);
  }

  const fb::Graph &graph;
  const fb::Node *node = nullptr;
  ImplicitLocOpBuilder b;
  SmallVector<Value> values;
  DenseMap<int, Value> matrices;
};

func::FuncOp readRank(ModuleOp module, const Bundle &bundle, int rank) {
  auto builder = OpBuilder::atBlockEnd(module.getBody());
  SmallVector<Type> inputs;
  SmallVector<DictionaryAttr> names;
  for (const TensorSpec &spec : bundle.manifest().inputs) {
    inputs.push_back(NodeReader::typeOf(module.getContext(), nameOf(spec.type), spec.shape));
    names.push_back(builder.getDictionaryAttr({{attr::kName, builder.getStringAttr(spec.name)}}));
  }
  auto function = func::FuncOp::create(builder, module.getLoc(), cat("main_rank", rank),
                                       builder.getFunctionType(inputs, {}));
  function.setAllArgAttrs(names);
  function.addEntryBlock();
  function->setAttr(attr::kRank, builder.getI64IntegerAttr(rank));
  function->setAttr(attr::kOriginal, FlatSymbolRefAttr::get(module.getContext(), "main"));
  setMesh(function, bundle.manifest().mesh);
  NodeReader reader(*fb::GetGraph(bundle.readProgram(rank).data()), function);
  return function;
}

} // namespace

std::optional<CompileResult> upgradeGraph(const CompileOptions &options, MLIRContext &context) {
  if (options.bundle.empty() || options.sharding != ShardingOptions() ||
      !options.search.isEmpty() || options.dtype || options.pack || options.predicts ||
      !options.quantize.empty() || !options.weights.empty())
    fail(ErrorCode::InvalidArgument, options.model.string(),
         " is a graph bundle of Kerf 0.1.0; to upgrade it, give -o NEW and no other option");
  Bundle bundle(options.model);
  Manifest manifest = bundle.manifest();
  context.loadDialect<KerfDialect, rt::RuntimeDialect, func::FuncDialect>();
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  auto ranks = llvm::map_to_vector(llvm::seq(manifest.mesh.ranks()),
                                   [&](int rank) { return readRank(*module, bundle, rank); });
  PassManager passes(&context);
  buildLoweringPipeline(passes, manifest.target);
  if (failed(verify(*module)) || failed(passes.run(*module)))
    return std::nullopt;
  std::vector<Bundle::Program> programs;
  for (func::FuncOp rank : ranks) {
    FailureOr<std::string> program = serializeProgram(rank);
    if (failed(program))
      return std::nullopt;
    programs.emplace_back(std::move(*program));
  }
  if (!manifest.weights.empty())
    manifest.weights = fs::absolute(manifest.weights);
  auto copyWeights = [&](const fs::path &staged) {
    PackedFiles files = manifest.packed.value_or(PackedFiles());
    auto names = llvm::to_vector(llvm::make_first_range(files.copies));
    for (int index : llvm::seq(static_cast<int>(files.checksums.size())))
      names.push_back(packedFileName(index, manifest.mesh.ranks()));
    for (const std::string &name : names) {
      fs::create_directories((staged / name).parent_path());
      fs::copy_file(options.model / name, staged / name);
    }
    return files;
  };
  std::string plan = readFile(options.model / "plan.json", INT32_MAX);
  Bundle::write(options.bundle, manifest, programs, plan,
                manifest.packed ? copyWeights : Bundle::Packer());
  return CompileResult{.planJson = plan, .isUpgrade = true};
}

} // namespace kerf
