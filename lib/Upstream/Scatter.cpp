// A scatter that replaces elements, as writes into a KV cache do, or adds to them. To replace, each
// place looks for the last window that covers it, and gathers from that. Either way, dimensions
// that no index picks can be split.
#include "IndexVectors.h"
#include "StableHloReader.h"

#include "mlir/Dialect/Tosa/IR/TosaOps.h"

#include <cmath>

using namespace mlir;

namespace kerf::upstream {
namespace {

constexpr double kMostComparisons = 1 << 26;
constexpr const char *kDoesMore = "it does more than replace elements or add to them";

class Scatter {
public:
  /// `updates` has the dimensions that count the windows, and then a window's, one for each of `x`.
  Scatter(Translation &b, Value x, Value updates)
      : b(b), x(x), updates(updates), count(rankOf(updates) - rankOf(x)), starts(rankOf(x)),
        pairs(rankOf(x), -1) {
    expectFit(count >= 0 && getElementTypeOrSelf(x) == getElementTypeOrSelf(updates));
  }

  /// Where each window starts in a dimension of `x`. By default that is 0.
  void setStarts(int64_t dim, Value own) {
    expectFit(getElementTypeOrSelf(own).isInteger() &&
              shapeOf(own) == shapeOf(updates).take_front(count));
    starts[dim] = own;
  }

  /// Window number i along `counted` lies at index i of `dim`.
  void pair(int64_t dim, int64_t counted) {
    expectFit(counted >= 0 && counted < count && !llvm::is_contained(pairs, counted) &&
              shapeOf(x)[dim] == shapeOf(updates)[counted] && shapeOf(updates)[count + dim] == 1);
    pairs[dim] = counted;
    starts[dim] = nullptr;
  }

  /// StableHLO drops a window that lies outside. The other dialects leave it open.
  Value build(bool dropsOutside, bool adds = false) {
    if (llvm::is_contained(shapeOf(updates), 0) || llvm::is_contained(shapeOf(x), 0))
      return x;
    unflatten();
    joinIntoSlice();
    for (int64_t dim : llvm::seq(rankOf(x)))
      if (starts[dim] && shapeOf(updates)[count + dim] == 1)
        pairIfCounted(dim);
    if (!dropsOutside)
      requireInside();
    if (llvm::none_of(shapeOf(updates).take_front(count), isReal))
      return writeOneWindow(adds);
    return adds ? addAll() : writeAll();
  }

private:
  void requireInside() {
    for (int64_t dim : llvm::seq(rankOf(x))) {
      if (!starts[dim])
        continue;
      Value outside =
          b.convert(b.isZero(liesInside(beforeRepeats(starts[dim]), dim)), b.getI64Type());
      for (int64_t own : llvm::seq(rankOf(outside)))
        outside = b.reduce(Reduction::Sum, outside, own);
      RequireOp::create(b, b.isZero(b.reshape(outside, {})),
                        "a scatter's index is negative, or past the end");
    }
  }

  Size widthOf(int64_t dim) { return b.sizeOf(updates, count + dim); }

  /// XLA drops a window that does not lie inside.
  Value liesInside(Value start, int64_t dim) {
    Value room = b.sub(b.valueOf(b.sizeOf(x, dim)), b.valueOf(widthOf(dim)));
    return b.both(b.map(Function::Le, {b.integer(0), start}), b.map(Function::Le, {start, room}));
  }

  /// torch-mlir lists all windows in one dimension. The indices still show the ones that it joined.
  void unflatten() {
    auto given = llvm::filter_to_vector(starts, [](Value own) { return own != nullptr; });
    if (count != 1 || given.empty() || llvm::is_contained(pairs, 0) ||
        !ShapedType::isStaticShape(shapeOf(updates)))
      return;
    auto shapeBefore = [](Value own) { return shapeOf(beforeReshapes(own)); };
    ArrayRef<int64_t> shape = shapeBefore(given[0]);
    if (shape.empty() || llvm::any_of(given, [&](Value own) { return shapeBefore(own) != shape; }))
      return;
    for (Value &own : starts)
      own = own ? beforeReshapes(own) : own;
    Numbers whole(shape);
    llvm::append_range(whole, shapeOf(updates).drop_front());
    updates = b.reshape(updates, whole);
    count = std::ssize(shape);
  }

