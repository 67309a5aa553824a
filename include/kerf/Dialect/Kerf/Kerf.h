// The kerf dialect.
#pragma once

#include "kerf/Dialect/Kerf/SequenceState.h"
#include "kerf/Dialect/Kerf/ShardingRule.h"
#include "kerf/Planning/Ranges.h"

#include "format/Mesh.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace kerf {
// NOLINTNEXTLINE(readability-identifier-naming): found by llvm::hash_combine
inline llvm::hash_code hash_value(const Range &range) {
  return llvm::hash_combine(range.begin, range.end);
}

template <typename Op>
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): MLIR's form of a trait
struct ReadsIds : mlir::OpTrait::TraitBase<Op, ReadsIds> {};
} // namespace kerf

#include "kerf/Dialect/Kerf/KerfDialect.h.inc"
#include "kerf/Dialect/Kerf/KerfEnums.h.inc"
#include "kerf/Dialect/Kerf/KerfInterfaces.h.inc"

#define GET_ATTRDEF_CLASSES
#include "kerf/Dialect/Kerf/KerfAttrs.h.inc"

#define GET_OP_CLASSES
#include "kerf/Dialect/Kerf/KerfOps.h.inc"

namespace kerf {

/// The newest version of the IR that this build reads, and the one that it writes.
constexpr int64_t kIrVersion = 3;

/// Over all rank functions. Llama 405B on the most ranks has 13 million.
constexpr int64_t kMaxRankOps = 1 << 24;

/// In one stacked weight.
constexpr int64_t kMaxExperts = 1 << 14;

/// The dialect's attributes on other ops. docs/architecture.md says which pass sets each.
namespace attr {
// On a module.
constexpr llvm::StringLiteral kVersion = "kerf.version";
// On a function.
constexpr llvm::StringLiteral kContextLength = "kerf.context_length";
constexpr llvm::StringLiteral kEosTokens = "kerf.eos_tokens";
constexpr llvm::StringLiteral kBlocks = "kerf.blocks";
constexpr llvm::StringLiteral kMesh = "kerf.mesh";
constexpr llvm::StringLiteral kOriginal = "kerf.original";
constexpr llvm::StringLiteral kRank = "kerf.rank";
constexpr llvm::StringLiteral kStages = "kerf.stages";
constexpr llvm::StringLiteral kWhole = "kerf.whole";
constexpr llvm::StringLiteral kReproducible = "kerf.reproducible";
// On a function for training: the weights to train, the replicas that run its ranks, and its
// #kerf.weight_part attributes.
constexpr llvm::StringLiteral kTrained = "kerf.trained";
constexpr llvm::StringLiteral kReplicas = "kerf.replicas";
constexpr llvm::StringLiteral kWeightParts = "kerf.weight_parts";
// On a function's argument or result.
constexpr llvm::StringLiteral kName = "kerf.name";
constexpr llvm::StringLiteral kPart = "kerf.part";
// On an op. The lists have an entry for each operand, then for each result.
constexpr llvm::StringLiteral kBlock = "kerf.block";
constexpr llvm::StringLiteral kCuts = "kerf.cuts";
constexpr llvm::StringLiteral kLayer = "kerf.layer";
constexpr llvm::StringLiteral kLayouts = "kerf.layouts";
constexpr llvm::StringLiteral kPin = "kerf.pin";
// On an op in training: what a collective does in the backward pass, and the probability and id of
// an attention's dropout.
constexpr llvm::StringLiteral kBackward = "kerf.backward";
constexpr llvm::StringLiteral kDropout = "kerf.dropout";
} // namespace attr

inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value tensor) {
  return mlir::cast<mlir::ShapedType>(tensor.getType()).getShape();
}

inline bool hasFloats(mlir::Value value) {
  return mlir::isa<mlir::FloatType>(mlir::getElementTypeOrSelf(value));
}

/// The type of `tensor`, with another size along `dim`.
mlir::RankedTensorType resized(mlir::Value tensor, size_t dim, int64_t size);

/// The shape to which all of `shapes` can be repeated, as `kerf.map` does, if there is one.
std::optional<llvm::SmallVector<int64_t>>
broadcastShapes(llvm::ArrayRef<llvm::ArrayRef<int64_t>> shapes);

/// The op's own rule, or else one that follows from its indexing maps or from its being
/// elementwise.
std::optional<ShardingRule> findShardingRule(mlir::Operation *op);

/// Whether `value` is a weight, perhaps reshaped and sliced, and so can be read at load.
bool isStored(mlir::Value value);

/// No more of a token's `gates` than this are not 0.
int64_t getMostChosen(mlir::Value gates);

/// The function's weights that a checkpoint must have.
llvm::SmallVector<WeightOp> getCheckpointWeights(mlir::func::FuncOp function);

/// Parses `0:64, 128:192]`. Returns null after reporting an error.
RangesAttr parseRangesAfterBracket(mlir::AsmParser &parser);

/// Whether `type` has one dynamic dimension, its first.
bool isPerToken(mlir::Type type);

/// Whether `function` is one block from token ids and perhaps positions to a row for each token.
bool hasLanguageModelSignature(mlir::func::FuncOp function);

/// A function whose arguments have names is meant to be called with them, and so is none.
bool isLanguageModel(mlir::func::FuncOp function);
/// Whether it is neither a language model nor trained.
bool isInferenceGraph(mlir::func::FuncOp function);

/// Whether each token's part of the results depends on that token's part of the operands alone.
bool isTokenwise(mlir::Operation *op);

/// Whether `op` must run on every token of a step, even where only the last logits are wanted.
inline bool needsAllTokens(mlir::Operation *op) {
  return mlir::isa<SequenceOpInterface>(op) || op->hasTrait<ReadsIds>();
}

/// The function's `kerf.mesh`, if it has one.
std::optional<Mesh> getMesh(mlir::func::FuncOp function);
void setMesh(mlir::func::FuncOp function, const Mesh &mesh);

/// The number of ranks in the function's `kerf.mesh`, if it has one.
std::optional<int64_t> getRankCount(mlir::func::FuncOp function);

/// The rank that runs `function`, if it is a rank function.
std::optional<int64_t> getRank(mlir::func::FuncOp function);

/// Whether `function` has a body and was written by the user, not derived from another.
bool isOriginal(mlir::func::FuncOp function);

/// A copy of `function` right after it. Null, with an error, if the name is taken.
mlir::func::FuncOp deriveFunction(mlir::func::FuncOp function, const llvm::Twine &name);
/// The same, but with its body left for the caller to fill.
mlir::func::FuncOp deriveDeclaration(mlir::func::FuncOp function, const llvm::Twine &name);

/// The op's `kerf.pin`, if it has one.
std::optional<Pin> getPin(mlir::Operation *op);

/// Removes `kerf.block`, `kerf.cuts` and `kerf.layouts`.
void removeShardingAnnotations(mlir::Operation *op);

/// The rank functions of `original`, by rank. One that the module lacks is null.
llvm::SmallVector<mlir::func::FuncOp> getRankFunctions(mlir::func::FuncOp original);

/// The layout that an op expects of an operand, or gives a result: replicated unless annotated.
mlir::Attribute getLayout(mlir::OpOperand &operand);
mlir::Attribute getLayout(mlir::Value value);

/// The op's name in the model: that of its location, else its mnemonic and source line.
std::string getDisplayName(mlir::Operation *op);

} // namespace kerf
