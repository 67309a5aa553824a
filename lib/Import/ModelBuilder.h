// The layers that families are described with. Each takes its module's path in the checkpoint.
#pragma once

#include "Rope.h"

#include "kerf/Dialect/Kerf/Kerf.h"

#include "format/Checkpoint.h"

namespace kerf {

/// How a checkpoint holds the weights that a family names.
struct Storage {
  /// Null for a config alone.
  const Checkpoint *checkpoint = nullptr;
  /// The base model's prefix in the family's names, and what checkpoints have in its place. Here
  /// and below, the first is the usual one.
  std::string prefix;
  std::vector<std::string> storedPrefixes;
  std::vector<std::string> headNames;
};

class ModelBuilder {
public:
  /// Builds into `function`, which takes tokens and positions.
  ModelBuilder(mlir::func::FuncOp function, mlir::FloatType element, Storage storage);

  mlir::Value tokens() { return function.getArgument(0); }
  mlir::Value positions() { return function.getArgument(1); }

  bool isStored(const std::string &name) const;
  /// With "{}" in its name, it is stacked.
  WeightOp weight(const std::string &name, llvm::ArrayRef<int64_t> shape);

  mlir::Value embed(const std::string &path, mlir::Value table, mlir::Value ids);
  mlir::Value linear(const std::string &path, mlir::Value input, int64_t outputs, bool hasBias,
                     bool transposed = false);
  /// Only the outputs `rows` of the linear at `path`, under the name `part`.
  mlir::Value linearPart(const std::string &path, const std::string &part, mlir::Value input,
                         int64_t outputs, bool hasBias, llvm::ArrayRef<Range> rows);
  mlir::Value rmsNorm(const std::string &path, mlir::Value input, double epsilon,
                      bool plusOne = false);
  mlir::Value layerNorm(const std::string &path, mlir::Value input, double epsilon);
  mlir::Value activation(const std::string &path, Activation kind, mlir::Value input);
  mlir::Value add(const std::string &path, mlir::Value lhs, mlir::Value rhs);
  mlir::Value mul(const std::string &path, mlir::Value lhs, mlir::Value rhs);
  mlir::Value scale(const std::string &path, mlir::Value input, double factor);
  mlir::ValueRange split(const std::string &path, mlir::Value input,
                         llvm::ArrayRef<int64_t> widths);

  /// The gates that the router at `path` gives.
  mlir::Value route(const std::string &path, mlir::Value input, int64_t experts, int64_t topK,
                    bool normalize);
  mlir::Value dispatch(const std::string &path, mlir::Value input, mlir::Value stack,
                       mlir::Value gates);
  mlir::Value combine(const std::string &path, mlir::Value input, mlir::Value stack,
                      mlir::Value gates);

  struct AttentionSpec {
    int64_t headSize = 0;
    double scale = 1;
    std::optional<int64_t> window;
    Rotation rotation;
    std::optional<double> softCap;
    /// If set, each query and key head goes through it before it turns, as "q_norm" or "k_norm".
    std::function<mlir::Value(const std::string &path, mlir::Value heads)> headNorm;
  };
  /// The operands and the result are flat: `[tokens, heads * size]`.
  mlir::Value attention(const std::string &path, mlir::Value query, mlir::Value key,
                        mlir::Value value, const AttentionSpec &spec);

  /// The input embedding, and the table that the head shares with it if `tied`.
  mlir::Value embedTokens(const std::string &path, int64_t vocabSize, int64_t hidden, bool tied);
  /// Ends the function with the output head. Rotary scaling may lengthen the context.
  void finish(mlir::Value hidden, int64_t contextLength, std::optional<double> softCap = {});

private:
  mlir::Location named(const std::string &path);
  mlir::RankedTensorType perToken(llvm::ArrayRef<int64_t> features);
  std::vector<std::string> spellings(const std::string &name) const;
  const StoredTensor *find(std::vector<std::string> names) const;
  WeightOp weightOf(std::vector<std::string> names, llvm::ArrayRef<int64_t> shape);

  mlir::func::FuncOp function;
  mlir::FloatType element;
  Storage storage;
  mlir::OpBuilder builder;
  int64_t vocabulary = 0, stretchedLength = 0;
  mlir::Value tiedTable;
};

/// The activation that transformers means by the value of `key`.
Activation readActivation(const Config &config, const std::string &key,
                          const std::string &fallback);

/// Refuses a hidden size that `heads` do not divide, and returns the quotient.
int64_t divideByHeads(const Config &config, const std::string &headsKey, int64_t hidden,
                      int64_t heads);

} // namespace kerf