  /// For `x[:, 3:5] = y`, a writer may list every element of `y` with its indices. Those are one
  /// window. A scatter that fills each dimension it counts through is left to pairIfCounted.
  void joinIntoSlice() {
    if (!ShapedType::isStaticShape(shapeOf(updates)) ||
        llvm::any_of(pairs, [](int64_t own) { return own >= 0; }))
      return;
    ArrayRef<int64_t> all = shapeOf(updates).take_front(count);
    auto real =
        llvm::filter_to_vector(llvm::seq(count), [&](int64_t own) { return isReal(all[own]); });
    Numbers places(rankOf(updates), -1);
    SmallVector<std::optional<int64_t>> firsts(rankOf(x));
    bool isPartial = false;
    for (int64_t dim : llvm::seq(rankOf(x))) {
      places[count + dim] = dim;
      bool repeats = true;
      for (int64_t counted : starts[dim] ? real : SmallVector<int64_t>()) {
        Course course = courseOf(starts[dim], counted);
        repeats &= course.repeats;
        if (!course.first || places[counted] >= 0 || shapeOf(updates)[count + dim] != 1 ||
            *course.first > std::max<int64_t>(shapeOf(x)[dim], 0) - all[counted])
          continue;
        firsts[dim] = course.first;
        std::swap(places[counted], places[count + dim]);
        isPartial |= all[counted] < shapeOf(x)[dim];
      }
      if (!firsts[dim] && !repeats)
        return;
    }
    if (!isPartial || llvm::any_of(real, [&](int64_t counted) { return places[counted] < 0; }))
      return;
    for (auto [start, first] : llvm::zip(starts, firsts)) {
      for (int64_t counted : start && !first ? real : SmallVector<int64_t>())
        start = b.slice(start, counted, 0, 1);
      start = first ? b.integer(*first) : start ? b.reshape(start, {}) : start;
    }
    updates = b.place(updates, places, rankOf(x));
    count = 0;
  }

  /// Writers spell a dimension that they write all of as indices that count up.
  void pairIfCounted(int64_t dim) {
    ArrayRef<int64_t> all = shapeOf(updates).take_front(count);
    for (int64_t counted : llvm::seq(count)) {
      if (all[counted] != shapeOf(x)[dim] || all[counted] < 2 || llvm::is_contained(pairs, counted))
        continue;
      if (courseOf(starts[dim], counted).first == 0) {
        pair(dim, counted);
        return;
      }
    }
  }

  Value writeOneWindow(bool adds) {
    SmallVector<Size> places(rankOf(x), 0);
    Value fits = b.truth(true);
    for (int64_t dim : llvm::seq(rankOf(x))) {
      if (!starts[dim])
        continue;
      Value wanted = entryOf(b, b.reshape(starts[dim], 1), 0);
      places[dim] = placeOfWindow(b, wanted, b.sizeOf(x, dim), widthOf(dim));
      fits = b.both(fits, liesInside(wanted, dim));
    }
    Value window = b.reshape(updates, shapeOf(updates).drop_front(count));
    if (adds) {
      Value old = x;
      for (int64_t dim : llvm::seq(rankOf(x)))
        old = sliceAlong(b, old, dim, places[dim], widthOf(dim), 1);
      window = b.add(old, window);
    }
    return b.select(fits, overwrite(b, x, window, places), x);
  }

  /// With the paired dimensions where `x` has them, and all other windows in a last one.
  Value spread(Value own) {
    SmallVector<int64_t> order, counts;
    for (int64_t counted : pairs) {
      counts.push_back(counted >= 0);
      if (counted >= 0)
        order.push_back(counted);
    }
    Numbers others = otherDims(count, order);
    counts.push_back(std::ssize(others));
    order.append(others);
    for (int64_t dim : llvm::seq(count, rankOf(own))) {
      order.push_back(dim);
      counts.push_back(1);
    }
    return b.merge(b.transpose(own, order), counts);
  }

