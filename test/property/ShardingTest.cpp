// The compiler and the verifier against each other, and both against running the ranks, whose
// oracle is the reference interpreter.
//
// KERF_PROPERTY_CASES sets the number of graphs and of faults, and KERF_PROPERTY_SEED the first
// seed.
#include "Faults.h"
#include "RandomGraph.h"
#include "Reference.h"

#include "kerf/Analysis/Blocks.h"
#include "kerf/Pipelines/Compile.h"
#include "kerf/Raise/Raise.h"
#include "kerf/Transforms/Passes.h"
#include "kerf/Verify/Gradients.h"

#include "format/Safetensors.h"
#include "serve/Engine.h"
#include "serve/GraphEngine.h"
#include "support/Columns.h"
#include "support/Numbers.h"

#include "mlir/IR/Verifier.h"

#include <gtest/gtest.h>

#include <cmath>

using namespace mlir;
namespace fs = std::filesystem;

namespace kerf::test {
namespace {

/// Rounding in f32 stays well below this relative error.
constexpr double kTolerance = 1e-4;

int64_t setting(const char *name, int64_t fallback) {
  const char *text = std::getenv(name);
  return text ? std::stoll(text) : fallback;
}

std::string toText(Operation *op) {
  std::string text;
  llvm::raw_string_ostream out(text);
  op->print(out, OpPrintingFlags().enableDebugInfo().useLocalScope());
  return text;
}

func::FuncOp mainOf(ModuleOp module) { return module.lookupSymbol<func::FuncOp>("main"); }

HostTensor toTensor(const std::vector<int32_t> &ids) {
  auto bytes = std::as_bytes(std::span(ids));
  return {ScalarType::I32, {std::ssize(ids)}, {bytes.begin(), bytes.end()}};
}

double relativeError(const std::vector<float> &got, const std::vector<double> &want) {
  double apart = got.size() == want.size() ? 0 : INFINITY, size = 0;
  for (auto [a, b] : llvm::zip(got, want)) {
    apart += std::pow(a - b, 2);
    size += std::pow(b, 2);
  }
  // A result may be 0 but for rounding, as the mean of a layer norm is. Other values are near 1.
  return apart == 0 ? 0 : std::sqrt(apart / (size < 1e-20 ? want.size() : size));
}

/// One random graph, its weights, and a way to shard it.
class Case {
public:
  explicit Case(int64_t seed) : dice(seed), context(MLIRContext::Threading::DISABLED) {
    DialectRegistry registry;
    registerDialects(registry);
    context.appendDialectRegistry(registry);
    context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
      if (diagnostic.getSeverity() == DiagnosticSeverity::Error)
        errors += diagnostic.str() + "\n";
    });
    fs::create_directories(folder);
    GraphKind plain = seed % 4 == 1 ? GraphKind::Common : GraphKind::LanguageModel;
    graph = buildRandomGraph(context, dice, dice.chance(0.4) ? GraphKind::Graph : plain);
    sharding.tp = dice.pick({2, 2, 3, 3, 4, 5, 7, 8});
    sharding.minLocalSize = dice.pick({1, 1, 1, 6});
    sharding.simpleShard = dice.chance(0.05);
    sharding.expertParallel = dice.chance(0.5);
    writeWeights();
    if (isLanguageModel(mainOf(*graph)) && seed % 2 == 0)
      drawMesh();
    sharding.wholeGroups = dice.chance(0.2);
    if (dice.chance(0.3))
      while (std::ssize(sharding.split) < sharding.tp)
        sharding.split.push_back(dice.pick({1, 1, 2, 3, 9}));
    if (dice.chance(0.15))
      drawPins();
    if (sharding.dp > 1 && sharding.cp == 1 && dice.chance(0.6))
      shardExpertsIfPossible();
  }
  Case(const Case &) = delete;
  Case &operator=(const Case &) = delete;
  ~Case() { fs::remove_all(folder); }

