#include "kerf/Planning/Roofline.h"

#include <algorithm>
#include <cmath>

namespace kerf {
namespace {

/// What attention reaches of the rate of large matmuls.
constexpr double kAttentionShare = 0.55;
/// The latency of ranks that must sleep and wake, since they share cores.
constexpr double kWakeSeconds = 30e-6;

/// The expected greatest of `ranks` counts that have this mean and variance.
double peak(double mean, double variance, int ranks) {
  return mean + std::sqrt(std::log(ranks) * std::max(variance, 0.0));
}

} // namespace

Roofline::Roofline(const ModelWork &work, const Hardware &hardware, const Mesh &mesh,
                   StepShape step)
    : hardware(hardware), mesh(mesh), step(step), isF32(work.elementBytes == 4),
      activationBytes(hardware.host ? 4 : static_cast<double>(work.elementBytes)),
      sharers(work.shardExperts ? mesh[MeshAxis::Dp] : 1) {}

/// Most chunks of a long prompt have no output, and skip the head.
double Roofline::chanceOf(const OpWork &op) const {
  return op.rows == OpWork::Rows::Outputs ? std::min(step.outputs, 1.0) : 1;
}

double Roofline::rowsOf(const OpWork &op) const {
  double rows = op.rows == OpWork::Rows::One      ? 1
                : op.rows == OpWork::Rows::Tokens ? step.rows
                                                  : step.outputs;
  return std::max(rows / mesh[MeshAxis::Cp] / (op.isOnSequenceShard ? mesh[MeshAxis::Tp] : 1), 1.0);
}

double Roofline::compute(const OpWork &op, double part, double cachePart,
                         const Speed &speed) const {
  if (op.transfer != Transfer::None)
    return 0;
  double rows = rowsOf(op), flops = rows * op.flops.at(part);
  double weights = op.isLookup ? 0 : op.weightBytes.at(part);
  if (op.experts > 0) {
    auto experts = static_cast<double>(op.experts), chosen = static_cast<double>(op.chosen);
    double allRows = rows * sharers, read = 1 - std::pow(1 - chosen / experts, allRows);
    weights *= read / sharers;
    // Whole experts are chosen unevenly, and all wait for the rank that got the most.
    int ranks = (op.assignsExperts ? mesh[MeshAxis::Tp] : 1) * sharers;
    double held = (op.assignsExperts ? part : 1) / sharers;
    if (double mean = experts * held * read, uses = allRows * chosen * held;
        ranks > 1 && part > 0) {
      weights *=
          std::min(peak(mean, mean * (1 - read) * (1 - held), ranks), allRows * chosen) / mean;
      flops *= peak(uses, uses * (1 - held), ranks) / uses;
    }
  }
  double bytes = weights + rows * op.elements.at(part) * activationBytes;
  // A state is read and written, in f32.
  bytes += 2 * step.requests * op.slotBytes * cachePart;
  if (op.keyFlops > 0) {
    int64_t most = op.mostKeys ? op.mostKeys : op.window;
    double last = most ? std::min(step.length, static_cast<double>(most)) : step.length;
    double keys =
        (step.isPrefill ? last - last * last / (2 * step.length) : last) / mesh[MeshAxis::Cp];
    flops = step.rows * keys * op.keyFlops * part / kAttentionShare;
    bytes += step.requests * keys * op.keyBytes * cachePart;
  }
  return chanceOf(op) *
         (speed.launchSeconds +
          std::max(flops / (isF32 || op.slotBytes > 0 ? speed.flopsF32 : speed.flops),
                   bytes / speed.bytesPerSecond));
}

Link Roofline::linkAlong(MeshAxis axis) const {
  Link link = hardware.link;
  if (hardware.host && std::min(mesh.ranks(), hardware.perNode) > hardware.host->cores)
    link.latency = std::max(link.latency, kWakeSeconds);
  int stride = mesh.stride(axis);
  if (mesh.ranks() <= hardware.perNode || hardware.perNode % (stride * mesh[axis]) == 0)
    return link;
  // A node's members of a group each carry part of what leaves it.
  int members = axis == MeshAxis::Pp ? 1 : std::clamp(hardware.perNode / stride, 1, mesh[axis]);
  return {std::max(link.latency, hardware.network.latency),
          std::min(link.bytesPerSecond, hardware.network.bytesPerSecond * members)};
}

double Roofline::collective(Transfer kind, MeshAxis axis, double bytes) const {
  double ranks = mesh[axis];
  if (ranks == 1)
    return 0;
  Link link = linkAlong(axis);
  return link.latency * std::log2(ranks) +
         (kind == Transfer::AllReduce ? 2 : 1) * (ranks - 1) / ranks * bytes / link.bytesPerSecond;
}

double Roofline::transfer(const OpWork &op) const {
  if (op.transfer != Transfer::None)
    return chanceOf(op) *
           collective(op.transfer, MeshAxis::Tp, rowsOf(op) * op.elements.whole * activationBytes);
  if (op.travelling > 0 && sharers > 1)
    return chanceOf(op) * collective(Transfer::AllGather, MeshAxis::Dp,
                                     rowsOf(op) * sharers * op.travelling * activationBytes);
  if (op.keyFlops == 0)
    return 0;
  // The queries go out and the results come back, with a small exchange of log-sum-exps between.
  double queries = step.rows * op.keyFlops / 4 * activationBytes / mesh[MeshAxis::Tp];
  return 2 * collective(Transfer::AllGather, MeshAxis::Cp, queries) +
         collective(Transfer::AllGather, MeshAxis::Cp, 0);
}

double Roofline::send(double elements) const {
  Link link = linkAlong(MeshAxis::Pp);
  return link.latency +
         step.rows / mesh[MeshAxis::Cp] * elements * activationBytes / link.bytesPerSecond;
}

} // namespace kerf