  /// The same for starts, without the paired dimensions along which they only repeat.
  Value spreadStarts(Value given) {
    Value own = beforeRepeats(given);
    for (int64_t added = rankOf(own); added < count; ++added)
      own = b.withUnit(own, 0);
    SmallVector<Size> sizes = b.sizesOf(given);
    for (int64_t counted : llvm::make_filter_range(pairs, [](int64_t dim) { return dim >= 0; })) {
      if (shapeOf(own)[counted] > 1 && courseOf(given, counted).repeats)
        own = b.slice(own, counted, 0, 1);
      if (shapeOf(own)[counted] == 1)
        sizes[counted] = 1;
    }
    return b.convert(spread(b.broadcast(own, sizes)), b.getI64Type());
  }

  /// Whether the windows together have each index of `dim` in its place.
  bool fills(int64_t dim) const {
    return pairs[dim] >= 0 || (shapeOf(updates)[count + dim] == shapeOf(x)[dim] &&
                               (!starts[dim] || ShapedType::isStatic(shapeOf(x)[dim])));
  }

  /// The dimensions that indices pick become the last one of a `kerf.scatter`.
  Value addAll() {
    int64_t rank = rankOf(x);
    Value all = spread(updates), isInside = b.truth(true), place = b.integer(0);
    expect(ShapedType::isStatic(shapeOf(all)[rank]), "it adds a dynamic number of windows");
    // Counts, as of an expert's tokens, are exact in f32.
    Type element = getElementTypeOrSelf(x);
    if (element.isInteger()) {
      double most = std::abs(uniformNumberIn(updates).value_or(INFINITY)) *
                    static_cast<double>(shapeOf(all)[rank]);
      expect(most <= 1 << 24, "it adds integers other than one small constant");
      all = b.convert(all, b.getF32Type());
    }
    Numbers from(2 * rank + 1, -1), to(rank, -1), picked;
    from[rank] = rank;
    for (int64_t dim : llvm::seq(rank)) {
      Value start = starts[dim] ? spreadStarts(starts[dim]) : b.integer(0);
      isInside = starts[dim] ? b.both(isInside, liesInside(start, dim)) : isInside;
      if (fills(dim)) {
        requireFilled(dim);
        from[pairs[dim] >= 0 ? dim : rank + 1 + dim] = to[dim] = dim;
        continue;
      }
      expect(shapeOf(updates)[count + dim] == 1 && ShapedType::isStatic(shapeOf(x)[dim]),
             "it adds several windows, each of which must have one index or all of a static "
             "dimension");
      to.push_back(dim);
      picked.push_back(shapeOf(x)[dim]);
      place = b.add(b.mul(place, b.integer(picked.back())), start);
    }
    Value terms = b.select(isInside, b.place(all, from, rank + 1), b.real(0));
    place = b.broadcast(b.select(isInside, place, b.integer(0)), b.sizesOf(terms));
    Value sums = ScatterOp::create(b, resized(terms, rank, llvm::product_of(picked)), terms, place);
    picked.insert(picked.begin(), shapeOf(terms).begin(), shapeOf(terms).end() - 1);
    return b.add(x, b.place(b.reshape(b.convert(sums, element), picked), to, rank));
  }

