// An op that mixes tokens, and that no list in the compiler knows. Each pass must treat it rightly
// or refuse it.
#include "kerf/Analysis/Layers.h"
#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"
#include "kerf/Pipelines/Choose.h"
#include "kerf/Target/Plan.h"
#include "kerf/Target/Program.h"
#include "kerf/Transforms/Passes.h"

#include "mlir/Parser/Parser.h"

#include <gtest/gtest.h>

using namespace mlir;

namespace kerf {
namespace {

/// From features and positions to features. Its rule carelessly calls the tokens parallel, so only
/// the interface says that they are not. With `pages` its state grows, and with `splits` its
/// features may be split.
class ScanOp : public Op<ScanOp, OpTrait::OneResult, ConditionallySpeculatable::Trait,
                         OpTrait::AlwaysSpeculatableImplTrait, MemoryEffectOpInterface::Trait,
                         ShardableOpInterface::Trait, SequenceOpInterface::Trait> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ScanOp)
  using Op::Op;

  static StringRef getOperationName() { return "test.scan"; }
  static ArrayRef<StringRef> getAttributeNames() { return {}; }
  void getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &) {}

  Value getPositions() { return (*this)->getOperand(1); }
  SequenceState getState() {
    using enum SequenceState::Kind;
    return {(*this)->hasAttr("pages") ? Pages : Slot, 4 * shapeOf((*this)->getResult(0)).back(), 0};
  }

  ShardingRule getShardingRule() {
    ShardingRule rule;
    Term tokens = rule.add(ShapedType::kDynamic);
    Term features = rule.add(shapeOf((*this)->getResult(0)).back(),
                             (*this)->hasAttr("splits") ? FactorKind::Parallel : FactorKind::Whole);
    rule.operands = {{{tokens, features}}, {{tokens}}};
    rule.results = {rule.operands[0]};
    return rule;
  }
};

struct TestDialect : Dialect {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(TestDialect)

  explicit TestDialect(MLIRContext *context)
      : Dialect("test", context, TypeID::get<TestDialect>()) {
    addOperations<ScanOp>();
  }
  static StringRef getDialectNamespace() { return "test"; }
};

constexpr const char *kModel = R"(
!t = tensor<?x8xf32>
!w = tensor<8x8xf32>
func.func @main(%ids: tensor<?xi32>, %positions: tensor<?xi32>) -> !t {
  %table = kerf.weight "table" : !w
  %0 = kerf.embedding %table[%ids] : (!w, tensor<?xi32>) -> !t
  %1 = "test.scan"(%0, %positions) {FLAGS} : (!t, tensor<?xi32>) -> !t
  %up = kerf.weight "up" : !w
  %2 = kerf.linear %1, %up : (!t, !w) -> !t
  %3 = "test.scan"(%2, %positions) {FLAGS} : (!t, tensor<?xi32>) -> !t
  %down = kerf.weight "down" : !w
  %4 = kerf.linear %3, %down : (!t, !w) -> !t
  return %4 : !t
})";

constexpr const char *kLowered = R"(
!b = !kerf_rt.buffer<8 x f32>
func.func @main() -> !b {
  %stored = kerf.weight "w" : tensor<8x8xf32>
  %w = kerf_rt.pack %stored {first_rows = array<i64: 0>, transposed = array<i1: false>}
      : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %0 = kerf_rt.embed %w {first_row = 0} : (tensor<8x8xf32>) -> !b
  %1 = kerf_rt.linear %0, %w : (!b, tensor<8x8xf32>) -> !b
  %2 = "test.scan"(%1) : (!b) -> !b
  %3 = kerf_rt.linear %2, %w : (!b, tensor<8x8xf32>) -> !b
  return %3 : !b
})";

