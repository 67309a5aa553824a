// What a model has to compute, read and exchange, before it is split over any ranks.
#pragma once

#include "kerf/Planning/Assigner.h"

#include <algorithm>

namespace kerf {

/// A quantity of which every rank has `whole`, and its own part of `cut`.
struct Amount {
  double cut = 0, whole = 0;

  double at(double part) const { return cut * part + whole; }
  auto operator<=>(const Amount &) const = default;
};

/// For each axis of a block, the part of a tensor that one of its units is.
using Cut = std::vector<double>;

enum class Transfer : uint8_t { None, AllReduce, AllGather, ReduceScatter };

/// One op. Flops, activations and cache are those of one row.
struct OpWork {
  /// Its rows: one, the step's tokens, or only those whose logits are wanted.
  enum class Rows : uint8_t { One, Tokens, Outputs };

  Rows rows = Rows::Tokens;
  /// Whether it works on a shard of them, under sequence parallelism.
  bool isOnSequenceShard = false;
  /// A collective moves `elements.whole`.
  Transfer transfer = Transfer::None;
  /// Counted from its layer's first block. Both cuts are empty if it is in none.
  int block = 0;
  Cut cut, cacheCut;
  Amount flops, weightBytes;
  /// The activations that it reads and writes, and all that are alive then.
  Amount elements, alive;
  bool isLookup = false;
  /// Of an attention: the flops and bytes for each key, and the most keys; 0 for no limit.
  double keyFlops = 0, keyBytes = 0;
  int64_t window = 0;
  /// Of sparse attention: how many keys it reads. The op that picks those `selectsKeys`.
  int64_t mostKeys = 0;
  bool selectsKeys = false;
  /// Of a recurrent op: the state of one request.
  double slotBytes = 0;
  /// Whether the keys are in the cache of an earlier op.
  bool sharesCache = false;
  /// Of expert weights: its matrices, those that a row chooses, and whether they are assigned
  /// whole.
  int64_t experts = 0, chosen = 0;
  bool assignsExperts = false;
  /// The elements of a token that it exchanges with other replicas, if they share out the experts.
  double travelling = 0;

  bool operator==(const OpWork &) const = default;
};

struct LayerWork {
  std::vector<OpWork> ops;
  /// Of the ops of the first such layer.
  std::vector<std::string> names;
  /// The elements of a token that go on to the next layer.
  double leaving = 0;
};

struct ModelWork {
  struct Layer {
    int kind, firstBlock;
  };
  /// The op `op` of `layer` reads a weight that `earlier` has already.
  struct Tie {
    int earlier, layer, op;
  };

  /// The options that it was detected with.
  bool sequenceParallel = false, expertParallel = false, shardExperts = false;
  bool isReproducible = false;
  std::vector<BlockShape> blocks;
  std::vector<LayerWork> kinds;
  /// The embedding, each layer and the head. A graph that is no language model has one in all.
  std::vector<Layer> layers;
  std::vector<Tie> ties;
  /// What `--kerf-split-stages` balances by default.
  std::vector<int64_t> stageCosts;
  int64_t elementBytes = 2;
  /// 0 if it has no limit.
  int64_t contextLength = 0;
  bool allowsReplicas = true;

  bool isLanguageModel() const { return layers.size() > 1; }
  bool hasSlots() const {
    return hasOp([](const OpWork &op) { return op.slotBytes > 0; });
  }
  bool allowsContextParallelism() const {
    return !isReproducible &&
           !hasOp([](const OpWork &op) { return op.slotBytes > 0 || op.selectsKeys; });
  }
  bool hasOp(bool (*holds)(const OpWork &)) const {
    return std::ranges::any_of(
        kinds, [&](const LayerWork &kind) { return std::ranges::any_of(kind.ops, holds); });
  }
};

} // namespace kerf
