#include "Comparison.h"

#include "format/Safetensors.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <set>
#include <utility>

namespace kerf::diff {
namespace {

/// How much one op may enlarge the errors before it. Attention does so most.
constexpr double kGrowth = 16;
/// Sketches of equal weights differ only by the order of their sums, in double precision.
constexpr double kEqualWeights = 1e-10;

/// The relative error of one op. In f32 that comes from long sums more than from the result's type.
double roundingOf(const std::string &dtype) {
  return dtype == "bf16" ? 0x1p-8 : dtype == "f16" ? 0x1p-11 : dtype == "f32" ? 0x1p-20 : 0;
}

struct Difference {
  /// Relative to the larger tensor. Infinite if they differ in kind.
  double error = 0;
  std::string detail;
};

std::vector<int64_t> indicesAt(int64_t position, const std::vector<int64_t> &shape) {
  std::vector<int64_t> indices(shape.size());
  for (size_t dim = shape.size(); dim-- > 0; position /= shape[dim])
    indices[dim] = position % shape[dim];
  return indices;
}

/// The exact distance, and the element that differs most.
Difference subtractValues(const Tensor &a, const Tensor &b) {
  std::vector<float> left = a.readValues(), right = b.readValues();
  double squares = 0, largest = 0;
  size_t worst = 0;
  for (size_t index = 0; index < left.size(); ++index) {
    double apart = std::abs(static_cast<double>(left[index]) - right[index]);
    if (!std::isfinite(apart))
      continue;
    squares += apart * apart;
    worst = apart > largest ? index : worst;
    largest = std::max(largest, apart);
  }
  if (largest == 0)
    return {};
  return {std::sqrt(squares),
          cat("element ", formatShape(indicesAt(static_cast<int64_t>(worst), a.shape)),
              " differs most: ", left[worst], " in A, ", right[worst], " in B")};
}

std::optional<Difference> subtract(const Tensor &a, const Tensor &b) {
  if (a.shape != b.shape)
    return {{INFINITY, cat("its shape is ", formatShape(a.shape), " in A and ",
                           formatShape(b.shape), " in B")}};
  if (!a.coversSameAs(b))
    return std::nullopt;
  if (a.hasNan != b.hasNan)
    return {{INFINITY, cat("it holds NaN only in ", a.hasNan ? "A" : "B")}};
  if (a.hasInfinity != b.hasInfinity)
    return {{INFINITY, cat("it holds infinity only in ", a.hasInfinity ? "A" : "B")}};

  Difference difference{distance(a.sketch, b.sketch), ""};
  if (a.hasValues() && b.hasValues())
    difference = subtractValues(a, b);
  for (const Tensor *tensor : {&a, &b})
    if (tensor->copyDistance > difference.error * 0.99)
      difference = {tensor->copyDistance,
                    cat("in ", tensor == &a ? "A" : "B", ", ranks ", tensor->copyRanks[0], " and ",
                        tensor->copyRanks[1], " hold different copies of it")};
  // Large elements may cancel in a sketch, and a partial sum's terms round at their own size.
  double norm = std::max({distance(a.sketch, {}), distance(b.sketch, {}), a.partNorm, b.partNorm});
  difference.error = difference.error > 0 ? difference.error / norm : 0;
  return difference;
}

/// Walks both traces in the model's order, and keeps the largest error that was still rounding.
class Walk {
public:
  Walk(std::array<const Trace *, 2> traces, std::optional<double> tolerance, Comparison &result)
      : traces(traces), tolerance(tolerance), result(result),
        modelRounding(std::max(roundingOf(traces[0]->dtype), roundingOf(traces[1]->dtype))) {}

  std::vector<Measurement> compareStep(int64_t number) {
    step = number;
    produced.clear();
    std::map<OpId, int64_t> orders;
    for (size_t side : {0, 1}) {
      outputs[side].clear();
      for (const auto &[id, op] : traces[side]->steps[step].ops) {
        orders.try_emplace(id, op.order);
        for (const auto &[slot, tensor] : op.tensors)
          if (slot.role == Role::Output)
            outputs[side].emplace(tensor.name, &tensor);
      }
    }
    std::vector<std::pair<OpId, int64_t>> ops(orders.begin(), orders.end());
    std::ranges::sort(ops, {}, [](const auto &op) {
      return std::tuple(op.second, op.first.isCollective(), op.first);
    });
    std::vector<Measurement> measurements;
    for (const auto &[id, order] : ops)
      if (std::optional<Measurement> measurement = compareOp(id))
        measurements.push_back(*measurement);
    return measurements;
  }

