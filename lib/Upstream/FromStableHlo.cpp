// StableHLO's ops that move, index and multiply.
#include "IndexVectors.h"
#include "StableHloReader.h"

#include "kerf/Analysis/Constants.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

class StableHloOp : StableHloReader {
public:
  using StableHloReader::StableHloReader;

  /// Null for an op that Kerf does not read.
  using Method = Value (StableHloOp::*)();
  static Method methodFor(StringRef name) {
    return llvm::StringSwitch<Method>(name)
        .Cases({"broadcast_in_dim", "dynamic_broadcast_in_dim"}, &StableHloOp::broadcast)
        .Case("concatenate", &StableHloOp::concatenate)
        .Case("convolution", &StableHloOp::convolution)
        .Cases({"dot", "dot_general"}, &StableHloOp::dot)
        .Case("dynamic_slice", &StableHloOp::dynamicSlice)
        .Case("dynamic_update_slice", &StableHloOp::updateSlice)
        .Cases({"gather", "dynamic_gather"}, &StableHloOp::gather)
        .Case("get_dimension_size", &StableHloOp::dimension)
        .Cases({"iota", "dynamic_iota"}, &StableHloOp::iota)
        .Case("pad", &StableHloOp::padded)
        .Case("real_dynamic_slice", &StableHloOp::realSlice)
        .Cases({"reshape", "dynamic_reshape"}, &StableHloOp::reshape)
        .Case("reverse", &StableHloOp::reverse)
        .Case("slice", &StableHloOp::slice)
        .Case("transpose", &StableHloOp::transpose)
        .Default(nullptr);
  }

private:
  SmallVector<Size> sizes() {
    expect(ShapedType::isStaticShape(shapeOf(op->getResult(0))), "its shape is dynamic");
    return llvm::to_vector_of<Size>(shapeOf(op->getResult(0)));
  }

  /// With the dynamic ones from the last operand, if the op is of the kind that has one for that.
  SmallVector<Size> statedSizes() {
    if (!op->getName().stripDialect().starts_with("dynamic_"))
      return sizes();
    expectFit(op->getNumOperands() > 0);
    return sizesFrom([&](int64_t dim) { return statedSize(b, op->getOperands().back(), dim); });
  }

  SmallVector<Size> sizesFrom(function_ref<Value(int64_t)> dynamic) {
    return llvm::map_to_vector(llvm::seq(rank()), [&](int64_t dim) {
      int64_t size = shapeOf(op->getResult(0))[dim];
      return ShapedType::isDynamic(size) ? Size(dynamic(dim)) : size;
    });
  }

  Value iota() {
    int64_t dim = numbers("iota_dimension", 1)[0];
    otherDims(rank(), dim);
    SmallVector<Size> all = statedSizes();
    return b.broadcast(b.convert(b.iota(all[dim], dim, rank()), element()), all);
  }

  Value broadcast() {
    Value x = b.place(operand(0), numbers("broadcast_dimensions"), rank());
    SmallVector<Size> all = statedSizes();
    for (auto [dim, size] : llvm::enumerate(all))
      if (size.value && ShapedType::isDynamic(shapeOf(x)[dim]))
        RequireOp::create(
            b, b.map(Function::Eq, {b.sizeOf(x, static_cast<int64_t>(dim)).value, size.value}),
            "a dynamic size of 1 cannot be repeated");
    return b.broadcast(x, all);
  }

  Value reshape() {
    return reshapeTo(b, operand(0), shapeOf(op->getResult(0)),
                     op->getNumOperands() > 1 ? op->getOperand(1) : nullptr);
  }

  Value dimension() {
    return b.convert(b.valueOf(b.sizeOf(operand(0), numbers("dimension", 1)[0])), element());
  }

  /// Its starts, limits and strides are tensors.
  Value realSlice() {
    Value x = operand(0);
    expectFit(rankOf(x) == rank());
    auto entry = [&](size_t which, int64_t dim) { return entryOf(b, operand(which), dim); };
    SmallVector<Size> loops = sizesFrom([&](int64_t dim) {
      Value back = b.sub(entry(1, dim), entry(2, dim));
      return b.map(Function::Neg, b.map(Function::FloorDiv, {back, entry(3, dim)}));
    });
    auto sizeIn = [&](size_t which, int64_t dim) {
      std::optional<double> number = getNumber(entry(which, dim));
      return number ? Size(static_cast<int64_t>(*number)) : Size(entry(which, dim));
    };
    for (int64_t dim : llvm::seq(rank())) {
      Size first = sizeIn(1, dim);
      x = sliceAlong(b, x, dim, first, loops[dim], sizeIn(3, dim));
    }
    return x;
  }

  Value transpose() { return b.transpose(operand(0), numbers("permutation")); }

