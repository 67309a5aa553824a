// A trace folder, with each tensor put together again from the ranks' parts.
#pragma once

#include "format/Trace.h"
#include "support/File.h"

#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace kerf::diff {

using Ranges = std::vector<std::array<int64_t, 2>>;

enum class Role : uint8_t { Input, Weight, Output };

/// An operand or result of an op.
struct Slot {
  Role role;
  int index;
  auto operator<=>(const Slot &) const = default;
};

struct OpId {
  std::string name, kind;
  auto operator<=>(const OpId &) const = default;

  /// Only a sharded run has it, after the op of its name.
  bool isCollective() const {
    return kind == "all_reduce" || kind == "all_gather" || kind == "reduce_scatter";
  }
};

class Tensor {
public:
  /// One rank's record.
  struct Part {
    int rank;
    std::vector<Ranges> ranges;
    /// Nothing for all of them.
    std::optional<Ranges> terms;
    std::shared_ptr<const File> values;
    int64_t valuesOffset;
  };
  using PieceId = std::pair<std::vector<Ranges>, std::optional<Ranges>>;

  /// Counts the piece if it is new, and else compares it with its first copy.
  void addPiece(const Part &part, std::vector<Ranges> ranges, const Sketch &piece);

  /// Whether the ranks' parts make up the same elements and terms as `other`'s.
  bool coversSameAs(const Tensor &other) const;
  bool hasValues() const;
  /// In row-major order.
  std::vector<float> readValues() const;

  std::string name, dtype;
  std::vector<int64_t> shape;
  int64_t termCount = 1;
  std::vector<Part> parts;
  Sketch sketch{};
  /// The largest norm of one rank's part.
  double partNorm = 0;
  bool hasNan = false, hasInfinity = false;
  /// The greatest distance between two copies of a piece, and their ranks.
  double copyDistance = 0;
  std::array<int, 2> copyRanks{};

private:
  bool isComplete() const;

  std::map<PieceId, std::pair<int, Sketch>> pieces;
};

struct Op {
  /// Its place in the original function.
  int64_t order = 0;
  std::map<Slot, Tensor> tensors;
};

struct Step {
  std::vector<int64_t> tokens, positions, outputRows;
  /// Empty if the step was not traced. Without their weights.
  std::map<OpId, Op> ops;
};

struct Trace {
  explicit Trace(const std::filesystem::path &folder);

  /// "a.trace (tp=3, f32, cpu)"
  std::string title;
  std::string dtype;
  /// Whether matmuls rounded their f32 inputs to that.
  bool roundsInputs = false;
  /// What the verifier found wrong with the bundle's sharding. Later ops have no records.
  std::string fault;
  bool hasAllRanks = true, hasAllOps = true;
  /// Whether the run ended within a step. `steps` has only those that all traced ranks finished.
  bool wasCutOff = false;
  std::vector<Step> steps;
  std::map<OpId, Op> weights;

private:
  void readRecords(const std::filesystem::path &folder, int rank, int64_t count);
};

double distance(const Sketch &first, const Sketch &second);

} // namespace kerf::diff