  Value writeAll() {
    int64_t rank = rankOf(x);
    SmallVector<Size> loops = b.sizesOf(x);
    Value all = spread(updates), covers = b.truth(true);
    Values offsets(rank);
    for (int64_t dim : llvm::seq(rank)) {
      if (fills(dim)) {
        if (starts[dim])
          covers = b.both(covers, b.isZero(spreadStarts(starts[dim])));
        requireFilled(dim);
        continue;
      }
      Value start = starts[dim] ? spreadStarts(starts[dim]) : b.integer(0);
      offsets[dim] = b.sub(b.iota(loops[dim], dim, rank + 1), start);
      Value isInside = b.both(b.map(Function::Le, {b.integer(0), offsets[dim]}),
                              b.map(Function::Lt, {offsets[dim], b.valueOf(widthOf(dim))}));
      covers = b.both(covers, b.both(isInside, liesInside(start, dim)));
    }
    Value windows = b.iota(b.sizeOf(all, rank), rank, rank + 1);
    Value numbers = b.select(covers, windows, b.integer(-1));
    double comparisons = 1;
    for (int64_t size : shapeOf(numbers))
      comparisons *= ShapedType::isStatic(size) ? static_cast<double>(size) : 1;
    expect(comparisons <= kMostComparisons,
           "its windows times their possible places are more than 2^26");
    bool mayHaveNone = ShapedType::isDynamic(shapeOf(all)[rank]);
    auto mostOf = [&](Value own) {
      return b.reduce(Reduction::Max, mayHaveNone ? withOneMore(b, own, rank, -1) : own, rank);
    };
    all = mayHaveNone ? withOneMore(b, all, rank) : all;
    Value last = mostOf(numbers), chosen = b.map(Function::Max, {last, b.integer(0)});
    SmallVector<Index> indices(2 * rank + 1);
    indices[rank].values = b.withoutUnit(chosen, rank);
    for (int64_t dim : llvm::seq(rank)) {
      if (offsets[dim] && ShapedType::isDynamic(shapeOf(updates)[count + dim]))
        all = withOneMore(b, all, rank + 1 + dim);
      if (!offsets[dim])
        indices[pairs[dim] >= 0 ? dim : rank + 1 + dim].loop = dim;
      else if (shapeOf(updates)[count + dim] != 1)
        indices[rank + 1 + dim].values = b.withoutUnit(
            b.map(Function::Max, {mostOf(b.select(b.map(Function::Eq, {numbers, chosen}),
                                                  offsets[dim], b.integer(0))),
                                  b.integer(0)}),
            rank);
    }
    return b.select(b.withoutUnit(b.map(Function::Le, {b.integer(0), last}), rank),
                    readAt(b, all, indices, loops), x);
  }

  void requireFilled(int64_t dim) {
    Size given = pairs[dim] < 0 ? widthOf(dim) : b.sizeOf(updates, pairs[dim]);
    if (Value size = b.sizeOf(x, dim).value)
      RequireOp::create(b, b.map(Function::Eq, {size, b.valueOf(given)}),
                        "a scatter must fill each dynamic dimension that it has no indices for");
  }

  Translation &b;
  Value x, updates;
  int64_t count;
  Values starts;
  Numbers pairs;
};

/// Whether its region adds its two numbers. Else it must give its argument `update`.
bool addsUpdates(Operation *op, unsigned update) {
  expect(op->getNumOperands() == 3 && op->getNumRegions() == 1 && op->getRegion(0).hasOneBlock(),
         kDoesMore);
  Block &body = op->getRegion(0).front();
  expect(!body.empty() && body.getNumArguments() == 2, kDoesMore);
  Operation &first = body.front();
  bool adds = body.getOperations().size() == 2 &&
              llvm::is_contained({"stablehlo.add", "arith.addf", "arith.addi"},
                                 first.getName().getStringRef()) &&
              first.getNumOperands() == 2 && !getElementTypeOrSelf(op->getResult(0)).isInteger(1) &&
              llvm::all_of(body.getArguments(),
                           [&](Value own) { return llvm::is_contained(first.getOperands(), own); });
  expect((adds || llvm::hasSingleElement(body)) &&
             llvm::equal(body.back().getOperands(), adds ? ValueRange(first.getResults())
                                                         : body.getArguments().slice(update, 1)),
         kDoesMore);
  return adds;
}

class ScatterOpReader : StableHloReader {
public:
  using StableHloReader::StableHloReader;