class UnknownOp : public testing::Test {
protected:
  UnknownOp() : context(MLIRContext::Threading::DISABLED) {
    DialectRegistry registry;
    registerDialects(registry);
    registry.insert<TestDialect>();
    context.appendDialectRegistry(registry);
    context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
      if (diagnostic.getSeverity() == DiagnosticSeverity::Error)
        errors += diagnostic.str();
    });
  }

  func::FuncOp parse(std::string text, const char *flags = "") {
    while (text.find("FLAGS") != std::string::npos)
      text.replace(text.find("FLAGS"), 5, flags);
    module = parseSourceString<ModuleOp>(text, &context);
    if (!module)
      throw std::runtime_error(errors);
    return module->lookupSymbol<func::FuncOp>("main");
  }

  /// The errors, if any.
  std::string run(function_ref<void(PassManager &)> add) {
    PassManager passes(&context);
    add(passes);
    errors.clear();
    return failed(passes.run(*module)) ? errors : "";
  }

  std::string shard(const ShardingOptions &options) {
    return run([&](PassManager &passes) {
      buildAutoShardPipeline(passes, options);
      passes.addPass(createVerifyShardingPass());
    });
  }

  static bool says(StringRef message, StringRef words) { return message.contains(words); }

  MLIRContext context;
  OwningOpRef<ModuleOp> module;
  std::string errors;
};

TEST_F(UnknownOp, StartsALayerAndGoesIntoAStage) {
  func::FuncOp model = parse(kModel);
  EXPECT_EQ(Layers(model).starts.size(), 4U);
  ASSERT_EQ(shard({.tp = 2, .pp = 2}), "");
  for (func::FuncOp rank : getRankFunctions(model))
    EXPECT_EQ(llvm::range_size(rank.getOps<ScanOp>()), 1U);
}

TEST_F(UnknownOp, KeepsAllTokensUnderSequenceParallelismAndOverlap) {
  func::FuncOp model = parse(kModel);
  EXPECT_FALSE(isTokenwise(*model.getOps<ScanOp>().begin()));
  EXPECT_TRUE(needsAllTokens(*model.getOps<ScanOp>().begin()));
  EXPECT_EQ(shard({.tp = 2, .sequenceParallel = true, .overlap = true}), "");
}

TEST_F(UnknownOp, IsRefusedAlongTheContext) {
  parse(kModel);
  EXPECT_PRED2(says, shard({.cp = 2}), "'test.scan' op keeps state that cannot be split along cp");
}

TEST_F(UnknownOp, IsNotVerifiedOnAPartOfItsFeaturesOrRequests) {
  parse(kModel, "splits");
  EXPECT_PRED2(says, shard({.tp = 2}), "'test.scan'");
  parse(kModel);
  EXPECT_PRED2(says, shard({.dp = 2}), "'test.scan'");
}

TEST_F(UnknownOp, HasItsPagesOrItsSlotCounted) {
  for (bool hasPages : {true, false}) {
    func::FuncOp model = parse(kModel, hasPages ? "pages" : "");
    std::optional<ModelWork> work = findWork(model, {});
    ASSERT_TRUE(work) << errors;
    double bytes = 0;
    for (const auto &layer : work->layers)
      for (const OpWork &op : work->kinds[layer.kind].ops)
        bytes += hasPages ? op.keyBytes : op.slotBytes;
    EXPECT_EQ(bytes, 64);
    ASSERT_EQ(shard({.tp = 2}), "");
    EXPECT_EQ(Plan(model).ranks[1].kvBytesPerToken, hasPages ? 64 : 0);
    EXPECT_EQ(Plan(model).ranks[1].stateBytesPerRequest, hasPages ? 0 : 64);
  }
}

TEST_F(UnknownOp, GoesIntoNoBundle) {
  parse(kModel);
  ASSERT_EQ(shard({}), "");
  EXPECT_PRED2(says, run([](PassManager &passes) { buildLoweringPipeline(passes, Target::Cpu); }),
               "'test.scan' op has no kernel");
}

TEST_F(UnknownOp, AsAKernelGetsAllRowsAndNoInstruction) {
  func::FuncOp lowered = parse(kLowered);
  ASSERT_EQ(run([](PassManager &passes) {
              passes.addNestedPass<func::FuncOp>(createSelectOutputsPass());
              passes.addNestedPass<func::FuncOp>(createPlanArenaPass());
            }),
            "");
  auto isOfOutputs = [](Value value) { return cast<rt::BufferType>(value.getType()).getOutputs(); };
  Operation *scan = *lowered.getOps<ScanOp>().begin();
  EXPECT_FALSE(isOfOutputs(scan->getOperand(0)) || isOfOutputs(scan->getResult(0)));
  EXPECT_TRUE(isOfOutputs(lowered.front().getTerminator()->getOperand(0)));
  EXPECT_TRUE(failed(serializeProgram(lowered)));
  EXPECT_PRED2(says, errors, "'test.scan' op has no instruction");
}

} // namespace
} // namespace kerf