  Value concatenate() {
    auto parts = llvm::map_to_vector(op->getOperands(), [&](Value x) { return b.tensorOf(x); });
    return b.concat(parts, numbers("dimension", 1)[0]);
  }

  Value slice() {
    Numbers firsts = numbers("start_indices", rank()), steps = numbers("strides", rank());
    Value x = operand(0);
    expectFit(rankOf(x) == rank() && llvm::all_of(steps, [](int64_t step) { return step > 0; }));
    for (int64_t dim : llvm::seq(rank()))
      x = sliceAlong(b, x, dim, firsts[dim], sizes()[dim], steps[dim]);
    return x;
  }

  Value reverse() {
    Numbers dims = numbers("dimensions");
    otherDims(rank(), dims);
    Value x = operand(0);
    expectFit(rankOf(x) == rank());
    for (int64_t dim : dims) {
      Size size = b.sizeOf(x, dim);
      x = b.gather(x, b.sub(b.sub(b.valueOf(size), b.integer(1)), b.iota(size)), dim);
    }
    return x;
  }

  Value padded() {
    expect(llvm::count(numbers("interior_padding"), 0) == rank(), "it pads between elements");
    Value x = operand(0);
    return pad(b, x, operand(1), numbers("edge_padding_low"), numbers("edge_padding_high"));
  }

  /// Where a window of `count` indices starts in dimension `dim` of `x`: it is moved to lie inside.
  Value startIn(Value x, int64_t dim, Size count, Value wanted) {
    Size size = b.sizeOf(x, dim);
    expectFit(getElementTypeOrSelf(wanted).isInteger() &&
              (count.value || (count.fixed >= 0 && (size.value || count.fixed <= size.fixed))));
    return b.clamp(wanted, b.integer(0),
                   size.value || count.value ? b.sub(b.valueOf(size), b.valueOf(count))
                                             : b.integer(size.fixed - count.fixed));
  }

  /// The window along `loop`, or its one index if that is -1.
  Index window(Value x, int64_t dim, ArrayRef<Size> loops, int64_t loop, Value wanted) {
    Size count = loop < 0 ? 1 : loops[loop];
    if (!wanted || (!count.value && count.fixed == shapeOf(x)[dim]))
      return {loop};
    Value start = startIn(x, dim, count, wanted);
    if (std::optional<int64_t> first = integerOf(start))
      return {loop, *first};
    return {.values = count.fixed == 1 ? start : b.add(b.iota(count, loop, rank()), start)};
  }

  Value dynamicSlice() {
    Value x = operand(0);
    expectFit(rankOf(x) == rank());
    auto indices = llvm::map_to_vector(llvm::seq(rank()), [&](int64_t dim) {
      expectFit(rankOf(operand(1 + dim)) == 0);
      return window(x, dim, sizes(), dim, operand(1 + dim));
    });
    return readAt(b, x, indices, sizes());
  }

  Value updateSlice() {
    Value x = operand(0), update = operand(1);
    expectFit(rankOf(update) == rankOf(x));
    auto starts = llvm::map_to_vector(llvm::seq(rankOf(x)), [&](int64_t dim) {
      return placeOfWindow(b, b.reshape(operand(2 + dim), {}), b.sizeOf(x, dim),
                           b.sizeOf(update, dim));
    });
    return overwrite(b, x, update, starts);
  }

  Value gather() {
    auto field = [&](StringRef key) { return fieldOf(op->getAttr("dimension_numbers"), key); };
    Value x = operand(0), starts = operand(1);
    Numbers offsets = field("offset_dims"), mapped = field("start_index_map"),
            batching = field("operand_batching_dims"),
            paired = field("start_indices_batching_dims");
    int64_t vectorDim = findVectorDim(op->getAttr("dimension_numbers"), starts);
    // For each dimension of the starts, and of the input, that of the result.
    Numbers ofStarts = otherDims(rank(), offsets), ofInput(rankOf(x), -1);
    Numbers windows = otherDims(rankOf(x), field("collapsed_slice_dims"), batching);
    otherDims(rankOf(x), mapped, batching);
    otherDims(rankOf(starts), paired, vectorDim);
    expectFit(std::ssize(ofStarts) + 1 == rankOf(starts) && windows.size() == offsets.size() &&
              batching.size() == paired.size());
    ofStarts.insert(ofStarts.begin() + vectorDim, -1);
    for (auto [dim, loop] : llvm::zip(windows, offsets))
      ofInput[dim] = loop;
    for (auto [dim, own] : llvm::zip(batching, paired))
      ofInput[dim] = ofStarts[own];
    SmallVector<Size> loops = sizesFrom([&](int64_t loop) {
      if (const auto *own = llvm::find(ofStarts, loop); own != ofStarts.end())
        return b.valueOf(b.sizeOf(starts, own - ofStarts.begin()));
      int64_t dim = llvm::find(ofInput, loop) - ofInput.begin();
      Value count = entryOf(b, operand(2), dim);
      if (!llvm::is_contained(mapped, dim))
        x = sliceAlong(b, x, dim, 0, Size(count), 1);
      return count;
    });
    auto indices = llvm::map_to_vector(llvm::seq(rankOf(x)), [&](int64_t dim) {
      Value first;
      if (const auto *found = llvm::find(mapped, dim); found != mapped.end()) {
        first = componentOf(b, starts, vectorDim, found - mapped.begin());
        first = b.withUnit(b.convert(first, getElementTypeOrSelf(starts)), vectorDim);
        first = b.place(first, ofStarts, rank());
      }
      return window(x, dim, loops, ofInput[dim], first);
    });
    return b.broadcast(readAt(b, x, indices, loops), loops);
  }