  /// Every logit of two short prompts. Nothing if it does not compile.
  std::optional<std::vector<float>> run(ModuleOp module, CompileOptions options) {
    options.model = folder / "model.mlir";
    options.bundle = folder / "bundle";
    writeFile(options.model, {toText(module)});
    if (!compile(options, context))
      return std::nullopt;
    runtime::EngineOptions limits{.bundle = options.bundle,
                                  .weights = folder,
                                  .keepLogits = true,
                                  .threads = 1,
                                  .maxContext = 16,
                                  .maxBatch = 1,
                                  .stepTokens = 8};
    std::vector<float> all;
    if (Bundle(options.bundle).manifest().kind == ModelKind::Graph) {
      runtime::GraphEngine engine(limits);
      for (const std::vector<int32_t> &prompt : prompts) {
        std::vector<int32_t> positions(prompt.size());
        std::iota(positions.begin(), positions.end(), 0);
        HostTensor logits = engine.run({toTensor(prompt), toTensor(positions)})[0];
        auto *first = reinterpret_cast<float *>(logits.bytes.data());
        all.insert(all.end(), first, first + countElements(logits.shape));
      }
      return all;
    }
    runtime::Engine engine(limits);
    for (const auto &request :
         engine.submit({{.prompt = prompts[0], .maxNewTokens = 1, .keepLogits = true},
                        {.prompt = prompts[1], .maxNewTokens = 1, .keepLogits = true}}))
      llvm::append_range(all, request->wait(SIZE_MAX, -1).logits);
    return all;
  }

  const std::vector<double> &expected() {
    if (!exactLogits.empty())
      return exactLogits;
    for (const std::vector<int32_t> &prompt : prompts) {
      reference::Tensor ids{{std::ssize(prompt)}, {prompt.begin(), prompt.end()}}, positions = ids;
      std::iota(positions.values.begin(), positions.values.end(), 0);
      llvm::append_range(exactLogits,
                         reference::evaluate(mainOf(*graph), {ids, positions}, weights)[0].values);
    }
    return exactLogits;
  }

  Dice dice;
  MLIRContext context;
  std::string errors;
  OwningOpRef<ModuleOp> graph;
  ShardingOptions sharding;

private:
  void drawMesh() {
    sharding.tp = dice.pick({1, 2, 2, 3});
    bool refusesCp =
        llvm::any_of(mainOf(*graph).getOps(),
                     llvm::IsaPred<CausalConvOp, LinearAttentionOp, SelectiveScanOp, SelectKeysOp>);
    sharding.cp = refusesCp ? 1 : dice.pick({1, 1, 2, 3});
    sharding.pp = dice.pick({1, 2, 3});
    sharding.dp = sharding.tp * sharding.cp * sharding.pp > 8 ? 1 : dice.pick({1, 2, 2, 3});
    sharding.sequenceParallel = dice.chance(0.5);
    sharding.shardWeights = dice.chance(0.6);
    sharding.overlap = dice.chance(0.4);
  }

  /// Some random experts are mixed with each other, and so are refused.
  void shardExpertsIfPossible() {
    sharding.shardExperts = true;
    sharding.shardWeights = false;
    OwningOpRef<ModuleOp> trial = graph->clone();
    PassManager passes(&context);
    buildAutoShardPipeline(passes, sharding);
    sharding.shardExperts =
        succeeded(passes.run(*trial)) || !errors.starts_with("shard-experts needs");
    errors.clear();
  }

  void drawPins() {
    for (Operation &op : mainOf(*graph).getOps()) {
      if (!isa<LinearOp, EmbeddingOp>(op) || !dice.chance(0.4))
        continue;
      Pin pin = dice.pick({Pin::Columns, Pin::Gathered, Pin::Rows, Pin::Sliced, Pin::Whole});
      op.setDiscardableAttr(attr::kPin, StringAttr::get(&context, stringifyPin(pin)));
    }
  }

  /// Sized so that products and biases both matter, and values stay near 1.
  void writeWeights() {
    std::vector<NamedTensor> tensors;
    for (WeightOp op : mainOf(*graph).getOps<WeightOp>()) {
      auto [entry, isNew] = weights.try_emplace(op.getName().str(), op.getType().getNumElements());
      if (!isNew)
        continue;
      ArrayRef<int64_t> shape = shapeOf(op);
      double bound = shape.size() >= 2 ? 2 / std::sqrt(*llvm::max_element(shape)) : 1;
      for (float &value : entry->second)
        value = static_cast<float>((2 * dice.uniform() - 1) * bound);
      tensors.push_back({entry->first, shape.vec(), std::as_bytes(std::span(entry->second))});
    }
    writeSafetensors(folder / "model.safetensors", tensors);
  }