  Value ofStableHlo() {
    bool adds = addsUpdates(op, 1);
    auto field = [&](StringRef key) {
      return fieldOf(op->getAttr("scatter_dimension_numbers"), key);
    };
    Value x = operand(0), vectors = operand(1), updates = operand(2);
    Numbers windows = field("update_window_dims"), mapped = field("scatter_dims_to_operand_dims"),
            batching = field("input_batching_dims"),
            paired = field("scatter_indices_batching_dims");
    int64_t vectorDim = findVectorDim(op->getAttr("scatter_dimension_numbers"), vectors);
    otherDims(rankOf(x), mapped, batching);
    otherDims(rankOf(vectors), paired, vectorDim);
    Numbers counted = otherDims(rankOf(updates), windows), places(rankOf(updates));
    Numbers kept = otherDims(rankOf(x), field("inserted_window_dims"), batching);
    expectFit(kept.size() == windows.size() && batching.size() == paired.size());
    for (auto [place, dim] : llvm::enumerate(counted))
      places[dim] = static_cast<int64_t>(place);
    for (auto [dim, own] : llvm::zip(windows, kept))
      places[dim] = std::ssize(counted) + own;
    Scatter scatter(b, x, b.place(updates, places, std::ssize(counted) + rankOf(x)));
    for (auto [index, dim] : llvm::enumerate(mapped))
      scatter.setStarts(dim, componentOf(b, vectors, vectorDim, static_cast<int64_t>(index)));
    for (auto [dim, own] : llvm::zip(batching, paired))
      scatter.pair(dim, own - (own > vectorDim));
    return scatter.build(/*dropsOutside=*/true, adds);
  }

  /// torch-mlir's and IREE's: the updates, the index vectors in a last dimension, and the tensor.
  Value ofLists() {
    bool adds = addsUpdates(op, 0);
    Value updates = operand(0), vectors = operand(1), x = operand(2);
    Numbers mapped = numbers("dimension_map");
    otherDims(rankOf(x), mapped);
    int64_t count = rankOf(vectors) - 1;
    expectFit(count > 0 && rankOf(updates) >= count);
    while (rankOf(updates) < count + rankOf(x))
      updates = b.withUnit(updates, count);
    Scatter scatter(b, x, updates);
    for (auto [index, dim] : llvm::enumerate(mapped))
      scatter.setStarts(dim, componentOf(b, vectors, count, static_cast<int64_t>(index)));
    return scatter.build(/*dropsOutside=*/false, adds);
  }

  /// torch-mlir flattens the tensor and its index vectors, which would hide the heads of a cache.
  Value ofFlatTensor() {
    ArrayRef<int64_t> flat = shapeOf(operand(0));
    if (flat[0] != 1 || flat[1] < 1 || flat[2] != 1 ||
        !ShapedType::isStaticShape(shapeOf(operand(2))))
      return nullptr;
    auto [vectors, whole] = FlatPlaces::of(operand(1), flat[1]);
    if (!vectors)
      return nullptr;
    Value x = b.reshape(operand(0), whole);
    Numbers shape(shapeOf(vectors).drop_back());
    shape.append(rankOf(x), 1);
    Scatter scatter(b, x, b.reshape(operand(2), shape));
    for (int64_t dim : llvm::seq(rankOf(x)))
      scatter.setStarts(dim, componentOf(b, vectors, rankOf(vectors) - 1, dim));
    return b.reshape(scatter.build(/*dropsOutside=*/false), flat);
  }

  Value ofTosa() {
    expectFit(rankOf(operand(0)) == 3 && rankOf(operand(2)) == 3);
    if (Value result = ofFlatTensor())
      return result;
    Scatter scatter(b, operand(0), b.withUnit(b.withUnit(operand(2), 2), 2));
    scatter.setStarts(1, operand(1));
    if (shapeOf(operand(0))[0] != 1)
      scatter.pair(0, 0);
    return scatter.build(/*dropsOutside=*/false);
  }
};

} // namespace

Value translateScatter(Translation &b, Operation *op) {
  ScatterOpReader reader(b, op);
  return isa<tosa::ScatterOp>(op)       ? reader.ofTosa()
         : dialectOf(op) == "stablehlo" ? reader.ofStableHlo()
                                        : reader.ofLists();
}

} // namespace kerf::upstream