  /// The loops are the result's dimensions, and then those that are summed. Kerf sums in f32,
  /// whatever precision or algorithm the op allows.
  Value dot() {
    Attribute stated = op->getAttr("dot_dimension_numbers");

    std::array<Value, 2> factors{b.convert(operand(0), element()),
                                 b.convert(operand(1), element())};
    Numbers summed;
    int64_t next = std::ssize(fieldOf(stated, "lhs_batching_dimensions"));
    for (auto [side, x] : llvm::zip(std::array{"lhs", "rhs"}, factors)) {
      Numbers batch = fieldOf(stated, cat(side, "_batching_dimensions")), loops(rankOf(x));
      Numbers depth = stated ? fieldOf(stated, cat(side, "_contracting_dimensions"))
                             : Numbers{&x == factors.data() ? rankOf(x) - 1 : 0};
      for (int64_t dim : otherDims(rankOf(x), batch, depth))
        loops[dim] = next++;
      for (auto [loop, dim] : llvm::enumerate(batch))
        loops[dim] = static_cast<int64_t>(loop);
      summed = llvm::to_vector(llvm::seq(rank(), rank() + std::ssize(depth)));
      for (auto [loop, dim] : llvm::zip(summed, depth))
        loops[dim] = loop;
      x = b.place(x, loops, rank() + std::ssize(summed));
    }
    expectFit(next == rank());
    bool isProduct = summed.empty() || !isa<FloatType>(element());
    Value result =
        isProduct ? b.mul(factors[0], factors[1]) : b.contract(factors[0], factors[1], summed);
    for (int64_t dim : llvm::reverse(summed))
      result = b.withoutUnit(b.reduce(Reduction::Sum, result, dim), dim);
    return result;
  }