  std::vector<std::vector<int32_t>> prompts{{3, 22, 0, 11, 7, 15, 19, 9, 13, 5, 1, 17}, {4, 2, 8}};
  reference::Weights weights;
  std::vector<double> exactLogits;
  fs::path folder = fs::temp_directory_path() / cat("kerf-property-", ::getpid());
};

TEST(Sharding, RandomGraphsCompileVerifyAndRunAsTheReferenceDoes) {
  ::setenv("KERF_CUDA_BACKEND", KERF_EMULATED_BACKEND, 1);
  ::setenv("KERF_EMULATED_GPUS", "32", 1);
  int64_t first = setting("KERF_PROPERTY_SEED", 0), count = setting("KERF_PROPERTY_CASES", 300);
  double worst = 0;
  for (int64_t seed = first; seed < first + count; ++seed) {
    Case random(seed);
    SCOPED_TRACE(cat("seed ", seed, "\n", toText(*random.graph)));
    auto got = random.run(*random.graph, {.sharding = random.sharding,
                                          .target = seed % 9 == 8 ? Target::Cuda : Target::Cpu});
    ASSERT_TRUE(got) << random.errors;
    worst = std::max(worst, relativeError(*got, random.expected()));
    ASSERT_LE(relativeError(*got, random.expected()), kTolerance);
    // Folding and raising must not change what a graph computes either.
    OwningOpRef<ModuleOp> raised = random.graph->clone();
    raiseIdioms(*raised, /*explains=*/false);
    got = random.run(*raised, {});
    ASSERT_TRUE(got) << random.errors;
    ASSERT_LE(relativeError(*got, random.expected()), kTolerance);
  }
  std::cout << count << " graphs; the largest relative error is " << worst << "\n";
}

/// The sums of a function for training, with one changed by `change`. Returns what is wrong.
std::string changeSum(func::FuncOp function, const verifier::Holdings &holdings, Dice &dice,
                      function_ref<SmallVector<Attribute>(WeightPartAttr)> change) {
  auto all = function->getAttrOfType<ArrayAttr>(attr::kWeightParts);
  auto parts = llvm::to_vector_of<Attribute>(all);
  auto *chosen =
      parts.begin() + static_cast<int64_t>(dice.uniform() * static_cast<double>(parts.size()));
  auto part = cast<WeightPartAttr>(*chosen);
  if (!part.getSummed())
    return "frozen";
  SmallVector<Attribute> changed = change(part);
  parts.insert(parts.erase(chosen), changed.begin(), changed.end());
  function->setAttr(attr::kWeightParts, ArrayAttr::get(function.getContext(), parts));
  std::optional<verifier::Fault> fault = verifier::checkGradients(function, holdings);
  function->setAttr(attr::kWeightParts, all);
  return fault ? fault->message : "";
}

TEST(Sharding, DerivedGradientsVerifyAndNoSumMayBeMissingOrDoneTwice) {
  int64_t first = setting("KERF_PROPERTY_SEED", 0), count = setting("KERF_PROPERTY_CASES", 300);
  int64_t missing = 0, unread = 0;
  for (int64_t seed = first; seed < first + count; ++seed) {
    Case random(seed);
    SCOPED_TRACE(cat("seed ", seed, "\n", toText(*random.graph)));
    func::FuncOp function = mainOf(*random.graph);
    SmallVector<Attribute> trained;
    for (WeightOp weight : function.getOps<WeightOp>())
      if (seed % 3 == 0 || random.dice.chance(0.5))
        trained.push_back(weight.getNameAttr());
    function->setAttr(attr::kTrained, ArrayAttr::get(&random.context, trained));
    ShardingOptions options = random.sharding;
    options.dp = 1;
    options.shardWeights = options.shardExperts = options.overlap = false;
    PassManager passes(&random.context);
    buildAutoShardPipeline(passes, options);
    passes.addPass(createSinkGathersPass());
    passes.addPass(createDeriveGradientsPass({.replicas = 2}));
    passes.addPass(createVerifyShardingPass());
    ASSERT_TRUE(succeeded(passes.run(*random.graph))) << random.errors;

    verifier::Holdings holdings = verifier::deriveHoldings(function);
    EXPECT_NE(changeSum(function, holdings, random.dice,
                        [](WeightPartAttr part) { return SmallVector<Attribute>{part, part}; }),
              "");
    // A part may be of elements that nothing reads, and their sum is then harmless to drop.
    std::string fault = changeSum(function, holdings, random.dice, [](WeightPartAttr part) {
      ArrayRef<int64_t> ranks = part.getRanks();
      return SmallVector<Attribute>{WeightPartAttr::get(part.getContext(), part.getWeight(),
                                                        ranks.take_front(ranks.size() / 2), true,
                                                        part.getRanges())};
    });
    missing += fault.find("lacks rank") != std::string::npos;
    unread += fault.empty();
  }
  std::cout << missing << " missing sums were rejected, and " << unread
            << " were of unread elements\n";
  EXPECT_GT(missing, 20 * unread);
}

