#include "exec/Exchange.h"

namespace kerf::runtime {
namespace {

using Kind = Collective::Kind;

/// The side that has the same rows on all ranks.
const View &commonSide(const Collective &collective) {
  return collective.kind == Kind::GatherRows ? collective.out : collective.in;
}

const LocalStep::Rows &ownRows(const Collective &collective, const LocalStep &step) {
  const View &own = collective.kind == Kind::GatherRows ? collective.in : collective.out;
  return step.rows(collective.axis == MeshAxis::Dp ? Share::AllReplicas : own.share, own.outputs);
}

bool hasWork(const Collective &collective, const LocalStep &step) {
  return collective.kind == Kind::GatherWeight || step.count(commonSide(collective)) > 0;
}

} // namespace

Exchange::~Exchange() {
  try {
    joinAll();
  } catch (const std::exception &) { // NOLINT(bugprone-empty-catch): the step has failed already.
  }
}

void Exchange::count(Collective &collective, const LocalStep &step) const {
  const View &common = commonSide(collective);
  std::vector<int64_t> &counts = collective.counts;
  if (collective.kind == Kind::GatherWeight) {
    counts = collective.columns;
  } else if (collective.kind == Kind::GatherRows || collective.kind == Kind::ScatterRows) {
    counts = ownRows(collective, step).counts;
    for (int64_t &rows : counts)
      rows *= common.stride;
  } else if (!collective.columns.empty()) {
    counts = collective.columns;
    for (int64_t &columns : counts)
      columns = step.count(common) * strideFor(columns, common.type);
  } else {
    counts = {step.count(common) * common.stride};
  }
}

/// A rank's columns are not contiguous, so they travel as blocks of whole rows in `staging`.
void Exchange::copyColumns(const Collective &collective, const LocalStep &step) {
  bool gathers = collective.kind == Kind::AllGather;
  View block = collective.staging, columns = gathers ? collective.out : collective.in;
  for (size_t rank = 0; rank < collective.columns.size(); ++rank) {
    block.width = columns.width = collective.columns[rank];
    block.stride = strideFor(block.width, block.type);
    if (block.width > 0)
      device.launch(gathers ? Copy{block, columns} : Copy{columns, block}, step.view(block.share));
    block.data += collective.counts[rank] * sizeOf(block.type);
    columns.data += columns.width * sizeOf(block.type);
  }
}

void Exchange::transfer(const Collective &collective) const {
  const auto &[kind, axis, in, out, columns, staging, isDetached, isFused, counts, ticket] =
      collective;
  Communicator &ranks = *along[static_cast<size_t>(axis)];
  switch (kind) {
  case Kind::AllReduce:
    ranks.allReduce(in.data, out.data, counts[0], in.type);
    break;
  case Kind::AllGather:
  case Kind::GatherRows:
  case Kind::GatherWeight:
    ranks.allGather(in.data, (staging ? staging : out).data, counts, in.type);
    break;
  case Kind::ReduceScatter:
  case Kind::ScatterRows:
    ranks.reduceScatter((staging ? staging : in).data, out.data, counts, in.type);
    break;
  case Kind::Send:
    ranks.send(in.data, counts[0], in.type);
    break;
  case Kind::Receive:
    ranks.receive(out.data, counts[0], in.type);
    break;
  }
}

void Exchange::start(Collective &collective, const LocalStep &step, bool detaches) {
  if (!hasWork(collective, step))
    return;
  count(collective, step);
  if (collective.kind == Kind::ReduceScatter)
    copyColumns(collective, step);
  if (collective.kind == Kind::ScatterRows && collective.staging)
    device.launch(Copy{collective.in, collective.staging, ownRows(collective, step).byRankOnDevice},
                  step.view(Share::Whole));
  collective.ticket = 0;
  if (detaches) {
    collective.ticket = issued = device.detach([this, &collective] { transfer(collective); });
    return;
  }
  joinAll();
  transfer(collective);
}

void Exchange::finish(const Collective &collective, const LocalStep &step) {
  if (!hasWork(collective, step))
    return;
  join(collective.ticket);
  if (collective.kind == Kind::AllGather)
    copyColumns(collective, step);
  if (collective.kind == Kind::GatherRows && collective.staging)
    device.launch(
        Copy{collective.staging, collective.out, ownRows(collective, step).placesOnDevice},
        step.view(Share::Whole));
}

bool Exchange::runFused(const Collective &collective, Norm norm, const LocalStep &step,
                        const std::function<void(const Norm &)> &launch) {
  const View &sum = collective.out;
  if (collective.isDetached || !hasWork(collective, step) || !norm.residual || norm.in != sum)
    return false;
  joinAll();
  auto use = [&](Communicator::Terms terms) {
    norm.terms = terms.data();
    norm.termCount = std::ssize(terms);
    launch(norm);
  };
  return along[static_cast<size_t>(collective.axis)]->showTerms(
      collective.in.data, step.count(sum) * sum.stride, std::cref(use));
}

void Exchange::join(int64_t ticket) {
  if (ticket <= joined)
    return;
  device.join(ticket);
  joined = ticket;
}

} // namespace kerf::runtime