  /// A matmul with the windows of the input. The loops are the result's dimensions, the input's
  /// features, and the window's dimensions.
  Value convolution() {
    // As in `[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]`, for the input, the kernel and the result.
    std::string text = textOf(op->getAttr("dimension_numbers"));
    int64_t count = rank() - 2;
    std::array<Numbers, 3> dims;
    StringRef rest = text;
    for (auto [own, letters] : llvm::zip(dims, std::array{"bf", "oi", "bf"})) {
      auto [list, after] = rest.split('[').second.split(']');
      auto labels =
          llvm::map_to_vector(llvm::split(list, ','), [](StringRef x) { return x.trim(); });
      for (int64_t role : llvm::seq(rank()))
        own.push_back(llvm::find(labels, role < 2 ? std::string(1, letters[role]) : cat(role - 2)) -
                      labels.begin());
      otherDims(rank(), own);
      rest = after;
    }
    Value x = b.convert(operand(0), element()), kernel = b.convert(operand(1), element());
    expectFit(count >= 0 && rankOf(x) == rank() && rankOf(kernel) == rank());
    expect(numbers("batch_group_count", 1)[0] == 1 &&
               orOnes("lhs_dilation", count) == Numbers(count, 1) &&
               !StringRef(textOf(op->getAttr("window_reversal"))).contains("true") &&
               ShapedType::isStaticShape(shapeOf(kernel)),
           "it has groups in its batch, or is transposed or reversed");
    auto [feature, outputs] = std::pair(dims[2][1], dims[1][0]);
    int64_t groups = numbers("feature_group_count", 1)[0], inputs = shapeOf(kernel)[dims[1][1]];
    expectFit(groups > 0 && shapeOf(kernel)[outputs] % groups == 0 &&
              shapeOf(x)[dims[0][1]] == groups * inputs);
    auto padding = op->getAttrOfType<DenseIntElementsAttr>("padding");
    expectFit(!padding ||
              (padding.size() == 2 * count && padding.getElementType().isSignlessInteger(64)));
    Numbers before(rank()), after(rank());
    for (int64_t side : llvm::seq(padding ? count : 0)) {
      before[dims[0][side + 2]] = padding.getValues<int64_t>()[2 * side];
      after[dims[0][side + 2]] = padding.getValues<int64_t>()[2 * side + 1];
    }
    x = pad(b, x, b.convert(b.real(0), element()), before, after);

    // The loops are the result's dimensions, the groups, a group's inputs, and the taps.
    int64_t group = rank(), all = rank() + 2 + count;
    SmallVector<Size> loops(rank(), 1);
    loops[dims[2][0]] = b.sizeOf(x, dims[0][0]);
    loops[feature] = shapeOf(kernel)[outputs] / groups;
    loops.append({groups, inputs});
    auto steps = [&](int64_t loop, int64_t step) {
      return b.mul(b.iota(loops[loop], loop, all), b.integer(step));
    };
    SmallVector<Index> indices(rank());
    indices[dims[0][0]] = {dims[2][0]};
    indices[dims[0][1]] = {group + 1};
    if (groups > 1)
      indices[dims[0][1]].values = b.add(steps(group, inputs), steps(group + 1, 1));
    Numbers ofKernel(rank());
    ofKernel[outputs] = feature;
    ofKernel[dims[1][1]] = group + 1;
    for (int64_t side : llvm::seq(count)) {
      auto [in, tap, out] = std::array{dims[0][side + 2], dims[1][side + 2], dims[2][side + 2]};
      int64_t stride = orOnes("window_strides", count)[side], taps = shapeOf(kernel)[tap],
              dilation = orOnes("rhs_dilation", count)[side];
      expectFit(stride > 0 && llvm::isInt<32>(stride) && llvm::isInt<32>(dilation));
      loops[out] = shapeOf(op->getResult(0))[out];
      if (ShapedType::isDynamic(loops[out].fixed)) {
        Value room =
            b.add(b.valueOf(b.sizeOf(x, in)), b.integer(stride - dilation * (taps - 1) - 1));
        loops[out] = Size(b.map(
            Function::Max, {b.map(Function::FloorDiv, {room, b.integer(stride)}), b.integer(0)}));
      }
      ofKernel[tap] = std::ssize(loops);
      loops.emplace_back(taps);
      Value first = steps(out, stride);
      indices[in].values = b.add(first, steps(ofKernel[tap], dilation));
    }
    Numbers grouped(shapeOf(kernel));
    grouped[outputs] /= groups;
    grouped.insert(grouped.begin() + outputs, groups);
    ofKernel.insert(ofKernel.begin() + outputs, group);
    x = readAt(b, x, indices, loops);
    x = b.contract(x, b.place(b.reshape(kernel, grouped), ofKernel, all),
                   llvm::to_vector(llvm::seq(group + 1, all)));
    Numbers places(all, -1), counts(rank(), 1);
    for (int64_t dim : llvm::seq(rank()))
      places[dim] = dim + (dim >= feature);
    places[group] = feature;
    counts[feature] = 2;
    return b.merge(b.place(x, places, rank() + 1), counts);
  }
};

} // namespace

Numbers fieldOf(Attribute attribute, StringRef key) {
  std::string text = textOf(attribute);
  StringRef rest = StringRef(text).split(key).second.ltrim(" =");
  rest = rest.consume_front("[") ? rest.split(']').first : rest.take_while(llvm::isDigit);
  Numbers numbers;
  if (!rest.trim().empty())
    for (StringRef number : llvm::split(rest, ','))
      expectFit(!number.trim().getAsInteger(10, numbers.emplace_back()));
  return numbers;
}

std::string textOf(Attribute attribute) {
  std::string text;
  if (attribute)
    llvm::raw_string_ostream(text) << attribute;
  return text;
}

std::string directionOf(Operation *op) {
  return StringRef(textOf(op->getAttr("comparison_direction"))).rtrim("> ").take_back(2).lower();
}

bool isTopK(Operation *op) {
  StringRef name = op->getName().getStringRef();
  if (auto label = op->getAttrOfType<StringAttr>("name"); label && name == "stablehlo.composite")
    name = label;
  return name == "chlo.top_k";
}

Values translateStableHloOp(Translation &b, Operation *op) {
  StringRef name = op->getName().stripDialect();
  if (name == "optimization_barrier")
    return op->getOperands();
  if (isTopK(op))
    return translateTopK(b, op);
  if (name == "sort")
    return translateSort(b, op);
  if (name == "reduce" && op->getNumResults() > 1)
    return translateStableHloArgmax(b, op);
  StableHloOp::Method method = StableHloOp::methodFor(name);
  if ((!method && !isStableHloReduction(op)) || op->getNumResults() == 0)
    return {};
  expect(isKerfTensor(op->getResult(0).getType()), "Kerf has no such tensors as its result");
  Values results{method ? (StableHloOp(b, op).*method)() : translateStableHloReduction(b, op)};
  results.resize(op->getNumResults());
  return results;
}

} // namespace kerf::upstream
