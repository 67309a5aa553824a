// The layers that families are described with. Each takes its module's path in the checkpoint.
#pragma once

#include "Config.h"

#include "kerf/Dialect/Kerf/Kerf.h"

#include "format/Checkpoint.h"

namespace kerf {

class ModelBuilder {
public:
  /// Builds into `function`, which takes tokens and positions. `checkpoint` may be null. Old and
  /// base-model checkpoints leave `basePrefix` out of their names.
  ModelBuilder(mlir::func::FuncOp function, mlir::FloatType element, const Checkpoint *checkpoint,
               std::string basePrefix);

  mlir::Value tokens() { return function.getArgument(0); }
  mlir::Value positions() { return function.getArgument(1); }

  mlir::Value weight(const std::string &name, llvm::ArrayRef<int64_t> shape,
                     const std::string &alias = "");
  mlir::Value embed(const std::string &path, mlir::Value table, mlir::Value ids);
  mlir::Value linear(const std::string &path, mlir::Value input, int64_t outputs, bool hasBias,
                     bool transposed = false);
  mlir::Value rmsNorm(const std::string &path, mlir::Value input, double epsilon);
  mlir::Value layerNorm(const std::string &path, mlir::Value input, double epsilon);
  mlir::Value activation(const std::string &path, Activation kind, mlir::Value input);
  mlir::Value add(const std::string &path, mlir::Value lhs, mlir::Value rhs);
  mlir::Value mul(const std::string &path, mlir::Value lhs, mlir::Value rhs);
  mlir::ValueRange split(const std::string &path, mlir::Value input,
                         llvm::ArrayRef<int64_t> widths);

  struct AttentionSpec {
    int64_t headSize = 0;
    double scale = 1;
    std::optional<int64_t> window;
    /// Empty without rotary encoding.
    std::vector<float> frequencies;
  };
  /// The operands and the result are flat: `[tokens, heads * size]`.
  mlir::Value attention(const std::string &path, mlir::Value query, mlir::Value key,
                        mlir::Value value, const AttentionSpec &spec);

  /// The input embedding, and the table that `head` shares with it if `tied`.
  mlir::Value embedTokens(const std::string &path, int64_t vocabSize, int64_t hidden, bool tied);
  /// Ends the function with the output head.
  void finish(mlir::Value hidden, int64_t contextLength);

private:
  mlir::Location named(const std::string &path);
  mlir::RankedTensorType perToken(llvm::ArrayRef<int64_t> features);
  std::vector<std::string> spellings(const std::string &name) const;

  mlir::func::FuncOp function;
  mlir::FloatType element;
  const Checkpoint *checkpoint;
  std::string basePrefix;
  mlir::OpBuilder builder;
  int64_t vocabulary = 0;
  mlir::Value tiedTable;
};

/// The activation that transformers means by the value of `key`.
Activation readActivation(const Config &config, const std::string &key,
                          const std::string &fallback);

/// Refuses a hidden size that `heads` do not divide, and returns the quotient.
int64_t divideByHeads(const Config &config, const std::string &headsKey, int64_t hidden,
                      int64_t heads);

} // namespace kerf