  /// Tensors of which the traces hold different parts.
  int64_t skipped = 0;

private:
  /// An op's tensors in both traces. A collective that one lacks is paired with the value itself.
  std::map<Slot, std::array<const Tensor *, 2>> pairUp(const OpId &id) const {
    std::map<Slot, std::array<const Tensor *, 2>> pairs;
    for (size_t side : {0, 1})
      for (const auto *ops : {&traces[side]->steps[step].ops, &traces[side]->weights})
        if (auto op = ops->find(id); op != ops->end())
          for (const auto &[slot, tensor] : op->second.tensors)
            pairs[slot][side] = &tensor;
    for (auto &[slot, pair] : pairs) {
      size_t lacking = pair[0] ? 1 : 0;
      if (pair[lacking] || !id.isCollective())
        continue;
      auto [begin, end] = outputs[lacking].equal_range(pair[1 - lacking]->name);
      for (; begin != end; ++begin)
        if (!pair[lacking] || begin->second->coversSameAs(*pair[1 - lacking]))
          pair[lacking] = begin->second;
    }
    std::erase_if(pairs, [](const auto &entry) { return !entry.second[0] || !entry.second[1]; });
    return pairs;
  }

  double allowedIn(const OpId &id, Slot slot, const Tensor &a, const Tensor &b) const {
    double rounding = std::max(roundingOf(a.dtype), roundingOf(b.dtype));
    if (slot.role == Role::Weight)
      return a.dtype == b.dtype ? kEqualWeights : rounding;
    if (tolerance)
      return *tolerance;
    // No chain of roundings loses more than half of the digits.
    double ceiling = 4 * std::sqrt(modelRounding);
    if (slot.role == Role::Input && !produced.contains(a.name))
      return ceiling;
    // The cache has the model's type, also where activations are f32. A head's linear may be the
    // first record after a latent attention.
    bool isProduct = id.kind == "linear" || id.kind == "dispatch" || id.kind == "combine";
    if (id.kind == "attention" || id.kind == "head_linear" ||
        (isProduct && (traces[0]->roundsInputs || traces[1]->roundsInputs)))
      rounding = modelRounding;
    return std::min(ceiling, kGrowth * (inherited + rounding));
  }

  void report(const OpId &id, Slot slot, const Tensor &tensor, const Difference &difference,
              double allowed) {
    constexpr std::array kRoles{"input ", "weight ", "output "};
    std::string what = kRoles.at(static_cast<size_t>(slot.role)) + tensor.name;
    Finding finding{id, step, {}};
    finding.details.push_back(std::isinf(difference.error)
                                  ? cat("its ", what, " differs")
                                  : cat("its ", what, " differs by ", formatError(difference.error),
                                        tolerance && slot.role != Role::Weight
                                            ? ", and the tolerance is "
                                            : ", and rounding explains up to ",
                                        formatError(allowed)));
    if (!difference.detail.empty())
      finding.details.push_back(difference.detail);
    if (slot.role == Role::Input && !produced.contains(tensor.name))
      finding.details.emplace_back(
          "what computes that input was not compared, so the cause lies earlier");
    if (slot.role == Role::Output && id.kind == "attention" && step > result.steps)
      finding.details.emplace_back(
          "it also reads the cache, which steps that were not traced filled");
    if (slot.role == Role::Output && lacksOperand)
      finding.details.emplace_back(
          "not all of its inputs and weights could be compared, so the cause may lie earlier");
    result.finding = finding;
  }

  /// An op of the model that one trace lacks, for no reason that its filters give, is a difference.
  void checkPresence(const OpId &id) {
    for (size_t side : {0, 1}) {
      const Trace &trace = *traces[side];
      if (result.finding || id.isCollective() || trace.steps[step].ops.contains(id) ||
          (trace.fault.empty() && !(trace.hasAllOps && trace.hasAllRanks)))
        continue;
      const char *name = side == 0 ? "A" : "B";
      result.finding = {
          id,
          step,
          {trace.fault.empty()
               ? cat(name, " has no op of this name: the models differ, or one's IR was saved "
                           "without --mlir-print-debuginfo")
               : cat(name, " does not compute it; its sharding has a fault: ", trace.fault)}};
    }
  }