/// The first three were rejected.
struct Tally {
  int64_t harmful = 0, unrun = 0, harmless = 0, accepted = 0;
};

/// Plants one fault in a copy of `sharded`, unless that changes nothing or breaks the types.
void tryFault(Case &random, ModuleOp sharded, const FaultKind &kind, Tally &tally) {
  OwningOpRef<ModuleOp> faulty = sharded.clone();
  if (!kind.plant(mainOf(*faulty), random.dice) || failed(verify(*faulty)) ||
      OperationEquivalence::isEquivalentTo(*faulty, sharded, OperationEquivalence::IgnoreLocations))
    return;
  verifier::Holdings holdings =
      verifier::deriveHoldings(mainOf(*faulty), verifier::Replicas::Distinct);
  bool fault = holdings.fault.has_value(), deadlocks = holdings.wouldDeadlock;
  random.errors.clear();
  std::optional<std::vector<float>> got;
  try {
    got = deadlocks ? std::nullopt : random.run(*faulty, {.verify = false});
  } catch (const Error &refusal) {
    random.errors += refusal.what();
  }
  // A correct order of collectives may still be one that lowering refuses.
  if (!fault && random.errors.starts_with("for a bundle, "))
    return;
  bool isHarmless = got && relativeError(*got, random.expected()) <= kTolerance;
  EXPECT_TRUE(fault || isHarmless) << kind.name << " was accepted\n"
                                   << random.errors << toText(*faulty);
  ++(!fault ? tally.accepted : !got ? tally.unrun : isHarmless ? tally.harmless : tally.harmful);
}

TEST(Sharding, EveryPlantedFaultThatChangesTheResultIsRejected) {
  // Faults are planted until each kind has done harm equally often.
  int64_t each = ceilDiv(setting("KERF_PROPERTY_CASES", 300), std::ssize(faultKinds()));
  auto isDone = [&](const Tally &tally) { return tally.harmful + tally.unrun >= each; };
  std::vector<Tally> tallies(faultKinds().size());
  int64_t first = setting("KERF_PROPERTY_SEED", 0);
  for (int64_t seed = first; !llvm::all_of(tallies, isDone) && !HasFailure(); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    ASSERT_LT(seed - first, 1000 * each) << "some kind of fault hardly ever does harm";
    Case random(seed);
    OwningOpRef<ModuleOp> sharded = random.graph->clone();
    PassManager passes(&random.context);
    buildAutoShardPipeline(passes, random.sharding);
    ASSERT_TRUE(succeeded(passes.run(*sharded))) << random.errors;
    ASSERT_FALSE(verifier::deriveHoldings(mainOf(*sharded)).fault);
    for (auto [kind, tally] : llvm::zip(faultKinds(), tallies))
      if (!isDone(tally))
        tryFault(random, *sharded, kind, tally);
  }

  std::vector<TableRow> rows{
      {"fault", "rejected: wrong", "cannot run", "harmless", "accepted: harmless"}};
  Tally all;
  auto addRow = [&](const char *name, Tally tally) {
    rows.push_back(
        {name, cat(tally.harmful), cat(tally.unrun), cat(tally.harmless), cat(tally.accepted)});
    all = {all.harmful + tally.harmful, all.unrun + tally.unrun, all.harmless + tally.harmless,
           all.accepted + tally.accepted};
  };
  for (auto [kind, tally] : llvm::zip(faultKinds(), tallies))
    addRow(kind.name, tally);
  addRow("all", all);
  std::cout << alignColumns(rows);
}

} // namespace
} // namespace kerf::test