  std::optional<Measurement> compareOp(const OpId &id) {
    std::optional<Measurement> measurement;
    checkPresence(id);
    lacksOperand = false;
    for (const auto &[slot, pair] : pairUp(id)) {
      const Tensor &a = *pair[0], &b = *pair[1];
      std::optional<Difference> difference = subtract(a, b);
      lacksOperand |= !difference;
      skipped += !difference;
      if (!difference)
        continue;
      ++result.tensors;
      double error = difference->error, allowed = allowedIn(id, slot, a, b);
      if (error > allowed && !result.finding)
        report(id, slot, a, *difference, allowed);
      if (!result.finding)
        inherited = std::max(inherited, error);
      if ((a.hasNan || a.hasInfinity) && !result.finding && !std::exchange(sawNotFinite, true))
        result.notes.push_back(
            cat("both runs hold NaN or infinity, first in ", a.name, " in step ", step));
      if (slot.role != Role::Output)
        continue;
      produced.insert(a.name);
      if (!measurement || error > measurement->error)
        measurement = {id, step, error, allowed};
    }
    return measurement;
  }

  std::array<const Trace *, 2> traces;
  std::optional<double> tolerance;
  Comparison &result;
  double modelRounding, inherited = 0;
  bool sawNotFinite = false, lacksOperand = false;
  // In this step:
  int64_t step = 0;
  std::array<std::multimap<std::string, const Tensor *>, 2> outputs;
  std::set<std::string> produced;
};

/// Why two steps cannot be compared, if they cannot.
std::optional<std::string> findMismatch(const Step &a, const Step &b) {
  if (a.positions != b.positions || a.outputRows != b.outputRows)
    return "have batches of different shapes";
  if (a.tokens != b.tokens)
    return "were fed different tokens";
  return std::nullopt;
}

void keepWorst(std::vector<Measurement> &worst, const std::vector<Measurement> &next) {
  std::map<OpId, size_t> places;
  for (size_t index = 0; index < worst.size(); ++index)
    places[worst[index].op] = index;
  for (const Measurement &measurement : next) {
    auto place = places.find(measurement.op);
    if (place == places.end())
      worst.push_back(measurement);
    else if (measurement.error > worst[place->second].error)
      worst[place->second] = measurement;
  }
}

} // namespace

std::string formatError(double error) {
  return error == 0 ? "0" : cat(std::scientific, std::setprecision(1), error);
}

Comparison::Comparison(const Trace &first, const Trace &second, std::optional<double> tolerance)
    : titles{first.title, second.title} {
  Walk walk({&first, &second}, tolerance, *this);
  int64_t common = std::min(std::ssize(first.steps), std::ssize(second.steps)), step = 0;
  for (; step < common && !finding; ++step) {
    const Step &a = first.steps[step], &b = second.steps[step];
    if (std::optional<std::string> mismatch = findMismatch(a, b)) {
      if (steps == 0)
        fail(ErrorCode::InvalidArgument, "the traces cannot be compared: in step ", step,
             " the runs ", *mismatch,
             ". Give both the same --tokens, --step-tokens, --max-batch and --logits",
             step > 0 ? ", and trace an earlier step" : "");
      notes.push_back(cat("from step ", step, " on the runs ", *mismatch,
                          ", so those steps were not compared; ",
                          "rounding alone can change the choice between two likely tokens"));
      break;
    }
    if (a.ops.empty() || b.ops.empty())
      continue;
    std::vector<Measurement> next = walk.compareStep(step);
    ++steps;
    if (finding)
      measurements.clear();
    keepWorst(measurements, next);
  }
  if (measurements.empty() && !finding)
    fail(ErrorCode::InvalidArgument,
         "the traces have no op's output in common; trace the same model, ",
         "steps and ops, and all ranks unless the meshes are equal");
  for (const Trace *trace : {&first, &second}) {
    const char *name = trace == &first ? "A" : "B";
    if (trace->wasCutOff)
      notes.push_back(cat("the run of ", name, " ended within step ", trace->steps.size(),
                          ", which was not compared"));
    if (!trace->hasAllRanks && walk.skipped > 0)
      notes.push_back(
          cat(name, " lacks some ranks, so ", walk.skipped, " tensors were not compared"));
    if (!trace->hasAllOps)
      notes.push_back(cat(name, " has only some ops"));
    if (!trace->fault.empty())
      notes.push_back(cat("the verifier refuses the sharding of ", name, ": ", trace->fault));
    if (!trace->fault.empty() && !finding)
      finding = {{"not in the traces", "sharding"}, 0, {trace->fault}};
  }
  if (!finding && step == common && first.steps.size() != second.steps.size())
    notes.push_back(cat("A has ", first.steps.size(), " step(s) and B has ", second.steps.size(),
                        "; the later ones were not compared"));
}

std::string Comparison::verdict() const {
  if (finding)
    return cat("The first op that differs is ", finding->op.name, " (", finding->op.kind,
               "), in step ", finding->step, ":");
  return cat("The traces agree: ", tensors, " tensors of ", measurements.size(), " ops in ", steps,
             " step(s) differ by no more than rounding explains.");
}

} // namespace kerf::diff
